"""Read a list of messages, as providers take them and frameworks save them, or an object that holds one.

Each item is recognised by itself, because a history can mix a framework's and an API's.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

from routefit_core.errors import BadInput, quoted
from routefit_core.sessions.session import Message, Role, Row, Session, at_item, spoken, texts_in
from routefit_core.wire.frames import FROM_A_TOOL
from routefit_core.wire.shapes import dig, entries, fields, text_of

_LIST_KEYS = ("messages", "input", "contents", "history", "conversation", "items")
# Where a snapshot, a checkpoint and a checkpoint tuple keep LangGraph's state
_STATE_PATHS = (("values",), ("channel_values",), ("checkpoint", "channel_values"))
# The input, and the items that followed it, in a run's result and in its saved state
_RUN_KEYS = (("input", "new_items"), ("original_input", "generated_items"))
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
_LANGCHAIN_TYPES = frozenset({"human", "ai", "system", "tool", "function", "chat", "remove"})
_OUTPUT_RECEIPT = "Final result processed."


def read(session_id: str, items: Iterable[object], holder: Row) -> Session:
    messages: list[Message] = []
    previous: Row = {}
    number = silent_items = 0
    for number, item in enumerate(items, 1):
        try:
            if (
                type(item) is dict
                and len(item) == 2
                and (role := item.get("role")) in ("user", "assistant")
                and type(text := item.get("content")) is str
            ):
                messages += spoken(role, (text,))  # Most messages are this plain, and a file can hold a million.
            elif _holds_no_text(item):
                silent_items += 1
            elif _is_run(item):
                _add_run(messages, item)
            else:
                previous = _add_item(messages, item, previous)
        except BadInput as error:
            raise at_item(number, error) from None
    if number and silent_items == number:
        raise BadInput("no message was found; expected a list of messages, or an object that holds one as 'messages'")
    label = text_of(holder.get("label") or holder.get("title")) or None
    return Session(session_id, messages, label, text_of(holder.get("cwd")) or None, number - 1 if number else None)


def _holds_no_text(item: object) -> bool:
    """An event such as `{"type": "ended", "at": 5}` can be passed over, whatever it means."""
    return type(item) is dict and all(
        name != "role" and (name == "type" or isinstance(value, int | float | None)) for name, value in item.items()
    )


def _is_run(item: object) -> TypeGuard[Sequence[object]]:
    return isinstance(item, list) and not (item and isinstance(item[0], str))


def _add_run(messages: list[Message], items: Sequence[object]) -> None:
    """A host that saves each run on a line saves either its new messages, or all the messages so far."""
    run: list[Message] = []
    previous: Row = {}
    for item in items:
        previous = _add_item(run, item, previous)
    repeats_history = len(run) > len(messages) and run[: len(messages)] == messages
    if repeats_history or (run and run[0].checkpoint):
        messages.clear()
    messages += run


def _add_item(messages: list[Message], item: object, previous: Row) -> Row:
    if isinstance(item, tuple | list) and len(item) == 2:  # LangChain's (role, text)
        item = {"role": item[0], "content": item[1]}
    record = as_holder(item)
    if not record and not isinstance(item, Mapping):
        raise BadInput(f"is {type(item).__name__}, not a message")
    if _is_pydantic_ai(record):
        _add_pydantic_ai_item(messages, record, previous)
    elif _is_langchain(record):
        _add_langchain_item(messages, record)
    elif "type" not in record and held_items(record) is not None:
        raise BadInput("is a whole conversation, and a session holds only one; save each by itself")
    else:
        _add_api_item(messages, record)
    return record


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


def _add_api_item(messages: list[Message], item: Row) -> None:
    """Add what one item says to the conversation so far."""
    if item.get("role") is not None:
        _add_message(messages, item["role"], item)
    elif item.get("object") == "response":
        answers = [one for one in map(fields, entries(item.get("output"))) if "role" in one]
        parts = [part for one in answers for part in entries(one.get("content"))]
        _add_message(messages, "assistant", {"content": parts})
    elif choices := entries(item.get("choices")):
        _add_message(messages, "assistant", fields(dig(choices[0], "message")))
    elif candidates := entries(item.get("candidates")):
        _add_message(messages, "assistant", fields(dig(candidates[0], "content")) or {"parts": ()})
    elif "done" in item and dig(item, "message", "role") == "assistant":  # Ollama
        _add_message(messages, "assistant", fields(item["message"]))
    elif "parts" in item and item.keys() <= {"parts", "role"}:  # Gemini's default speaker
        _add_message(messages, "user", item)
    elif not _RESPONSES_ITEM.fullmatch(text_of(item.get("type"))):
        raise BadInput(f"has no role, and is in no known format: its fields are {quoted(', '.join(map(str, item)))}")


def _add_message(messages: list[Message], speaker: object, message: Row, *, checkpoint: bool = False) -> None:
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


def _is_langchain(item: Row) -> bool:
    return _type_of(item) in _LANGCHAIN_TYPES and ("role" not in item or "additional_kwargs" in item)


def _add_langchain_item(messages: list[Message], item: Row) -> None:
    """Add what one message says. `lc_source` marks a message that middleware wrote in the user's name."""
    kind = _type_of(item)
    message = item if "content" in item else fields(item.get("kwargs") or item.get("data")) or item
    added_by = dig(message, "additional_kwargs", "lc_source") or dig(message, "additional_kwargs", FROM_A_TOOL)
    is_summary = added_by == "summarization"
    if kind == "remove" or (kind == "human" and added_by and not is_summary):
        return
    if not message.get("content") and (refusal := dig(message, "additional_kwargs", "refusal")):
        message = {"content": refusal}
    _add_message(messages, message.get("role") if kind == "chat" else kind, message, checkpoint=is_summary)


