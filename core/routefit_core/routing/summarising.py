"""See one summary through, whatever its writers reply. ADR 0023 has the rules.

A route that can hold its own view is asked for the summary of that, which is in its cache. Otherwise the history is
summarised in pieces, newest first. Nothing that goes wrong here fails the turn.
"""

from math import inf

from attrs import evolve

from routefit_core.compaction import asking
from routefit_core.compaction.boundaries import least_view_bytes
from routefit_core.compaction.summaries import summary_for
from routefit_core.compaction.timing import is_waiting
from routefit_core.errors import Remedy
from routefit_core.fallback.outcomes import Failed, Spoilt, SummaryCall
from routefit_core.routes import Reading, Route
from routefit_core.routing import withholding
from routefit_core.routing.actions import Summarise
from routefit_core.routing.after_call import SILENT_OVERFLOW, as_received, with_stated_limits
from routefit_core.routing.events import Replied
from routefit_core.routing.keeping import new_summary
from routefit_core.routing.retries import may_be_size, remedy_for
from routefit_core.routing.state import Output, Progress, Writing
from routefit_core.routing.summary_calls import instruction_for, piece_call, rehearsal, whole_call
from routefit_core.routing.summary_cuts import was_read_whole
from routefit_core.wire.digests import size_of
from routefit_core.wire.prompts import Prompt, text_bytes, utf8_bytes
from routefit_core.wire.refusals import names_output_setting
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, Stop

MAX_SUMMARY_CALLS = 12
_LEAST_RECORD_BYTES = 2_048  # What the shortest view adds for its summary, earlier turns and frames.
_LEAST_SHARE_RECEIVED = 0.9
_MOST_BASE_SHARE = 3  # A summary that takes more than a third of a route's window is too long to build on.


def writers_for(progress: Progress) -> tuple[Route, ...]:
    """The route in hand, and those whose only fault is their size. The largest goes first."""
    is_sound = {attempt.route: attempt.needs_compaction for attempt in progress.attempts}
    is_sound[progress.queue[0].route] = True
    writers = []
    for route in progress.turn.chain:
        if not is_sound.get(route) or route in progress.failed_writers:
            continue
        is_resting = is_waiting(progress.ledger.habits_of(route), len(progress.history(route).messages))
        if progress.turn.only_summarises or not is_resting:
            writers.append(route)
    return tuple(sorted(writers, key=lambda route: -progress.room_tokens(route)))


def start_summary(progress: Progress, route: Route, length: int) -> Writing | None:
    """Build on the summary that reaches furthest, whichever route it is for. `None` means that too little is new."""
    history = progress.history(route)
    most_bytes = (progress.sizing(route).limit_bytes or inf) / _MOST_BASE_SHARE
    usable = [one for one in progress.summaries_of(route) if one.length <= length]
    usable = [one for one in usable if utf8_bytes(one.text) <= most_bytes]
    base = max(reversed(usable), key=lambda one: (one.length, one.is_complete), default=None)
    in_use = summary_for(route, progress.turn.chain, usable)

    new = history.said[in_use.length if in_use else 0 : length]
    has_enough = text_bytes(new) >= asking.LEAST_PIECE_BYTES or any(entry.has_media for entry in new)
    is_begun = base is not None and (base.length == length or not base.is_complete)
    if not (has_enough or is_begun):
        return None
    summary = new_summary(progress, route, length, asking.parts_up_to(history, length, base))
    return Writing(
        route=route,
        sizing=progress.sizing(route),
        is_masked=progress.is_masked,
        summary=summary,
        writers=writers_for(progress),
    )


def next_summary_call(progress: Progress, writing: Writing) -> Summarise | None:
    """Ask the first writer that has room: for all of the summary if it can, or else for a piece."""
    if writing.summary.is_complete or progress.summary_calls >= MAX_SUMMARY_CALLS or not progress.turn.compaction:
        return None
    while writing.writers:
        sent = None if writing.by_pieces else whole_call(progress, writing)
        if sent := sent or rehearsal(progress, writing) or piece_call(progress, writing):
            return sent
        writing = writing.with_next_writer()
    return None


