"""The step function itself: which action follows which event. ADR 0015 has the rules.

The first try of a queue is in hand. Its route is looked up, and any cited sessions are read. Its request is shaped,
which may take `Summarise` calls, and is judged. It is then sent, after a `Probe` if the route is Ollama. An accepted
reply ends the turn. Otherwise the route may join the queue again, in a later round, and the next try begins.

If a framework walks the chain, `offer` and `out_of_routes` take the place of the queue (ADR 0020).
"""

from collections.abc import Iterable, Mapping
from typing import assert_never

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.compaction.boundaries import boundaries_of
from routefit_core.compaction.summaries import Summaries
from routefit_core.errors import BadInput, is_count, quoted
from routefit_core.fallback.cuts import scale_of
from routefit_core.fallback.evidence import Draft, Window, window_of
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Failed, MessageTooLong, NoRoute, Served, Spoilt
from routefit_core.fallback.verdicts import Reason, RoutingPolicy, Verdict
from routefit_core.references.block import Placed, excerpts_of, mentions_of, render_citations
from routefit_core.references.budget import BudgetPolicy
from routefit_core.references.staging import Unstaged, staged, unstaged
from routefit_core.routes import Capacity, Lookup, LookupFailed, Missing, Route, Source, checked, with_asked_window
from routefit_core.routing import before_call, keeping, retries, summarising, summary_timing, withholding
from routefit_core.routing.actions import (
    Done,
    LookUp,
    Paused,
    Probe,
    Propagate,
    Read,
    Send,
    State,
    Summarise,
    Summarised,
)
from routefit_core.routing.after_call import SILENT_OVERFLOW, after_a_skip, assess
from routefit_core.routing.events import Answered, Event, Loaded, Probed, Raised, Replied
from routefit_core.routing.state import Fit, Mentions, Owner, Progress, Round, Shaped, Try, Turn, Writing
from routefit_core.wire.digests import size_of
from routefit_core.wire.editing import user_message
from routefit_core.wire.messages import Speaker
from routefit_core.wire.ollama import mark_for, with_mark
from routefit_core.wire.prompts import Prompt, Request, read_request
from routefit_core.wire.refusals import read_error
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, read_response, read_whole_stream

_NO_SUMMARIES = Summaries()
_LATER_ROUNDS = {
    Reason.TOO_FULL: Round.NEARLY_FULL,
    Reason.KEEPS_FAILING: Round.FAILING,
    Reason.REFUSED_BEFORE: Round.REFUSED,
    Reason.OUTGROWN: Round.REFUSED,
    Reason.CUT_BEFORE: Round.CUTTING,
    Reason.MAY_CUT: Round.CUTTING,
}
"""The skips that rest on evidence, and when such a route is asked after all. Any other skip excludes the route."""


def begin(turn: Turn, ledger: Ledger, summaries: Summaries = _NO_SUMMARIES) -> State:
    """Check a turn and start on its chain."""
    if turn.compaction and turn.summary_tokens is not None:  # The host's own summary is sent as it is.
        turn = evolve(turn, compaction=None)
    if turn.compaction:
        ledger = evolve(ledger, pacing=ledger.pacing.at_next_step())
    read = _read_history(turn, turn.request)
    if problem := read.failure() if isinstance(read, Failure) else _problem(turn):
        return State(Progress(turn, ledger, summaries, summaries), Done(Failure(problem)))
    histories = {route: read.unwrap() for route in turn.chain if route not in turn.requests}
    progress = Progress(turn, ledger, summaries, summaries, histories, tuple(map(Try, turn.chain)))
    if turn.mentions is not Mentions.READ and not turn.cited:
        return next_try(progress)
    if isinstance(cited := before_call.citations_to_read(progress, read.unwrap().prompt), Failure):
        return State(progress, Done(cited))
    return next_try(evolve(progress, citations=cited.unwrap()))


