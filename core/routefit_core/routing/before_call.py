"""Build the request that one route would get, judge the route on its own evidence, and ask it if it can be asked."""

from attrs import evolve
from returns.result import Failure, Result, Success

from routefit_core.compaction.summaries import Summary, summary_for
from routefit_core.compaction.views import view_of
from routefit_core.errors import BadInput
from routefit_core.fallback import cuts
from routefit_core.fallback import evidence as findings
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.verdicts import Reason, Verdict, is_blind, judge
from routefit_core.references.block import Placed, render_citations, with_blocks
from routefit_core.references.citing import Citation, checked_citations, find_citations, newest_position, with_ids
from routefit_core.routes import UNNAMED, Capacity, Reading, Route, Source
from routefit_core.routing.actions import Probe
from routefit_core.routing.events import Probed
from routefit_core.routing.state import Call, Mentions, ProbeStatus, Progress, Shaped, Try
from routefit_core.wire.digests import digests_of
from routefit_core.wire.listings import read_listing
from routefit_core.wire.ollama import is_hosted, is_ollama, mark_for, read_probe
from routefit_core.wire.prompts import Prompt

LEAST_OUTPUT_TOKENS = 16  # The Responses API allows no less.
_PROBE_PAUSE_SECONDS = 3_600  # A server that does not know the probe evaluates it, so that is seldom tried.
_LEAST_TRAINED_TOKENS = 2_048  # No chat model was trained for less.
_SMALLEST_WINDOW_TOKENS = 512  # Nobody runs Ollama with less.
_BARS = {
    findings.Overflowed: Reason.REFUSED_BEFORE,
    findings.Cut: Reason.CUT_BEFORE,
    findings.Failing: Reason.KEEPS_FAILING,
}


def citations_to_read(progress: Progress, prompt: Prompt) -> Result[tuple[Citation, ...], BadInput]:
    turn = progress.turn
    new = newest_position(prompt, is_vouched=True)
    citations = find_citations(prompt, new, trusts_roles=True) if turn.mentions is Mentions.READ else []
    if turn.cited and not new:
        return Failure(BadInput("sessions are cited, but the request does not end in a user message"))
    citations = with_ids(citations, new, turn.cited) if turn.cited else citations
    return checked_citations(citations, turn.budget, turn.own_id)


def citations_in_view(progress: Progress) -> tuple[Citation, ...]:
    """What the first route's view leaves out, every route's does. So those sessions are not even read."""
    current = progress.queue[0]
    return tuple(_in_view(list(progress.citations), progress.history(current.route), _summary_of(progress, current)))


def citations_for(progress: Progress, route: Route) -> list[Citation]:
    return progress.histories[route].citations() or list(progress.citations)


def shape(progress: Progress, current: Try) -> Result[Shaped, BadInput]:
    route = current.route
    summary = _summary_of(progress, current)
    history = progress.history(route)
    placed = tuple[Placed, ...]()
    if excerpts := progress.histories[route].excerpts or progress.excerpts:
        citations = _in_view(citations_for(progress, route), history, summary)
        capacity = progress.window(route).current
        rendered = render_citations(citations, excerpts, capacity, progress.turn.budget, current.reference_bytes)
        if isinstance(rendered, Failure):
            return Failure(rendered.failure())
        history = with_blocks(history, placed := rendered.unwrap())
    most_bytes = current.shortening.most_bytes if current.shortening else None
    view = view_of(history, summary, progress.ledger.view, most_bytes, is_masked=progress.is_masked)
    return Success(Shaped(history, placed, view))


def prepare_call(progress: Progress, route: Route, prompt: Prompt, *, may_probe: bool = True) -> Call:
    """Gather what is known of a request on its route. One that is known to cut gets a probe, or else an estimate."""
    if route.model == UNNAMED:
        prompt = evolve(prompt, settings=evolve(prompt.settings, leaves_evidence=False))
    evidence = progress.ledger.get(route)
    draft = findings.Draft(prompt, digests_of(prompt, [evidence.fingerprint.length] if evidence else ()))
    call = Call(
        route=route,
        window=progress.window(route),
        draft=draft,
        baseline=cuts.baseline_for(evidence, draft),
        estimate=None,
        probe_status=ProbeStatus.CANNOT_ASK,
        offered=draft,
    )
    scale = cuts.scale_of(route, evidence, progress.ledger.habits_of(route))
    if scale is None or not draft.is_whole:
        return call
    if may_probe and prompt.messages and _can_probe(progress, route):
        return evolve(call, probe_status=ProbeStatus.NOT_YET_ASKED)
    # The count of a request that may have been cut is only a lower bound, so no estimate builds on it.
    is_exact = evidence and isinstance(evidence.finding, findings.Counted) and not evidence.finding.is_doubtful
    return evolve(call, estimate=cuts.estimate_of(draft, call.baseline if is_exact else None, scale))


