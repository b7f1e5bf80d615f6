"""Assess a route's reply: accept it, fall back, or retry with an adjustment."""

from attrs import evolve, frozen

from routefit_core.capacity import Capacity, Missing, with_stated_limit
from routefit_core.fallback.evidence import Counted, Evidence, after_overflow, limit_after
from routefit_core.references.block import References
from routefit_core.references.budget import Explicit
from routefit_core.routes import Reading
from routefit_core.routing.actions import Send
from routefit_core.routing.judging import limited
from routefit_core.routing.state import Call, Try, Turn
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.replies import Answer

MAX_RETRIES = 3


@frozen
class Accept:
    evidence: Evidence | None
    reading: Reading | None = None
    rollover_due: bool = False
    truncated: bool = False


@frozen
class FallBack:
    evidence: Evidence | None


@frozen
class Retry:
    """Fall back, and come back to this route with an adjustment if no other serves."""

    evidence: Evidence | None
    adjusted: Try


def assess_answer(turn: Turn, sent: Send, call: Call, answer: Answer) -> Accept:
    if answer.prompt_tokens is None:
        return Accept(None)
    reading, limit = Reading(sent.route, answer.prompt_tokens), limit_after(answer.prompt_tokens, call.limit)
    capacity = limited(call.lookup, limit)
    fell = call.earlier is not None and reading.tokens < call.earlier.tokens
    # A prompt that takes the very last token of the window was cut to it.
    truncated = fell or (isinstance(capacity, Capacity) and reading.tokens == capacity.window_tokens)
    due = truncated or (isinstance(capacity, Capacity) and turn.policy.is_past(reading, capacity))
    if fell or not call.fingerprint:  # After a fall, the earlier count is still the better lower bound.
        return Accept(None, reading, due, truncated)
    evidence = Evidence(sent.route, call.fingerprint, Counted(reading.tokens), turn.now, limit)
    return Accept(evidence, reading, due, truncated)


def assess_refusal(turn: Turn, current: Try, sent: Send, call: Call, refusal: Refusal) -> FallBack | Retry:
    if not refusal.is_overflow:
        return FallBack(None)
    evidence = None
    if call.fingerprint:
        evidence = after_overflow(sent.route, call.fingerprint, call.settings, refusal, turn.now, call.limit)
    capacity = with_stated_limit(limited(call.lookup, call.limit), refusal.limit_tokens)
    adjusted = with_smaller_references(current, sent.references, capacity, refusal.excess_tokens or 0)
    return Retry(evidence, adjusted) if adjusted else FallBack(evidence)


def with_smaller_references(
    current: Try, sent: References | None, capacity: Capacity | Missing, excess_tokens: int = 0
) -> Try | None:
    """Plan another try with smaller references, unless they are explicit or can't be the cause."""
    if sent is None or isinstance(sent.budget, Explicit) or current.retries == MAX_RETRIES:
        return None
    sizes = [snapshot.size_bytes for snapshot in sent.snapshots]
    if excess_tokens > sum(sizes):  # No token is shorter than a byte.
        return None
    # With a trusted window the cap has brought the size near the mark. Without one, go down faster.
    is_near = isinstance(capacity, Capacity) and capacity.may_skip
    return evolve(current, retries=current.retries + 1, max_bytes=max(sizes) // (2 if is_near else 4))
