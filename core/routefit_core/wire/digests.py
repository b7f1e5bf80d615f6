"""Digests and sizes, which tell whether one request equals, extends or resembles another. ADR 0012 has the rules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase, digits, punctuation, whitespace
from typing import Any

import msgspec
import xxhash
from attrs import field, frozen

from routefit_core.wire.encoding import UNREADABLE, encodable, encoded, is_record
from routefit_core.wire.prompts import STATEFUL, Prompt, Settings, system_entries, utf8_bytes
from routefit_core.wire.shapes import fields, sent_fields

_STATEFUL_TYPES = ("compaction", "item_reference")
_NOISE = frozenset({"id", "timestamp", "created_at", "cache_control", "cachePoint", "prompt_cache_breakpoint"})
_TEXT_TYPES = ("text", "input_text")
_is_clean = (_NOISE | {"type"}).isdisjoint
_BATCH = 64  # Messages are encoded this many at a time, so that no copy of a whole history is made.
_OPAQUE_BYTES = 1_024
_ROOM_SETTINGS = ("beta", "betas", "num_ctx", "options", "extra_body")
_CHOICES = ("tool_choice", "function_call")  # They change from step to step, and hold no text.
# Lower case is two kinds, so that a word which is masked as "xxxx" shows as a loss.
_KINDS = ("abcdefghijklm", "nopqrstuvwxyz", ascii_uppercase, digits, punctuation, whitespace)
_ZEROED = bytes.maketrans(b"123456789", b"000000000")


class _OutOfSight(ValueError):
    """A message stands for text that the server holds."""


@frozen
class Digests:
    """A request's head, which is its settings and leading system messages, and digests of the messages after it.

    `bodies` maps a number of messages to the digest of those among them that follow the head.
    """

    head: bytes = field(repr=False)
    bodies: Mapping[int, int]

    def exact(self, length: int) -> str | None:
        """The digest of the request's first `length` messages, with its settings."""
        return xxhash.xxh3_64_hexdigest(self.head, self.bodies[length]) if length in self.bodies else None

    def settled(self, length: int) -> str | None:
        """The same without the last of those messages, and with every digit of the head read as zero."""
        body = self.bodies.get(length - 1)
        return None if body is None else xxhash.xxh3_64_hexdigest(self.head.translate(_ZEROED), body)


@frozen
class Size:
    """A prompt's text in UTF-8, the part of that which is not ASCII, and its messages that hold more than text."""

    text_bytes: int
    non_ascii_bytes: int
    opaque_messages: int

    @property
    def weight_bytes(self) -> int:
        """One number to compare two prompts by. An image or a model's reasoning is taken to weigh a kilobyte."""
        return self.text_bytes + _OPAQUE_BYTES * self.opaque_messages


def size_of(prompt: Prompt) -> Size:
    texts = [settings_text(prompt.settings), *(entry.text for entry in prompt.entries)]
    not_ascii = [text for text in texts if not text.isascii()]
    return Size(
        text_bytes=sum(map(utf8_bytes, texts)),
        non_ascii_bytes=sum(utf8_bytes(text) - len(text.encode("ascii", "ignore")) for text in not_ascii),
        opaque_messages=sum(entry.has_media or entry.has_reasoning for entry in prompt.entries),
    )


def bytes_by_kind(text: str) -> tuple[int, ...]:
    """How many bytes of a text are a to m, n to z, upper case, digits, punctuation, white space, and anything else.

    >>> bytes_by_kind("Port: 8980 é")
    (0, 3, 1, 4, 1, 2, 2)
    """
    rest = text.encode(errors="replace")
    counts = []
    for kind in _KINDS:
        others = rest.translate(None, delete=kind.encode())
        counts.append(len(rest) - len(others))
        rest = others
    return (*counts, len(rest))


def digests_of(prompt: Prompt, lengths: Iterable[int] = ()) -> Digests | None:
    """Digest the whole request, and its prefixes of these lengths, in one pass. Every call reads every byte anew.

    There is no result when the request does not show the whole prompt, or holds a value that can't be read.
    """
    total = len(prompt.messages)
    start = prompt.head_length
    settings = prompt.settings
    if not total or not settings.leaves_evidence:
        return None
    ends = {end for length in (total, *lengths) for end in (length - 1, length) if start <= end <= total}
    try:
        head = encoded([_settings(settings), *_messages(prompt.messages[:start])])
        return Digests(head, _running_digests(prompt.messages, start, ends))
    except UNREADABLE:
        return None


