"""The step function itself: which action follows which event. ADR 0015 has the rules.

The first try of a queue is in hand. Its route is looked up, and any cited sessions are read. Its request is shaped,
which may take `Summarise` calls, and is judged. It is then sent, after a `Probe` if the route is Ollama. An accepted
reply ends the turn. Otherwise the route may join the queue again, in a later round, and the next try begins.

If a framework walks the chain, the functions in `frameworks` take the place of the queue.
"""

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.compaction.summaries import Summaries
from routefit_core.errors import BadInput
from routefit_core.fallback.evidence import Draft
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Failed, MessageTooLong, NoRoute, Served, Spoilt
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.references.block import excerpts_of, mentions_of
from routefit_core.references.staging import Unstaged, unstaged
from routefit_core.routes import Capacity, Lookup, LookupFailed, Missing, Route, checked, with_asked_window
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
from routefit_core.routing.overtaking import LATER_ROUNDS, later_round, must_give_way
from routefit_core.routing.state import Call, Mentions, Owner, ProbeStatus, Progress, Round, Shaped, Try, Turn, Writing
from routefit_core.wire.digests import size_of
from routefit_core.wire.editing import user_message
from routefit_core.wire.messages import Speaker
from routefit_core.wire.ollama import mark_for, with_mark
from routefit_core.wire.prompts import Prompt, read_request
from routefit_core.wire.refusals import read_error
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, read_response, read_whole_stream

_NO_SUMMARIES = Summaries()


def begin(turn: Turn, ledger: Ledger, summaries: Summaries = _NO_SUMMARIES) -> State:
    """Check a turn and start on its chain."""
    if turn.compaction and turn.summary_tokens is not None:  # The host's own summary is sent as it is.
        turn = evolve(turn, compaction=None)
    if turn.compaction:
        ledger = evolve(ledger, pacing=ledger.pacing.at_next_step())
    read = _read_history(turn, turn.request)
    problem = read.failure() if isinstance(read, Failure) else turn.problem
    if problem:
        nothing_done = Progress(turn=turn, ledger=ledger, summaries=summaries, first_summaries=summaries)
        return State(nothing_done, Done(Failure(problem)))
    history = read.unwrap()
    progress = Progress(
        turn=turn,
        ledger=ledger,
        summaries=summaries,
        first_summaries=summaries,
        histories={route: history for route in turn.chain if route not in turn.requests},
        queue=tuple(map(Try, turn.chain)),
    )
    if turn.mentions is not Mentions.READ and not turn.cited:
        return next_try(progress)
    cited = before_call.citations_to_read(progress, history.prompt)
    if isinstance(cited, Failure):
        return State(progress, Done(cited))
    return next_try(evolve(progress, citations=cited.unwrap()))


def step(state: State, event: Event) -> State:
    """Take what came of `state.action`, and give the next state."""
    progress = state.progress
    action = state.action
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
        return _probed(*before_call.after_probe(progress, action, event), action, event)
    if isinstance(action, Read) and isinstance(event, Loaded):
        if isinstance(excerpts := excerpts_of(progress.citations, event.sessions), Failure):
            return State(progress, Done(excerpts))
        return _consider(evolve(progress, excerpts=excerpts.unwrap()))
    raise TypeError(f"{type(event).__name__} is no answer to {type(action).__name__}")


def next_try(progress: Progress) -> State:
    if not progress.queue:
        return _end(progress)
    turn = progress.turn
    route = progress.queue[0].route
    if turn.pin is not None and turn.pin != route:
        return move_on(progress, Verdict(route, Reason.NOT_PINNED))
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


def _looked_up(progress: Progress, route: Route, lookup: Lookup) -> State:
    if isinstance(lookup, LookupFailed):  # That costs a route only if a new citation's budget waits on its window.
        is_needed = route == progress.queue[0].route and progress.turn.budget.needs_capacity
        if is_needed and any(citation.is_new for citation in before_call.citations_for(progress, route)):
            return move_on(progress, lookup)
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
    current = progress.queue[0]
    shortening = current.shortening
    has_a_cut_answer_already = current.round is Round.CUT_ANYWAY and progress.cut is not None
    if has_a_cut_answer_already or (shortening and not progress.turn.compaction):
        return move_on(progress, None)
    if shortening and (current.route, shortening.length) not in progress.sought:
        progress = progress.with_sought(current.route, shortening.length)
        writing = summarising.start_summary(progress, current.route, shortening.length)
        return _summarise(progress, writing, is_needed=True)

    result = before_call.shape(progress, current)
    if isinstance(result, Failure):
        if progress.turn.budget.needs_capacity:  # The references get more room on a larger route.
            return move_on(progress, Verdict(current.route, Reason.NO_REFERENCE_ROOM))
        return State(progress, Done(result))
    shaped = result.unwrap()
    if shortening and current.round in (Round.SUMMARISED, Round.SHORTENED):
        is_no_shorter = size_of(shaped.view.prompt).weight_bytes >= progress.too_many_bytes[current.route]
        if is_no_shorter:
            return _skip_to(progress, retries.next_view(progress, current, shortening))
    return _send_or_put_off(progress, shaped)


