"""Turn a request's values into bytes that are the same in every process, for digests."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import msgspec

from routefit_core.wire.shapes import sent_fields

UNREADABLE = (TypeError, ValueError, OverflowError, RecursionError)
"""What `encoded` raises for a value that has no stable bytes."""


def is_record(value: object) -> bool:
    return hasattr(type(value), "__pydantic_extra__") or isinstance(value, (Mapping, SimpleNamespace))


def encodable(value: Any) -> object:
    if is_record(value):
        return sent_fields(value)
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    if hasattr(value, "__qualname__"):  # A function as a tool, or a class as a schema: code, which no turn edits.
        return [value.__qualname__, value.__doc__]
    raise TypeError("this value has no stable bytes")


def encoded(value: object) -> bytes:
    try:
        return _ENCODER.encode(value)
    except TypeError, UnicodeEncodeError:
        return _ENCODER.encode(_with_plain_text(value))


def _with_plain_text(value: object) -> object:
    """The encoder takes neither keys that are numbers, nor lone surrogates. A tool can return both."""
    if isinstance(value, dict):
        return {_with_plain_text(str(key)): _with_plain_text(held) for key, held in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_with_plain_text, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


_ENCODER = msgspec.msgpack.Encoder(enc_hook=encodable, order="deterministic")
