"""Build the request that one route would get, and judge the route on its own evidence about that request."""

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.compaction.summaries import Summary, summary_for
from routefit_core.compaction.views import view_of
from routefit_core.errors import BadInput
from routefit_core.fallback.cuts import Baseline, baseline_for, cutting_limit, estimate_of, from_nothing, scale_of
from routefit_core.fallback.evidence import Counted, Cut, Draft, Refused, Rejected, finding_for, has_more_room, is_fresh
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.verdicts import Reason, Verdict, is_blind, judge
from routefit_core.references.block import Placed, render_citations, with_blocks
from routefit_core.references.citing import Citation, checked_citations, entering_positions, find_citations, with_ids
from routefit_core.references.staging import Unstaged, unstaged
from routefit_core.routes import UNNAMED, Reading, Route
from routefit_core.routing.state import Call, Fit, Mentions, Progress, Round, Shaped, Try, Turn
from routefit_core.wire.digests import digests_of
from routefit_core.wire.ollama import is_hosted, is_ollama
from routefit_core.wire.prompts import Prompt, read_request

_PROBE_PAUSE_SECONDS = 3_600
_BARS = {Refused: Reason.REFUSED_BEFORE, Cut: Reason.CUT_BEFORE, Rejected: Reason.KEEPS_FAILING}
LATER_ROUNDS = {
    Reason.TOO_FULL: Round.NEARLY_FULL,
    Reason.KEEPS_FAILING: Round.FAILING,
    Reason.REFUSED_BEFORE: Round.REFUSED,
    Reason.OUTGROWN: Round.REFUSED,
    Reason.CUT_BEFORE: Round.CUTTING,
    Reason.MAY_CUT: Round.CUTTING,
}
"""The skips that rest on evidence, and when such a route is asked after all. Any other skip excludes the route."""


def read_history(turn: Turn, request: object) -> Result[Unstaged, BadInput]:
    is_staged = turn.mentions is Mentions.STAGED
    return read_request(request).map(lambda prompt: unstaged(prompt) if is_staged else Unstaged(prompt, {}))


def citations_to_read(turn: Turn, progress: Progress, prompt: Prompt) -> Result[tuple[Citation, ...], BadInput]:
    new = entering_positions(prompt)
    citations = find_citations(prompt, new, progress.ledger.renderings) if turn.mentions is Mentions.READ else []
    if turn.cited and not new:
        return Failure(BadInput("sessions are cited, but the request does not end in a user message"))
    if citations:  # What the first route's view leaves out, every route's does.
        citations = _in_view(citations, prompt, _summary_of(turn, progress, Try(turn.chain[0])))
    return checked_citations(
        with_ids(citations, new, turn.cited) if turn.cited else citations, turn.budget, turn.own_id
    )


def needs_window(turn: Turn, progress: Progress, route: Route) -> bool:
    """Say whether a new citation's budget waits on the route's window."""
    return turn.budget.needs_capacity and any(citation.is_new for citation in _citations(progress, route))


def shape(turn: Turn, progress: Progress, current: Try) -> Result[Shaped, BadInput]:
    history, summary = progress.history(current.route), _summary_of(turn, progress, current)
    placed: tuple[Placed, ...] = ()
    if excerpts := progress.histories[current.route].excerpts or progress.excerpts:
        citations = _in_view(_citations(progress, current.route), history, summary)
        capacity, renderings = progress.window(turn, current.route).current, progress.ledger.renderings
        rendered = render_citations(citations, excerpts, capacity, turn.budget, renderings, current.reference_bytes)
        if isinstance(rendered, Failure):
            return Failure(rendered.failure())
        history = with_blocks(history, placed := rendered.unwrap())
    most_bytes = current.shortening.most_bytes if current.shortening else None
    return Success(Shaped(history, placed, view_of(history, summary, progress.ledger.view, most_bytes)))