def after_summary_call(progress: Progress, sent: Summarise, event: Replied) -> tuple[Progress, Writing]:
    """Note the call, and keep the text that it gave or decide what to try next."""
    progress = _with_the_call(progress, sent, event)
    is_whole = sent.is_rehearsal and not any(entry.is_summary for entry in sent.prompt.said)
    progress = withholding.after_a_reply(progress, sent.prompt, event, is_whole=is_whole)
    if progress.is_masked != sent.writing.is_masked:
        sent = evolve(sent, writing=_with_new_lines(progress, sent.writing))
    if sent.is_rehearsal:
        return _after_a_rehearsal(progress, sent, event)

    reply = event.reply
    if isinstance(reply, Answer):
        outcome = _text_or_failure(progress, sent, event, reply)
    else:
        refusal = UNEXPLAINED if isinstance(reply, Bug) else reply
        outcome = Failed(
            route=sent.route, refusal=refusal, error=event.response, remedy=remedy_for(refusal, sent.prompt)
        )
    if isinstance(outcome, str):
        return _after_text(progress, sent, outcome)

    progress = evolve(progress, report=evolve(progress.report, failures=(*progress.report.failures, outcome)))
    was_cut_off = isinstance(reply, Answer) and reply.stop is Stop.LENGTH and outcome.spoilt is Spoilt.NO_SUMMARY
    if was_cut_off and sent.writing.output is Output.USUAL:
        return progress, evolve(sent.writing, output=Output.LARGER)
    return _after_failure(progress, sent, outcome)


def _with_the_call(progress: Progress, sent: Summarise, event: Replied) -> Progress:
    """Count the call. Report what an answer cost, and remember any limit that a refusal states."""
    progress = evolve(progress, summary_calls=progress.summary_calls + 1)
    reply = event.reply
    if not isinstance(reply, Answer):
        return progress if isinstance(reply, Bug) else with_stated_limits(progress, sent.route, reply)
    reading = Reading(sent.route, reply.prompt_tokens) if reply.prompt_tokens else None
    call = SummaryCall(route=sent.route, reading=reading, output_tokens=reply.output_tokens, response=event.response)
    return evolve(progress, report=evolve(progress.report, calls=(*progress.report.calls, call)))


def _after_a_rehearsal(progress: Progress, sent: Summarise, event: Replied) -> tuple[Progress, Writing]:
    came_to_the_mask = event.received is not None or withholding.reached_the_model(progress, event.reply)
    if progress.is_masked and not came_to_the_mask:
        return progress, sent.writing.with_next_writer()
    rehearsed = withholding.messages_received(progress.history(sent.route), sent.prompt, event.received)
    return progress, evolve(sent.writing, rehearsed=rehearsed)


def _after_text(progress: Progress, sent: Summarise, text: str) -> tuple[Progress, Writing]:
    writing = sent.writing
    parts = (*sent.piece.rest, text) if sent.piece else (text,)
    if progress.sizing(writing.route) != writing.sizing:  # A refusal has shown the route's limit.
        writing = _with_new_lines(progress, writing)
    summary = writing.summary.with_parts(parts)
    progress = evolve(progress, summaries=progress.summaries.adding([summary]))
    progress = progress.with_habits(sent.route, summary_failed_at=0, summary_failures=0)
    progress = progress.with_pacing(evolve(progress.ledger.pacing, hang_ups=0))  # The host has waited for this much.
    return progress, evolve(writing, summary=summary, by_pieces=True)


def _with_new_lines(progress: Progress, writing: Writing) -> Writing:
    """Choose the lines of the summary's view again, by what is known now."""
    summary = new_summary(progress, writing.route, writing.summary.length, writing.summary.parts)
    return evolve(writing, sizing=progress.sizing(writing.route), is_masked=progress.is_masked, summary=summary)


