"""The preflight: which routes to try, each judged on its own numbers alone."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from fractions import Fraction
from typing import Protocol

from attrs import field, frozen
from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, Lookup, Source, checked
from routefit_core.counts import at_least, exact_share
from routefit_core.errors import BadInput, RoutefitError
from routefit_core.routes import Reading, Route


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
    """Why a route is tried (the first four) or skipped."""

    FITS = "fits"
    NO_READING = "no_reading"
    NO_CAPACITY = "no_capacity"
    CATALOG_ONLY = "catalog_only"
    TOO_FULL = "too_full"
    REFUSED_BEFORE = "refused_before"
    NO_SUMMARY_ROOM = "no_summary_room"
    NO_REFERENCE_ROOM = "no_reference_room"
    NOT_PINNED = "not_pinned"
    NO_VISION = "no_vision"


COMPACT = "Compact the conversation or roll over to a new one."
_NEEDS = "its own {tokens:,} tokens need a window of {required:,}"
# A reason with advice is a reason to skip.
_WORDS: dict[Reason, tuple[str, str | None]] = {
    Reason.FITS: (_NEEDS + ", and it has {limit:,}", None),
    Reason.NO_READING: ("it has no reading of its own", None),
    Reason.NO_CAPACITY: ("it counted {tokens:,} tokens, but its window is unknown", None),
    Reason.CATALOG_ONLY: (_NEEDS + ", but only a catalog says that it has {limit:,}", None),
    Reason.TOO_FULL: (_NEEDS + ", and it has {limit:,}", COMPACT),
    Reason.REFUSED_BEFORE: ("it refused this request, or the start of it, as too long", COMPACT),
    Reason.NO_SUMMARY_ROOM: (
        "with the summary and margin, " + _NEEDS + ", and it has {limit:,}",
        "Ask for a shorter summary, or summarise on another route.",
    ),
    Reason.NO_REFERENCE_ROOM: ("its window has no room for the references", "Cite fewer sessions."),
    Reason.NOT_PINNED: ("the request is pinned to another route", "Drop the pin to use it."),
    Reason.NO_VISION: ("the request has images, and it takes none", "Remove the images to use it."),
}


@frozen
class Verdict:
    """Whether to try one route, why, and the numbers behind it."""

    route: Route
    reason: Reason
    tokens: int | None = None
    required_tokens: int | None = None
    limit_tokens: int | None = None

    @property
    def skip(self) -> bool:
        return _WORDS[self.reason][1] is not None

    @property
    def why(self) -> str:
        return _WORDS[self.reason][0].format(tokens=self.tokens, required=self.required_tokens, limit=self.limit_tokens)

    @property
    def advice(self) -> str:
        return _WORDS[self.reason][1] or ""

    def __str__(self) -> str:
        return f"{self.route}: {'skip' if self.skip else 'try'}, {self.why}"


@frozen
class Plan:
    """A verdict for every route of the chain, in order."""

    verdicts: tuple[Verdict, ...]

    @property
    def routes(self) -> tuple[Route, ...]:
        """The routes to try."""
        return tuple(verdict.route for verdict in self.verdicts if not verdict.skip)


class Attempt(Protocol):
    """What became of a route that did not serve. Its `str` is one line, with no conversation text."""

    @property
    def route(self) -> Route | None: ...
    @property
    def advice(self) -> str: ...


class NoRoute(RoutefitError):
    """Every route was skipped or failed. Printed, it gives each route, what happened and what to do."""

    def __init__(self, attempts: tuple[Attempt, ...]) -> None:
        super().__init__(attempts)
        self.attempts = attempts

    @property
    def rollover_due(self) -> bool:
        """Whether a shorter conversation would let some route back in."""
        return any(COMPACT in attempt.advice for attempt in self.attempts)

    def __str__(self) -> str:
        lines = [f"  {attempt}. {attempt.advice}" for attempt in self.attempts] or ["  The chain is empty."]
        return "\n".join(["No route can take this request.", *lines])


def judge(
    route: Route,
    known: Lookup | None,
    reading: Reading | None,
    policy: RoutingPolicy = DEFAULT_ROUTING,
    *,
    refused: bool = False,
    pin: Route | None = None,
    has_images: bool = False,
    summary_tokens: int | None = None,
) -> Verdict:
    """Judge one route. `known`, `reading` and `refused` must be that route's own."""
    capacity = known if isinstance(known, Capacity) else None
    limit = capacity.limit_tokens if capacity else None
    if pin is not None and route != pin:
        return Verdict(route, Reason.NOT_PINNED)
    if has_images and is_blind(capacity):
        return Verdict(route, Reason.NO_VISION)
    if refused or reading is None:
        return Verdict(route, Reason.REFUSED_BEFORE if refused else Reason.NO_READING, limit_tokens=limit)
    required = policy.required_tokens(reading)
    if capacity is None:
        return Verdict(route, Reason.NO_CAPACITY, reading.tokens, required)
    reason = Reason.TOO_FULL if policy.is_past(reading, capacity) else Reason.FITS
    # A refusal's limit may be an input cap, which leaves the room for output unknown.
    if reason is Reason.FITS and summary_tokens is not None and capacity.source is not Source.REFUSAL:
        with_summary = reading.tokens + summary_tokens + policy.summary_margin_tokens
        if with_summary > capacity.window_tokens:
            reason, required, limit = Reason.NO_SUMMARY_ROOM, with_summary, capacity.window_tokens
    if reason is not Reason.FITS and not capacity.may_skip:
        reason = Reason.CATALOG_ONLY
    return Verdict(route, reason, reading.tokens, required, limit)


