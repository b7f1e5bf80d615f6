"""Turn what a call showed into the next ledger. ADR 0013 has the rules."""

from attrs import evolve

from routefit_core.capacity import Capacity
from routefit_core.fallback.estimates import FIRST_SCALE, cutting_limit, is_doubtful
from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Evidence,
    Finding,
    LearnedLimit,
    Refused,
    Rejected,
    advisory_capacity,
    capacity_now,
    reported_tokens,
)
from routefit_core.fallback.fingerprints import Draft
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.spoilage import judge_count
from routefit_core.routes import Route
from routefit_core.routing.state import Call, Turn
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.replies import Answer
from routefit_core.wire.sizes import text_bytes

_LEAST_OBSERVED_TOKENS = 1_024


def finding_of(refusal: Refusal, draft: Draft, earlier: Evidence | None) -> Refused | Rejected | None:
    """Rate limits, output caps and outages say nothing about the conversation."""
    if refusal.is_overflow:
        excess = refusal.excess_tokens
        if excess is not None and excess >= 0:
            return Refused(prompt_alone=True, excess_tokens=excess)
        return Refused(prompt_alone=False, output_tokens=draft.settings.output_tokens)
    if not refusal.is_unexplained:
        return None
    if earlier and earlier.passed_over and isinstance(earlier.finding, Rejected):
        return earlier.finding.again()
    return Rejected()


def limit_after(
    turn: Turn, ledger: Ledger, route: Route, call: Call, finding: Finding, stated_tokens: int | None = None
) -> LearnedLimit | None:
    limit, earlier, reported = ledger.limit(route), ledger.get(route), reported_tokens(call.lookup)
    if stated_tokens:
        return LearnedLimit(route.key, stated_tokens, turn.now, True, reported)
    if isinstance(finding, Counted) and limit and finding.tokens > limit.tokens:
        # A larger count disproves a stated limit. An observed one was only ever a lower bound, and moves up.
        return None if limit.is_stated else evolve(limit, tokens=finding.tokens)
    if isinstance(finding, Refused | Cut) and earlier and isinstance(earlier.finding, Counted) and call.baseline:
        served = earlier.finding.tokens
        # The last count is near the window only if little was added to it.
        is_near = served >= max(_LEAST_OBSERVED_TOKENS, text_bytes(call.baseline.added) * 2 // 3)
        if is_near and not (limit and limit.is_stated and limit.tokens < 2 * served):
            return LearnedLimit(route.key, served, turn.now, False, reported)
    return limit


def finding_of_count(
    turn: Turn, ledger: Ledger, route: Route, call: Call, answer: Answer, tokens: int
) -> Counted | Cut:
    limit = ledger.limit(route)
    capacity = capacity_now(call.lookup, limit, turn.now, turn.policy)
    finding = judge_count(tokens, answer, call.draft, call.baseline, capacity)
    if isinstance(finding, Cut) or call.estimate is None:
        return finding
    limit_tokens = cutting_limit(call.lookup, limit, turn.now, turn.policy)
    return evolve(finding, is_doubtful=is_doubtful(tokens, call.estimate, limit_tokens, ledger.get(route)))


def record(turn: Turn, ledger: Ledger, route: Route, call: Call, finding: Finding, offered: Draft | None) -> Ledger:
    """`offered` is the request as later steps will see it. It is `None` if middleware trimmed it on its way."""
    # A sketch takes a scan of the whole request, so it is made only for a finding that can decide something.
    can_decide = not isinstance(finding, Counted)
    if isinstance(finding, Counted):
        capacity = advisory_capacity(call.lookup, ledger.limit(route), turn.now, turn.policy)
        can_decide = isinstance(capacity, Capacity) and 2 * finding.tokens > capacity.limit_tokens
    fingerprint = call.draft.fingerprint(offered.sketch() if offered and can_decide else None)
    if fingerprint is None:
        return ledger
    evidence = Evidence(
        route.key, fingerprint, finding, turn.now, reported_tokens(call.lookup), scale=_scale(call, finding)
    )
    return ledger.with_evidence(route, evidence)


def _scale(call: Call, finding: Finding) -> int | None:
    """A route that has cut once is known to cut, until it refuses."""
    if isinstance(finding, Refused):
        return None
    if call.estimate is None:
        return FIRST_SCALE if isinstance(finding, Cut) else None
    if isinstance(finding, Counted) and not finding.is_doubtful:
        return call.estimate.scale_after(finding.tokens)
    return call.estimate.scale


def after_a_skip(ledger: Ledger, route: Route) -> Ledger:
    evidence = ledger.get(route)
    if evidence is None or not isinstance(finding := evidence.finding, Rejected) or not finding.skips_left:
        return ledger
    return ledger.with_evidence(route, evolve(evidence, finding=evolve(finding, skips_left=finding.skips_left - 1)))


def without_bars(ledger: Ledger, routes: tuple[Route, ...]) -> Ledger:
    """Forget whatever would keep these routes from being asked first."""
    for route in routes:
        if (evidence := ledger.get(route)) and not isinstance(evidence.finding, Counted):
            ledger = ledger.with_evidence(route, None)
    return ledger


def passed_over(ledger: Ledger, routes: tuple[Route, ...]) -> Ledger:
    for route in routes:
        if (evidence := ledger.get(route)) and not evidence.passed_over:
            ledger = ledger.with_evidence(route, evolve(evidence, passed_over=True))
    return ledger
