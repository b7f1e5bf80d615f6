"""Build the request for a summary or for a piece of one, sized for its writer's window. See ADRs 0023 and 0028."""

from fractions import Fraction
from math import inf

from routefit_core.compaction import asking
from routefit_core.compaction.boundaries import boundaries_of
from routefit_core.compaction.summaries import Gap, Summary, summary_for
from routefit_core.compaction.views import view_of
from routefit_core.fallback.verdicts import Reason
from routefit_core.routing.actions import Summarise
from routefit_core.routing.before_call import LEAST_OUTPUT_TOKENS, judge_route, prepare_call, shape
from routefit_core.routing.state import Call, Output, Progress, Try, Writing
from routefit_core.routing.summary_cuts import may_be_cut_unseen
from routefit_core.wire.digests import size_of
from routefit_core.wire.prompts import PROSE_BYTES_PER_TOKEN, Prompt, text_bytes, utf8_bytes
from routefit_core.wire.summary_rules import for_summary, is_safe_to_ask

_REASONING_TOKENS = 4_096  # A model may reason before it writes, and pays for that out of the same limit.
_MOST_OUTPUT_TOKENS = 16_384  # Under what Anthropic's SDK allows without a stream.
_SAFETY_FACTOR = Fraction(11, 10)  # New text may be denser than what the route has counted.
_SPARE_SHARE_OF_RESERVE = 3  # The instruction asks for few enough words that a third of the reserve can be missing.


def whole_call(progress: Progress, writing: Writing) -> Summarise | None:
    """The request that the writer has in its cache, if it covers the summary's messages and leaves room to answer."""
    shaped = shape(progress, Try(writing.writer)).value_or(None)
    if shaped is None or writing.summary.length != boundaries_of(progress.history(writing.route)).before_last_answer:
        return None
    prompt = asking.summary_request(shaped.view.prompt, instruction_for(progress, writing))
    if not is_safe_to_ask(prompt, writing.writer):
        return None
    call = _sized_call(progress, writing, prompt, is_piece=False)
    if call is None or may_be_cut_unseen(call):
        return None
    verdict = judge_route(progress, call)
    # The threshold keeps room for a next turn, but this call has just been sized to what is really left.
    is_too_long = verdict.needs_compaction and verdict.reason is not Reason.TOO_FULL
    return None if is_too_long else Summarise(call=call, piece=None, writing=writing)


def rehearsal(progress: Progress, writing: Writing) -> Summarise | None:
    """The messages that need a summary, sent as they are before any piece, if later middleware may mask them.

    A mask may not know its secret in a piece, which divides messages and puts them all in the user's role.
    """
    may_be_masked = progress.turn.has_later_middleware or progress.is_masked
    if writing.rehearsed is not None or not may_be_masked:
        return None
    history = progress.history(writing.writer)
    view = view_of(history, _summary_before_the_gaps(progress, writing), progress.ledger.view, None).prompt
    output_tokens = view.settings.thinking_tokens + LEAST_OUTPUT_TOKENS
    call = prepare_call(progress, writing.writer, for_summary(view, writing.writer, output_tokens, is_piece=False))
    return Summarise(call=call, piece=None, writing=writing, is_rehearsal=True)


def _summary_before_the_gaps(progress: Progress, writing: Writing) -> Summary | None:
    """The writer's own summary, whose view is in its cache, unless that would hide messages that pieces need."""
    in_use = summary_for(writing.writer, progress.turn.chain, progress.summaries_of(writing.writer))
    if in_use is None:
        return None
    first_gap = next(part for part in writing.summary.parts if isinstance(part, Gap))
    hidden_chars = len(asking.transcript_of(progress.history(writing.writer), in_use.length))
    return in_use if hidden_chars <= first_gap.start else None


def piece_call(progress: Progress, writing: Writing) -> Summarise | None:
    """The largest piece that the writer has room for, starting from half of its window."""
    history = progress.history(writing.route)
    own_history = progress.history(writing.writer)
    sizing = progress.sizing(writing.writer)
    limit_bytes = sizing.limit_bytes or 2 * size_of(history).text_bytes  # With no known limit, all is one piece.
    limit_bytes -= sizing.in_bytes(own_history.settings.thinking_tokens)
    limit_bytes = min(limit_bytes, progress.too_many_bytes.get(writing.writer, limit_bytes))
    piece_bytes = limit_bytes // 2 - utf8_bytes(writing.summary.text)
    masked = writing.rehearsed if progress.is_masked else None
    while piece_bytes >= asking.LEAST_PIECE_BYTES:
        piece = asking.next_piece(history, writing.summary, piece_bytes, masked)
        prompt = piece.request(own_history, instruction_for(progress, writing))
        call = _sized_call(progress, writing, prompt, is_piece=True)
        if call and judge_route(progress, call).reason is not Reason.MAY_CUT:
            return Summarise(call, piece, writing)
        piece_bytes //= 2
    return None


def instruction_for(progress: Progress, writing: Writing) -> str:
    return progress.compaction.instruction_for(progress.sizing(writing.route).limit_tokens)


def _sized_call(progress: Progress, writing: Writing, prompt: Prompt, *, is_piece: bool) -> Call | None:
    """Give the request its output limit. There is no call if it is too long, or too little output is to be had."""
    writer = writing.writer
    if size_of(prompt).weight_bytes >= progress.too_many_bytes.get(writer, inf):
        return None
    unlimited = prepare_call(progress, writer, for_summary(prompt, writer, None, is_piece=is_piece))
    thinking_tokens = prompt.settings.thinking_tokens
    reserve_tokens = progress.reserve_tokens(writing.route)
    usual_tokens = thinking_tokens + reserve_tokens + _REASONING_TOKENS

    cap_tokens = progress.ledger.habits_of(writer).output_cap_tokens(progress.turn.now, progress.turn.policy)
    allowed_tokens = max(prompt.settings.output_tokens or usual_tokens, _MOST_OUTPUT_TOKENS)
    allowed_tokens = min(allowed_tokens, cap_tokens or allowed_tokens)
    needed_tokens = thinking_tokens + reserve_tokens - reserve_tokens // _SPARE_SHARE_OF_RESERVE
    free_tokens = _free_tokens(progress, writing, unlimited)
    if free_tokens < min(needed_tokens, allowed_tokens) or allowed_tokens <= thinking_tokens:
        return None

    if writing.output is Output.NONE:
        return unlimited
    wanted_tokens = usual_tokens if writing.output is Output.USUAL else allowed_tokens
    output_tokens = int(min(wanted_tokens, allowed_tokens, free_tokens))
    return prepare_call(progress, writer, for_summary(prompt, writer, output_tokens, is_piece=is_piece))


def _free_tokens(progress: Progress, writing: Writing, call: Call) -> float:
    """What the writer's window has left after this request: its last count, and an estimate of the text since."""
    sizing = progress.sizing(writing.writer)
    counted_tokens = call.baseline.tokens if call.baseline else 0
    new_bytes = text_bytes(call.baseline.added) if call.baseline else size_of(call.prompt).text_bytes
    instruction_bytes = utf8_bytes(instruction_for(progress, writing))  # Prose, however dense the conversation is
    new_tokens = (new_bytes - instruction_bytes) / sizing.bytes_per_token + instruction_bytes / PROSE_BYTES_PER_TOKEN
    used_tokens = counted_tokens + int(int(new_tokens) * _SAFETY_FACTOR) + progress.turn.policy.summary_margin_tokens
    return progress.room_tokens(writing.writer) - used_tokens
