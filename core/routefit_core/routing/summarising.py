"""Decide on a summary, build each request for it, and see it through whatever its writers reply. See ADR 0023.

A route that can hold its own view is asked for the summary of that, which is in its cache. Otherwise the history is
summarised in pieces, newest first.
"""

from itertools import takewhile
from math import inf

from attrs import evolve

from routefit_core.compaction import asking, views
from routefit_core.compaction.timing import is_due, is_waiting
from routefit_core.compaction.views import Gap, Summary, summary_for
from routefit_core.errors import Remedy
from routefit_core.fallback.evidence import Counted, is_about
from routefit_core.fallback.outcomes import Failed, Spoilt, SummaryCall
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.routes import Reading, Route
from routefit_core.routing.actions import LookUp, Summarise
from routefit_core.routing.after_call import SILENT_OVERFLOW, as_received, finding_of_count, with_stated_limits
from routefit_core.routing.before_call import judge_route, prepare_call, shape
from routefit_core.routing.events import Replied
from routefit_core.routing.retries import may_be_size, remedy_for
from routefit_core.routing.state import Call, Fit, Output, Progress, Try, Writing
from routefit_core.wire.digests import history_digests, size_of
from routefit_core.wire.messages import Speaker
from routefit_core.wire.prompts import Prompt, text_bytes, utf8_bytes
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, Stop
from routefit_core.wire.summary_rules import for_summary

MAX_SUMMARY_CALLS = 12
_LEAST_RECORD_BYTES = 2_048  # What the shortest view adds for its summary, quotes and frames.
_REASONING_TOKENS = 4_096
_MOST_OUTPUT_TOKENS = 16_384  # Under what Anthropic's SDK allows without a stream.


def route_to_summarise_for(progress: Progress, call: Call, *, is_full: bool) -> Route | LookUp | None:
    """Before a call: the route that a summary would win back, or else the one in hand if a summary is due on it."""
    turn, compaction, route, evidence = progress.turn, progress.compaction, call.route, progress.ledger.get(call.route)
    last = evidence.finding if evidence and (call.baseline or is_about(evidence, call.draft)) else None
    count = last if isinstance(last, Counted) else Counted(0)
    reading, answer_tokens = Reading(route, count.tokens), count.answer_tokens + call.prompt.settings.thinking_tokens
    is_tight = count.tokens and is_due(reading, answer_tokens, call.window.likely, turn.policy, compaction)
    may_move_on = compaction.use_every_window and (turn.is_open or route != (turn.pin or turn.chain[-1]))
    is_forced = is_full or compaction.is_early(reading)
    is_due_here = bool(is_forced or (is_tight and not may_move_on))
    skipped = [one.route for one in progress.attempts if isinstance(one, Verdict) and one.needs_compaction]
    lost = [one for one in skipped if turn.chain.index(one) < turn.chain.index(route)]
    for target in [*(lost if is_due_here or not compaction.use_every_window else ()), *[route] * is_due_here]:
        may_wait = not (target == route and is_forced)
        if not _is_worth_it(progress, target, wins_back=target != route, may_wait=may_wait):
            continue
        # A model that loses the results that it is working on may only fetch them again, and again.
        length = max((one.length for one in progress.summaries_of(target) if one.is_complete), default=0)
        if views.holds_current_results(progress.history(target), length) and may_wait:
            later = turn.chain[turn.chain.index(target) + 1 :] if turn.pin is None else ()
            if unknown := [one for one in later if one not in progress.lookups]:
                return LookUp(unknown[0])
            if turn.is_open or any(_room_tokens(progress, one) > _room_tokens(progress, target) for one in later):
                continue
        return target if _writers(progress) else None
    return None


