"""The step function itself: which action follows which event."""

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, LookupFailed, Missing
from routefit_core.checks import is_count
from routefit_core.errors import BadInput, quoted
from routefit_core.fallback.evidence import stated_limit
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Failed, NoRoute, Served
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.references.citing import entering_position
from routefit_core.references.mentions import Mention, select_sources
from routefit_core.routes import Route
from routefit_core.routing.actions import Answered, Done, Event, Loaded, LookUp, Propagate, Raised, Read, Replied, Send
from routefit_core.routing.assessing import Retry, assess_answer, assess_refusal, with_smaller_references
from routefit_core.routing.judging import judge_route, limited
from routefit_core.routing.shaping import shape
from routefit_core.routing.state import Call, Progress, State, Try, Turn
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.replies import Answer, Bug, read_exception, read_response
from routefit_core.wire.requests import read_request


def begin(turn: Turn, ledger: Ledger) -> State:
    """Check a turn and start on its chain."""

    def start(prompt: Prompt) -> Result[State, BadInput]:
        queue = tuple(Try(route, prompt) for route in turn.chain)
        return _mentions(turn, prompt).map(lambda cited: _next_try(turn, Progress(ledger, (), queue, cited)))

    parsed = Success(turn.request) if isinstance(turn.request, Prompt) else read_request(turn.request)
    started = parsed.bind(start)
    return started.value_or(None) or State(turn, Progress(ledger), Done(Failure(started.failure())))


def step(state: State, event: Event) -> State:
    """Take what came of `state.action`, and give the next state."""
    turn, progress, action, notes = state.turn, state.progress, state.action, state.notes
    if isinstance(action, LookUp) and isinstance(event, LookupFailed):
        return _move_on(turn, progress, event)
    if isinstance(action, LookUp) and isinstance(event, (Capacity, Missing)):
        if progress.mentions and not progress.sessions:
            return State(turn, progress, Read(progress.mentions), event)
        return _consider(turn, progress, event)
    if isinstance(notes, Call) and isinstance(action, Send) and isinstance(event, (Answered, Raised, Replied)):
        return _replied(turn, progress, action, notes, _as_reply(event))
    if isinstance(notes, (Capacity, Missing)) and isinstance(event, Loaded):
        if isinstance(event.sessions, Failure):
            return State(turn, progress, Done(Failure(event.sessions.failure())))
        return _consider(turn, evolve(progress, sessions=event.sessions.unwrap()), notes)
    raise TypeError(f"{type(event).__name__} is no answer to {type(action).__name__}")


def _mentions(turn: Turn, prompt: Prompt) -> Result[tuple[Mention, ...], BadInput]:
    if not turn.chain:
        return Failure(BadInput("the chain has no route"))
    if turn.pin is not None and turn.pin not in turn.chain:
        named = turn.pin if isinstance(turn.pin, Route) else quoted(turn.pin)
        return Failure(BadInput(f"the request is pinned to {named}, which is not a Route of the chain"))
    if turn.summary_tokens is not None and turn.pin is None:
        return Failure(BadInput("a summary must be pinned to the route that holds its prefix"))
    if turn.summary_tokens is not None and not is_count(turn.summary_tokens):
        return Failure(BadInput(f"summary_tokens must be a positive whole number, not {quoted(turn.summary_tokens)}"))
    if not turn.cited:
        return Success(())
    if entering_position(prompt) is None:
        return Failure(
            BadInput("sessions are cited, but the request does not end in a user message without references")
        )
    return select_sources(turn.cited, max_sources=turn.budget.max_sources, own_id=turn.own_id)


def _as_reply(event: Answered | Raised | Replied) -> Replied:
    if isinstance(event, Answered):
        return Replied(read_response(event.response), event.response, event.committed)
    return Replied(read_exception(event.error), event.error) if isinstance(event, Raised) else event


def _next_try(turn: Turn, progress: Progress) -> State:
    if not progress.queue:
        return State(turn, progress, Done(Failure(NoRoute(progress.attempts))))
    route = progress.queue[0].route
    if turn.pin in (None, route):
        return State(turn, progress, LookUp(route))
    return _move_on(turn, progress, Verdict(route, Reason.NOT_PINNED))


def _move_on(turn: Turn, progress: Progress, attempt: Attempt, retry: Try | None = None) -> State:
    """A retry goes to the back of the queue, so it is made only once every route has had its turn."""
    queue = (*progress.queue[1:], *filter(None, [retry]))
    return _next_try(turn, evolve(progress, queue=queue, attempts=(*progress.attempts, attempt)))


def _consider(turn: Turn, progress: Progress, lookup: Capacity | Missing) -> State:
    current = progress.queue[0]
    evidence = progress.ledger.get(current.route)
    capacity = limited(lookup, stated_limit(evidence, turn.now, turn.policy))
    shaped = shape(turn, progress, capacity)
    if isinstance(shaped, Failure):
        if not turn.budget.needs_capacity:
            return State(turn, progress, Done(Failure(shaped.failure())))
        return _move_on(turn, progress, Verdict(current.route, Reason.NO_REFERENCE_ROOM))
    prompt, references = shaped.unwrap()
    verdict, call = judge_route(turn, progress.ledger, current.route, lookup, prompt)
    if not verdict.skip:
        return State(turn, progress, Send(current.route, prompt.dialect.request(prompt), references, verdict), call)
    # Smaller references help only if the evidence was about a request that had them.
    position = entering_position(current.prompt)
    had_them = evidence and position is not None and evidence.fingerprint.length > position
    retry = with_smaller_references(current, references, capacity) if had_them else None
    return _move_on(turn, progress, verdict, retry)


def _replied(turn: Turn, progress: Progress, sent: Send, call: Call, event: Replied) -> State:
    reply = event.reply
    if isinstance(reply, Bug):
        return State(turn, progress, Propagate(reply.error))
    if isinstance(reply, Answer):
        accept = assess_answer(turn, sent, call, reply)
        ledger = progress.ledger.record(accept.evidence) if accept.evidence else progress.ledger
        served = Served(
            sent.route,
            event.response,
            sent.request,
            sent.verdict,
            progress.attempts,
            sent.references,
            accept.reading,
            accept.rollover_due,
            accept.truncated,
        )
        return State(turn, Progress(ledger, progress.attempts, sessions=progress.sessions), Done(Success(served)))
    failed = Failed(sent.route, reply, event.response)
    if event.committed:  # The prompt was taken, so this is no evidence about it.
        return _move_on(turn, evolve(progress, queue=()), failed)
    assessed = assess_refusal(turn, progress.queue[0], sent, call, reply)
    if assessed.evidence:
        progress = evolve(progress, ledger=progress.ledger.record(assessed.evidence))
    return _move_on(turn, progress, failed, assessed.adjusted if isinstance(assessed, Retry) else None)
