"""Assess a route's reply: accept it, fall back, or retry with an adjustment."""

from typing import TypeAlias

from attrs import evolve, frozen

from routefit_core.compaction.policy import DEFAULT_COMPACTION
from routefit_core.compaction.timing import is_due
from routefit_core.fallback.estimates import FIRST_SCALE, estimate_of
from routefit_core.fallback.evidence import Counted, Cut, advisory_capacity, capacity_now
from routefit_core.fallback.fingerprints import Draft
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Failed, Served, Spoilt
from routefit_core.fallback.spoilage import is_empty_from_a_full_window
from routefit_core.references.placing import remembered, renderings_of
from routefit_core.remedies import Remedy
from routefit_core.routes import Reading
from routefit_core.routing.actions import Replied, Send
from routefit_core.routing.adjusting import (
    MAX_REFITS,
    MAX_RETRIES,
    remedy_for,
    with_less_output,
    with_smaller_references,
)
from routefit_core.routing.judging import prepare_call
from routefit_core.routing.learning import finding_of, finding_of_count, limit_after, passed_over, record, without_bars
from routefit_core.routing.state import Call, Owner, Progress, Try, Turn
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.replies import Answer
from routefit_core.wire.sizes import text_bytes
from routefit_core.wire.wordings import RefusalKind

_SILENT_OVERFLOW = Refusal(RefusalKind.CONTEXT_OVERFLOW)


@frozen
class Accept:
    ledger: Ledger
    served: Served[object]


@frozen
class FallBack:
    """`cut` is the answer that a route gave from a cut prompt, which is kept in case no route does better."""

    ledger: Ledger
    failed: Failed
    cut: Served[object] | None = None


@frozen
class Retry:
    """Fall back, and come back to this route with an adjustment if no route takes the request as it is."""

    fall_back: FallBack
    adjusted: Try


Assessment: TypeAlias = Accept | FallBack | Retry


@frozen
class Exchange:
    """One call and what came of it. `offered` is the request before middleware had it, unless that trimmed it."""

    turn: Turn
    progress: Progress
    sent: Send
    call: Call
    offered: Draft | None
    event: Replied


def assess(
    turn: Turn, progress: Progress, sent: Send, call: Call, event: Replied, reply: Answer | Refusal
) -> Assessment:
    offered: Draft | None = call.draft
    if event.received is not None:  # A later middleware changed the request, so judge the one that the model got.
        if text_bytes(event.received.entries) < text_bytes(call.draft.prompt.entries):
            # It was trimmed, so what the other routes refused may no longer be what they would get.
            others = tuple(route for route in turn.chain if route != sent.route)
            offered, progress = None, evolve(progress, ledger=without_bars(progress.ledger, others))
        call = prepare_call(progress.ledger, sent.route, call.lookup, event.received, call.placed)
    exchange = Exchange(turn, progress, sent, call, offered, event)
    return _answered(exchange, reply) if isinstance(reply, Answer) else _refused(exchange, reply)


def _answered(exchange: Exchange, answer: Answer) -> Assessment:
    turn, call, route, ledger = exchange.turn, exchange.call, exchange.sent.route, exchange.progress.ledger
    tokens = answer.prompt_tokens
    if call.placed:
        ledger = evolve(ledger, renderings=remembered(ledger.renderings, renderings_of(call.placed)))
    if answer.is_empty and not exchange.event.committed:
        advisory = advisory_capacity(call.lookup, ledger.limit(route), turn.now, turn.policy)
        is_nearly_full = bool(tokens and advisory and turn.policy.is_past(Reading(route, tokens), advisory))
        if is_empty_from_a_full_window(answer, call.draft.settings.output_tokens, is_nearly_full):
            return _refused(exchange, _SILENT_OVERFLOW, Spoilt.EMPTY)
    if tokens is None:
        return _accept(exchange, without_bars(ledger, (route,)), answer)
    if answer.is_from_ollama and call.estimate is None and call.draft.is_whole:
        call = evolve(call, estimate=estimate_of(call.draft, call.baseline, FIRST_SCALE))
    finding = finding_of_count(turn, ledger, route, call, answer, tokens)
    ledger = ledger.with_limit(route, limit_after(turn, ledger, route, call, finding))
    ledger = record(turn, ledger, route, call, finding, exchange.offered)
    if isinstance(finding, Counted) and not finding.is_doubtful:
        return _accept(exchange, ledger, answer)
    is_proven = isinstance(finding, Cut)
    # An estimate may cost a call, but never any history. So only a proven cut says that compaction is due.
    cut = evolve(_served(exchange, ledger, answer, has_overflowed=is_proven), truncated=True)
    if exchange.event.committed:
        return Accept(ledger, cut)
    overflow = evolve(_SILENT_OVERFLOW, prompt_tokens=tokens)
    if not is_proven:
        return FallBack(ledger, Failed(route, overflow, cut.response, Remedy.DECLARE_WINDOW, Spoilt.DOUBTFUL), cut)
    failed = Failed(route, overflow, cut.response, Remedy.COMPACT, Spoilt.CUT)
    return _adjusted(exchange, FallBack(ledger, failed, cut))


