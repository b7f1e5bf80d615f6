"""The step function itself: which action follows which event."""

from operator import attrgetter

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, Lookup, LookupFailed, Missing, checked
from routefit_core.checks import is_count
from routefit_core.errors import BadInput, quoted
from routefit_core.fallback.evidence import capacity_now
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Failed, NoRoute
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.references.placing import excerpts_of, mentions_of
from routefit_core.routes import Route
from routefit_core.routing.actions import (
    Answered,
    Done,
    Event,
    Loaded,
    LookUp,
    Paused,
    Propagate,
    Raised,
    Read,
    Replied,
    Send,
)
from routefit_core.routing.assessing import Accept, Retry, assess
from routefit_core.routing.judging import LATER_ROUNDS, judge_route, prepare_call
from routefit_core.routing.learning import after_a_skip
from routefit_core.routing.shaping import citations_to_read, needs_window, shape
from routefit_core.routing.state import Call, Owner, Progress, Round, State, Try, Turn
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.replies import UNEXPLAINED, Bug, read_exception, read_response
from routefit_core.wire.requests import read_request


def begin(turn: Turn, ledger: Ledger) -> State:
    """Check a turn and start on its chain."""

    def start(prompt: Prompt) -> Result[State, BadInput]:
        if problem := _problem(turn):
            return Failure(problem)
        queue = tuple([Try(route, prompt) for route in turn.chain])
        return citations_to_read(turn, prompt, ledger).map(
            lambda cited: next_try(turn, Progress(ledger, (), queue, cited))
        )

    started = start(turn.request) if isinstance(turn.request, Prompt) else read_request(turn.request).bind(start)
    return started.value_or(None) or State(turn, Progress(ledger), Done(Failure(started.failure())))


def step(state: State, event: Event) -> State:
    """Take what came of `state.action`, and give the next state."""
    turn, progress, action, pending = state.turn, state.progress, state.action, state.pending
    if isinstance(action, LookUp) and isinstance(event, (Capacity, Missing, LookupFailed)):
        return _looked_up(turn, progress, checked(event, action.route))
    if isinstance(pending, Call) and isinstance(action, Send) and isinstance(event, (Answered, Raised, Replied)):
        return _replied(turn, progress, action, pending, as_replied(event))
    if isinstance(pending, (Capacity, Missing)) and isinstance(event, Loaded):
        excerpts = excerpts_of(progress.citations, event.sessions, progress.ledger.renderings)
        if isinstance(excerpts, Failure):
            return State(turn, progress, Done(excerpts))
        return _consider(turn, evolve(progress, excerpts=excerpts.unwrap()), pending)
    raise TypeError(f"{type(event).__name__} is no answer to {type(action).__name__}")


def as_replied(event: Answered | Raised | Replied) -> Replied:
    if isinstance(event, Answered):
        return Replied(read_response(event.response), event.response, event.committed)
    return Replied(read_exception(event.error), event.error) if isinstance(event, Raised) else event


def next_try(turn: Turn, progress: Progress) -> State:
    if progress.queue:
        route = progress.queue[0].route
        if turn.pin is None or turn.pin == route:
            return State(turn, progress, LookUp(route))
        return _move_on(turn, progress, Verdict(route, Reason.NOT_PINNED))
    if (cut := progress.cut) is None:
        failure = Propagate(progress.bug) if progress.bug else Done(Failure(NoRoute(progress.attempts)))
        return State(turn, progress, failure)
    others = tuple(one for one in progress.attempts if not (isinstance(one, Failed) and one.error is cut.response))
    return State(turn, progress, Done(Success(evolve(cut, attempts=others))))


def _problem(turn: Turn) -> BadInput | None:
    if not turn.chain:
        return BadInput("the chain has no route")
    if turn.pin is not None and turn.pin not in turn.chain:
        named = turn.pin if isinstance(turn.pin, Route) else quoted(turn.pin)
        return BadInput(f"the request is pinned to {named}, which is not a Route of the chain")
    if turn.summary_tokens is not None and turn.pin is None:
        return BadInput("a summary must be pinned to the route that holds its prefix")
    if turn.summary_tokens is not None and not is_count(turn.summary_tokens):
        return BadInput(f"summary_tokens must be a positive whole number, not {quoted(turn.summary_tokens)}")
    return None


def _looked_up(turn: Turn, progress: Progress, lookup: Lookup) -> State:
    if isinstance(lookup, LookupFailed):
        if needs_window(turn, progress):
            return _move_on(turn, progress, lookup)
        lookup = Missing.CAPACITY
    if progress.citations and progress.excerpts is None:
        return State(turn, progress, Read(mentions_of(progress.citations)), lookup)
    return _consider(turn, progress, lookup)


