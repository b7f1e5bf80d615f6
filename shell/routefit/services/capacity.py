"""Ask capacity services, strongest first, and keep a slow one from holding up turns. See ADRs 0010 and 0018."""

import builtins
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, TypeAlias

from attrs import frozen
from returns.result import Result

from routefit.runtime.effects import STOP_IF_CANCELLED, Blocking, Misuse, Program, Start, Wait, is_cancellation, log
from routefit.services.files import problem, read_json
from routefit_core import BadInput, Capacity, LookupFailed, Missing, Route
from routefit_core.capacity import Lookup, checked, is_settled, stronger
from routefit_core.errors import value_of
from routefit_core.wire.catalogs import Catalog, catalog_capacity, read_genai_prices, read_models_dev

WAIT_SECONDS = 3.0
GIVE_UP_SECONDS = 60.0
Answer: TypeAlias = Capacity | Missing | None
Service: TypeAlias = Callable[[Route], Answer | Awaitable[Answer]]
CapacityOption: TypeAlias = Mapping[Route, Capacity] | Service | Sequence[Mapping[Route, Capacity] | Service]
CatalogOption: TypeAlias = bool | str | PathLike[str]


@cache
def built_in_catalog() -> Catalog:
    """genai-prices' bundled data."""
    return read_genai_prices(_as_plain_data(_module_code("genai_prices", "data"))["providers"])


def _module_code(package: str, module: str) -> CodeType:
    """Get a module's code as an import would, but without running its package's `__init__`."""
    name = f"{package}.{module}"
    parent = find_spec(package)
    spec = parent and PathFinder.find_spec(name, parent.submodule_search_locations or [])
    get_code = spec and getattr(spec.loader, "get_code", None)
    code = get_code(name) if get_code else None
    if not isinstance(code, CodeType):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return code


def _as_plain_data(code: CodeType) -> dict[str, Any]:
    """Run a generated data module in a private namespace, where its package's classes build dicts.

    The real classes would bring in pydantic and an HTTP client, and validate every price. Nothing is added to
    `sys.modules` under the package's name, so the host program's own import of it is unaffected.
    """
    classes = SimpleNamespace(**{name: _keywords for name in code.co_names if name[0].isupper()})

    def import_module(name: str, scope: Any, local_scope: Any, names: Any, level: int) -> object:
        is_relative = level > 0
        return classes if is_relative else builtins.__import__(name, scope, local_scope, names)

    namespace: dict[str, Any] = {"__builtins__": {**vars(builtins), "__import__": import_module}}
    exec(code, namespace)
    return namespace


def _keywords(*_: object, **keywords: object) -> dict[str, object]:
    return keywords


def models_dev_catalog(path: Path) -> Result[Catalog, BadInput]:
    return read_json(path).bind(lambda document: read_models_dev(document).alt(lambda error: problem(path, error)))


@frozen
class _Pending:
    answer: "Future[Any]"
    started_at: float


class SharedLookups:
    """A user's capacity service. Concurrent turns share each lookup, and none waits long for it."""

    def __init__(self, service: "Service") -> None:
        self.service = service
        self._lock = threading.Lock()
        self._pending: dict[Route, _Pending] = {}
        self._last_good: dict[Route, Capacity] = {}

    def ask(self, route: Route) -> "Program[Answer]":
        now = time.monotonic()
        with self._lock:
            pending = earlier = self._pending.get(route)
            if pending is None or pending.answer.done() or now - pending.started_at > GIVE_UP_SECONDS:
                pending = self._pending[route] = _Pending(Future(), now)
        if pending is not earlier:
            yield Start(self._look_up(route), pending.answer)
        try:
            answer: Answer = yield Wait(pending.answer, pending.started_at + WAIT_SECONDS - now)
        except Exception as error:
            if is_cancellation(error) or isinstance(error, Misuse):
                raise
            log.warning("%s", str(LookupFailed(error, route)))
            if route not in self._last_good:
                raise
            return self._last_good[route]
        return answer

    def _look_up(self, route: Route) -> "Program[Answer]":
        answer: Answer = yield Blocking(self.service, route)
        if isinstance(answer, Capacity):
            self._last_good[route] = answer
        return answer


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
