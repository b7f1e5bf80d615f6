"""A second machine, which keeps a conversation short enough by running routing turns. ADR 0023 has the rules.

It has the step function's actions and events. One routing turn is in hand at a time, and `phase` says what it is for:

    Answering -- a summary is due, or no route served --> Summarising -- no route takes the history --> Folding
        ^------------------ with the summary, or without it if it failed ---------------------------------'
"""

from attrs import evolve
from returns.result import Failure, Success

from routefit_core.capacity import Capacity, Missing
from routefit_core.compaction.keeping import Split, split_of, with_shorter_results, with_summary
from routefit_core.compaction.memos import MOST_MEMOS, Memo, memo_of, recalled
from routefit_core.compaction.rescue import (
    is_size,
    may_be_size,
    message_at_fault,
    result_bytes_to_try,
    summary_can_help,
    surely_fits,
)
from routefit_core.compaction.summaries import fold_of, summary_request, usable_summary
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Compaction, SummaryCall
from routefit_core.routes import Reading
from routefit_core.routing.actions import Answered, Done, Event, LookUp, Raised, Replied, Send
from routefit_core.routing.phases import Answering, Compacting, Folding, Summarising
from routefit_core.routing.planning import early_split, plan_for
from routefit_core.routing.state import Mentions, State, Turn
from routefit_core.routing.transitions import as_replied, begin, step
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.replies import Answer

MAX_SUMMARIES = 2
MAX_SHORTENINGS = 12


def begin_turn(turn: Turn, prompt: Prompt, ledger: Ledger, memos: tuple[Memo, ...] = ()) -> State | Compacting:
    """Start the machine that a turn needs. A summary that the host itself asks for is never compacted."""
    compacts = turn.compaction is not None and turn.summary_tokens is None
    return begin_compacting(turn, prompt, ledger, memos) if compacts else begin(turn, ledger)


def begin_compacting(turn: Turn, prompt: Prompt, ledger: Ledger, memos: tuple[Memo, ...] = ()) -> Compacting:
    """Start a turn that has a `compaction` policy. Keep the last state's `memos` for the conversation's next turn."""
    shorter = recalled(prompt, memos)
    routing = begin(evolve(turn, request=shorter), ledger)
    return Compacting(turn, prompt, shorter, ledger, memos, Answering(may_summarise_first=True), routing)


def step_compacting(state: Compacting, event: Event) -> Compacting:
    action, phase = state.routing.action, state.phase
    if isinstance(action, LookUp) and isinstance(event, (Capacity, Missing)):
        state = evolve(state, lookups={**state.lookups, action.route: event})
    replied = as_replied(event) if isinstance(event, (Answered, Raised, Replied)) else None
    routing = step(state.routing, replied or event)
    if isinstance(phase, Answering):
        return _answering(evolve(state, routing=routing, ledger=routing.ledger), phase, replied)
    state = evolve(state, routing=routing, ledger=evolve(state.ledger, limits=routing.ledger.limits))
    answer = replied.reply if replied and isinstance(replied.reply, Answer) else None
    if replied and answer and isinstance(action, Send):
        reading = Reading(action.route, answer.prompt_tokens) if answer.prompt_tokens else None
        call = SummaryCall(action.route, reading, answer.output_tokens, replied.response)
        state = evolve(state, report=evolve(state.report, calls=(*state.report.calls, call)))
    if not isinstance(routing.action, Done):
        return state
    whole = answer if routing.served and not routing.served.truncated else None
    return _summarised(state, phase, whole) if isinstance(phase, Summarising) else _folded(state, phase, whole)


def _answering(state: Compacting, phase: Answering, replied: Replied | None) -> Compacting:
    routing = state.routing
    if isinstance(routing.action, Send) and phase.may_summarise_first:
        split = early_split(routing, state.prompt, state.lookups)
        return _summarise(state, split, None) if split else evolve(state, phase=Answering())
    if not isinstance(routing.action, Done):
        return state
    if routing.problem or (replied and replied.committed) or (routing.served and not routing.served.truncated):
        return _finish(state)
    if is_size(routing.attempts):
        return _rescue(state)
    suspects = [one.route for one in routing.attempts if one.route and may_be_size([one])]
    if all(surely_fits(state.prompt, route, state.lookups.get(route)) for route in suspects):
        return _finish(state)
    return _rescue(evolve(state, is_guessing=True))


def _rescue(state: Compacting) -> Compacting:
    """No route took the whole request. Summarise, then cut tool results, and only then give up."""
    attempts, prompt = state.routing.attempts, state.prompt
    split = split_of(prompt, keeps_tail=not state.summaries)
    if not summary_can_help(prompt, split, attempts):
        split = split_of(prompt, keeps_tail=False)
    if state.summaries < MAX_SUMMARIES and summary_can_help(prompt, split, attempts):
        return _summarise(state, split, state.routing)
    max_bytes = result_bytes_to_try(prompt, split, attempts)
    if max_bytes and state.shortenings < MAX_SHORTENINGS:
        shorter = with_shorter_results(prompt, split.kept, max_bytes)
        if shorter.messages != prompt.messages:
            report = evolve(state.report, result_bytes=max_bytes)
            return _answer(evolve(state, report=report, shortenings=state.shortenings + 1), shorter)
    if state.routing.progress.cut or summary_can_help(prompt, split, attempts):
        return _finish(state)  # A cut answer is better than none, and history that was not summarised may be the cause.
    at_fault = message_at_fault(state.given, prompt, split, attempts)
    return evolve(state, routing=evolve(state.routing, action=Done(Failure(at_fault)))) if at_fault else _finish(state)


