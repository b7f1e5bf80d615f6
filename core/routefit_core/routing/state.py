"""A turn, what the step function knows about it so far, what it asks a driver to do, and what the driver reports."""

from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum, auto
from typing import Any, TypeAlias

from attrs import field, frozen
from returns.result import Result

from routefit_core.capacity import Capacity, Lookup, Missing
from routefit_core.compaction.asking import Piece
from routefit_core.compaction.summaries import Summaries, Summary
from routefit_core.compaction.timing import CompactionPolicy
from routefit_core.compaction.views import View
from routefit_core.errors import BadInput
from routefit_core.fallback.cuts import Baseline, Estimate
from routefit_core.fallback.evidence import Draft, Window, window_of
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Compaction, Failed, NoRoute, Served, Spoilt
from routefit_core.fallback.verdicts import DEFAULT_ROUTING, RoutingPolicy, Verdict
from routefit_core.references.block import Placed, References
from routefit_core.references.budget import DEFAULT_BUDGET, BudgetPolicy
from routefit_core.references.citing import Citation, Mention
from routefit_core.references.fitting import Excerpt
from routefit_core.references.staging import Unstaged
from routefit_core.routes import Route
from routefit_core.sessions.session import Session
from routefit_core.wire.prompts import Prompt, Request
from routefit_core.wire.replies import Reply


class Owner(Enum):
    """Who walks the chain."""

    ROUTEFIT = auto()
    FRAMEWORK = auto()
    """It offers one route at a time, and says when it has run out."""


class Mentions(Enum):
    """What becomes of the mentions that the user has typed."""

    TEXT = auto()
    """There is no session source, so they are plain text."""
    READ = auto()
    STAGED = auto()
    """Their sessions have been read already, and are staged in the request."""


@frozen
class Turn:
    """One request and the rules for routing it. `now` is seconds since the epoch.

    A framework prepares the request anew for each model, so a route may have its own in `requests`. `is_open` says that
    the host may fall back to routes that are not in `chain`. `can_probe` has the routes for which the driver can
    perform a `Probe`.
    """

    chain: tuple[Route, ...]
    request: Request = field(repr=False)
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
    requests: Mapping[Route, Request] = field(factory=dict, repr=False)
    is_open: bool = False
    can_probe: frozenset[Route] = frozenset()

    @property
    def may_lower_output(self) -> bool:
        """Not if a route that the host keeps to itself may take all of it."""
        return not (self.is_open and self.owner is Owner.ROUTEFIT)


class Round(IntEnum):
    """The order of the queue: from the likeliest to give a whole answer to the least likely."""

    FIRST = auto()
    NEARLY_FULL = auto()
    FAILING = auto()
    REFUSED = auto()
    ADJUSTED = auto()
    SUMMARISED = auto()
    CUTTING = auto()
    SHORTENED = auto()
    CUT_ANYWAY = auto()


@frozen
class Shortening:
    """A try on a view whose summary stands for `length` messages.

    With `most_bytes` the view may lose things: its summary may have gaps, and its tool results are cut to that size.
    """

    length: int
    most_bytes: int | None = None


@frozen
class Try:
    """A place in the queue. After the first round a route is asked whatever its evidence says."""

    route: Route
    round: Round = Round.FIRST
    output_tokens: int | None = None
    reference_bytes: int | None = None
    adjustments: int = 0
    shortening: Shortening | None = None
    room_tokens: int = 0

    @property
    def rank(self) -> tuple[int, int]:
        """Among tries that may lose things, the one that keeps most goes first."""
        return self.round, -(self.room_tokens or (self.shortening.most_bytes or 0 if self.shortening else 0))


@frozen
class Shaped:
    """The whole history with its cited text, the blocks of that text, and the view of it all that one route gets."""

    history: Prompt
    placed: tuple[Placed, ...]
    view: View


class Fit(Enum):
    """What the server itself has said about a request's size."""

    UNKNOWN = auto()
    """It can't be asked."""
    UNASKED = auto()
    FITS = auto()
    TOO_LONG = auto()


@frozen
class Call:
    """What was known when a route was called."""

    route: Route
    window: Window
    draft: Draft
    baseline: Baseline | None
    estimate: Estimate | None
    fit: Fit

    @property
    def prompt(self) -> Prompt:
        return self.draft.prompt


@frozen
class CutAnswer:
    """An answer from a prompt that was cut, or may have been. It is kept in case no route does better."""

    served: Served[object]
    failed: Failed

    @property
    def wholeness(self) -> tuple[bool, int]:
        """One that is only doubted beats a proven cut, and then the one that read more does."""
        return self.failed.spoilt is Spoilt.DOUBTFUL, self.failed.refusal.prompt_tokens or 0


class Output(Enum):
    """The limit that a summary request puts on its answer."""

    USUAL = auto()
    LARGER = auto()
    """An answer was cut off."""
    NONE = auto()
    """The sender does not know the setting."""


@frozen
class Writing:
    """A summary for `route`, as it stands. The first of `writers` is asked next: for all of it, or else by pieces."""

    route: Route
    summary: Summary
    writers: tuple[Route, ...]
    by_pieces: bool = False
    output: Output = Output.USUAL


