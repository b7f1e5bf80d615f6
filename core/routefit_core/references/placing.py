"""Render each citation's block, and put it in its message. ADR 0017 has the rules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from attrs import evolve, frozen
from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, Missing
from routefit_core.errors import BadInput
from routefit_core.references.block import References, references_for
from routefit_core.references.budget import BudgetPolicy
from routefit_core.references.citing import Citation, Rendering, rendering_of, session_key
from routefit_core.references.excerpts import Excerpt, whole
from routefit_core.references.mentions import Mention
from routefit_core.sessions.session import Session
from routefit_core.wire.prompts import Prompt

MOST_RENDERINGS = 4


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
