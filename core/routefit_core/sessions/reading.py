"""Recognise a stored conversation's format by its signature, and read it or refuse it.

Each coding agent's log has a module of its own. The lists of messages that APIs take and frameworks save are read here.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from types import ModuleType
from typing import Any

from attrs import evolve
from returns.result import Failure, Result, Success, safe

from routefit_core.errors import BadInput, quoted
from routefit_core.sessions import claude_code, codex, deepseek_harness
from routefit_core.sessions.session import BadItem, Message, Role, Session, role_of, spoken, texts_in
from routefit_core.wire.frames import FROM_A_TOOL
from routefit_core.wire.replies import message_in
from routefit_core.wire.shapes import Record, dig, entries, fields, json_values, text_of

LOG_FORMATS = (claude_code, codex, deepseek_harness)
"""Each has `recognises`, `read`, and a `TITLE_MARK` that is in each line with a title, so listings skip the others."""
_ADVICE = 'save its messages as JSON, such as [{"role": "user", "content": "..."}]'
_SIGNATURES: dict[str, Callable[[Record], bool]] = {
    "ChatGPT": lambda row: "mapping" in row and ("current_node" in row or "title" in row),
    "Claude.ai": lambda row: "chat_messages" in row,
    "Cline": lambda row: "ts" in row and row.get("type") in ("say", "ask"),
    "codex exec --json": lambda row: row.get("type") == "thread.started",
    "Copilot CLI": lambda row: row.get("type") == "session.start",
    "Copilot Chat": lambda row: "requests" in row and "responderUsername" in row,
    "Cursor": lambda row: row.keys() == {"role", "message"} and "content" in fields(row["message"]),
    "Factory Droid": lambda row: row.get("type") == "session_start" and "owner" in row,
    "Qwen Code": lambda row: "parentUuid" in row and "parts" in fields(row.get("message")),
    "Gemini CLI": lambda row: ("projectHash" in row and "sessionId" in row) or row.get("type") == "gemini",
    "Open WebUI": lambda row: "currentId" in fields(row.get("history") or dig(row, "chat", "history")),
    "opencode": lambda row: "info" in row and ("messages" in row or "parts" in row),
    "pi": lambda row: row.get("type") == "session" and "timestamp" in row and "cwd" in row,
    "ShareGPT": lambda row: any(
        fields(turn).keys() >= {"from", "value"} for turn in (row, *entries(row.get("conversations"))[:1])
    ),
}
_FIRST_BYTES = {
    b"PK\x03\x04": "this is a zip archive; unpack it first",
    b"\x1f\x8b": "this is a gzip file; unpack it first",
    b"# aider chat started": f"this is aider's history, which is not read; {_ADVICE}",
}
_SQLITE_MAGIC = b"SQLite format 3\0"
_SCHEMA_BYTES = 1 << 16
_DATABASE_SCHEMAS = {
    "the OpenAI Agents SDK": rb"agent_messages",
    "LangGraph": rb"checkpoint_ns",
    "LangChain": rb"message_store",
    "Codex": rb"rollout_path",
    "Cursor": rb"cursorDiskKV",
    "Open WebUI": rb"chatidtag",
    "opencode": rb"part_message_|message_session_",
    "goose": rb"working_dir.*content_json",
}
_SIGNATURE_ROWS = 16  # A log can open with rows of a type that is newer than its reader.
_FIRST_ROW_BYTES = 1 << 20

_LIST_KEYS = ("messages", "input", "contents", "history", "conversation", "items")
# Where a snapshot, a checkpoint and a checkpoint tuple keep LangGraph's state
_STATE_PATHS = (("values",), ("channel_values",), ("checkpoint", "channel_values"))
# The input, and the items that followed it, in a run's result and in its saved state
_RUN_KEYS = (("input", "new_items"), ("original_input", "generated_items"))
_CONTENT_KEYS = ("content", "parts", "blocks", "text", "message", "refusal")
_SILENT_KEYS = (*_CONTENT_KEYS, "tool_calls", "function_call", "reasoning_content", "audio")
_RESPONSES_ITEM = re.compile(r"reasoning|compaction\w*|item_reference|program|mcp_\w+|\w+_(?:call|output|tools)")
_HANDOFF_OPENING = "For context, here is the conversation so far between the user and the previous agent:"
_LANGCHAIN_TYPES = frozenset({"human", "ai", "system", "tool", "function", "chat", "remove"})
_OUTPUT_RECEIPT = "Final result processed."


class OtherTool(BadInput):
    """A file is in a format that is known, but not read."""


def read_session(session_id: str, stored: object) -> Result[Session, BadInput]:
    """Keep what was said, from a list of messages, an object that holds one, or the rows of a coding agent's log.

    >>> stored = [{"role": "system", "content": "Be brief."}, {"role": "model", "parts": [{"text": "Hi."}]}]
    >>> read_session("a", stored).unwrap().messages
    (Message(role='assistant', text='Hi.', checkpoint=False),)
    """
    if isinstance(stored, Session):
        return Success(evolve(stored, id=session_id))
    if isinstance(stored, str | bytes):
        return Failure(BadInput(f"session {quoted(session_id)} is text, not messages: if it is JSON, parse it first"))
    try:
        return Success(_read(session_id, [stored]))
    except BadInput as error:
        return Failure(BadInput(f"session {quoted(session_id)}: {error}"))


@safe((BadInput,))
def read_session_bytes(session_id: str, data: bytes, *, logs_only: bool = False) -> Session:
    """Read a file's content. Its rows are parsed as they are needed, so they are never all in memory."""
    if data.startswith(_SQLITE_MAGIC):
        schema = data[:_SCHEMA_BYTES]
        owners = [f" of {tool}" for tool, mark in _DATABASE_SCHEMAS.items() if re.search(mark, schema, re.DOTALL)]
        raise OtherTool(f"this is a SQLite database{''.join(owners[:1])}; load its messages in a function source")
    for first_bytes, cause in _FIRST_BYTES.items():
        if data.startswith(first_bytes):
            raise OtherTool(cause)
    if logs_only and _log_format_of(islice(json_values(data, is_log=True), _SIGNATURE_ROWS)) is None:
        raise BadInput("only the logs of Claude Code, Codex and deepseek-harness are read from subfolders")
    return _read(session_id, json_values(data, is_log=True))


