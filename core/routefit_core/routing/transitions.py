"""The step function itself: which action follows which event. ADR 0015 has the rules.

next try -> LookUp -> Read, once -> consider -> Probe, for Ollama -> Send -> accept, or fall back -> next try
                                     |    ^
                                     Summarise, as often as a summary needs
"""

from operator import attrgetter
from typing import assert_never

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, Lookup, LookupFailed, Missing, checked, with_asked_window
from routefit_core.compaction.summaries import Summaries
from routefit_core.errors import BadInput, is_count, quoted
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Failed, MessageTooLong
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.references.block import excerpts_of, mentions_of
from routefit_core.routes import Route
from routefit_core.routing.after_call import SILENT_OVERFLOW, Accept, FallBack, after_a_skip, assess
from routefit_core.routing.before_call import (
    LATER_ROUNDS,
    citations_to_read,
    judge_route,
    needs_window,
    prepare_call,
    read_history,
    shape,
)
from routefit_core.routing.probing import after_probe, needs_probe, probe_for
from routefit_core.routing.retries import LEAST_OUTPUT_TOKENS, failure_of, next_view, plan_retry
from routefit_core.routing.state import (
    Answered,
    Call,
    Compacting,
    Done,
    Event,
    Fit,
    Loaded,
    LookUp,
    Mentions,
    Owner,
    Paused,
    Probe,
    Probed,
    Progress,
    Propagate,
    Raised,
    Read,
    Replied,
    Round,
    Send,
    Shaped,
    State,
    Summarise,
    Try,
    Turn,
    Writing,
)
from routefit_core.routing.summarising import after_summary_call, early_summary, next_summary_call, start_summary
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, read_exception, read_response, read_whole_stream
from routefit_core.wire.sizes import size_of

_NO_SUMMARIES = Summaries()
_PUT_OFF = (*LATER_ROUNDS.values(), Round.CUT_ANYWAY)


def begin(turn: Turn, ledger: Ledger, summaries: Summaries = _NO_SUMMARIES) -> State:
    """Check a turn and start on its chain."""
    if turn.compaction and turn.summary_tokens is not None:  # The host's own summary is sent as it is.
        turn = evolve(turn, compaction=None)
    started = _start(turn, ledger, summaries)
    if isinstance(started, Failure):
        return State(turn, Progress(ledger, summaries, Compacting(summaries)), Done(Failure(started.failure())))
    return next_try(turn, started.unwrap())


def step(state: State, event: Event) -> State:
    """Take what came of `state.action`, and give the next state."""
    turn, progress, action, writing = state.turn, state.progress, state.action, state.progress.compacting.writing
    if isinstance(action, LookUp) and isinstance(event, (Capacity, Missing, LookupFailed)):
        return _looked_up(turn, progress, action.route, checked(event, action.route))
    if isinstance(action, Send) and isinstance(event, (Answered, Raised, Replied)):
        return _replied(turn, progress, action, _as_replied(event))
    if isinstance(action, Summarise) and writing and isinstance(event, (Answered, Raised, Replied)):
        if isinstance(event, Answered) and isinstance(event.response, list):
            event = Replied(read_whole_stream(event.response), event.response)
        return _consider(turn, after_summary_call(turn, progress, writing, action, _as_replied(event)))
    if isinstance(action, Probe) and isinstance(event, Probed):
        return _probed(turn, *after_probe(turn, progress, action, event), action)
    if isinstance(action, Read) and isinstance(event, Loaded):
        excerpts = excerpts_of(progress.citations, event.sessions, progress.ledger.renderings)
        if isinstance(excerpts, Failure):
            return State(turn, progress, Done(excerpts))
        return _consider(turn, evolve(progress, excerpts=excerpts.unwrap()))
    raise TypeError(f"{type(event).__name__} is no answer to {type(action).__name__}")


