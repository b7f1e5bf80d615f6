"""Build the next request for a summary, sized for the route that writes it. ADR 0023 has the rules.

A route that can hold its own view is asked for the summary of that, which is in its cache. Otherwise the history is
summarised in pieces, newest first.
"""

from math import inf

from routefit_core.compaction.asking import LEAST_PIECE_BYTES, Piece, next_piece, summary_request
from routefit_core.compaction.timing import DEFAULT_COMPACTION
from routefit_core.compaction.views import summary_lengths
from routefit_core.fallback.verdicts import Reason
from routefit_core.routes import Route
from routefit_core.routing.before_call import judge_route, prepare_call, shape
from routefit_core.routing.retries import room_now
from routefit_core.routing.state import Call, Output, Progress, Summarise, Try, Turn, Writing
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.sizes import size_of, text_bytes, utf8_bytes
from routefit_core.wire.summary_rules import for_summary

_REASONING_TOKENS = 4_096
_MOST_OUTPUT_TOKENS = 16_384  # Under what Anthropic's SDK allows without a stream.


def summary_call(turn: Turn, progress: Progress, writing: Writing) -> Summarise | None:
    """What to ask of the first writer, unless it has no room for even a small piece."""
    writer = writing.writers[0]
    if not writing.by_pieces and (call := _whole_call(turn, progress, writing, writer)):
        return Summarise(call, None)
    room, history = room_now(turn, progress, writer), progress.history(writing.route)
    too_many_bytes = progress.compacting.too_many_bytes.get(writer, inf)
    limit_bytes = room.limit_bytes or 2 * size_of(history).text_bytes
    most_bytes = min(limit_bytes - room.in_bytes(progress.history(writer).settings.thinking_tokens), too_many_bytes)
    piece_bytes = int(most_bytes) // 2 - utf8_bytes(writing.summary.text)
    while piece_bytes >= LEAST_PIECE_BYTES:
        piece = next_piece(history, writing.summary, piece_bytes)
        asking = piece.request(progress.history(writer), _instruction(turn, progress, writing))
        call = _call(turn, progress, writing, writer, asking, piece)
        if call and judge_route(turn, progress.ledger, call).reason is not Reason.MAY_CUT:
            return Summarise(call, piece)
        piece_bytes //= 2
    return None


def reserve_for(turn: Turn, progress: Progress, route: Route) -> int:
    """The tokens that are kept for a summary that is to fit this route."""
    return (turn.compaction or DEFAULT_COMPACTION).reserve_tokens(room_now(turn, progress, route).limit_tokens)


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
    own_bytes = utf8_bytes(_instruction(turn, progress, writing))  # Prose, however dense the conversation is.
    prompt_tokens = counted_tokens + int((other_bytes - own_bytes) / room.bytes_per_token + own_bytes / 4) * 11 // 10
    spare_tokens = (room.limit_tokens or inf) - prompt_tokens - turn.policy.summary_margin_tokens
    reserve_tokens = reserve_for(turn, progress, writing.route)
    needed_tokens = settings.thinking_tokens + reserve_tokens
    cap_tokens = progress.ledger.habits_of(writer).output_cap_tokens(turn.now, turn.policy)
    most_tokens = min(
        max(settings.output_tokens or needed_tokens + _REASONING_TOKENS, _MOST_OUTPUT_TOKENS), cap_tokens or inf
    )
    wanted_tokens = most_tokens if writing.output is Output.LARGER else needed_tokens + _REASONING_TOKENS
    # The instruction asks for fewer words than the reserve has room for.
    if spare_tokens < min(needed_tokens - reserve_tokens // 3, most_tokens) or most_tokens <= settings.thinking_tokens:
        return None
    if writing.output is Output.NONE:
        return plain
    output_tokens = int(min(wanted_tokens, most_tokens, spare_tokens))
    return prepare_call(turn, progress, writer, for_summary(asking, writer, output_tokens, is_piece=bool(piece)))


def _instruction(turn: Turn, progress: Progress, writing: Writing) -> str:
    words = reserve_for(turn, progress, writing.route) // 2
    return (turn.compaction or DEFAULT_COMPACTION).instruction.replace("{words}", str(words))
