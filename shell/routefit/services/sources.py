"""Read sessions from a mapping, a folder or the user's function, and list those of a folder.

No path outside a folder is opened, and no file is read past a limit. A file that can't be read raises `BadInput`.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader, BytesIO
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any
lazy from compression import zstd  # Few files need it.

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit.runtime.effects import Blocking, Program, Together, is_cancellation, log
from routefit_core import BadInput, ListedSession, Mention, Session, SourceFailed, read_session
from routefit_core._internal import (
    CODEX_INDEX,
    OtherTool,
    SessionFile,
    base_of,
    current_files,
    first_row,
    id_meant_by,
    inherited,
    matching,
    only_file,
    quoted,
    read_session_bytes,
    title_of,
    titles_in_index,
    value_of,
)

type SessionSource = Mapping[str, Any] | str | PathLike[str] | Callable[[str], Any]

MAX_FILE_BYTES = 256 << 20
_TOO_LARGE = f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
_READ_BYTES = 1 << 20
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
_GLANCE_BYTES = 1 << 16
_MOST_FILES_TRIED = 200


def expect_source(source: object) -> None:
    if not (source is None or callable(source) or isinstance(source, Mapping | str | PathLike)):
        raise BadInput(f"sessions must be a folder, a mapping or a function, not {type(source).__name__}")


def read_and_log(source: SessionSource | None, mentions: Sequence[Mention]) -> Program[list[Result[Session, BadInput]]]:
    """A turn may go on without a session that can't be read, so each failure is logged."""
    results = yield from read_each(source, mentions)
    for result in results:
        if isinstance(result, Failure):
            log.warning("%s", str(result.failure()))
    return results


def read_each(source: SessionSource | None, mentions: Sequence[Mention]) -> Program[list[Result[Session, BadInput]]]:
    """Read each session once, and concurrently under async."""
    if source is None:
        return [Failure(BadInput("sessions are cited, but no session source was given"))] * len(mentions)
    results: list[Result[Session, BadInput]] = yield Together([_read_one(source, mention) for mention in mentions])
    return results


def _read_one(source: SessionSource, mention: Mention) -> Program[Result[Session, BadInput]]:
    """Fetch one session and project it. Under async, neither blocks the event loop."""
    name = quoted(mention.session_id)
    try:
        if isinstance(source, Mapping):
            stored = source.get(mention.session_id)
        else:
            fetch = source if callable(source) else partial(_read_from_folder, source)
            stored = yield Blocking(fetch, mention.session_id)
    except BadInput as error:
        return Failure(error)
    except Exception as error:
        if is_cancellation(error):
            raise
        failure = SourceFailed(f"session {name} could not be read ({type(error).__name__})")
        failure.__cause__ = error
        return Failure(failure)
    if stored is None:
        return Failure(BadInput(f"there is no session {name}"))
    read: Result[Session, BadInput] = yield Blocking(partial(read_session, mention.session_id), stored)
    return read.map(lambda session: evolve(session, label=mention.label or session.label))


def list_sessions(
    folder: str | PathLike[str], words: str = "", *, cwd: str | PathLike[str] = "."
) -> Result[tuple[ListedSession, ...], BadInput]:
    """List what can be cited from a folder: the sessions of the workspace `cwd` first, and then the newest.

    With `words`, only those that have each word in their id, title or workspace.
    Only the ends of a file are read, unless they give no title.
    """
    try:
        root = _root(folder)
        titles = _indexed_titles(root)
        files = _session_files(root)
        found = [one for file in current_files(files) if (one := _listed(root, file, files, titles))]
        if not found:
            _refuse_other_tools(root)
    except BadInput as error:
        return Failure(error)
    return Success(matching(found, words, os.path.abspath(os.path.expanduser(cwd))))


def full_id(folder: str | PathLike[str], start: str) -> str:
    """For the command line only. A mention must name its session in full, so that it never comes to mean another."""
    return id_meant_by(start, _session_files(_root(folder)))


def _listed(root: Path, file: SessionFile, files: list[SessionFile], titles: dict[str, str]) -> ListedSession | None:
    try:
        with open(os.path.join(root, *file.parts), "rb") as opened:
            status = os.fstat(opened.fileno())
            is_plain = not _is_compressed(opened)
            head = _start_of_content(opened, _GLANCE_BYTES)
            tail = b""
            if is_plain and status.st_size > len(head):
                opened.seek(max(0, status.st_size - _GLANCE_BYTES))
                tail = opened.read(_GLANCE_BYTES)
        if file.is_subagent(head):
            return None
        session = file.glance(head, tail) or _read(root, file, files)
    except OSError, BadInput:
        return None
    title = title_of(session, titles.get(file.id, ""))
    return ListedSession(
        id=file.id, title=title, cwd=session.cwd, modified_at=status.st_mtime, mention=str(Mention(file.id, title))
    )


