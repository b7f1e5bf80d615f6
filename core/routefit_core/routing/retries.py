"""Find a smaller request that a route may take, for when no route takes the whole one.

In order: smaller references, less output, a view with a new summary, and a view that loses things.
"""

from fractions import Fraction

from attrs import evolve
from returns.pipeline import is_successful

from routefit_core.compaction.boundaries import boundaries_of, least_view_bytes
from routefit_core.errors import Remedy
from routefit_core.fallback.cuts import FIRST_SCALE, LEAST_WINDOW_TOKENS, estimate_of
from routefit_core.fallback.outcomes import Failed, MessageTooLong, NoRoute, Spoilt
from routefit_core.references.budget import Explicit
from routefit_core.routes import Route
from routefit_core.routing.actions import Send
from routefit_core.routing.before_call import LEAST_OUTPUT_TOKENS, shape
from routefit_core.routing.state import Call, Progress, Round, Shortening, Try
from routefit_core.wire.digests import size_of
from routefit_core.wire.messages import Entry
from routefit_core.wire.prompts import MOST_BYTES_PER_TOKEN, Prompt, fewest_tokens, text_bytes, utf8_bytes
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.wordings import RefusalKind

MAX_REFITS = 3  # Each refit leaves at most half of the references.
MAX_RETRIES = 6  # Halved this often, an output of 64,000 tokens is down to 1,000.
_LEAST_SHORTENED_BYTES = 256  # A view that may keep less says nothing.
_NEAR_THE_LIMIT = Fraction(2, 3)  # An estimate can be a third too low.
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
    asked = prompt.settings.output_tokens
    excess = refusal.excess_tokens
    if excess is not None and excess >= 0:
        return Remedy.COMPACT
    is_counted = refusal.prompt_tokens is not None and not refusal.prompt_is_lower_bound
    most_tokens = refusal.prompt_tokens if is_counted else size_of(prompt).text_bytes
    is_mostly_output = asked and most_tokens and most_tokens < asked / 2
    if is_mostly_output:
        return Remedy.LESS_OUTPUT
    return Remedy.COMPACT if excess is None else Remedy.COMPACT_OR_LESS_OUTPUT


def plan_retry(progress: Progress, sent: Send, failed: Failed) -> tuple[Progress, Try | None]:
    """The next try for the route in hand, which has just failed."""
    turn = progress.turn
    current = progress.queue[0]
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
    return tokens > limit_tokens * _NEAR_THE_LIMIT


def next_view(progress: Progress, current: Try, last: Shortening) -> Try | None:
    """Halve what a view may keep for as long as anything is left, and then let its summary stand for more."""
    most_bytes = (last.most_bytes or progress.sizing(current.route).limit_bytes or 0) // 2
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
            if entry.opens_turn and utf8_bytes(entry.text) > least_view_bytes(history) / 2:
                return MessageTooLong(progress.attempts, position, utf8_bytes(entry.text))
    return NoRoute(progress.attempts)


def _first_view(progress: Progress, sent: Send, excess_tokens: int) -> Try | None:
    """The first view that may fit, after a refusal. A summary makes room, so earlier adjustments are dropped."""
    current = Try(sent.route, Round.SUMMARISED)
    boundaries = boundaries_of(progress.history(sent.route))
    usual_length = boundaries.before_last_answer
    if not _may_fit(progress, sent, boundaries.before_newest_words, excess_tokens):
        return None
    if not _may_fit(progress, sent, usual_length, excess_tokens):
        return next_view(progress, current, Shortening(usual_length))
    unfinished_length = _unfinished_length(progress, sent.route) or usual_length
    return evolve(current, shortening=Shortening(min(unfinished_length, usual_length)))


def _may_fit(progress: Progress, sent: Send, length: int, excess_tokens: int) -> bool:
    """Say whether a summary of this many messages could make enough room, if it took none itself."""
    left = _left_after(progress.history(sent.route), length)
    saved_bytes = size_of(sent.prompt).text_bytes - text_bytes(left)
    saves_enough = saved_bytes >= excess_tokens or sent.prompt.has_images  # No token is shorter than a byte.
    limit_tokens = progress.window(sent.route).trusted_tokens
    return saves_enough and (limit_tokens is None or fewest_tokens(left) <= limit_tokens)


def _unfinished_length(progress: Progress, route: Route) -> int | None:
    """An unfinished summary is taken up again, and its view goes on growing, for as long as that is likely to fit."""
    own = [one for one in progress.summaries_of(route) if one.route_key == route.key]
    if not own or own[-1].is_complete:
        return None
    left_bytes = text_bytes(_left_after(progress.history(route), own[-1].length))
    limit_bytes = progress.sizing(route).limit_bytes or 0
    return own[-1].length if left_bytes < int(limit_bytes * _NEAR_THE_LIMIT) else None


def _left_after(history: Prompt, length: int) -> tuple[Entry, ...]:
    return (*history.entries[: history.head_length], *history.entries[history.position_after(length) :])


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
    asked = prompt.settings.output_tokens or 0
    refusal = failed.refusal
    excess = refusal.excess_tokens
    limit = refusal.limit_tokens
    if not asked or not refusal.is_overflow:
        tokens = refusal.output_cap_tokens or 0
    elif excess is not None and (excess >= 0 or not refusal.prompt_is_lower_bound):
        tokens = -excess - 1  # Some servers refuse a total that equals the window.
    elif limit and size_of(prompt).text_bytes < limit * MOST_BYTES_PER_TOKEN:
        tokens = min(asked, limit) // 2  # The prompt's size is unknown, so halve for as long as it may fit at all.
    else:
        tokens = asked // 2 if failed.remedy is Remedy.LESS_OUTPUT else 0
    return tokens if prompt.settings.thinking_tokens + LEAST_OUTPUT_TOKENS <= tokens < asked else None