def step(state: State, event: Event) -> State:
    """Take what came of `state.action`, and give the next state."""
    progress, action = state.progress, state.action
    if isinstance(action, LookUp) and isinstance(event, (Capacity, Missing, LookupFailed)):
        return _looked_up(progress, action.route, checked(event, action.route))
    if isinstance(action, Send) and isinstance(event, (Answered, Raised, Replied)):
        return _replied(progress, action, _as_replied(event))
    if isinstance(action, Summarise) and isinstance(event, (Answered, Raised, Replied)):
        if isinstance(event, Answered) and isinstance(event.response, list):
            event = Replied(read_whole_stream(event.response), event.response)
        return _write(*summarising.after_summary_call(progress, action, _as_replied(event)))
    if isinstance(action, Probe) and isinstance(event, Probed):
        progress = withholding.noted(progress, action.waiting.prompt, event.received)
        return _probed(*before_call.after_probe(progress, action, event), action)
    if isinstance(action, Read) and isinstance(event, Loaded):
        if isinstance(excerpts := excerpts_of(progress.citations, event.sessions), Failure):
            return State(progress, Done(excerpts))
        return _consider(evolve(progress, excerpts=excerpts.unwrap()))
    raise TypeError(f"{type(event).__name__} is no answer to {type(action).__name__}")


def next_try(progress: Progress) -> State:
    if not progress.queue:
        return _end(progress)
    turn, route = progress.turn, progress.queue[0].route
    if turn.pin is not None and turn.pin != route:
        return _move_on(progress, Verdict(route, Reason.NOT_PINNED))
    if route not in progress.histories:
        if isinstance(history := _read_history(turn, turn.requests[route]), Failure):
            return State(progress, Done(history))
        progress = evolve(progress, histories={**progress.histories, route: history.unwrap()})
    return State(progress, LookUp(route))


def _read_history(turn: Turn, request: object) -> Result[Unstaged, BadInput]:
    is_staged = turn.mentions is Mentions.STAGED
    read = read_request(request)
    if turn.only_summarises:
        read = read.map(_between_turns)
    return read.map(lambda prompt: unstaged(prompt) if is_staged else Unstaged(prompt, {}))


def _between_turns(history: Prompt) -> Prompt:
    """A last message of the model's would pass for a prefill. So the user's next message, never sent, is put in."""
    if not history.messages or history.entry(-1).speaker is not Speaker.ASSISTANT:
        return history
    return evolve(history, messages=(*history.messages, user_message(".", history.messages, history.key)))


def _problem(turn: Turn) -> BadInput | None:
    if not turn.chain:
        return BadInput("the chain has no route")
    if turn.pin is not None and turn.pin not in turn.chain:
        named = turn.pin if isinstance(turn.pin, Route) else quoted(turn.pin)
        return BadInput(f"the request is pinned to {named}, which is not a Route of the chain")
    if turn.only_summarises and not turn.compaction:
        return BadInput("a summary can only be used with compact=True")
    if turn.summary_tokens is not None and turn.pin is None:
        return BadInput("a summary must be pinned to the route that holds its prefix")
    if turn.summary_tokens is not None and not is_count(turn.summary_tokens):
        return BadInput(f"summary_tokens must be a positive whole number, not {quoted(turn.summary_tokens)}")
    return None


def _looked_up(progress: Progress, route: Route, lookup: Lookup) -> State:
    if isinstance(lookup, LookupFailed):  # That costs a route only if a new citation's budget waits on its window.
        is_needed = route == progress.queue[0].route and progress.turn.budget.needs_capacity
        if is_needed and any(citation.is_new for citation in before_call.citations_for(progress, route)):
            return _move_on(progress, lookup)
        lookup = Missing.CAPACITY
    if route in progress.histories and (asked_tokens := progress.history(route).settings.window_tokens):
        lookup = with_asked_window(lookup, asked_tokens)
    progress = evolve(progress, lookups={**progress.lookups, route: lookup})
    progress = withholding.heeded(progress)
    if progress.turn.compaction and route == progress.queue[0].route:
        progress = keeping.with_checked_summaries(progress, route)
    if progress.citations and progress.excerpts is None:
        progress = evolve(progress, citations=before_call.citations_in_view(progress))
        if progress.citations:
            return State(progress, Read(mentions_of(progress.citations)))
    return _consider(progress)


