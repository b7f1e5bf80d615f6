"""A turn, and the step function's own notes on it."""

from attrs import field, frozen

from routefit_core.capacity import Capacity, Missing
from routefit_core.fallback.evidence import Fingerprint, StatedLimit
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt
from routefit_core.fallback.policy import DEFAULT_ROUTING, RoutingPolicy
from routefit_core.references.budget import DEFAULT_BUDGET, BudgetPolicy
from routefit_core.references.mentions import Mention
from routefit_core.routes import Reading, Route
from routefit_core.routing.actions import Action
from routefit_core.sessions.session import Session
from routefit_core.wire.prompts import Prompt, Settings
from routefit_core.wire.requests import Request


@frozen
class Turn:
    """One request and the rules for routing it. `now` is seconds since the epoch."""

    chain: tuple[Route, ...]
    request: Request | Prompt = field(repr=False)
    now: int
    cited: tuple[Mention | str, ...] = ()
    own_id: str | None = None
    pin: Route | None = None
    summary_tokens: int | None = None
    budget: BudgetPolicy = DEFAULT_BUDGET
    policy: RoutingPolicy = DEFAULT_ROUTING


@frozen
class Try:
    """A place in the queue. A retry also says how large its references may be."""

    route: Route
    prompt: Prompt
    retries: int = 0
    max_bytes: int | None = None


@frozen
class Call:
    """What was known when a route was called."""

    lookup: Capacity | Missing
    limit: StatedLimit | None
    settings: Settings
    fingerprint: Fingerprint | None
    earlier: Reading | None


@frozen
class Progress:
    """What a turn has gathered. The first of `queue` is the try in hand."""

    ledger: Ledger
    attempts: tuple[Attempt, ...] = ()
    queue: tuple[Try, ...] = ()
    mentions: tuple[Mention, ...] = ()
    sessions: tuple[Session, ...] = ()


@frozen
class State:
    turn: Turn
    progress: Progress
    action: Action
    notes: Call | Capacity | Missing | None = None
