"""Where a summary may end, and which of the messages behind it must stay whole. ADRs 0023 and 0028 have the rules."""

from collections.abc import Sequence

from attrs import frozen

from routefit_core.wire import items
from routefit_core.wire.digests import size_of
from routefit_core.wire.messages import Speaker
from routefit_core.wire.prompts import Prompt, text_bytes, utf8_bytes
from routefit_core.wire.shapes import fields


@frozen
class Boundaries:
    """The two numbers of messages that a summary may stand for. The second is the last resort."""

    before_last_answer: int
    before_newest_words: int


def boundaries_of(history: Prompt) -> Boundaries:
    """An answer is never parted from its tool calls and their results, nor from a call of the server's that it ends."""
    said = history.said
    if said and said[-1].speaker is Speaker.ASSISTANT:  # A prefill is no answer.
        said = said[:-1]
    before_last_answer = before_newest_words = 0
    open_server_calls = 0
    previous = Speaker.SYSTEM
    for number, entry in enumerate(said):
        if entry.speaker is Speaker.SYSTEM:
            continue
        starts_answer = entry.speaker is Speaker.ASSISTANT and previous is not Speaker.ASSISTANT
        if starts_answer and open_server_calls <= 0:
            before_last_answer = number
        if entry.opens_turn:
            before_newest_words = number
            open_server_calls = 0
        else:
            before_newest_words = number + 1
            open_server_calls += entry.server_calls
        previous = entry.speaker
    return Boundaries(before_last_answer=before_last_answer, before_newest_words=before_newest_words)


def least_view_bytes(history: Prompt) -> int:
    """The text that no summary can stand for: the system text, the tools, and the user's newest words."""
    summarised = history.said[: boundaries_of(history).before_newest_words]
    return size_of(history).text_bytes - text_bytes(summarised)


def holds_current_results(history: Prompt, length: int) -> bool:
    """Say whether this many messages include a tool result from after the user last spoke."""
    said = history.said
    openings = [number for number, entry in enumerate(said) if entry.opens_turn and not said[number - 1].results]
    return any(entry.results for entry in said[max(openings, default=0) : length])


def standing_messages(history: Prompt, length: int, room_bytes: int) -> tuple[int, ...]:
    """Those of the first `length` messages that still hold, and so stay whole in a view.

    Of system text and of reminders, only the newest of each stays, and system text only while there is room.
    """
    kept = []
    seen = set()
    is_answered = False
    for number in reversed(range(length)):
        entry = history.said[number]
        record = fields(history.messages[history.content.positions[number]])
        is_answered = is_answered or entry.speaker is Speaker.ASSISTANT
        if items.type_of(record) in items.REMINDERS:
            stays = items.type_of(record) not in seen
            seen.add(items.type_of(record))
        elif entry.speaker is Speaker.SYSTEM and entry.text and not entry.has_media:
            stays = entry.text not in seen and utf8_bytes(entry.text) <= room_bytes
            if stays:
                seen.add(entry.text)
                room_bytes -= utf8_bytes(entry.text)
        elif entry.speaker is Speaker.TOOL:
            loads_tools = bool(record.get("tools"))
            stays = loads_tools or (items.is_approval(record) and not is_answered)
        else:
            stays = entry.has_compaction or entry.speaker is Speaker.SYSTEM
        if stays:
            kept.append(number)
    return tuple(reversed(kept))


def with_linked_items(history: Prompt, standing: Sequence[int], tail_start: int) -> list[int]:
    """The positions before a view's tail that it must hold, so that no item is parted from one that it belongs with."""
    messages = history.messages
    tail = range(tail_start, len(messages))
    if history.key != "input" or not (standing or items.points_elsewhere(messages[tail_start:])):
        return list(standing)
    kept = items.linked(messages, [*standing, *tail])
    for position in list(kept):  # Reasoning travels with the item that it led to.
        while position and items.type_of(fields(messages[position - 1])) == "reasoning":
            position -= 1
            kept.add(position)
    return sorted(position for position in kept if history.head_length <= position < tail_start)
