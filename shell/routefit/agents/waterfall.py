"""A minimal prompt-assembly waterfall, for hosts that have none."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any, TypeAlias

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
