"""One way to look into provider data, whether it is JSON or an SDK's objects."""

from collections.abc import Mapping, Sequence
from typing import Any

_SCALARS = frozenset({str, bytes, int, float, bool, list, tuple, type(None)})


def fields(value: Any) -> Mapping[str, Any]:
    """The named parts of a mapping or an object. Anything else has none."""
    if type(value) is dict:
        return value
    if type(value) in _SCALARS or isinstance(value, type):
        return {}
    if (extra := getattr(value, "__pydantic_extra__", False)) is not False:
        return value.__dict__ | extra if extra else value.__dict__  # type: ignore[no-any-return]
    if isinstance(value, Mapping):
        return value
    return getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in getattr(value, "__slots__", ())
    }


def entries(value: object) -> Sequence[Any]:
    """The members of a list. Anything else has none."""
    return value if isinstance(value, (list, tuple)) else ()


def text_of(value: object) -> str:
    """A string as it is. Anything else is empty, and so is safe to compare and to hash."""
    return value if isinstance(value, str) else ""


def dig(value: object, *path: str) -> Any:
    for name in path:
        if value is None:
            break
        value = fields(value).get(name)
    return value
