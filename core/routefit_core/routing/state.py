"""A turn, and what the step function knows about it so far."""

from collections.abc import Mapping
from enum import Enum, IntEnum, auto
from math import inf
from typing import Any

from attrs import evolve, field, frozen

from routefit_core.compaction.summaries import Summaries, Summary, Void
from routefit_core.compaction.timing import DEFAULT_COMPACTION, CompactionPolicy, Sizing, sizing_of
from routefit_core.compaction.views import View
from routefit_core.errors import MAX_COUNT, BadInput, is_count, quoted
from routefit_core.fallback.cuts import Baseline, Estimate
from routefit_core.fallback.evidence import Draft, LearnedLimit, Window, Withheld, window_of
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Compaction, Failed, Served, Spoilt
from routefit_core.fallback.pacing import Pacing
from routefit_core.fallback.verdicts import DEFAULT_ROUTING, RoutingPolicy
from routefit_core.references.block import Placed
from routefit_core.references.budget import DEFAULT_BUDGET, BudgetPolicy
from routefit_core.references.citing import Citation, Mention
from routefit_core.references.fitting import Excerpt
from routefit_core.references.staging import Unstaged
from routefit_core.routes import Capacity, Missing, Route
from routefit_core.wire.digests import size_of
from routefit_core.wire.messages import Entry
from routefit_core.wire.prompts import Prompt, Request

_NOTHING_DONE = Compaction()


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
    perform a `Probe`. A turn that `only_summarises` asks for no answer, and ends in `Summarised`. If it
    `has_later_middleware`, that may change a request after it is sent, and the driver reports what the model received.
    If it `may_end_early`, the host may give up at the chain's last error, before a route that was put off is asked.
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
    only_summarises: bool = False
    has_later_middleware: bool = False
    may_end_early: bool = False

    @property
    def problem(self) -> BadInput | None:
        if not self.chain:
            return BadInput("the chain has no route")
        if self.pin is not None and self.pin not in self.chain:
            named = self.pin if isinstance(self.pin, Route) else quoted(self.pin)
            return BadInput(f"the request is pinned to {named}, which is not a Route of the chain")
        if self.only_summarises and not self.compaction:
            return BadInput("a summary can only be used with compact=True")
        if self.summary_tokens is not None and self.pin is None:
            return BadInput("a summary must be pinned to the route that holds its prefix")
        if self.summary_tokens is not None and not is_count(self.summary_tokens):
            return BadInput(f"summary_tokens must be a positive whole number, not {quoted(self.summary_tokens)}")
        return None

    @property
    def is_last_chance(self) -> bool:
        """Whether the host may end the turn if the route in hand does not serve now."""
        return self.may_end_early and not self.is_open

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
    priority: int = 0
    """Among the tries of a round that may lose things, the highest goes first. It grows with the room that one has."""


@frozen
class Shaped:
    """The whole history with its cited text, the blocks of that text, and the view of it all that one route gets."""

    history: Prompt
    placed: tuple[Placed, ...]
    view: View


class ProbeStatus(Enum):
    """What the server itself has said about a request's size."""

    CANNOT_ASK = auto()
    NOT_YET_ASKED = auto()
    FITS = auto()
    LIKELY_FITS = auto()
    """It said so of a request that was not quite this one, or that has images. A count may still show a cut."""
    TOO_LONG = auto()


@frozen
class Call:
    """What was known when a route was called.

    `offered` is the request before a later middleware had it, and is `None` if that trimmed it.
    """

    route: Route
    window: Window
    draft: Draft
    baseline: Baseline | None
    estimate: Estimate | None
    probe_status: ProbeStatus
    offered: Draft | None

    @property
    def prompt(self) -> Prompt:
        return self.draft.prompt


@frozen
class CutAnswer:
    """An answer from a prompt that was cut, or may have been. It is kept in case no route does better."""

    served: Served[object]
    failed: Failed
    view_digest: str

    @property
    def wholeness(self) -> tuple[bool, int]:
        """One that is only doubted beats a proven cut, and of proven cuts the one that read more does."""
        return (True, 0) if self.failed.spoilt is Spoilt.DOUBTFUL else (False, self.failed.refusal.prompt_tokens or 0)


class Output(Enum):
    """The limit that a summary request puts on its answer."""

    USUAL = auto()
    LARGER = auto()
    """An answer was cut off."""
    NONE = auto()
    """The sender does not know the setting."""


