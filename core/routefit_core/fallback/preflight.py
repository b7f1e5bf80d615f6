"""The preflight, and the checks that share its threshold, for hosts that keep their own readings."""

from collections.abc import Iterable, Mapping

from attrs import frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, expect, is_count, quoted
from routefit_core.fallback.outcomes import NoRoute
from routefit_core.fallback.verdicts import DEFAULT_ROUTING, RoutingPolicy, Verdict, judge
from routefit_core.routes import Capacity, Lookup, Reading, Route, checked, expect_lookup


@frozen
class Plan:
    """A verdict for every route of the chain, in order."""

    verdicts: tuple[Verdict, ...]

    @property
    def routes(self) -> tuple[Route, ...]:
        """The routes to try."""
        return tuple(verdict.route for verdict in self.verdicts if not verdict.skip)


def preflight(
    chain: Iterable[Route],
    capacities: Mapping[Route, Lookup],
    readings: Iterable[Reading] = (),
    *,
    pin: Route | None = None,
    has_images: bool = False,
    policy: RoutingPolicy = DEFAULT_ROUTING,
) -> Result[Plan, NoRoute]:
    """Skip each route whose own latest reading needs more than its own known capacity.

    >>> small, large = Route("local", "small"), Route("hosted", "large")
    >>> windows = {small: Capacity(window_tokens=1_000)}
    >>> preflight([small, large], windows, [Reading(large, 900_000)]).unwrap().routes == (small, large)
    True
    >>> print(preflight([small, large], windows, [Reading(small, 951)]).unwrap().verdicts[0])
    local/small: skip, its own 951 tokens need a window of 1,002, and it has 1,000
    """
    _expect_numbers(capacities, policy)
    own = {expect("a reading", reading, Reading).route: reading for reading in readings}
    routes = [expect("a chain's member", route, Route) for route in chain]
    if pin is not None:
        expect("pin", pin, Route)
    return _plan(
        judge(route, checked(capacities.get(route)), own.get(route), policy, pin=pin, has_images=has_images)
        for route in routes
    )


def plan_summary(
    prefix: Reading, capacities: Mapping[Route, Lookup], summary_tokens: int, *, policy: RoutingPolicy = DEFAULT_ROUTING
) -> Result[Plan, NoRoute]:
    """Pin a cached-prefix summary to the route that measured the prefix, if it has room. An exact fit is a fit."""
    lookup = _own_lookup(prefix, capacities, policy)
    if not is_count(summary_tokens):
        raise BadInput(f"summary_tokens must be a positive whole number, not {quoted(summary_tokens)}")
    return _plan([judge(prefix.route, lookup, prefix, policy, summary_tokens=summary_tokens)])


def rollover_due(
    reading: Reading, capacities: Mapping[Route, Lookup], *, policy: RoutingPolicy = DEFAULT_ROUTING
) -> Result[bool, BadInput]:
    """Say whether a reading is past the preflight's threshold on its own route. A `Failure` if that can't be known."""
    return own_capacity(reading, capacities, policy).map(lambda capacity: policy.is_past(reading, capacity))


def _plan(verdicts: Iterable[Verdict]) -> Result[Plan, NoRoute]:
    plan = Plan(tuple(verdicts))
    return Success(plan) if plan.routes else Failure(NoRoute(plan.verdicts))


def own_capacity(
    reading: Reading, capacities: Mapping[Route, Lookup], policy: RoutingPolicy
) -> Result[Capacity, BadInput]:
    lookup = _own_lookup(reading, capacities, policy)
    if isinstance(lookup, Capacity):
        return Success(lookup)
    return Failure(BadInput(f"the window of {reading.route} is unknown"))


def _own_lookup(reading: Reading, capacities: Mapping[Route, Lookup], policy: RoutingPolicy) -> Lookup:
    _expect_numbers(capacities, policy)
    return checked(capacities.get(expect("a reading", reading, Reading).route))


def _expect_numbers(capacities: Mapping[Route, Lookup], policy: RoutingPolicy) -> None:
    """A value of the wrong class is a bug in the caller, so it is raised."""
    expect("policy", policy, RoutingPolicy)
    if not isinstance(capacities, Mapping):
        raise BadInput(f"capacities must be a mapping from Route to Capacity, not {type(capacities).__name__}")
    for route, lookup in capacities.items():
        expect("a key of capacities", route, Route)
        expect_lookup(lookup)
