"""Saved bytes in, JSON values out: JSON, JSON Lines and server-sent events."""

import json
import re

from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput

_BLANK = re.compile(r"[\s\ufeff]*")
_SSE_DATA = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:["{]|\[\s*[{\]]|\Z)')


def decode(data: bytes) -> Result[str, BadInput]:
    """Decode bytes as the `json` module does."""
    try:
        return Success(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        return Failure(BadInput(f"byte {error.start:,} is not valid {error.encoding}; save the file as UTF-8"))


def parse_json(text: str) -> Result[object, BadInput]:
    """Parse one JSON value, or a list of them if there are several.

    >>> parse_json('{"a": 1}\\n{"a": 2}').unwrap()
    [{'a': 1}, {'a': 2}]
    """
    decoder, position, values = json.JSONDecoder(), 0, []
    try:
        while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
            value, position = decoder.raw_decode(text, blank.end())
            values.append(value)
    except json.JSONDecodeError as error:
        return Failure(BadInput(f"not valid JSON: {error.msg}: line {error.lineno}, column {error.colno}"))
    except RecursionError:
        return Failure(BadInput("the JSON is nested too deeply"))
    except ValueError:
        return Failure(BadInput("a number has too many digits"))
    if not values:
        return Failure(BadInput("the file is empty"))
    return Success(values[0] if len(values) == 1 else values)


def parse_body(text: str) -> Result[object, BadInput]:
    """Parse a saved HTTP body, which is JSON, JSON Lines, server-sent events or plain text."""
    text = "\n".join(_SSE_DATA.findall(text)) or text
    return parse_json(text) if _JSON_START.match(text) else Success(text)
