"""Find a smaller request that a route may take, for when no route takes the whole one.

In order: smaller references, less output, a view with a new summary, and a view that loses things.
"""

from attrs import evolve
from returns.pipeline import is_successful

from routefit_core.compaction.boundaries import boundaries_of, least_view_bytes
from routefit_core.errors import Remedy
from routefit_core.fallback.cuts import FIRST_SCALE, LEAST_WINDOW_TOKENS, estimate_of
from routefit_core.fallback.outcomes import Failed, MessageTooLong, NoRoute, Spoilt
from routefit_core.references.budget import Explicit
from routefit_core.routing.actions import Send
from routefit_core.routing.before_call import LEAST_OUTPUT_TOKENS, shape
from routefit_core.routing.state import Call, Progress, Round, Shortening, Try
from routefit_core.wire.digests import size_of
from routefit_core.wire.messages import Entry
from routefit_core.wire.prompts import Prompt, fewest_tokens, text_bytes, utf8_bytes
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.wordings import RefusalKind

MAX_REFITS = 3
MAX_RETRIES = 6
_WIDEST_BYTES_PER_TOKEN = 6
_LEAST_SHORTENED_BYTES = 256
_REMEDIES = {
    RefusalKind.RATE_LIMIT: Remedy.WAIT,
    RefusalKind.OUTPUT_LIMIT: Remedy.LESS_OUTPUT,
    RefusalKind.PAYLOAD_TOO_LARGE: Remedy.SMALLER_ATTACHMENTS,
    RefusalKind.OTHER: Remedy.CHECK_SERVER,
}


def remedy_for(refusal: Refusal, prompt: Prompt) -> Remedy:
    """Compaction is advised only where the prompt, and not the output, takes the room."""
    if not refusal.is_overflow:
        return _REMEDIES[refusal.kind]
    asked, excess = prompt.settings.output_tokens, refusal.excess_tokens
    if excess is not None and excess >= 0:
        return Remedy.COMPACT
    is_counted = refusal.prompt_tokens is not None and not refusal.prompt_is_lower_bound
    most_tokens = refusal.prompt_tokens if is_counted else size_of(prompt).text_bytes
    if asked and most_tokens and 2 * most_tokens < asked:
        return Remedy.LESS_OUTPUT
    return Remedy.COMPACT if excess is None else Remedy.COMPACT_OR_LESS_OUTPUT


def plan_retry(progress: Progress, sent: Send, failed: Failed) -> tuple[Progress, Try | None]:
    """The next try for the route in hand, which has just failed."""
    turn, current = progress.turn, progress.queue[0]
    if failed.spoilt is Spoilt.DOUBTFUL or current.round is Round.CUT_ANYWAY:
        return progress, None
    adjusted = evolve(current, round=Round.ADJUSTED, adjustments=current.adjustments + 1)
    may_refit = current.adjustments < MAX_REFITS and failed.remedy is not Remedy.LESS_OUTPUT
    if may_refit and (reference_bytes := _smaller_references(progress, sent, failed.refusal)):
        smaller = evolve(adjusted, reference_bytes=reference_bytes)
        if not turn.compaction or is_successful(shape(progress, smaller)):
            return progress, smaller
    may_lower = current.adjustments < MAX_RETRIES and turn.may_lower_output
    if may_lower and (output_tokens := _less_output(sent.prompt, failed)):
        return progress, evolve(adjusted, output_tokens=output_tokens)
    if not turn.compaction or not may_be_size(sent.call, failed):
        return progress, None
    progress = progress.with_too_long(sent.call)
    if current.shortening:
        return progress, next_view(progress, current, current.shortening)
    return progress, _first_view(progress, sent, failed.refusal.excess_tokens or 0)


def may_be_size(call: Call, failed: Failed) -> bool:
    """An unexplained 4xx may be an overflow in words that we don't know, unless the request is far below the window."""
    if not failed.refusal.may_be_overflow:
        return failed.needs_compaction
    if size_of(call.prompt).opaque_messages and not call.baseline:
        return True
    # Another server may run a catalog's model with less.
    is_known = call.window.trusted_tokens or not call.route.endpoint
    limit_tokens = (is_known and call.window.likely_tokens) or LEAST_WINDOW_TOKENS
    tokens = estimate_of(call.draft, call.baseline, FIRST_SCALE).tokens + (call.prompt.settings.output_tokens or 0)
    return 3 * tokens > 2 * limit_tokens


