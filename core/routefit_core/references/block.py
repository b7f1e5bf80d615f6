"""The untrusted block that carries snapshots, and its place in a prompt. ADRs 0008 and 0017 have the rules."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from attrs import field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, collect
from routefit_core.references.budget import Budget, BudgetPolicy, reference_budget, sendable_bytes
from routefit_core.references.citing import Citation, Mention
from routefit_core.references.fitting import Excerpt, Snapshot, json_text, whole
from routefit_core.routes import Capacity, Missing
from routefit_core.sessions.session import Session
from routefit_core.wire.frames import BLOCK_CLOSING, BLOCK_OPENING, BLOCK_WARNING
from routefit_core.wire.prompts import Prompt

_MOST_LISTED = 8


@frozen
class References:
    """A rendered block. `max_bytes` is what each source got: less than `budget` if it was capped or refitted."""

    block: str = field(repr=False)
    snapshots: tuple[Snapshot, ...]
    budget: Budget
    max_bytes: int


@frozen
class Placed:
    """The block for one citation, and the sessions that it was made from."""

    citation: Citation
    references: References
    excerpts: tuple[Excerpt, ...]


def render_references(
    sessions: Iterable[Session], budget: Budget, max_bytes: int | None = None
) -> Result[References, BadInput]:
    """Fit each session into the budget, or into a smaller `max_bytes`, and frame them. Equal input gives equal text."""
    each_bytes = budget.max_bytes if max_bytes is None else min(max_bytes, budget.max_bytes)
    return _rendered(map(whole, sessions), budget, each_bytes)


def references_for(
    sessions: Sequence[Session], capacity: Capacity | Missing, policy: BudgetPolicy, *, capped: bool = False
) -> Result[References, BadInput]:
    """Size the budget for a route, and render. A block that routefit would send itself is `capped`, to leave room."""
    budget = reference_budget(capacity, policy).unwrap()
    return render_references(sessions, budget, sendable_bytes(budget, len(sessions)) if capped else None)


def mentions_of(citations: Iterable[Citation]) -> tuple[Mention, ...]:
    return tuple(mention for citation in citations for mention in citation.mentions)


def excerpts_of(
    citations: Iterable[Citation], read: Sequence[Result[Session, BadInput]]
) -> Result[dict[str, Excerpt], BadInput]:
    """Pair `mentions_of(citations)` with what was read. Only a new citation that can't be read fails the turn."""
    excerpts = {}
    mentions = [(mention, citation.is_new) for citation in citations for mention in citation.mentions]
    for (mention, is_new), result in zip(mentions, read, strict=True):
        if isinstance(result, Success):
            excerpts[mention.session_id] = whole(result.unwrap())
        elif is_new:
            return Failure(result.failure())
    return Success(excerpts)


def render_citations(
    citations: Iterable[Citation],
    excerpts: Mapping[str, Excerpt],
    capacity: Capacity | Missing,
    policy: BudgetPolicy,
    at_most: int | None = None,
) -> Result[tuple[Placed, ...], BadInput]:
    """Render each citation for a route. After a refusal, each source gets `at_most` bytes."""
    budget = reference_budget(capacity, policy).unwrap()
    placed = []
    for citation in citations:
        if own := tuple(excerpts[one.session_id] for one in citation.mentions if one.session_id in excerpts):
            rendered = _rendered(own, budget, min(sendable_bytes(budget, len(own)), at_most or budget.max_bytes))
            if isinstance(rendered, Success):
                placed.append(Placed(citation, rendered.unwrap(), own))
            elif citation.is_new:
                return Failure(rendered.failure())
    return Success(tuple(placed))


def with_blocks(prompt: Prompt, placed: Iterable[Placed]) -> Prompt:
    for one in placed:
        prompt = prompt.with_prefix(one.citation.position, one.references.block)
    return prompt


def _rendered(excerpts: Iterable[Excerpt], budget: Budget, each_bytes: int) -> Result[References, BadInput]:
    fitted = collect(excerpt.fitted(each_bytes) for excerpt in excerpts)
    return fitted.map(
        lambda snapshots: References(block=_block(snapshots), snapshots=snapshots, budget=budget, max_bytes=each_bytes)
    )


def _block(snapshots: Sequence[Snapshot]) -> str:
    notices = [_notice(snapshot) for snapshot in snapshots if not snapshot.is_whole]
    return "\n".join([BLOCK_OPENING, BLOCK_WARNING, *(one.text for one in snapshots), *notices, BLOCK_CLOSING])


def _notice(snapshot: Snapshot) -> str:
    total = snapshot.total_messages
    gaps = [(low + 1, high - 1) for low, high in pairwise([0, *snapshot.kept, total + 1]) if high > low + 1]
    missing = [str(first) if first == last else f"{first}-{last}" for first, last in gaps]
    losses = [(missing, "Left out"), (list(map(str, snapshot.cut)), "Cut in the middle")]
    lists = [f" {what}: {_listed(numbers)}." for numbers, what in losses if numbers]
    return f"Session {json_text(snapshot.session_id).decode()} is incomplete. It has {total} messages.{''.join(lists)}"


def _listed(numbers: Sequence[str]) -> str:
    return ", ".join(numbers[:_MOST_LISTED]) + (f" and more up to {numbers[-1]}" if numbers[_MOST_LISTED:] else "")
