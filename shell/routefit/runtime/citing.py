"""Read cited sessions: for a routing turn, for an agent's input guards, and for the session tool."""

from collections.abc import Sequence
from functools import partial

from returns.result import Failure, Result

from routefit.runtime.effects import Blocking, Program
from routefit.services.logs import log
from routefit.services.sources import SessionSource, read_each
from routefit_core import BadInput, Ledger, Mention, Session
from routefit_core.errors import quoted
from routefit_core.references.citing import has_cited
from routefit_core.references.search import read_arguments, search_history, search_session
from routefit_core.wire.prompts import Prompt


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
