"""Start a summary, and see it through whatever its writers reply. ADR 0023 has the rules.

`summary_calls` builds each request.
"""

from itertools import takewhile
from math import inf

from attrs import evolve

from routefit_core.compaction.asking import LEAST_PIECE_BYTES, parts_up_to, usable_summary
from routefit_core.compaction.summaries import Gap, Summary, summary_for
from routefit_core.compaction.timing import DEFAULT_COMPACTION, is_due, is_waiting
from routefit_core.compaction.views import (
    holds_current_results,
    kept_words,
    least_view_bytes,
    standing_messages,
    summary_lengths,
    view_of,
)
from routefit_core.errors import Remedy
from routefit_core.fallback.evidence import Counted, is_about
from routefit_core.fallback.outcomes import Failed, Spoilt, SummaryCall
from routefit_core.fallback.verdicts import Verdict
from routefit_core.routes import Reading, Route
from routefit_core.routing.after_call import (
    SILENT_OVERFLOW,
    as_received,
    finding_of_count,
    was_trimmed,
    with_stated_limits,
)
from routefit_core.routing.before_call import judge_route, shape
from routefit_core.routing.retries import may_be_size, remedy_for, room_now, with_too_long
from routefit_core.routing.state import (
    Call,
    Fit,
    LookUp,
    Output,
    Progress,
    Replied,
    Send,
    Summarise,
    Try,
    Turn,
    Writing,
)
from routefit_core.routing.summary_calls import reserve_for, summary_call
from routefit_core.wire.digests import history_digests
from routefit_core.wire.messages import Speaker
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, Stop
from routefit_core.wire.sizes import size_of, text_bytes, utf8_bytes

MAX_SUMMARY_CALLS = 12
_LEAST_RECORD_BYTES = 2_048  # What the shortest view adds for its summary, quotes and frames.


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
    in_use = summary_for(route, turn.chain, usable)
    new = history.entries[history.head_length :][in_use.length if in_use else 0 : length]
    writing = None
    if (
        (base and (base.length == length or not base.is_complete))
        or text_bytes(new) >= LEAST_PIECE_BYTES
        or any(one.has_media for one in new)
    ):
        summary = _summary(turn, progress, route, length, parts_up_to(history, length, base))
        writing = Writing(route, summary, _writers(turn, progress))
    return evolve(progress, compacting=evolve(compacting, writing=writing, asked=compacting.asked | {(route, length)}))


def next_summary_call(turn: Turn, progress: Progress, writing: Writing) -> tuple[Progress, Summarise | None]:
    """The next call for the summary in hand. If there is none, the summary is kept as it stands."""
    while writing.writers and not writing.summary.is_complete and progress.compacting.calls < MAX_SUMMARY_CALLS:
        if action := summary_call(turn, progress, writing):
            return progress, action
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
        was_cut_off = isinstance(reply, Answer) and reply.stop is Stop.LENGTH
        if was_cut_off and outcome.spoilt is Spoilt.NO_SUMMARY and writing.output is Output.USUAL:
            return _with_writing(progress, evolve(writing, output=Output.LARGER))
        return _after_failure(turn, progress, writing, sent, outcome)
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
    # Only an answer's count can show that a route's counts are rough. A summary's may be the one that was cut.
    is_known_rough = progress.ledger.habits_of(sent.route).has_rough_counts or call.fit is Fit.FITS
    is_whole = is_whole and (is_known_rough or not (isinstance(finding, Counted) and finding.is_rough))
    if not is_whole or was_trimmed(sent.call, call):
        return Failed(sent.route, SILENT_OVERFLOW, event.response, Remedy.COMPACT, Spoilt.CUT)
    new_bytes = (
        utf8_bytes(sent.piece.text) if sent.piece else text_bytes(call.prompt.entries[call.prompt.head_length :])
    )
    so_far_bytes = sent.piece.so_far_bytes if sent.piece else 0
    text = usable_summary(answer, new_bytes, so_far_bytes, reserve_for(turn, progress, writing.route))
    return text or Failed(sent.route, UNEXPLAINED, event.response, spoilt=Spoilt.NO_SUMMARY)


def _after_failure(turn: Turn, progress: Progress, writing: Writing, sent: Summarise, failed: Failed) -> Progress:
    route, refusal, compacting = sent.route, failed.refusal, progress.compacting
    is_our_setting = progress.history(route).settings.output_tokens is None and writing.output is not Output.NONE
    if is_our_setting and not refusal.is_overflow and "max_" in str(failed.error) and not refusal.output_cap_tokens:
        return _with_writing(progress, evolve(writing, output=Output.NONE))
    # The next request is sized for a limit that has just been stated.
    is_new_limit = refusal.limit_tokens != sent.call.window.trusted_tokens and (refusal.excess_tokens or 0) < 0
    if is_new_limit or (refusal.output_cap_tokens or inf) < (sent.prompt.output_tokens or 0):
        return progress
    # A mere guess at a route's limit must never keep the shortest view from being tried on it.
    least_bytes = least_view_bytes(progress.history(route)) + _LEAST_RECORD_BYTES
    if refusal.is_overflow or (may_be_size(sent.call, failed) and size_of(sent.prompt).text_bytes > least_bytes):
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
    shaped, room = shape(turn, progress, Try(route)).value_or(None), room_now(turn, progress, route)
    if shaped is None or length <= (shaped.view.summary.length if shaped.view.summary else 0):
        return False
    after = view_of(shaped.history, _summary(turn, progress, route, length, ("",)), None, None).prompt
    size = size_of(after)
    after_bytes = size.weight_bytes + room.in_bytes(reserve_for(turn, progress, route)) // 2
    fits = not wins_back or 4 * size.text_bytes <= 3 * (room.limit_bytes or size_of(progress.history(route)).text_bytes)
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


def _with_writing(progress: Progress, writing: Writing) -> Progress:
    return evolve(progress, compacting=evolve(progress.compacting, writing=writing))


def _keeping(progress: Progress, summary: Summary) -> Progress:
    return evolve(progress, summaries=progress.summaries.adding([summary]))
