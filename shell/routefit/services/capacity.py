"""Ask capacity services, strongest first, and keep a slow one from holding up turns. See ADRs 0010 and 0018."""

import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

from attrs import frozen

from routefit.runtime.effects import STOP_IF_CANCELLED, Blocking, Program, Start, Wait, calling, caught, log
from routefit.services.sources import read_file
from routefit_core import BadInput, Capacity, Lookup, LookupFailed, Missing, Route
from routefit_core._internal import (
    Catalog,
    catalog_capacity,
    checked,
    is_settled,
    parse_json,
    read_genai_prices,
    read_models_dev,
    stronger,
)

WAIT_SECONDS = 3.0
GIVE_UP_SECONDS = 60.0
_WHAT_CAPACITY_IS = "capacity must be a mapping such as {route: Capacity(8_192)}, a function of a Route, or a list"
type Found = Capacity | Missing | None
type Service = Callable[[Route], Found | Awaitable[Found]]
type CapacityOption = Mapping[Route, Capacity] | Service | Sequence[Mapping[Route, Capacity] | Service]
type CatalogOption = bool | str | PathLike[str]


@frozen
class _Pending:
    found: Future[Any]
    started_at: float


class SharedLookups:
    """A user's capacity service. Concurrent turns share each lookup, and none waits long for it."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._lock = threading.Lock()
        self._pending: dict[Route, _Pending] = {}
        self._last_good: dict[Route, Capacity] = {}

    def ask(self, route: Route) -> Program[object]:
        now = time.monotonic()
        with self._lock:
            pending = earlier = self._pending.get(route)
            if pending is None or pending.found.done() or now - pending.started_at > GIVE_UP_SECONDS:
                pending = self._pending[route] = _Pending(Future(), now)
        if pending is not earlier:
            yield Start(self._look_up(route), pending.found)
        found = yield from caught(calling(Wait, pending.found, pending.started_at + WAIT_SECONDS - now))
        if isinstance(found, Exception):
            log.warning("%s", str(checked(found, route)))
            return self._last_good.get(route, found)
        return found

    def _look_up(self, route: Route) -> Program[Found]:
        found: Found = yield Blocking(self.service, route)
        if isinstance(found, Capacity):
            self._last_good[route] = found
        return found


type Services = Sequence[Service | SharedLookups]


def look_up(services: Services, route: Route | None) -> Program[Lookup]:
    """Ask each service in turn, until one settles it."""
    if route is None:
        return Missing.ROUTE
    best: Lookup = Missing.SERVICE
    for service in services:
        asking = service.ask(route) if isinstance(service, SharedLookups) else calling(service, route)
        found = yield from caught(asking)
        yield STOP_IF_CANCELLED
        if is_settled(best := stronger(best, checked(found, route))):
            break
    return best


def services_from(capacity: CapacityOption, *, shared: bool = False) -> Services:
    """Declared windows, then functions in the order given. Functions that are `shared` hold up no turn."""
    given = capacity if isinstance(capacity, Sequence) else [capacity]
    declared = [partial(_declared, _checked(one)) for one in given if isinstance(one, Mapping) and one]
    functions = [one for one in given if not isinstance(one, Mapping)]
    if not all(map(callable, functions)):
        raise BadInput(_WHAT_CAPACITY_IS)
    return (*declared, *(map(SharedLookups, functions) if shared else functions))


def _checked(windows: Mapping[Route, Capacity]) -> dict[Route, Capacity]:
    for route, window in windows.items():
        if not (isinstance(route, Route) and isinstance(window, Capacity)):
            raise BadInput(_WHAT_CAPACITY_IS)
        if isinstance(found := checked(window, route), LookupFailed):
            raise BadInput(f"{route}: {found.cause}")
    return dict(windows)


def catalogs_from(catalog: CatalogOption) -> Services:
    """A models.dev file, then the built-in catalog."""
    if isinstance(catalog, bool):
        return (_built_in,) if catalog else ()
    if not isinstance(catalog, str | PathLike):
        raise BadInput(f"catalog must be True, False or the path of a models.dev file, not {type(catalog).__name__}")
    models_dev = read_file(Path(catalog), lambda content: parse_json(content).bind(read_models_dev))
    return partial(catalog_capacity, models_dev), _built_in


def _declared(windows: Mapping[Route, Capacity], route: Route) -> Found:
    return windows.get(route, Missing.ADAPTER)


def _built_in(route: Route) -> Found:
    return catalog_capacity(built_in_catalog(), route)


@cache
def built_in_catalog() -> Catalog:
    """genai-prices' bundled data."""
    from genai_prices import data  # Slow to import, and a declared window never needs it.

    return read_genai_prices(data.providers)
