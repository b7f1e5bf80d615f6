"""Read files and pipes up to a limit, and find the sessions in a folder without ever leaving it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader, BytesIO
from itertools import islice
from os import PathLike, fstat
from pathlib import Path
from typing import BinaryIO, TypeVar

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core import BadInput, ListedSession, Mention, Session
from routefit_core.errors import value_of
from routefit_core.sessions import codex, folders
from routefit_core.sessions.folders import CODEX_INDEX, ENDINGS, SessionFile, current_files, only_file, session_file
from routefit_core.sessions.reading import OtherTool, first_row, read_session_bytes
from routefit_core.wire.documents import is_zstandard, parse_json

T = TypeVar("T")

MAX_FILE_BYTES = 256 << 20
_TOO_LARGE = f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
_MOST_FILES_TRIED = 200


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


def list_sessions(
    folder: str | PathLike[str], words: str = "", *, cwd: str | PathLike[str] = "."
) -> Result[tuple[ListedSession, ...], BadInput]:
    """List what can be cited from a folder: the sessions of the workspace `cwd` first, and then the newest.

    With `words`, only those that have each word in their id, title or workspace.
    Only the ends of a file are read, unless they give no title.
    """
    try:
        root = _root(folder)
        titles, files = _indexed_titles(root), _session_files(root)
        found = [one for file in current_files(files) if (one := _listed(root, file, files, titles))]
        if not found:
            _refuse_other_tools(root)
    except BadInput as error:
        return Failure(error)
    return Success(folders.select(found, words, os.path.abspath(os.path.expanduser(cwd))))


def read_from_folder(folder: str | PathLike[str], session_id: str) -> Session | None:
    """Read the session that has this id, or raise `BadInput`. A file at the top of the folder is preferred."""
    root = _root(folder)
    at_top = [name for ending in ENDINGS if (name := session_id + ending) == os.path.basename(name)]
    file = only_file([SessionFile(session_id, (name,)) for name in at_top if _is_file_in(root, root / name)])
    files = [] if file else _session_files(root)
    file = file or only_file([one for one in files if one.id == session_id])
    if file is None:
        return None
    session = _read(root, file, files)
    return evolve(session, label=_indexed_titles(root).get(session_id) or session.label)


def _read(root: Path, file: SessionFile, files: list[SessionFile]) -> Session:
    """Read a file, after the Codex rollouts that it continues. Each is used once, so a cycle ends."""
    unread = {one.page or one.id: root.joinpath(*one.parts) for one in files if one != file}

    def parse(content: bytes) -> Result[Session, BadInput]:
        while (base := codex.base_of(first_row(content))) and (path := unread.pop(str(base.get("thread_id")), None)):
            content = value_of(read_file(path, partial(codex.inherited, base))) + content
            if len(content) > MAX_FILE_BYTES:
                return Failure(BadInput(f"with its history, it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB"))
        return read_session_bytes(file.id, content, logs_only=file.is_nested)

    return value_of(read_file(root.joinpath(*file.parts), parse))


def _refuse_other_tools(root: Path) -> None:
    for parts in islice(_walk(root), _MOST_FILES_TRIED):
        content = read_file(path := root.joinpath(*parts), Success).value_or(b"")
        if isinstance(read := read_session_bytes("", content), Failure) and isinstance(read.failure(), OtherTool):
            raise problem(path, read.failure())


def _root(folder: str | PathLike[str]) -> Path:
    if not os.path.isdir(expanded := os.path.expanduser(folder)):
        raise BadInput(f"the session folder {os.fspath(folder)!r} does not exist")
    return Path(expanded).resolve()


def _is_file_in(root: Path, path: Path) -> bool:
    """Ids are typed by users, and links can lead anywhere."""
    return os.path.isfile(path) and path.resolve().is_relative_to(root)


def _session_files(root: Path) -> list[SessionFile]:
    return list(filter(None, map(session_file, _walk(root))))


def _walk(root: Path) -> Iterator[tuple[str, ...]]:
    """Links to folders are not followed, and a subfolder that can't be opened is passed over."""
    folders: list[tuple[str, ...]] = [()]
    while folders:
        parts = folders.pop()
        try:
            entries = list(os.scandir(os.path.join(root, *parts)))
        except OSError as error:
            if not parts:
                raise problem(root, error.strerror) from None
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                folders.append((*parts, entry.name))
            elif entry.is_file(follow_symlinks=False) or _is_file_in(root, Path(entry)):
                yield (*parts, entry.name)


def _indexed_titles(root: Path) -> dict[str, str]:
    index = root / CODEX_INDEX
    return read_file(index, codex.titles_in_index).value_or({}) if _is_file_in(root, index) else {}


def _listed(root: Path, file: SessionFile, files: list[SessionFile], titles: dict[str, str]) -> ListedSession | None:
    try:
        with open(os.path.join(root, *file.parts), "rb") as opened, content_of(opened) as content:
            status, head, tail = os.fstat(opened.fileno()), content.read(folders.HEAD_BYTES), b""
            if content is opened and status.st_size > len(head):
                opened.seek(max(0, status.st_size - folders.TAIL_BYTES))
                tail = opened.read(folders.TAIL_BYTES)
        if folders.is_subagent(file, head):
            return None
        session = folders.glance(file, head, tail) or _read(root, file, files)
    except (OSError, BadInput):
        return None
    title = folders.one_line(titles.get(file.id, "")) or folders.title_of(session)
    return ListedSession(file.id, title, session.cwd, status.st_mtime, str(Mention(file.id, title)))
