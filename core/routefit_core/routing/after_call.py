"""Assess a route's reply: learn from it, and accept it or fall back. ADRs 0013 and 0022 have the rules."""

from typing import TypeAlias

from attrs import evolve, frozen

from routefit_core.compaction.timing import DEFAULT_COMPACTION, is_due
from routefit_core.compaction.views import WHOLE
from routefit_core.errors import Remedy
from routefit_core.fallback.cuts import (
    FIRST_SCALE,
    cutting_limit,
    is_doubtful,
    is_empty_from_a_full_window,
    judge_count,
    most_tokens,
    no_window_explains,
)
from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Draft,
    Evidence,
    Finding,
    LearnedLimit,
    Refused,
    Rejected,
    window_of,
)
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Compaction, Failed, Served, Spoilt
from routefit_core.references.block import remembered, renderings_of
from routefit_core.routes import Reading, Route
from routefit_core.routing.before_call import prepare_call
from routefit_core.routing.retries import remedy_for
from routefit_core.routing.state import Call, CutAnswer, Fit, Progress, Replied, Send, Turn
from routefit_core.wire.prompts import read_request
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.replies import Answer
from routefit_core.wire.sizes import size_of, text_bytes
from routefit_core.wire.wordings import RefusalKind

SILENT_OVERFLOW = Refusal(RefusalKind.CONTEXT_OVERFLOW)
_LEAST_OBSERVED_TOKENS = 1_024


@frozen
class Accept:
    ledger: Ledger
    served: Served[object]


@frozen
class FallBack:
    ledger: Ledger
    failed: Failed
    cut: CutAnswer | None = None


Assessment: TypeAlias = Accept | FallBack


@frozen
class _Exchange:
    """One call and what came of it. `offered` is the request before middleware had it, unless that trimmed it."""

    turn: Turn
    progress: Progress
    sent: Send
    call: Call
    offered: Draft | None
    event: Replied


def assess(turn: Turn, progress: Progress, sent: Send, event: Replied, reply: Answer | Refusal) -> Assessment:
    call, offered = as_received(turn, progress, sent.call, event), sent.call.draft
    if was_trimmed(sent.call, call):  # What the other routes refused may no longer be what they would get.
        others = [route for route in turn.chain if route != sent.route]
        progress = evolve(progress, ledger=_without_bars(progress.ledger, others))
    exchange = _Exchange(turn, progress, sent, call, None if was_trimmed(sent.call, call) else offered, event)
    if isinstance(reply, Answer):
        return _answered(exchange, reply)
    return _refused(exchange, reply, Spoilt.WOULD_CUT if reply is SILENT_OVERFLOW else None)


def as_received(turn: Turn, progress: Progress, call: Call, event: Replied) -> Call:
    """If a later middleware changed the request, the one that the model got is judged."""
    if event.received is None:
        return call
    received = prepare_call(
        evolve(turn, can_probe=frozenset()), progress, call.route, read_request(event.received).unwrap()
    )
    is_no_larger = size_of(received.prompt).text_bytes <= size_of(call.prompt).text_bytes
    return evolve(received, fit=Fit.FITS) if call.fit is Fit.FITS and is_no_larger else received


def was_trimmed(sent: Call, received: Call) -> bool:
    return received is not sent and text_bytes(received.prompt.entries) < text_bytes(sent.prompt.entries)


def finding_of_count(turn: Turn, ledger: Ledger, call: Call, answer: Answer, tokens: int) -> Counted | Cut:
    """The server's own word comes first, then a count that can be judged, and then an estimate."""
    evidence, habits, window = ledger.get(call.route), ledger.habits_of(call.route), call.window
    finding = judge_count(tokens, answer, call.draft, call.baseline, window.current)
    if call.fit is Fit.TOO_LONG:
        return finding if isinstance(finding, Cut) else Cut(tokens + 1)
    if isinstance(finding, Cut):
        surely_fits = most_tokens(call.draft, evidence, habits) <= (window.trusted_tokens or 0)
        is_known_to_cut = call.estimate is not None or call.fit is not Fit.UNKNOWN
        is_whole = call.fit is Fit.FITS or (surely_fits and not is_known_to_cut)
        is_rough = is_whole or habits.has_rough_counts or no_window_explains(tokens, call.draft, evidence)
        return Counted(tokens, is_rough=True) if is_rough else finding
    if call.estimate is None or call.fit is Fit.FITS:
        return finding
    limit_tokens = cutting_limit(window, ledger.limit(call.route), turn.now, turn.policy)
    return evolve(finding, is_doubtful=is_doubtful(tokens, call.estimate, limit_tokens, evidence))