@frozen
class Compacting:
    """What a turn has done about summaries.

    `asked` has each route and length that one was sought for. `too_many_bytes` is the least that each route has failed
    to take, and `failed_writers` are not asked for another summary. `before` is what the turn began with.
    """

    before: Summaries
    writing: Writing | None = None
    report: Compaction = field(factory=Compaction)
    calls: int = 0
    asked: frozenset[tuple[Route, int]] = frozenset()
    too_many_bytes: Mapping[Route, int] = field(factory=dict)
    failed_writers: frozenset[Route] = frozenset()


@frozen
class Progress:
    """What a turn has gathered. The first of `queue` is the try in hand, and `cut` the answer of last resort.

    `bug` is what a sender raised while an earlier route was still waiting. It is raised if that route does not serve.
    `unprobed` has the routes whose probe has just failed.
    """

    ledger: Ledger
    summaries: Summaries
    compacting: Compacting
    histories: Mapping[Route, Unstaged] = field(factory=dict)
    queue: tuple[Try, ...] = ()
    citations: tuple[Citation, ...] = ()
    lookups: Mapping[Route, Capacity | Missing] = field(factory=dict)
    attempts: tuple[Attempt, ...] = ()
    excerpts: Mapping[str, Excerpt] | None = None
    cut: CutAnswer | None = None
    all_offered: bool = False
    unprobed: frozenset[Route] = frozenset()
    bug: Exception | None = field(default=None, repr=False)

    def history(self, route: Route) -> Prompt:
        return self.histories[route].prompt

    def window(self, turn: Turn, route: Route) -> Window:
        return window_of(self.lookups.get(route, Missing.CAPACITY), self.ledger.limit(route), turn.now, turn.policy)


@frozen
class LookUp:
    """Find a route's capacity."""

    route: Route


@frozen
class Read:
    """Read the cited sessions."""

    mentions: tuple[Mention, ...]


@frozen
class Calling:
    """An action that calls a route. Send `request`, or build a framework's own request from `prompt`."""

    call: Call = field(repr=False)

    @property
    def route(self) -> Route:
        return self.call.route

    @property
    def prompt(self) -> Prompt:
        return self.call.prompt

    @property
    def request(self) -> dict[str, Any]:
        return self.prompt.request


@frozen
class Send(Calling):
    """Ask a route for the turn's answer. `verdict` says why it is tried."""

    verdict: Verdict
    shaped: Shaped = field(repr=False)

    @property
    def references(self) -> References | None:
        return self.shaped.placed[-1].references if self.shaped.placed else None


@frozen
class Summarise(Calling):
    """Ask a route for a summary of its cached view, or of a `piece` of transcript. The user never sees the answer.

    If the turn is a stream, stream this too, and report the list of all its events.
    """

    piece: Piece | None


@frozen
class Probe(Calling):
    """Ask Ollama whether a request fits, with `PROBE_FLAG` in the body. If it `wants_window`, get `/api/ps` too.

    `waiting` is the call that it is about, and `reply` what came of that if it has been made already.
    """

    wants_window: bool
    waiting: Send | Summarise = field(repr=False)
    reply: "Replied | None" = field(repr=False)


@frozen
class Done:
    result: Result[Served[Any], NoRoute | BadInput]


@frozen
class Propagate:
    """The sender raised something that is no provider's error. Raise it."""

    error: Exception = field(repr=False)


@frozen
class Paused:
    """A framework walks the chain, and it is its move. `wanted` is a route that it should offer again."""

    wanted: Route | None = None


@frozen
class Loaded:
    """What came of reading each mention, in order."""

    sessions: Sequence[Result[Session, BadInput]]


@frozen
class Answered:
    """A response, or a stream's events. Once the user has seen content it is `committed`, and can't fall back."""

    response: object = field(repr=False)
    committed: bool = False


@frozen
class Raised:
    error: Exception = field(repr=False)


@frozen
class Replied:
    """What `Answered` and `Raised` are read into. A driver that has read the response or error itself reports this.

    `received` is what the model really got, if something changed the request after it was sent.
    """

    reply: Reply
    response: object = field(repr=False)
    committed: bool = False
    received: Request | None = field(default=None, repr=False)


@frozen
class Probed:
    """The responses to a probe and to `/api/ps`. One that failed, or was not asked for, is `None`."""

    rendered: object = field(repr=False)
    running: object = field(repr=False)


Action: TypeAlias = LookUp | Read | Send | Summarise | Probe | Done | Propagate | Paused
Event: TypeAlias = Lookup | Loaded | Answered | Raised | Replied | Probed


@frozen
class State:
    """Keep the last state's `ledger` and `summaries` for the conversation's next turn."""

    turn: Turn
    progress: Progress
    action: Action

    @property
    def ledger(self) -> Ledger:
        return self.progress.ledger

    @property
    def summaries(self) -> Summaries:
        return self.progress.summaries

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return self.progress.attempts

    @property
    def served(self) -> Served[object] | None:
        """The answer, if the turn ended with one."""
        return self.action.result.value_or(None) if isinstance(self.action, Done) else None

    @property
    def failure(self) -> NoRoute | BadInput | None:
        return self.action.result.swap().value_or(None) if isinstance(self.action, Done) else None