def _consider(progress: Progress) -> State:
    """Get the summary that the try in hand needs, and shape its request."""
    current, route = progress.queue[0], progress.queue[0].route
    if current.round is Round.CUT_ANYWAY and progress.cut:
        return _move_on(progress, None)
    if current.shortening and not progress.turn.compaction:
        return _move_on(progress, None)
    if current.shortening and (route, current.shortening.length) not in progress.sought:
        return _summarise(progress, route, current.shortening.length, is_needed=True)
    if isinstance(shaped := before_call.shape(progress, current), Failure):
        if progress.turn.budget.needs_capacity:
            return _move_on(progress, Verdict(route, Reason.NO_REFERENCE_ROOM))
        return State(progress, Done(shaped))
    last = current.shortening if current.round in (Round.SUMMARISED, Round.SHORTENED) else None
    if last and size_of(shaped.unwrap().view.prompt).weight_bytes >= progress.too_many_bytes[route]:
        again = retries.next_view(progress, current, last)  # This one is no shorter than what was refused.
        if again and again.round is current.round:
            return _consider(evolve(progress, queue=(again, *progress.queue[1:])))
        return _move_on(progress, None, again)
    return _judge(progress, shaped.unwrap())


def _judge(progress: Progress, shaped: Shaped) -> State:
    """Send the request, unless its route is better asked later, or a summary goes first."""
    current, prompt = progress.queue[0], shaped.view.prompt
    prompt = prompt.with_output(current.output_tokens) if current.output_tokens else prompt
    call = before_call.prepare_call(progress, current.route, prompt)
    verdict = before_call.judge_route(progress, call)
    later = _LATER_ROUNDS.get(verdict.reason)
    if verdict.reason is Reason.OUTPUT_CAPPED:
        again = evolve(current, round=max(current.round, Round.ADJUSTED), output_tokens=verdict.limit_tokens)
        return _move_on(progress, verdict, again)
    if later and current.round is Round.FIRST and _another_goes_first(progress, later):
        again = evolve(current, round=later, priority=call.window.likely_tokens if later is Round.CUTTING else 0)
        return _move_on(after_a_skip(progress, current.route), verdict, again)
    if verdict.skip and not later:
        return _move_on(progress, verdict)
    if progress.turn.only_summarises:
        asked = summary_timing.route_for_an_asked_summary(progress, current.route)
        return _summarise(progress, asked, boundaries_of(progress.history(asked)).before_last_answer)
    is_last_resort = later or current.round is Round.CUT_ANYWAY
    sent = Send(call, evolve(verdict, reason=Reason.LAST_RESORT) if is_last_resort else verdict, shaped)
    if current.round is Round.CUT_ANYWAY:
        return State(progress, evolve(sent, call=evolve(call, fit=Fit.TOO_LONG)))
    if progress.turn.compaction and not progress.sought:
        target = summary_timing.route_to_summarise_for(progress, call, is_full=verdict.needs_compaction)
        if isinstance(target, Route):
            return _summarise(progress, target, boundaries_of(progress.history(target)).before_last_answer)
        if target:
            return State(progress, target)
    return State(progress, _probe(sent) if before_call.needs_probe(progress, call) else sent)


def _another_goes_first(progress: Progress, later: Round) -> bool:
    is_waiting = progress.turn.pin is None and any(other.round <= later for other in progress.queue[1:])
    return is_waiting or progress.turn.owner is Owner.FRAMEWORK


def _summarise(progress: Progress, route: Route, length: int, *, is_needed: bool = False) -> State:
    """Begin a summary. It `is_needed` if no route takes the conversation without it."""
    progress = evolve(progress, sought=progress.sought | {(route, length)})
    writing = summarising.start_summary(progress, route, length)
    if writing is None:
        return _after_a_summary(progress)
    if not (progress.turn.only_summarises or progress.pacing.allows_summary(is_needed=is_needed)):
        writing = evolve(writing, writers=())  # What is left is a view that is marked as truncated.
    return _write(keeping.before_a_summary(progress, is_needed=is_needed), writing)


def _after_a_summary(progress: Progress) -> State:
    if not progress.turn.only_summarises:
        return _consider(progress)
    return _finish(progress, Summarised(Success(progress.report)))


def _finish(progress: Progress, action: Done | Summarised | Propagate) -> State:
    return State(keeping.at_the_end(progress), action)


def _write(progress: Progress, writing: Writing) -> State:
    """Go on with a summary, or keep it as it stands. A route that it wins back is asked first again."""
    if sent := summarising.next_summary_call(progress, writing):
        return State(progress, _probe(sent) if before_call.needs_probe(progress, sent.call) else sent)
    progress = evolve(progress, summaries=progress.summaries.adding([writing.summary]))
    if writing.summary.is_complete:
        queue = progress.queue
        if writing.route != queue[0].route and progress.turn.owner is Owner.ROUTEFIT:
            queue = (Try(writing.route), *(one for one in queue if one.route != writing.route))
        progress = evolve(progress, queue=queue, report=evolve(progress.report, messages=writing.summary.length))
    elif progress.turn.only_summarises:
        return _move_on(progress, None)
    return _after_a_summary(progress)


