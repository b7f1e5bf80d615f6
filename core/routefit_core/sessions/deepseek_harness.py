"""deepseek-harness's logs. The conversation is their surface, which each message appends to or replaces a span of."""

from collections.abc import Iterable

from routefit_core.errors import BadInput, as_number, quoted
from routefit_core.sessions.session import BadItem, Message, Session, spoken, texts_in
from routefit_core.wire.shapes import Record, entries, fields, text_of

TITLE_MARK = b'"session/title"'
_VERSIONS = range(5)
_USER_EVENTS = ("user/message", "steering/message")
_SURFACE_EVENTS = (*_USER_EVENTS, "assistant/message", "tool/result", "system/message", "developer/message")
_PACKED_ROWS = ("text-chunks", "reasoning-chunks", "tool-call-chunks")


def recognises(row: Record) -> bool:
    return row.get("type") == "session" and "createdAt" in row and "version" in row


def read(session_id: str, rows: Iterable[Record]) -> Session:
    events = iter(rows)
    header = _checked_header(next(events))
    surface: list[int] = []
    said: dict[int, list[Message]] = {}
    title = ""
    seq = -1
    for event in events:
        kind = event.get("type")
        data = fields(event.get("data"))
        stated_seq = event.get("seq", event.get("seq0"))
        seq = stated_seq if type(stated_seq) is int else seq + 1
        if kind in _PACKED_ROWS:
            seq += len(entries(data.get("texts") or data.get("args"))) - 1
        elif kind == "session/title":
            title = text_of(data.get("title"))
        elif kind in _SURFACE_EVENTS:
            _place(surface, seq, event.get("surfaceOp", "append"))
            said[seq] = _said(kind, fields(data.get("message", data)))
        elif "surfaceOp" in event and not event.get("ignorable"):
            raise BadItem(f"is a message of the unknown type {quoted(text_of(kind))}")
    messages = [*said[live] for live in surface]
    return Session(
        id=session_id,
        messages=messages,
        label=title or None,
        cwd=text_of(header.get("cwd")) or None,
        captured_through=seq if seq >= 0 else None,
    )


def _checked_header(row: Record) -> Record:
    if not recognises(row):
        raise BadInput("this deepseek-harness log does not start with its header")
    if as_number(row["version"]) not in _VERSIONS:
        raise BadInput(f"deepseek-harness's format {quoted(row['version'])} is unknown; 0 to 4 are read")
    return row


def _place(surface: list[int], seq: int, operation: object) -> None:
    if operation == "append":
        surface.append(seq)
        return
    span = fields(operation)
    start = span.get("startSeq", span.get("start"))
    end = span.get("endSeq", span.get("end"))
    try:
        first = surface.index(start)
        surface[first : surface.index(end, first) + 1] = [seq]
    except ValueError:
        raise BadItem("replaces a span that the conversation does not hold") from None


def _said(kind: object, message: Record) -> list[Message]:
    if kind == "assistant/message":
        return spoken("assistant", texts_in(message.get("content")))
    source = fields(message.get("source"))
    is_summary = source.get("kind") == "compact-checkpoint" or source.get("plugin") == "compact"
    if kind in _USER_EVENTS and (is_summary or source.get("kind", "user") == "user"):
        return spoken("user", texts_in(message.get("content")), checkpoint=is_summary)
    return []
