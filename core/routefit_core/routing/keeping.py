"""Make the record of a new summary, and keep the stored ones true to the history. ADR 0023 has the rules."""

from bisect import bisect_left

from attrs import evolve

from routefit_core.compaction.asking import transcript_of
from routefit_core.compaction.boundaries import standing_messages
from routefit_core.compaction.brief import brief_of
from routefit_core.compaction.summaries import Gap, Summaries, Summary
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
    first_history = next(iter(progress.histories.values())).prompt
    return evolve(summary, has_own_history=summary.why_void(first_history) is not None)


def with_checked_summaries(progress: Progress, route: Route) -> Progress:
    """Renew each summary of format version 1 that stands for this route's history."""
    written = progress.summaries.written
    if not any(one.is_version_1 for one in written):
        return progress
    return evolve(progress, summaries=Summaries(tuple(_renewed(progress, route, one) for one in written)))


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
    room = progress.room(route)
    other_tokens = room.in_tokens(size_of(history).text_bytes - text_bytes(history.said[:length]))
    room_bytes = room.in_bytes(progress.compaction.turns_tokens(room.limit_tokens, other_tokens))
    task_bytes = room.in_bytes(progress.compaction.task_tokens(room.limit_tokens))
    brief = brief_of(
        history, length, room_bytes=room_bytes, task_bytes=task_bytes, keep_tools=progress.compaction.keep_tools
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
