"""The two further transitions of a turn whose chain a framework walks. ADR 0020 has the rules."""

from attrs import evolve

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
