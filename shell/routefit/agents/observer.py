"""Note the route that each agent's latest prompt assembly captured, on a host's waterfall or on this minimal one."""

import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any, Protocol, Self, TypeAlias

from routefit_core import BadInput, Route
from routefit_core.routes import Assembled, choose_route
from routefit_core.wire.shapes import dig

Listener: TypeAlias = Callable[[Any, Any, Callable[[Any], Any]], Any]


class Waterfall:
    """Nested listeners. Each is `listener(agent, assembly, proceed)`, and calls `proceed(assembly)` to run the rest."""

    def __init__(self) -> None:
        self._listeners: dict[object, tuple[bool, Listener]] = {}

    def listen(self, listener: Listener, *, outermost: bool = False) -> Callable[[], object]:
        """Add a listener inside the earlier ones, or outside them. Return a function that removes it."""
        key = object()
        self._listeners[key] = (outermost, listener)
        return lambda: self._listeners.pop(key, None)

    def assemble(self, agent: object, assembly: Any) -> Any:
        return _run(self._in_order(), agent, assembly)

    async def aassemble(self, agent: object, assembly: Any) -> Any:
        """As `assemble`, where `proceed` returns an awaitable."""
        return await _arun(self._in_order(), agent, assembly)

    def _in_order(self) -> list[Listener]:
        listeners = list(self._listeners.values())
        return [one for outermost, one in reversed(listeners) if outermost] + [
            one for outermost, one in listeners if not outermost
        ]


def _run(listeners: Sequence[Listener], agent: object, assembly: Any) -> Any:
    return listeners[0](agent, assembly, partial(_run, listeners[1:], agent)) if listeners else assembly


async def _arun(listeners: Sequence[Listener], agent: object, assembly: Any) -> Any:
    result = listeners[0](agent, assembly, partial(_arun, listeners[1:], agent)) if listeners else assembly
    return await result if isawaitable(result) else result


class Listenable(Protocol):
    def listen(self, listener: Listener, *, outermost: bool) -> Callable[[], object]: ...


class RouteObserver:
    """Listens outermost on a waterfall until it is closed. Agents are known by identity, and never kept alive.

    `route_of` reads the route from a finished assembly. By default that is its `route` key or attribute.
    """

    def __init__(self, waterfall: Listenable, route_of: Callable[[Any], Route | None] | None = None) -> None:
        self._route_of = route_of or _route_field
        self._noted: dict[int, tuple[weakref.ref[object], Assembled]] = {}
        self._remove: Callable[[], object] | None = waterfall.listen(self._listen, outermost=True)

    def route_for(self, agent: object, options: Route | None = None) -> Route | None:
        """The route of the agent's latest completed assembly, or `options` if it has had none."""
        noted = self._noted.get(id(agent))
        return choose_route(noted[1] if noted else None, options)

    def close(self) -> None:
        """Stop listening and forget every agent."""
        remove, self._remove = self._remove, None
        if remove:
            remove()
        self._noted.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listen(self, agent: object, assembly: Any, proceed: Callable[[Any], Any]) -> Any:
        result = proceed(assembly)
        return self._note_later(agent, result) if isawaitable(result) else self._note(agent, result)

    async def _note_later(self, agent: object, result: Awaitable[Any]) -> Any:
        return self._note(agent, await result)

    def _note(self, agent: object, result: Any) -> Any:
        if agent is not None and self._remove:
            key, noted = id(agent), self._noted
            try:
                alive = weakref.ref(agent, lambda _: noted.pop(key, None))
            except TypeError:
                raise BadInput(
                    f"an agent must allow weak references: give {type(agent).__name__} a __weakref__ slot"
                ) from None
            noted[key] = (alive, Assembled(self._route_of(result)))
        return result


def _route_field(assembly: Any) -> Route | None:
    route = dig(assembly, "route") or getattr(assembly, "route", None)
    if route is not None and not isinstance(route, Route):
        raise BadInput(f"the assembly's route is {type(route).__name__}, not a Route: pass route_of to convert it")
    return route
