"""What a `Failure` holds, what would cure it, and the checks of what callers give us.

Each failure is an exception, so the traceback of a failed `unwrap()` shows the cause.
"""

import pickle
from collections.abc import Callable, Iterable
from enum import Enum
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeGuard

from returns.result import Failure, Result, Success

MAX_COUNT = 2**53


class RoutefitError(Exception):
    """The base of every failure value."""


class BadInput(RoutefitError, ValueError):
    """The caller's data can't be used. The message names the cause."""


class SourceFailed(BadInput):
    """A session source raised, as in a database outage. The session may well exist, so try again later."""


class Remedy(Enum):
    """What would let a route serve. Each value is the advice that a user reads."""

    COMPACT = "Compact the conversation or roll over to a new one."
    COMPACT_OR_LESS_OUTPUT = f"{COMPACT} Or ask for fewer output tokens."
    LESS_OUTPUT = "Ask for fewer output tokens."
    SHORTER_SUMMARY = "Ask for a shorter summary, or summarise on another route."
    FEWER_SESSIONS = "Cite fewer sessions."
    SMALLER_ATTACHMENTS = "Send smaller attachments."
    DROP_PIN = "Drop the pin to use it."
    DROP_IMAGES = "Remove the images to use it."
    WAIT = "Wait, or raise the quota."
    CHECK_SERVER = "Check the server, the key and the request; this attempt's `error` has the details."
    CHECK_LOOKUP = "Check its capacity service, or declare its window."
    DECLARE_WINDOW = "Declare its window, or shorten the conversation."


class Advises:
    """The base of each record of a route that did not serve."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def remedy(self) -> Remedy | None: ...

    @property
    def needs_compaction(self) -> bool:
        return self.remedy in (Remedy.COMPACT, Remedy.COMPACT_OR_LESS_OUTPUT)

    @property
    def advice(self) -> str:
        """The remedy as a sentence."""
        return self.remedy.value if self.remedy else ""


def value_of[T](result: Result[T, RoutefitError]) -> T:
    """Like `unwrap`, but raise the failure itself."""
    if isinstance(result, Failure):
        raise result.failure()
    return result.unwrap()


def collect[T, E](results: Iterable[Result[T, E]]) -> Result[tuple[T, ...], E]:
    """Every value, or the first failure."""
    values = []
    for result in results:
        if isinstance(result, Failure):
            return Failure(result.failure())
        values.append(result.unwrap())
    return Success(tuple(values))


def portable[T](error: T) -> T | Exception:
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


def is_count(value: object) -> TypeGuard[int]:
    """Say whether this is a positive whole number that JSON holds exactly. `True` is not."""
    return type(value) is int and 0 < value <= MAX_COUNT


def as_number(value: object) -> object:
    """Read 8000.0 and "8000" as 8000, which is how some encoders write it. Leave anything else as it is."""
    if type(value) is float and value.is_integer():
        return int(value)
    return int(value) if type(value) is str and len(value) < 16 and value.isdecimal() else value


def at_least(minimum: int) -> Callable[[object, Any, Any], None]:
    """Make an attrs validator for whole numbers."""

    def validate(_: object, attribute: Any, value: object) -> None:
        if type(value) is not int or value < minimum:
            raise BadInput(f"{attribute.name} must be a whole number of at least {minimum}, not {quoted(value)}")

    return validate


def exact_share(name: str, value: object) -> Fraction:
    """Read a number from 0 to 1 as it was written: 0.29 is 29/100."""
    if isinstance(value, bool) or not isinstance(value, int | float | Fraction) or not 0 <= value <= 1:
        raise BadInput(f"{name} must be a number from 0 to 1, not {quoted(value)}")
    return Fraction(str(value))


def expect[T](name: str, value: object, kind: type[T]) -> T:
    """Give back a value of the right class, or raise `BadInput`."""
    if not isinstance(value, kind):
        raise BadInput(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value
