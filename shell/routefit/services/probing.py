"""Ask Ollama whether a request fits, through the user's own client. ADR 0029 has the rules."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from routefit.runtime.effects import Program, calling, caught
from routefit.services.live import PROMPTLY, root_of
from routefit_core import hosting
from routefit_core.routing import Probe, Probed

type Prober = Callable[[Probe], Program[Probed]]


def prober_through(client: Any, render: Callable[[Probe], Any], *, is_exact: bool = True) -> Prober | None:
    """`render` sends the probe. The `openai` or `anthropic` client shows where that goes, whatever its route says."""
    if hosting.is_ollama_cloud(getattr(client, "base_url", None)):
        return None
    return partial(ask, render, partial(running_models, client), is_exact=is_exact)


def ask(render: Callable[[Probe], Any], running: Callable[[], Any], probe: Probe, *, is_exact: bool) -> Program[Probed]:
    """Each function may return an awaitable."""
    rendered = yield from _or_none(calling(render, probe))
    listing = (yield from _or_none(calling(running))) if probe.wants_window else None
    return Probed(rendered=rendered, running=listing, is_exact=is_exact)


def running_models(client: Any) -> Any:
    return client.get(f"{root_of(client)}/api/ps", cast_to=object, options=PROMPTLY)


def send_probe(client: Any, request: Mapping[str, Any]) -> Any:
    """Send a Chat Completions request as a probe."""
    options = {
        "max_retries": 0,
        "headers": request.get("extra_headers") or {},
        "params": request.get("extra_query") or {},
    }
    body = hosting.probe_body(request)
    return client.post(f"{root_of(client)}/v1/chat/completions", cast_to=object, body=body, options=options)


def _or_none(asking: Program[object]) -> Program[object]:
    """A probe that fails costs nothing but itself."""
    response = yield from caught(asking)
    return None if isinstance(response, Exception) else response