def first_row(data: bytes) -> Record:
    """The row that a log opens with, or an empty one."""
    try:
        return _as_holder(next(json_values(data[:_FIRST_ROW_BYTES].partition(b"\n")[0])))
    except BadInput:
        return {}


def _read(session_id: str, values: Iterable[object]) -> Session:
    first, items = _peek(values)
    if len(first) == 1 and isinstance(first[0], list | tuple) and not _as_holder(first[0]):
        first, items = _peek(first[0])
    holder: Record = {}
    if len(first) == 1 and (held := _held_items(_as_holder(first[0]))) is not None:
        holder = _as_holder(first[0])
        _refuse_other_tools(holder)
        first, items = _peek(held)
    log = _log_format_of(first)
    number = 0

    def counted() -> Iterator[Any]:
        nonlocal number
        for item in items:
            number += 1
            if log and not isinstance(item, (dict, Mapping)):
                raise BadItem(f"is {type(item).__name__}, not a row of a log")
            yield item

    try:
        return log.read(session_id, counted()) if log else _read_list(session_id, counted(), holder)
    except BadItem as error:
        raise BadInput(f"item {number} {error}") from None


def _peek(values: Iterable[object]) -> tuple[Sequence[object], Iterator[object]]:
    rest = iter(values)
    first = list(islice(rest, _SIGNATURE_ROWS))
    return first, chain(first, rest)