def with_stated_limits(turn: Turn, ledger: Ledger, call: Call, refusal: Refusal) -> Ledger:
    """Remember the window or the output cap that a refusal states."""
    route = call.route
    if refusal.output_cap_tokens:
        return ledger.with_habits(route, turn.now, output_cap=(refusal.output_cap_tokens, turn.now))
    if refusal.is_overflow and refusal.limit_tokens:
        stated = LearnedLimit(route.key, refusal.limit_tokens, turn.now, True, call.window.reported_tokens)
        return ledger.with_limit(route, stated)
    return ledger


def after_a_skip(ledger: Ledger, route: Route) -> Ledger:
    evidence = ledger.get(route)
    if evidence is None or not isinstance(finding := evidence.finding, Rejected) or not finding.skips_left:
        return ledger
    return ledger.with_evidence(route, evolve(evidence, finding=evolve(finding, skips_left=finding.skips_left - 1)))


def _answered(exchange: _Exchange, answer: Answer) -> Assessment:
    turn, call, route, ledger = exchange.turn, exchange.call, exchange.sent.route, exchange.progress.ledger
    tokens, likely = answer.prompt_tokens, call.window.likely
    if placed := exchange.sent.shaped.placed:
        ledger = evolve(ledger, renderings=remembered(ledger.renderings, renderings_of(placed)))
    if answer.is_empty and not exchange.event.committed:
        is_nearly_full = bool(tokens and likely and turn.policy.is_past(Reading(route, tokens), likely))
        if is_empty_from_a_full_window(
            answer, call.prompt.settings.output_tokens, is_nearly_full, likely.limit_tokens if likely else None
        ):
            return _refused(exchange, SILENT_OVERFLOW, Spoilt.EMPTY)
    if tokens is None and call.fit is not Fit.TOO_LONG:
        is_lossy = exchange.sent.shaped.view.is_lossy
        return _accept(exchange, ledger if is_lossy else _without_bars(ledger, [route]), answer)
    finding = finding_of_count(turn, ledger, call, answer, tokens or 0)
    if isinstance(finding, Counted) and finding.is_rough:
        ledger = ledger.with_habits(route, turn.now, has_rough_counts=True)
    ledger = _record(exchange, ledger.with_limit(route, _limit_after(turn, ledger, call, finding)), call, finding)
    if isinstance(finding, Counted) and not finding.is_doubtful:
        return _accept(exchange, ledger, answer)
    is_proven = isinstance(finding, Cut)
    # An estimate may cost a call, but nothing more. So only a proven cut says that compaction is due.
    cut = evolve(_served(exchange, ledger, answer, has_overflowed=is_proven), truncated=True)
    if exchange.event.committed:
        return Accept(_with_view(exchange, ledger), cut)
    overflow = evolve(SILENT_OVERFLOW, prompt_tokens=tokens)
    remedy, spoilt = (Remedy.COMPACT, Spoilt.CUT) if is_proven else (Remedy.DECLARE_WINDOW, Spoilt.DOUBTFUL)
    failed = Failed(route, overflow, cut.response, remedy, spoilt)
    return FallBack(ledger, failed, CutAnswer(cut, failed))


def _accept(exchange: _Exchange, ledger: Ledger, answer: Answer) -> Accept:
    chain = exchange.turn.chain
    if exchange.progress.attempts and exchange.turn.pin is None:
        for route in chain[: chain.index(exchange.sent.route)]:
            if (evidence := ledger.get(route)) and not evidence.passed_over:
                ledger = ledger.with_evidence(route, evolve(evidence, passed_over=True))
    return Accept(_with_view(exchange, ledger), _served(exchange, ledger, answer, has_overflowed=False))


def _with_view(exchange: _Exchange, ledger: Ledger) -> Ledger:
    """Note when this view began, since only thinking from then on is valid in it."""
    shaped = exchange.sent.shaped
    digest, began_at = ledger.view or (WHOLE, 0)
    if digest == shaped.view.digest and began_at <= len(shaped.history.messages):
        return ledger
    return evolve(ledger, view=(shaped.view.digest, len(shaped.history.messages)))


def _served(exchange: _Exchange, ledger: Ledger, answer: Answer, *, has_overflowed: bool) -> Served[object]:
    turn, sent, progress, view = exchange.turn, exchange.sent, exchange.progress, exchange.sent.shaped.view
    reading = Reading(sent.route, answer.prompt_tokens) if answer.prompt_tokens else None
    capacity = window_of(exchange.call.window.lookup, ledger.limit(sent.route), turn.now, turn.policy).likely
    compaction, report = turn.compaction or DEFAULT_COMPACTION, progress.compacting.report
    is_tight = reading and is_due(reading, answer.output_tokens or 0, capacity, turn.policy, compaction)
    if view.is_lossy:
        is_partial = view.summary is not None and not view.summary.is_complete
        report = evolve(report, result_bytes=view.result_bytes, is_partial=is_partial)
    return Served(
        sent.route,
        exchange.event.response,
        sent.request,
        sent.verdict,
        progress.attempts,
        sent.references,
        reading,
        rollover_due=has_overflowed or bool(reading and capacity and turn.policy.is_past(reading, capacity)),
        truncated=view.is_lossy,
        capacity=capacity,
        lowered_output_tokens=sent.prompt.output_tokens,
        summary_due=has_overflowed or bool(is_tight),
        compaction=report if turn.compaction and report != Compaction() else None,
        history=list(sent.shaped.history.messages),
    )