def next_try(turn: Turn, progress: Progress) -> State:
    if not progress.queue:
        return _end(turn, progress)
    route = progress.queue[0].route
    if turn.pin is not None and turn.pin != route:
        return _move_on(turn, progress, Verdict(route, Reason.NOT_PINNED))
    if route not in progress.histories:
        history = read_history(turn, turn.requests[route])
        if isinstance(history, Failure):
            return State(turn, progress, Done(Failure(history.failure())))
        progress = evolve(progress, histories={**progress.histories, route: history.unwrap()})
    return State(turn, progress, LookUp(route))


def _start(turn: Turn, ledger: Ledger, summaries: Summaries) -> Result[Progress, BadInput]:
    read = read_history(turn, turn.request)
    if problem := read.failure() if isinstance(read, Failure) else _problem(turn):
        return Failure(problem)
    history = read.unwrap()
    histories = {route: history for route in turn.chain if route not in turn.requests}
    progress = Progress(ledger, summaries, Compacting(summaries), histories, tuple(map(Try, turn.chain)))
    if turn.mentions is not Mentions.READ and not turn.cited:
        return Success(progress)
    return citations_to_read(turn, progress, history.prompt).map(lambda cited: evolve(progress, citations=cited))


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


def _looked_up(turn: Turn, progress: Progress, route: Route, lookup: Lookup) -> State:
    if isinstance(lookup, LookupFailed):
        if route == progress.queue[0].route and needs_window(turn, progress, route):
            return _move_on(turn, progress, lookup)
        lookup = Missing.CAPACITY
    if route in progress.histories and (asked_tokens := progress.history(route).settings.window_tokens):
        lookup = with_asked_window(lookup, asked_tokens)
    progress = evolve(progress, lookups={**progress.lookups, route: lookup})
    if progress.citations and progress.excerpts is None:
        return State(turn, progress, Read(mentions_of(progress.citations)))
    return _consider(turn, progress)


def _consider(turn: Turn, progress: Progress) -> State:
    """Get the summary that the try in hand needs, and shape its request."""
    current, compacting = progress.queue[0], progress.compacting
    if compacting.writing:
        return _write(turn, progress, compacting.writing)
    if current.round is Round.CUT_ANYWAY and progress.cut:
        return _move_on(turn, progress, None)
    if current.shortening and (current.route, current.shortening.length) not in compacting.asked:
        return _consider(turn, start_summary(turn, progress, current.route, current.shortening.length))
    shaped = shape(turn, progress, current)
    if isinstance(shaped, Failure):
        if not turn.budget.needs_capacity:
            return State(turn, progress, Done(Failure(shaped.failure())))
        return _move_on(turn, progress, Verdict(current.route, Reason.NO_REFERENCE_ROOM))
    is_no_shorter = current.round in (Round.SUMMARISED, Round.SHORTENED) and (
        size_of(shaped.unwrap().view.prompt).weight_bytes >= compacting.too_many_bytes[current.route]
    )
    if current.shortening and is_no_shorter:
        again = next_view(turn, progress, current, current.shortening)
        if again and again.round is current.round:
            return _consider(turn, evolve(progress, queue=(again, *progress.queue[1:])))
        return _move_on(turn, progress, None, again)
    return _judge(turn, progress, shaped.unwrap())


def _judge(turn: Turn, progress: Progress, shaped: Shaped) -> State:
    """Send the request, unless its route is better asked later, or a summary goes first."""
    current, prompt = progress.queue[0], shaped.view.prompt
    route = current.route
    call = prepare_call(
        turn, progress, route, prompt.with_output(tokens) if (tokens := current.output_tokens) else prompt
    )
    verdict = judge_route(turn, progress.ledger, call)
    if not verdict.skip and (capped := _capped(turn, progress, call)):
        again = evolve(current, round=max(current.round, Round.ADJUSTED), output_tokens=capped.limit_tokens)
        return _move_on(turn, progress, capped, again)
    if later := LATER_ROUNDS.get(verdict.reason):
        if current.round is Round.FIRST and _another_goes_first(turn, progress, later):
            progress = evolve(progress, ledger=after_a_skip(progress.ledger, route))
            return _move_on(
                turn,
                progress,
                verdict,
                evolve(current, round=later, room_tokens=_room_tokens(call) if later is Round.CUTTING else 0),
            )
        verdict = evolve(verdict, reason=Reason.LAST_RESORT)
    elif verdict.skip:
        return _move_on(turn, progress, verdict)
    if current.round is Round.CUT_ANYWAY:
        return State(
            turn, progress, Send(evolve(call, fit=Fit.TOO_LONG), evolve(verdict, reason=Reason.LAST_RESORT), shaped)
        )
    sent = Send(call, verdict, shaped)
    if turn.compaction and not progress.compacting.asked and (early := early_summary(turn, progress, sent)):
        return State(turn, progress, early) if isinstance(early, LookUp) else _consider(turn, early)
    return _calling(turn, progress, sent)