def _skip_to(progress: Progress, shorter: Try | None) -> State:
    """The view in hand would only be refused again. A shorter one takes its turn, unless it is for a later round."""
    if shorter and shorter.round is progress.queue[0].round:
        return _consider(evolve(progress, queue=(shorter, *progress.queue[1:])))
    return move_on(progress, None, shorter)


def _send_or_put_off(progress: Progress, shaped: Shaped) -> State:
    """Go on with the route in hand, unless it is better asked later, or not at all."""
    current = progress.queue[0]
    prompt = shaped.view.prompt
    if current.output_tokens:
        prompt = prompt.with_output(current.output_tokens)
    call = before_call.prepare_call(progress, current.route, prompt)
    verdict = before_call.judge_route(progress, call)
    if not verdict.skip and _can_wait(progress, Round.NEARLY_FULL) and must_give_way(progress, call):
        verdict = evolve(verdict, reason=Reason.SAFER_ONE_WAITS)
    if not verdict.skip:
        return _before_sending(progress, Send(call, verdict, shaped), is_full=False)

    if verdict.reason is Reason.OUTPUT_CAPPED:
        with_less = evolve(current, round=max(current.round, Round.ADJUSTED), output_tokens=verdict.limit_tokens)
        return move_on(progress, verdict, with_less)
    later = later_round(call, verdict.reason)
    if later is None:
        return move_on(progress, verdict)
    if _can_wait(progress, later):
        return _put_off(progress, call, verdict, later)
    last_resort = Send(call, evolve(verdict, reason=Reason.LAST_RESORT), shaped)
    return _before_sending(progress, last_resort, is_full=verdict.needs_compaction)


def _can_wait(progress: Progress, later: Round) -> bool:
    """A route is put off only once, and only if another would then go before it."""
    current, *others = progress.queue
    another_waits = progress.turn.pin is None and any(other.round <= later for other in others)
    framework_may_help = progress.turn.owner is Owner.FRAMEWORK and not progress.turn.is_last_chance
    return current.round is Round.FIRST and (another_waits or framework_may_help)


def _put_off(progress: Progress, call: Call, verdict: Verdict, later: Round) -> State:
    # Of the routes that would cut, the largest cuts the least.
    priority = call.window.likely_tokens if later is Round.CUTTING else 0
    again = evolve(progress.queue[0], round=later, priority=priority)
    return move_on(after_a_skip(progress, call.route), verdict, again)


def _before_sending(progress: Progress, sent: Send, *, is_full: bool) -> State:
    """Make the call, unless a summary or a probe goes first. `is_full` says that the route is likely to refuse it."""
    if progress.turn.only_summarises:
        return _summarise(progress, summary_timing.asked_summary(progress, sent.route))
    if progress.queue[0].round is Round.CUT_ANYWAY:  # Its probe has said "too long", and is not repeated.
        verdict = evolve(sent.verdict, reason=Reason.LAST_RESORT)
        return State(progress, evolve(sent, verdict=verdict, call=evolve(sent.call, probe_status=ProbeStatus.TOO_LONG)))
    has_summarised = bool(progress.sought)  # A step writes a second summary only after a refusal.
    if progress.turn.compaction and not has_summarised:
        first = summary_timing.summary_to_write(progress, sent.call, is_full=is_full)
        if isinstance(first, Writing):
            return _summarise(progress.with_sought(first.route, first.summary.length), first)
        if isinstance(first, LookUp):
            return State(progress, first)
    return State(progress, _probe(sent) if before_call.needs_probe(progress, sent.call) else sent)


def _summarise(progress: Progress, writing: Writing | None, *, is_needed: bool = False) -> State:
    """Write a summary, if there is one to write. It `is_needed` if no route takes the conversation without it."""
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
        return move_on(progress, None)
    return _after_a_summary(progress)


def _probe(sent: Send | Summarise, reply: Replied | None = None) -> Probe:
    marked = evolve(sent.call, draft=Draft(with_mark(sent.prompt, mark_for(sent.prompt)), None))
    return Probe(call=marked, wants_window=not sent.call.window.is_stated, waiting=sent, reply=reply)


def _probed(progress: Progress, probe_status: ProbeStatus, probe: Probe, event: Probed) -> State:
    """Go on with the call that a probe was about. A "no" counts as the route's own refusal."""
    call = before_call.prepare_call(progress, probe.route, probe.waiting.prompt)
    sent = evolve(probe.waiting, call=evolve(call, probe_status=probe_status))
    if isinstance(sent, Send) and probe.reply:
        return _replied(progress, sent, probe.reply)
    if probe_status in (ProbeStatus.FITS, ProbeStatus.LIKELY_FITS):
        return State(progress, sent)
    if probe_status is ProbeStatus.CANNOT_ASK:  # An estimate takes over.
        return _consider(progress) if isinstance(sent, Send) else _write(progress, sent.writing)
    refused = Replied(SILENT_OVERFLOW, None, received=event.received)
    if isinstance(sent, Summarise):
        return _write(*summarising.after_summary_call(progress, sent, refused))
    return _replied(_with_a_last_try(progress, priority=call.window.likely_tokens), sent, refused)


