"""One way to look into provider data, whether it is JSON or an SDK's objects."""

from collections.abc import Mapping, Sequence
from typing import Any

_SCALARS = (str, bytes, int, float, list, tuple, type(None), type)


def fields(value: object) -> Mapping[str, Any]:
    """The named parts of a mapping or an object. Anything else has none."""
    if type(value) is dict:
        return value
    if isinstance(value, _SCALARS):
        return {}
    if (own := getattr(value, "__dict__", None)) is not None and hasattr(type(value), "model_fields"):
        extra = getattr(value, "__pydantic_extra__", None)
        return own | extra if extra else own  # type: ignore[no-any-return]
    if isinstance(value, Mapping):
        return value
    return own or {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}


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
