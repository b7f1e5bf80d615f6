"""Remember a compaction, for a host that sends its whole history again."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve, field, frozen

from routefit_core.wire.digests import digests_of
from routefit_core.wire.prompts import Prompt, Settings

MOST_MEMOS = 4


@frozen
class Memo:
    """The `length` messages after the head that have this digest were compacted to `messages`."""

    length: int
    digest: str
    messages: tuple[Any, ...] = field(repr=False)


def unchanged_at_end(before: Sequence[Any], after: Sequence[Any]) -> int:
    """How many messages at the end a compaction left as the same objects."""
    same = 0
    while same < min(len(before), len(after)) and before[-1 - same] is after[-1 - same]:
        same += 1
    return same


def memo_of(given: Prompt, compacted: Prompt) -> Memo | None:
    """Messages at the end that are unchanged are left out, since a host may yet edit them."""
    before, after = given.messages[given.head_length :], compacted.messages[given.head_length :]
    same = unchanged_at_end(before, after)
    digest = _digest(given, len(before) - same)
    return Memo(len(before) - same, digest, after[: len(after) - same]) if digest else None


def recalled(prompt: Prompt, memos: Sequence[Memo]) -> Prompt:
    """Apply the newest memo that matches, and then any later one that was made from its result."""
    head = prompt.head_length
    for at in reversed(range(len(memos))):
        memo = memos[at]
        if head + memo.length <= len(prompt.messages) and _digest(prompt, memo.length) == memo.digest:
            messages = (*prompt.messages[:head], *memo.messages, *prompt.messages[head + memo.length :])
            return recalled(evolve(prompt, messages=messages), memos[at + 1 :])
    return prompt


def _digest(prompt: Prompt, length: int) -> str | None:
    head = prompt.head_length
    digests = digests_of(evolve(prompt, messages=prompt.messages[head : head + length]), Settings())
    return digests.exact(length) if digests else None