def _with_a_last_try(progress: Progress, priority: int) -> Progress:
    """Without routefit the route in hand would have answered from a cut prompt. So it still may, last of all."""
    current, *waiting = progress.queue
    last = evolve(current, round=Round.CUT_ANYWAY, priority=priority)
    others = [one for one in waiting if (one.route, one.round) != (last.route, last.round)]
    return evolve(progress, queue=(current, *_in_order(*others, last)))


def _as_replied(event: Answered | Raised | Replied) -> Replied:
    if isinstance(event, Answered):
        return Replied(read_response(event.response), event.response, event.committed)
    return Replied(read_error(event.error) or Bug(event.error), event.error) if isinstance(event, Raised) else event


def _replied(progress: Progress, sent: Send, event: Replied) -> State:
    """End the turn with this reply, or learn from it and go on to the next try."""
    reply = event.reply
    if isinstance(reply, Bug):
        return _after_a_bug(progress, reply.error, event.committed)
    view = sent.shaped.view
    progress = withholding.after_a_reply(progress, sent.prompt, event, is_whole=not (view.summary or view.is_lossy))
    if isinstance(reply, Answer) and reply.is_from_ollama:
        progress, sent = _as_ollama(progress, sent, may_probe=not event.committed)
    learned, outcome = assess(progress, sent, event, reply)
    if _needs_a_late_probe(progress, sent, event, outcome):
        return State(progress, _probe(sent, event))
    if isinstance(outcome, Served):
        return _finish(evolve(learned, queue=learned.queue[1:]), Done(Success(outcome)))
    if event.committed:
        # The user has seen part of an answer, so the turn ends. The prompt was taken, so nothing is learned about it.
        return _end(evolve(progress, queue=(), cut=None, attempts=(*progress.attempts, outcome)))
    learned, again = retries.plan_retry(learned, sent, outcome)
    return move_on(learned, outcome, again)


def _as_ollama(progress: Progress, sent: Send, *, may_probe: bool) -> tuple[Progress, Send]:
    """An answer has Ollama's marks. If that is news, its call is judged anew, as one to a server that cuts."""
    if progress.ledger.habits_of(sent.route).is_ollama:
        return progress, sent
    progress = progress.with_habits(sent.route, is_ollama=True)
    if sent.call.probe_status is ProbeStatus.CANNOT_ASK:
        sent = evolve(sent, call=before_call.prepare_call(progress, sent.route, sent.prompt, may_probe=may_probe))
    return progress, sent


def _needs_a_late_probe(progress: Progress, sent: Send, event: Replied, outcome: Served[object] | Failed) -> bool:
    """An answer that had no probe may be from a cut prompt. It can be taken back until the user has seen it."""
    can_be_taken_back = isinstance(event.reply, Answer) and not event.committed
    if sent.call.probe_status is not ProbeStatus.NOT_YET_ASKED or not can_be_taken_back:
        return False
    looks_cut = isinstance(outcome, Failed) and outcome.spoilt is Spoilt.CUT
    return looks_cut or before_call.needs_probe(progress, sent.call)


def _after_a_bug(progress: Progress, error: Exception, committed: bool) -> State:
    """Without routefit the chain would have stopped at an earlier route that serves, so ask those that were put off."""
    route = progress.queue[0].route
    earlier_routes = progress.turn.chain[: progress.turn.chain.index(route)]
    put_off_rounds = (*LATER_ROUNDS.values(), Round.CUT_ANYWAY)
    waiting = tuple(one for one in progress.queue if one.route in earlier_routes and one.round in put_off_rounds)
    may_still_serve = bool(waiting or progress.cut) and progress.turn.owner is Owner.ROUTEFIT
    if committed or not may_still_serve:
        return _finish(evolve(progress, queue=progress.queue[1:]), Propagate(error))
    attempts = (*progress.attempts, Failed(route, UNEXPLAINED, error))
    return next_try(evolve(progress, queue=waiting, attempts=attempts, bug=error))


def move_on(progress: Progress, attempt: Attempt | None, again: Try | None = None) -> State:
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
    failure = retries.failure_of(progress)
    was_size = any(one.needs_compaction for one in attempts)
    was_a_guess = not was_size and any(isinstance(one, Failed) and one.refusal.may_be_overflow for one in attempts)
    if was_a_guess or isinstance(failure, MessageTooLong):  # The history's length was not the cause.
        progress = evolve(progress, summaries=progress.first_summaries)
    return _finish(progress, Done(Failure(failure)))
