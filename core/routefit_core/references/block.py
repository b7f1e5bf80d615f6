"""The untrusted block that carries snapshots, and its place in a prompt. ADRs 0008 and 0017 have the rules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, Missing
from routefit_core.errors import BadInput, collect
from routefit_core.references.budget import Budget, BudgetPolicy, reference_budget, sendable_bytes
from routefit_core.references.citing import Citation, Mention, Rendering, rendering_of, session_key
from routefit_core.references.fitting import Excerpt, Snapshot, json_text, whole
from routefit_core.sessions.session import Session
from routefit_core.wire.frames import BLOCK_CLOSING, BLOCK_OPENING, BLOCK_WARNING
from routefit_core.wire.prompts import Prompt

_MOST_LISTED = 8
MOST_RENDERINGS = 4


@frozen
class References:
    """A rendered block. `max_bytes` is what each source got: less than `budget` if it was capped or refitted."""

    block: str = field(repr=False)
    snapshots: tuple[Snapshot, ...]
    budget: Budget
    max_bytes: int


def render_references(
    sessions: Iterable[Session], budget: Budget, max_bytes: int | None = None
) -> Result[References, BadInput]:
    """Fit each session into the budget, or into a smaller `max_bytes`, and frame them. Equal input gives equal text."""
    each_bytes = budget.max_bytes if max_bytes is None else min(max_bytes, budget.max_bytes)
    return _rendered(map(whole, sessions), budget, each_bytes)


def references_for(
    sources: Sequence[Session | Excerpt],
    capacity: Capacity | Missing,
    policy: BudgetPolicy,
    *,
    capped: bool = False,
    as_before: int | None = None,
    at_most: int | None = None,
) -> Result[References, BadInput]:
    """Size the budget for a route, and render.

    A block that routefit sends itself is `capped`, to leave room. One that is rendered again gets the bytes that it
    had `as_before`, and one that was refused gets `at_most`.
    """
    budget = reference_budget(capacity, policy).unwrap()
    each_bytes = as_before or (sendable_bytes(budget, len(sources)) if capped else budget.max_bytes)
    excerpts = (whole(source) if isinstance(source, Session) else source for source in sources)
    return _rendered(excerpts, budget, min(each_bytes, at_most or each_bytes))


def _rendered(excerpts: Iterable[Excerpt], budget: Budget, each_bytes: int) -> Result[References, BadInput]:
    fitted = collect(excerpt.fitted(each_bytes) for excerpt in excerpts)
    return fitted.map(lambda snapshots: References(_block(snapshots), snapshots, budget, each_bytes))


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


@frozen
class Placed:
    citation: Citation
    references: References
    excerpts: tuple[Excerpt, ...]


def mentions_of(citations: Iterable[Citation]) -> tuple[Mention, ...]:
    return tuple(mention for citation in citations for mention in citation.mentions)


def excerpts_of(
    citations: Iterable[Citation], read: Sequence[Result[Session, BadInput]], renderings: Sequence[Rendering]
) -> Result[dict[str, Excerpt], BadInput]:
    """Pair `mentions_of(citations)` with what was read. Only a new citation that can't be read fails the turn."""
    excerpts = {}
    mentions = [(mention, citation.is_new) for citation in citations for mention in citation.mentions]
    for (mention, is_new), result in zip(mentions, read, strict=True):
        if isinstance(result, Failure):
            if is_new:
                return result
            continue
        session, earlier = whole(result.unwrap()).session, rendering_of(renderings, mention.session_id)
        if earlier and not is_new:  # The session may have grown since.
            if not earlier.total_messages:
                continue
            said = session.messages[: earlier.total_messages]
            session = evolve(session, messages=said, captured_through=earlier.captured_through)
        excerpts[mention.session_id] = whole(session)
    return Success(excerpts)


def render_citations(
    citations: Iterable[Citation],
    excerpts: Mapping[str, Excerpt],
    capacity: Capacity | Missing,
    policy: BudgetPolicy,
    renderings: Sequence[Rendering],
    at_most: int | None = None,
) -> Result[tuple[Placed, ...], BadInput]:
    placed = []
    for citation in citations:
        if own := tuple(excerpts[one.session_id] for one in citation.mentions if one.session_id in excerpts):
            earlier = None if citation.is_new else rendering_of(renderings, own[0].session.id)
            as_before = earlier.max_bytes if earlier else None
            rendered = references_for(own, capacity, policy, capped=True, as_before=as_before, at_most=at_most)
            if isinstance(rendered, Failure) and citation.is_new:
                return rendered
            placed += [Placed(citation, one, own) for one in filter(None, [rendered.value_or(None)])]
    return Success(tuple(placed))


def with_blocks(prompt: Prompt, placed: Iterable[Placed]) -> Prompt:
    for one in placed:
        prompt = prompt.with_prefix(one.citation.position, one.references.block)
    return prompt


def renderings_of(placed: Iterable[Placed]) -> Iterator[Rendering]:
    for one in placed:
        for excerpt in one.excerpts:
            key, session = session_key(excerpt.session.id), excerpt.session
            yield Rendering(key, excerpt.total_messages, session.captured_through, one.references.max_bytes)


def remembered(renderings: tuple[Rendering, ...], new: Iterable[Rendering]) -> tuple[Rendering, ...]:
    """Only the latest few are kept, so that the ledger stays small."""
    latest = {one.session_key: one for one in new}
    return (*(one for one in renderings if one.session_key not in latest), *latest.values())[-MOST_RENDERINGS:]
