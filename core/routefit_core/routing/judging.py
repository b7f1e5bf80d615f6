"""Judge one route on its own evidence about the request that it would get."""

from routefit_core.capacity import Capacity, Missing, with_stated_limit
from routefit_core.fallback.evidence import Counted, Fingerprint, Refused, StatedLimit, finding_for, stated_limit
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.verdicts import Verdict, is_blind, judge
from routefit_core.routes import Reading, Route
from routefit_core.routing.state import Call, Turn
from routefit_core.wire.digests import prefix_digests
from routefit_core.wire.prompts import Prompt


def limited(lookup: Capacity | Missing, limit: StatedLimit | None) -> Capacity | Missing:
    return with_stated_limit(lookup, limit.tokens if limit else None)


def judge_route(
    turn: Turn, ledger: Ledger, route: Route, lookup: Capacity | Missing, prompt: Prompt
) -> tuple[Verdict, Call]:
    evidence, settings = ledger.get(route), prompt.dialect.settings_for(route)
    limit = stated_limit(evidence, turn.now, turn.policy)
    capacity = limited(lookup, limit)
    digests = prefix_digests(prompt, settings, [evidence.fingerprint.length] if evidence else [])
    finding = finding_for(evidence, prompt, settings, digests, turn.now, turn.policy)
    earlier = Reading(route, finding.tokens) if isinstance(finding, Counted) else None
    verdict = judge(
        route,
        capacity,
        earlier,
        turn.policy,
        refused=isinstance(finding, Refused),
        has_images=is_blind(capacity) and prompt.has_images,  # The first test only saves the scan.
        summary_tokens=turn.summary_tokens,
    )
    length = len(prompt.messages)
    fingerprint = Fingerprint(digests[length], length, prompt.is_mid_turn) if digests else None
    return verdict, Call(lookup, limit, settings, fingerprint, earlier)
