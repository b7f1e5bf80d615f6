"""Messages and whole responses of the providers' APIs, and the items that the OpenAI Agents SDK saves."""

import re

from routefit_core.errors import BadInput, quoted
from routefit_core.sessions.session import Message
from routefit_core.sessions.speech import Role, Row, spoken, texts_in
from routefit_core.wire.shapes import dig, entries, fields, text_of

# `None` is a speaker whose words are dropped.
_ROLES: dict[str, Role | None] = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer", "tool", "function", "toolresult", "ipython")),
}
_CONTENT_KEYS = ("content", "parts", "blocks", "text", "message", "refusal")
_SILENT_KEYS = (*_CONTENT_KEYS, "tool_calls", "function_call", "reasoning_content", "audio")
_RESPONSES_ITEM = re.compile(r"reasoning|compaction\w*|item_reference|program|mcp_\w+|\w+_(?:call|output|tools)")
_HANDOFF_OPENING = "For context, here is the conversation so far between the user and the previous agent:"


def add_item(messages: list[Message], item: Row) -> None:
    """Add what one item says to the conversation so far."""
    if item.get("role") is not None:
        add_message(messages, item["role"], item)
    elif item.get("object") == "response":
        answers = [one for one in map(fields, entries(item.get("output"))) if "role" in one]
        parts = [part for one in answers for part in entries(one.get("content"))]
        add_message(messages, "assistant", {"content": parts})
    elif choices := entries(item.get("choices")):
        add_message(messages, "assistant", fields(dig(choices[0], "message")))
    elif candidates := entries(item.get("candidates")):
        add_message(messages, "assistant", fields(dig(candidates[0], "content")) or {"parts": ()})
    elif "done" in item and dig(item, "message", "role") == "assistant":  # Ollama
        add_message(messages, "assistant", fields(item["message"]))
    elif "parts" in item and item.keys() <= {"parts", "role"}:  # Gemini's default speaker
        add_message(messages, "user", item)
    elif not _RESPONSES_ITEM.fullmatch(text_of(item.get("type"))):
        raise BadInput(f"has no role, and is in no known format: its fields are {quoted(', '.join(map(str, item)))}")


def add_message(messages: list[Message], speaker: object, message: Row, *, checkpoint: bool = False) -> None:
    """Add a message's text. A readable compaction part replaces all that came before it."""
    if (name := text_of(speaker).strip().lower()) not in _ROLES:
        raise BadInput(
            f"has the unknown role {quoted(speaker) if isinstance(speaker, str) else type(speaker).__name__}"
        )
    checkpoint = checkpoint or message.get("checkpoint") is True
    role = _ROLES[name] or ("user" if checkpoint else None)
    if role is None:
        return
    if not any(key in message for key in _SILENT_KEYS) and (role == "user" or message.keys() != {"role"}):
        raise BadInput("has no content")
    content = next(filter(None, map(message.get, _CONTENT_KEYS)), None) or dig(message, "audio", "transcript") or ""
    for part in map(fields, entries(content)):
        part = fields(part.get("value")) if part.get("type") == "non_standard" else part  # LangChain's wrapper
        if part.get("type") == "compaction" and (summary := text_of(part.get("content"))):
            messages[:] = spoken(role, [summary], checkpoint=True)
    texts = texts_in(content)
    is_handoff = role == "assistant" and bool(texts) and texts[0].startswith(_HANDOFF_OPENING)
    messages += spoken(role, texts, checkpoint=checkpoint or is_handoff)
