"""Every transition of a routed request, as one pure step function. ADR 0015 has the diagram.

`begin` gives the first state. A driver performs `state.action`, passes what happened to `step`, and stops at `Done`.

    LookUp(route)        -> a Capacity, Missing or LookupFailed
    Read(mentions)       -> Loaded
    Send(route, request) -> Answered or Raised
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.block import References, render_references
from routefit_core.budget import DEFAULT_BUDGET, BudgetPolicy, Explicit, reference_budget, sendable_bytes
from routefit_core.capacity import Capacity, Lookup, LookupFailed, Missing, with_stated_limit
from routefit_core.counts import is_count
from routefit_core.digests import prefix_digests
from routefit_core.errors import BadInput, RoutefitError, quoted
from routefit_core.evidence import (
    Counted,
    Evidence,
    Mark,
    Refused,
    StatedLimit,
    after_overflow,
    finding_for,
    limit_after,
    stated_limit,
)
from routefit_core.ledger import Ledger
from routefit_core.mentions import Mention, select_sources
from routefit_core.outcomes import Failed, Served
from routefit_core.refusals import Refusal, read_error, refusal_in
from routefit_core.requests import Request, entering_index, has_images, is_mid_turn, items_of, with_block
from routefit_core.routes import Reading, Route
from routefit_core.sessions import Session
from routefit_core.usage import read_usage
from routefit_core.verdicts import DEFAULT_ROUTING, Attempt, NoRoute, Reason, RoutingPolicy, Verdict, is_blind, judge

MAX_REFITS = 3


@frozen
class Turn:
    """One request and the rules for routing it. `now` is seconds since the epoch."""

    chain: tuple[Route, ...]
    request: Request = field(repr=False)
    now: int
    cited: tuple[Mention | str, ...] = ()
    own_id: str | None = None
    pin: Route | None = None
    summary_tokens: int | None = None
    budget: BudgetPolicy = DEFAULT_BUDGET
    policy: RoutingPolicy = DEFAULT_ROUTING


@frozen
class LookUp:
    """Find a route's capacity. A refit also says how large its references may be."""

    route: Route
    refits: int = 0
    max_bytes: int | None = None


@frozen
class Read:
    """Read the cited sessions."""

    mentions: tuple[Mention, ...]
    candidate: LookUp
    lookup: Capacity | Missing


@frozen
class Send:
    """Call a route. The fields after `references` are the step function's own notes."""

    route: Route
    request: Request = field(repr=False)
    references: References | None
    verdict: Verdict
    candidate: LookUp
    lookup: Capacity | Missing
    limit: StatedLimit | None
    mark: Mark | None
    earlier: Reading | None


@frozen
class Done:
    result: Result[Served, RoutefitError]


@frozen
class Propagate:
    """The sender raised something that is no provider's error. Raise it."""

    error: Exception


@frozen
class Loaded:
    sessions: Result[tuple[Session, ...], RoutefitError]


@frozen
class Answered:
    """A response, or a stream's events. Once the user has seen content it is `committed`, and can't fall back."""

    response: object = field(repr=False)
    committed: bool = False


@frozen
class Raised:
    error: Exception = field(repr=False)


Action: TypeAlias = LookUp | Read | Send | Done | Propagate
Event: TypeAlias = Lookup | Loaded | Answered | Raised


@frozen
class Progress:
    """What a turn has gathered. `digests` belong to the request without references."""

    ledger: Ledger
    attempts: tuple[Attempt, ...] = ()
    waiting: tuple[LookUp, ...] = ()
    mentions: tuple[Mention, ...] = ()
    sessions: tuple[Session, ...] = ()
    digests: Mapping[int, str] = field(factory=dict)


@frozen
class State:
    turn: Turn
    progress: Progress
    action: Action


def begin(turn: Turn, ledger: Ledger) -> State:
    """Check a turn and start on its chain."""
    checked = _checked_mentions(turn)
    if isinstance(checked, Failure):
        return State(turn, Progress(ledger), Done(Failure(checked.failure())))
    first, *waiting = map(LookUp, turn.chain)
    mentions = checked.unwrap()
    digests = {} if mentions else _digests(turn.request, ledger)
    return _consider(turn, Progress(ledger, waiting=tuple(waiting), mentions=mentions, digests=digests), first)


