"""Ask a server for its window, through the user's own SDK client."""

import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

from routefit.runtime.effects import Program, arun, run
from routefit.services.capacity import Service
from routefit_core import BadInput, Capacity, Missing, Route, read_listing
from routefit_core._internal import has_no_listing, native_listing, next_page

MAX_PAGES = 200
PROMPTLY = {"timeout": 10.0, "max_retries": 0}


def live_capacity(
    clients: Mapping[Route, Any], *, cache_seconds: float = 60, clock: Callable[[], float] = time.monotonic
) -> Service:
    """Make a capacity service from each route's `openai` or `anthropic` client. It caches all but failures."""
    if not isinstance(clients, Mapping):
        raise BadInput("live_capacity takes a mapping from each Route to its client")
    cache: dict[Route, tuple[float, Capacity | Missing]] = {}

    def ask(route: Route) -> Program[Capacity | Missing]:
        found = yield from _from_listings(clients[route], route.model)
        cache[route] = (clock() + cache_seconds, found)
        return found

    def service(route: Route) -> Any:
        if route not in clients:
            return Missing.ADAPTER
        if (cached := cache.get(route)) and clock() < cached[0]:
            return cached[1]
        return (arun if inspect.iscoroutinefunction(clients[route].get) else run)(ask(route))

    return service


def _from_listings(client: Any, model: str) -> Program[Capacity | Missing]:
    path = "/v1/models" if hasattr(client, "messages") else "/models"  # Anthropic's base URL has no /v1.
    query = None
    for _ in range(MAX_PAGES):
        page = yield from _get(client, f"{path}?{query}" if query else path)
        found = read_listing(page, model)
        if isinstance(found, Capacity):
            return found
        if (query := next_page(page)) is None:
            break
    if native := native_listing(page):
        return read_listing((yield from _get(client, f"{root_of(client)}/{native}")), model)
    return found


def _get(client: Any, path: str) -> Program[object]:
    try:
        return (yield client.get(path, cast_to=object, options=PROMPTLY))
    except Exception as error:
        if has_no_listing(error):
            return None
        raise


def root_of(client: Any) -> str:
    return str(client.base_url).rstrip("/").removesuffix("/v1")