def next_view(progress: Progress, current: Try, last: Shortening) -> Try | None:
    """Halve what a view may keep for as long as anything is left, and then let its summary stand for more."""
    most_bytes = (last.most_bytes or progress.room(current.route).limit_bytes or 0) // 2
    again = evolve(current, round=Round.SUMMARISED, output_tokens=None, priority=0)
    if most_bytes >= _LEAST_SHORTENED_BYTES:
        return evolve(again, round=Round.SHORTENED, shortening=Shortening(last.length, most_bytes), priority=most_bytes)
    boundaries = boundaries_of(progress.history(current.route))
    for length in (boundaries.before_last_answer, boundaries.before_newest_words):
        if length > last.length:
            return evolve(again, shortening=Shortening(length))
    return None


def failure_of(progress: Progress) -> NoRoute:
    """Name the user's message, if no view can help and that message is most of what every view holds."""
    latest = {one.route: one for one in progress.attempts if isinstance(one, Failed)}
    if progress.turn.compaction and latest and all(one.needs_compaction for one in latest.values()):
        history = progress.history(next(iter(latest)))
        start = history.position_after(boundaries_of(history).before_newest_words)
        for position, entry in enumerate(history.entries[start:], start):
            if entry.opens_turn and 2 * utf8_bytes(entry.text) > least_view_bytes(history):
                return MessageTooLong(progress.attempts, position, utf8_bytes(entry.text))
    return NoRoute(progress.attempts)


def _first_view(progress: Progress, sent: Send, excess_tokens: int) -> Try | None:
    """A summary makes room, so earlier adjustments are dropped."""
    current, history = Try(sent.route, Round.SUMMARISED), progress.history(sent.route)
    limit_tokens, size_bytes = progress.window(sent.route).trusted_tokens, size_of(sent.prompt).text_bytes

    def from_on(length: int) -> tuple[Entry, ...]:
        return (*history.entries[: history.head_length], *history.entries[history.position_after(length) :])

    def may_fit(length: int) -> bool:
        # No token is shorter than a byte.
        is_enough = excess_tokens <= size_bytes - text_bytes(from_on(length)) or sent.prompt.has_images
        return is_enough and not (limit_tokens and fewest_tokens(from_on(length)) > limit_tokens)

    boundaries = boundaries_of(history)
    before_answer = boundaries.before_last_answer
    if not may_fit(boundaries.before_newest_words):
        return None
    if not may_fit(before_answer):
        return next_view(progress, current, Shortening(before_answer))
    # An unfinished summary is taken up again, and its view goes on growing, for as long as that is likely to fit.
    unfinished = [one for one in progress.summaries_of(sent.route) if one.route_key == sent.route.key][-1:]
    most_bytes = (progress.room(sent.route).limit_bytes or 0) * 2 // 3
    lengths = [one.length for one in unfinished if not one.is_complete and text_bytes(from_on(one.length)) < most_bytes]
    return evolve(current, shortening=Shortening(min([*lengths, before_answer])))


def _smaller_references(progress: Progress, sent: Send, refusal: Refusal) -> int | None:
    """The next size for each reference, unless they are explicit or can't be the cause."""
    placed = sent.shaped.placed
    if not placed or isinstance(placed[0].references.budget, Explicit) or not refusal.is_overflow:
        return None
    sizes = [snapshot.size_bytes for one in placed for snapshot in one.references.snapshots]
    if (refusal.excess_tokens or 0) > sum(sizes):  # No token is shorter than a byte.
        return None
    # With a trusted window the cap has brought the size near the mark. Without one, go down faster.
    return max(sizes) // (2 if progress.window(sent.route).trusted_tokens else 4)


def _less_output(prompt: Prompt, failed: Failed) -> int | None:
    """The output that fits, if it leaves room for an answer after the thinking."""
    asked, refusal = prompt.settings.output_tokens or 0, failed.refusal
    excess, limit = refusal.excess_tokens, refusal.limit_tokens
    if not asked or not refusal.is_overflow:
        tokens = refusal.output_cap_tokens or 0
    elif excess is not None and (excess >= 0 or not refusal.prompt_is_lower_bound):
        tokens = -excess - 1  # Some servers refuse a total that equals the window.
    elif limit and size_of(prompt).text_bytes < limit * _WIDEST_BYTES_PER_TOKEN:
        tokens = min(asked, limit) // 2  # The prompt's size is unknown, so halve for as long as it may fit at all.
    else:
        tokens = asked // 2 if failed.remedy is Remedy.LESS_OUTPUT else 0
    return tokens if prompt.settings.thinking_tokens + LEAST_OUTPUT_TOKENS <= tokens < asked else None
