"""Assess a route's reply: learn from it, and accept it or fall back. ADRs 0013 and 0022 have the rules."""

from fractions import Fraction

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
    confirms,
)
from routefit_core.fallback.outcomes import Compaction, Failed, Served, Spoilt
from routefit_core.routes import Reading, Route
from routefit_core.routing.actions import Send
from routefit_core.routing.before_call import is_known_to_cut, prepare_call, surely_fits
from routefit_core.routing.events import Replied
from routefit_core.routing.overtaking import has_one_given_way, is_safe, is_suspect, must_keep_a_doubted_answer
from routefit_core.routing.retries import remedy_for
from routefit_core.routing.state import Call, CutAnswer, ProbeStatus, Progress
from routefit_core.wire.digests import size_of
from routefit_core.wire.prompts import read_request, text_bytes
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.replies import Answer
from routefit_core.wire.wordings import RefusalKind

SILENT_OVERFLOW = Refusal(RefusalKind.CONTEXT_OVERFLOW)
_DENSEST_TOKENS_PER_BYTE = Fraction(2, 3)  # As in tables of numbers
_FAR_FEWER = Fraction(3, 4)  # Tokenizers seldom differ by more, and the next smaller window is half the size.
Assessed = tuple[Progress, Served[object] | Failed]


def assess(progress: Progress, sent: Send, event: Replied, reply: Answer | Refusal) -> Assessed:
    call = as_received(progress, sent.call, event)
    if call.offered is None:  # It was trimmed, so what the other routes refused may no longer be what they would get.
        progress = _without_reasons_to_skip(progress, [route for route in progress.turn.chain if route != sent.route])
    if isinstance(reply, Refusal):
        spoilt = Spoilt.WOULD_CUT if reply is SILENT_OVERFLOW else None
        return _refused(progress, sent, call, event, reply, spoilt)
    if reply.is_empty and not event.committed and _had_no_room_to_answer(progress, call, reply):
        return _refused(progress, sent, call, event, SILENT_OVERFLOW, Spoilt.EMPTY)
    return _answered(progress, sent, call, event, reply)


def _had_no_room_to_answer(progress: Progress, call: Call, answer: Answer) -> bool:
    capacity = call.window.likely
    reading = Reading(call.route, answer.prompt_tokens or 0)
    is_nearly_full = capacity is not None and progress.turn.policy.is_past(reading, capacity)
    asked_tokens = call.prompt.settings.output_tokens
    return cuts.is_empty_from_a_full_window(answer, asked_tokens, is_nearly_full, call.window.likely_tokens)


def as_received(progress: Progress, call: Call, event: Replied) -> Call:
    """If a later middleware changed the request, the one that the model got is judged."""
    if event.received is None:
        return call
    received = prepare_call(progress, call.route, read_request(event.received).unwrap(), may_probe=False)
    # A probe that was made is of what the model got. One that was spared was judged on another request.
    probe_status = ProbeStatus.CANNOT_ASK if call.probe_status is ProbeStatus.NOT_YET_ASKED else call.probe_status
    is_trimmed = text_bytes(received.prompt.entries) < text_bytes(call.prompt.entries)
    return evolve(received, probe_status=probe_status, offered=None if is_trimmed else call.draft)


def finding_of_count(progress: Progress, call: Call, answer: Answer, tokens: int) -> Counted | Cut:
    """Say whether the route read the whole prompt. An exact probe is final. With none, the count decides."""
    by_the_count = cuts.judge_count(tokens, answer, call.draft, call.baseline, call.window.current)
    if call.probe_status is ProbeStatus.TOO_LONG:
        return by_the_count if isinstance(by_the_count, Cut) else Cut(least_tokens=tokens + 1)
    if isinstance(by_the_count, Cut):
        return Counted(tokens, is_rough=True) if _is_only_miscounted(progress, call, tokens) else by_the_count
    if call.estimate is None or call.probe_status in (ProbeStatus.FITS, ProbeStatus.LIKELY_FITS):
        return by_the_count
    limit_tokens = call.window.cutting_tokens
    seems_too_long = limit_tokens is not None and call.estimate.tokens > limit_tokens
    if seems_too_long and has_one_given_way(progress):  # It was asked only because the next route may be no better.
        return evolve(by_the_count, is_doubtful=True)
    is_doubtful = cuts.is_doubtful(tokens, call.estimate, limit_tokens, progress.ledger.get(call.route))
    return evolve(by_the_count, is_doubtful=is_doubtful)


