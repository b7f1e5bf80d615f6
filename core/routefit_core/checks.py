"""Checks and exact conversions for the values that callers give us."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeGuard, TypeVar

from routefit_core.errors import BadInput, quoted

T = TypeVar("T")

MAX_COUNT = 2**53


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


def expect(name: str, value: object, kind: type[T]) -> T:
    """Give back a value of the right class, or raise `BadInput`."""
    if not isinstance(value, kind):
        raise BadInput(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def expect_count(name: str, value: object) -> None:
    if not is_count(value):
        raise BadInput(f"{name} must be a positive whole number, not {quoted(value)}")
