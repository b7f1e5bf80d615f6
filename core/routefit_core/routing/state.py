"""A turn, and what the step function knows about it so far."""

from collections.abc import Mapping
from enum import Enum, IntEnum, auto

from attrs import field, frozen

from routefit_core.capacity import Capacity, Missing
from routefit_core.compaction.policy import CompactionPolicy
from routefit_core.errors import BadInput
from routefit_core.fallback.estimates import Estimate
from routefit_core.fallback.fingerprints import Draft
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Served
from routefit_core.fallback.policy import DEFAULT_ROUTING, RoutingPolicy
from routefit_core.fallback.spoilage import Baseline
from routefit_core.references.budget import DEFAULT_BUDGET, BudgetPolicy
from routefit_core.references.citing import Citation
from routefit_core.references.excerpts import Excerpt
from routefit_core.references.mentions import Mention
from routefit_core.references.placing import Placed
from routefit_core.routes import Route
from routefit_core.routing.actions import Action, Done
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.requests import Request


class Owner(Enum):
    """Who walks the chain."""

    ROUTEFIT = auto()
    FRAMEWORK = auto()
    """It offers one route at a time, and says when it has run out."""
    SILENT_FRAMEWORK = auto()
    """It offers one route at a time, and never says whether another follows."""


class Mentions(Enum):
    """What becomes of the mentions that the user has typed."""

    TEXT = auto()
    """There is no session source, so they are plain text."""
    READ = auto()
    STAGED = auto()
    """Their sessions have been read already, and are staged in the request."""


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
    owner: Owner = Owner.ROUTEFIT
    compaction: CompactionPolicy | None = None
    mentions: Mentions = Mentions.TEXT
    is_stream: bool = False


class Round(IntEnum):
    """The order of the queue: from the likeliest to give a whole answer to the least likely."""

    FIRST = auto()
    NEARLY_FULL = auto()
    FAILING = auto()
    REFUSED = auto()
    ADJUSTED = auto()
    CUTTING = auto()


@frozen
class Try:
    """A place in the queue. After the first round a route is asked whatever its evidence says."""

    route: Route
    prompt: Prompt
    round: Round = Round.FIRST
    reference_bytes: int | None = None


@frozen
class Call:
    """What was known when a route was called."""

    lookup: Capacity | Missing
    draft: Draft
    baseline: Baseline | None
    placed: tuple[Placed, ...] = ()
    estimate: Estimate | None = None


@frozen
class Progress:
    """What a turn has gathered. The first of `queue` is the try in hand, and `cut` the answer of last resort.

    `bug` is what a sender raised while an earlier route was still waiting. It is raised if that route does not serve.
    """

    ledger: Ledger
    attempts: tuple[Attempt, ...] = ()
    queue: tuple[Try, ...] = ()
    citations: tuple[Citation, ...] = ()
    excerpts: Mapping[str, Excerpt] | None = None
    cut: Served[object] | None = None
    all_offered: bool = False
    bug: Exception | None = field(default=None, repr=False)


@frozen
class State:
    """`pending` is what the next step needs: the call that was sent, or the lookup that waits for sessions."""

    turn: Turn
    progress: Progress
    action: Action
    pending: Call | Capacity | Missing | None = None

    @property
    def ledger(self) -> Ledger:
        return self.progress.ledger

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return self.progress.attempts

    @property
    def served(self) -> Served[object] | None:
        """The answer, if the turn ended with one."""
        return self.action.result.value_or(None) if isinstance(self.action, Done) else None

    @property
    def problem(self) -> BadInput | None:
        """What was wrong with the turn's input, if it ended on that."""
        failure = self.action.result.swap().value_or(None) if isinstance(self.action, Done) else None
        return failure if isinstance(failure, BadInput) else None