def is_blind(known: Lookup | None) -> bool:
    """Say whether a source that may skip a route reports that it has no vision."""
    return isinstance(known, Capacity) and known.vision is False and known.may_skip


def plan_of(verdicts: Iterable[Verdict]) -> Result[Plan, NoRoute]:
    plan = Plan(tuple(verdicts))
    return Success(plan) if plan.routes else Failure(NoRoute(plan.verdicts))


def preflight(
    chain: Iterable[Route],
    capacities: Mapping[Route, Lookup],
    readings: Iterable[Reading] = (),
    *,
    pin: Route | None = None,
    has_images: bool = False,
    policy: RoutingPolicy = DEFAULT_ROUTING,
) -> Result[Plan, NoRoute]:
    """Skip each route whose own latest reading needs more than its own known capacity.

    >>> small, large = Route("local", "small"), Route("hosted", "large")
    >>> windows = {small: Capacity(window_tokens=1_000)}
    >>> preflight([small, large], windows, [Reading(large, 900_000)]).unwrap().routes == (small, large)
    True
    >>> print(preflight([small, large], windows, [Reading(small, 951)]).unwrap().verdicts[0])
    local/small: skip, its own 951 tokens need a window of 1,002, and it has 1,000
    """
    own = {reading.route: reading for reading in readings}
    return plan_of(
        judge(route, checked(capacities.get(route)), own.get(route), policy, pin=pin, has_images=has_images)
        for route in chain
    )


def plan_summary(
    prefix: Reading, capacities: Mapping[Route, Lookup], summary_tokens: int, *, policy: RoutingPolicy = DEFAULT_ROUTING
) -> Result[Plan, NoRoute]:
    """Pin a cached-prefix summary to the route that measured the prefix, if it has room. An exact fit is a fit."""
    known = checked(capacities.get(prefix.route))
    return plan_of([judge(prefix.route, known, prefix, policy, summary_tokens=summary_tokens)])


def rollover_due(
    reading: Reading, capacities: Mapping[Route, Lookup], *, policy: RoutingPolicy = DEFAULT_ROUTING
) -> Result[bool, BadInput]:
    """Say whether a reading is past the preflight's threshold on its own route. A `Failure` if that can't be known."""
    known = checked(capacities.get(reading.route))
    if not isinstance(known, Capacity):
        return Failure(BadInput(f"the window of {reading.route} is unknown"))
    return Success(policy.is_past(reading, known))
