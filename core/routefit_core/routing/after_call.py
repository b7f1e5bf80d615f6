"""Assess a route's reply: learn from it, and accept it or fall back. ADRs 0013 and 0022 have the rules."""

from attrs import evolve

from routefit_core.compaction.timing import is_due
from routefit_core.compaction.views import WHOLE
from routefit_core.errors import Remedy
from routefit_core.fallback import cuts
from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Evidence,
    Failing,
    Finding,
    LastSize,
    LearnedLimit,
    OutputCap,
    Overflowed,
    ViewStart,
)
from routefit_core.fallback.outcomes import Compaction, Failed, Served, Spoilt
from routefit_core.routes import Reading, Route
from routefit_core.routing.actions import Send
from routefit_core.routing.before_call import prepare_call, surely_fits
from routefit_core.routing.events import Replied
from routefit_core.routing.retries import remedy_for
from routefit_core.routing.state import Call, CutAnswer, Fit, Progress
from routefit_core.wire.digests import size_of
from routefit_core.wire.prompts import read_request, text_bytes
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.replies import Answer
from routefit_core.wire.wordings import RefusalKind

SILENT_OVERFLOW = Refusal(RefusalKind.CONTEXT_OVERFLOW)
Assessed = tuple[Progress, Served[object] | Failed]


def assess(progress: Progress, sent: Send, event: Replied, reply: Answer | Refusal) -> Assessed:
    call = as_received(progress, sent.call, event)
    if call.offered is None:  # What the other routes refused may no longer be what they would get.
        progress = _without_bars(progress, [route for route in progress.turn.chain if route != sent.route])
    if isinstance(reply, Refusal):
        return _refused(progress, sent, call, event, reply, Spoilt.WOULD_CUT if reply is SILENT_OVERFLOW else None)
    if reply.is_empty and not event.committed:
        tokens, likely, asked_tokens = reply.prompt_tokens, call.window.likely, call.prompt.settings.output_tokens
        is_nearly_full = bool(tokens and likely and progress.turn.policy.is_past(Reading(sent.route, tokens), likely))
        if cuts.is_empty_from_a_full_window(reply, asked_tokens, is_nearly_full, call.window.likely_tokens):
            return _refused(progress, sent, call, event, SILENT_OVERFLOW, Spoilt.EMPTY)
    return _answered(progress, sent, call, event, reply)


def as_received(progress: Progress, call: Call, event: Replied) -> Call:
    """If a later middleware changed the request, the one that the model got is judged."""
    if event.received is None:
        return call
    received = prepare_call(progress, call.route, read_request(event.received).unwrap(), may_probe=False)
    fit = Fit.CANNOT_ASK if call.fit is Fit.NOT_YET_ASKED else call.fit  # A probe is of what the model gets.
    is_trimmed = text_bytes(received.prompt.entries) < text_bytes(call.prompt.entries)
    return evolve(received, fit=fit, offered=None if is_trimmed else call.draft)


def finding_of_count(progress: Progress, call: Call, answer: Answer, tokens: int) -> Counted | Cut:
    """The server's own word comes first, then a count that can be judged, and then an estimate."""
    evidence, habits = progress.ledger.get(call.route), progress.ledger.habits_of(call.route)
    finding = cuts.judge_count(tokens, answer, call.draft, call.baseline, call.window.current)
    if call.fit is Fit.TOO_LONG:
        return finding if isinstance(finding, Cut) else Cut(tokens + 1)
    if isinstance(finding, Cut):
        may_be_honest = call.estimate is None and call.fit is Fit.CANNOT_ASK  # It is not known to cut.
        fits = call.fit is Fit.FITS or (may_be_honest and surely_fits(progress, call, call.window.trusted_tokens or 0))
        is_rough = fits or habits.has_rough_counts or cuts.no_window_explains(tokens, call.draft, evidence)
        return Counted(tokens, is_rough=True) if is_rough else finding
    if call.estimate is None or call.fit in (Fit.FITS, Fit.LIKELY_FITS):
        return finding
    is_doubtful = cuts.is_doubtful(tokens, call.estimate, cuts.cutting_limit(call.window), evidence)
    return evolve(finding, is_doubtful=is_doubtful)


