"""Make the record of a new summary, and keep the stored ones true to the history. ADR 0023 has the rules."""

from bisect import bisect_left

from attrs import evolve

from routefit_core.compaction.asking import transcript_of
from routefit_core.compaction.boundaries import standing_messages
from routefit_core.compaction.brief import brief_of
from routefit_core.compaction.summaries import Gap, Summaries, Summary, Void
from routefit_core.routes import Route
from routefit_core.routing.state import Progress
from routefit_core.wire.digests import size_of
from routefit_core.wire.messages import Speaker
from routefit_core.wire.prompts import Prompt, text_bytes


def new_summary(progress: Progress, route: Route, length: int, parts: tuple[str | Gap, ...]) -> Summary:
    """A summary of the first `length` messages, with what its view on this route keeps of them."""
    history = progress.history(route)
    digest_length = _with_the_next_answer(history, length)
    summary = _record(progress, route, history, length=length, digest_length=digest_length, parts=parts)
    if not summary.is_complete:
        summary = evolve(summary, transcript_chars=len(transcript_of(history, length)))
    return evolve(summary, has_own_history=summary.why_void(progress.first_history) is not None)


def with_checked_summaries(progress: Progress, route: Route) -> Progress:
    """Drop each summary that this route's history has voided, and renew those of format version 1."""
    history = progress.history(route)
    for summary in progress.summaries.written:
        is_about_this_history = summary.route_key == route.key or not summary.has_own_history
        if is_about_this_history and (why := summary.why_void(history)) and not _is_a_side_request(history):
            progress = without_summary(progress, summary, why)
    written = progress.summaries.written
    if not any(one.is_version_1 for one in written):
        return progress
    return evolve(progress, summaries=Summaries(tuple(_renewed(progress, route, one) for one in written)))


def before_a_summary(progress: Progress, *, is_needed: bool) -> Progress:
    usual = progress.pacing
    return evolve(progress.with_pacing(usual.if_cancelled(is_needed=is_needed)), usual_pacing=usual)


def at_the_end(progress: Progress) -> Progress:
    """The step was not cancelled. A summary that it wrote is now on trial."""
    if (pacing := progress.usual_pacing) is None:
        return progress
    if written := [one for one in progress.summaries.since(progress.first_summaries) if one.is_complete]:
        pacing = pacing.after_writing(written[-1].digest)
    return evolve(progress.with_pacing(pacing), usual_pacing=None)


def _is_a_side_request(history: Prompt) -> bool:
    """A host may ask for a title, say, in the same conversation. A request with no answer in it is no edit."""
    return not any(history.entry(position).speaker is Speaker.ASSISTANT for position in history.content.positions)


def without_summary(progress: Progress, summary: Summary, why: Void) -> Progress:
    trial = progress.ledger.pacing.trial
    if trial and trial.digest == summary.digest and not _goes_on_from(summary, progress.first_history):
        progress = progress.with_pacing(progress.ledger.pacing.after_waste())
    return evolve(
        progress,
        summaries=progress.summaries.without([summary]),
        first_summaries=progress.first_summaries.without([summary]),
        dropped=(*progress.dropped, why),
    )


def _goes_on_from(summary: Summary, history: Prompt) -> bool:
    """A host may take the view for its history. The summary is then still of use, although its record is void."""
    return any(entry.is_summary and summary.text in entry.text for entry in history.said)


def _renewed(progress: Progress, in_hand: Route, summary: Summary) -> Summary:
    """Version 1 counted every message, and chose the user's words by their size alone. Its text is still good."""
    history = progress.history(in_hand)
    if not summary.is_version_1 or summary.why_void(history):
        return summary
    own = next((route for route in progress.turn.chain if route.key == summary.route_key), in_hand)
    length = bisect_left(history.content.positions, history.head_length + summary.length)
    digest_length = bisect_left(history.content.positions, history.head_length + summary.digest_length)
    if not length:
        return summary
    renewed = _record(progress, own, history, length=length, digest_length=digest_length, parts=summary.parts)
    return evolve(renewed, route_key=summary.route_key)


def _record(
    progress: Progress, route: Route, history: Prompt, *, length: int, digest_length: int, parts: tuple[str | Gap, ...]
) -> Summary:
    sizing = progress.sizing(route)
    other_tokens = sizing.in_tokens(size_of(history).text_bytes - text_bytes(history.said[:length]))
    room_bytes = sizing.in_bytes(progress.compaction.turns_tokens(sizing.limit_tokens, other_tokens))
    task_bytes = sizing.in_bytes(progress.compaction.task_tokens(sizing.limit_tokens))
    brief = brief_of(
        history,
        length,
        room_bytes=room_bytes,
        task_bytes=task_bytes,
        keep_tools=() if progress.is_masked else progress.compaction.keep_tools,
        is_masked=progress.is_masked,
    )
    return Summary(
        route_key=route.key,
        length=length,
        digest_length=digest_length,
        digest=history.content.words_digest(digest_length),
        result_marks=history.content.result_marks(digest_length),
        parts=parts,
        shown=brief.shown,
        media=brief.media,
        standing=standing_messages(history, length, room_bytes),
    )


def _with_the_next_answer(history: Prompt, length: int) -> int:
    """A summary's writer may see that answer too, so an edit of it must void the summary."""
    while length < len(history.said) and history.said[length].speaker is Speaker.ASSISTANT:
        length += 1
    return length
