"""Accept no summary of a prompt that was cut. It would stand for messages that its writer never saw. See ADR 0027."""

from routefit_core.fallback.cuts import LEAST_WINDOW_TOKENS, Estimate, is_exactly_a_window
from routefit_core.fallback.evidence import Counted
from routefit_core.fallback.outcomes import Failed, Spoilt
from routefit_core.routes import Reading, Route, Source
from routefit_core.routing.after_call import finding_of_count
from routefit_core.routing.state import Call, ProbeStatus, Progress
from routefit_core.wire.replies import Answer, Stop


def may_be_cut_unseen(call: Call) -> bool:
    """Only a route that is known to cut, and can't be probed, has an estimate.

    It may drop old messages and still give a likely count, so it is sent only pieces. A piece is one message, and a
    server that cuts one fills its window with the rest. The count does show that.
    """
    return call.estimate is not None


def was_read_whole(progress: Progress, sent: Call, received: Call, answer: Answer) -> bool:
    """`received` is the call as later middleware left it."""
    if answer.stop is Stop.WINDOW_FULL:
        return False
    if sent.estimate and _may_fill_the_window(progress, sent.route, answer.prompt_tokens, sent.estimate):
        return False
    if not answer.prompt_tokens:
        return True
    count = finding_of_count(progress, received, answer, answer.prompt_tokens)
    if not isinstance(count, Counted) or count.is_doubtful:
        return False
    # Only an answer's count can show that a route's counts are rough. A summary's may be the one that was cut.
    is_known_to_be_rough = progress.ledger.habits_of(sent.route).has_rough_counts
    return not count.is_rough or is_known_to_be_rough or received.probe_status is ProbeStatus.FITS


def _may_fill_the_window(progress: Progress, route: Route, tokens: int | None, estimate: Estimate) -> bool:
    known_tokens = _tokens_known_to_fit(progress, route)
    if not tokens:  # A route that gives no counts shows nothing, so the host's `at_tokens` is trusted too.
        return estimate.tokens > max(known_tokens, progress.compaction.at_tokens or 0)
    if is_exactly_a_window(tokens):  # A host may have declared more than its server runs with.
        return True
    return progress.turn.policy.required_tokens(Reading(route, tokens)) > known_tokens


def _tokens_known_to_fit(progress: Progress, route: Route) -> int:
    """The route's limit, or any count that it has given. Even a prompt that was cut fits the window afterwards."""
    known = [LEAST_WINDOW_TOKENS]
    capacity = progress.window(route).likely
    if capacity and capacity.source is not Source.CATALOG:  # A server may run a catalog's model with less.
        known.append(capacity.limit_tokens)
    evidence = progress.ledger.get(route)
    if evidence and isinstance(evidence.finding, Counted):
        known.append(evidence.finding.tokens)
    cut = [one for one in progress.attempts if isinstance(one, Failed) and one.spoilt is Spoilt.CUT]
    known += [one.refusal.prompt_tokens or 0 for one in cut if one.route == route]
    known += [one.reading.tokens for one in progress.report.calls if one.reading and one.route == route]
    return max(known)
