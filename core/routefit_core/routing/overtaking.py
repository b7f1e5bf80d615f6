"""Say when a route that is put off is asked after all, and who may go before it. ADRs 0015 and 0027 have the rules.

A route that is only nearly full may well take the request, as it would have without routefit. So a later one does not
go before it at the risk of cutting the prompt and not saying so.
"""

from routefit_core.fallback import cuts
from routefit_core.fallback.evidence import Counted
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.routes import Route
from routefit_core.routing.before_call import is_known_to_cut, prepare_call
from routefit_core.routing.state import Call, ProbeStatus, Progress, Round

_CLEARLY_LARGER = 2  # Another tokenizer may make nearly twice the tokens of the same text.
LATER_ROUNDS = {
    Reason.TOO_FULL: Round.NEARLY_FULL,
    Reason.SAFER_ONE_WAITS: Round.NEARLY_FULL,
    Reason.KEEPS_FAILING: Round.FAILING,
    Reason.REFUSED_BEFORE: Round.REFUSED,
    Reason.OUTGROWN: Round.REFUSED,
    Reason.CUT_BEFORE: Round.CUTTING,
    Reason.MAY_CUT: Round.CUTTING,
}
"""The skips that rest on evidence, and when such a route is asked after all. Any other skip excludes the route."""


def later_round(call: Call, reason: Reason) -> Round | None:
    """The round in which a route that is skipped for this reason is asked, if there is one."""
    if reason is Reason.MAY_CUT and _may_have_room(call):  # Its estimate may be too high.
        return Round.NEARLY_FULL
    return LATER_ROUNDS.get(reason)


def must_give_way(progress: Progress, call: Call) -> bool:
    """Say whether the route in hand, which nothing else speaks against, waits for a nearly full one."""
    if progress.turn.only_summarises:
        return False
    for route in _nearly_full_round(progress):
        if is_safe_beside(progress, call, progress.window(route).cutting_tokens):
            continue
        if _may_have_room(prepare_call(progress, route, call.prompt)):
            return True
    return False


def is_safe_beside(progress: Progress, call: Call, other_tokens: int | None) -> bool:
    """Say whether a route can be trusted not to cut, unseen, what another route holds in so many tokens."""
    if call.probe_status is not ProbeStatus.CANNOT_ASK or not call.draft.is_whole:
        return True
    is_known_to_refuse = call.window.is_stated and not is_known_to_cut(call.route, progress.ledger)
    if is_known_to_refuse:
        return True
    return other_tokens is not None and _tokens_held(progress, call) >= _CLEARLY_LARGER * other_tokens


def has_one_given_way(progress: Progress) -> bool:
    """Say whether a route that nothing speaks against is still waiting behind the one in hand."""
    skips = [one for one in progress.attempts if isinstance(one, Verdict)]
    gave_way = [skip.route for skip in skips if skip.reason is Reason.SAFER_ONE_WAITS]
    return any(route in gave_way for route in _nearly_full_round(progress))


def _nearly_full_round(progress: Progress) -> list[Route]:
    return [one.route for one in progress.queue[1:] if one.round is Round.NEARLY_FULL]


def _tokens_held(progress: Progress, call: Call) -> int:
    """What a route's window is known to hold. Even the count of a cut prompt is within it."""
    evidence = progress.ledger.get(call.route)
    counted_tokens = evidence.finding.tokens if evidence and isinstance(evidence.finding, Counted) else 0
    return max(counted_tokens, call.known_tokens or 0)


def _may_have_room(call: Call) -> bool:
    """Only the fewest tokens that the request can take rule a route out. No estimate does."""
    limit_tokens = call.window.trusted_tokens
    if limit_tokens is None:
        return True
    baseline = call.baseline or cuts.from_nothing(call.draft)
    return baseline.least_tokens(unless_within=limit_tokens) <= limit_tokens
