"""The options that the router, the adapters and the preparer share."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from attrs import frozen

from routefit.runtime.effects import Program
from routefit.services.capacity import (
    CapacityOption,
    CatalogOption,
    Service,
    SharedLookups,
    catalogs_from,
    look_up,
    services_from,
)
from routefit_core import BadInput, BudgetPolicy, CompactionPolicy, Lookup, Route, RoutingPolicy
from routefit_core.errors import expect


class BudgetOptions(TypedDict, total=False):
    capacity: CapacityOption
    """A mapping from `Route` to `Capacity`, a function from `Route` to `Capacity` or `None`, or a list of those."""
    catalog: CatalogOption
    """`True` for the built-in catalog, the path of a models.dev `api.json` to ask first, or `False` for none."""
    budget: BudgetPolicy


class RouterOptions(BudgetOptions, total=False):
    policy: RoutingPolicy
    clock: Callable[[], float]
    """Seconds since the epoch, for the expiry of evidence."""
    compact: bool | CompactionPolicy
    """Summarise a conversation before it outgrows its routes. It spends tokens."""


@frozen
class Setup:
    """The options, checked and with their defaults."""

    services: tuple[Service | SharedLookups, ...]
    catalogs: tuple[Service, ...]
    budget: BudgetPolicy
    policy: RoutingPolicy
    clock: Callable[[], float]
    compaction: CompactionPolicy | None

    def look_up(self, route: Route | None) -> Program[Lookup]:
        return look_up((*self.services, *self.catalogs), route)


def set_up(options: Mapping[str, Any], allowed: type) -> Setup:
    reject_unknown(options, allowed)
    if not callable(clock := options.get("clock", time.time)):
        raise BadInput(f"clock must be a function, not {type(clock).__name__}")
    compact = options.get("compact", False)
    compact = CompactionPolicy() if compact is True else compact
    return Setup(
        services_from(options.get("capacity", ()), shared=allowed is not BudgetOptions),
        catalogs_from(options.get("catalog", True)),
        expect("budget", options.get("budget", BudgetPolicy()), BudgetPolicy),
        expect("policy", options.get("policy", RoutingPolicy()), RoutingPolicy),
        clock,
        expect("compact", compact, CompactionPolicy) if compact is not False else None,
    )


def reject_unknown(options: Mapping[str, Any], allowed: type) -> None:
    if unknown := options.keys() - allowed.__annotations__:
        names = ", ".join(allowed.__annotations__)
        raise TypeError(
            f"unexpected option {min(unknown)!r}, not one of {names}: a model's settings belong in the request"
        )
