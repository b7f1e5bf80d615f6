"""A served step in brief, for logs and for the metadata of a framework's answer."""

from collections.abc import Mapping
from typing import Any

import msgspec
from attrs import frozen

from routefit_core.fallback.outcomes import Served
from routefit_core.routes import Route


@frozen
class Outcome:
    """Who answered, which routes were passed over, and how full the window is. Its routes have no endpoint."""

    route: Route
    skips: tuple[Route, ...]
    prompt_tokens: int | None
    window_tokens: int | None
    truncated: bool
    rollover_due: bool
    summary_due: bool
    summarised_messages: int
    summary_failed: bool = False


def outcome_fields(served: Served[object]) -> dict[str, Any]:
    """The fields of an `Outcome`, as JSON values."""
    passed = dict.fromkeys(attempt.route for attempt in served.attempts)
    return {
        "route": _name(served.route),
        "skips": [_name(route) for route in passed if route and route != served.route],
        "prompt_tokens": served.reading.tokens if served.reading else None,
        "window_tokens": served.capacity.limit_tokens if served.capacity else None,
        "truncated": served.truncated,
        "rollover_due": served.rollover_due,
        "summary_due": served.summary_due,
        "summarised_messages": served.compaction.messages if served.compaction else 0,
        "summary_failed": bool(served.compaction and served.compaction.has_failed),
    }


def read_outcome(stored: object) -> Outcome | None:
    """Read what `outcome_fields` gave. Front ends hand it back, so anything else is `None`."""
    try:
        return msgspec.convert(_with_routes(stored), Outcome) if isinstance(stored, Mapping) else None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _name(route: Route) -> str:
    return f"{route.provider}/{route.model}"


def _with_routes(stored: Mapping[str, Any]) -> dict[str, Any]:
    def parts(name: str) -> dict[str, str]:
        return dict(zip(("provider", "model"), name.split("/", 1), strict=True))

    return {**stored, "route": parts(stored["route"]), "skips": list(map(parts, stored["skips"]))}
