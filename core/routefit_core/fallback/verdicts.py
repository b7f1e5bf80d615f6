"""Whether to try one route, judged on its own numbers alone. ADR 0005 has the rules."""

from enum import StrEnum
from fractions import Fraction

from attrs import evolve, field, frozen

from routefit_core.errors import Advises, BadInput, Remedy, at_least, exact_share
from routefit_core.routes import Capacity, Lookup, Reading, Route, Source


def _threshold(value: float | Fraction) -> Fraction:
    if not (threshold := exact_share("threshold", value)):
        raise BadInput("threshold must be more than 0")
    return threshold


@frozen(kw_only=True)
class RoutingPolicy:
    """How full a window may get, how long evidence counts, and the safety margin after a summary."""

    threshold: Fraction = field(default=Fraction("0.95"), converter=_threshold)
    evidence_seconds: int = field(default=3_600, validator=at_least(0))
    summary_margin_tokens: int = field(default=256, validator=at_least(0))

    def required_tokens(self, reading: Reading) -> int:
        """The window that a reading needs: its count over the threshold, rounded up."""
        return -(-reading.tokens * self.threshold.denominator // self.threshold.numerator)

    def is_past(self, reading: Reading, capacity: Capacity) -> bool:
        """The one test behind both the preflight and rollover."""
        return self.required_tokens(reading) > capacity.limit_tokens


DEFAULT_ROUTING = RoutingPolicy()


class Reason(StrEnum):
    """Why a route is tried or skipped."""

    FITS = "fits"
    NO_READING = "no_reading"
    NO_CAPACITY = "no_capacity"
    CATALOG_ONLY = "catalog_only"
    LAST_RESORT = "last_resort"
    SERVER_DECIDES = "server_decides"
    TOO_FULL = "too_full"
    OUTGROWN = "outgrown"
    REFUSED_BEFORE = "refused_before"
    CUT_BEFORE = "cut_before"
    MAY_CUT = "may_cut"
    SAFER_ONE_WAITS = "safer_one_waits"
    KEEPS_FAILING = "keeps_failing"
    OUTPUT_CAPPED = "output_capped"
    NO_SUMMARY_ROOM = "no_summary_room"
    NO_REFERENCE_ROOM = "no_reference_room"
    NOT_PINNED = "not_pinned"
    NO_VISION = "no_vision"


_REASONS_TO_TRY = frozenset(
    {Reason.FITS, Reason.NO_READING, Reason.NO_CAPACITY, Reason.CATALOG_ONLY, Reason.LAST_RESORT, Reason.SERVER_DECIDES}
)
_FOR_SIZE = (
    Reason.TOO_FULL,
    Reason.OUTGROWN,
    Reason.REFUSED_BEFORE,
    Reason.CUT_BEFORE,
    Reason.MAY_CUT,
    Reason.SAFER_ONE_WAITS,
)
_REMEDIES = {
    **dict.fromkeys(_FOR_SIZE, Remedy.COMPACT),
    Reason.KEEPS_FAILING: Remedy.CHECK_SERVER,
    Reason.OUTPUT_CAPPED: Remedy.LESS_OUTPUT,
    Reason.NO_SUMMARY_ROOM: Remedy.SHORTER_SUMMARY,
    Reason.NO_REFERENCE_ROOM: Remedy.FEWER_SESSIONS,
    Reason.NOT_PINNED: Remedy.DROP_PIN,
    Reason.NO_VISION: Remedy.DROP_IMAGES,
}
_NEEDS = "its own {tokens:,} tokens need a window of {required:,}"
_WORDS = {
    Reason.FITS: _NEEDS + ", and it has {limit:,}",
    Reason.NO_READING: "it has no reading of its own",
    Reason.NO_CAPACITY: "it counted {tokens:,} tokens, but its window is unknown",
    Reason.CATALOG_ONLY: _NEEDS + ", but only a catalog says that it has {limit:,}",
    Reason.TOO_FULL: _NEEDS + ", and it has {limit:,}",
    Reason.REFUSED_BEFORE: "it refused this request, or the start of it, as too long",
    Reason.OUTGROWN: "this request takes at least {required:,} tokens, and it has {limit:,}",
    Reason.CUT_BEFORE: "it cut this request, or the start of it",
    Reason.MAY_CUT: "it cuts silently at {limit:,} tokens, and this request needs about {required:,}",
    Reason.SAFER_ONE_WAITS: "it might cut this request, so an earlier route that is only nearly full goes first",
    Reason.KEEPS_FAILING: "it keeps failing on this conversation, which another route serves",
    Reason.OUTPUT_CAPPED: "it allows {limit:,} tokens of output, and the request asks for {required:,}",
    Reason.SERVER_DECIDES: "it may be too full, but its server can be asked",
    Reason.LAST_RESORT: "no other route has served",
    Reason.NO_SUMMARY_ROOM: "with the summary and margin, " + _NEEDS + ", and it has {limit:,}",
    Reason.NO_REFERENCE_ROOM: "its window has no room for the references",
    Reason.NOT_PINNED: "the request is pinned to another route",
    Reason.NO_VISION: "the request has images, and it takes none",
}


@frozen
class Verdict(Advises):
    """Whether to try one route, why, and the numbers behind it."""

    route: Route
    reason: Reason
    tokens: int | None = None
    required_tokens: int | None = None
    limit_tokens: int | None = None

    @property
    def skip(self) -> bool:
        return self.reason not in _REASONS_TO_TRY

    @property
    def remedy(self) -> Remedy | None:
        return _REMEDIES.get(self.reason)

    @property
    def why(self) -> str:
        return _WORDS[self.reason].format(tokens=self.tokens, required=self.required_tokens, limit=self.limit_tokens)

    def __str__(self) -> str:
        return f"{self.route}: {'skip' if self.skip else 'try'}, {self.why}"


def judge(
    route: Route,
    lookup: Lookup | None,
    reading: Reading | None,
    policy: RoutingPolicy = DEFAULT_ROUTING,
    *,
    barred: Reason | None = None,
    pin: Route | None = None,
    has_images: bool = False,
    summary_tokens: int | None = None,
) -> Verdict:
    """Judge one route. `lookup`, `reading` and `barred`, a reason from earlier calls, must be that route's own."""
    capacity = lookup if isinstance(lookup, Capacity) else None
    if pin is not None and route != pin:
        return Verdict(route, Reason.NOT_PINNED)
    if has_images and is_blind(capacity):
        return Verdict(route, Reason.NO_VISION)
    if barred or reading is None:
        return Verdict(route, barred or Reason.NO_READING, limit_tokens=capacity.limit_tokens if capacity else None)
    required_tokens = policy.required_tokens(reading)
    if capacity is None:
        return Verdict(route, Reason.NO_CAPACITY, tokens=reading.tokens, required_tokens=required_tokens)
    verdict = Verdict(
        route,
        Reason.TOO_FULL if policy.is_past(reading, capacity) else Reason.FITS,
        tokens=reading.tokens,
        required_tokens=required_tokens,
        limit_tokens=capacity.limit_tokens,
    )
    if summary_tokens is not None:
        verdict = _for_a_summary(verdict, reading, capacity, summary_tokens, policy)
    return evolve(verdict, reason=Reason.CATALOG_ONLY) if verdict.skip and not capacity.may_skip else verdict


def _for_a_summary(
    usual: Verdict, prefix: Reading, capacity: Capacity, summary_tokens: int, policy: RoutingPolicy
) -> Verdict:
    """A summary has its own test of room, which takes the place of the threshold. See ADR 0019."""
    if capacity.source is Source.REFUSAL:
        # A refusal's limit may be an input cap, which leaves the room for output unknown.
        fits = prefix.tokens <= capacity.limit_tokens
        return evolve(usual, reason=Reason.FITS, required_tokens=prefix.tokens) if fits else usual
    input_tokens = prefix.tokens + policy.summary_margin_tokens
    total_tokens = input_tokens + summary_tokens
    with_summary = evolve(usual, required_tokens=total_tokens, limit_tokens=capacity.window_tokens)
    if total_tokens > capacity.window_tokens:
        return evolve(with_summary, reason=Reason.NO_SUMMARY_ROOM)
    return evolve(with_summary, reason=Reason.FITS) if input_tokens <= capacity.limit_tokens else usual


def is_blind(lookup: Lookup | None) -> bool:
    """Say whether a source that may skip a route reports that it has no vision."""
    return isinstance(lookup, Capacity) and lookup.vision is False and lookup.may_skip