def _probe(sent: Send | Summarise, reply: Replied | None = None) -> Probe:
    marked = evolve(sent.call, draft=Draft(with_mark(sent.prompt, mark_for(sent.prompt)), None))
    return Probe(marked, not sent.call.window.is_stated, sent, reply)


def _probed(progress: Progress, fit: Fit, probe: Probe) -> State:
    """A "no" is the route's own refusal. It would have answered without routefit, so it still may, last of all."""
    call = evolve(before_call.prepare_call(progress, probe.route, probe.waiting.prompt), fit=fit)
    sent, refused = evolve(probe.waiting, call=call), Replied(SILENT_OVERFLOW, None)
    if isinstance(sent, Send) and probe.reply:
        return _replied(progress, sent, probe.reply)
    if fit in (Fit.FITS, Fit.LIKELY_FITS):
        return State(progress, sent)
    if fit is Fit.CANNOT_ASK:  # An estimate takes over.
        return _consider(progress) if isinstance(sent, Send) else _write(progress, sent.writing)
    if isinstance(sent, Summarise):
        return _write(*summarising.after_summary_call(progress, sent, refused))
    last = evolve(progress.queue[0], round=Round.CUT_ANYWAY, priority=call.window.likely_tokens)
    others = [one for one in progress.queue[1:] if (one.route, one.round) != (last.route, last.round)]
    return _replied(evolve(progress, queue=(progress.queue[0], *_in_order(*others, last))), sent, refused)


def _as_replied(event: Answered | Raised | Replied) -> Replied:
    if isinstance(event, Answered):
        return Replied(read_response(event.response), event.response, event.committed)
    return Replied(read_error(event.error) or Bug(event.error), event.error) if isinstance(event, Raised) else event


def _replied(progress: Progress, sent: Send, event: Replied) -> State:
    route, reply = sent.route, event.reply
    if isinstance(reply, Bug):
        return _after_a_bug(progress, reply.error, event.committed)
    progress = withholding.after_a_reply(progress, sent, event)
    if isinstance(reply, Answer) and reply.is_from_ollama and not progress.ledger.habits_of(route).is_ollama:
        progress = progress.with_habits(route, is_ollama=True)
        if sent.call.fit is Fit.CANNOT_ASK:  # Once an answer has been shown, a probe is too late.
            sent = evolve(
                sent, call=before_call.prepare_call(progress, route, sent.prompt, may_probe=not event.committed)
            )
    after, outcome = assess(progress, sent, event, reply)
    may_probe = sent.call.fit is Fit.NOT_YET_ASKED and isinstance(reply, Answer) and not event.committed
    looks_cut = isinstance(outcome, Failed) and outcome.spoilt is Spoilt.CUT
    if may_probe and (looks_cut or before_call.needs_probe(progress, sent.call)):
        return State(progress, _probe(sent, event))
    match outcome:
        case Served():
            return _finish(evolve(after, queue=after.queue[1:]), Done(Success(outcome)))
        case Failed() if event.committed:  # The prompt was taken, so the error is no evidence about it.
            return _end(evolve(progress, queue=(), cut=None, attempts=(*progress.attempts, outcome)))
        case Failed():
            after, again = retries.plan_retry(after, sent, outcome)
            return _move_on(after, outcome, again)
        case _:
            assert_never(outcome)


def _after_a_bug(progress: Progress, error: Exception, committed: bool) -> State:
    """Without routefit the chain would have stopped at an earlier route that serves, so ask those that were put off."""
    chain, route, put_off = progress.turn.chain, progress.queue[0].route, (*_LATER_ROUNDS.values(), Round.CUT_ANYWAY)
    waiting = tuple(one for one in progress.queue if one.route in chain[: chain.index(route)] and one.round in put_off)
    if committed or not (waiting or progress.cut) or progress.turn.owner is not Owner.ROUTEFIT:
        return _finish(evolve(progress, queue=progress.queue[1:]), Propagate(error))
    attempts = (*progress.attempts, Failed(route, UNEXPLAINED, error))
    return next_try(evolve(progress, queue=waiting, attempts=attempts, bug=error))


