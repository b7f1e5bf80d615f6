"""What one route showed about one request, and for how long that counts. ADR 0013 has the rules."""

from collections.abc import Mapping

from attrs import frozen

from routefit_core.fallback.policy import RoutingPolicy
from routefit_core.routes import Route
from routefit_core.wire.prompts import Prompt, Settings
from routefit_core.wire.refusals import Refusal


@frozen
class Fingerprint:
    """Which request: a digest, the number of messages, and whether the assistant had spoken since the user."""

    digest: str
    length: int
    mid_turn: bool


@frozen
class Counted:
    """The route served the request and counted its prompt."""

    tokens: int


@frozen
class Refused:
    """The route refused the request as too long: for its prompt alone, or perhaps with the output that it asked for."""

    prompt_alone: bool
    output_tokens: int | None


@frozen
class StatedLimit:
    """The limit that a refusal stated. It describes the route, so it outlives the request."""

    tokens: int
    taken_at: int


@frozen
class Evidence:
    """A route's latest finding. Times are seconds since the epoch."""

    route: Route
    fingerprint: Fingerprint
    finding: Counted | Refused
    taken_at: int
    limit: StatedLimit | None = None


def _is_fresh(taken_at: int, now: int, policy: RoutingPolicy) -> bool:
    # Workers' clocks differ, so a time a little ahead of ours counts too.
    return abs(now - taken_at) < policy.evidence_seconds


def stated_limit(evidence: Evidence | None, now: int, policy: RoutingPolicy) -> StatedLimit | None:
    return evidence.limit if evidence and evidence.limit and _is_fresh(evidence.limit.taken_at, now, policy) else None


def finding_for(
    evidence: Evidence | None,
    prompt: Prompt,
    settings: Settings,
    digests: Mapping[int, str],
    now: int,
    policy: RoutingPolicy,
) -> Counted | Refused | None:
    """Evidence counts only while it is fresh, and this request equals or extends the one that it was taken on."""
    if evidence is None or not _is_fresh(evidence.taken_at, now, policy):
        return None
    fingerprint, finding = evidence.fingerprint, evidence.finding
    if digests.get(fingerprint.length) != fingerprint.digest:
        return None
    if fingerprint.mid_turn and prompt.user_speaks_from(fingerprint.length):
        return None
    if isinstance(finding, Refused) and not finding.prompt_alone:
        before, asked = finding.output_tokens, settings.output_tokens
        # A request that names no output gets the server's default, which can't be compared with a number.
        if asked != before and (asked is None or before is None or asked < before):
            return None
    return finding


def limit_after(tokens: int, limit: StatedLimit | None) -> StatedLimit | None:
    """A count above the stated limit shows that the limit is out of date."""
    return limit if limit and tokens <= limit.tokens else None


def after_overflow(
    route: Route, fingerprint: Fingerprint, settings: Settings, refusal: Refusal, now: int, limit: StatedLimit | None
) -> Evidence:
    prompt_alone = refusal.excess_tokens is not None and refusal.excess_tokens >= 0
    finding = Refused(prompt_alone, None if prompt_alone else settings.output_tokens)
    return Evidence(
        route, fingerprint, finding, now, StatedLimit(refusal.limit_tokens, now) if refusal.limit_tokens else limit
    )
