"""Read files and pipes, compressed or not, up to a limit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader, BytesIO
from os import fstat
from pathlib import Path
from typing import BinaryIO, TypeVar

from returns.result import Failure, Result, Success

from routefit_core import BadInput
from routefit_core.wire.documents import is_zstandard, parse_json

T = TypeVar("T")

MAX_FILE_BYTES = 256 << 20
_TOO_LARGE = f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB"


def problem(path: Path, cause: object) -> BadInput:
    return BadInput(f"{str(path)!r}: {cause}")


def read_file(path: Path, parse: Callable[[bytes], Result[T, BadInput]]) -> Result[T, BadInput]:
    """Parse a file's content. A failure names the file."""
    try:
        with path.open("rb") as file:
            if fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                return Failure(problem(path, f"the file is {_TOO_LARGE}"))
            data = read_stream(file)
    except OSError as error:
        return Failure(problem(path, error.strerror))
    return data.bind(parse).alt(lambda error: problem(path, error))


def read_json(path: Path) -> Result[object, BadInput]:
    return read_file(path, parse_json)


def read_stream(file: BufferedReader) -> Result[bytes, BadInput]:
    """Read a MiB at a time, because neither a pipe nor compressed content has a size that can be trusted."""
    data = BytesIO()
    try:
        with content_of(file) as content:
            while data.tell() <= MAX_FILE_BYTES and data.write(content.read(1 << 20)):
                pass
    except BadInput as error:
        return Failure(error)
    if data.tell() > MAX_FILE_BYTES:
        return Failure(BadInput(f"the content is {_TOO_LARGE}"))
    return Success(data.getvalue())


@contextmanager
def content_of(file: BufferedReader) -> Iterator[BinaryIO]:
    """The file itself, or what it decompresses to. A last frame that is still being written gives what it holds."""
    if not is_zstandard(file.peek()):
        yield file
        return
    import zstandard  # Few files need it.

    try:
        yield zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    except zstandard.ZstdError as error:
        raise BadInput(f"the compressed data is damaged ({error})") from None
