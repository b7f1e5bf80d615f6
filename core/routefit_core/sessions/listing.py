"""Describe saved sessions from the two ends of their files, and put them in order."""

import re
from collections.abc import Iterable

from attrs import frozen

from routefit_core.sessions.naming import SessionFile
from routefit_core.sessions.reading import LOG_FORMATS, first_row, read_session_bytes
from routefit_core.sessions.session import Session
from routefit_core.wire.shapes import dig

HEAD_BYTES = 1 << 16
TAIL_BYTES = 1 << 16
_TITLE_CHARACTERS = 80
_BARE_COMMAND = re.compile(r"\s*+(?:/[\w:-]+\s*)?")  # Or nothing at all
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@frozen
class ListedSession:
    """A session that can be cited by typing `mention`. `modified_at` is in seconds since the epoch."""

    id: str
    title: str | None
    cwd: str | None
    modified_at: float
    mention: str


def is_subagent(file: SessionFile, head: bytes) -> bool:
    row = first_row(head)
    of_claude_code = file.id.startswith("agent-") and (file.is_nested or row.get("isSidechain"))
    of_codex = dig(row, "payload", "source", "subagent") or dig(row, "payload", "parent_thread_id")
    of_deepseek_harness = row.get("origin") == "subagent"
    return bool(of_claude_code or of_codex or of_deepseek_harness)


def glance(file: SessionFile, head: bytes, tail: bytes) -> Session | None:
    """Read a file's first rows, and the titles among its last. `None` means that it takes more to find a title."""
    if tail:
        titles = [line for line in tail.split(b"\n")[1:] if any(log.TITLE_MARK in line for log in LOG_FORMATS)]
        head = b"\n".join([head.rpartition(b"\n")[0], *titles])
    session = read_session_bytes(file.id, head, logs_only=file.is_nested).value_or(None)
    return session if session and not _BARE_COMMAND.fullmatch(title_of(session) or "") else None


def title_of(session: Session) -> str | None:
    """The session's own title, or else its first prompt. A bare command such as `/init` is the last resort."""
    prompts = [one.text for one in session.messages if one.role == "user" and not one.checkpoint]
    requests = [text for text in prompts if not _BARE_COMMAND.fullmatch(text)]
    return one_line(session.label or next(iter(requests or prompts), ""))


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
