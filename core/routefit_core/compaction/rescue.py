"""What is left to do when no route has taken a request. ADR 0023 has the rules."""

from collections.abc import Sequence

from routefit_core.capacity import Capacity, Missing
from routefit_core.compaction.keeping import Split, weight
from routefit_core.fallback.outcomes import Attempt, Failed, MessageTooLong
from routefit_core.routes import Route
from routefit_core.wire.prompts import Prompt, Speaker
from routefit_core.wire.sizes import size_of, utf8_bytes

_LEAST_DROPPED_BYTES = 512
_LEAST_RESULT_BYTES = 512


def may_be_size(attempts: Sequence[Attempt]) -> bool:
    """Say whether a shorter request may succeed. An unexplained 4xx may be an overflow in words that we don't know."""
    return is_size(attempts) or any(isinstance(one, Failed) and one.refusal.may_be_overflow for one in attempts)


def is_size(attempts: Sequence[Attempt]) -> bool:
    return any(isinstance(one, Failed) and one.needs_compaction for one in attempts)


def surely_fits(prompt: Prompt, route: Route, capacity: Capacity | Missing | None) -> bool:
    """No token is shorter than a byte, so text of fewer bytes than the limit is not too long.

    A catalog's limit counts only at the provider's own address, since another server may run the model with less.
    """
    if not isinstance(capacity, Capacity) or (route.endpoint and not capacity.may_skip):
        return False
    settings = prompt.settings_for(route)
    size = size_of(prompt, settings)
    return not size.opaque_messages and size.text_bytes + (settings.output_tokens or 0) <= capacity.limit_tokens


def summary_can_help(prompt: Prompt, split: Split, attempts: Sequence[Attempt]) -> bool:
    new_bytes = weight(prompt.entries[at] for at in split.dropped if not prompt.entries[at].is_summary)
    excesses = [one.refusal.excess_tokens or 0 for one in attempts if isinstance(one, Failed) and may_be_size([one])]
    # No token is shorter than a byte.
    return new_bytes >= _LEAST_DROPPED_BYTES and min(excesses, default=0) <= split.dropped_bytes


def result_bytes_to_try(prompt: Prompt, split: Split, attempts: Sequence[Attempt]) -> int | None:
    """The size to cut the current tool results to, if they are a large part of the prompt. It leaves room to go on."""
    sizes = [utf8_bytes(result) for at in split.kept for result in prompt.entries[at].results]
    if not sizes or 3 * sum(sizes) < weight(prompt.entries):
        return None
    refusals = [one.refusal for one in attempts if isinstance(one, Failed) and one.refusal.is_overflow]
    halves = [
        max(sizes) * min(one.limit_tokens, one.prompt_tokens) // (2 * one.prompt_tokens)
        for one in refusals
        if one.limit_tokens and one.prompt_tokens
    ]
    max_bytes = max(halves) if halves and len(halves) == len(refusals) else max(sizes) // 3
    return max(max_bytes, _LEAST_RESULT_BYTES) if max(sizes) > _LEAST_RESULT_BYTES else None


def message_at_fault(given: Prompt, prompt: Prompt, split: Split, attempts: Sequence[Attempt]) -> MessageTooLong | None:
    """Name the user's message, if every route found the request too long and that message is most of it."""
    latest = {one.route: one for one in attempts if isinstance(one, Failed)}
    if not latest or not all(one.needs_compaction for one in latest.values()):
        return None
    for at in split.kept:
        size_bytes = weight([prompt.entries[at]])
        if prompt.entries[at].speaker is Speaker.USER and 2 * size_bytes > weight(prompt.entries) - split.dropped_bytes:
            matches = (position for position, message in enumerate(given.messages) if message == prompt.messages[at])
            return MessageTooLong(tuple(attempts), max(matches, default=at), utf8_bytes(prompt.entries[at].text))
    return None
