"""Saved bytes in, JSON values out: JSON, JSON Lines and server-sent events."""

import codecs
import json
import re
from collections.abc import Iterator

from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput

_PIECE_BYTES = 1 << 18
_VALUE_START = re.compile(r"[^\s\ufeff]")
_LAST_WORD = re.compile(r"[\w.+\\-]*+\s*+\Z")
_SSE_DATA = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:["{]|\[\s*[{\]]|\Z)')
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"

# The C parser lets other threads run only when it calls Python. Without a hook, one large value stalls an event loop.
_DECODER = json.JSONDecoder(object_hook=lambda members: members)


def is_zstandard(first_bytes: bytes) -> bool:
    return first_bytes.startswith(_ZSTANDARD_MAGIC)


def json_values(data: bytes, *, is_log: bool = False) -> Iterator[object]:
    """Give each JSON value in turn, decoding a piece at a time, or raise `BadInput`.

    A log may still be being written, so a last line that stops in the middle of a row is left out.

    >>> list(json_values(b'{"a": 1}{"a": 2}\\n{"a": "thr', is_log=True))
    [{'a': 1}, {'a': 2}]
    """
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    text, bytes_read, lines_before, is_empty = "", 0, 0, True
    while bytes_read < len(data):
        piece = data[bytes_read : bytes_read + max(_PIECE_BYTES, 8 * len(text))]  # A long value is tried few times.
        bytes_read += len(piece)
        is_last, position = bytes_read == len(data), 0
        try:
            text += decoder.decode(piece, final=is_last and not is_log)
            while start := _VALUE_START.search(text, position):
                position = start.start()
                value, position = _DECODER.raw_decode(text, position)
                is_empty = False
                yield value
        except json.JSONDecodeError as error:
            may_stop_short = not is_last or (is_log and not is_empty and _is_one_row(text[position:]))
            if not (may_stop_short and _ran_out_of_text(error)):
                where = f"line {lines_before + error.lineno}, column {error.colno}"
                raise BadInput(f"not valid JSON: {error.msg}: {where}") from None
        except UnicodeDecodeError as error:
            raise _not_text(error, bytes_read) from None
        except RecursionError:
            raise BadInput("the JSON is nested too deeply") from None
        except ValueError:
            raise BadInput("a number has too many digits") from None
        lines_before += text.count("\n", 0, position)
        text = text[position:]
    if is_empty:
        raise BadInput("the file is empty")


def _ran_out_of_text(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or bool(_LAST_WORD.match(error.doc, error.pos))


def _is_one_row(text: str) -> bool:
    return text.startswith(("{", "[")) and "\n" not in text.rstrip()


def _not_text(error: UnicodeDecodeError, bytes_read: int) -> BadInput:
    position = bytes_read - len(error.object) + error.start
    return BadInput(f"byte {position:,} is not valid {error.encoding}; save the file as UTF-8")


def parse_json(data: bytes) -> Result[object, BadInput]:
    """Parse one JSON value, or a list of them if there are several.

    >>> parse_json(b'{"a": 1}\\n{"a": 2}').unwrap()
    [{'a': 1}, {'a': 2}]
    """
    try:
        values = list(json_values(data))
    except BadInput as error:
        return Failure(error)
    return Success(values[0] if len(values) == 1 else values)


def parse_body(data: bytes) -> Result[object, BadInput]:
    """Parse a saved HTTP body, which is JSON, JSON Lines, server-sent events or plain text."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        return Failure(_not_text(error, len(data)))
    text = "\n".join(_SSE_DATA.findall(text)) or text
    return parse_json(text.encode()) if _JSON_START.match(text) else Success(text)
