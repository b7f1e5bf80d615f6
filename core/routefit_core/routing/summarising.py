"""Decide on a summary before a call, and get it written. ADR 0023 has the rules.

A route that can hold its own view is asked for the summary of that, which is in its cache. Otherwise the history is
summarised in pieces, newest first.
"""

from itertools import takewhile
from math import inf

from attrs import evolve

from routefit_core.compaction.asking import (
    LEAST_PIECE_BYTES,
    Piece,
    next_piece,
    parts_up_to,
    summary_request,
    usable_summary,
)
from routefit_core.compaction.summaries import Gap, Summary
from routefit_core.compaction.timing import DEFAULT_COMPACTION, is_due, is_waiting
from routefit_core.compaction.views import (
    holds_current_results,
    kept_words,
    standing_messages,
    summary_lengths,
    view_of,
)
from routefit_core.fallback.evidence import Counted, is_about
from routefit_core.fallback.outcomes import Failed, Spoilt, SummaryCall
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.remedies import Remedy
from routefit_core.routes import Reading, Route
from routefit_core.routing.actions import LookUp, Replied, Send, Summarise
from routefit_core.routing.after_call import (
    SILENT_OVERFLOW,
    as_received,
    finding_of_count,
    was_trimmed,
    with_stated_limits,
)
from routefit_core.routing.before_call import judge_route, prepare_call, shape
from routefit_core.routing.retries import may_be_size, remedy_for, room_now, with_too_long
from routefit_core.routing.state import Call, Output, Progress, Try, Turn, Writing
from routefit_core.wire.digests import history_digests
from routefit_core.wire.messages import Speaker
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, Stop
from routefit_core.wire.sizes import size_of, text_bytes, utf8_bytes
from routefit_core.wire.summary_rules import for_summary

MAX_SUMMARY_CALLS = 12
_REASONING_TOKENS = 4_096
_MOST_OUTPUT_TOKENS = 16_384  # Under what Anthropic's SDK allows without a stream.


def early_summary(turn: Turn, progress: Progress, sent: Send) -> Progress | LookUp | None:
    """Start a summary before this call, if one is due on its route or would win an earlier route back."""
    compaction, route = turn.compaction or DEFAULT_COMPACTION, sent.route
    count = _count_of(progress, sent.call)
    reading = Reading(route, count.tokens if count else 0)
    is_asked_for = compaction.is_early(reading)
    answer_tokens = (count.answer_tokens if count else 0) + sent.prompt.settings.thinking_tokens
    is_tight = count and is_due(reading, answer_tokens, sent.call.window.likely, turn.policy, compaction)
    is_full = judge_route(turn, progress.ledger, sent.call).needs_compaction
    may_move_on = compaction.use_every_window and (turn.is_open or route != (turn.pin or turn.chain[-1]))
    is_due_here = is_full or is_asked_for or (is_tight and not may_move_on)
    skipped = [one.route for one in progress.attempts if isinstance(one, Verdict) and one.needs_compaction]
    lost = [one for one in skipped if turn.chain.index(one) < turn.chain.index(route)]
    for target in [*(lost if is_due_here or not compaction.use_every_window else ()), *[route] * bool(is_due_here)]:
        history = progress.history(target)
        length = summary_lengths(history)[0]
        if not _is_worth_it(turn, progress, target, length, wins_back=target != route):
            continue
        if _takes_results_again(progress, target) and not (target == route and (is_full or is_asked_for)):
            later = turn.chain[turn.chain.index(target) + 1 :] if turn.pin is None else ()
            if unknown := [one for one in later if one not in progress.lookups]:
                return LookUp(unknown[0])
            if turn.is_open or any(
                _room_tokens(turn, progress, one) > _room_tokens(turn, progress, target) for one in later
            ):
                continue
        return start_summary(turn, progress, target, length) if _writers(turn, progress) else None
    return None


def start_summary(turn: Turn, progress: Progress, route: Route, length: int) -> Progress:
    """Build on the summary that reaches furthest, whichever route it is for, unless it is too long for this one."""
    history, compacting = progress.history(route), progress.compacting
    most_bytes = (room_now(turn, progress, route).limit_bytes or inf) / 3
    usable = [one for one in progress.summaries.of(history) if utf8_bytes(one.text) <= most_bytes]
    usable = [one for one in usable if one.length <= length]
    base = max(reversed(usable), key=lambda one: (one.length, one.is_complete), default=None)
    new = history.entries[history.head_length :][base.length if base else 0 : length]
    writing = None
    if (base and base.length == length) or text_bytes(new) >= LEAST_PIECE_BYTES or any(one.has_media for one in new):
        summary = _summary(turn, progress, route, length, parts_up_to(history, length, base))
        writing = Writing(route, summary, _writers(turn, progress))
    return evolve(progress, compacting=evolve(compacting, writing=writing, asked=compacting.asked | {(route, length)}))


