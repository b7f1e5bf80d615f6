"""Ask for a summary, whole or piece by piece, and judge the one that comes back. ADR 0023 has the rules."""

import re
from math import isqrt

from attrs import evolve, field, frozen

from routefit_core.compaction.views import Gap, Summary, summary_lengths
from routefit_core.wire.frames import without_reasoning
from routefit_core.wire.messages import Speaker, speaker_in, user_message, with_cache_mark_of, with_text
from routefit_core.wire.prompts import Prompt, utf8_bytes
from routefit_core.wire.replies import Answer, Stop
from routefit_core.wire.shapes import fields

LEAST_PIECE_BYTES = 512
_ENOUGH_SUMMARY_BYTES = 400
_BREAK_CHARS = 256
_MARKUP = re.compile(
    r"<(?:think|transcript>|summary-of-|tool_call|function|invoke|\|?tool[_▁ ]|｜)|<\|(?:python_tag|channel)"
    r'|\[TOOL_CALLS\]|(?:```\w*\s*)?[\[\s]*\{\s*"(?:name|tool|function|tool_calls)"\s*:'
)


@frozen
class Piece:
    """The newest part of a summary's newest gap, with the summary's text on either side that it will be joined to."""

    text: str = field(repr=False)
    earlier: str = field(repr=False)
    later: str = field(repr=False)
    rest: tuple[str | Gap, ...] = field(repr=False)
    """The summary's parts that come before all that."""

    @property
    def so_far_bytes(self) -> int:
        return utf8_bytes(self.earlier + self.later)

    def request(self, history: Prompt, instruction: str) -> Prompt:
        parts = {
            "summary-of-what-came-before": self.earlier,
            "transcript": self.text,
            "summary-of-the-rest": self.later,
        }
        framed = [f"<{tag}>\n{text.replace(f'</{tag}', f'</ {tag}')}\n</{tag}>" for tag, text in parts.items() if text]
        asking = user_message("\n\n".join([*framed, instruction]), history.messages, history.key)
        return history.with_lines([(None, asking)])


def transcript_of(history: Prompt, length: int) -> str:
    said = history.entries[history.head_length :][:length]
    return "".join(f"\n\n{entry.speaker.value}: {entry.transcript}" for entry in said)


def parts_up_to(history: Prompt, length: int, base: Summary | None) -> tuple[str | Gap, ...]:
    """An earlier summary's parts, and then a gap for the messages that have come since."""
    if base and base.length >= length:
        return base.parts
    *parts, last = base.parts if base else ((0, 0),)
    end = len(transcript_of(history, length))
    if isinstance(last, str):
        return (*parts, last, (len(transcript_of(history, base.length if base else 0)), end))
    return (*parts, (last[0], end))


def next_piece(history: Prompt, summary: Summary, max_bytes: int) -> Piece:
    """The newest history goes first, since it matters most if the rest is never reached."""
    at, (start, end) = [(at, part) for at, part in enumerate(summary.parts) if not isinstance(part, str)][-1]
    before, later = summary.parts[:at], evolve(summary, parts=summary.parts[at:]).text
    unseen = transcript_of(history, summary.length)[start:end]
    text = unseen[-max_bytes:].encode(errors="replace")[-max_bytes:].decode(errors="ignore")
    if len(text) < len(unseen):
        text = text[max(0, text.find(" ", 0, min(_BREAK_CHARS, len(text) // 2))) :]
        return Piece(text, "", later, (*before, (start, start + len(unseen) - len(text))))
    if before and isinstance(earlier := before[-1], str):
        return Piece(text, earlier, later, before[:-1])
    return Piece(text, "", later, before)


def summary_request(view: Prompt, instruction: str) -> Prompt:
    """The route's last request, or that and its answer, and one instruction. The route's cache holds nearly all of it.

    The user's newest words and the newest tool call are left off. They stay in the next view.
    """
    lines, said = view.lines, view.entries
    last_answer, end = (view.head_length + length for length in summary_lengths(view))
    if any(entry.calls or entry.server_calls for entry in said[last_answer:end]):
        end = last_answer
    while end > 1 and (said[end - 1].speaker is Speaker.SYSTEM or (end > last_answer and said[end - 1].opens_turn)):
        end -= 1
    shown = lines[:end]
    origin, asking = None, user_message(instruction, view.messages, view.key)
    if shown and speaker_in(fields(shown[-1][1])) is Speaker.USER:  # Roles must take turns.
        origin, last = shown.pop()
        asking = with_text(last, instruction, view.key, at_end=True)
    return view.with_lines([*shown, (origin, with_cache_mark_of(asking, view.messages[end:], view.key))])


def usable_summary(answer: Answer, new_bytes: int, so_far_bytes: int, reserve_tokens: int) -> str | None:
    """The summary's text, if it is a finished one of a likely size. It replaces `new_bytes`, and the summary so far."""
    if answer.said is None or answer.said.calls or answer.stop not in (Stop.FINISHED, None):
        return None
    text = without_reasoning("".join(answer.said.texts)).strip().encode(errors="replace").decode()
    least_bytes = max(min(2 * isqrt(new_bytes), _ENOUGH_SUMMARY_BYTES), so_far_bytes // 3)
    is_likely = min(least_bytes, reserve_tokens) <= utf8_bytes(text) < new_bytes + so_far_bytes + LEAST_PIECE_BYTES
    return text if text and is_likely and not _MARKUP.match(text) and "</tool_call>" not in text[-32:] else None
