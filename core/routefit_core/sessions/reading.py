"""Project a stored conversation, in any supported format, onto what was said."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.sessions.session import Message, Session
from routefit_core.wire.frames import BLOCK_OPENING, SUMMARY_OPENING, SUMMARY_RECEIPT, unframed_summary, without_blocks
from routefit_core.wire.shapes import dig, entries, fields, text_of

Role = Literal["user", "assistant"]

# `None` is a speaker whose words are dropped. "request" and "response" are pydantic-ai's, "compacted" Codex's.
_SPEAKERS: dict[str, Role | None] = {
    **dict.fromkeys(("user", "compacted", "human", "request", "humanmessagechunk"), "user"),
    **dict.fromkeys(("assistant", "model", "gemini", "ai", "response", "aimessagechunk"), "assistant"),
    **dict.fromkeys(("system", "developer", "tool", "function", "toolresult", "ipython")),
}
_LISTS = ("messages", "input", "contents", "history", "conversation", "items")
_ENVELOPES = ("message", "payload", "data", "kwargs")
_CONTENT_KEYS = ("content", "parts", "blocks", "text", "message")
_TEXT_TYPES = ("", "text", "input_text", "output_text", "text-content", "user-prompt")


def read_session(session_id: str, stored: object) -> Result[Session, BadInput]:
    """Keep the user's text, the assistant's text and checkpoints from a list of messages, or an object holding one.

    >>> stored = [{"role": "system", "content": "Be brief."}, {"role": "model", "parts": [{"text": "Hi."}]}]
    >>> read_session("a", stored).unwrap().messages
    (Message(role='assistant', text='Hi.', checkpoint=False),)
    """
    if isinstance(stored, Session):
        return Success(evolve(stored, id=session_id))
    if isinstance(stored, str | bytes):
        return Failure(BadInput(f"session {quoted(session_id)} is text, not messages: if it is JSON, parse it first"))
    holder = fields(stored)
    items = next((held for held in (stored, *map(holder.get, _LISTS)) if isinstance(held, list | tuple)), [stored])
    try:
        messages = _messages(items)
    except BadInput as error:
        return Failure(BadInput(f"session {quoted(session_id)}: {error}"))
    label = text_of(holder.get("label") or holder.get("title")) or None
    return Success(
        Session(session_id, messages, label, text_of(holder.get("cwd")) or None, len(items) - 1 if items else None)
    )


def _messages(items: Sequence[object]) -> tuple[Message, ...]:
    messages: list[Message] = []
    recognised = not items
    for number, item in enumerate(items, 1):
        try:
            if (
                type(item) is dict
                and len(item) == 2
                and (role := item.get("role")) in ("user", "assistant")
                and type(text := item.get("content")) is str
            ):
                _add(messages, role, text, False)  # Most messages are this plain, and a file can hold a million.
                recognised = True
            else:
                recognised |= _project(item, messages)
        except BadInput as error:
            raise BadInput(f"item {number} {error}") from None
    if not recognised:
        raise BadInput("no message was found; expected a list of messages, or an object that holds one as 'messages'")
    return tuple(messages)


def _project(item: object, messages: list[Message]) -> bool:
    """Add what one item says to `messages`. Return whether it is a message at all: logs hold other events too."""
    if isinstance(item, tuple | list) and len(item) == 2:  # LangChain's (role, text)
        item = {"role": item[0], "content": item[1]}
    outer = record = fields(item)
    if "role" not in record:
        if not record and not isinstance(item, Mapping):
            raise BadInput(f"is {type(item).__name__}, not a message")
        if record.get("object") == "response":  # A whole answer of the Responses API
            answers = [one for one in map(fields, entries(record.get("output"))) if "role" in one]
            record = {"role": "assistant", "content": [part for one in answers for part in entries(one.get("content"))]}
        record = next(
            (inner for inner in _enveloped(record) if any(map(inner.__contains__, ("role", *_CONTENT_KEYS)))), record
        )
    if outer.get("isMeta") or outer.get("isSidechain"):  # Claude Code's own notes, and its subagents
        return True
    speaker = _speaker(record, outer)
    if speaker is None:
        return False
    role = _SPEAKERS[speaker]
    checkpoint = _is_checkpoint(record, outer)
    if role is None and not checkpoint:
        return True
    content = record.get("content")
    if type(content) is not str:
        content = _said(record, role or "user", messages)
    _add(messages, role or "user", content, checkpoint)
    return True


def _enveloped(record: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The places where a log's event, or a whole response, keeps its message."""
    for name in _ENVELOPES:
        yield fields(record.get(name))
    for name, inner in (("choices", "message"), ("candidates", "content")):
        yield from (fields(dig(first, inner)) for first in entries(record.get(name))[:1])


def _speaker(record: Mapping[str, Any], outer: Mapping[str, Any]) -> str | None:
    if (role := record.get("role")) is not None:
        if (name := text_of(role).strip().lower()) not in _SPEAKERS:
            raise BadInput(f"has the unknown role {quoted(role) if isinstance(role, str) else type(role).__name__}")
        return name
    kind = text_of(record.get("type") or record.get("kind") or outer.get("type")).lower()
    if kind:
        return kind if kind in _SPEAKERS else None
    if "content" in record:
        raise BadInput("has no role")
    return "user" if "parts" in record else None  # Gemini's default


def _is_checkpoint(record: Mapping[str, Any], outer: Mapping[str, Any]) -> bool:
    return (
        record.get("checkpoint") is True
        or outer.get("isCompactSummary") is True
        or outer.get("type") == "compacted"
        or dig(record.get("additional_kwargs"), "lc_source") == "summarization"
    )


def _said(record: Mapping[str, Any], role: Role, messages: list[Message]) -> str:
    """Join a message's text parts. A compaction part goes to `messages`, as a checkpoint of its own."""
    if role == "user" and not any(name in record for name in _CONTENT_KEYS):
        raise BadInput("has no content")
    content = next((record[name] for name in _CONTENT_KEYS if record.get(name) is not None), ())
    if not isinstance(content, str | list | tuple) and not fields(content):
        raise BadInput(f"has {type(content).__name__} content, not text or a list of parts")
    texts = []
    for kind, text in _parts(content if isinstance(content, list | tuple) else [content]):
        if kind == "compaction":
            _add(messages, role, text, True)
        else:
            texts.append(text)
    return "\n".join(filter(None, map(without_blocks, texts)))


def _parts(parts: Sequence[object], *, nested: bool = False) -> Iterator[tuple[str, str]]:
    for part in parts:
        if isinstance(part, str):
            yield "text", part
            continue
        record = fields(part)
        kind = text_of(record.get("type") or record.get("part_kind") or record.get("kind") or record.get("block_type"))
        if (kind in _TEXT_TYPES and not record.get("thought")) or kind == "compaction":
            held = record.get("text") or record.get("content") or dig(record, "citationsContent", "content")
            held = fields(held).get("value", held)  # OpenAI's Assistants
            if isinstance(held, str):
                yield kind, held
            elif not nested:
                yield from _parts(entries(held), nested=True)


def _add(messages: list[Message], role: Role, text: str, checkpoint: bool) -> None:
    if text == SUMMARY_RECEIPT:
        return
    if "<" in text:
        if role == "user" and text.startswith(SUMMARY_OPENING):
            text, checkpoint = unframed_summary(text), True
        if role == "assistant" and "</think>" in text and text.lstrip().startswith("<think>"):
            text = text.partition("</think>")[2].lstrip()
        if BLOCK_OPENING in text:
            text = without_blocks(text)
    if text and not text.isspace():
        messages.append(Message(role, text, checkpoint))