def _accept(exchange: Exchange, ledger: Ledger, answer: Answer) -> Accept:
    chain = exchange.turn.chain
    if exchange.progress.attempts and exchange.turn.pin is None:
        ledger = passed_over(ledger, chain[: chain.index(exchange.sent.route)])
    return Accept(ledger, _served(exchange, ledger, answer, has_overflowed=False))


def _served(exchange: Exchange, ledger: Ledger, answer: Answer, *, has_overflowed: bool) -> Served[object]:
    turn, sent, progress = exchange.turn, exchange.sent, exchange.progress
    reading = Reading(sent.route, answer.prompt_tokens) if answer.prompt_tokens else None
    capacity = advisory_capacity(exchange.call.lookup, ledger.limit(sent.route), turn.now, turn.policy)
    compaction = turn.compaction or DEFAULT_COMPACTION
    is_tight = reading and capacity and is_due(reading, answer.output_tokens or 0, capacity, turn.policy, compaction)
    return Served(
        sent.route,
        exchange.event.response,
        sent.request,
        sent.verdict,
        progress.attempts,
        sent.references,
        reading,
        rollover_due=has_overflowed or bool(reading and capacity and turn.policy.is_past(reading, capacity)),
        truncated=False,
        capacity=capacity,
        lowered_output_tokens=progress.queue[0].prompt.output_tokens,
        summary_due=has_overflowed or bool(is_tight),
    )


def _refused(exchange: Exchange, refusal: Refusal, spoilt: Spoilt | None = None) -> FallBack | Retry:
    turn, call, route, ledger = exchange.turn, exchange.call, exchange.sent.route, exchange.progress.ledger
    remedy = Remedy.COMPACT if spoilt else remedy_for(refusal, call.draft)
    failed = Failed(route, refusal, exchange.event.response, remedy, spoilt)
    if finding := finding_of(refusal, call.draft, ledger.get(route)):
        ledger = ledger.with_limit(route, limit_after(turn, ledger, route, call, finding, refusal.limit_tokens))
        ledger = record(turn, ledger, route, call, finding, exchange.offered)
    return _adjusted(exchange, FallBack(ledger, failed))


def _adjusted(exchange: Exchange, fall_back: FallBack) -> FallBack | Retry:
    turn, failed, current = exchange.turn, fall_back.failed, exchange.progress.queue[0]
    retries = sum(isinstance(one, Failed) and one.route == failed.route for one in exchange.progress.attempts)
    adjusted = None
    if retries < MAX_REFITS and failed.remedy is not Remedy.LESS_OUTPUT:
        capacity = capacity_now(exchange.call.lookup, fall_back.ledger.limit(failed.route), turn.now, turn.policy)
        adjusted = with_smaller_references(current, exchange.call.placed, capacity, failed.refusal)
    # Under a silent framework a route that takes all of the output may be next.
    if adjusted is None and retries < MAX_RETRIES and turn.owner is not Owner.SILENT_FRAMEWORK:
        adjusted = with_less_output(current, exchange.call.draft, failed.refusal, failed.remedy)
    return Retry(fall_back, adjusted) if adjusted else fall_back