def _log_format_of(first_items: Iterable[object]) -> ModuleType | None:
    """The format of a log that starts with these, or `None` if it is no log. Another tool's format is `BadInput`."""
    for row in map(_as_holder, first_items):
        _refuse_other_tools(row)
        if "role" in row:
            return None
        for log in LOG_FORMATS:
            if log.recognises(row):
                return log
    return None


def _refuse_other_tools(row: Record) -> None:
    for tool, matches in _SIGNATURES.items():
        if matches(row):
            raise OtherTool(f"this is in the format of {tool}, which is not read; {_ADVICE}")


def _as_holder(value: object) -> Record:
    """An object's fields. LangGraph's snapshots are named tuples."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return fields(value)


def _held_items(holder: Record) -> Sequence[object] | None:
    """The messages that an object holds, or `None` if it is no holder."""
    is_a_message = "role" in holder or "call_id" in holder or "parts" in holder
    if is_a_message:
        return None
    if (items := _items_of_a_run(holder)) is not None:
        return items
    states = _langgraph_states(holder)
    for held in (*(dig(state, "messages") for state in states), *map(holder.get, _LIST_KEYS)):
        if isinstance(held, list | tuple):
            return held
    if states and ("config" in holder or "channel_values" in holder):
        raise BadItem("this LangGraph state has no list of 'messages'; save graph.get_state(config) of a used thread")
    return None


def _items_of_a_run(holder: Record) -> Sequence[object] | None:
    """The OpenAI Agents SDK keeps a run's input apart from the items that followed it."""
    for input_key, items_key in _RUN_KEYS:
        if input_key in holder and items_key in holder:
            given = holder[input_key]
            opening = [("user", given)] if isinstance(given, str) else entries(given)
            return [*opening, *(dig(item, "raw_item") for item in entries(holder[items_key]))]
    return None


def _langgraph_states(holder: Record) -> list[object]:
    states = [state for path in _STATE_PATHS if (state := dig(holder, *path)) is not None]
    if "interrupts" in holder and "value" in holder:  # What `invoke` returns in version 2
        states.append(holder["value"])
    return states


def _read_list(session_id: str, items: Iterable[Any], holder: Record) -> Session:
    """Each item is recognised by itself, because a history can mix a framework's and an API's."""
    messages: list[Message] = []
    previous: Record = {}
    number = silent_items = 0
    for item in items:
        number += 1
        is_pair = type(item) is dict and len(item) == 2
        if is_pair and (role := item.get("role")) in ("user", "assistant") and type(item.get("content")) is str:
            messages += spoken(role, (item["content"],))  # Most messages are this plain, and a file can hold a million.
        elif _holds_no_text(item):
            silent_items += 1
        elif isinstance(item, list) and not (item and isinstance(item[0], str)):
            _add_run(messages, item)
        else:
            previous = _add_item(messages, item, previous)
    if number and silent_items == number:
        raise BadInput("no message was found; expected a list of messages, or an object that holds one as 'messages'")
    return _session_in(holder, session_id, messages, items=number)


def _session_in(holder: Record, session_id: str, messages: list[Message], items: int) -> Session:
    return Session(
        session_id,
        messages,
        label=text_of(holder.get("label") or holder.get("title")) or None,
        cwd=text_of(holder.get("cwd")) or None,
        captured_through=items - 1 if items else None,
    )


def _holds_no_text(item: object) -> bool:
    """An event such as `{"type": "ended", "at": 5}` can be passed over, whatever it means."""
    return type(item) is dict and all(
        name != "role" and (name == "type" or isinstance(value, int | float | None)) for name, value in item.items()
    )


def _add_run(messages: list[Message], items: Sequence[object]) -> None:
    """A host that saves each run on a line saves either its new messages, or all the messages so far."""
    run: list[Message] = []
    previous: Record = {}
    for item in items:
        previous = _add_item(run, item, previous)
    repeats_history = len(run) > len(messages) and run[: len(messages)] == messages
    if repeats_history or (run and run[0].checkpoint):
        messages.clear()
    messages += run