def with_stated_limits(progress: Progress, route: Route, refusal: Refusal) -> Progress:
    """Remember the window or the output cap that a refusal states."""
    if refusal.output_cap_tokens:
        return progress.with_habits(route, output_cap=OutputCap(refusal.output_cap_tokens, progress.turn.now))
    return progress.with_stated_limit(route, refusal.limit_tokens) if refusal.limit_tokens else progress


def after_a_skip(progress: Progress, route: Route) -> Progress:
    evidence = progress.ledger.get(route)
    if evidence is None or not isinstance(finding := evidence.finding, Failing) or not finding.skips_left:
        return progress
    return _with_evidence(progress, route, evolve(evidence, finding=evolve(finding, skips_left=finding.skips_left - 1)))


def _answered(progress: Progress, sent: Send, call: Call, event: Replied, answer: Answer) -> Assessed:
    route, tokens = sent.route, answer.prompt_tokens
    if progress.turn.compaction and progress.turn.compaction.at_tokens:
        progress = progress.with_habits(route, last_size=_last_size(progress, sent, call, tokens))
    if tokens is None and call.fit is not Fit.TOO_LONG:
        progress = progress if sent.shaped.view.is_lossy else _without_bars(progress, [route])
        return _accepted(progress, sent, _served(progress, sent, event, answer))
    finding = finding_of_count(progress, call, answer, tokens or 0)
    if isinstance(finding, Counted) and finding.is_rough:
        progress = progress.with_habits(route, has_rough_counts=True)
    progress = _learn(progress, sent, call, finding)
    served = _served(progress, sent, event, answer)
    if isinstance(finding, Cut):
        remedy, spoilt, served = Remedy.COMPACT, Spoilt.CUT, evolve(served, rollover_due=True, summary_due=True)
    elif finding.is_doubtful:  # An estimate may cost a call, but nothing more, so it starts no compaction.
        remedy, spoilt = Remedy.DECLARE_WINDOW, Spoilt.DOUBTFUL
    else:
        return _accepted(progress, sent, served)
    if event.committed:
        return _accepted(progress, sent, evolve(served, truncated=True))
    failed = Failed(route, evolve(SILENT_OVERFLOW, prompt_tokens=tokens), event.response, remedy, spoilt)
    cut = CutAnswer(evolve(served, truncated=True), failed)
    return progress if progress.cut and progress.cut.wholeness >= cut.wholeness else evolve(progress, cut=cut), failed


def _last_size(progress: Progress, sent: Send, received: Call, tokens: int | None) -> LastSize | None:
    """Where evidence can't say when `at_tokens` is passed, this does. With no count at all, it goes by the bytes."""
    if (tokens and received.offered) or not sent.call.draft.is_whole:
        return None
    tokens = tokens or progress.room(sent.route).in_tokens(size_of(received.prompt).text_bytes)
    return LastSize(tokens=tokens, text_bytes=size_of(sent.prompt).text_bytes)


def _accepted(progress: Progress, sent: Send, served: Served[object]) -> Assessed:
    """Note which routes were passed over, and when this view began: only thinking from then on is valid in it."""
    chain, shaped = progress.turn.chain, sent.shaped
    if progress.attempts and progress.turn.pin is None:
        for route in chain[: chain.index(sent.route)]:
            if (evidence := progress.ledger.get(route)) and not evidence.passed_over:
                progress = _with_evidence(progress, route, evolve(evidence, passed_over=True))
    last = progress.ledger.view or ViewStart(WHOLE, 0)
    length = len(shaped.history.messages)
    if last.digest != shaped.view.digest or last.history_length > length:
        progress = evolve(progress, ledger=evolve(progress.ledger, view=ViewStart(shaped.view.digest, length)))
    return progress, served


def _served(progress: Progress, sent: Send, event: Replied, answer: Answer) -> Served[object]:
    policy, view, report = progress.turn.policy, sent.shaped.view, progress.report
    reading = Reading(sent.route, answer.prompt_tokens) if answer.prompt_tokens else None
    capacity = progress.window(sent.route).likely
    if view.is_lossy:
        is_partial = view.summary is not None and not view.summary.is_complete
        report = evolve(report, result_bytes=view.result_bytes, is_partial=is_partial)
    return Served(
        sent.route,
        event.response,
        sent.request,
        sent.verdict,
        progress.attempts,
        sent.references,
        reading,
        rollover_due=bool(reading and capacity and policy.is_past(reading, capacity)),
        truncated=view.is_lossy,
        capacity=capacity,
        lowered_output_tokens=sent.prompt.output_tokens,
        summary_due=bool(reading and is_due(reading, answer.output_tokens or 0, capacity, policy, progress.compaction)),
        compaction=report if progress.turn.compaction and report != Compaction() else None,
        history=sent.shaped.history.as_list,
    )


