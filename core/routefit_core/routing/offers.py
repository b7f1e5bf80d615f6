"""What a turn needs when a framework walks its chain. ADR 0020 has the rules."""

from collections.abc import Iterable, Mapping

from attrs import evolve

from routefit_core.capacity import Capacity, Lookup, LookupFailed, Missing, Source
from routefit_core.fallback.estimates import scale_of
from routefit_core.fallback.evidence import advisory_capacity, capacity_now
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.policy import RoutingPolicy
from routefit_core.references.budget import BudgetPolicy
from routefit_core.references.placing import Placed
from routefit_core.references.staging import staged, unstaged
from routefit_core.routes import Route
from routefit_core.routing.actions import Paused
from routefit_core.routing.state import Round, State, Try
from routefit_core.routing.transitions import next_try
from routefit_core.wire.prompts import Prompt


def offer(state: State, route: Route, prompt: Prompt) -> State:
    """The framework is about to call this route, with the request as it has prepared it for that route."""
    if state.problem:
        return state
    turn, progress = state.turn, state.progress
    if route not in turn.chain:
        turn = evolve(turn, chain=(*turn.chain, route))
    if state.action == Paused(route):
        wanted, *others = progress.queue
        current = evolve(wanted, prompt=evolve(prompt, output_tokens=wanted.prompt.output_tokens))
    else:  # The framework has its own reason, such as a compaction, so earlier plans for this route are void.
        others = [one for one in progress.queue if one.route != route]
        current = Try(route, prompt, Round.ADJUSTED if progress.all_offered else Round.FIRST)
    return next_try(turn, evolve(progress, queue=(current, *others)))


def out_of_routes(state: State) -> State:
    """The framework is about to fail the turn. Have it offer a route that was put off, if one is left."""
    if state.problem:
        return state
    progress = evolve(state.progress, all_offered=True)
    if progress.queue:
        return State(state.turn, progress, Paused(progress.queue[0].route))
    return next_try(state.turn, progress)


def window_to_share(lookups: Mapping[Route, Lookup], ledger: Ledger, now: int, policy: RoutingPolicy) -> int | None:
    """The smallest of these routes' windows that a framework does not have from a catalog of its own."""
    known = [advisory_capacity(_or_missing(one), ledger.limit(route), now, policy) for route, one in lookups.items()]
    return min((one.limit_tokens for one in known if one and one.source is not Source.CATALOG), default=None)


def may_cut(routes: Iterable[Route], ledger: Ledger) -> bool:
    return any(scale_of(route, ledger.get(route)) for route in routes)


def staged_for(
    prompt: Prompt,
    lookups: Mapping[Route, Lookup],
    ledger: Ledger,
    now: int,
    budget: BudgetPolicy,
    policy: RoutingPolicy,
) -> tuple[Prompt, tuple[Placed, ...]]:
    """Shrink staged text to the most that any of these routes gets, so that a framework measures a true size."""
    guarded, largest = unstaged(prompt), tuple[Placed, ...]()
    for route, lookup in lookups.items():
        capacity = capacity_now(_or_missing(lookup), ledger.limit(route), now, policy)
        placed = guarded.rendered(capacity, budget, ledger.renderings).value_or(())
        largest = max(largest, placed, key=lambda blocks: sum(len(one.references.block) for one in blocks))
    return (staged(guarded.prompt, largest) if largest else prompt), largest


def _or_missing(lookup: Lookup) -> Capacity | Missing:
    return Missing.CAPACITY if isinstance(lookup, LookupFailed) else lookup
