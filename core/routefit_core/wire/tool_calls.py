"""Pair each tool call with its result, and know the tools that give a structured answer."""

from collections.abc import Iterator

from attrs import frozen

from routefit_core.wire.messages import Part, Speaker, calls_beside_content, kind_of, parts_of, speaker_in
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.shapes import Record, dig, entries, fields, text_of

ANSWER_TOOLS = "routefit_answer_tools"
"""The key under which an adapter's request names the tools that its framework adds for a structured answer."""
_ID_FIELDS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "id")


@frozen
class Place:
    """One call or result: the number of its message in `Prompt.said`, and which of that message's it is."""

    number: int
    index: int


def results_by_call(history: Prompt) -> dict[Place, Place]:
    """A result answers the open call that has its id. Where there are no ids, it answers the oldest open call."""
    answered: dict[Place, Place] = {}
    open_calls: list[tuple[str, Place]] = []
    has_results = False
    for number, position in enumerate(history.content.positions):
        record = fields(history.messages[position])
        for index, call_id in enumerate(_call_ids(record)):
            if has_results:  # A new round has begun, and a call of the last one that got no result never will.
                open_calls = []
                has_results = False
            open_calls.append((call_id, Place(number, index)))
        for index, result_id in enumerate(_result_ids(record)):
            has_results = True
            if open_calls:
                at = next((at for at, (call_id, _) in enumerate(open_calls) if call_id == result_id), 0)
                _, call = open_calls.pop(at)
                answered[call] = Place(number, index)
    return answered


def answer_tools(history: Prompt) -> frozenset[str]:
    """A call of one of these ends the turn: a framework's own, or the one tool that the request forces."""
    choice = history.given.get("tool_choice")
    forced = text_of(dig(choice, "function", "name") or dig(choice, "name"))
    return frozenset(filter(None, [forced, *entries(history.given.get(ANSWER_TOOLS))]))


def tool_name(call: str) -> str:
    """The name in one of `Entry.calls`."""
    return call.partition("(")[0]


def _call_ids(record: Record) -> Iterator[str]:
    in_content = [part for part in parts_of(record) if kind_of(part) is Part.CALL]
    return (_id_of(call) or text_of(record.get("id")) for call in [*in_content, *calls_beside_content(record)])


def _result_ids(record: Record) -> Iterator[str]:
    if speaker_in(record) is Speaker.TOOL:
        return map(_id_of, [record])
    return (_id_of(part) for part in parts_of(record) if kind_of(part) is Part.RESULT)


def _id_of(value: object) -> str:
    """Gemini and Bedrock have it one level down."""
    holders = [fields(value), *map(fields, fields(value).values())]
    return next((text_of(holder[name]) for holder in holders for name in _ID_FIELDS if holder.get(name)), "")