def _refused(
    progress: Progress, sent: Send, call: Call, event: Replied, refusal: Refusal, spoilt: Spoilt | None
) -> Assessed:
    """Rate limits, output caps and outages say nothing about the conversation."""
    route, excess_tokens, earlier = sent.route, refusal.excess_tokens, progress.ledger.get(sent.route)
    if refusal.is_overflow and excess_tokens is not None and excess_tokens >= 0:
        progress = _learn(progress, sent, call, Overflowed(prompt_alone=True, excess_tokens=excess_tokens))
    elif refusal.is_overflow:
        progress = _learn(progress, sent, call, Overflowed(False, call.prompt.settings.output_tokens))
    elif refusal.is_unexplained:
        last = earlier.finding if earlier and earlier.passed_over else None
        progress = _learn(progress, sent, call, last.again() if isinstance(last, Failing) else Failing())
    elif route in progress.unprobed:  # The server is down, which says nothing of its probe either.
        progress = progress.with_habits(route, probe_failed_at=None)
    remedy = Remedy.COMPACT if spoilt else remedy_for(refusal, call.prompt)
    return with_stated_limits(progress, route, refusal), Failed(route, refusal, event.response, remedy, spoilt)


def _learn(progress: Progress, sent: Send, call: Call, finding: Finding) -> Progress:
    """A view that loses things is for one step only, so what the route showed about the whole one still stands."""
    ledger = progress.ledger.with_limit(call.route, _limit_after(progress, call, finding))
    # A sketch takes a scan of the whole request, so it is made only for a finding that can decide something.
    marks = (call.window.likely_tokens // 2, progress.compaction.at_tokens)
    can_decide = not isinstance(finding, Counted) or any(finding.tokens > mark for mark in marks if mark)
    fingerprint = call.draft.fingerprint(call.offered.sketch() if call.offered and can_decide else None)
    if fingerprint and not sent.shaped.view.is_lossy:
        reported_tokens, scale = call.window.reported_tokens, _scale(call, finding)
        evidence = Evidence(call.route.key, fingerprint, finding, progress.turn.now, reported_tokens, scale=scale)
        ledger = ledger.with_evidence(call.route, evidence)
    return evolve(progress, ledger=ledger)


def _limit_after(progress: Progress, call: Call, finding: Finding) -> LearnedLimit | None:
    limit, earlier = progress.ledger.limit(call.route), progress.ledger.get(call.route)
    if isinstance(finding, Counted) and limit and finding.tokens > limit.tokens:
        # A larger count disproves a stated limit. An observed one was only ever a lower bound, and moves up.
        return None if limit.is_stated else evolve(limit, tokens=finding.tokens)
    if isinstance(finding, Overflowed | Cut) and earlier and isinstance(earlier.finding, Counted) and call.baseline:
        served = earlier.finding.tokens
        # The last count is near the window only if little was added to it.
        is_near = served >= max(cuts.LEAST_WINDOW_TOKENS, text_bytes(call.baseline.added) * 2 // 3)
        if is_near and not (limit and limit.is_stated and limit.tokens < 2 * served):
            return LearnedLimit(call.route.key, served, progress.turn.now, False, call.window.reported_tokens)
    return limit


def _scale(call: Call, finding: Finding) -> int | None:
    """A route that has cut once is known to cut, until it refuses."""
    if isinstance(finding, Overflowed):
        return None
    if call.estimate is None:
        return cuts.FIRST_SCALE if isinstance(finding, Cut) else None
    if isinstance(finding, Counted) and not finding.is_doubtful:
        return call.estimate.scale_after(finding.tokens)
    return call.estimate.scale


def _without_bars(progress: Progress, routes: list[Route]) -> Progress:
    """Forget whatever would keep these routes from being asked first."""
    for route in routes:
        if (evidence := progress.ledger.get(route)) and not isinstance(evidence.finding, Counted):
            progress = _with_evidence(progress, route, None)
    return progress


def _with_evidence(progress: Progress, route: Route, evidence: Evidence | None) -> Progress:
    return evolve(progress, ledger=progress.ledger.with_evidence(route, evidence))
