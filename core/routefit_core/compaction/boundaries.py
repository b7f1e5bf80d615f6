"""Where a summary may end, and which of the messages behind it must stay whole. ADRs 0023 and 0028 have the rules."""

from attrs import frozen

from routefit_core.wire.digests import size_of
from routefit_core.wire.messages import Speaker
from routefit_core.wire.prompts import Prompt, text_bytes, utf8_bytes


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
    """A provider's compaction items stay, and so do system messages: the newest of each text, while there is room."""
    kept = []
    seen = set()
    for number in reversed(range(length)):
        entry = history.said[number]
        is_system = entry.speaker is Speaker.SYSTEM
        is_more_than_text = not entry.text or entry.has_media
        if entry.has_compaction or (is_system and is_more_than_text):
            kept.append(number)
        elif is_system and entry.text not in seen and utf8_bytes(entry.text) <= room_bytes:
            kept.append(number)
            seen.add(entry.text)
            room_bytes -= utf8_bytes(entry.text)
    return tuple(reversed(kept))