def _calling(turn: Turn, progress: Progress, sent: Send | Summarise) -> State:
    return State(turn, progress, probe_for(turn, progress, sent) if needs_probe(turn, progress, sent.call) else sent)


def _probed(turn: Turn, progress: Progress, fit: Fit, probe: Probe) -> State:
    """A "no" is the route's own refusal. It would have answered without routefit, so it still may, last of all."""
    waiting, writing = probe.waiting, progress.compacting.writing
    call = evolve(prepare_call(turn, progress, probe.route, waiting.prompt), fit=fit)
    refused = Replied(SILENT_OVERFLOW, None)
    if isinstance(waiting, Send) and probe.reply:
        return _replied(turn, progress, evolve(waiting, call=call), probe.reply)
    if fit is Fit.UNKNOWN:
        return _consider(turn, progress)
    if fit is Fit.FITS:
        return State(turn, progress, evolve(waiting, call=call))
    if isinstance(waiting, Summarise):
        return _consider(turn, after_summary_call(turn, progress, writing, waiting, refused) if writing else progress)
    current, *others = progress.queue
    last = evolve(current, round=Round.CUT_ANYWAY, room_tokens=_room_tokens(call))
    others = [one for one in others if (one.route, one.round) != (last.route, last.round)]
    progress = evolve(progress, queue=(current, *sorted((*others, last), key=attrgetter("rank"))))
    return _replied(turn, progress, evolve(waiting, call=call), refused)


def _capped(turn: Turn, progress: Progress, call: Call) -> Verdict | None:
    """A route that has stated its output cap need not refuse more than that again."""
    cap_tokens = (
        progress.ledger.habits_of(call.route).output_cap_tokens(turn.now, turn.policy)
        if progress.ledger.habits
        else None
    )
    settings = call.prompt.settings
    if not cap_tokens or not settings.thinking_tokens + LEAST_OUTPUT_TOKENS <= cap_tokens < (
        settings.output_tokens or 0
    ):
        return None
    return (
        Verdict(call.route, Reason.OUTPUT_CAPPED, None, settings.output_tokens, cap_tokens)
        if turn.may_lower_output
        else None
    )


def _room_tokens(call: Call) -> int:
    return call.window.likely.limit_tokens if call.window.likely else 0


def _write(turn: Turn, progress: Progress, writing: Writing) -> State:
    """Go on with a summary. Once it is complete, a route that it wins back is asked first again."""
    progress, action = next_summary_call(turn, progress, writing)
    if action:
        return _calling(turn, progress, action)
    if writing.summary.is_complete and writing.route != progress.queue[0].route and turn.owner is Owner.ROUTEFIT:
        others = tuple(one for one in progress.queue if one.route != writing.route)
        progress = evolve(progress, queue=(Try(writing.route), *others))
    return _consider(turn, progress)


def _another_goes_first(turn: Turn, progress: Progress, later: Round) -> bool:
    if turn.owner is Owner.FRAMEWORK:
        return True
    return turn.pin is None and any(other.round <= later for other in progress.queue[1:])


