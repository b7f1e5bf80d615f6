"""Describe saved sessions from the two ends of their files, and put them in order."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from attrs import evolve, frozen

from routefit_core.errors import BadInput, value_of
from routefit_core.sessions.naming import SessionFile
from routefit_core.sessions.reading import LogFormat, log_format_of, read_session_bytes
from routefit_core.sessions.session import Session
from routefit_core.sessions.speech import Row
from routefit_core.wire.shapes import fields

HEAD_BYTES = 1 << 16
TAIL_BYTES = 1 << 16
_TITLE_CHARACTERS = 80
_MOST_LINES = 8
_USER_MARK = b'"user'
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@frozen
class ListedSession:
    """A session that can be cited by typing `mention`. `modified_at` is in seconds since the epoch."""

    id: str
    title: str | None
    cwd: str | None
    modified_at: float
    mention: str


def glance(file: SessionFile, head: bytes, tail: bytes) -> Session | None:
    """A session's label and `cwd`, as far as its first and last bytes show. `None` means that it can't be cited.

    Without a title of its own, a session is labelled by its first prompt.
    """
    try:
        # A pasted image can fill the head, and the last row can be half written.
        rows = chain.from_iterable(islice(_rows_with(b"{", end), _MOST_LINES) for end in (head, tail))
        if log_format := log_format_of(rows):
            session = _glance_at_log(log_format, _row_at(head, 0), head, tail)
        else:
            session = _glance_at_rows(file, head)
    except BadInput:
        return None
    return evolve(session, label=one_line(session.label or _first_prompt(session)))


def _glance_at_log(log_format: LogFormat, first_row: Row, head: bytes, tail: bytes) -> Session:
    """Give the format's own reader a log of a few rows: the first, one that may hold a prompt, and the titles."""
    titles = _last_rows_with(log_format.TITLE_MARK, tail) or _last_rows_with(log_format.TITLE_MARK, head)
    for row in chain(*(islice(_rows_with(_USER_MARK, end), _MOST_LINES) for end in (head, tail))):
        session = log_format.read("", [first_row, row, *titles])
        if session.messages or (session.label and session.cwd):
            return session
    return log_format.read("", [first_row, *titles])


def _glance_at_rows(file: SessionFile, head: bytes) -> Session:
    """Read the head as if it were the whole file. If one value fills it, nothing is known but the file's name."""
    try:
        return value_of(read_session_bytes(file.id, head, logs_only=file.is_nested))
    except BadInput:
        if file.is_nested or len(head) < HEAD_BYTES or _row_at(head, 0):
            raise
        return Session(file.id, ())


def _row_at(data: bytes, position: int) -> Row:
    """The row on the line that holds a position. A line that is cut off, or is no row, gives an empty one."""
    start, end = data.rfind(b"\n", 0, position) + 1, data.find(b"\n", position)
    try:
        return fields(json.loads(data[start : end if end >= 0 else None]))
    except (ValueError, RecursionError):
        return {}


def _rows_with(mark: bytes, data: bytes) -> Iterator[Row]:
    position = 0
    while position >= 0 and (position := data.find(mark, position)) >= 0:
        yield _row_at(data, position)
        position = data.find(b"\n", position)


def _last_rows_with(mark: bytes, data: bytes) -> list[Row]:
    rows: list[Row] = []
    position = len(data)
    while len(rows) < _MOST_LINES and (position := data.rfind(mark, 0, position)) >= 0:
        rows.insert(0, _row_at(data, position))
    return rows


def _first_prompt(session: Session) -> str:
    return next((one.text for one in session.messages if one.role == "user" and not one.checkpoint), "")


def one_line(title: str) -> str | None:
    """A title that is short, and safe to print."""
    line = " ".join(_CONTROLS.sub(" ", title.lstrip()[: 4 * _TITLE_CHARACTERS]).split())
    return (line if len(line) <= _TITLE_CHARACTERS else f"{line[: _TITLE_CHARACTERS - 3].rstrip()}...") or None


def select(sessions: Iterable[ListedSession], words: str, cwd: str) -> tuple[ListedSession, ...]:
    """The sessions with every word in their id, title or `cwd`: this workspace's first, and then the newest."""
    wanted = words.casefold().split()

    def matches(session: ListedSession) -> bool:
        searched = f"{session.id} {session.title or ''} {session.cwd or ''}".casefold()
        return all(word in searched for word in wanted)

    def rank(session: ListedSession) -> tuple[bool, float, str]:
        is_here = session.cwd is not None and session.cwd.rstrip("/\\") == cwd.rstrip("/\\")
        return not is_here, -session.modified_at, session.id

    return tuple(sorted(filter(matches, sessions), key=rank))