def start_summary(progress: Progress, route: Route, length: int) -> Writing | None:
    """Build on the summary that reaches furthest, whichever route it is for, unless it is too long for this one."""
    history, most_bytes = progress.history(route), (progress.room(route).limit_bytes or inf) / 3
    usable = [
        one for one in progress.summaries_of(route) if one.length <= length and utf8_bytes(one.text) <= most_bytes
    ]
    base = max(reversed(usable), key=lambda one: (one.length, one.is_complete), default=None)
    in_use = summary_for(route, progress.turn.chain, usable)
    new = history.entries[history.head_length :][in_use.length if in_use else 0 : length]
    is_begun = base and (base.length == length or not base.is_complete)
    if not (is_begun or text_bytes(new) >= asking.LEAST_PIECE_BYTES or any(one.has_media for one in new)):
        return None
    return Writing(
        route, _summary(progress, route, length, asking.parts_up_to(history, length, base)), _writers(progress)
    )


def next_summary_call(progress: Progress, writing: Writing) -> Summarise | None:
    """Ask the first writer that has room: for all of the summary if it can, or else for a piece."""
    if writing.summary.is_complete or not writing.writers or progress.summary_calls >= MAX_SUMMARY_CALLS:
        return None
    writer, history = writing.writers[0], progress.history(writing.route)
    if not writing.by_pieces and (call := _whole_call(progress, writing)):
        return Summarise(call, None, writing)
    room, thinking_tokens = progress.room(writer), progress.history(writer).settings.thinking_tokens
    limit_bytes = (room.limit_bytes or 2 * size_of(history).text_bytes) - room.in_bytes(thinking_tokens)
    piece_bytes = min(limit_bytes, progress.too_many_bytes.get(writer, limit_bytes)) // 2 - utf8_bytes(
        writing.summary.text
    )
    while piece_bytes >= asking.LEAST_PIECE_BYTES:
        piece = asking.next_piece(history, writing.summary, piece_bytes)
        call = _call(progress, writing, piece.request(progress.history(writer), _instruction(progress, writing)), piece)
        if call and judge_route(progress, call).reason is not Reason.MAY_CUT:
            return Summarise(call, piece, writing)
        piece_bytes //= 2
    return next_summary_call(progress, Writing(writing.route, writing.summary, writing.writers[1:]))


def after_summary_call(progress: Progress, sent: Summarise, event: Replied) -> tuple[Progress, Writing]:
    """Nothing that goes wrong with a summary fails the turn."""
    reply, route, writing, report = event.reply, sent.route, sent.writing, progress.report
    if isinstance(reply, Answer):
        reading = Reading(route, reply.prompt_tokens) if reply.prompt_tokens else None
        report = evolve(report, calls=(*report.calls, SummaryCall(route, reading, reply.output_tokens, event.response)))
        outcome = _text_or_failure(progress, sent, event, reply)
    else:
        refusal = UNEXPLAINED if isinstance(reply, Bug) else reply
        progress = with_stated_limits(progress, route, refusal)
        outcome = Failed(route, refusal, event.response, remedy_for(refusal, sent.prompt))
    report = report if isinstance(outcome, str) else evolve(report, failures=(*report.failures, outcome))
    progress = evolve(progress, report=report, summary_calls=progress.summary_calls + 1)
    if isinstance(outcome, Failed):
        was_cut_off = isinstance(reply, Answer) and reply.stop is Stop.LENGTH and outcome.spoilt is Spoilt.NO_SUMMARY
        if was_cut_off and writing.output is Output.USUAL:
            return progress, evolve(writing, output=Output.LARGER)
        return _after_failure(progress, sent, outcome)
    summary = _summary(
        progress, writing.route, writing.summary.length, (*(sent.piece.rest if sent.piece else ()), outcome)
    )
    progress = evolve(progress, summaries=progress.summaries.adding([summary]))
    return progress.with_habits(route, summary_failed_at=0, summary_failures=0), evolve(
        writing, summary=summary, by_pieces=True
    )


