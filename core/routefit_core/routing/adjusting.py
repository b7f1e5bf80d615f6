"""Find a smaller request that a route may take, for when no route takes the whole one."""

from collections.abc import Sequence

from attrs import evolve

from routefit_core.capacity import Capacity, Missing
from routefit_core.fallback.fingerprints import Draft
from routefit_core.references.budget import Explicit
from routefit_core.references.placing import Placed
from routefit_core.remedies import Remedy
from routefit_core.routing.state import Round, Try
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.sizes import size_of
from routefit_core.wire.wordings import RefusalKind

MAX_REFITS = 3
MAX_RETRIES = 6
LEAST_OUTPUT_TOKENS = 16
_WIDEST_BYTES_PER_TOKEN = 6
_REMEDIES = {
    RefusalKind.RATE_LIMIT: Remedy.WAIT,
    RefusalKind.OUTPUT_LIMIT: Remedy.LESS_OUTPUT,
    RefusalKind.PAYLOAD_TOO_LARGE: Remedy.SMALLER_ATTACHMENTS,
    RefusalKind.OTHER: Remedy.CHECK_SERVER,
}


def remedy_for(refusal: Refusal, draft: Draft) -> Remedy:
    """Compaction is advised only where the prompt, and not the output, takes the room."""
    if not refusal.is_overflow:
        return _REMEDIES[refusal.kind]
    asked, excess = draft.settings.output_tokens, refusal.excess_tokens
    if excess is not None and excess >= 0:
        return Remedy.COMPACT
    is_counted = refusal.prompt_tokens is not None and not refusal.prompt_is_lower_bound
    most_tokens = refusal.prompt_tokens if is_counted else size_of(draft.prompt, draft.settings).text_bytes
    if asked and most_tokens and 2 * most_tokens < asked:
        return Remedy.LESS_OUTPUT
    return Remedy.COMPACT if excess is None else Remedy.COMPACT_OR_LESS_OUTPUT


def with_smaller_references(
    current: Try, sent: Sequence[Placed], capacity: Capacity | Missing, refusal: Refusal
) -> Try | None:
    """Plan another try with smaller references, unless they are explicit or can't be the cause."""
    if not sent or isinstance(sent[0].references.budget, Explicit) or not refusal.is_overflow:
        return None
    sizes = [snapshot.size_bytes for placed in sent for snapshot in placed.references.snapshots]
    if (refusal.excess_tokens or 0) > sum(sizes):  # No token is shorter than a byte.
        return None
    # With a trusted window the cap has brought the size near the mark. Without one, go down faster.
    is_near = isinstance(capacity, Capacity) and capacity.may_skip
    return evolve(current, round=Round.ADJUSTED, reference_bytes=max(sizes) // (2 if is_near else 4))


def with_less_output(current: Try, draft: Draft, refusal: Refusal, remedy: Remedy) -> Try | None:
    """Plan another try with the output that fits."""
    asked = draft.settings.output_tokens
    tokens = asked and _output_that_fits(asked, draft, refusal, remedy)
    if not asked or not tokens or not LEAST_OUTPUT_TOKENS <= tokens < asked:
        return None
    return evolve(current, round=Round.ADJUSTED, prompt=evolve(current.prompt, output_tokens=tokens))


def _output_that_fits(asked: int, draft: Draft, refusal: Refusal, remedy: Remedy) -> int | None:
    if not refusal.is_overflow:
        return refusal.output_cap_tokens
    excess, limit = refusal.excess_tokens, refusal.limit_tokens
    if excess is not None and (excess >= 0 or not refusal.prompt_is_lower_bound):
        return -excess - 1  # Some servers refuse a total that equals the window.
    # The prompt's size is unknown, so halve the output for as long as the prompt may fit at all.
    if limit and size_of(draft.prompt, draft.settings).text_bytes < limit * _WIDEST_BYTES_PER_TOKEN:
        return min(asked, limit) // 2
    return asked // 2 if remedy is Remedy.LESS_OUTPUT else None