def _move_on(turn: Turn, progress: Progress, attempt: Attempt | None, again: Try | None = None) -> State:
    """Finish with the try in hand. A route that may serve after all waits in the queue, in its round."""
    queue = progress.queue[1:]
    if again:
        queue = tuple(sorted((*queue, again), key=attrgetter("rank")))
    progress = evolve(progress, queue=queue, attempts=(*progress.attempts, attempt) if attempt else progress.attempts)
    return State(turn, progress, Paused()) if turn.owner is Owner.FRAMEWORK else next_try(turn, progress)


def _as_replied(event: Answered | Raised | Replied) -> Replied:
    if isinstance(event, Answered):
        return Replied(read_response(event.response), event.response, event.committed)
    return Replied(read_exception(event.error), event.error) if isinstance(event, Raised) else event


def _replied(turn: Turn, progress: Progress, sent: Send, event: Replied) -> State:
    if isinstance(event.reply, Bug):
        return _after_a_bug(turn, progress, event.reply.error, event.committed)
    if (
        isinstance(event.reply, Answer)
        and event.reply.is_from_ollama
        and not progress.ledger.habits_of(sent.route).is_ollama
    ):
        progress = evolve(progress, ledger=progress.ledger.with_habits(sent.route, turn.now, is_ollama=True))
        if sent.call.fit is Fit.UNKNOWN:  # Once it has been shown, a probe is too late.
            known = evolve(turn, can_probe=frozenset()) if event.committed else turn
            sent = evolve(sent, call=prepare_call(known, progress, sent.route, sent.prompt))
    assessed = assess(turn, progress, sent, event, event.reply)
    if sent.call.fit is Fit.UNASKED and isinstance(event.reply, Answer) and not event.committed:
        is_suspect = isinstance(assessed, FallBack) and assessed.cut
        if is_suspect or needs_probe(turn, progress, sent.call):
            return State(turn, progress, probe_for(turn, progress, sent, event))
    match assessed:
        case Accept(ledger, served):
            return State(turn, evolve(progress, ledger=ledger, queue=progress.queue[1:]), Done(Success(served)))
        case FallBack(_, failed, _) if event.committed:  # The prompt was taken, so the error is no evidence about it.
            return _end(turn, evolve(progress, queue=(), cut=None, attempts=(*progress.attempts, failed)))
        case FallBack(ledger, failed, cut):
            progress = evolve(
                progress,
                ledger=ledger,
                cut=max(filter(None, (cut, progress.cut)), key=attrgetter("wholeness"), default=None),
            )
            progress, again = plan_retry(turn, progress, sent, failed)
            return _move_on(turn, progress, failed, again)
        case _:
            assert_never(assessed)


def _after_a_bug(turn: Turn, progress: Progress, error: Exception, committed: bool) -> State:
    """Without routefit the chain would have stopped at an earlier route that serves, so ask those that were put off."""
    route = progress.queue[0].route
    earlier = turn.chain[: turn.chain.index(route)]
    waiting = tuple(one for one in progress.queue[1:] if one.route in earlier and one.round in _PUT_OFF)
    if committed or not (waiting or progress.cut) or turn.owner is not Owner.ROUTEFIT:
        return State(turn, evolve(progress, queue=progress.queue[1:]), Propagate(error))
    attempts = (*progress.attempts, Failed(route, UNEXPLAINED, error))
    return next_try(turn, evolve(progress, queue=waiting, attempts=attempts, bug=error))


def _end(turn: Turn, progress: Progress) -> State:
    """The queue is empty. An answer in hand is never traded for a failure."""
    if cut := progress.cut:
        others = tuple(one for one in progress.attempts if one is not cut.failed)
        return State(turn, progress, Done(Success(evolve(cut.served, attempts=others))))
    if progress.bug:
        return State(turn, progress, Propagate(progress.bug))
    failure = failure_of(turn, progress)
    was_a_guess = any(isinstance(one, Failed) and one.refusal.may_be_overflow for one in progress.attempts)
    if isinstance(failure, MessageTooLong) or (
        was_a_guess and not any(one.needs_compaction for one in progress.attempts)
    ):
        progress = evolve(progress, summaries=progress.compacting.before)  # The history's length was not the cause.
    return State(turn, progress, Done(Failure(failure)))
