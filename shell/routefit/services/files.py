"""Read JSON and JSON Lines files."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from returns.result import Failure, Result, Success

from routefit_core import BadInput, Session, read_session
from routefit_core.wire.documents import decode, parse_json

MAX_FILE_BYTES = 256 << 20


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


def read_json(path: Path, parse: Callable[[str], Result[object, BadInput]] = parse_json) -> Result[object, BadInput]:
    return read_bytes(path).bind(lambda data: decode(data).bind(parse).alt(lambda error: problem(path, error)))


def read_session_file(path: Path) -> Result[Session, BadInput]:
    """Read a session whose id is the file's name without its ending."""
    return read_json(path).bind(lambda stored: read_session(path.stem, stored).alt(lambda error: problem(path, error)))
