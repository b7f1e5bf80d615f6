"""Read cited sessions from a mapping, a folder or the user's function, and answer the session tool."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, TypeAlias

from attrs import evolve
from returns.result import Failure, Result

from routefit.runtime.effects import Blocking, Program, Together, is_cancellation, log
from routefit.services.files import read_from_folder
from routefit_core import BadInput, Ledger, Mention, Session, SourceFailed, read_session
from routefit_core.errors import quoted
from routefit_core.references.citing import has_cited
from routefit_core.references.search import read_arguments, search_history, search_session
from routefit_core.wire.prompts import Prompt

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


def read_and_log(source: SessionSource | None, mentions: Sequence[Mention]) -> Program[list[Result[Session, BadInput]]]:
    """A turn may go on without a session that can't be read, so each failure is logged."""
    results = yield from read_each(source, mentions)
    for result in results:
        if isinstance(result, Failure):
            log.warning("%s", str(result.failure()))
    return results


def run_session_tool(
    source: SessionSource | None, history: Prompt, ledger: Ledger, arguments: object, own_id: str | None = None
) -> Program[str]:
    """Whatever goes wrong is told to the model, which can try again."""
    asked = read_arguments(arguments)
    if isinstance(asked, Failure):
        return f"Error: {asked.failure()}."
    query = asked.unwrap()
    found: Result[str, BadInput]
    if query.session_id in ("", own_id):
        found = yield Blocking(partial(search_history, history), query)
    elif not has_cited(history, ledger.renderings, query.session_id):
        return f"Error: the user has not cited session {quoted(query.session_id)}. Omit session_id for this one."
    else:
        (session,) = yield from read_and_log(source, [Mention(query.session_id)])
        if isinstance(session, Failure):  # Its message can name a path.
            return f"Error: session {quoted(query.session_id)} can't be read."
        search = partial(search_session, query=query.query, start=query.start, offset=query.offset)
        found = yield Blocking(search, session.unwrap())
    return found.value_or(None) or f"Error: {found.failure()}."
