"""For a host that calls its models itself: which route an agent's step runs on, and references sized for it."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from inspect import isawaitable
from typing import Any, Protocol

from returns.result import Failure, Result

from routefit.runtime.effects import Program, arun, run, run_either_way
from routefit.services.capacity import CapacityOption, CatalogOption, catalogs_from, look_up, services_from
from routefit.services.sources import SessionSource, expect_source, read_each
from routefit_core import BadInput, BudgetPolicy, LookupFailed, Mention, Missing, References, Route
from routefit_core._internal import collect, distinct_mentions, expect, references_for

type Prepared = Result[References | None, BadInput | LookupFailed]
type Listener = Callable[[Any, Any, Callable[[Any], Any]], Any]


class Waterfall:
    """Nested listeners. Each is `listener(agent, assembly, proceed)`, and calls `proceed(assembly)` to run the rest."""

    def __init__(self) -> None:
        self._outer: dict[object, Listener] = {}
        self._inner: dict[object, Listener] = {}

    def listen(self, listener: Listener, *, outermost: bool = False) -> Callable[[], object]:
        """Add a listener inside the earlier ones, or outside them. Return a function that removes it."""
        key = object()
        listeners = self._outer if outermost else self._inner
        listeners[key] = listener
        return lambda: listeners.pop(key, None)

    def assemble(self, agent: object, assembly: Any) -> Any:
        return _run(self._in_order(), agent, assembly)

    async def aassemble(self, agent: object, assembly: Any) -> Any:
        """As `assemble`, where `proceed` returns an awaitable."""
        return await _arun(self._in_order(), agent, assembly)

    def _in_order(self) -> list[Listener]:
        return [*reversed(self._outer.values()), *self._inner.values()]


def _run(listeners: Sequence[Listener], agent: object, assembly: Any) -> Any:
    return listeners[0](agent, assembly, partial(_run, listeners[1:], agent)) if listeners else assembly


async def _arun(listeners: Sequence[Listener], agent: object, assembly: Any) -> Any:
    result = listeners[0](agent, assembly, partial(_arun, listeners[1:], agent)) if listeners else assembly
    return await result if isawaitable(result) else result


class Listenable(Protocol):
    def listen(self, listener: Listener, *, outermost: bool) -> Callable[[], object]: ...


class RouteObserver(AbstractContextManager["RouteObserver"]):
    """Listens outermost on a waterfall until it is closed. Agents are known by identity, and never kept alive.

    `route_of` reads the route from a finished assembly. By default that is its `route` key or attribute.
    """

    def __init__(self, waterfall: Listenable, route_of: Callable[[Any], Route | None] | None = None) -> None:
        self._route_of = route_of or _route_field
        self._noted: dict[int, tuple[weakref.ref[object], Route | None]] = {}
        self._remove: Callable[[], object] | None = waterfall.listen(self._listen, outermost=True)

    def route_for(self, agent: object, options: Route | None = None) -> Route | None:
        """The route of the agent's latest completed assembly, even if that has none. Before the first, `options`."""
        noted = self._noted.get(id(agent))
        return noted[1] if noted else options

    def close(self) -> None:
        """Stop listening and forget every agent."""
        remove = self._remove
        self._remove = None
        if remove:
            remove()
        self._noted.clear()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listen(self, agent: object, assembly: Any, proceed: Callable[[Any], Any]) -> Any:
        return run_either_way(self._note(agent, assembly, proceed))

    def _note(self, agent: object, assembly: Any, proceed: Callable[[Any], Any]) -> Program[Any]:
        result = yield proceed(assembly)
        if agent is not None and self._remove:
            key = id(agent)
            noted = self._noted
            try:
                alive = weakref.ref(agent, lambda _: noted.pop(key, None))
            except TypeError:
                raise BadInput(
                    f"an agent must allow weak references: give {type(agent).__name__} a __weakref__ slot"
                ) from None
            noted[key] = (alive, self._route_of(result))
        return result


def _route_field(assembly: Any) -> Route | None:
    route = assembly.get("route") if isinstance(assembly, Mapping) else getattr(assembly, "route", None)
    if route is not None and not isinstance(route, Route):
        raise BadInput(f"the assembly's route is {type(route).__name__}, not a Route: pass route_of to convert it")
    return route


class ReferencePreparer:
    """Turns one conversation's citations into a block, sized for the selected route. The options are `Router`'s."""

    def __init__(
        self,
        sessions: SessionSource,
        *,
        session_id: str | None = None,
        observer: RouteObserver | None = None,
        capacity: CapacityOption = (),
        catalog: CatalogOption = True,
        budget: BudgetPolicy = BudgetPolicy(),  # noqa: B008 (it is frozen)
    ) -> None:
        expect_source(sessions)
        self._sessions = sessions
        self._session_id = session_id
        self._observer = observer and expect("observer", observer, RouteObserver)
        self._services = (*services_from(capacity), *catalogs_from(catalog))
        self._budget = expect("budget", budget, BudgetPolicy)

    def prepare(self, route: Route | None, cited: Iterable[Mention | str], *, agent: object = None) -> Prepared:
        """Resolve the budget once, then read and fit each source. With nothing cited, the result holds `None`.

        With an `agent`, the route is the one that the observer saw in its latest prompt assembly. `route` is then the
        one in the agent's options, which counts until its first assembly.
        """
        return run(self._prepare(route, cited, agent))

    async def aprepare(self, route: Route | None, cited: Iterable[Mention | str], *, agent: object = None) -> Prepared:
        """As `prepare`, reading the sources concurrently."""
        return await arun(self._prepare(route, cited, agent))

    def _prepare(self, route: Route | None, cited: Iterable[Mention | str], agent: object) -> Program[Prepared]:
        route = self._selected(route, agent)
        selected = distinct_mentions(cited, max_sources=self._budget.max_sources, own_id=self._session_id)
        if not (mentions := selected.value_or(())):
            return selected.map(lambda _: None)
        lookup = (yield from look_up(self._services, route)) if self._budget.needs_capacity else Missing.SERVICE
        if isinstance(lookup, LookupFailed):
            return Failure(lookup)
        sessions = collect((yield from read_each(self._sessions, mentions)))
        return sessions.bind(lambda read: references_for(read, lookup, self._budget))

    def _selected(self, route: Route | None, agent: object) -> Route | None:
        if route is not None:
            expect("route", route, Route)
        if agent is None:
            return route
        if self._observer is None:
            raise BadInput("to prepare for an agent, give the preparer the observer of its assemblies")
        return self._observer.route_for(agent, route)
