"""Say whether a later route may be asked before one that was put off as nearly full. ADR 0027 has the rules."""

from routefit_core.fallback import cuts
from routefit_core.fallback import evidence as findings
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.routes import Route
from routefit_core.routing.before_call import is_known_to_cut
from routefit_core.routing.state import Call, ProbeStatus, Progress

_CLEARLY_LARGER = 2  # Another tokenizer may make nearly twice the tokens of the same text.
_NEARLY_FULL = (Reason.TOO_FULL, Reason.MAY_CUT)


def a_safer_one_waits(progress: Progress, call: Call) -> bool:
    """A route that was put off as nearly full may well take the request, as it would have without routefit.

    So a later one does not go before it at the risk of cutting the prompt and not saying so.
    """
    waiting = [one for one in progress.attempts if isinstance(one, Verdict) and one.reason in _NEARLY_FULL]
    if not waiting or call.probe_status is not ProbeStatus.CANNOT_ASK or not call.draft.is_whole:
        return False
    one_would_refuse = any(not is_known_to_cut(one.route, progress.ledger) for one in waiting)
    if one_would_refuse and is_known_to_cut(call.route, progress.ledger):
        return True
    if any(_risks_a_stream(progress, call, one) for one in waiting):
        return True
    if call.window.likely is None:  # Nothing says that this route is any safer.
        return _one_has_given_way(progress) or _has_cut(call.route, progress.ledger)
    return _seems_too_small(call, max(one.limit_tokens or 0 for one in waiting))


def _risks_a_stream(progress: Progress, call: Call, waiting: Verdict) -> bool:
    """A stream that is cut can't be taken back, so it needs a better reason to go past the route that waits."""
    if not progress.turn.is_stream or progress.compaction.use_every_window:
        return False
    limit_tokens = waiting.limit_tokens or 0
    if call.window.likely and call.window.likely_tokens <= limit_tokens:
        return True
    if call.window.likely_tokens >= _CLEARLY_LARGER * limit_tokens or is_known_to_cut(waiting.route, progress.ledger):
        return False
    if progress.window(waiting.route).is_stated:  # It has refused before, so to ask it risks only another refusal.
        return True
    baseline = cuts.baseline_for(progress.ledger.get(waiting.route), call.draft)
    return cuts.estimate_of(call.draft, baseline, cuts.FIRST_SCALE).tokens <= limit_tokens


def _has_cut(route: Route, ledger: Ledger) -> bool:
    evidence = ledger.get(route)
    return evidence is not None and isinstance(evidence.finding, findings.Cut)


def _one_has_given_way(progress: Progress) -> bool:
    return any(isinstance(one, Verdict) and one.reason is Reason.SAFER_ONE_WAITS for one in progress.attempts)


def _seems_too_small(call: Call, other_limit_tokens: int) -> bool:
    """Its limit is no larger than the other's, and is under its own estimate of the request."""
    limit_tokens = call.window.trusted_tokens
    if limit_tokens is None or limit_tokens > other_limit_tokens:
        return False
    estimate = call.estimate or cuts.estimate_of(call.draft, call.baseline, cuts.FIRST_SCALE)
    return estimate.tokens > limit_tokens
