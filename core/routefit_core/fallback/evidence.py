"""What one route showed about one request, and for how long that counts. ADR 0013 has the rules."""

from typing import TypeAlias

from attrs import field, frozen

from routefit_core.capacity import Capacity, Missing, Source, with_stated_limit
from routefit_core.fallback.fingerprints import Draft, Fingerprint
from routefit_core.fallback.policy import RoutingPolicy

_PROBE_SECONDS = 300
_MOST_SKIPS = 16
_ADVICE_LIFETIMES = 24


@frozen
class Counted:
    """The route served the request and counted its prompt.

    `missing_tokens` is how far the count was below its floor: too little to show a cut, but it adds up.
    `is_doubtful` says that an estimate suggested a cut. The count is then only a lower bound.
    `is_rough` says that it was below that floor although nothing was cut.
    """

    tokens: int
    answer_tokens: int = field(default=0, eq=False, repr=False)
    missing_tokens: int = field(default=0, eq=False, repr=False)
    is_doubtful: bool = field(default=False, repr=False)
    is_rough: bool = field(default=False, eq=False, repr=False)


@frozen
class Refused:
    """The route refused the request as too long: for its prompt alone, or perhaps with the output that it asked for."""

    prompt_alone: bool
    output_tokens: int | None = None
    excess_tokens: int = 0


@frozen
class Cut:
    """The route answered from part of the prompt. The whole would have taken at least `least_tokens`."""

    least_tokens: int


@frozen
class Rejected:
    """The route gave an unexplained 4xx this many times in a row, and is passed over for `skips_left` more steps."""

    times: int = 1
    skips_left: int = 0

    def again(self) -> "Rejected":
        return Rejected(self.times + 1, min(2 << min(self.times, _MOST_SKIPS), _MOST_SKIPS))


Finding: TypeAlias = Counted | Refused | Cut | Rejected


@frozen
class Evidence:
    """A route's latest finding. Times are seconds since the epoch.

    `reported_tokens` is the limit that a capacity service gave at the time. `passed_over` says that a later route of
    the chain then served. Only a route that is known to cut has a `scale`, which is for estimates of size.
    """

    route_key: str
    fingerprint: Fingerprint
    finding: Finding
    taken_at: int
    reported_tokens: int | None = None
    passed_over: bool = False
    scale: int | None = None


@frozen
class LearnedLimit:
    """A limit that a refusal stated, or else the most that was served just before an overflow.

    It describes the route, so it outlives the request.
    """

    route_key: str
    tokens: int
    taken_at: int
    is_stated: bool = True
    reported_tokens: int | None = None


@frozen
class Habits:
    """What a route has shown of itself that is about neither one request nor its window.

    `summary_failed_at` is the number of messages that the conversation had when the route last failed to summarise it,
    and `summary_failures` how many times in a row it has. `output_cap` is the most output that a refusal said that it
    allows, and when. `has_rough_counts` says that a count of its has shown that they can't be judged.
    """

    route_key: str
    taken_at: int = 0
    summary_failed_at: int = 0
    summary_failures: int = 0
    output_cap: tuple[int, int] | None = None
    is_ollama: bool = False
    probe_failed_at: int | None = None
    has_rough_counts: bool = False

    def output_cap_tokens(self, now: int, policy: RoutingPolicy) -> int | None:
        tokens, stated_at = self.output_cap or (None, now)
        return tokens if is_fresh(stated_at, now, policy.evidence_seconds) else None


@frozen
class Window:
    """All that is known now of one route's window.

    `lookup` is what the services say. `current` adds a limit that a refusal stated, and is what judges the route and
    sizes its references. `likely` says when to summarise. That bars no route, so weaker and older knowledge counts.
    """

    lookup: Capacity | Missing
    current: Capacity | Missing
    likely: Capacity | None

    @property
    def trusted_tokens(self) -> int | None:
        """The limit, if it is sure enough to put the route off."""
        return _trusted_tokens(self.current)

    @property
    def reported_tokens(self) -> int | None:
        return _trusted_tokens(self.lookup)


def window_of(lookup: Capacity | Missing, limit: LearnedLimit | None, now: int, policy: RoutingPolicy) -> Window:
    reported = lookup if isinstance(lookup, Capacity) else None
    is_usable = limit and is_fresh(limit.taken_at, now, policy.evidence_seconds * _ADVICE_LIFETIMES)
    if not limit or not is_usable or has_more_room(lookup, limit.reported_tokens, limit):
        return Window(lookup, lookup, reported)
    if limit.is_stated:
        stated = with_stated_limit(lookup, limit.tokens)
        return Window(lookup, stated if is_fresh(limit.taken_at, now, policy.evidence_seconds) else lookup, stated)
    # What was served is a little under the window, so a trusted window that is not far above it is the better number.
    is_confirmed = reported and reported.may_skip and reported.limit_tokens < 2 * limit.tokens
    return Window(lookup, lookup, reported if is_confirmed else Capacity(limit.tokens, source=Source.OBSERVED))


def has_more_room(lookup: Capacity | Missing, then_reported: int | None, limit: LearnedLimit | None) -> bool:
    """Say whether a service now reports more than it did then, or the server more than its refusal stated."""
    if not isinstance(lookup, Capacity) or not lookup.may_skip:
        return False
    stated = limit.tokens if limit and limit.is_stated and lookup.source is Source.SERVER else None
    earlier_tokens = then_reported or stated
    return earlier_tokens is not None and lookup.limit_tokens > earlier_tokens


def _trusted_tokens(capacity: Capacity | Missing) -> int | None:
    return capacity.limit_tokens if isinstance(capacity, Capacity) and capacity.may_skip else None


def finding_for(evidence: Evidence | None, draft: Draft, now: int, policy: RoutingPolicy) -> Finding | None:
    """The route's finding, if it is fresh and still says something about this request."""
    if evidence is None or not is_fresh(evidence.taken_at, now, policy.evidence_seconds):
        return None
    finding = evidence.finding
    if isinstance(finding, Rejected):
        is_recent = is_fresh(evidence.taken_at, now, _PROBE_SECONDS)
        if not (finding.skips_left and evidence.passed_over and is_recent):
            return None
    if isinstance(finding, Refused) and not finding.prompt_alone:
        before, asked = finding.output_tokens, draft.prompt.settings.output_tokens
        # A request that names no output gets the server's default, which can't be compared with a number.
        if asked != before and (asked is None or before is None or asked < before):
            return None
    return finding if is_about(evidence, draft) else None


def is_about(evidence: Evidence, draft: Draft) -> bool:
    """Say whether a request is the same conversation as the evidence's, and no smaller."""
    fingerprint, finding = evidence.fingerprint, evidence.finding
    # No token is shorter than a byte, so losing fewer bytes than the excess can't have made room.
    spare_bytes = finding.excess_tokens if isinstance(finding, Refused) else 0
    is_same = draft.extends(fingerprint) or draft.resembles(fingerprint, spare_bytes)
    return is_same and not draft.may_have_shrunk(fingerprint)


def is_fresh(taken_at: int, now: int, seconds: int) -> bool:
    # Workers' clocks differ, so a time a little ahead of ours counts too.
    return abs(now - taken_at) < seconds
