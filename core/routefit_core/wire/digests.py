"""Digests that tell whether one request equals or extends another. ADR 0012 has the rules."""

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import msgspec
import xxhash

from routefit_core.wire.prompts import Prompt, Settings
from routefit_core.wire.shapes import fields

_STATEFUL_TYPES = ("compaction", "item_reference")
_NOISE = frozenset({"id", "timestamp", "created_at", "cache_control", "cachePoint", "prompt_cache_breakpoint"})
_TEXT_TYPES = ("text", "input_text")
_is_clean = (_NOISE | {"type"}).isdisjoint
_BATCH = 64


def prefix_digests(prompt: Prompt, settings: Settings, lengths: Iterable[int]) -> dict[int, str]:
    """Digest the whole request, and its prefixes of these lengths, in one pass. Every call reads every byte anew.

    The result is empty when the request does not show the whole prompt, or holds a value that can't be read.
    """
    if not prompt.messages or not settings.leaves_evidence:
        return {}
    items = prompt.dialect.stable_forms(prompt.messages)
    try:
        given = {key: _content(value) if type(value) is list else value for key, value in settings.prompting.items()}
        hasher = xxhash.xxh3_64(_encode(given))
        digests, start = {}, 0
        for end in sorted({len(items), *[length for length in lengths if length < len(items)]}):
            for at in range(start, end, _BATCH):
                batch = _messages(items[at : min(at + _BATCH, end)])
                # Without the list's own header, the bytes don't depend on where a batch begins.
                hasher.update(memoryview(_encode(batch))[1 if len(batch) < 16 else 3 :])
            digests[end], start = hasher.hexdigest(), end
    except (TypeError, ValueError, OverflowError, RecursionError):
        return {}
    return digests


def _messages(items: Sequence[Any]) -> list[Any]:
    return [
        item if type(item) is dict and _is_clean(item) and type(item.get("content")) is not list else _message(item)
        for item in items
    ]


def _message(item: Any) -> object:
    if type(item) is not dict or not _is_clean(item):
        item = {"role": "user", "content": item} if isinstance(item, str) else _without_noise(item)
    return {**item, "content": _content(content)} if type(content := item.get("content")) is list else item


def _content(content: list[Any]) -> object:
    """Text is the same bare or in a lone part, which is the form that it takes to carry a cache mark."""
    parts = []
    for part in content:
        if type(part) is not dict and _is_record(part):
            part = _without_noise(part)
        if type(part) is dict:
            kind = part.get("type")
            if kind in _STATEFUL_TYPES or not _NOISE.isdisjoint(part):
                part = _without_noise(part)
            if kind in _TEXT_TYPES and len(part) == 2:
                part = part.get("text", part)
        if part:
            parts.append(part)
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def _without_noise(value: object) -> dict[str, Any]:
    """Drop ids, times and cache marks from a message or a part. Deeper down, such names are the user's data."""
    record = fields(value)
    if not record or record.get("type") in _STATEFUL_TYPES:
        raise ValueError("part of this prompt is out of sight")
    # An SDK's object has a `None` for every field that it does not send.
    sends_none = type(value) is dict
    return {name: held for name, held in record.items() if (sends_none or held is not None) and name not in _NOISE}


def _is_record(value: object) -> bool:
    return hasattr(type(value), "__pydantic_extra__") or isinstance(value, (Mapping, SimpleNamespace))


def _encodable(value: Any) -> object:
    if _is_record(value):
        return {name: held for name, held in fields(value).items() if held is not None}
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "__qualname__"):  # A function as a tool, or a class as a schema: code, which no turn edits.
        return [value.__qualname__, value.__doc__]
    raise TypeError("this value has no stable bytes")


_encode = msgspec.msgpack.Encoder(enc_hook=_encodable, order="deterministic").encode