def version_1_history_digest(prompt: Prompt, length: int) -> str | None:
    """The digest that a version 1 summary holds: of this many messages after the head, as they are written."""
    body = prompt.messages[prompt.head_length :]
    if length > len(body):
        return None
    try:
        digests = _running_digests(body, 0, [length])
    except UNREADABLE:
        digests = _running_digests([entry.text for entry in prompt.entries[prompt.head_length :]], 0, [length])
    return f"{digests[length]:016x}"


def head_bytes(prompt: Prompt) -> bytes:
    """All that a request gives the model besides the messages after its head, or that says where the server has it."""
    settings = {name: value for name, value in _settings(prompt.settings).items() if name not in _CHOICES}
    held = {name: value for name, value in prompt.given.items() if name in STATEFUL}
    try:
        return encoded([settings, held, *_messages(prompt.messages[: prompt.head_length])])
    except UNREADABLE:
        said = [*system_entries(prompt.settings), *prompt.entries[: prompt.head_length]]
        return encoded([repr(held), *(entry.text for entry in said)])


def shows_whole_prompt(prompt: Prompt) -> bool:
    """Say whether the model gets just what the request holds, with nothing added or dropped at the host's wish."""
    try:
        _messages(prompt.messages)
    except _OutOfSight:
        return False
    except UNREADABLE:
        pass  # A value that we can't read is still sent.
    return prompt.settings.leaves_evidence


def version_1_digest(prompt: Prompt, length: int) -> str:
    """The digest that a version 1 ledger holds, which runs over the settings and then all messages."""
    return f"{_running_digests(prompt.messages, 0, [length], encoded(_settings(prompt.settings)))[length]:016x}"


def message_digests(prompt: Prompt) -> Iterator[str]:
    """Each message's own digest, newest first. It also covers the settings that can change the window."""
    room = {key: value for key, value in prompt.settings.prompting.items() if key in _ROOM_SETTINGS}
    for message in reversed(prompt.messages):
        yield xxhash.xxh3_64_hexdigest(encoded([room, *_messages([message])]))


def settings_text(settings: Settings) -> str:
    """The settings that shape the prompt, as JSON."""
    with suppress(*UNREADABLE):
        return msgspec.json.encode(_settings(settings), enc_hook=encodable).decode()
    return ""


def _running_digests(messages: Sequence[Any], start: int, ends: Iterable[int], first: bytes = b"") -> dict[int, int]:
    hasher = xxhash.xxh3_64(first)
    digests = {}
    for end in sorted(ends):
        for at in range(start, end, _BATCH):
            batch = _messages(messages[at : min(at + _BATCH, end)])
            # Without the list's own header, the bytes don't depend on where a batch begins.
            header_bytes = 1 if len(batch) < 16 else 3  # As MessagePack has it
            hasher.update(memoryview(encoded(batch))[header_bytes:])
        digests[end] = hasher.intdigest()
        start = end
    return digests


def _settings(settings: Settings) -> dict[str, object]:
    return {key: _content(value) if type(value) is list else value for key, value in settings.prompting.items()}


def _messages(items: Sequence[Any]) -> list[Any]:
    """The normal form of each message. Every step runs this over the whole history, so plain text costs no call."""
    forms = []
    for item in items:
        if type(item) is not dict or not _is_clean(item):
            item = {"role": "user", "content": item} if isinstance(item, str) else _without_noise(item)
        forms.append({**item, "content": _content(item["content"])} if type(item.get("content")) is list else item)
    return forms


def _content(content: list[Any]) -> object:
    """A part that holds only text counts as that text, and a lone text counts as the whole content.

    Hosts wrap text in a part in order to put a cache mark on it, and that must not change the digest.
    """
    parts = []
    for part in content:
        is_plain_text = type(part) is dict and len(part) == 2 and part.get("type") in _TEXT_TYPES and "text" in part
        if form := part["text"] if is_plain_text else _part_form(part):
            parts.append(form)
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def _part_form(part: Any) -> object:
    if type(part) is not dict and not is_record(part):
        return part
    is_clean = type(part) is dict and part.get("type") not in _STATEFUL_TYPES and _NOISE.isdisjoint(part)
    form = part if is_clean else _without_noise(part)
    return form.get("text", form) if len(form) == 2 and form.get("type") in _TEXT_TYPES else form


def _without_noise(value: object) -> dict[str, Any]:
    """Drop ids, times and cache marks from a message or a part. Deeper down, such names are the user's data."""
    record = fields(value)
    if not record:
        raise TypeError("this is no message or part")
    if record.get("type") in _STATEFUL_TYPES:
        raise _OutOfSight
    sent = record if type(value) is dict else sent_fields(value)
    return {name: held for name, held in sent.items() if name not in _NOISE}