def step(state: State, event: Event) -> State:
    """Take what came of `state.action`, and give the next state."""
    turn, progress, action = state.turn, state.progress, state.action
    if isinstance(action, LookUp) and isinstance(event, (Capacity, Missing, LookupFailed)):
        return _looked_up(turn, progress, action, event)
    if isinstance(action, Send) and isinstance(event, (Answered, Raised)):
        return _called(turn, progress, action, event)
    if isinstance(action, Read) and isinstance(event, Loaded):
        if isinstance(event.sessions, Failure):
            return State(turn, progress, Done(Failure(event.sessions.failure())))
        return _decide(turn, evolve(progress, sessions=event.sessions.unwrap()), action.candidate, action.lookup)
    raise TypeError(f"{type(event).__name__} is no answer to {type(action).__name__}")


def _checked_mentions(turn: Turn) -> Result[tuple[Mention, ...], BadInput]:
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
    if entering_index(turn.request) is None:
        return Failure(
            BadInput("sessions are cited, but the request does not end in a user message without references")
        )
    return select_sources(turn.cited, max_sources=turn.budget.max_sources, own_id=turn.own_id)


def _digests(request: Request, ledger: Ledger) -> Mapping[int, str]:
    return prefix_digests(request, [evidence.mark.length for evidence in ledger.evidence])


def _consider(turn: Turn, progress: Progress, candidate: LookUp) -> State:
    if turn.pin in (None, candidate.route):
        return State(turn, progress, candidate)
    return _move_on(turn, progress, judge(candidate.route, None, None, pin=turn.pin))


def _move_on(turn: Turn, progress: Progress, attempt: Attempt, refits: Iterable[LookUp] = ()) -> State:
    """A refit goes to the back of the queue, so it is tried only once every route has had its turn."""
    waiting = (*progress.waiting, *refits)
    progress = evolve(progress, waiting=waiting[1:], attempts=(*progress.attempts, attempt))
    if not waiting:
        return State(turn, progress, Done(Failure(NoRoute(progress.attempts))))
    return _consider(turn, progress, waiting[0])


def _looked_up(turn: Turn, progress: Progress, candidate: LookUp, lookup: Lookup) -> State:
    if isinstance(lookup, LookupFailed):
        return _move_on(turn, progress, lookup)
    if progress.mentions and not progress.sessions:
        return State(turn, progress, Read(progress.mentions, candidate, lookup))
    return _decide(turn, progress, candidate, lookup)


def _known(lookup: Capacity | Missing, limit: StatedLimit | None) -> Capacity | Missing:
    return with_stated_limit(lookup, limit.tokens if limit else None)


def _decide(turn: Turn, progress: Progress, candidate: LookUp, lookup: Capacity | Missing) -> State:
    """Build the request that this route would get, and judge the route on its own evidence about that request."""
    route, request, digests, references = candidate.route, turn.request, progress.digests, None
    evidence = progress.ledger.get(route)
    limit = stated_limit(evidence, turn.now, turn.policy)
    known = _known(lookup, limit)
    entering = entering_index(request) if progress.sessions else None
    if entering is not None:
        budget = reference_budget(known, turn.budget).unwrap()
        each_bytes = min(sendable_bytes(budget, len(progress.sessions)), candidate.max_bytes or budget.max_bytes)
        rendered = render_references(progress.sessions, budget, each_bytes)
        if isinstance(rendered, Failure):
            if isinstance(budget, Explicit):
                return State(turn, progress, Done(Failure(rendered.failure())))
            return _move_on(turn, progress, Verdict(route, Reason.NO_REFERENCE_ROOM))
        references = rendered.unwrap()
        request = with_block(request, entering, references.block)
        digests = _digests(request, progress.ledger)
    finding = finding_for(evidence, request, digests, turn.now, turn.policy)
    earlier = Reading(route, finding.tokens) if isinstance(finding, Counted) else None
    verdict = judge(
        route,
        known,
        earlier,
        turn.policy,
        refused=isinstance(finding, Refused),
        has_images=is_blind(known) and has_images(request),  # The first test only saves the scan.
        summary_tokens=turn.summary_tokens,
    )
    if verdict.skip:
        # Smaller references help only if the evidence was about a request that had them.
        had_them = finding and evidence and entering is not None and evidence.mark.length > entering
        return _move_on(turn, progress, verdict, _refit(candidate, references, known) if had_them else ())
    items = items_of(request)
    mark = Mark(digests[len(items)], len(items), is_mid_turn(items)) if digests else None
    return State(turn, progress, Send(route, request, references, verdict, candidate, lookup, limit, mark, earlier))


