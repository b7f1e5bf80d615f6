"""What a turn needs when a framework walks its chain. ADR 0020 has the rules."""

from collections.abc import Iterable, Mapping

from attrs import evolve

from routefit_core.capacity import Lookup, LookupFailed, Missing, Source
from routefit_core.errors import BadInput
from routefit_core.fallback.cuts import scale_of
from routefit_core.fallback.evidence import Window, window_of
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.verdicts import RoutingPolicy
from routefit_core.references.block import Placed
from routefit_core.references.budget import BudgetPolicy
from routefit_core.references.staging import staged, unstaged
from routefit_core.routes import Route
from routefit_core.routing.state import Paused, Round, State, Try
from routefit_core.routing.transitions import next_try
from routefit_core.wire.prompts import Prompt, Request


def offer(state: State, route: Route, request: Request, *, is_open: bool = False, can_probe: bool = False) -> State:
    """The framework is about to call this route, with the request as it has prepared it for that route."""
    if isinstance(state.failure, BadInput):
        return state
    progress, chain = state.progress, tuple(dict.fromkeys((*state.turn.chain, route)))
    turn = evolve(state.turn, chain=chain, requests={**state.turn.requests, route: request}, is_open=is_open)
    turn = evolve(turn, can_probe=turn.can_probe | {route}) if can_probe else turn
    queue = progress.queue
    if state.action != Paused(route):  # The framework has its own reason, so earlier plans for this route are void.
        current = Try(route, Round.ADJUSTED if progress.all_offered else Round.FIRST)
        queue = (current, *(one for one in queue if one.route != route))
    histories = {other: history for other, history in progress.histories.items() if other != route}
    return next_try(turn, evolve(progress, queue=queue, histories=histories))


def out_of_routes(state: State) -> State:
    """The framework is about to fail the turn. Have it offer a route that was put off, if one is left."""
    if isinstance(state.failure, BadInput):
        return state
    progress = evolve(state.progress, all_offered=True)
    if progress.queue:
        return State(state.turn, progress, Paused(progress.queue[0].route))
    return next_try(state.turn, progress)


def windows_of(lookups: Mapping[Route, Lookup], ledger: Ledger, now: int, policy: RoutingPolicy) -> list[Window]:
    known = {route: Missing.CAPACITY if isinstance(one, LookupFailed) else one for route, one in lookups.items()}
    return [window_of(lookup, ledger.limit(route), now, policy) for route, lookup in known.items()]


def window_to_share(windows: Iterable[Window]) -> int | None:
    """The smallest of these windows that a framework does not have from a catalog of its own."""
    known = [one.likely for one in windows if one.likely and one.likely.source is not Source.CATALOG]
    return min((one.limit_tokens for one in known), default=None)


def may_cut(routes: Iterable[Route], ledger: Ledger) -> bool:
    return any(scale_of(route, ledger.get(route), ledger.habits_of(route)) for route in routes)


def staged_for(
    prompt: Prompt, windows: Iterable[Window], ledger: Ledger, budget: BudgetPolicy
) -> tuple[Prompt, tuple[Placed, ...]]:
    """Shrink staged text to the most that any of these routes gets, so that a framework measures a true size."""
    guarded, largest = unstaged(prompt), tuple[Placed, ...]()
    for window in windows:
        placed = guarded.rendered(window.current, budget, ledger.renderings).value_or(())
        largest = max(largest, placed, key=lambda blocks: sum(len(one.references.block) for one in blocks))
    return (staged(guarded.prompt, largest) if largest else prompt), largest
