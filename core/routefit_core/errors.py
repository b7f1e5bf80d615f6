"""What a `Failure` holds. Each is an exception, so the traceback of a failed `unwrap()` shows the cause."""

import pickle
from collections.abc import Iterable
from typing import TypeVar

from returns.result import Failure, Result, Success

T = TypeVar("T")
E = TypeVar("E")


class RoutefitError(Exception):
    """The base of every failure value."""


class BadInput(RoutefitError, ValueError):
    """The caller's data can't be used. The message names the cause."""


class SourceFailed(BadInput):
    """A session source raised, as in a database outage. The session may well exist, so try again later."""


def value_of(result: Result[T, RoutefitError]) -> T:
    """Like `unwrap`, but raise the failure itself."""
    if isinstance(result, Failure):
        raise result.failure()
    return result.unwrap()


def collect(results: Iterable[Result[T, E]]) -> Result[tuple[T, ...], E]:
    """Every value, or the first failure."""
    values = []
    for result in results:
        if isinstance(result, Failure):
            return Failure(result.failure())
        values.append(result.unwrap())
    return Success(tuple(values))


def portable(error: T) -> T | Exception:
    """An outside error if it survives pickling, or else a stand-in that names its class. The SDKs' errors don't."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__} could not be copied")
    return error


def quoted(value: object) -> str:
    """Show an outside value in a message: on one line, short, and with no control characters."""
    shown = repr(value[:80] if isinstance(value, str) else value)
    return shown if len(shown) <= 80 else shown[:77] + "..."
