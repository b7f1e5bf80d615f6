"""Digests that tell whether one request equals or extends another. ADR 0012 has the rules."""

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import msgspec
import xxhash

from routefit_core.requests import Request, items_of
from routefit_core.shapes import dig, entries, fields

# Besides the messages, these settings put text in the prompt or change the room for it.
_PROMPTING = frozenset({
    "system", "instructions", "system_instruction", "systemInstruction", "tools", "functions", "tool_choice",
    "function_call", "tool_config", "toolConfig", "mcp_servers", "documents", "response_format", "text", "format",
    "output_config", "output_format", "thinking", "think", "reasoning", "reasoning_effort", "chat_template_kwargs",
    "config", "options", "extra_body", "betas",
})  # fmt: skip
# With these the server adds to the prompt, or takes from it, out of our sight.
_STATEFUL = frozenset({
    "previous_response_id", "previous_message_id", "conversation", "prompt", "context", "context_management",
    "cached_content", "cachedContent", "truncation", "truncate", "truncate_prompt_tokens", "transforms", "plugins",
})  # fmt: skip
_STATEFUL_TYPES = ("compaction", "item_reference")
_NOISE = frozenset({"id", "timestamp", "created_at", "cache_control", "cachePoint", "prompt_cache_breakpoint"})
_BATCH = 128


def prefix_digests(request: Request, lengths: Iterable[int]) -> dict[int, str]:
    """Digest the whole request, and its prefixes of these lengths, in one pass. Every call reads every byte anew.

    The result is empty when the request does not show the whole prompt, or holds a value that can't be read.
    """
    items = items_of(request)
    try:
        if not items or _is_stateful(request):
            return {}
        settings = {key: _setting(value) for key in _PROMPTING.intersection(request) if (value := request[key])}
        hasher = xxhash.xxh3_64(_encode(settings))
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


def _is_stateful(request: Request) -> bool:
    for settings in (request, fields(request.get("extra_body")), fields(request.get("config"))):
        for key in _STATEFUL.intersection(settings):
            value = settings[key]
            if key == "plugins":
                value = any(dig(plugin, "id") == "context-compression" for plugin in entries(value))
            if value and value != "disabled":
                return True
    return False


def _setting(value: object) -> object:
    return _content(value) if isinstance(value, (list, tuple)) else value


def _messages(items: Sequence[Any]) -> list[Any]:
    return [
        item if type(item) is dict and len(item) == 2 and type(item.get("content")) is str and "role" in item
        else _message(item)
        for item in items
    ]  # fmt: skip


def _message(item: object) -> object:
    if isinstance(item, str):
        return {"role": "user", "content": item}
    record = _without_noise(item)
    if type(record) is dict and type(content := record.get("content")) is list:
        return record | {"content": _content(content)}
    return record


def _content(parts: Sequence[Any]) -> object:
    """Text is the same bare or in a lone part, which is the form that it takes to carry a cache mark."""
    plain = []
    for part in parts:
        record = part if type(part) is str else _without_noise(part)
        if type(record) is dict and len(record) == 2 and record.get("type") in ("text", "input_text"):
            record = record.get("text", record)
        if record:
            plain.append(record)
    return plain[0] if len(plain) == 1 and type(plain[0]) is str else plain


def _without_noise(value: Any) -> Any:
    """Drop ids, times and cache marks from a message or a part. Deeper down, such names are the user's data."""
    record = value if type(value) is dict else fields(value) if _is_record(value) else None
    if record is None:
        return value
    if record.get("type") in _STATEFUL_TYPES:
        raise ValueError("the server holds part of this prompt")
    if type(record) is dict and _NOISE.isdisjoint(record) and None not in record.values():
        return record
    return {name: held for name, held in record.items() if held is not None and name not in _NOISE}


def _is_record(value: object) -> bool:
    return hasattr(type(value), "model_fields") or isinstance(value, Mapping | SimpleNamespace)


def _encodable(value: Any) -> object:
    if _is_record(value):
        return {name: held for name, held in fields(value).items() if held is not None}
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "__qualname__"):  # A function as a tool, or a class as a schema: code, which no turn edits.
        return [value.__qualname__, value.__doc__]
    raise TypeError("this value has no stable bytes")


_encode = msgspec.msgpack.Encoder(enc_hook=_encodable, order="deterministic").encode
