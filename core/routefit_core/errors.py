"""What a `Failure` holds. Each is an exception, so the traceback of a failed `unwrap()` shows the cause."""

from typing import TypeVar

from returns.result import Failure, Result

T = TypeVar("T")


class RoutefitError(Exception):
    """The base of every failure value."""


class BadInput(RoutefitError, ValueError):
    """The caller's data can't be used. The message names the cause."""


def value_of(result: Result[T, RoutefitError]) -> T:
    """Like `unwrap`, but raise the failure itself."""
    if isinstance(result, Failure):
        raise result.failure()
    return result.unwrap()


def quoted(value: object) -> str:
    """Show an outside value in a message: on one line, short, and with no control characters."""
    shown = repr(value[:80] if isinstance(value, str) else value)
    return shown if len(shown) <= 80 else shown[:77] + "..."
