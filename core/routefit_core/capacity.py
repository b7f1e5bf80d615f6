"""What a lookup can say about a route's window, and which answer wins."""

from enum import StrEnum
from typing import TypeAlias

from attrs import evolve, field, frozen

from routefit_core.errors import Advises, BadInput, Remedy, RoutefitError, is_count, portable, quoted
from routefit_core.routes import Route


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
    """A capacity service raised, or gave an impossible answer."""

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

    @property
    def remedy(self) -> Remedy:
        return Remedy.CHECK_LOOKUP


Lookup: TypeAlias = Capacity | Missing | LookupFailed


def checked(answer: object, route: Route | None = None) -> Lookup:
    """Turn a service's answer into a lookup. `None` is no capacity, and a non-positive window is a failure."""
    if isinstance(answer, Capacity):
        if is_count(answer.window_tokens) and (answer.input_tokens is None or is_count(answer.input_tokens)):
            return answer
        wrong = answer.input_tokens if is_count(answer.window_tokens) else answer.window_tokens
        return LookupFailed(BadInput(f"a window must be a positive whole number, not {quoted(wrong)}"), route)
    if isinstance(answer, Missing | LookupFailed):
        return answer
    if answer is None:
        return Missing.CAPACITY
    return LookupFailed(BadInput(f"expected a Capacity or None, not {type(answer).__name__}"), route)


def is_settled(lookup: Lookup) -> bool:
    """Say whether to stop asking services. A failure stops it too, so that a guess never hides one."""
    return lookup.may_skip if isinstance(lookup, Capacity) else isinstance(lookup, LookupFailed)


def stronger(earlier: Lookup, later: Lookup) -> Lookup:
    """Choose between two services' answers: settled, then a catalog's, then the more exact absence."""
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


def expect_lookup(value: object) -> None:
    """Raise `BadInput` for what is no answer about a window at all, such as a bare number."""
    if value is not None and not isinstance(value, Capacity | Missing | LookupFailed):
        raise BadInput(f"a window is given as a Capacity, not as {type(value).__name__}")
