"""When to summarise. ADR 0023 has the rules."""

from collections.abc import Mapping

from returns.result import Result

from routefit_core.capacity import Capacity, Lookup
from routefit_core.checks import expect
from routefit_core.compaction.keeping import Split
from routefit_core.compaction.policy import DEFAULT_COMPACTION, CompactionPolicy
from routefit_core.errors import BadInput, quoted
from routefit_core.fallback.evidence import Evidence
from routefit_core.fallback.fingerprints import Draft
from routefit_core.fallback.policy import DEFAULT_ROUTING, RoutingPolicy
from routefit_core.fallback.preflight import own_capacity
from routefit_core.routes import Reading, Route
from routefit_core.wire.sizes import floor_tokens, size_of, system_entries, text_bytes

_LEAST_WAIT_MESSAGES = 8


def summary_due(
    reading: Reading,
    capacities: Mapping[Route, Lookup],
    *,
    answer_tokens: int = 0,
    policy: RoutingPolicy = DEFAULT_ROUTING,
    compaction: CompactionPolicy = DEFAULT_COMPACTION,
) -> Result[bool, BadInput]:
    """Say whether to summarise now, while the route that took the reading still has room to write the summary.

    >>> route = Route("local", "small")
    >>> [summary_due(Reading(route, tokens), {route: Capacity(4_096)}).unwrap() for tokens in (2_919, 2_920)]
    [False, True]
    """
    expect("compaction", compaction, CompactionPolicy)
    if type(answer_tokens) is not int or answer_tokens < 0:
        raise BadInput(f"answer_tokens must be a whole number of at least 0, not {quoted(answer_tokens)}")
    capacity = own_capacity(reading, capacities, policy)
    return capacity.map(lambda known: is_due(reading, answer_tokens, known, policy, compaction))


def is_due(
    reading: Reading, answer_tokens: int, capacity: Capacity, policy: RoutingPolicy, compaction: CompactionPolicy
) -> bool:
    """A tenth of the window is allowed for the next exchange, after which there must still be room."""
    needed_tokens = answer_tokens + compaction.reserve_tokens(capacity) + policy.summary_margin_tokens
    is_tight = reading.tokens + needed_tokens + capacity.limit_tokens // 10 > capacity.limit_tokens
    return is_tight or policy.is_past(reading, capacity)


def is_worth_it(split: Split, draft: Draft) -> bool:
    """A summary that nothing forces must replace a quarter of the prompt, or it would be written at every step."""
    return 4 * split.dropped_bytes >= size_of(draft.prompt, draft.settings).text_bytes


def wins_route_back(split: Split, draft: Draft, lost: Evidence | None, capacity: Capacity | None) -> bool:
    """Say whether what would stay is well under what a route could not take."""
    dropped = [draft.prompt.entries[at] for at in split.dropped]
    if lost and (sketch := lost.fingerprint.sketch):
        kept_bytes = size_of(draft.prompt, draft.settings).text_bytes - text_bytes(dropped)
        if 4 * kept_bytes > 3 * sketch.size.text_bytes:
            return False
    kept = [*system_entries(draft.settings), *(draft.prompt.entries[at] for at in (*split.system, *split.kept))]
    return capacity is None or 2 * floor_tokens(kept) <= capacity.limit_tokens


def is_waiting(failed_at_length: int | None, length: int) -> bool:
    """After a failed summary, the conversation must grow by a quarter, and by eight messages, before the next."""
    if failed_at_length is None:
        return False
    return failed_at_length <= length < failed_at_length + max(_LEAST_WAIT_MESSAGES, failed_at_length // 4)
