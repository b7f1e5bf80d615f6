"""Find and list the sessions in a folder, without ever leaving it."""

import os
from collections.abc import Iterator
from functools import partial
from os import PathLike
from pathlib import Path

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit.services.files import content_of, problem, read_file
from routefit_core import BadInput, ListedSession, Mention, Session
from routefit_core.errors import value_of
from routefit_core.sessions import listing
from routefit_core.sessions.logs.codex import titles_in_index
from routefit_core.sessions.naming import CODEX_INDEX, ENDINGS, SessionFile, current_files, only_file, session_file
from routefit_core.sessions.reading import read_session_bytes


def list_sessions(
    folder: str | PathLike[str], words: str = "", *, cwd: str | PathLike[str] = "."
) -> Result[tuple[ListedSession, ...], BadInput]:
    """List what can be cited from a folder: the sessions of the workspace `cwd` first, and then the newest.

    With `words`, only those that have each word in their id, title or workspace. Only the ends of a file are read.
    """
    try:
        root = _root(folder)
        titles = _indexed_titles(root)
        found = [_listed(root, file, titles) for file in current_files(_walk(root)) if not file.is_subagent]
    except BadInput as error:
        return Failure(error)
    return Success(listing.select(filter(None, found), words, os.path.abspath(os.path.expanduser(cwd))))


def read_from_folder(folder: str | PathLike[str], session_id: str) -> Session | None:
    """Read the session that has this id, or raise `BadInput`. A file at the top of the folder is preferred."""
    root = _root(folder)
    at_top = [name for ending in ENDINGS if (name := session_id + ending) == os.path.basename(name)]
    file = only_file(SessionFile(session_id, (name,)) for name in at_top if _is_file_in(root, root / name))
    file = file or only_file(one for one in _walk(root) if one.id == session_id)
    if file is None:
        return None
    parse = partial(read_session_bytes, session_id, logs_only=file.is_nested)
    session = value_of(read_file(root.joinpath(*file.parts), parse))
    return evolve(session, label=_indexed_titles(root).get(session_id) or session.label)


def _root(folder: str | PathLike[str]) -> Path:
    if not os.path.isdir(expanded := os.path.expanduser(folder)):
        raise BadInput(f"the session folder {os.fspath(folder)!r} does not exist")
    return Path(expanded).resolve()


def _is_file_in(root: Path, path: Path) -> bool:
    """Ids are typed by users, and links can lead anywhere."""
    return os.path.isfile(path) and path.resolve().is_relative_to(root)


def _walk(root: Path) -> Iterator[SessionFile]:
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
            elif (file := session_file((*parts, entry.name))) and (
                entry.is_file(follow_symlinks=False) or _is_file_in(root, Path(entry))
            ):
                yield file


def _indexed_titles(root: Path) -> dict[str, str]:
    index = root / CODEX_INDEX
    return read_file(index, titles_in_index).value_or({}) if _is_file_in(root, index) else {}


def _listed(root: Path, file: SessionFile, titles: dict[str, str]) -> ListedSession | None:
    try:
        with open(os.path.join(root, *file.parts), "rb") as opened, content_of(opened) as content:
            status, head, tail = os.fstat(opened.fileno()), content.read(listing.HEAD_BYTES), b""
            if content is opened and status.st_size > len(head):
                opened.seek(max(0, status.st_size - listing.TAIL_BYTES))
                tail = opened.read(listing.TAIL_BYTES)
    except (OSError, BadInput):
        return None
    if (session := listing.glance(file, head, tail)) is None:
        return None
    title = listing.one_line(titles.get(file.id, "")) or session.label
    return ListedSession(file.id, title, session.cwd, status.st_mtime, str(Mention(file.id, title)))
