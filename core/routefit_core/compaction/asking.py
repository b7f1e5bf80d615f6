"""Ask for a summary, whole or piece by piece, and judge the one that comes back. ADR 0023 has the rules."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import isqrt

from attrs import field, frozen

from routefit_core.compaction.boundaries import boundaries_of
from routefit_core.compaction.summaries import Gap, Summary
from routefit_core.references.ranking import words_in
from routefit_core.wire.editing import user_message, with_cache_mark_of, with_text
from routefit_core.wire.frames import without_reasoning
from routefit_core.wire.messages import Entry, Speaker, speaker_in
from routefit_core.wire.prompts import Prompt, utf8_bytes
from routefit_core.wire.replies import Answer, Stop
from routefit_core.wire.shapes import fields

LEAST_PIECE_BYTES = 512
_ENOUGH_SUMMARY_BYTES = 400  # This much passes for the summary of a history of any length.
_LEAST_SHARE_KEPT = 3  # A summary that takes in an earlier one keeps at least a third of its size.
_BREAK_CHARS = 256  # How far into a piece to look for a space to start at
_MARKUP = re.compile(
    r"<(?:think|transcript>|summary-of-|tool_call|function|invoke|\|?tool[_▁ ]|｜)|<\|(?:python_tag|channel)"
    r'|\[TOOL_CALLS\]|(?:```\w*\s*)?[\[\s]*\{\s*"(?:name|tool|function|tool_calls)"\s*:'
)
_ENDING_CHARS = 32  # A tool call that closes this near the end is what the answer ended in.


@frozen(kw_only=True)
class Piece:
    """A part of the transcript for one summary call, and the summary's text on either side that it will be joined to.

    `rest` has the summary's parts that come before all that.
    """

    text: str = field(repr=False)
    earlier: str = field(default="", repr=False)
    later: str = field(default="", repr=False)
    rest: tuple[str | Gap, ...] = field(default=(), repr=False)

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
    return "".join(map(_in_a_transcript, history.said[:length]))


def _in_a_transcript(entry: Entry) -> str:
    return f"\n\n{entry.speaker.value}: {entry.transcript}"


def parts_up_to(history: Prompt, length: int, base: Summary | None) -> tuple[str | Gap, ...]:
    """The parts of a new summary: those of the `base` that it builds on, and a gap for the messages since."""
    end = len(transcript_of(history, length))
    if base is None:
        return (Gap(0, end),)
    base_end = len(transcript_of(history, base.length))
    if not base.is_complete and base.transcript_chars != base_end:
        # The host has tidied its messages, so the gaps are no longer where they were. All of it is read again.
        return (base.text, Gap(0, end)) if base.text else (Gap(0, end),)
    if base.length >= length:
        return base.parts
    *earlier, last = base.parts
    if isinstance(last, Gap):
        return (*earlier, Gap(last.start, end))
    return (*base.parts, Gap(base_end, end))


def next_piece(history: Prompt, summary: Summary, max_bytes: int, masked: Sequence[Entry] | None = None) -> Piece:
    """The end of the newest gap. That goes first, since it matters most if the rest is never reached.

    If the host masks words, the text is taken from `masked`, which has each message as it left the mask.
    """
    gaps = {at: part for at, part in enumerate(summary.parts) if isinstance(part, Gap)}
    at = max(gaps)
    gap = gaps[at]
    before = summary.parts[:at]
    later = "\n\n".join(part for part in summary.parts[at:] if isinstance(part, str))

    if masked is None:
        start, text = _last_text(transcript_of(history, summary.length), gap, max_bytes)
    else:
        start, text = _last_masked_text(history.said, masked, gap, max_bytes)
    if start > gap.start:
        return Piece(text=text, later=later, rest=(*before, Gap(gap.start, start)))
    # This piece closes the gap, so it joins the text before the gap too.
    if before and isinstance(earlier := before[-1], str):
        return Piece(text=text, earlier=earlier, later=later, rest=before[:-1])
    return Piece(text=text, later=later, rest=before)


def _last_text(transcript: str, gap: Gap, max_bytes: int) -> tuple[int, str]:
    """Where the last part of a gap starts in the transcript, and its text."""
    unseen = transcript[gap.start : gap.end]
    text = unseen[-max_bytes:].encode(errors="replace")[-max_bytes:].decode(errors="ignore")
    if len(text) < len(unseen):
        space = text.find(" ", 0, min(_BREAK_CHARS, len(text) // 2))
        text = text[max(0, space) :]
    return gap.start + len(unseen) - len(text), text


def _last_masked_text(said: Sequence[Entry], masked: Sequence[Entry], gap: Gap, max_bytes: int) -> tuple[int, str]:
    """The same from the masked messages, although a gap is a range of the plain transcript."""
    plain_starts = list(accumulate((len(_in_a_transcript(entry)) for entry in said), initial=0))
    masked_texts = list(map(_in_a_transcript, masked))
    masked_starts = list(accumulate(map(len, masked_texts), initial=0))
    masked_gap = Gap(_moved(gap.start, plain_starts, masked_starts), _moved(gap.end, plain_starts, masked_starts))
    transcript = "".join(masked_texts)
    masked_start, text = _last_text(transcript, masked_gap, max_bytes)
    if masked_start == masked_gap.start:
        return gap.start, text
    start = _moved(masked_start, masked_starts, plain_starts)
    masked_start = _moved(start, plain_starts, masked_starts)  # The next piece will end just there.
    return start, transcript[masked_start : masked_gap.end]


def _moved(position: int, starts: list[int], other_starts: list[int]) -> int:
    """The same place in another transcript: as far into the same message, or at that message's last character."""
    number = bisect_right(starts, position) - 1
    offset = position - starts[number]
    if offset == 0:
        return other_starts[number]
    return min(other_starts[number] + offset, other_starts[number + 1] - 1)