def _is_only_miscounted(progress: Progress, call: Call, tokens: int) -> bool:
    """A count is too low for the whole prompt. But some gateways only guess at their counts, and cut nothing."""
    if call.probe_status is ProbeStatus.FITS or progress.ledger.habits_of(call.route).has_rough_counts:
        return True
    limit_tokens = call.window.trusted_tokens or 0
    if not is_known_to_cut(call.route, progress.ledger) and surely_fits(progress, call, limit_tokens):
        return True
    return cuts.no_window_explains(tokens, call.draft, progress.ledger.get(call.route))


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
    tokens = answer.prompt_tokens
    if progress.turn.compaction and progress.turn.compaction.at_tokens:
        progress = progress.with_habits(sent.route, last_size=_last_size(progress, sent, call, tokens))
    if tokens is None and call.probe_status is not ProbeStatus.TOO_LONG:
        if not sent.shaped.view.is_lossy:  # With no count, all that is known is that the route took the request.
            progress = _without_reasons_to_skip(progress, [sent.route])
        return _accepted(progress, sent, _served(progress, sent, event, answer))

    finding = finding_of_count(progress, call, answer, tokens or 0)
    if isinstance(finding, Counted) and finding.is_rough:
        progress = progress.with_habits(sent.route, has_rough_counts=True)
    elif isinstance(finding, Counted) and _is_no_better_than_a_doubted_one(progress, sent, finding):
        finding = evolve(finding, is_doubtful=True)
    progress = _learn(progress, sent, call, finding)
    served = _served(progress, sent, event, answer)
    if isinstance(finding, Counted) and not finding.is_doubtful:
        return _accepted(progress, sent, served)
    return _spoilt(progress, sent, event, evolve(served, truncated=True), is_proven=isinstance(finding, Cut))


def _is_no_better_than_a_doubted_one(progress: Progress, sent: Send, count: Counted) -> bool:
    """An answer that is only doubted may be whole. It does not give way to one that looks as cut as itself."""
    earlier = progress.cut
    if earlier is None or earlier.failed.spoilt is not Spoilt.DOUBTFUL:
        return False
    if earlier.view_digest != sent.shaped.view.digest:  # A shorter view has a smaller count of its own accord.
        return False
    doubted_tokens = earlier.failed.refusal.prompt_tokens or 0
    if is_safe(progress, sent.call, beside_tokens=doubted_tokens):
        return False
    if count.tokens <= doubted_tokens and is_suspect(progress, sent.call, beside_tokens=doubted_tokens):
        return True
    return count.tokens < doubted_tokens * _FAR_FEWER or cuts.is_exactly_a_window(count.tokens)


def _spoilt(progress: Progress, sent: Send, event: Replied, served: Served[object], *, is_proven: bool) -> Assessed:
    """Fall back from an answer whose prompt was cut, or may have been. It is kept in case no route does better."""
    if is_proven:  # A mere doubt may cost a call, but starts no compaction.
        served = evolve(served, rollover_due=True, summary_due=True)
    if event.committed or (not is_proven and must_keep_a_doubted_answer(progress)):
        return _accepted(progress, sent, served)
    failed = Failed(
        route=sent.route,
        refusal=evolve(SILENT_OVERFLOW, prompt_tokens=served.reading.tokens if served.reading else None),
        error=event.response,
        remedy=Remedy.COMPACT if is_proven else Remedy.DECLARE_WINDOW,
        spoilt=Spoilt.CUT if is_proven else Spoilt.DOUBTFUL,
    )
    cut = CutAnswer(served=served, failed=failed, view_digest=sent.shaped.view.digest)
    if progress.cut is None or cut.wholeness > progress.cut.wholeness:
        progress = evolve(progress, cut=cut)
    return progress, failed


def _last_size(progress: Progress, sent: Send, received: Call, tokens: int | None) -> LastSize | None:
    """Where evidence can't say when `at_tokens` is passed, this does. With no count at all, it goes by the bytes."""
    if (tokens and received.offered) or not sent.call.draft.is_whole:
        return None
    tokens = tokens or progress.sizing(sent.route).in_tokens(size_of(received.prompt).text_bytes)
    return LastSize(tokens=tokens, text_bytes=size_of(sent.prompt).text_bytes)


