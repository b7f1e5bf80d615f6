"""Where cited sessions come from: a mapping, a folder or the user's function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure, Result

from routefit.runtime.effects import Blocking, Program, Together, is_cancellation
from routefit.services.folders import read_from_folder
from routefit_core import BadInput, Mention, Session, SourceFailed, read_session
from routefit_core.errors import quoted

SessionSource: TypeAlias = Mapping[str, Any] | str | PathLike[str] | Callable[[str], Any]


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
            fetch = source if callable(source) else partial(read_from_folder, source)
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


def expect_source(source: object) -> None:
    if not (source is None or callable(source) or isinstance(source, Mapping | str | PathLike)):
        raise BadInput(f"sessions must be a folder, a mapping or a function, not {type(source).__name__}")