def next_summary_call(turn: Turn, progress: Progress, writing: Writing) -> tuple[Progress, Summarise | None]:
    """The next call for the summary in hand. If there is none, the summary is kept as it stands."""
    while writing.writers and not writing.summary.is_complete and progress.compacting.calls < MAX_SUMMARY_CALLS:
        writer = writing.writers[0]
        if not writing.by_pieces and (call := _whole_call(turn, progress, writing, writer)):
            return progress, Summarise(call, None)
        room, history = room_now(turn, progress, writer), progress.history(writing.route)
        too_many_bytes = progress.compacting.too_many_bytes.get(writer, inf)
        limit_bytes = room.limit_bytes or 2 * size_of(history).text_bytes
        most_bytes = min(limit_bytes - room.in_bytes(progress.history(writer).settings.thinking_tokens), too_many_bytes)
        piece_bytes = int(most_bytes) // 2 - utf8_bytes(writing.summary.text)
        if piece_bytes >= LEAST_PIECE_BYTES:
            piece = next_piece(history, writing.summary, piece_bytes)
            asking = piece.request(progress.history(writer), _instruction(turn, progress, writing))
            if call := _call(turn, progress, writing, writer, asking, piece):
                if judge_route(turn, progress.ledger, call).reason is not Reason.MAY_CUT:
                    return progress, Summarise(call, piece)
                progress = with_too_long(progress, call)
                continue
        writing = evolve(writing, writers=writing.writers[1:], by_pieces=False, output=Output.USUAL)
        progress = _with_writing(progress, writing)
    kept = _keeping(progress, writing.summary)
    length = writing.summary.length if writing.summary.is_complete else kept.compacting.report.messages
    report = evolve(kept.compacting.report, messages=length)
    return evolve(kept, compacting=evolve(kept.compacting, writing=None, report=report)), None


def after_summary_call(turn: Turn, progress: Progress, writing: Writing, sent: Summarise, event: Replied) -> Progress:
    """Nothing that goes wrong with a summary fails the turn."""
    reply, route, report = event.reply, sent.route, progress.compacting.report
    if isinstance(reply, Answer):
        reading = Reading(route, reply.prompt_tokens) if reply.prompt_tokens else None
        report = evolve(report, calls=(*report.calls, SummaryCall(route, reading, reply.output_tokens, event.response)))
        outcome = _text_or_failure(turn, progress, writing, sent, event, reply)
    else:
        refusal = UNEXPLAINED if isinstance(reply, Bug) else reply
        progress = evolve(progress, ledger=with_stated_limits(turn, progress.ledger, sent.call, refusal))
        outcome = Failed(route, refusal, event.response, remedy_for(refusal, sent.prompt))
    report = report if isinstance(outcome, str) else evolve(report, failures=(*report.failures, outcome))
    progress = evolve(
        progress, compacting=evolve(progress.compacting, report=report, calls=progress.compacting.calls + 1)
    )
    if isinstance(outcome, Failed):
        return _after_failure(
            turn, progress, writing, sent, outcome, isinstance(reply, Answer) and reply.stop is Stop.LENGTH
        )
    parts = (*sent.piece.rest, outcome) if sent.piece else (outcome,)
    summary = _summary(turn, progress, writing.route, writing.summary.length, parts)
    ledger = progress.ledger.with_habits(route, turn.now, summary_failed_at=0, summary_failures=0)
    writing = evolve(writing, summary=summary, by_pieces=True)
    return _with_writing(_keeping(evolve(progress, ledger=ledger), summary), writing)


