"""Judge one route on its own evidence about the request that it would get."""

from attrs import evolve

from routefit_core.capacity import Capacity, Missing
from routefit_core.fallback.estimates import cutting_limit, estimate_of, scale_of
from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Refused,
    Rejected,
    capacity_now,
    finding_for,
    has_more_room,
)
from routefit_core.fallback.fingerprints import Draft
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.spoilage import Baseline, baseline_for, from_nothing
from routefit_core.fallback.verdicts import Reason, Verdict, is_blind, judge
from routefit_core.references.placing import Placed
from routefit_core.routes import Reading, Route
from routefit_core.routing.state import Call, Round, Turn
from routefit_core.wire.digests import digests_of
from routefit_core.wire.prompts import Prompt

_BARS = {Refused: Reason.REFUSED_BEFORE, Cut: Reason.CUT_BEFORE, Rejected: Reason.KEEPS_FAILING}
LATER_ROUNDS = {
    Reason.TOO_FULL: Round.NEARLY_FULL,
    Reason.KEEPS_FAILING: Round.FAILING,
    Reason.REFUSED_BEFORE: Round.REFUSED,
    Reason.OUTGROWN: Round.REFUSED,
    Reason.CUT_BEFORE: Round.CUTTING,
    Reason.MAY_CUT: Round.CUTTING,
}
"""The skips that rest on evidence, and when such a route is asked after all. Any other skip excludes the route."""


def prepare_call(
    ledger: Ledger, route: Route, lookup: Capacity | Missing, prompt: Prompt, placed: tuple[Placed, ...] = ()
) -> Call:
    evidence, settings = ledger.get(route), prompt.settings_for(route)
    draft = Draft(prompt, settings, digests_of(prompt, settings, [evidence.fingerprint.length] if evidence else ()))
    baseline, scale = baseline_for(evidence, draft), scale_of(route, evidence)
    # The count of a request that may have been cut is only a lower bound, so no estimate builds on it.
    is_exact = evidence and isinstance(evidence.finding, Counted) and not evidence.finding.is_doubtful
    estimate = estimate_of(draft, baseline if is_exact else None, scale) if scale and draft.is_whole else None
    return Call(lookup, draft, baseline, placed, estimate)


def judge_route(turn: Turn, ledger: Ledger, route: Route, call: Call) -> Verdict:
    evidence, limit = ledger.get(route), ledger.limit(route)
    capacity = capacity_now(call.lookup, limit, turn.now, turn.policy)
    finding = finding_for(evidence, call.draft, turn.now, turn.policy)
    is_void = evidence is not None and has_more_room(call.lookup, evidence.reported_tokens, limit)
    verdict = judge(
        route,
        capacity,
        Reading(route, finding.tokens) if isinstance(finding, Counted) else None,
        turn.policy,
        barred=None if is_void else _BARS.get(type(finding)),
        has_images=is_blind(capacity) and call.draft.prompt.has_images,  # The first test only saves the scan.
        summary_tokens=turn.summary_tokens,
    )
    if not verdict.skip and isinstance(capacity, Capacity) and capacity.may_skip:
        baseline = _baseline_to_judge(turn, verdict, call)
        least_tokens = baseline.least_tokens(unless_within=capacity.limit_tokens) if baseline else 0
        if least_tokens > capacity.limit_tokens:
            return evolve(verdict, reason=Reason.OUTGROWN, required_tokens=least_tokens)
    if call.estimate and not verdict.skip and turn.summary_tokens is None:
        limit_tokens = cutting_limit(call.lookup, limit, turn.now, turn.policy)
        required_tokens = turn.policy.required_tokens(Reading(route, call.estimate.tokens))
        if limit_tokens and required_tokens > limit_tokens:
            return Verdict(route, Reason.MAY_CUT, verdict.tokens, required_tokens, limit_tokens)
    return verdict


def _baseline_to_judge(turn: Turn, verdict: Verdict, call: Call) -> Baseline | None:
    """A route with no fresh count of its own is tried, except in a stream, which can't fall back from a cut."""
    if turn.is_stream and call.draft.is_whole:
        return call.baseline or from_nothing(call.draft)
    return call.baseline if verdict.reason is Reason.FITS else None