def _text_or_failure(progress: Progress, sent: Summarise, event: Replied, answer: Answer) -> str | Failed:
    call = as_received(progress, sent.call, event)
    was_trimmed = _lost_words(sent.prompt, call.prompt)
    if was_trimmed or not was_read_whole(progress, sent.call, call, answer):
        refusal = UNEXPLAINED if was_trimmed else SILENT_OVERFLOW  # What the host trims says nothing of the window.
        return Failed(route=sent.route, refusal=refusal, error=event.response, remedy=Remedy.COMPACT, spoilt=Spoilt.CUT)
    text = asking.usable_summary(
        answer,
        instruction=instruction_for(progress, sent.writing),
        new_bytes=utf8_bytes(sent.piece.text) if sent.piece else text_bytes(call.prompt.said),
        so_far_bytes=sent.piece.so_far_bytes if sent.piece else 0,
        reserve_tokens=progress.reserve_tokens(sent.writing.route),
    )
    return text or Failed(sent.route, UNEXPLAINED, event.response, spoilt=Spoilt.NO_SUMMARY)


def _lost_words(sent: Prompt, received: Prompt) -> bool:
    """Later middleware may clear tool results or mask a few words, as it does for an answer. It may not drop more."""
    if received is sent:
        return False
    sent_chars, received_chars = (sum(len("".join(one.texts)) for one in said) for said in (sent.said, received.said))
    return len(received.said) < len(sent.said) or received_chars < _LEAST_SHARE_RECEIVED * sent_chars


def _after_failure(progress: Progress, sent: Summarise, failed: Failed) -> tuple[Progress, Writing]:
    """Change whatever may have been the cause. If nothing is left to change, the next writer is asked."""
    writing = sent.writing
    if _refused_our_output_setting(progress, sent, failed):
        return progress, evolve(writing, output=Output.NONE)
    if _stated_a_new_limit(sent, failed):
        return progress, writing  # The next request is sized for it.
    if _was_too_long(progress, sent, failed):
        return progress.with_too_long(sent.call), evolve(writing, by_pieces=True)
    if not sent.piece and (failed.spoilt or failed.refusal.may_be_overflow):
        return progress, evolve(writing, by_pieces=True)  # A transcript has no tools to call, and no roles to refuse.

    failures = progress.ledger.habits_of(sent.route).summary_failures + 1
    history_length = len(progress.history(sent.route).messages)
    progress = progress.with_habits(sent.route, summary_failed_at=history_length, summary_failures=failures)
    return evolve(progress, failed_writers=progress.failed_writers | {sent.route}), writing.with_next_writer()


def _refused_our_output_setting(progress: Progress, sent: Summarise, failed: Failed) -> bool:
    """The host set no output limit, and the sender does not know the one that routefit added."""
    is_ours = progress.history(sent.route).settings.output_tokens is None and sent.writing.output is not Output.NONE
    return is_ours and names_output_setting(failed.refusal, failed.error)


def _stated_a_new_limit(sent: Summarise, failed: Failed) -> bool:
    """The prompt fits, and only the output was too much for a window or a cap that was not known."""
    refusal = failed.refusal
    prompt_fits = (refusal.excess_tokens or 0) < 0
    is_new_window = refusal.limit_tokens != sent.call.window.trusted_tokens
    is_over_cap = (sent.prompt.output_tokens or 0) > (refusal.output_cap_tokens or inf)
    return (prompt_fits and is_new_window) or is_over_cap


def _was_too_long(progress: Progress, sent: Summarise, failed: Failed) -> bool:
    # A mere guess at a route's limit must never keep the shortest view from being tried on it.
    shortest_view_bytes = least_view_bytes(progress.history(sent.route)) + _LEAST_RECORD_BYTES
    is_long = size_of(sent.prompt).text_bytes > shortest_view_bytes
    return failed.refusal.is_overflow or (is_long and may_be_size(sent.call, failed))