def _add_item(messages: list[Message], item: object, previous: Record) -> Record:
    if isinstance(item, tuple | list) and len(item) == 2:  # LangChain's (role, text)
        item = {"role": item[0], "content": item[1]}
    record = _as_holder(item)
    if not record and not isinstance(item, Mapping):
        raise BadItem(f"is {type(item).__name__}, not a message")
    if record.get("kind") in ("request", "response") and isinstance(record.get("parts"), list | tuple):
        _add_pydantic_ai_item(messages, record, previous)
    elif _type_of(record) in _LANGCHAIN_TYPES and ("role" not in record or "additional_kwargs" in record):
        _add_langchain_item(messages, record)
    elif "type" not in record and _held_items(record) is not None:
        raise BadItem("is a whole conversation, and a session holds only one; save each by itself")
    else:
        _add_api_item(messages, record)
    return record


def _add_api_item(messages: list[Message], item: Record) -> None:
    """Add what one item says to the conversation so far."""
    if item.get("role") is not None:
        _add_message(messages, item["role"], item)
    elif item.get("object") == "response":
        answers = [one for one in map(fields, entries(item.get("output"))) if "role" in one]
        parts = [part for one in answers for part in entries(one.get("content"))]
        _add_message(messages, "assistant", {"content": parts})
    elif entries(item.get("choices")) or ("done" in item and dig(item, "message", "role") == "assistant"):  # Or Ollama
        _add_message(messages, "assistant", fields(message_in(item)))
    elif entries(item.get("candidates")):  # One that was blocked has no content.
        _add_message(messages, "assistant", fields(message_in(item)) or {"parts": ()})
    elif "parts" in item and item.keys() <= {"parts", "role"}:  # Gemini's default speaker
        _add_message(messages, "user", item)
    elif not _RESPONSES_ITEM.fullmatch(text_of(item.get("type"))):
        raise BadItem(f"has no role, and is in no known format: its fields are {quoted(', '.join(map(str, item)))}")


def _add_message(messages: list[Message], speaker: object, message: Record, *, checkpoint: bool = False) -> None:
    """Add a message's text. A readable compaction part replaces all that came before it."""
    checkpoint = checkpoint or message.get("checkpoint") is True
    role = role_of(speaker) or ("user" if checkpoint else None)
    if role is None:
        return
    content = _content_of(message, role)
    for part in map(fields, entries(content)):
        part = fields(part.get("value")) if part.get("type") == "non_standard" else part  # LangChain's wrapper
        if part.get("type") == "compaction" and (summary := text_of(part.get("content"))):
            messages[:] = spoken(role, [summary], checkpoint=True)
    texts = texts_in(content)
    is_handoff = role == "assistant" and bool(texts) and texts[0].startswith(_HANDOFF_OPENING)
    messages += spoken(role, texts, checkpoint=checkpoint or is_handoff)


def _content_of(message: Record, role: Role) -> object:
    """An answer may be a bare role. Any other message with no known field is in a shape that would be misread."""
    is_bare_answer = role == "assistant" and message.keys() == {"role"}
    if message.keys().isdisjoint(_SILENT_KEYS) and not is_bare_answer:
        raise BadItem("has no content")
    return next(filter(None, map(message.get, _CONTENT_KEYS)), None) or dig(message, "audio", "transcript") or ""


def _add_langchain_item(messages: list[Message], item: Record) -> None:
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


def _type_of(item: Record) -> str:
    name = text_of(item.get("type"))
    if name == "constructor":
        class_path = entries(item.get("id"))
        name = text_of(class_path[-1] if class_path else dig(item, "kwargs", "type"))
    return name.removesuffix("Chunk").removesuffix("Message").lower()


def _add_pydantic_ai_item(messages: list[Message], item: Record, previous: Record) -> None:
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


def _without_tool_content(parts: Sequence[Record], *, is_same_run: bool) -> Sequence[Record]:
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