def judge_route(progress: Progress, call: Call) -> Verdict:
    """The first reason to skip a route decides. With none, its own count and window say why it is tried."""
    verdict = _by_its_evidence(progress, call)
    if not verdict.skip:
        verdict = _if_outgrown(progress, call, verdict) or verdict
    if _is_up_to_the_server(call, verdict) or _is_now_or_never(progress, call, verdict):
        verdict = evolve(verdict, reason=Reason.SERVER_DECIDES)
    if verdict.skip:
        return verdict
    return _if_it_may_cut(progress, call, verdict) or _if_output_is_capped(progress, call) or verdict


def _by_its_evidence(progress: Progress, call: Call) -> Verdict:
    turn = progress.turn
    window = call.window
    evidence = progress.ledger.get(call.route)
    finding = findings.finding_for(evidence, call.draft, turn.now, turn.policy)
    limit = progress.ledger.limit(call.route)
    has_grown = evidence and findings.has_more_room(window.lookup, evidence.reported_tokens, limit)
    return judge(
        call.route,
        window.current,
        Reading(call.route, finding.tokens) if isinstance(finding, findings.Counted) else None,
        turn.policy,
        barred=None if has_grown else _BARS.get(type(finding)),
        has_images=is_blind(window.current) and call.prompt.has_images,  # The first test only saves the scan.
        summary_tokens=turn.summary_tokens,
    )


def _if_outgrown(progress: Progress, call: Call, verdict: Verdict) -> Verdict | None:
    """A route with no fresh count of its own is tried, except in a stream, which can't fall back from a cut."""
    limit_tokens = call.window.trusted_tokens
    if limit_tokens is None:
        return None
    baseline = call.baseline if verdict.reason is Reason.FITS else None
    if progress.turn.is_stream and call.draft.is_whole:
        baseline = call.baseline or cuts.from_nothing(call.draft)
    least_tokens = baseline.least_tokens(unless_within=limit_tokens) if baseline else 0
    if least_tokens <= limit_tokens:
        return None
    return evolve(verdict, reason=Reason.OUTGROWN, required_tokens=least_tokens)


def _is_up_to_the_server(call: Call, verdict: Verdict) -> bool:
    """Ollama lists some models with less than they take, so a probe outranks its listing. It outranks no host."""
    if call.probe_status is not ProbeStatus.NOT_YET_ASKED or verdict.reason not in (Reason.TOO_FULL, Reason.OUTGROWN):
        return False
    return isinstance(call.window.current, Capacity) and call.window.current.source is not Source.DECLARED


def _is_now_or_never(progress: Progress, call: Call, verdict: Verdict) -> bool:
    """If the turn may end before this route's second chance, only proof skips it."""
    might_cut_unseen = call.estimate is not None
    if not progress.turn.may_end_early or might_cut_unseen:
        return False
    if verdict.reason in (Reason.REFUSED_BEFORE, Reason.CUT_BEFORE):
        evidence = progress.ledger.get(call.route)
        return evidence is not None and not call.draft.extends(evidence.fingerprint)  # It only resembles that request.
    return verdict.reason in (Reason.TOO_FULL, Reason.KEEPS_FAILING)


def _if_it_may_cut(progress: Progress, call: Call, verdict: Verdict) -> Verdict | None:
    if call.estimate is None or progress.turn.summary_tokens is not None:
        return None
    limit_tokens = call.window.cutting_tokens
    required_tokens = progress.turn.policy.required_tokens(Reading(call.route, call.estimate.tokens))
    if limit_tokens is None or required_tokens <= limit_tokens:
        return None
    return Verdict(
        call.route, Reason.MAY_CUT, tokens=verdict.tokens, required_tokens=required_tokens, limit_tokens=limit_tokens
    )