def _type_of(item: Row) -> str:
    name = text_of(item.get("type"))
    if name == "constructor":
        class_path = entries(item.get("id"))
        name = text_of(class_path[-1] if class_path else dig(item, "kwargs", "type"))
    return name.removesuffix("Chunk").removesuffix("Message").lower()


def _is_pydantic_ai(item: Row) -> bool:
    return item.get("kind") in ("request", "response") and isinstance(item.get("parts"), list | tuple)


def _add_pydantic_ai_item(messages: list[Message], item: Row, previous: Row) -> None:
    """Add what one request or response says. A readable compaction part replaces the turns before it."""
    role: Role = "user" if item["kind"] == "request" else "assistant"
    parts = [fields(part) for part in entries(item["parts"])]
    texts: list[str] = []
    for part in _without_tool_content(parts, is_same_run=item.get("run_id") == previous.get("run_id")):
        kind = part.get("part_kind")
        if kind in ("user-prompt", "text"):
            texts += texts_in(part.get("content"))
        elif kind == "speech":
            texts.append(text_of(part.get("transcript")))
        elif kind == "compaction" and (summary := text_of(part.get("content"))):
            messages[:] = spoken(role, [summary], checkpoint=True)
            texts = texts if role == "user" else []
        elif kind is None:
            texts += texts_in(part)
    messages += spoken(role, texts)


def _without_tool_content(parts: Sequence[Row], *, is_same_run: bool) -> Sequence[Row]:
    """Leave out what tools returned as user prompts, which follows their results in the same request.

    The user's own words can be there too: last, if a new run began with them, or older than the results, if they
    were queued while the tools ran.
    """
    results = [at for at, part in enumerate(parts) if part.get("part_kind") == "tool-return"]
    if not results:
        return parts
    first_result_time = min(str(parts[at].get("timestamp", "")) for at in results)
    may_end_in_prompt = not is_same_run or any(parts[at].get("content") == _OUTPUT_RECEIPT for at in results)
    return [
        part
        for at, part in enumerate(parts)
        if part.get("part_kind") != "user-prompt"
        or at < results[0]
        or (may_end_in_prompt and at == len(parts) - 1)
        or str(part.get("timestamp", first_result_time)) < first_result_time
    ]
