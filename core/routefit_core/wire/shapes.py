"""Outside data: parse it, and look into it whatever its shape."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from returns.result import Failure, Result, Success, safe

from routefit_core.errors import BadInput

type Record = Mapping[str, Any]
_SCALARS = frozenset({str, bytes, int, float, bool, list, tuple, type(None)})
_PIECE_BYTES = 1 << 18
_VALUE_START = re.compile(r"[^\s\ufeff]")
_LAST_WORD = re.compile(r"[\w.+\\-]*+\s*+\Z")
_SSE_DATA = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:["{]|\[\s*[{\]]|\Z)')

# The C parser lets other threads run only when it calls Python. Without a hook, one large value stalls an event loop.
_DECODER = json.JSONDecoder(object_hook=lambda members: members)


def fields(value: Any) -> Record:
    """The named parts of a mapping or an object. Anything else has none."""
    if type(value) is dict:
        return value
    if type(value) in _SCALARS or isinstance(value, type):
        return {}
    if (extra := getattr(value, "__pydantic_extra__", False)) is not False:
        return value.__dict__ | extra if extra else value.__dict__  # type: ignore[no-any-return]
    if isinstance(value, Mapping):
        return value
    return getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in getattr(value, "__slots__", ())
    }


def sent_fields(value: object) -> dict[str, Any]:
    """An SDK's object has a `None` for every field that it does not send."""
    return {name: held for name, held in fields(value).items() if held is not None}


def entries(value: object) -> Sequence[Any]:
    """The members of a list. Anything else has none."""
    return value if isinstance(value, (list, tuple)) else ()


def text_of(value: object) -> str:
    """A string as it is. Anything else is empty, and so is safe to compare and to hash."""
    return value if isinstance(value, str) else ""


def dig(value: object, *path: str) -> Any:
    for name in path:
        if value is None:
            break
        value = fields(value).get(name)
    return value


def json_values(data: bytes, *, is_log: bool = False) -> Iterator[object]:
    """Give each JSON value in turn, decoding a piece at a time, or raise `BadInput`.

    A log may still be being written, so a last line that stops in the middle of a row is left out.

    >>> list(json_values(b'{"a": 1}{"a": 2}\\n{"a": "thr', is_log=True))
    [{'a': 1}, {'a': 2}]
    """
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    text = ""
    bytes_read = 0
    lines_before = 0
    is_empty = True
    while bytes_read < len(data):
        piece = data[bytes_read : bytes_read + max(_PIECE_BYTES, 8 * len(text))]  # A long value is tried few times.
        bytes_read += len(piece)
        is_last = bytes_read == len(data)
        position = 0
        try:
            text += decoder.decode(piece, final=is_last and not is_log)
            while start := _VALUE_START.search(text, position):
                position = start.start()
                value, position = _DECODER.raw_decode(text, position)
                is_empty = False
                yield value
        except json.JSONDecodeError as error:
            is_torn_log = is_log and is_last and not is_empty and _is_last_row(text[position:])
            if not (_ran_out_of_text(error) and (is_torn_log or not is_last)):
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


def _is_last_row(text: str) -> bool:
    return text.startswith(("{", "[")) and "\n" not in text.rstrip()


def _ran_out_of_text(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or _LAST_WORD.match(error.doc, error.pos) is not None


def _not_text(error: UnicodeDecodeError, bytes_read: int) -> BadInput:
    position = bytes_read - len(error.object) + error.start
    return BadInput(f"byte {position:,} is not valid {error.encoding}; save the file as UTF-8")


@safe((BadInput,))
def parse_json(data: bytes) -> object:
    """Parse one JSON value, or a list of them if there are several.

    >>> parse_json(b'{"a": 1}\\n{"a": 2}').unwrap()
    [{'a': 1}, {'a': 2}]
    """
    values = list(json_values(data))
    return values[0] if len(values) == 1 else values


def parse_body(data: bytes) -> Result[object, BadInput]:
    """Parse a saved HTTP body, which is JSON, JSON Lines, server-sent events or plain text."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        return Failure(_not_text(error, len(data)))
    text = "\n".join(_SSE_DATA.findall(text)) or text
    return parse_json(text.encode()) if _JSON_START.match(text) else Success(text)
