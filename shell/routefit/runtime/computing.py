"""Keep the core's work on a very long history from blocking an event loop."""

from collections.abc import Callable
from typing import Any

from routefit.runtime.effects import Blocking, Program
from routefit_core.routing import State


def computed[T](state: State, function: Callable[[Any], T], argument: object) -> Program[T]:
    """Under async, slow work runs in a thread. For a usual history, a thread would cost more than it saves."""
    if not state.is_slow:
        return function(argument)
    result: T = yield Blocking(function, argument)
    return result