def _text_or_failure(progress: Progress, sent: Summarise, event: Replied, answer: Answer) -> str | Failed:
    call, tokens, piece = as_received(progress, sent.call, event), answer.prompt_tokens, sent.piece
    count = finding_of_count(progress, call, answer, tokens) if tokens else Counted(0)
    # Only an answer's count can show that a route's counts are rough. A summary's may be the one that was cut.
    may_be_rough = progress.ledger.habits_of(sent.route).has_rough_counts or call.fit is Fit.FITS
    is_whole = isinstance(count, Counted) and not count.is_doubtful and (may_be_rough or not count.is_rough)
    if not is_whole or call.offered is None or answer.stop is Stop.WINDOW_FULL:
        return Failed(sent.route, SILENT_OVERFLOW, event.response, Remedy.COMPACT, Spoilt.CUT)
    new_bytes = utf8_bytes(piece.text) if piece else text_bytes(call.prompt.entries[call.prompt.head_length :])
    reserve_tokens = _reserve_tokens(progress, sent.writing.route)
    text = asking.usable_summary(answer, new_bytes, piece.so_far_bytes if piece else 0, reserve_tokens)
    return text or Failed(sent.route, UNEXPLAINED, event.response, spoilt=Spoilt.NO_SUMMARY)


def _after_failure(progress: Progress, sent: Summarise, failed: Failed) -> tuple[Progress, Writing]:
    route, refusal, writing, history = sent.route, failed.refusal, sent.writing, progress.history(sent.route)
    is_our_setting = history.settings.output_tokens is None and writing.output is not Output.NONE
    if is_our_setting and not refusal.is_overflow and "max_" in str(failed.error) and not refusal.output_cap_tokens:
        return progress, evolve(writing, output=Output.NONE)
    is_new_limit = refusal.limit_tokens != sent.call.window.trusted_tokens and (refusal.excess_tokens or 0) < 0
    if is_new_limit or (refusal.output_cap_tokens or inf) < (sent.prompt.output_tokens or 0):
        return progress, writing  # The next request is sized for the limit that has just been stated.
    # A mere guess at a route's limit must never keep the shortest view from being tried on it.
    is_long = size_of(sent.prompt).text_bytes > views.least_view_bytes(history) + _LEAST_RECORD_BYTES
    if refusal.is_overflow or (is_long and may_be_size(sent.call, failed)):
        return progress.with_too_long(sent.call), evolve(writing, by_pieces=True)
    if not sent.piece and (failed.spoilt or refusal.may_be_overflow):
        return progress, evolve(writing, by_pieces=True)  # A transcript has no tools to call, and no roles to refuse.
    failures = progress.ledger.habits_of(route).summary_failures + 1
    progress = progress.with_habits(route, summary_failed_at=len(history.messages), summary_failures=failures)
    others = Writing(writing.route, writing.summary, writing.writers[1:])
    return evolve(progress, failed_writers=progress.failed_writers | {route}), others


def _is_worth_it(progress: Progress, route: Route, *, wins_back: bool, may_wait: bool) -> bool:
    """A summary that nothing forces must save a quarter of the view, and leave room on the route that it wins back."""
    shaped, room, history = shape(progress, Try(route)).value_or(None), progress.room(route), progress.history(route)
    length = views.summary_lengths(history)[0]
    if shaped is None or length <= (shaped.view.summary.length if shaped.view.summary else 0):
        return False
    summary, said = _summary(progress, route, length, ("",)), history.entries[history.head_length :]
    task = max((at for at, one in enumerate(said) if one.opens_turn and one.is_typed and one.text), default=length)
    if may_wait and task < length and task not in dict(summary.quoted):  # The model is still working on those words.
        return False
    size = size_of(views.view_of(shaped.history, summary, None, None).prompt)
    after_bytes = size.weight_bytes + room.in_bytes(_reserve_tokens(progress, route)) // 2
    fits = not wins_back or 4 * size.text_bytes <= 3 * (room.limit_bytes or size_of(history).text_bytes)
    return fits and 4 * after_bytes <= 3 * size_of(shaped.view.prompt).weight_bytes


def _writers(progress: Progress) -> tuple[Route, ...]:
    """The route in hand, and those whose only fault is their size. The largest goes first."""
    latest = {one.route: one.needs_compaction for one in progress.attempts} | {progress.queue[0].route: True}
    routes = [one for one in progress.turn.chain if latest.get(one) and one not in progress.failed_writers]
    ready = [
        one for one in routes if not is_waiting(progress.ledger.habits_of(one), len(progress.history(one).messages))
    ]
    return tuple(sorted(ready, key=lambda route: -_room_tokens(progress, route)))


