"""Read JSON and JSON Lines files."""

import json
import re
from itertools import islice
from pathlib import Path

import msgspec
from returns.result import Failure, Result, Success

from routefit_core import BadInput, Session, read_session

MAX_FILE_BYTES = 256 << 20
_BLANK = re.compile(r"[\s\ufeff]*")


def problem(path: Path, cause: object) -> BadInput:
    return BadInput(f"{str(path)!r}: {cause}")


def read_bytes(path: Path) -> Result[bytes, BadInput]:
    too_large = Failure(problem(path, f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB"))
    try:
        with path.open("rb") as file:
            if (size := path.stat().st_size) > MAX_FILE_BYTES:
                return too_large
            # A pipe has no size, so it is read a MiB at a time.
            data = (
                file.read()
                if size
                else b"".join(islice(iter(lambda: file.read(1 << 20), b""), (MAX_FILE_BYTES >> 20) + 1))
            )
    except OSError as error:
        return Failure(problem(path, error.strerror))
    return too_large if len(data) > MAX_FILE_BYTES else Success(data)


def text_in(path: Path, data: bytes) -> Result[str, BadInput]:
    try:
        return Success(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        return Failure(problem(path, f"byte {error.start:,} is not valid {error.encoding}; save the file as UTF-8"))


def parse(path: Path, data: bytes) -> Result[object, BadInput]:
    """Parse one JSON value, or a list of them if there are several."""
    try:
        return _one_or_all(path, msgspec.json.Decoder().decode_lines(data))
    except (msgspec.DecodeError, ValueError, RecursionError):
        # msgspec is the quick way. The standard parser defines what is accepted (half an emoji, NaN), and names the
        # line of an error.
        return text_in(path, data).bind(lambda text: _parse_text(path, text))


def _parse_text(path: Path, text: str) -> Result[object, BadInput]:
    decoder, position, values = json.JSONDecoder(), 0, []
    try:
        while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
            value, position = decoder.raw_decode(text, blank.end())
            values.append(value)
    except json.JSONDecodeError as error:
        return Failure(problem(path, f"not valid JSON: {error.msg}: line {error.lineno}, column {error.colno}"))
    except RecursionError:
        return Failure(problem(path, "the JSON is nested too deeply"))
    except ValueError:
        return Failure(problem(path, "a number has too many digits"))
    return _one_or_all(path, values)


def _one_or_all(path: Path, values: list[object]) -> Result[object, BadInput]:
    if not values:
        return Failure(problem(path, "the file is empty"))
    return Success(values[0] if len(values) == 1 else values)


def read_json(path: Path) -> Result[object, BadInput]:
    return read_bytes(path).bind(lambda data: parse(path, data))


def read_session_file(path: Path) -> Result[Session, BadInput]:
    """Read a session whose id is the file's name without its ending."""
    return read_json(path).bind(lambda stored: read_session(path.stem, stored).alt(lambda error: problem(path, error)))