def is_known_to_cut(route: Route, ledger: Ledger) -> bool:
    return cuts.scale_of(route, ledger.get(route), ledger.habits_of(route)) is not None


def _if_output_is_capped(progress: Progress, call: Call) -> Verdict | None:
    turn = progress.turn
    settings = call.prompt.settings
    if not (settings.output_tokens and turn.may_lower_output):
        return None
    cap_tokens = progress.ledger.habits_of(call.route).output_cap_tokens(turn.now, turn.policy) or 0
    if not settings.thinking_tokens + LEAST_OUTPUT_TOKENS <= cap_tokens < settings.output_tokens:
        return None
    return Verdict(call.route, Reason.OUTPUT_CAPPED, required_tokens=settings.output_tokens, limit_tokens=cap_tokens)


def surely_fits(progress: Progress, call: Call, limit_tokens: int) -> bool:
    ledger = progress.ledger
    return cuts.most_tokens(call.draft, ledger.get(call.route), ledger.habits_of(call.route)) <= limit_tokens


def needs_probe(progress: Progress, call: Call) -> bool:
    return call.probe_status is ProbeStatus.NOT_YET_ASKED and not surely_fits(progress, call, _sure_limit_tokens(call))


def _sure_limit_tokens(call: Call) -> int:
    """Only the server's own word spares a probe. A host may have declared the window that the model was trained for."""
    window = call.window
    limit_tokens = window.trusted_tokens or _SMALLEST_WINDOW_TOKENS
    if window.is_stated:
        return limit_tokens
    if call.prompt.settings.window_tokens:  # A model gets no more than it was trained for, whatever is asked.
        return min(limit_tokens, _LEAST_TRAINED_TOKENS)
    is_listed = isinstance(window.lookup, Capacity) and window.lookup.source is Source.SERVER
    return limit_tokens if is_listed else min(limit_tokens, _SMALLEST_WINDOW_TOKENS)


def after_probe(progress: Progress, probe: Probe, event: Probed) -> tuple[Progress, ProbeStatus]:
    route = probe.route
    call = probe.waiting.call
    listed = read_listing(event.running, route.model)
    served_tokens = call.baseline.tokens if call.baseline else 0
    fits = read_probe(mark_for(call.prompt), event.rendered)
    if isinstance(listed, Capacity) and not (fits and served_tokens > listed.limit_tokens):
        progress = progress.with_stated_limit(route, listed.limit_tokens)
    if fits is None:
        progress = progress.with_habits(route, probe_failed_at=progress.turn.now)
        return evolve(progress, unprobed=progress.unprobed | {route}), ProbeStatus.CANNOT_ASK
    if not fits:
        return progress, ProbeStatus.TOO_LONG
    # Ollama only guesses at an image's size when it chooses what to drop.
    return progress, ProbeStatus.FITS if event.is_exact and not call.prompt.has_images else ProbeStatus.LIKELY_FITS


def _can_probe(progress: Progress, route: Route) -> bool:
    turn = progress.turn
    habits = progress.ledger.habits_of(route)
    is_paused = habits.probe_failed_at is not None and findings.is_fresh(
        habits.probe_failed_at, turn.now, _PROBE_PAUSE_SECONDS
    )
    is_local_ollama = (habits.is_ollama or is_ollama(route)) and not is_hosted(route)
    return is_local_ollama and route in turn.can_probe and not (is_paused or route in progress.unprobed)


def _summary_of(progress: Progress, current: Try) -> Summary | None:
    """A summary with gaps is used only by a try that may lose things."""
    if not progress.turn.compaction:
        return None
    valid = progress.summaries_of(current.route)
    complete = summary_for(current.route, progress.turn.chain, valid)
    if current.shortening and current.shortening.most_bytes:
        own = [one for one in valid if one.route_key == current.route.key and not one.is_complete]
        if own and own[-1].length > (complete.length if complete else 0):
            return own[-1]
    return complete


def _in_view(citations: list[Citation], history: Prompt, summary: Summary | None) -> list[Citation]:
    """A mention that a summary stands for never cites again."""
    return [one for one in citations if not summary or one.position >= history.position_after(summary.length)]
