"""Decide when to ask Ollama whether a request fits, and take in what it says. ADR 0029 has the rules."""

from attrs import evolve

from routefit_core.capacity import Capacity
from routefit_core.fallback.cuts import LEAST_WINDOW_TOKENS, most_tokens
from routefit_core.fallback.evidence import Draft, LearnedLimit, is_fresh
from routefit_core.routing.state import Call, Fit, Probe, Probed, Progress, Replied, Send, Summarise, Turn
from routefit_core.wire.listings import read_listing
from routefit_core.wire.ollama import probe_of, read_probe

_LEAST_TRAINED_TOKENS = 2_048


def needs_probe(turn: Turn, progress: Progress, call: Call) -> bool:
    if call.fit is not Fit.UNASKED:
        return False
    limit_tokens = call.window.trusted_tokens or LEAST_WINDOW_TOKENS // 2
    if call.prompt.settings.window_tokens and not _knows_window(turn, progress, call):
        limit_tokens = min(limit_tokens, _LEAST_TRAINED_TOKENS)  # No model gets more than it was trained for.
    return (
        most_tokens(call.draft, progress.ledger.get(call.route), progress.ledger.habits_of(call.route)) > limit_tokens
    )


def probe_for(turn: Turn, progress: Progress, sent: Send | Summarise, reply: Replied | None = None) -> Probe:
    marked = evolve(sent.call, draft=Draft(probe_of(sent.prompt), None))
    return Probe(marked, not _knows_window(turn, progress, sent.call), sent, reply)


def after_probe(turn: Turn, progress: Progress, probe: Probe, event: Probed) -> tuple[Progress, Fit]:
    route, ledger = probe.route, progress.ledger
    if isinstance(running := read_listing(event.running, route.model), Capacity):
        reported_tokens = probe.call.window.reported_tokens
        ledger = ledger.with_limit(
            route, LearnedLimit(route.key, running.limit_tokens, turn.now, True, reported_tokens)
        )
    fits = read_probe(probe.waiting.prompt, event.rendered)
    if fits is None:
        ledger = ledger.with_habits(route, turn.now, probe_failed_at=turn.now)
        return evolve(progress, ledger=ledger, unprobed=progress.unprobed | {route}), Fit.UNKNOWN
    return evolve(progress, ledger=ledger), Fit.FITS if fits else Fit.TOO_LONG


def _knows_window(turn: Turn, progress: Progress, call: Call) -> bool:
    """Say whether the server itself has lately told its window."""
    limit = progress.ledger.limit(call.route)
    is_same = limit is not None and limit.is_stated and limit.reported_tokens == call.window.reported_tokens
    return is_same and limit is not None and is_fresh(limit.taken_at, turn.now, turn.policy.evidence_seconds)
