"""How many bytes each referenced session gets."""

from fractions import Fraction

from attrs import field, frozen, validators
from returns.result import Failure, Result, Success

from routefit_core.errors import at_least, exact_share, expect
from routefit_core.routes import Capacity, Lookup, LookupFailed, Missing, checked, expect_lookup

FLOOR_BYTES = 65_536
BYTES_PER_TOKEN = 4
FLOOR_SHARE = Fraction(3, 5)


def _fraction(value: float | Fraction) -> Fraction:
    return exact_share("fraction", value)


@frozen(kw_only=True)
class BudgetPolicy:
    """The window's share for each source, or an exact `max_bytes`, and how many sources a turn may cite."""

    fraction: Fraction = field(default=Fraction("0.2"), converter=_fraction)
    max_bytes: int | None = field(default=None, validator=validators.optional(at_least(1)))
    max_sources: int = field(default=3, validator=at_least(1))

    @property
    def needs_capacity(self) -> bool:
        return self.max_bytes is None


@frozen
class Explicit:
    """The policy's own `max_bytes`."""

    max_bytes: int

    def __str__(self) -> str:
        return f"{self.max_bytes:,} bytes a session (explicit)"


@frozen
class Scaled:
    """A share of the route's window."""

    max_bytes: int
    capacity: Capacity

    def __str__(self) -> str:
        return f"{self.max_bytes:,} bytes a session (scaled to the window)"


@frozen
class Floor:
    """The least that a source gets: because the window is small, or because of what is missing."""

    max_bytes: int
    capacity: Capacity | Missing

    def __str__(self) -> str:
        why = self.capacity.explain() if isinstance(self.capacity, Missing) else "the window's share is smaller"
        return f"{self.max_bytes:,} bytes a session (the floor: {why})"


Budget = Explicit | Scaled | Floor
DEFAULT_BUDGET = BudgetPolicy()


def reference_budget(lookup: Lookup, policy: BudgetPolicy = DEFAULT_BUDGET) -> Result[Budget, LookupFailed]:
    """Size one source's budget from what is known of the selected route.

    >>> reference_budget(Capacity(window_tokens=200_000)).unwrap().max_bytes
    160000
    >>> print(reference_budget(Missing.ROUTE).unwrap())
    65,536 bytes a session (the floor: no route was selected)
    """
    expect("policy", policy, BudgetPolicy)
    expect_lookup(lookup)
    if policy.max_bytes is not None:
        return Success(Explicit(policy.max_bytes))
    capacity = checked(lookup)
    if isinstance(capacity, LookupFailed):
        return Failure(capacity)
    if isinstance(capacity, Capacity):
        scaled_bytes = int(capacity.window_tokens * BYTES_PER_TOKEN * policy.fraction)
        if scaled_bytes >= FLOOR_BYTES:
            return Success(Scaled(scaled_bytes, capacity))
    return Success(Floor(FLOOR_BYTES, capacity))


def sendable_bytes(budget: Budget, sources: int) -> int:
    """Cap a budget for sending: floor-sized references together take at most 60% of a known window."""
    if isinstance(budget, Floor) and isinstance(budget.capacity, Capacity):
        return min(budget.max_bytes, budget.capacity.limit_tokens * BYTES_PER_TOKEN * FLOOR_SHARE // sources)
    return budget.max_bytes
