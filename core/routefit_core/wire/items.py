"""The Responses API's items that have no role: which stay in force, and which belong together. See ADR 0028.

New types of item keep coming. So one that is not known here is taken to matter, and links are read from any ids.
"""

from collections.abc import Collection, Iterator, Sequence

from routefit_core.wire.shapes import Record, fields, text_of

CONFIGURATION = "configuration_update"
REMINDERS = ("current_time_reminder", "reasoning_deadline")
"""Each of these replaces the last of its type."""
_OTHER_CALLS = ("program", "mcp_approval_request")
_RESULT_ENDINGS = ("_output", "_response")
_OTHER_ANSWERS = ("", "message", "reasoning", "compaction", "item_reference", "mcp_list_tools")


def type_of(record: Record) -> str:
    """An item's type. A message has none here."""
    return "" if record.get("role") else text_of(record.get("type"))


def is_call(record: Record) -> bool:
    kind = type_of(record)
    return kind.endswith("_call") or kind in _OTHER_CALLS


def is_result(record: Record) -> bool:
    return type_of(record).endswith(_RESULT_ENDINGS)


def is_setting(record: Record) -> bool:
    """It is no part of an answer or of a tool's result, so it may hold for all that follows, as system text does."""
    return not (type_of(record) in _OTHER_ANSWERS or is_call(record) or is_result(record))


def is_unknown(record: Record) -> bool:
    return is_setting(record) and type_of(record) not in (CONFIGURATION, *REMINDERS)


def is_approval(record: Record) -> bool:
    return type_of(record).endswith("approval_response")


def may_act(record: Record) -> bool:
    """Say whether the server may do something each time that this is sent with no answer after it."""
    resumes_a_program = any(_ids_in(fields(record.get("caller"))))
    return is_approval(record) or is_unknown(record) or resumes_a_program


def linked(messages: Sequence[object], kept: Collection[int]) -> set[int]:
    """The `kept` positions, and all that these point at or are pointed at by, however indirectly."""
    neighbours: dict[int, list[int]] = {}
    for position, target in _links(messages):
        if target is not None:
            neighbours.setdefault(position, []).append(target)
            neighbours.setdefault(target, []).append(position)
    found = set(kept)
    unvisited = list(kept)
    while unvisited:
        new = set(neighbours.get(unvisited.pop(), ())) - found
        found |= new
        unvisited += new
    return found


def points_elsewhere(messages: Sequence[object]) -> bool:
    return any(target is None for _, target in _links(messages))


def _links(messages: Sequence[object]) -> Iterator[tuple[int, int | None]]:
    """Each position with the one that it points at, if that is here. Servers reuse ids, so the nearest counts."""
    owners: dict[str, int] = {}
    for position, record in enumerate(map(fields, messages)):
        own_ids = [text_of(record.get("id"))]
        if is_call(record) or is_setting(record):
            own_ids.append(text_of(record.get("call_id")))
        if type_of(record):
            pointers = [one for holder in (record, *map(fields, record.values())) for one in _ids_in(holder)]
            for pointer in pointers:
                if not (is_call(record) and pointer in own_ids):
                    yield position, owners.get(pointer)
        owners |= dict.fromkeys(filter(None, own_ids), position)


def _ids_in(record: Record) -> Iterator[str]:
    return (value for name, value in record.items() if text_of(name).endswith("_id") and text_of(value))