def prepare_call(turn: Turn, progress: Progress, route: Route, prompt: Prompt) -> Call:
    if route.model == UNNAMED:
        prompt = evolve(prompt, settings=evolve(prompt.settings, leaves_evidence=False))
    evidence = progress.ledger.get(route)
    draft = Draft(prompt, digests_of(prompt, [evidence.fingerprint.length] if evidence else ()))
    baseline, habits = baseline_for(evidence, draft), progress.ledger.habits_of(route)
    window, scale = progress.window(turn, route), scale_of(route, evidence, habits)
    if not scale or not draft.is_whole:
        return Call(route, window, draft, baseline, None, Fit.UNKNOWN)
    failed_at = habits.probe_failed_at
    has_failed = route in progress.unprobed or (
        failed_at is not None and is_fresh(failed_at, turn.now, _PROBE_PAUSE_SECONDS)
    )
    can_probe = route in turn.can_probe and prompt.messages and not has_failed and not is_hosted(route)
    if can_probe and (habits.is_ollama or is_ollama(route)):
        return Call(route, window, draft, baseline, None, Fit.UNASKED)
    # The count of a request that may have been cut is only a lower bound, so no estimate builds on it.
    is_exact = evidence and isinstance(evidence.finding, Counted) and not evidence.finding.is_doubtful
    return Call(route, window, draft, baseline, estimate_of(draft, baseline if is_exact else None, scale), Fit.UNKNOWN)


def judge_route(turn: Turn, ledger: Ledger, call: Call) -> Verdict:
    route, window = call.route, call.window
    evidence, limit = ledger.get(route), ledger.limit(route)
    finding = finding_for(evidence, call.draft, turn.now, turn.policy)
    is_void = evidence is not None and has_more_room(window.lookup, evidence.reported_tokens, limit)
    verdict = judge(
        route,
        window.current,
        Reading(route, finding.tokens) if isinstance(finding, Counted) else None,
        turn.policy,
        barred=None if is_void else _BARS.get(type(finding)),
        has_images=is_blind(window.current) and call.prompt.has_images,  # The first test only saves the scan.
        summary_tokens=turn.summary_tokens,
    )
    if not verdict.skip and (limit_tokens := window.trusted_tokens):
        baseline = _baseline_to_judge(turn, verdict, call)
        least_tokens = baseline.least_tokens(unless_within=limit_tokens) if baseline else 0
        if least_tokens > limit_tokens:
            return evolve(verdict, reason=Reason.OUTGROWN, required_tokens=least_tokens)
    if call.estimate and not verdict.skip and turn.summary_tokens is None:
        limit_tokens = cutting_limit(window, limit, turn.now, turn.policy)
        required_tokens = turn.policy.required_tokens(Reading(route, call.estimate.tokens))
        if limit_tokens and required_tokens > limit_tokens:
            return Verdict(route, Reason.MAY_CUT, verdict.tokens, required_tokens, limit_tokens)
    return verdict


def _baseline_to_judge(turn: Turn, verdict: Verdict, call: Call) -> Baseline | None:
    """A route with no fresh count of its own is tried, except in a stream, which can't fall back from a cut."""
    if turn.is_stream and call.draft.is_whole:
        return call.baseline or from_nothing(call.draft)
    return call.baseline if verdict.reason is Reason.FITS else None


def _summary_of(turn: Turn, progress: Progress, current: Try) -> Summary | None:
    """A summary with gaps is used only by a try that may lose things."""
    if not turn.compaction:
        return None
    valid = progress.summaries.of(progress.history(current.route))
    complete = summary_for(current.route, turn.chain, valid)
    if current.shortening and current.shortening.most_bytes:
        own = [one for one in valid if one.route_key == current.route.key and not one.is_complete]
        if own and own[-1].length > (complete.length if complete else 0):
            return own[-1]
    return complete


def _citations(progress: Progress, route: Route) -> list[Citation]:
    return progress.histories[route].citations(progress.ledger.renderings) or list(progress.citations)


def _in_view(citations: list[Citation], history: Prompt, summary: Summary | None) -> list[Citation]:
    """A mention that a summary stands for never cites again."""
    return [one for one in citations if not summary or one.position >= history.head_length + summary.length]
