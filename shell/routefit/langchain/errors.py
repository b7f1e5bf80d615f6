"""The errors that LangChain sees when a route does not serve."""

from functools import cache

from langchain_core.exceptions import ContextOverflowError, LangChainException

from routefit_core import Attempt, Failed
from routefit_core.fallback.outcomes import explain


class RouteSkipped(ContextOverflowError):
    """The conversation is too long for a model, by that model's own earlier calls or by its spoilt answer."""


class RouteUnfit(LangChainException):
    """A model was passed over, for a reason that calls for no compaction."""


def error_for(attempt: Attempt) -> Exception:
    """A model's own error where it has one. Whatever compaction can cure is the framework's overflow error."""
    if not (isinstance(attempt, Failed) and isinstance(error := attempt.error, Exception)):
        return (RouteSkipped if attempt.needs_compaction else RouteUnfit)(explain(attempt))
    if not attempt.needs_compaction or isinstance(error, ContextOverflowError):
        return error
    return _as_an_overflow(error)


def _as_an_overflow(error: Exception) -> Exception:
    kind: type = type(error)
    overflow = _also_an_overflow(kind).__new__(_also_an_overflow(kind), *error.args)
    overflow.args, overflow.__cause__ = error.args, error
    vars(overflow).update(vars(error))
    return overflow


@cache
def _also_an_overflow(kind: type) -> type[Exception]:
    """As with LangChain's own errors, code that catches the SDK's class keeps working."""

    def reduce(overflow: Exception) -> tuple[object, ...]:
        return _as_an_overflow, (overflow.__cause__,)

    return type(kind.__name__, (kind, ContextOverflowError), {"__reduce__": reduce})