def _text_or_failure(
    turn: Turn, progress: Progress, writing: Writing, sent: Summarise, event: Replied, answer: Answer
) -> str | Failed:
    call, tokens = as_received(turn, progress, sent.call, event), answer.prompt_tokens
    finding = finding_of_count(turn, progress.ledger, call, answer, tokens) if tokens else Counted(0)
    is_whole = isinstance(finding, Counted) and not finding.is_doubtful and answer.stop is not Stop.WINDOW_FULL
    if not is_whole or was_trimmed(sent.call, call):
        return Failed(sent.route, SILENT_OVERFLOW, event.response, Remedy.COMPACT, Spoilt.CUT)
    new_bytes = (
        utf8_bytes(sent.piece.text) if sent.piece else text_bytes(call.prompt.entries[call.prompt.head_length :])
    )
    so_far_bytes = sent.piece.so_far_bytes if sent.piece else 0
    text = usable_summary(answer, new_bytes, so_far_bytes, _reserve_tokens(turn, progress, writing.route))
    return text or Failed(sent.route, UNEXPLAINED, event.response, spoilt=Spoilt.NO_SUMMARY)


def _after_failure(
    turn: Turn, progress: Progress, writing: Writing, sent: Summarise, failed: Failed, was_cut_off: bool
) -> Progress:
    route, refusal, compacting = sent.route, failed.refusal, progress.compacting
    is_our_setting = progress.history(route).settings.output_tokens is None and writing.output is not Output.NONE
    if was_cut_off and failed.spoilt is Spoilt.NO_SUMMARY and writing.output is Output.USUAL:
        return _with_writing(progress, evolve(writing, output=Output.LARGER))
    if is_our_setting and not refusal.is_overflow and "max_" in str(failed.error) and not refusal.output_cap_tokens:
        return _with_writing(progress, evolve(writing, output=Output.NONE))
    # The next request is sized for a limit that has just been stated.
    is_new_limit = refusal.limit_tokens != sent.call.window.trusted_tokens and (refusal.excess_tokens or 0) < 0
    if is_new_limit or (refusal.output_cap_tokens or inf) < (sent.prompt.output_tokens or 0):
        return progress
    if refusal.is_overflow or may_be_size(sent.call, failed):
        return _with_writing(with_too_long(progress, sent.call), evolve(writing, by_pieces=True))
    # A plain transcript has no tools to call, and no order of roles to refuse.
    if not sent.piece and (failed.spoilt or refusal.may_be_overflow):
        return _with_writing(progress, evolve(writing, by_pieces=True))
    failures, length = progress.ledger.habits_of(route).summary_failures + 1, len(progress.history(route).messages)
    ledger = progress.ledger.with_habits(route, turn.now, summary_failed_at=length, summary_failures=failures)
    others = Writing(writing.route, writing.summary, writing.writers[1:])
    compacting = evolve(compacting, writing=others, failed_writers=compacting.failed_writers | {route})
    return evolve(progress, ledger=ledger, compacting=compacting)


def _count_of(progress: Progress, call: Call) -> Counted | None:
    """The route's own last count of this conversation."""
    evidence = progress.ledger.get(call.route)
    if evidence and isinstance(evidence.finding, Counted) and (call.baseline or is_about(evidence, call.draft)):
        return evidence.finding
    return None


def _is_worth_it(turn: Turn, progress: Progress, route: Route, length: int, *, wins_back: bool) -> bool:
    """A summary that nothing forces must save a quarter of the view, and leave room on the route that it wins back."""
    shaped, history, room = (
        shape(turn, progress, Try(route)).value_or(None),
        progress.history(route),
        room_now(turn, progress, route),
    )
    if shaped is None or length <= (shaped.view.summary.length if shaped.view.summary else 0):
        return False
    after = view_of(shaped.history, _summary(turn, progress, route, length, ("",)), None, None).prompt
    size = size_of(after)
    after_bytes = size.weight_bytes + room.in_bytes(_reserve_tokens(turn, progress, route)) // 2
    fits = not wins_back or 4 * size.text_bytes <= 3 * (room.limit_bytes or size_of(history).text_bytes)
    return fits and 4 * after_bytes <= 3 * size_of(shaped.view.prompt).weight_bytes


def _takes_results_again(progress: Progress, route: Route) -> bool:
    """A model that loses the results that it is working on may only fetch them again, and again."""
    history = progress.history(route)
    earlier = [one.length for one in progress.summaries.of(history) if one.is_complete]
    return holds_current_results(history, max(earlier, default=0))


def _room_tokens(turn: Turn, progress: Progress, route: Route) -> float:
    return room_now(turn, progress, route).limit_tokens or inf


