"""LangChain's messages: as objects, or saved by `model_dump`, `messages_to_dict` or `dumpd`."""

from routefit_core.sessions.lists.api import add_message
from routefit_core.sessions.session import Message
from routefit_core.sessions.speech import Row
from routefit_core.wire.frames import FROM_A_TOOL
from routefit_core.wire.shapes import dig, entries, fields, text_of

_TYPES = frozenset({"human", "ai", "system", "tool", "function", "chat", "remove"})


def recognises(item: Row) -> bool:
    return _type_of(item) in _TYPES and ("role" not in item or "additional_kwargs" in item)


def add_item(messages: list[Message], item: Row) -> None:
    """Add what one message says. `lc_source` marks a message that middleware wrote in the user's name."""
    kind = _type_of(item)
    message = item if "content" in item else fields(item.get("kwargs") or item.get("data")) or item
    added_by = dig(message, "additional_kwargs", "lc_source") or dig(message, "additional_kwargs", FROM_A_TOOL)
    is_summary = added_by == "summarization"
    if kind == "remove" or (kind == "human" and added_by and not is_summary):
        return
    if not message.get("content") and (refusal := dig(message, "additional_kwargs", "refusal")):
        message = {"content": refusal}
    add_message(messages, message.get("role") if kind == "chat" else kind, message, checkpoint=is_summary)


def _type_of(item: Row) -> str:
    name = text_of(item.get("type"))
    if name == "constructor":
        class_path = entries(item.get("id"))
        name = text_of(class_path[-1] if class_path else dig(item, "kwargs", "type"))
    return name.removesuffix("Chunk").removesuffix("Message").lower()
