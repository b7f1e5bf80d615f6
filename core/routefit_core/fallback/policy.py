"""The settings of routing."""

from fractions import Fraction

from attrs import field, frozen

from routefit_core.capacity import Capacity
from routefit_core.checks import at_least, exact_share
from routefit_core.errors import BadInput
from routefit_core.routes import Reading


def _threshold(value: float | Fraction) -> Fraction:
    if not (threshold := exact_share("threshold", value)):
        raise BadInput("threshold must be more than 0")
    return threshold


@frozen(kw_only=True)
class RoutingPolicy:
    """How full a window may get, how long evidence counts, and the safety margin after a summary."""

    threshold: Fraction = field(default=Fraction("0.95"), converter=_threshold)
    evidence_seconds: int = field(default=3_600, validator=at_least(0))
    summary_margin_tokens: int = field(default=256, validator=at_least(0))

    def required_tokens(self, reading: Reading) -> int:
        """The window that a reading needs: its count over the threshold, rounded up."""
        return -(-reading.tokens * self.threshold.denominator // self.threshold.numerator)

    def is_past(self, reading: Reading, capacity: Capacity) -> bool:
        """The one test behind both the preflight and rollover."""
        return self.required_tokens(reading) > capacity.limit_tokens


DEFAULT_ROUTING = RoutingPolicy()