def _writers(turn: Turn, progress: Progress) -> tuple[Route, ...]:
    """The route in hand, and those whose only fault is their size. The largest goes first."""
    latest = {one.route: one.needs_compaction for one in progress.attempts} | {progress.queue[0].route: True}
    routes = [
        route
        for route in turn.chain
        if latest.get(route)
        and route not in progress.compacting.failed_writers
        and not is_waiting(progress.ledger.habits_of(route), len(progress.history(route).messages))
    ]
    return tuple(sorted(routes, key=lambda route: -_room_tokens(turn, progress, route)))


def _whole_call(turn: Turn, progress: Progress, writing: Writing, writer: Route) -> Call | None:
    """The request that a writer has in its cache, if it covers the summary's messages and leaves room to answer."""
    shaped = shape(turn, progress, Try(writer)).value_or(None)
    if shaped is None or writing.summary.length != summary_lengths(progress.history(writing.route))[0]:
        return None
    asking = summary_request(shaped.view.prompt, _instruction(turn, progress, writing))
    if size_of(asking).weight_bytes >= progress.compacting.too_many_bytes.get(writer, inf):
        return None
    call = _call(turn, progress, writing, writer, asking, None)
    verdict = call and judge_route(turn, progress.ledger, call)
    return call if verdict and (verdict.reason is Reason.TOO_FULL or not verdict.needs_compaction) else None


def _call(
    turn: Turn, progress: Progress, writing: Writing, writer: Route, asking: Prompt, piece: Piece | None
) -> Call | None:
    """Bound the answer: by what a summary and its reasoning need, and by what the window has left."""
    settings, room = asking.settings, room_now(turn, progress, writer)
    plain = prepare_call(turn, progress, writer, for_summary(asking, writer, None, is_piece=bool(piece)))
    counted_tokens, added = (plain.baseline.tokens, plain.baseline.added) if plain.baseline else (0, None)
    other_bytes = size_of(plain.prompt).text_bytes if added is None else text_bytes(added)
    prompt_tokens = counted_tokens + int(other_bytes / room.bytes_per_token) * 11 // 10
    spare_tokens = (room.limit_tokens or inf) - prompt_tokens - turn.policy.summary_margin_tokens
    reserve_tokens = _reserve_tokens(turn, progress, writing.route)
    needed_tokens = settings.thinking_tokens + reserve_tokens
    cap_tokens = progress.ledger.habits_of(writer).output_cap_tokens
    most_tokens = min(max(settings.output_tokens or 0, _MOST_OUTPUT_TOKENS), cap_tokens or inf)
    wanted_tokens = most_tokens if writing.output is Output.LARGER else needed_tokens + _REASONING_TOKENS
    # The instruction asks for fewer words than the reserve has room for.
    if spare_tokens < min(needed_tokens - reserve_tokens // 3, most_tokens) or most_tokens <= settings.thinking_tokens:
        return None
    if writing.output is Output.NONE:
        return plain
    output_tokens = int(min(wanted_tokens, most_tokens, spare_tokens))
    return prepare_call(turn, progress, writer, for_summary(asking, writer, output_tokens, is_piece=bool(piece)))


def _summary(turn: Turn, progress: Progress, route: Route, length: int, parts: tuple[str | Gap, ...]) -> Summary:
    history = progress.history(route)
    room_bytes = room_now(turn, progress, route).quote_bytes(turn.compaction or DEFAULT_COMPACTION)
    answer = takewhile(
        lambda entry: entry.speaker is Speaker.ASSISTANT, history.entries[history.head_length + length :]
    )
    digest_length = length + len(list(answer))
    digest = history_digests(history, [digest_length])[digest_length]
    quoted, standing = kept_words(history, length, room_bytes), standing_messages(history, length, room_bytes)
    return Summary(route.key, length, digest_length, digest, parts, quoted, standing)


def _reserve_tokens(turn: Turn, progress: Progress, route: Route) -> int:
    return (turn.compaction or DEFAULT_COMPACTION).reserve_tokens(room_now(turn, progress, route).limit_tokens)


def _instruction(turn: Turn, progress: Progress, writing: Writing) -> str:
    words = _reserve_tokens(turn, progress, writing.route) // 2
    return (turn.compaction or DEFAULT_COMPACTION).instruction.replace("{words}", str(words))


def _with_writing(progress: Progress, writing: Writing) -> Progress:
    return evolve(progress, compacting=evolve(progress.compacting, writing=writing))


def _keeping(progress: Progress, summary: Summary) -> Progress:
    return evolve(progress, summaries=progress.summaries.adding([summary]))
