"""Recognise a stored conversation's format by its signature, and hand it to that format's reader, or refuse it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Protocol

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.sessions import claude_code, codex, deepseek_harness, lists
from routefit_core.sessions.lists import as_holder, held_items
from routefit_core.sessions.session import Row, Session
from routefit_core.wire.documents import json_values
from routefit_core.wire.shapes import dig, entries, fields

_ADVICE = 'save its messages as JSON, such as [{"role": "user", "content": "..."}]'
_SIGNATURES: dict[str, Callable[[Row], bool]] = {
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


class OtherTool(BadInput):
    """A file is in a format that is known, but not read."""


def refuse_other_tools(row: Row) -> None:
    for tool, matches in _SIGNATURES.items():
        if matches(row):
            raise OtherTool(f"this is in the format of {tool}, which is not read; {_ADVICE}")


def refuse_other_files(data: bytes) -> None:
    if data.startswith(_SQLITE_MAGIC):
        schema = data[:_SCHEMA_BYTES]
        owners = [f" of {tool}" for tool, mark in _DATABASE_SCHEMAS.items() if re.search(mark, schema, re.DOTALL)]
        raise OtherTool(f"this is a SQLite database{''.join(owners[:1])}; load its messages in a function source")
    for first_bytes, cause in _FIRST_BYTES.items():
        if data.startswith(first_bytes):
            raise OtherTool(cause)


class LogFormat(Protocol):
    """A module of `logs`. `TITLE_MARK` is in each line that gives a title, so a listing need not parse the others."""

    TITLE_MARK: bytes

    def recognises(self, row: Row) -> bool: ...

    def read(self, session_id: str, rows: Iterable[Row]) -> Session: ...


LOG_FORMATS: tuple[LogFormat, ...] = (claude_code, codex, deepseek_harness)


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


def read_session_bytes(session_id: str, data: bytes, *, logs_only: bool = False) -> Result[Session, BadInput]:
    """Read a file's content. Its rows are parsed as they are needed, so they are never all in memory."""
    try:
        refuse_other_files(data)
        if logs_only and _log_format_of(islice(json_values(data, is_log=True), _SIGNATURE_ROWS)) is None:
            raise BadInput("only the logs of Claude Code, Codex and deepseek-harness are read from subfolders")
        return Success(_read(session_id, json_values(data, is_log=True)))
    except BadInput as error:
        return Failure(error)


def first_row(data: bytes) -> Row:
    """The row that a log opens with, or an empty one."""
    try:
        return as_holder(next(json_values(data[:_FIRST_ROW_BYTES].partition(b"\n")[0])))
    except BadInput:
        return {}


def _log_format_of(first_items: Iterable[object]) -> LogFormat | None:
    """The format of a log that starts with these, or `None` if it is no log. Another tool's format is `BadInput`."""
    for row in map(as_holder, first_items):
        refuse_other_tools(row)
        if "role" in row:
            return None
        for log_format in LOG_FORMATS:
            if log_format.recognises(row):
                return log_format
    return None


def _read(session_id: str, values: Iterable[object]) -> Session:
    first, items = _peek(values)
    if len(first) == 1 and isinstance(first[0], list | tuple) and not as_holder(first[0]):
        first, items = _peek(first[0])
    holder: Row = {}
    if len(first) == 1 and (held := held_items(as_holder(first[0]))) is not None:
        holder = as_holder(first[0])
        refuse_other_tools(holder)
        first, items = _peek(held)
    if log_format := _log_format_of(first):
        return log_format.read(session_id, _rows(items))
    return lists.read(session_id, items, holder)


def _peek(values: Iterable[object]) -> tuple[Sequence[object], Iterator[object]]:
    rest = iter(values)
    first = list(islice(rest, _SIGNATURE_ROWS))
    return first, chain(first, rest)


def _rows(items: Iterable[object]) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        if type(item) is not dict and not isinstance(item, Mapping):
            raise BadInput(f"item {number} is {type(item).__name__}, not a row of a log")
        yield item
