"""Decide from a routing turn whether to summarise first, and on which routes. ADR 0023 has the rules."""

from collections.abc import Mapping
from typing import TypeAlias

from attrs import evolve, frozen

from routefit_core.capacity import Capacity, Missing
from routefit_core.compaction.keeping import Split, split_of
from routefit_core.compaction.policy import DEFAULT_COMPACTION, CompactionPolicy
from routefit_core.compaction.timing import is_due, is_waiting, is_worth_it, wins_route_back
from routefit_core.fallback.evidence import Counted, advisory_capacity, is_about
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.verdicts import Reason, Verdict, summary_window
from routefit_core.remedies import Remedy
from routefit_core.routes import Reading, Route
from routefit_core.routing.actions import Send
from routefit_core.routing.judging import prepare_call
from routefit_core.routing.state import Call, State, Turn
from routefit_core.wire.prompts import Prompt

Lookups: TypeAlias = Mapping[Route, Capacity | Missing]


@frozen
class SummaryPlan:
    """The routes to ask, in order. `piece_bytes` is what the largest window should take in a fold."""

    chain: tuple[Route, ...]
    instruction: str
    output_tokens: int | None
    piece_bytes: int | None

    def without(self, routing: State) -> "SummaryPlan | None":
        """The routes that are left after the one whose summary was rejected."""
        rest = tuple(route for route in self.chain if route != _server_of(routing))
        return evolve(self, chain=rest) if rest else None

    def led_by(self, routing: State) -> "SummaryPlan":
        return evolve(self, chain=tuple(sorted(self.chain, key=lambda route: route != _server_of(routing))))


def early_split(routing: State, prompt: Prompt, lookups: Lookups) -> Split | None:
    """What to summarise before the turn's first call, if it is time to."""
    turn, ledger, sent, call = routing.turn, routing.ledger, routing.action, routing.pending
    if not (isinstance(sent, Send) and isinstance(call, Call) and turn.compaction):
        return None
    may_move_on = turn.compaction.use_every_window and sent.route != (turn.pin or turn.chain[-1])
    is_due_here = not may_move_on and _is_due_on(turn, ledger, sent.route, call)
    lost = _route_to_win_back(routing, sent, turn.compaction)
    if not (lost or is_due_here) or is_waiting(ledger.summary_failed_at, len(prompt.messages)):
        return None
    split, draft = split_of(prompt, keeps_tail=True), evolve(call.draft, prompt=prompt)
    if not split.dropped or not is_worth_it(split, draft):
        return None
    if is_due_here:
        return split
    helps = lost and wins_route_back(split, draft, ledger.get(lost), _capacity(turn, ledger, lost, lookups))
    return split if helps else None


def _route_to_win_back(routing: State, sent: Send, compaction: CompactionPolicy) -> Route | None:
    """The first route that was skipped for size, or else the one in hand if it is asked only as a last resort."""
    skipped = [one.route for one in routing.attempts if isinstance(one, Verdict) and one.remedy is Remedy.COMPACT]
    if skipped and not compaction.use_every_window:
        return skipped[0]
    return sent.route if sent.verdict.reason is Reason.LAST_RESORT else None


def plan_for(turn: Turn, ledger: Ledger, prompt: Prompt, lookups: Lookups) -> SummaryPlan:
    """The route that measured the longest prefix has it cached, and goes first. Without room it goes last."""
    compaction, chain = turn.compaction or DEFAULT_COMPACTION, (turn.pin,) if turn.pin else turn.chain
    capacities = {route: _capacity(turn, ledger, route, lookups) for route in chain}
    known = [capacity for capacity in capacities.values() if capacity]
    # The summary has to fit the smallest window too, or it would win no route back.
    reserve = compaction.reserve_tokens(min(known, key=lambda capacity: capacity.limit_tokens, default=None))
    asked = [tokens for route in chain if (tokens := prompt.settings_for(route).output_tokens)]
    output_tokens = max(reserve, *asked) if asked else None
    if measured := _measured(ledger, chain, prompt):
        holder, count = measured
        capacity, used = capacities[holder], Reading(holder, count.tokens + count.answer_tokens)
        spare_tokens = capacity.window_tokens - summary_window(used, reserve, turn.policy) if capacity else None
        others = tuple(route for route in chain if route != holder)
        chain = (*others, holder) if spare_tokens is not None and spare_tokens < 0 else (holder, *others)
        if output_tokens and spare_tokens is not None and spare_tokens >= 0:
            output_tokens = min(output_tokens, reserve + spare_tokens)
    piece_bytes = 2 * max(capacity.limit_tokens for capacity in known) if len(known) == len(chain) else None
    return SummaryPlan(chain, compaction.request_for(reserve), output_tokens, piece_bytes)


def _is_due_on(turn: Turn, ledger: Ledger, route: Route, call: Call) -> bool:
    evidence = ledger.get(route)
    capacity = advisory_capacity(call.lookup, ledger.limit(route), turn.now, turn.policy)
    if not (evidence and capacity and turn.compaction and isinstance(count := evidence.finding, Counted)):
        return False
    is_near = is_due(Reading(route, count.tokens), count.answer_tokens, capacity, turn.policy, turn.compaction)
    return is_near and is_about(evidence, call.draft)


def _measured(ledger: Ledger, chain: tuple[Route, ...], prompt: Prompt) -> tuple[Route, Counted] | None:
    longest, found = 0, None
    for route in chain:
        evidence = ledger.get(route)
        if evidence and isinstance(evidence.finding, Counted) and evidence.fingerprint.length > longest:
            call = prepare_call(ledger, route, Missing.CAPACITY, prompt)
            if call.baseline or is_about(evidence, call.draft):
                longest, found = evidence.fingerprint.length, (route, evidence.finding)
    return found


def _capacity(turn: Turn, ledger: Ledger, route: Route, lookups: Lookups) -> Capacity | None:
    return advisory_capacity(lookups.get(route, Missing.CAPACITY), ledger.limit(route), turn.now, turn.policy)


def _server_of(routing: State) -> Route | None:
    return routing.served.route if routing.served else None
