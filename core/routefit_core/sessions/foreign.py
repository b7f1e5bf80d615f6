"""Files that are not read, and the tools that write them. Read as plain messages, most would come out wrong."""

import re
from collections.abc import Callable

from routefit_core.errors import BadInput
from routefit_core.sessions.speech import Row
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