def _refuse_other_tools(root: Path) -> None:
    for parts in islice(_walk(root), _MOST_FILES_TRIED):
        try:
            read = read_session_bytes("", read_file(path := root.joinpath(*parts), Success))
        except BadInput:
            continue
        if isinstance(read, Failure) and isinstance(read.failure(), OtherTool):
            raise BadInput(f"{str(path)!r}: {read.failure()}")


def _read_from_folder(folder: str | PathLike[str], session_id: str) -> Session | None:
    """Read the session that has this id, or raise `BadInput`. A file at the top of the folder is preferred."""
    root = _root(folder)
    at_top = [name for ending in SessionFile.ENDINGS if (name := session_id + ending) == os.path.basename(name)]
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
        while base := base_of(first_row(content)):
            if (path := unread.pop(str(base.get("thread_id")), None)) is None:
                break
            content = read_file(path, partial(inherited, base)) + content
            if len(content) > MAX_FILE_BYTES:
                return Failure(BadInput(f"with its history, it is {_TOO_LARGE}"))
        return read_session_bytes(file.id, content, logs_only=file.is_nested)

    return read_file(root.joinpath(*file.parts), parse)


def _root(folder: str | PathLike[str]) -> Path:
    if not os.path.isdir(expanded := os.path.expanduser(folder)):
        raise BadInput(f"the session folder {os.fspath(folder)!r} does not exist")
    return Path(expanded).resolve()


def _is_file_in(root: Path, path: Path) -> bool:
    """Ids are typed by users, and links can lead anywhere."""
    return os.path.isfile(path) and path.resolve().is_relative_to(root)


def _session_files(root: Path) -> list[SessionFile]:
    return list(filter(None, map(SessionFile.at, _walk(root))))


def _walk(root: Path) -> Iterator[tuple[str, ...]]:
    """Links to folders are not followed, and a subfolder that can't be opened is passed over."""
    unvisited: list[tuple[str, ...]] = [()]
    while unvisited:
        parts = unvisited.pop()
        try:
            entries = list(os.scandir(os.path.join(root, *parts)))
        except OSError as error:
            if not parts:
                raise BadInput(f"{str(root)!r}: {error.strerror}") from None
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                unvisited.append((*parts, entry.name))
            elif entry.is_file(follow_symlinks=False) or _is_file_in(root, Path(entry)):
                yield (*parts, entry.name)


def _indexed_titles(root: Path) -> dict[str, str]:
    with suppress(BadInput):
        if _is_file_in(root, index := root / CODEX_INDEX):
            return read_file(index, titles_in_index)
    return {}


def read_file[T](path: Path, parse: Callable[[bytes], Result[T, BadInput]]) -> T:
    with naming(repr(str(path))), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise BadInput(f"the file is {_TOO_LARGE}")
        return value_of(parse(read_stream(file)))


def read_stream(file: BufferedReader) -> bytes:
    """Neither a pipe nor compressed content has a size that can be trusted, so reading stops past the limit."""
    content = _start_of_content(file, MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise BadInput(f"the content is {_TOO_LARGE}")
    return content


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Say which file a problem is in."""
    try:
        yield
    except (OSError, BadInput) as error:
        raise BadInput(f"{source}: {error.strerror if isinstance(error, OSError) else error}") from None


def _is_compressed(file: BufferedReader) -> bool:
    return file.peek().startswith(_ZSTANDARD_MAGIC)


def _start_of_content(file: BufferedReader, most_bytes: int) -> bytes:
    """Up to this much of the file itself, or of what it decompresses to."""
    content = zstd.ZstdFile(file) if _is_compressed(file) else file
    data = BytesIO()
    try:
        while piece := content.read1(min(_READ_BYTES, most_bytes - data.tell())):
            data.write(piece)
    except EOFError:
        pass  # A last frame that is still being written gives what it holds.
    except zstd.ZstdError as error:
        raise BadInput(f"the compressed data is damaged ({error})") from None
    return data.getvalue()
