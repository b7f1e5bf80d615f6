"""Objects that hold a list of messages: requests, LangGraph's states, and the OpenAI Agents SDK's runs."""

from collections.abc import Sequence

from routefit_core.errors import BadInput
from routefit_core.sessions.speech import Row
from routefit_core.wire.shapes import dig, entries, fields

_LIST_KEYS = ("messages", "input", "contents", "history", "conversation", "items")
# Where a snapshot, a checkpoint and a checkpoint tuple keep LangGraph's state
_STATE_PATHS = (("values",), ("channel_values",), ("checkpoint", "channel_values"))
# The input, and the items that followed it, in a run's result and in its saved state
_RUN_KEYS = (("input", "new_items"), ("original_input", "generated_items"))


def as_holder(value: object) -> Row:
    """An object's fields. LangGraph's snapshots are named tuples."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return fields(value)


def held_items(holder: Row) -> Sequence[object] | None:
    """The messages that an object holds, or `None` if it is no holder."""
    if "role" in holder or "call_id" in holder or "parts" in holder:
        return None
    for input_key, items_key in _RUN_KEYS:
        if input_key in holder and items_key in holder:
            given = holder[input_key]
            opening = [("user", given)] if isinstance(given, str) else entries(given)
            return [*opening, *(dig(item, "raw_item") for item in entries(holder[items_key]))]
    states = [state for path in _STATE_PATHS if (state := dig(holder, *path)) is not None]
    if "interrupts" in holder and "value" in holder:  # What `invoke` returns in version 2
        states.append(holder["value"])
    for held in (*(dig(state, "messages") for state in states), *map(holder.get, _LIST_KEYS)):
        if isinstance(held, list | tuple):
            return held
    if states and ("config" in holder or "channel_values" in holder):
        raise BadInput("this LangGraph state has no list of 'messages'; save graph.get_state(config) of a used thread")
    return None