def _refused(exchange: _Exchange, refusal: Refusal, spoilt: Spoilt | None = None) -> FallBack:
    turn, call, route, ledger = exchange.turn, exchange.call, exchange.sent.route, exchange.progress.ledger
    remedy = Remedy.COMPACT if spoilt else remedy_for(refusal, call.prompt)
    if finding := _finding_of(refusal, call, ledger.get(route)):
        ledger = ledger.with_limit(route, _limit_after(turn, ledger, call, finding))
        ledger = _record(exchange, ledger, call, finding)
    if route in exchange.progress.unprobed and not finding:  # The server is down, which says nothing of its probe.
        ledger = ledger.with_habits(route, turn.now, probe_failed_at=None)
    failed = Failed(route, refusal, exchange.event.response, remedy, spoilt)
    return FallBack(with_stated_limits(turn, ledger, call, refusal), failed)


def _finding_of(refusal: Refusal, call: Call, earlier: Evidence | None) -> Refused | Rejected | None:
    """Rate limits, output caps and outages say nothing about the conversation."""
    if refusal.is_overflow:
        excess = refusal.excess_tokens
        if excess is not None and excess >= 0:
            return Refused(prompt_alone=True, excess_tokens=excess)
        return Refused(prompt_alone=False, output_tokens=call.prompt.settings.output_tokens)
    if not refusal.is_unexplained:
        return None
    if earlier and earlier.passed_over and isinstance(earlier.finding, Rejected):
        return earlier.finding.again()
    return Rejected()


def _limit_after(turn: Turn, ledger: Ledger, call: Call, finding: Finding) -> LearnedLimit | None:
    limit, earlier = ledger.limit(call.route), ledger.get(call.route)
    if isinstance(finding, Counted) and limit and finding.tokens > limit.tokens:
        # A larger count disproves a stated limit. An observed one was only ever a lower bound, and moves up.
        return None if limit.is_stated else evolve(limit, tokens=finding.tokens)
    if isinstance(finding, Refused | Cut) and earlier and isinstance(earlier.finding, Counted) and call.baseline:
        served = earlier.finding.tokens
        # The last count is near the window only if little was added to it.
        is_near = served >= max(_LEAST_OBSERVED_TOKENS, text_bytes(call.baseline.added) * 2 // 3)
        if is_near and not (limit and limit.is_stated and limit.tokens < 2 * served):
            return LearnedLimit(call.route.key, served, turn.now, False, call.window.reported_tokens)
    return limit


def _record(exchange: _Exchange, ledger: Ledger, call: Call, finding: Finding) -> Ledger:
    """A view that loses things is for one step only, so what the route showed about the whole one still stands."""
    turn, likely, offered = exchange.turn, call.window.likely, exchange.offered
    # A sketch takes a scan of the whole request, so it is made only for a finding that can decide something.
    marks = (likely.limit_tokens // 2 if likely else None, turn.compaction.at_tokens if turn.compaction else None)
    can_decide = not isinstance(finding, Counted) or any(finding.tokens > mark for mark in marks if mark)
    fingerprint = call.draft.fingerprint(offered.sketch() if offered and can_decide else None)
    if fingerprint is None or exchange.sent.shaped.view.is_lossy:
        return ledger
    reported_tokens, scale = call.window.reported_tokens, _scale(call, finding)
    evidence = Evidence(call.route.key, fingerprint, finding, turn.now, reported_tokens, scale=scale)
    return ledger.with_evidence(call.route, evidence)


def _scale(call: Call, finding: Finding) -> int | None:
    """A route that has cut once is known to cut, until it refuses."""
    if isinstance(finding, Refused):
        return None
    if call.estimate is None:
        return FIRST_SCALE if isinstance(finding, Cut) else None
    if isinstance(finding, Counted) and not finding.is_doubtful:
        return call.estimate.scale_after(finding.tokens)
    return call.estimate.scale


def _without_bars(ledger: Ledger, routes: list[Route]) -> Ledger:
    """Forget whatever would keep these routes from being asked first."""
    for route in routes:
        if (evidence := ledger.get(route)) and not isinstance(evidence.finding, Counted):
            ledger = ledger.with_evidence(route, None)
    return ledger