def summary_request(view: Prompt, instruction: str) -> Prompt:
    """The route's last request, or that and its answer, and one instruction. The route's cache holds nearly all of it.

    The user's newest words and the newest tool call are left off. They stay in the next view.
    """
    end = _end_of_what_is_summarised(view)
    shown = view.lines[:end]
    origin = None
    asking = user_message(instruction, view.messages, view.key)
    if shown and _shares_its_turn(view, end - 1):
        origin, last = shown.pop()
        asking = with_text(last, instruction, view.key, at_end=True)
    asking = with_cache_mark_of(asking, view.messages[end:], view.key)
    return view.with_lines([*shown, (origin, asking)])


def _shares_its_turn(view: Prompt, position: int) -> bool:
    """Roles must take turns, so the instruction joins a user's message. Gemini takes no text after a tool's result."""
    is_gemini_result = view.key == "contents" and bool(view.entries[position].results)
    return speaker_in(fields(view.messages[position])) is Speaker.USER and not is_gemini_result


def _end_of_what_is_summarised(view: Prompt) -> int:
    boundaries = boundaries_of(view)
    last_answer = view.position_after(boundaries.before_last_answer)
    end = view.position_after(boundaries.before_newest_words)
    if any(entry.calls or entry.results or entry.server_calls for entry in view.entries[last_answer:end]):
        end = last_answer
    while end > 1:
        last = view.entries[end - 1]
        is_unanswered = end > last_answer and last.opens_turn
        if not (is_unanswered or last.speaker is Speaker.SYSTEM):  # No system message may come before a user's.
            break
        end -= 1
    return end


def usable_summary(
    answer: Answer, *, instruction: str, new_bytes: int, so_far_bytes: int, reserve_tokens: int
) -> str | None:
    """The summary's text, if the answer is one. It replaces `new_bytes` of history, and the summary so far."""
    if answer.said is None or answer.said.calls or answer.stop not in (Stop.FINISHED, None):
        return None
    text = without_reasoning("".join(answer.said.texts)).strip().encode(errors="replace").decode()
    is_markup = _MARKUP.match(text) or "</tool_call>" in text[-_ENDING_CHARS:]
    if not text or is_markup or _mostly_repeats(text, instruction):
        return None
    # A refusal or a next step is far shorter than a summary. One of 2,500 bytes of history has at least 100.
    least_bytes = max(min(2 * isqrt(new_bytes), _ENOUGH_SUMMARY_BYTES), so_far_bytes // _LEAST_SHARE_KEPT)
    least_bytes = min(least_bytes, reserve_tokens)
    most_bytes = new_bytes + so_far_bytes + LEAST_PIECE_BYTES
    return text if least_bytes <= utf8_bytes(text) < most_bytes else None


def _mostly_repeats(text: str, instruction: str) -> bool:
    """Small models often promise a summary in the instruction's own words. Pairs of words are compared."""
    asked = set(pairwise(words_in(instruction)))
    pairs = list(pairwise(words_in(text)))
    repeated = [pair for pair in pairs if pair in asked]
    return len(repeated) > len(pairs) / 2