def _whole_call(progress: Progress, writing: Writing) -> Call | None:
    """The request that a writer has in its cache, if it covers the summary's messages and leaves room to answer."""
    shaped = shape(progress, Try(writing.writers[0])).value_or(None)
    if shaped is None or writing.summary.length != views.summary_lengths(progress.history(writing.route))[0]:
        return None
    prompt = asking.summary_request(shaped.view.prompt, _instruction(progress, writing))
    is_too_long = size_of(prompt).weight_bytes >= progress.too_many_bytes.get(writing.writers[0], inf)
    call = None if is_too_long else _call(progress, writing, prompt, None)
    verdict = call and judge_route(progress, call)
    return call if verdict and (verdict.reason is Reason.TOO_FULL or not verdict.needs_compaction) else None


def _call(progress: Progress, writing: Writing, prompt: Prompt, piece: asking.Piece | None) -> Call | None:
    """Bound the answer: by what a summary and its reasoning need, and by what the window has left."""
    turn, writer, settings, room = progress.turn, writing.writers[0], prompt.settings, progress.room(writing.writers[0])
    plain = prepare_call(progress, writer, for_summary(prompt, writer, None, is_piece=bool(piece)))
    new_bytes = text_bytes(plain.baseline.added) if plain.baseline else size_of(plain.prompt).text_bytes
    own_bytes = utf8_bytes(_instruction(progress, writing))  # Prose, however dense the conversation is.
    new_tokens = int((new_bytes - own_bytes) / room.bytes_per_token + own_bytes / 4) * 11 // 10
    used_tokens = (plain.baseline.tokens if plain.baseline else 0) + new_tokens + turn.policy.summary_margin_tokens
    spare_tokens, reserve_tokens = (room.limit_tokens or inf) - used_tokens, _reserve_tokens(progress, writing.route)
    usual_tokens = settings.thinking_tokens + reserve_tokens + _REASONING_TOKENS
    cap_tokens = progress.ledger.habits_of(writer).output_cap_tokens(turn.now, turn.policy)
    most_tokens = min(max(settings.output_tokens or usual_tokens, _MOST_OUTPUT_TOKENS), cap_tokens or inf)
    # The instruction asks for fewer words than the reserve has room for.
    least_tokens = min(settings.thinking_tokens + reserve_tokens - reserve_tokens // 3, most_tokens)
    if spare_tokens < least_tokens or most_tokens <= settings.thinking_tokens:
        return None
    if writing.output is Output.NONE:
        return plain
    output_tokens = int(min(usual_tokens if writing.output is Output.USUAL else inf, most_tokens, spare_tokens))
    return prepare_call(progress, writer, for_summary(prompt, writer, output_tokens, is_piece=bool(piece)))


def _summary(progress: Progress, route: Route, length: int, parts: tuple[str | Gap, ...]) -> Summary:
    history, room_bytes = progress.history(route), progress.room(route).quote_bytes(progress.compaction)
    tail = history.entries[history.head_length + length :]
    digest_length = length + len(list(takewhile(lambda entry: entry.speaker is Speaker.ASSISTANT, tail)))
    digest = history_digests(history, [digest_length])[digest_length]
    quoted = views.kept_words(history, length, room_bytes)
    standing = views.standing_messages(history, length, room_bytes)
    return Summary(route.key, length, digest_length, digest, parts, quoted, standing)


def _instruction(progress: Progress, writing: Writing) -> str:
    return progress.compaction.instruction.replace("{words}", str(_reserve_tokens(progress, writing.route) // 2))


def _reserve_tokens(progress: Progress, route: Route) -> int:
    """The tokens that are kept for a summary that is to fit this route."""
    return progress.compaction.reserve_tokens(progress.room(route).limit_tokens)


def _room_tokens(progress: Progress, route: Route) -> float:
    return progress.room(route).limit_tokens or inf