def _consider(turn: Turn, progress: Progress, lookup: Capacity | Missing) -> State:
    """Shape the request for the try in hand, and judge its route."""
    current, ledger = progress.queue[0], progress.ledger
    route = current.route
    shaped = shape(turn, progress, capacity_now(lookup, ledger.limit(route), turn.now, turn.policy))
    if isinstance(shaped, Failure):
        if not turn.budget.needs_capacity:
            return State(turn, progress, Done(Failure(shaped.failure())))
        return _move_on(turn, progress, Verdict(route, Reason.NO_REFERENCE_ROOM))
    prompt, placed = shaped.unwrap()
    call = prepare_call(ledger, route, lookup, prompt, placed)
    verdict = judge_route(turn, ledger, route, call)
    if later := LATER_ROUNDS.get(verdict.reason):
        if current.round is Round.FIRST and _another_goes_first(turn, progress, later):
            progress = evolve(progress, ledger=after_a_skip(ledger, route))
            return _move_on(
                turn, progress, verdict, evolve(current, round=later), _a_later_route_served_before(progress)
            )
        verdict = evolve(verdict, reason=Reason.LAST_RESORT)
    elif verdict.skip:
        return _move_on(turn, progress, verdict)
    references = placed[-1].references if placed else None
    return State(turn, progress, Send(route, prompt.dialect.request(prompt, route), references, verdict), call)


def _another_goes_first(turn: Turn, progress: Progress, later: Round) -> bool:
    if turn.owner is Owner.ROUTEFIT:
        return turn.pin is None and any(other.round <= later for other in progress.queue[1:])
    return turn.owner is Owner.FRAMEWORK or _a_later_route_served_before(progress)


def _a_later_route_served_before(progress: Progress) -> bool:
    """Under a framework that hides its chain, this is the only sign that a skip won't lose the turn."""
    evidence = progress.ledger.get(progress.queue[0].route)
    return progress.queue[0].round is Round.FIRST and evidence is not None and evidence.passed_over


def _move_on(
    turn: Turn, progress: Progress, attempt: Attempt, again: Try | None = None, followed: bool = False
) -> State:
    """Finish with the try in hand. A route that may serve after all waits in the queue, in its round."""
    queue = progress.queue[1:]
    if again:
        queue = tuple(sorted((*queue, again), key=attrgetter("round")))
    progress = evolve(progress, queue=queue, attempts=(*progress.attempts, attempt))
    if turn.owner is Owner.FRAMEWORK or (turn.owner is Owner.SILENT_FRAMEWORK and followed):
        return State(turn, progress, Paused())
    return next_try(turn, progress)


def _replied(turn: Turn, progress: Progress, sent: Send, call: Call, event: Replied) -> State:
    if isinstance(event.reply, Bug):
        return _after_a_bug(turn, progress, event.reply.error, event.committed)
    assessed = assess(turn, progress, sent, call, event, event.reply)
    if isinstance(assessed, Accept):
        progress = evolve(progress, ledger=assessed.ledger, queue=progress.queue[1:])
        return State(turn, progress, Done(Success(assessed.served)))
    fall_back, again = (assessed.fall_back, assessed.adjusted) if isinstance(assessed, Retry) else (assessed, None)
    if event.committed:  # The prompt was taken, so the error is no evidence about it.
        return next_try(turn, evolve(progress, queue=(), cut=None, attempts=(*progress.attempts, fall_back.failed)))
    # Of two cut answers the later route's is kept, unless that route was asked last for having cut before.
    is_better = fall_back.cut and (progress.cut is None or progress.queue[0].round is not Round.CUTTING)
    assessed_progress = evolve(progress, ledger=fall_back.ledger, cut=fall_back.cut if is_better else progress.cut)
    return _move_on(turn, assessed_progress, fall_back.failed, again, _a_later_route_served_before(progress))


def _after_a_bug(turn: Turn, progress: Progress, error: Exception, committed: bool) -> State:
    """Without routefit the chain would have stopped at an earlier route that serves, so ask those that were put off."""
    route = progress.queue[0].route
    earlier = turn.chain[: turn.chain.index(route)]
    waiting = tuple(one for one in progress.queue[1:] if one.route in earlier and one.round is not Round.ADJUSTED)
    if committed or not (waiting or progress.cut) or turn.owner is not Owner.ROUTEFIT:
        return State(turn, evolve(progress, queue=progress.queue[1:]), Propagate(error))
    attempts = (*progress.attempts, Failed(route, UNEXPLAINED, error))
    return next_try(turn, evolve(progress, queue=waiting, attempts=attempts, bug=error))