def _move_on(progress: Progress, attempt: Attempt | None, again: Try | None = None) -> State:
    """Finish with the try in hand. A route that may serve after all waits in the queue, in its round."""
    queue = _in_order(*progress.queue[1:], again) if again else progress.queue[1:]
    progress = evolve(progress, queue=queue, attempts=(*progress.attempts, attempt) if attempt else progress.attempts)
    return State(progress, Paused()) if progress.turn.owner is Owner.FRAMEWORK else next_try(progress)


def _in_order(*tries: Try) -> tuple[Try, ...]:
    return tuple(sorted(tries, key=lambda one: (one.round, -one.priority)))


def _end(progress: Progress) -> State:
    """The queue is empty. An answer in hand is never traded for a failure."""
    attempts = progress.attempts
    if progress.turn.only_summarises:
        return _finish(progress, Summarised(Failure(NoRoute((*attempts, *progress.report.failures)))))
    if cut := progress.cut:
        others = tuple(one for one in attempts if one is not cut.failed)
        return _finish(progress, Done(Success(evolve(cut.served, attempts=others))))
    if progress.bug:
        return _finish(progress, Propagate(progress.bug))
    failure, was_size = retries.failure_of(progress), any(one.needs_compaction for one in attempts)
    was_a_guess = not was_size and any(isinstance(one, Failed) and one.refusal.may_be_overflow for one in attempts)
    if was_a_guess or isinstance(failure, MessageTooLong):  # The history's length was not the cause.
        progress = evolve(progress, summaries=progress.first_summaries)
    return _finish(progress, Done(Failure(failure)))


def offer(state: State, route: Route, request: Request, *, is_open: bool = False, can_probe: bool = False) -> State:
    """The framework is about to call this route, with the request as it has prepared it for that route."""
    if isinstance(state.failure, BadInput):
        return state
    turn, progress, queue = state.turn, state.progress, state.progress.queue
    chain, probed = tuple(dict.fromkeys((*turn.chain, route))), turn.can_probe.union([route] * can_probe)
    turn = evolve(turn, chain=chain, requests={**turn.requests, route: request}, is_open=is_open, can_probe=probed)
    if state.action != Paused(route):  # The framework has its own reason, so earlier plans for this route are void.
        current = Try(route, Round.ADJUSTED if progress.all_offered else Round.FIRST)
        queue = (current, *(one for one in queue if one.route != route))
    histories = {other: history for other, history in progress.histories.items() if other != route}
    return next_try(evolve(progress, turn=turn, queue=queue, histories=histories))


def out_of_routes(state: State) -> State:
    """The framework is about to fail the turn. Have it offer a route that was put off, if one is left."""
    if isinstance(state.failure, BadInput):
        return state
    progress = evolve(state.progress, all_offered=True)
    return State(progress, Paused(progress.queue[0].route)) if progress.queue else next_try(progress)


def windows_of(lookups: Mapping[Route, Lookup], ledger: Ledger, now: int, policy: RoutingPolicy) -> list[Window]:
    known = {route: Missing.CAPACITY if isinstance(one, LookupFailed) else one for route, one in lookups.items()}
    return [window_of(lookup, ledger.limit(route), now, policy) for route, lookup in known.items()]


def window_to_share(windows: Iterable[Window]) -> int | None:
    """The smallest of these windows that a framework does not have from a catalog of its own."""
    known = [one.likely for one in windows if one.likely and one.likely.source is not Source.CATALOG]
    return min((one.limit_tokens for one in known), default=None)


def may_cut(routes: Iterable[Route], ledger: Ledger) -> bool:
    return any(scale_of(route, ledger.get(route), ledger.habits_of(route)) for route in routes)


def staged_for(prompt: Prompt, windows: Iterable[Window], budget: BudgetPolicy) -> tuple[Prompt, tuple[Placed, ...]]:
    """Shrink staged text to the most that any of these routes gets, so that a framework measures a true size."""
    guarded, largest = unstaged(prompt), tuple[Placed, ...]()
    citations = guarded.citations()
    for window in windows:
        placed = render_citations(citations, guarded.excerpts, window.current, budget).value_or(())
        largest = max(largest, placed, key=lambda blocks: sum(len(one.references.block) for one in blocks))
    return (staged(guarded.prompt, largest) if largest else prompt), largest
