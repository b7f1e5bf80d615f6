"""Say whether a later route may be asked before one that was put off as nearly full. ADR 0027 has the rules.

The earlier route may well take the request, as it would have without routefit. So a later one does not go before it at
the risk of cutting the prompt and not saying so.
"""

from routefit_core.fallback import cuts
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.routing.before_call import is_known_to_cut, prepare_call
from routefit_core.routing.state import Call, ProbeStatus, Progress, Round

_CLEARLY_LARGER = 2  # Another tokenizer may make nearly twice the tokens of the same text.
_NEARLY_FULL = (Reason.TOO_FULL, Reason.MAY_CUT)
_SKIPS_BY_NUMBERS_ALONE = (Reason.TOO_FULL, Reason.OUTGROWN, Reason.OUTPUT_CAPPED)
"""Such a route has not refused the request, so it may be one that would cut it."""


def round_to_wait_for(progress: Progress, call: Call, verdict: Verdict) -> Round | None:
    """When the route in hand is asked, if it must give way to a safer one. `verdict` is its own."""
    if not _could_cut_unseen(call, verdict):
        return None
    put_off = [one for one in progress.attempts if isinstance(one, Verdict) and one.reason in _NEARLY_FULL]
    if not any(_gives_way(progress, call, one) for one in put_off):  # The usual case, settled before the slower test
        return None
    waiting = [one for one in put_off if not _is_outgrown(progress, call, one)]
    if not any(_gives_way(progress, call, one) for one in waiting):
        return None
    return _round_behind(call, verdict, waiting)


def _round_behind(call: Call, verdict: Verdict, waiting: list[Verdict]) -> Round:
    is_suspect = verdict.skip or any(_is_no_larger(call, one) for one in waiting)
    if is_suspect or any(one.reason is Reason.MAY_CUT for one in waiting):
        return Round.CUTTING
    return Round.NEARLY_FULL  # Nothing speaks against it, so it comes straight after the routes that it waits for.


def _could_cut_unseen(call: Call, verdict: Verdict) -> bool:
    has_not_refused = not verdict.skip or verdict.reason in _SKIPS_BY_NUMBERS_ALONE
    return has_not_refused and call.probe_status is ProbeStatus.CANNOT_ASK and call.draft.is_whole


def _gives_way(progress: Progress, call: Call, waiting: Verdict) -> bool:
    would_refuse = not is_known_to_cut(waiting.route, progress.ledger)
    if would_refuse and is_known_to_cut(call.route, progress.ledger):
        return True
    if _risks_a_stream(progress, call, waiting):
        return True
    if call.window.likely is None:  # Nothing says that this route is any safer than one that has given way.
        return any(isinstance(one, Verdict) and one.reason is Reason.SAFER_ONE_WAITS for one in progress.attempts)
    return _is_no_larger(call, waiting) and _seems_too_small(call)


def _risks_a_stream(progress: Progress, call: Call, waiting: Verdict) -> bool:
    """A stream that is cut can't be taken back, so it needs a better reason to go past the route that waits."""
    if not progress.turn.is_stream or progress.compaction.use_every_window:
        return False
    limit_tokens = waiting.limit_tokens or 0
    cuts_at_an_unknown_size = call.window.likely is None and is_known_to_cut(call.route, progress.ledger)
    if cuts_at_an_unknown_size or _is_no_larger(call, waiting):
        return True
    if call.window.likely_tokens >= _CLEARLY_LARGER * limit_tokens or is_known_to_cut(waiting.route, progress.ledger):
        return False
    if progress.window(waiting.route).is_stated:  # It has refused before, so to ask it risks only another refusal.
        return True
    baseline = prepare_call(progress, waiting.route, call.prompt).baseline
    return cuts.estimate_of(call.draft, baseline, cuts.FIRST_SCALE).tokens <= limit_tokens


def _is_outgrown(progress: Progress, call: Call, put_off: Verdict) -> bool:
    """A nearly full route's count may be many turns old. If what has been added can't fit, nobody waits for it."""
    limit_tokens = progress.window(put_off.route).trusted_tokens
    if put_off.reason is not Reason.TOO_FULL or limit_tokens is None:
        return False
    baseline = prepare_call(progress, put_off.route, call.prompt).baseline
    return baseline is not None and baseline.least_tokens(unless_within=limit_tokens) > limit_tokens


def _is_no_larger(call: Call, waiting: Verdict) -> bool:
    return call.window.likely is not None and call.window.likely_tokens <= (waiting.limit_tokens or 0)


def _seems_too_small(call: Call) -> bool:
    limit_tokens = call.window.trusted_tokens
    if limit_tokens is None:
        return False
    estimate = call.estimate or cuts.estimate_of(call.draft, call.baseline, cuts.FIRST_SCALE)
    return estimate.tokens > limit_tokens