def _summarise(state: Compacting, split: Split, failed: State | None) -> Compacting:
    plan = plan_for(state.turn, state.ledger, state.prompt, state.lookups)
    return _ask(evolve(state, summaries=state.summaries + 1), Summarising(split, plan, failed))


def _ask(state: Compacting, phase: Summarising | Folding) -> Compacting:
    """Start a routing turn for a summary, or for one piece of a fold."""
    if isinstance(phase, Summarising):
        plan, request = phase.plan, summary_request(state.prompt, phase.split, phase.plan.instruction)
    else:
        plan, request = phase.summarising.plan, phase.fold.request(state.prompt, phase.summarising.plan.instruction)
    request = evolve(request, output_tokens=plan.output_tokens)
    turn = evolve(state.turn, chain=plan.chain, request=request, cited=(), pin=None, is_stream=False)
    if isinstance(phase, Folding):  # A transcript holds tools' words too, and must cite nothing.
        turn = evolve(turn, mentions=Mentions.TEXT)
    return evolve(state, phase=phase, routing=begin(turn, state.ledger), logged=state.attempts)


def _summarised(state: Compacting, phase: Summarising, answer: Answer | None) -> Compacting:
    if answer and (summary := usable_summary(answer, phase.split.dropped_bytes)):
        return _compact(state, phase.split, summary)
    if answer and (plan := phase.plan.without(state.routing)):
        return _ask(state, evolve(phase, plan=plan))
    if phase.failed or may_be_size(state.routing.attempts):
        plan = plan_for(state.turn, state.ledger, state.prompt, state.lookups)
        fold = fold_of(state.prompt, phase.split, plan.piece_bytes or phase.split.dropped_bytes // 2)
        return _ask(state, Folding(evolve(phase, plan=plan), fold))
    return _give_up(state, phase)


def _folded(state: Compacting, phase: Folding, answer: Answer | None) -> Compacting:
    summarising, fold = phase.summarising, phase.fold
    replaced_bytes = summarising.split.dropped_bytes if fold.is_last_piece else None
    if answer and (summary := usable_summary(answer, replaced_bytes)):
        if fold.is_last_piece:
            return _compact(state, summarising.split, summary)
        return _ask(
            state, Folding(evolve(summarising, plan=summarising.plan.led_by(state.routing)), fold.after(summary))
        )
    if answer and (plan := summarising.plan.without(state.routing)):
        return _ask(state, Folding(evolve(summarising, plan=plan), fold))
    if not answer and may_be_size(state.routing.attempts) and (smaller := fold.smaller(_cut_bytes(state.routing))):
        return _ask(state, Folding(summarising, smaller))
    return _give_up(state, summarising)


def _cut_bytes(routing: State) -> int | None:
    """A count from a cut prompt is at most the window, and two bytes a token is safe for most text."""
    cut = routing.progress.cut
    return 2 * cut.reading.tokens if cut and cut.reading else None


def _compact(state: Compacting, split: Split, summary: str) -> Compacting:
    report = evolve(state.report, messages=state.report.messages + len(split.dropped))
    ledger = evolve(state.ledger, summary_failed_at=None)
    return _answer(evolve(state, report=report, ledger=ledger), with_summary(state.prompt, split, summary))


def _give_up(state: Compacting, phase: Summarising) -> Compacting:
    """The history stays whole, and the turn goes on as if no summary had been tried."""
    state = evolve(state, ledger=evolve(state.ledger, summary_failed_at=len(state.prompt.messages)))
    if phase.failed is None:
        return _answer(state, state.prompt)
    return _rescue(
        evolve(
            state, phase=Answering(), routing=phase.failed, summaries=MAX_SUMMARIES, logged=_before(state, phase.failed)
        )
    )


def _before(state: Compacting, failed: State) -> tuple[Attempt, ...]:
    """The attempts so far, less those of a turn that is about to be in hand again."""
    return tuple(one for one in state.attempts if not any(one is own for own in failed.attempts))


def _answer(state: Compacting, prompt: Prompt) -> Compacting:
    routing = begin(evolve(state.turn, request=prompt), state.ledger)
    answering = evolve(state, prompt=prompt, phase=Answering(), routing=routing, logged=state.attempts)
    return answering if prompt is state.prompt or state.is_guessing else _with_memo(answering)


def _with_memo(state: Compacting) -> Compacting:
    memo = memo_of(state.given, state.prompt)
    return evolve(state, memos=(*state.memos, memo)[-MOST_MEMOS:]) if memo else state


def _finish(state: Compacting) -> Compacting:
    """A guess is remembered only if it helped. Otherwise the host's next request must go out whole."""
    served = state.routing.served
    if served is None or state.report == Compaction():
        return state
    served = evolve(served, compaction=state.report, attempts=(*state.logged, *served.attempts))
    state = evolve(state, routing=evolve(state.routing, action=Done(Success(served))))
    return _with_memo(state) if state.is_guessing else state
