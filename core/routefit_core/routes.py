"""A route, and the numbers that belong to one: its readings and its capacity. ADRs 0002 and 0010 have the rules."""

import re
from enum import StrEnum
from functools import cached_property

import xxhash
from attrs import evolve, field, frozen

from routefit_core.errors import Advises, BadInput, Remedy, RoutefitError, at_least, is_count, portable, quoted

UNNAMED = "unnamed"
"""The model of a framework's route that has no name. Nothing tells two apart, so they leave no evidence."""

# The second form of credentials is a password with a bare "/", "?" or "#": what follows its colon is no port.
_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*://)?(?:[^/?#]*@|[^/:@\[]*:(?!\d+(?:[/?#]|$)).*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*).*",
    re.DOTALL,
)


def _without_secrets(endpoint: object) -> str | None:
    """Routes are logged and stored, so a URL loses its credentials and query."""
    if endpoint is None:
        return None
    return _URL.sub(lambda url: f"{url['scheme'] or ''}{url['host']}".lower() + url["path"], str(endpoint)).rstrip("/")


@frozen(cache_hash=True)
class Route:
    """One model at one place. Two routes share nothing unless they are equal.

    >>> print(Route("local", "qwen3:8b", endpoint="http://me:secret@127.0.0.1:8080/v1/"))
    local/qwen3:8b at http://127.0.0.1:8080/v1
    >>> Route("openai", "gpt-5", endpoint="https://api.openai.com/v1/") == Route("openai", "gpt-5")
    True
    """

    provider: str
    model: str
    endpoint: str | None = field(default=None, converter=_without_secrets)

    def __attrs_post_init__(self) -> None:
        home = f"https://api.{self.provider}.com"
        if self.endpoint in ("", home, f"{home}/v1"):
            object.__setattr__(self, "endpoint", None)
        for name in (self.provider, self.model, self.endpoint or home):
            if not isinstance(name, str) or not name or not name.isprintable():
                raise BadInput(f"a route's provider, model and endpoint must be printable text, not {quoted(name)}")

    @cached_property
    def key(self) -> str:
        """What a ledger knows the route by. It shows none of the route's names."""
        return xxhash.xxh3_64_hexdigest(f"{self.provider}\n{self.model}\n{self.endpoint or ''}".encode())

    def __str__(self) -> str:
        return f"{self.provider}/{self.model}" + (f" at {self.endpoint}" if self.endpoint else "")


@frozen
class Reading:
    """The prompt tokens that a route counted. It says nothing about any other route."""

    route: Route
    tokens: int = field(validator=at_least(0))

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.route, Route):
            raise BadInput(f"a reading needs the Route that it was taken on, not {quoted(self.route)}")


class Source(StrEnum):
    """Where a capacity came from, strongest first."""

    REFUSAL = "refusal"
    DECLARED = "declared"
    SERVER = "server"
    OBSERVED = "observed"
    CATALOG = "catalog"


class Missing(StrEnum):
    """Why no capacity is known. None of these is an error."""

    ROUTE = "route"
    SERVICE = "service"
    ADAPTER = "adapter"
    CAPACITY = "capacity"

    def explain(self) -> str:
        return _WHY_MISSING[self]


_WHY_MISSING = {
    Missing.ROUTE: "no route was selected",
    Missing.SERVICE: "there is no capacity service",
    Missing.ADAPTER: "no capacity service knows this provider or endpoint",
    Missing.CAPACITY: "no capacity service knows this model's window",
}


@frozen
class Capacity:
    """A route's window, shared by input and output, with its separate input cap and vision where known."""

    window_tokens: int
    input_tokens: int | None = None
    vision: bool | None = None
    source: Source = field(default=Source.DECLARED, converter=Source)

    @property
    def limit_tokens(self) -> int:
        """The most that a prompt can take."""
        return min(self.window_tokens, self.input_tokens) if self.input_tokens else self.window_tokens

    @property
    def may_skip(self) -> bool:
        """Catalogs disagree too much to bar a route, and an observed window is only the most that was served."""
        return self.source not in (Source.CATALOG, Source.OBSERVED)


class LookupFailed(RoutefitError, Advises):
    """A capacity service raised, or gave an impossible value."""

    remedy = Remedy.CHECK_LOOKUP

    def __init__(self, cause: Exception, route: Route | None = None) -> None:
        super().__init__(cause, route)
        self.cause = self.__cause__ = cause
        self.route = route
        # Another program's message can quote a key, so only our own are shown.
        self._why = str(cause) if isinstance(cause, BadInput) else type(cause).__name__

    def __reduce__(self) -> tuple[object, ...]:
        return LookupFailed, (portable(self.cause), self.route), {"_why": self._why}

    def __str__(self) -> str:
        return (f"{self.route}: " if self.route else "") + f"the capacity lookup failed ({self._why})"

    def __repr__(self) -> str:
        return f"LookupFailed({str(self)!r})"


Lookup = Capacity | Missing | LookupFailed


def expect_lookup(value: object) -> None:
    """Raise `BadInput` for what is no lookup at all, such as a bare number."""
    if value is not None and not isinstance(value, Capacity | Missing | LookupFailed):
        raise BadInput(f"a window is given as a Capacity, not as {type(value).__name__}")


def checked(found: object, route: Route | None = None) -> Lookup:
    """Turn a service's value into a lookup. `None` is no capacity. An error or a non-positive window is a failure."""
    if isinstance(found, Capacity):
        if is_count(found.window_tokens) and (found.input_tokens is None or is_count(found.input_tokens)):
            return found
        wrong = found.input_tokens if is_count(found.window_tokens) else found.window_tokens
        return LookupFailed(BadInput(f"a window must be a positive whole number, not {quoted(wrong)}"), route)
    if isinstance(found, Missing | LookupFailed):
        return found
    if isinstance(found, Exception):
        return LookupFailed(found, route)
    if found is None:
        return Missing.CAPACITY
    return LookupFailed(BadInput(f"expected a Capacity or None, not {type(found).__name__}"), route)


def is_settled(lookup: Lookup) -> bool:
    """Say whether to stop asking services. A failure stops it too, so that a guess never hides one."""
    return lookup.may_skip if isinstance(lookup, Capacity) else isinstance(lookup, LookupFailed)


def stronger(earlier: Lookup, later: Lookup) -> Lookup:
    """Choose between two lookups: settled, then a catalog's, then the more exact absence."""
    if is_settled(earlier) or is_settled(later):
        return earlier if is_settled(earlier) else later
    if isinstance(earlier, Capacity) or (earlier is Missing.CAPACITY and isinstance(later, Missing)):
        return earlier
    return later


def with_stated_limit(capacity: Capacity | Missing, limit_tokens: int) -> Capacity:
    """Apply the limit that a refusal stated. It replaces a catalog's window, and only lowers any other."""
    if isinstance(capacity, Missing) or not capacity.may_skip:
        return Capacity(limit_tokens, source=Source.REFUSAL)
    if limit_tokens < capacity.limit_tokens:
        return evolve(capacity, window_tokens=limit_tokens, source=Source.REFUSAL)
    return capacity


def with_asked_window(capacity: Capacity | Missing, window_tokens: int) -> Capacity:
    """Apply the window that a request asks for. Only a smaller one that the host has declared outranks it."""
    if not isinstance(capacity, Capacity):
        return Capacity(window_tokens, source=Source.SERVER)
    is_less = capacity.source is Source.DECLARED and capacity.window_tokens < window_tokens
    return capacity if is_less else evolve(capacity, window_tokens=window_tokens, source=Source.SERVER)
