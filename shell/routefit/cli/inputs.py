"""Read the sessions that a command line names: files, standard input, or a folder and ids in it."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import cast

from routefit.runtime.effects import run
from routefit.services.files import read_file, read_stream
from routefit.services.sources import read_each
from routefit_core import BadInput, Mention, Session
from routefit_core.errors import quoted, value_of
from routefit_core.sessions.naming import without_ending
from routefit_core.sessions.reading import read_session_bytes


def read_named_sessions(names: Sequence[str]) -> Sequence[Session]:
    if names and names[0] != "-" and os.path.isdir(os.path.expanduser(names[0])):
        return _from_folder(names[0], names[1:])
    by_id: dict[str, str] = {}
    for name in names:
        session_id = "stdin" if name == "-" else without_ending(Path(name).name) or Path(name).stem
        if os.path.realpath(first := by_id.setdefault(session_id, name)) != os.path.realpath(name):
            raise BadInput(f"{first!r} and {name!r} would both be session {quoted(session_id)}")
    return [_from_file(session_id, name) for session_id, name in by_id.items()]


def _from_folder(folder: str, ids: Sequence[str]) -> Sequence[Session]:
    if not ids:
        raise BadInput(f"{folder!r} is a folder: put a session's id after it (see routefit sessions)")
    return tuple(map(value_of, run(read_each(folder, [Mention(session_id) for session_id in dict.fromkeys(ids)]))))


def _from_file(session_id: str, name: str) -> Session:
    parse = partial(read_session_bytes, session_id)
    if name != "-":
        return value_of(read_file(Path(name), parse))
    if sys.stdin is None:
        raise BadInput("standard input is closed")
    read = read_stream(cast(BufferedReader, sys.stdin.buffer)).bind(parse)
    return value_of(read.alt(lambda error: BadInput(f"standard input: {error}")))
