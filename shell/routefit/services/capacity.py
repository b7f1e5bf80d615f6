"""Ask capacity services, strongest first."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from routefit.runtime.effects import STOP_IF_CANCELLED, Misuse, Program, is_cancellation
from routefit.services.catalogs import built_in_catalog, models_dev_catalog
from routefit.services.lookups import SharedLookups
from routefit_core import BadInput, Capacity, LookupFailed, Missing, Route
from routefit_core.capacity import Lookup, checked, is_settled, stronger
from routefit_core.errors import value_of
from routefit_core.wire.catalogs import catalog_capacity

Answer: TypeAlias = Capacity | Missing | None
Service: TypeAlias = Callable[[Route], Answer | Awaitable[Answer]]
CapacityOption: TypeAlias = Mapping[Route, Capacity] | Service | Sequence[Mapping[Route, Capacity] | Service]
CatalogOption: TypeAlias = bool | str | PathLike[str]


def services_from(capacity: CapacityOption, *, shared: bool = False) -> tuple[Service | SharedLookups, ...]:
    """Declared windows, then functions in the order given. Functions that are `shared` hold up no turn."""
    given = capacity if isinstance(capacity, Sequence) else [capacity]
    declared = [dict(one) for one in given if isinstance(one, Mapping)]
    functions = [one for one in given if not isinstance(one, Mapping)]
    windows = [pair for mapping in declared for pair in mapping.items()]
    is_typed = all(isinstance(route, Route) and isinstance(window, Capacity) for route, window in windows)
    if not is_typed or not all(map(callable, functions)):
        raise BadInput("capacity must be a mapping such as {route: Capacity(8_192)}, a function of a Route, or a list")
    for route, window in windows:
        answer = checked(window, route)
        if isinstance(answer, LookupFailed):
            raise BadInput(f"{route}: {answer.cause}")
    asked = map(SharedLookups, functions) if shared else functions
    return (*(partial(_declared, mapping) for mapping in declared if mapping), *asked)


def catalogs_from(catalog: CatalogOption) -> tuple[Service, ...]:
    """A models.dev file, then the built-in catalog."""
    if isinstance(catalog, bool):
        return (_built_in,) if catalog else ()
    if not isinstance(catalog, str | PathLike):
        raise BadInput(f"catalog must be True, False or the path of a models.dev file, not {type(catalog).__name__}")
    return partial(catalog_capacity, value_of(models_dev_catalog(Path(catalog)))), _built_in


def _declared(windows: Mapping[Route, Capacity], route: Route) -> Answer:
    return windows.get(route, Missing.ADAPTER)


def _built_in(route: Route) -> Answer:
    return catalog_capacity(built_in_catalog(), route)


def look_up(services: Sequence[Service | SharedLookups], route: Route | None) -> Program[Lookup]:
    if route is None:
        return Missing.ROUTE
    best: Lookup = Missing.SERVICE
    for service in services:
        try:
            given = (yield from service.ask(route)) if isinstance(service, SharedLookups) else (yield service(route))
            answer = checked(given, route)
        except Exception as error:
            if is_cancellation(error) or isinstance(error, Misuse):
                raise
            answer = LookupFailed(error, route)
        yield STOP_IF_CANCELLED
        if is_settled(best := stronger(best, answer)):
            break
    return best