@frozen
class Writing:
    """A summary for `route`, as it stands. The first of `writers` is asked next: for all of it, or else by pieces.

    `sizing` is the route's. It and `is_masked` are as they were when the lines of the summary's view were chosen.
    """

    route: Route
    sizing: Sizing
    is_masked: bool
    summary: Summary
    writers: tuple[Route, ...]
    by_pieces: bool = False
    output: Output = Output.USUAL
    rehearsed: tuple[Entry, ...] | None = field(default=None, repr=False)
    """The history's messages as they left later middleware, once a rehearsal has shown that."""

    @property
    def writer(self) -> Route:
        return self.writers[0]

    def with_next_writer(self) -> Writing:
        return evolve(self, writers=self.writers[1:], by_pieces=False, output=Output.USUAL)


@frozen
class Progress:
    """What a turn has gathered. The first of `queue` is the try in hand, and `cut` the answer of last resort.

    `bug` is what a sender raised while an earlier route was still waiting. It is raised if that route does not serve.
    `unprobed` has the routes whose probe has just failed, and `timed_out` those whose attempt a framework has cut
    short. `sought` has each route and length that a summary was sought for, and `too_many_bytes` the least that each
    route has failed to take. `dropped` says why each voided summary was dropped. `usual_pacing` is the pacing to go
    back to if the step is not cancelled during or after a summary.
    """

    turn: Turn
    ledger: Ledger
    summaries: Summaries
    first_summaries: Summaries
    histories: Mapping[Route, Unstaged] = field(factory=dict)
    queue: tuple[Try, ...] = ()
    citations: tuple[Citation, ...] = ()
    lookups: Mapping[Route, Capacity | Missing] = field(factory=dict)
    attempts: tuple[Attempt, ...] = ()
    excerpts: Mapping[str, Excerpt] | None = None
    cut: CutAnswer | None = None
    all_offered: bool = False
    bug: Exception | None = field(default=None, repr=False)
    unprobed: frozenset[Route] = frozenset()
    timed_out: frozenset[Route] = frozenset()
    report: Compaction = _NOTHING_DONE
    summary_calls: int = 0
    sought: frozenset[tuple[Route, int]] = frozenset()
    too_many_bytes: Mapping[Route, int] = field(factory=dict)
    failed_writers: frozenset[Route] = frozenset()
    dropped: tuple[Void, ...] = ()
    usual_pacing: Pacing | None = None

    @property
    def compaction(self) -> CompactionPolicy:
        return self.turn.compaction or DEFAULT_COMPACTION

    @property
    def pacing(self) -> Pacing:
        return self.usual_pacing or self.ledger.pacing

    @property
    def is_masked(self) -> bool:
        """Whether later middleware has been seen to withhold anything. A view then divides no message."""
        return self.ledger.withheld is not Withheld.NOTHING

    @property
    def first_history(self) -> Prompt:
        return next(iter(self.histories.values())).prompt

    def history(self, route: Route) -> Prompt:
        return self.histories[route].prompt

    def summaries_of(self, route: Route) -> list[Summary]:
        """Those that still stand for the start of this route's history, whichever route they were written for."""
        return [one for one in self.summaries.of(self.history(route)) if not one.is_version_1]

    def window(self, route: Route) -> Window:
        lookup = self.lookups.get(route, Missing.CAPACITY)
        return window_of(lookup, self.ledger.limit(route), self.turn.now, self.turn.policy)

    def sizing(self, route: Route) -> Sizing:
        return sizing_of(self.window(route).likely, self.ledger.get(route), self.too_many_bytes.get(route))

    def room_tokens(self, route: Route) -> float:
        """For comparing routes. One whose limit is unknown may be the largest."""
        return self.sizing(route).limit_tokens or inf

    def reserve_tokens(self, route: Route) -> int:
        """The tokens that are kept for a summary that is to fit this route."""
        return self.compaction.reserve_tokens(self.sizing(route).limit_tokens)

    def with_habits(self, route: Route, **changes: Any) -> Progress:
        return evolve(self, ledger=self.ledger.with_habits(route, self.turn.now, **changes))

    def with_pacing(self, pacing: Pacing) -> Progress:
        return evolve(self, ledger=evolve(self.ledger, pacing=pacing))

    def with_stated_limit(self, route: Route, tokens: int) -> Progress:
        stated = LearnedLimit(
            route_key=route.key,
            tokens=tokens,
            taken_at=self.turn.now,
            is_stated=True,
            reported_tokens=self.window(route).reported_tokens,
        )
        return evolve(self, ledger=self.ledger.with_limit(route, stated))

    def with_sought(self, route: Route, length: int) -> Progress:
        return evolve(self, sought=self.sought | {(route, length)})

    def with_too_long(self, call: Call) -> Progress:
        size_bytes = min(size_of(call.prompt).weight_bytes, self.too_many_bytes.get(call.route, MAX_COUNT))
        return evolve(self, too_many_bytes={**self.too_many_bytes, call.route: size_bytes})
