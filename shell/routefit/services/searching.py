"""Answer the session tool: first from the history that the model was given, and then from a cited session."""

from functools import partial

from returns.result import Failure

from routefit.runtime.effects import Blocking, Program
from routefit.services.sources import SessionSource, read_and_log
from routefit_core import Mention, hosting, search_session
from routefit_core._internal import quoted


def answer_from_history(history: hosting.Prompt, query: hosting.ToolQuery, *, is_cited: bool) -> Program[str | None]:
    """`None` means that `answer_from_source` has the answer."""
    answer: str | None = yield Blocking(partial(hosting.answer_in, history, is_cited=is_cited), query)
    return answer


def answer_from_source(source: SessionSource | None, query: hosting.ToolQuery) -> Program[str]:
    (session,) = yield from read_and_log(source, [Mention(query.session_id)])
    if isinstance(session, Failure):  # Its message can name a path.
        return f"Error: session {quoted(query.session_id)} can't be read."
    search = partial(search_session, query=query.query, start=query.start, offset=query.offset)
    return hosting.as_told((yield Blocking(search, session.unwrap())))