def _refit(
    candidate: LookUp, sent: References | None, known: Capacity | Missing, refusal: Refusal | None = None
) -> list[LookUp]:
    """Plan another try with smaller references, unless they are explicit or can't be the cause."""
    if sent is None or isinstance(sent.budget, Explicit) or candidate.refits == MAX_REFITS:
        return []
    sizes = [snapshot.size_bytes for snapshot in sent.snapshots]
    if refusal and (refusal.excess_tokens or 0) > sum(sizes):  # No token is shorter than a byte.
        return []
    # With a trusted window the cap has brought the size near the mark. Without one, go down faster.
    is_near = isinstance(known, Capacity) and known.may_skip
    return [LookUp(candidate.route, candidate.refits + 1, max(sizes) // (2 if is_near else 4))]


def _called(turn: Turn, progress: Progress, sent: Send, event: Answered | Raised) -> State:
    if isinstance(event, Raised):
        if (refusal := read_error(event.error)) is None:
            return State(turn, progress, Propagate(event.error))
        return _refused(turn, progress, sent, Failed(sent.route, refusal, event.error))
    if (refusal := refusal_in(event.response)) is None:
        return _served(turn, progress, sent, event.response)
    failed = Failed(sent.route, refusal, event.response)
    if event.committed:  # The prompt was taken, so this is no evidence about it.
        return _move_on(turn, evolve(progress, waiting=()), failed)
    return _refused(turn, progress, sent, failed)


def _refused(turn: Turn, progress: Progress, sent: Send, failed: Failed) -> State:
    refusal = failed.refusal
    if not refusal.is_overflow:
        return _move_on(turn, progress, failed)
    if sent.mark:
        evidence = after_overflow(sent.route, sent.mark, sent.request, refusal, turn.now, sent.limit)
        progress = evolve(progress, ledger=progress.ledger.record(evidence))
    known = with_stated_limit(_known(sent.lookup, sent.limit), refusal.limit_tokens)
    return _move_on(turn, progress, failed, _refit(sent.candidate, sent.references, known, refusal))


def _served(turn: Turn, progress: Progress, sent: Send, response: object) -> State:
    route, ledger, attempts = sent.route, progress.ledger, progress.attempts
    usage = read_usage(response).value_or(None)
    reading = usage.reading_on(route) if usage else None
    truncated = due = False
    if reading:
        limit = limit_after(reading.tokens, sent.limit)
        known = _known(sent.lookup, limit)
        fell = sent.earlier is not None and reading.tokens < sent.earlier.tokens
        # A prompt that takes the very last token of the window was cut to it.
        truncated = fell or (isinstance(known, Capacity) and reading.tokens == known.window_tokens)
        due = truncated or (isinstance(known, Capacity) and turn.policy.is_past(reading, known))
        if sent.mark and not fell:  # After a fall, the earlier count is still the better lower bound.
            ledger = ledger.record(Evidence(route, sent.mark, Counted(reading.tokens), turn.now, limit))
    served = Served(route, response, sent.request, sent.verdict, attempts, sent.references, reading, due, truncated)
    return State(turn, Progress(ledger, attempts, sessions=progress.sessions), Done(Success(served)))