def _accepted(progress: Progress, sent: Send, served: Served[object]) -> Assessed:
    """Note which routes were passed over, and when this view began: only thinking from then on is valid in it."""
    chain = progress.turn.chain
    shaped = sent.shaped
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
    policy = progress.turn.policy
    view = sent.shaped.view
    report = progress.report
    reading = Reading(sent.route, answer.prompt_tokens) if answer.prompt_tokens else None
    capacity = progress.window(sent.route).likely
    if view.is_lossy:
        is_partial = view.summary is not None and not view.summary.is_complete
        report = evolve(report, result_bytes=view.result_bytes, is_partial=is_partial)
    return Served(
        route=sent.route,
        response=event.response,
        request=sent.request,
        verdict=sent.verdict,
        attempts=progress.attempts,
        references=sent.references,
        reading=reading,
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
    route = sent.route
    if finding := _finding_of_refusal(refusal, call, progress.ledger.get(route)):
        progress = _learn(progress, sent, call, finding)
    elif route in progress.unprobed:  # The server is down, so its probe was not to blame either.
        progress = progress.with_habits(route, probe_failed_at=None)
    remedy = Remedy.COMPACT if spoilt else remedy_for(refusal, call.prompt)
    failed = Failed(route=route, refusal=refusal, error=event.response, remedy=remedy, spoilt=spoilt)
    return with_stated_limits(progress, route, refusal), failed


def _finding_of_refusal(refusal: Refusal, call: Call, earlier: Evidence | None) -> Finding | None:
    """Rate limits, output caps and outages say nothing about the conversation."""
    if refusal.is_overflow:
        if refusal.excess_tokens is not None and refusal.excess_tokens >= 0:
            return Overflowed(prompt_alone=True, excess_tokens=refusal.excess_tokens)
        return Overflowed(prompt_alone=False, output_tokens=call.prompt.settings.output_tokens)
    if not refusal.is_unexplained:
        return None
    # Failures count as a row only if another route served each time. Otherwise the request may be at fault.
    if earlier and earlier.passed_over and isinstance(earlier.finding, Failing):
        return earlier.finding.again()
    return Failing()


def _learn(progress: Progress, sent: Send, call: Call, finding: Finding) -> Progress:
    """A view that loses things is for one step only, so what the route showed about the whole one still stands."""
    ledger = progress.ledger.with_limit(call.route, _limit_after(progress, call, finding))
    # A sketch takes a scan of the whole request. A count that is far from any limit decides nothing, and needs none.
    limits = filter(None, (call.window.likely_tokens // 2, progress.compaction.at_tokens))
    can_decide = not isinstance(finding, Counted) or any(finding.tokens > limit for limit in limits)
    fingerprint = call.draft.fingerprint(call.offered.sketch() if call.offered and can_decide else None)
    if fingerprint and not sent.shaped.view.is_lossy:
        reported_tokens = call.window.reported_tokens
        scale = _scale(call, finding)
        evidence = Evidence(
            route_key=call.route.key,
            fingerprint=fingerprint,
            finding=finding,
            taken_at=progress.turn.now,
            reported_tokens=reported_tokens,
            scale=scale,
        )
        ledger = ledger.with_evidence(call.route, evidence)
    return evolve(progress, ledger=ledger)


def _limit_after(progress: Progress, call: Call, finding: Finding) -> LearnedLimit | None:
    limit = progress.ledger.limit(call.route)
    if isinstance(finding, Counted) and limit and finding.tokens > limit.tokens:
        # A larger count disproves a stated limit. An observed one was only ever a lower bound, and moves up.
        return None if limit.is_stated else evolve(limit, tokens=finding.tokens)
    served_tokens = _count_just_before(progress, call) if isinstance(finding, Overflowed | Cut) else None
    if served_tokens is None or (limit and limit.is_stated and confirms(served_tokens, limit.tokens)):
        return limit
    return LearnedLimit(
        route_key=call.route.key,
        tokens=served_tokens,
        taken_at=progress.turn.now,
        is_stated=False,
        reported_tokens=call.window.reported_tokens,
    )


def _count_just_before(progress: Progress, call: Call) -> int | None:
    """The route's last count before a request that was too long. It is near the window if little was added to it."""
    earlier = progress.ledger.get(call.route)
    if not (earlier and isinstance(earlier.finding, Counted) and call.baseline):
        return None
    most_added_tokens = int(text_bytes(call.baseline.added) * _DENSEST_TOKENS_PER_BYTE)
    is_near = earlier.finding.tokens >= max(cuts.LEAST_WINDOW_TOKENS, most_added_tokens)
    return earlier.finding.tokens if is_near else None


def _scale(call: Call, finding: Finding) -> int | None:
    """A route that has cut once is known to cut, until it refuses."""
    if isinstance(finding, Overflowed):
        return None
    if call.estimate is None:
        return cuts.FIRST_SCALE if isinstance(finding, Cut) else None
    if isinstance(finding, Counted) and not finding.is_doubtful:
        return call.estimate.scale_after(finding.tokens)
    return call.estimate.scale


def _without_reasons_to_skip(progress: Progress, routes: list[Route]) -> Progress:
    """Forget whatever would keep these routes from being asked first."""
    for route in routes:
        if (evidence := progress.ledger.get(route)) and not isinstance(evidence.finding, Counted):
            progress = _with_evidence(progress, route, None)
    return progress


def _with_evidence(progress: Progress, route: Route, evidence: Evidence | None) -> Progress:
    return evolve(progress, ledger=progress.ledger.with_evidence(route, evidence))
