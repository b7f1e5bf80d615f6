"""Say when a route that is put off is asked after all, and who may go before it. ADRs 0015 and 0027 have the rules.

A route that is only nearly full may well take the request, as it would have without routefit. A later route might cut
the prompt and not say so. If there is reason to fear that, it gives way: it waits behind the nearly full one.
"""

from routefit_core.fallback import cuts
from routefit_core.fallback.verdicts import Reason, Verdict
from routefit_core.routes import Route
from routefit_core.routing.before_call import is_known_to_cut, prepare_call
from routefit_core.routing.state import Call, ProbeStatus, Progress, Round

_CLEARLY_LARGER = 2  # Another tokenizer may make nearly twice the tokens of the same text.
LATER_ROUNDS = {
    Reason.TOO_FULL: Round.NEARLY_FULL,
    Reason.MAY_CUT: Round.NEARLY_FULL,
    Reason.SAFER_ONE_WAITS: Round.NEARLY_FULL,
    Reason.KEEPS_FAILING: Round.FAILING,
    Reason.REFUSED_BEFORE: Round.REFUSED,
    Reason.OUTGROWN: Round.REFUSED,
    Reason.CUT_BEFORE: Round.CUTTING,
}
"""The skips that rest on evidence, and when such a route is asked after all. Any other skip excludes the route."""


def later_round(call: Call, reason: Reason) -> Round | None:
    """The round in which a route that is skipped for this reason is asked, if there is one."""
    surely_cuts = reason is Reason.MAY_CUT and not _may_have_room(call)
    return Round.CUTTING if surely_cuts else LATER_ROUNDS.get(reason)


def must_give_way(progress: Progress, call: Call) -> bool:
    """Say whether the route in hand, which would be asked now, waits for an earlier one that may have room."""
    has_summarised = progress.report.messages > 0  # The others were put off for a longer request than this one.
    if has_summarised or progress.turn.only_summarises:
        return False
    return any(_waits_for(progress, call, route) for route in _waiting_routes(progress))


def _waits_for(progress: Progress, call: Call, earlier_route: Route) -> bool:
    limit_tokens = progress.window(earlier_route).cutting_tokens
    if is_safe(progress, call, beside_tokens=limit_tokens):
        return False
    has_given_way = earlier_route in _routes_that_gave_way(progress)
    has_reason_to_wait = has_given_way or is_suspect(progress, call, beside_tokens=limit_tokens)
    if not (has_reason_to_wait or progress.turn.is_stream):  # The usual case, settled before any history is read
        return False
    earlier = prepare_call(progress, earlier_route, call.prompt)
    return (has_reason_to_wait or _risks_only_a_refusal(progress, earlier)) and _may_have_room(earlier)


def has_one_given_way(progress: Progress) -> bool:
    """Say whether a route is still waiting that gave way to the one in hand."""
    gave_way = _routes_that_gave_way(progress)
    return any(route in gave_way for route in _waiting_routes(progress))


def must_keep_a_doubted_answer(progress: Progress) -> bool:
    """It may be whole. If nothing better is in hand or waiting, to drop it would only let the host end the turn."""
    return progress.turn.is_last_chance and progress.cut is None and not _waiting_routes(progress)


def is_safe(progress: Progress, call: Call, *, beside_tokens: int | None) -> bool:
    """Say whether this route is sure not to cut, unseen, a text that takes another route at most so many tokens."""
    can_be_probed = call.probe_status is not ProbeStatus.CANNOT_ASK
    host_allows_a_cut = not call.draft.is_whole
    if can_be_probed or host_allows_a_cut or _is_known_to_refuse(progress, call):
        return True
    return beside_tokens is not None and call.window.likely_tokens >= _CLEARLY_LARGER * beside_tokens


def is_suspect(progress: Progress, call: Call, *, beside_tokens: int | None) -> bool:
    """Say whether something speaks against a route that is not safe: it cuts, or it has no more than so many tokens."""
    is_no_larger = call.window.likely is not None and call.window.likely_tokens <= (beside_tokens or 0)
    return is_no_larger or is_known_to_cut(call.route, progress.ledger)


def _risks_only_a_refusal(progress: Progress, call: Call) -> bool:
    """A stream that is cut can't be taken back. So it stays on a route that refuses, or that seems to have room."""
    if is_known_to_cut(call.route, progress.ledger):
        return False
    if _is_known_to_refuse(progress, call):
        return True
    return cuts.estimate_of(call.draft, call.baseline, cuts.FIRST_SCALE).tokens <= call.window.likely_tokens


def _is_known_to_refuse(progress: Progress, call: Call) -> bool:
    return call.window.is_stated and not is_known_to_cut(call.route, progress.ledger)


def _may_have_room(call: Call) -> bool:
    """Only the fewest tokens that the request can take rule a route out, and only at a limit that is no guess."""
    limit_tokens = call.window.trusted_tokens
    if limit_tokens is None:
        return True
    baseline = call.baseline or cuts.from_nothing(call.draft)
    return baseline.least_tokens(unless_within=limit_tokens) <= limit_tokens


def _waiting_routes(progress: Progress) -> list[Route]:
    """Those that were put off as nearly full, and those that gave way to them."""
    return [one.route for one in progress.queue[1:] if one.round is Round.NEARLY_FULL]


def _routes_that_gave_way(progress: Progress) -> list[Route]:
    skips = [one for one in progress.attempts if isinstance(one, Verdict)]
    return [skip.route for skip in skips if skip.reason is Reason.SAFER_ONE_WAITS]
