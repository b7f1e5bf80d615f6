"""Every transition of a routed request, as one pure step function. ADR 0015 has the rules.

`begin` gives the first state. A driver performs `state.action`, passes what happened to `step`, and stops at `Done`.

    LookUp: route             -> a Capacity, Missing or LookupFailed
    Read: mentions            -> Loaded
    Send: route, request      -> Answered or Raised
    Summarise: route, request -> Answered or Raised
    Probe: route, request     -> Probed
"""

from routefit_core.routing.state import (
    Action,
    Answered,
    Done,
    Event,
    Loaded,
    LookUp,
    Paused,
    Probe,
    Probed,
    Propagate,
    Raised,
    Read,
    Replied,
    Send,
    State,
    Summarise,
    Turn,
)
from routefit_core.routing.transitions import begin, step

__all__ = [
    "Action", "Answered", "Done", "Event", "Loaded", "LookUp", "Paused", "Probe", "Probed", "Propagate", "Raised",
    "Read", "Replied", "Send", "State", "Summarise", "Turn", "begin", "step",
]  # fmt: skip
