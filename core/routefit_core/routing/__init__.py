"""Every transition of a routed request, as one pure step function. ADR 0015 has the rules.

`begin` gives the first state. A driver performs `state.action`, passes what happened to `step`, and stops at `Done`.

    LookUp: route             -> a Capacity, Missing or LookupFailed
    Read: mentions            -> Loaded
    Send: route, request      -> Answered or Raised
    Summarise: route, request -> Answered or Raised
    Probe: route, request     -> Probed

If a framework walks the chain, the state is `Paused` after each route. Go on with `offer` or `out_of_routes`.
"""

from routefit_core.routing.actions import (
    Action,
    Done,
    LookUp,
    Paused,
    Probe,
    Propagate,
    Read,
    Send,
    State,
    Summarise,
    Summarised,
)
from routefit_core.routing.events import CLEARED, Answered, Event, Loaded, Probed, Raised, Replied
from routefit_core.routing.frameworks import offer, out_of_routes
from routefit_core.routing.state import Mentions, Owner, Turn
from routefit_core.routing.transitions import begin, step

__all__ = [
    "CLEARED", "Action", "Answered", "Done", "Event", "Loaded", "LookUp", "Mentions", "Owner", "Paused", "Probe",
    "Probed", "Propagate", "Raised", "Read", "Replied", "Send", "State", "Summarise", "Summarised", "Turn", "begin",
    "offer", "out_of_routes", "step",
]  # fmt: skip
