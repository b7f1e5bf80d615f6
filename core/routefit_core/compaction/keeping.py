"""Which messages a summary replaces, and which stay. ADR 0023 has the rules."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from attrs import evolve, frozen

from routefit_core.wire.frames import SUMMARY_RECEIPT, framed_summary
from routefit_core.wire.prompts import Entry, Prompt, Speaker, editor_of
from routefit_core.wire.sizes import utf8_bytes

MOST_TAIL_BYTES = 16_384
_MEDIA_BYTES = 4_096  # What an image or a file is taken to weigh.
_CUT_MARK = "\n[…the middle of this result was cut to fit the context window…]\n"


@frozen
class Split:
    """Positions in a prompt. The summary goes between `system` and `kept`, and its writer sees the first `shown`."""

    system: tuple[int, ...]
    dropped: tuple[int, ...]
    kept: tuple[int, ...]
    shown: int
    dropped_bytes: int


def weight(said: Iterable[Entry]) -> int:
    return sum(utf8_bytes(entry.text) + _MEDIA_BYTES * entry.has_media for entry in said)


def split_of(prompt: Prompt, *, keeps_tail: bool) -> Split:
    said, head = prompt.entries, prompt.head_length
    units = _units(said, head)
    tail_bytes = min(weight(said[head:]) // 10, MOST_TAIL_BYTES) if keeps_tail else 0
    current = _current_units(said, units)
    kept = sorted({at for unit in (*current, *_tail(said, units, current, tail_bytes)) for at in unit})
    others = sorted(set(range(head, len(said))).difference(kept))
    standing = _standing_system(said, others)
    dropped = tuple(at for at in others if at not in standing)
    # The summary request ends where the route's last one did, so that it is cached, but not on the user's words.
    shown = units[-1].start if units else head
    while dropped and shown > dropped[-1] + 1 and said[shown - 1].opens_turn:
        shown -= 1
    return Split((*range(head), *sorted(standing)), dropped, tuple(kept), shown, weight(said[at] for at in dropped))


def with_summary(prompt: Prompt, split: Split, summary: str) -> Prompt:
    """Strict chat templates want the roles to take turns, so the assistant acknowledges the summary."""
    editor, messages = editor_of(prompt), prompt.messages
    new = [editor.new_message(Speaker.USER, framed_summary(summary))]
    if prompt.entry(split.kept[0]).speaker is Speaker.USER and len(split.dropped) > 1:
        new.append(editor.new_message(Speaker.ASSISTANT, SUMMARY_RECEIPT))
    return evolve(prompt, messages=(*(messages[at] for at in split.system), *new, *(messages[at] for at in split.kept)))


def with_shorter_results(prompt: Prompt, positions: Sequence[int], max_bytes: int) -> Prompt:
    """Keep the head and the tail of each tool result at these positions that is longer than `max_bytes`."""

    def shorten(text: str) -> str:
        if utf8_bytes(text) <= max_bytes:
            return text
        data, each = text.encode(errors="replace"), (max_bytes - utf8_bytes(_CUT_MARK)) // 2
        return data[:each].decode(errors="ignore") + _CUT_MARK + data[-each:].decode(errors="ignore")

    editor, messages = editor_of(prompt), list(prompt.messages)
    for at in positions:
        if any(utf8_bytes(result) > max_bytes for result in prompt.entries[at].results):
            messages[at] = editor.with_results(messages[at], shorten)
    return evolve(prompt, messages=tuple(messages))


def _units(said: Sequence[Entry], head: int) -> list[range]:
    """Runs of messages that are never parted: a user's messages, or an answer with its tool calls and their results."""
    starts, before = [], None
    for at in range(head, len(said)):
        entry = said[at]
        if entry.speaker is Speaker.SYSTEM:
            continue
        continues = (
            before is not None
            and not before.is_summary
            and (bool(entry.results) or (entry.speaker is before.speaker and not before.results))
        )
        if not continues:
            starts.append(at)
        before = entry
    return [range(start, end) for start, end in pairwise([*starts, len(said)])]


def _current_units(said: Sequence[Entry], units: Sequence[range]) -> list[range]:
    """The last unit, and the user's current message.

    What follows a tool result in the user's role may be the user's or a tool's. Then the turn's opening stays too.
    """
    current = list(units[-1:])
    spoken = [
        unit for unit in units if any(said[at].speaker is Speaker.USER and not said[at].is_summary for at in unit)
    ]
    current += spoken[-1:]
    for unit in reversed(spoken):
        if said[unit.start].opens_turn and not (unit.start and said[unit.start - 1].results):
            return [*current, unit] if 2 * weight(said[at] for at in unit) < weight(said) else current
    return current


def _tail(said: Sequence[Entry], units: Sequence[range], current: Sequence[range], tail_bytes: int) -> list[range]:
    """The newest other units that fit. If it reaches back before the current turn, it starts with the user."""
    tail = []
    for unit in reversed(units):
        if unit not in current:
            tail_bytes -= weight(said[at] for at in unit)
            if tail_bytes < 0 or said[unit.start].is_summary:
                break
            tail.append(unit)
    first = min((unit.start for unit in current), default=0)
    while tail and tail[-1].start < first and not said[tail[-1].start].opens_turn:
        tail.pop()
    return tail


def _standing_system(said: Sequence[Entry], positions: Sequence[int]) -> set[int]:
    """System messages from the middle of the history stay too: the newest of each text, up to a limit."""
    standing: dict[str, int] = {}
    left_bytes = MOST_TAIL_BYTES // 4
    for at in reversed(positions):
        if said[at].speaker is Speaker.SYSTEM and said[at].text not in standing:
            if (left_bytes := left_bytes - weight([said[at]])) < 0:
                break
            standing[said[at].text] = at
    return set(standing.values())
