"""Name the sessions in a folder by their files' places, and describe each from the two ends of its file."""

import re
from collections.abc import Collection, Iterable

from attrs import frozen

from routefit_core.errors import BadInput, quoted
from routefit_core.sessions.reading import LOG_FORMATS, first_row, read_session_bytes
from routefit_core.sessions.session import Session
from routefit_core.wire.shapes import dig

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_CODEX_NAME = re.compile(rf"rollout-.*?-({_UUID})(?:_({_UUID}))?")
_HARNESS_NAME = re.compile(r"session(?:\.v([0-9]{1,9}))?")
_HARNESS_ESCAPES = re.compile(r"(?:~[0-9A-F]{4})+")
_TITLE_CHARACTERS = 80
_BARE_COMMAND = re.compile(r"\s*+(?:/[\w:-]+\s*)?")  # Or nothing at all
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@frozen
class SessionFile:
    """A file that may hold a session. `parts` is its path within the folder. A Codex undo starts a `page`."""

    ENDINGS = (".json", ".jsonl", ".jsonl.zst", ".jsonl.zstd")

    id: str
    parts: tuple[str, ...]
    generation: int = 0
    page: str = ""

    @property
    def is_nested(self) -> bool:
        return len(self.parts) > 1

    @staticmethod
    def at(parts: tuple[str, ...]) -> SessionFile | None:
        """Name the session in a file, if its name allows one. In subfolders, only a log can be one.

        >>> SessionFile.at(("--work-shop--", "plan~0020b", "session.v3.jsonl.zstd")).id
        'plan b'
        """
        stem = without_ending(parts[-1])
        is_nested = len(parts) > 1
        if not stem or (is_nested and parts[-1].endswith(".json")):
            return None
        if rollout := _CODEX_NAME.fullmatch(stem):
            return SessionFile(rollout[1], parts, page=rollout[2] or "")
        if is_nested and (log := _HARNESS_NAME.fullmatch(stem)):
            return SessionFile(_HARNESS_ESCAPES.sub(_unescaped, parts[-2]), parts, int(log[1] or 0))
        return SessionFile(stem, parts)

    def is_subagent(self, head: bytes) -> bool:
        row = first_row(head)
        of_claude_code = self.id.startswith("agent-") and (self.is_nested or row.get("isSidechain"))
        of_codex = dig(row, "payload", "source", "subagent") or dig(row, "payload", "parent_thread_id")
        of_deepseek_harness = row.get("origin") == "subagent"
        return bool(of_claude_code or of_codex or of_deepseek_harness)

    def glance(self, head: bytes, tail: bytes) -> Session | None:
        """Read its first rows, and the titles among its last. `None` means that it takes more to find a title."""
        if tail:
            titles = [line for line in tail.split(b"\n")[1:] if any(log.TITLE_MARK in line for log in LOG_FORMATS)]
            head = b"\n".join([head.rpartition(b"\n")[0], *titles])
        session = read_session_bytes(self.id, head, logs_only=self.is_nested).value_or(None)
        return session if session and not _BARE_COMMAND.fullmatch(title_of(session) or "") else None


@frozen
class ListedSession:
    """A session that can be cited by typing `mention`. `modified_at` is in seconds since the epoch."""

    id: str
    title: str | None
    cwd: str | None
    modified_at: float
    mention: str


def without_ending(name: str) -> str | None:
    return next((name.removesuffix(ending) for ending in SessionFile.ENDINGS if name.endswith(ending)), None)


def _unescaped(escapes: re.Match[str]) -> str:
    return bytes.fromhex(escapes[0].replace("~", "")).decode("utf-16-be", "replace")


def current_files(files: Collection[SessionFile]) -> list[SessionFile]:
    """Leave out a log's older generations and pages, and a compressed copy that lies beside its plain log."""
    last_page = {file.id: file.page for file in sorted(files, key=lambda file: file.parts[-1]) if file.page}
    live = [file for file in files if file.page == last_page.get(file.id, "")]
    current: dict[tuple[object, ...], SessionFile] = {}
    for file in sorted(live, key=lambda file: (file.generation, file.parts[-1].endswith(".jsonl"), file.parts)):
        current[file.id, file.parts[:-1], file.parts[-1].endswith(".json")] = file
    return list(current.values())


def only_file(files: Collection[SessionFile]) -> SessionFile | None:
    """Choose among the files that have one id. Two that could be different sessions are `BadInput`."""
    found = current_files(files)
    if len(found) > 1:
        first, second = (repr("/".join(file.parts)) for file in found[:2])
        raise BadInput(f"session {quoted(found[0].id)} is in both {first} and {second}")
    return found[0] if found else None


def id_meant_by(start: str, files: Iterable[SessionFile]) -> str:
    """An id that is given in full, or else the only one that starts so. If none does, it is given back as it is."""
    ids = sorted({file.id for file in files if start and file.id.startswith(start)})
    if start in ids or not ids:
        return start
    if len(ids) > 1:
        first, second = map(quoted, ids[:2])
        raise BadInput(f"{len(ids):,} sessions' ids start with {quoted(start)}, such as {first} and {second}")
    return ids[0]


def title_of(session: Session, indexed: str = "") -> str | None:
    """Its title in an index, its own, or its first prompt. A bare command such as `/init` is the last resort."""
    prompts = [one.text for one in session.messages if one.role == "user" and not one.checkpoint]
    requests = [text for text in prompts if not _BARE_COMMAND.fullmatch(text)]
    return _one_line(indexed) or _one_line(session.label or next(iter(requests or prompts), ""))


def _one_line(title: str) -> str | None:
    """A title that is short, and safe to print."""
    line = " ".join(_CONTROLS.sub(" ", title.lstrip()[: 4 * _TITLE_CHARACTERS]).split())
    return (line if len(line) <= _TITLE_CHARACTERS else f"{line[: _TITLE_CHARACTERS - 3].rstrip()}...") or None


def matching(sessions: Iterable[ListedSession], words: str, cwd: str) -> tuple[ListedSession, ...]:
    """The sessions with every word in their id, title or `cwd`: this workspace's first, and then the newest."""
    wanted = words.casefold().split()

    def matches(session: ListedSession) -> bool:
        searched = f"{session.id} {session.title or ''} {session.cwd or ''}".casefold()
        return all(word in searched for word in wanted)

    def rank(session: ListedSession) -> tuple[bool, float, str]:
        is_here = session.cwd is not None and session.cwd.rstrip("/\\") == cwd.rstrip("/\\")
        return not is_here, -session.modified_at, session.id

    return tuple(sorted(filter(matches, sessions), key=rank))
