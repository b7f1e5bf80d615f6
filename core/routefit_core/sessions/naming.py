"""What a file's place in a folder says about the session in it."""

import re
from collections.abc import Collection

from attrs import frozen

from routefit_core.errors import BadInput, quoted

CODEX_INDEX = "session_index.jsonl"
ENDINGS = (".json", ".jsonl", ".jsonl.zst", ".jsonl.zstd")

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_CODEX_NAME = re.compile(rf"rollout-.*?-({_UUID})(?:_({_UUID}))?")
_HARNESS_NAME = re.compile(r"session(?:\.v([0-9]{1,9}))?")
_HARNESS_ESCAPES = re.compile(r"(?:~[0-9A-F]{4})+")


@frozen
class SessionFile:
    """A file that may hold a session. `parts` is its path within the folder. A Codex undo starts a `page`."""

    id: str
    parts: tuple[str, ...]
    generation: int = 0
    page: str = ""

    @property
    def is_nested(self) -> bool:
        return len(self.parts) > 1


def without_ending(name: str) -> str | None:
    return next((name.removesuffix(ending) for ending in ENDINGS if name.endswith(ending)), None)


def session_file(parts: tuple[str, ...]) -> SessionFile | None:
    """Name the session in a file, if its name allows one. In subfolders, only a log can be one.

    >>> session_file(("--work-shop--", "plan~0020b", "session.v3.jsonl.zstd")).id
    'plan b'
    """
    stem, is_nested = without_ending(parts[-1]), len(parts) > 1
    if not stem or (is_nested and parts[-1].endswith(".json")):
        return None
    if rollout := _CODEX_NAME.fullmatch(stem):
        return SessionFile(rollout[1], parts, page=rollout[2] or "")
    if is_nested and (log := _HARNESS_NAME.fullmatch(stem)):
        return SessionFile(_HARNESS_ESCAPES.sub(_unescaped, parts[-2]), parts, int(log[1] or 0))
    return SessionFile(stem, parts)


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
