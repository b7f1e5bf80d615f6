"""A conversation as a reference sees it, and what every reader shares: the text in a message's parts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from attrs import field, frozen

from routefit_core.errors import BadInput, quoted
from routefit_core.wire import frames
from routefit_core.wire.messages import SPEAKERS, Speaker
from routefit_core.wire.shapes import Record, dig, entries, fields, text_of
from routefit_core.wire.view_frames import SUMMARY_RECEIPT, USER_LABELS, Label, is_view, unframed_view

type Role = Literal["user", "assistant"]

_ROLES: dict[Speaker, Role] = {Speaker.USER: "user", Speaker.ASSISTANT: "assistant"}
_ROLES_IN_A_VIEW: dict[Label, Role] = {**dict.fromkeys(USER_LABELS, "user"), Label.ANSWER: "assistant"}
_TEXT_TYPES = frozenset({"", "text", "input_text", "output_text", "text-content", "structured-content", "refusal"})
_NOT_SPEECH = re.compile("reason|think|thought|summary|tool|plain|document|file|image|audio|video|source")


@frozen(weakref_slot=False)
class Message:
    """What the user or the assistant said. A checkpoint is a summary that stands for earlier messages."""

    role: Literal["user", "assistant"]
    text: str
    checkpoint: bool = False

    def __attrs_post_init__(self) -> None:
        if self.role not in ("user", "assistant") or not isinstance(self.text, str):
            given = f"{quoted(self.role)} and {type(self.text).__name__}"
            raise BadInput(f"a message needs the role 'user' or 'assistant' and text, not {given}")


@frozen
class Session:
    """A projected conversation. `captured_through` is the position of the last item that was read."""

    id: str
    messages: tuple[Message, ...] = field(converter=tuple[Message, ...], repr=lambda held: f"<{len(held)} messages>")
    label: str | None = field(default=None, repr=False)  # A title can be the user's first words.
    cwd: str | None = None
    captured_through: int | None = None


class BadItem(BadInput):
    """The message or row that a reader has just taken can't be used. The text reads on from "item 7"."""


def role_of(speaker: object) -> Role | None:
    """The role that a stored name stands for. `None` is a speaker whose words are dropped."""
    if (name := text_of(speaker).strip().lower()) not in SPEAKERS:
        raise BadItem(f"has the unknown role {quoted(speaker) if isinstance(speaker, str) else type(speaker).__name__}")
    return _ROLES.get(SPEAKERS[name])


def spoken(role: Role, texts: Iterable[str], *, checkpoint: bool = False) -> list[Message]:
    """The message that these texts make, without routefit's own text. The list is empty if nothing is left."""
    text = "\n".join(filter(None, map(frames.without_blocks, texts) if role == "user" else texts))
    if "<" in text:
        if role == "user" and is_view(text):
            return _said_in_view(text)
        if role == "assistant":
            text = frames.without_reasoning(text)
    return [Message(role, text, checkpoint)] if text and not text.isspace() and text != SUMMARY_RECEIPT else []


def _said_in_view(text: str) -> list[Message]:
    """The turns that a view shows, and then its summary, which stands for all of them."""
    lines = unframed_view(text)
    turns = [Message(_ROLES_IN_A_VIEW[line.label], line.text) for line in lines if line.label in _ROLES_IN_A_VIEW]
    return turns + [Message("user", line.text, checkpoint=True) for line in lines if line.label is Label.SUMMARY]


def texts_in(content: object) -> list[str]:
    """The text of a string, a part or a list of parts. Tool calls, their results, reasoning and media have none."""
    if isinstance(content, str):
        return [content]
    if isinstance(content, list | tuple):
        return list(_texts_of_parts(content))
    if not (part := fields(content)):
        raise BadItem(f"has {'no' if content is None else type(content).__name__} content, not text or parts")
    texts = list(_texts_of_parts([part]))
    if not texts and not _type_of(part):
        raise BadItem("has content in an unknown shape")
    return texts


def _type_of(part: Record) -> str:
    return text_of(part.get("type") or part.get("kind") or part.get("block_type")).lower()


def _texts_of_parts(parts: Sequence[object], *, is_nested: bool = False) -> Iterator[str]:
    for part in parts:
        if isinstance(part, str):
            yield part
            continue
        record = fields(part)
        if (kind := _type_of(record)) not in _TEXT_TYPES:
            if text_of(record.get("text")) and not _NOT_SPEECH.search(kind):
                raise BadItem(f"has text in a part of the unknown type {quoted(kind)}")
        elif not record.get("thought"):
            held = record.get("text") or record.get("content") or record.get("refusal")
            held = held or dig(record, "citationsContent", "content")  # Bedrock
            held = fields(held).get("value", held)  # OpenAI's Assistants
            if isinstance(held, str):
                yield held
            elif not is_nested:
                yield from _texts_of_parts(entries(held), is_nested=True)


def expect_no_message(row: Record) -> None:
    """A log's reader may pass over a row that it does not know, unless the row holds a message."""
    for record in (row, fields(row.get("message")), fields(row.get("payload"))):
        if record.get("role") in ("user", "assistant") and record.get("content"):
            raise BadItem(f"holds a message in an unknown shape, in a row of type {quoted(text_of(row.get('type')))}")
