"""What the step function needs besides `step` when a framework walks the chain. ADR 0020 has the rules."""

from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve

from routefit_core.errors import BadInput
from routefit_core.fallback.evidence import Window, window_of
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Failed
from routefit_core.fallback.verdicts import RoutingPolicy
from routefit_core.references.block import Placed, render_citations
from routefit_core.references.budget import BudgetPolicy
from routefit_core.references.staging import staged, unstaged
from routefit_core.routes import Lookup, LookupFailed, Missing, Route, Source
from routefit_core.routing.actions import LookUp, Paused, Probe, Read, Send, State, Summarise
from routefit_core.routing.before_call import is_known_to_cut
from routefit_core.routing.state import Round, Try
from routefit_core.routing.transitions import move_on, next_try
from routefit_core.wire.prompts import Prompt, Request
from routefit_core.wire.replies import read_failure


def offer(state: State, route: Route, request: Request, *, is_open: bool = False, can_probe: bool = False) -> State:
    """The framework is about to call this route, with the request as it has prepared it for that route."""
    if isinstance(state.failure, BadInput):
        return state
    state = _after_any_deadline(state)
    progress = state.progress
    turn = evolve(
        state.turn,
        chain=tuple(dict.fromkeys((*state.turn.chain, route))),
        requests={**state.turn.requests, route: request},
        is_open=is_open,
        can_probe=state.turn.can_probe | {route} if can_probe else state.turn.can_probe,
    )
    queue = progress.queue
    if state.action != Paused(route):  # The framework has its own reason, so earlier plans for this route are void.
        current = Try(route, Round.ADJUSTED if progress.all_offered else Round.FIRST)
        queue = (current, *(one for one in queue if one.route != route))
    histories = {other: history for other, history in progress.histories.items() if other != route}
    return next_try(evolve(progress, turn=turn, queue=queue, histories=histories))


def out_of_routes(state: State) -> State:
    """The framework is about to fail the turn. Have it offer a route that was put off, if one is left."""
    if isinstance(state.failure, BadInput):
        return state
    progress = evolve(_after_any_deadline(state).progress, all_offered=True)
    return State(progress, Paused(progress.queue[0].route)) if progress.queue else next_try(progress)


def _after_any_deadline(state: State) -> State:
    """A framework's deadline cancels an attempt, which then reports nothing. So a try that is still in hand has failed.

    If routefit's own work took some of that time, the route gets one more try, without that work.
    """
    action = state.action
    if not isinstance(action, LookUp | Read | Send | Summarise | Probe):
        return state
    progress = state.progress
    current = progress.queue[0]
    route = current.route
    had_all_its_time = isinstance(action, Send) and not progress.summary_calls
    may_try_again = not had_all_its_time and route not in progress.timed_out
    again = evolve(current, round=max(current.round, Round.FAILING)) if may_try_again else None

    progress = evolve(progress, timed_out=progress.timed_out | {route})
    if isinstance(action, Probe):
        progress = evolve(progress, unprobed=progress.unprobed | {action.route})
    if isinstance(action, Summarise):  # It counts as cancelled, so the next summary waits.
        progress = evolve(progress, usual_pacing=None)
    timeout = TimeoutError()
    return move_on(progress, Failed(route, read_failure(timeout), timeout), again)


def gives_way(route: Route, state: State | None, *, offered: Sequence[Route], chain_length: int) -> bool:
    """Say whether a full model should fall back, in a run whose tool results the framework's compaction has taken.

    To compact again would take more of them, and the model might only fetch them again. So it gives way while a later
    model is left. `offered` has the routes that the framework has shown so far, of `chain_length` in all.
    """
    is_last = offered.index(route) + 1 >= chain_length
    all_were_tried = state is not None and state.progress.all_offered
    return not (is_last or all_were_tried)


def windows_of(lookups: Mapping[Route, Lookup], ledger: Ledger, now: int, policy: RoutingPolicy) -> list[Window]:
    known = {route: Missing.CAPACITY if isinstance(one, LookupFailed) else one for route, one in lookups.items()}
    return [window_of(lookup, ledger.limit(route), now, policy) for route, lookup in known.items()]


def window_to_share(windows: Iterable[Window]) -> int | None:
    """The smallest of these windows that a framework does not have from a catalog of its own."""
    known = [one.likely for one in windows if one.likely and one.likely.source is not Source.CATALOG]
    return min((one.limit_tokens for one in known), default=None)


def may_cut(routes: Iterable[Route], ledger: Ledger) -> bool:
    """Say whether one of these routes is known to cut a prompt that is too long, and not to refuse it."""
    return any(is_known_to_cut(route, ledger) for route in routes)


def staged_for(prompt: Prompt, windows: Iterable[Window], budget: BudgetPolicy) -> tuple[Prompt, tuple[Placed, ...]]:
    """Shrink staged text to the most that any of these routes gets, so that a framework measures a true size."""
    guarded = unstaged(prompt)
    citations = guarded.citations()
    for_each_route = [
        render_citations(citations, guarded.excerpts, one.current, budget).value_or(()) for one in windows
    ]
    largest = max(for_each_route, key=lambda blocks: sum(len(one.references.block) for one in blocks), default=())
    return (staged(guarded.prompt, largest) if largest else prompt), largest
