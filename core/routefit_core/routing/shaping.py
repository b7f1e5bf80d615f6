"""Build the request that one route would get."""

from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, Missing
from routefit_core.errors import BadInput
from routefit_core.fallback.ledger import Ledger
from routefit_core.references.citing import Citation, checked_citations, entering_positions, find_citations, with_ids
from routefit_core.references.placing import Placed, render_citations, with_blocks
from routefit_core.references.staging import unstaged
from routefit_core.routing.state import Mentions, Progress, Turn
from routefit_core.wire.prompts import Prompt


def citations_to_read(turn: Turn, prompt: Prompt, ledger: Ledger) -> Result[tuple[Citation, ...], BadInput]:
    if turn.mentions is not Mentions.READ and not turn.cited:
        return _NONE_TO_READ
    new = entering_positions(prompt)
    citations = find_citations(prompt, new, ledger.renderings) if turn.mentions is Mentions.READ else []
    if turn.cited and not new:
        return Failure(BadInput("sessions are cited, but the request does not end in a user message"))
    return checked_citations(
        with_ids(citations, new, turn.cited) if turn.cited else citations, turn.budget, turn.own_id
    )


def needs_window(turn: Turn, progress: Progress) -> bool:
    """Say whether a new citation's budget waits on the route's window."""
    citations = progress.citations
    if turn.mentions is Mentions.STAGED:
        citations = tuple(unstaged(progress.queue[0].prompt).citations(progress.ledger.renderings))
    return turn.budget.needs_capacity and any(citation.is_new for citation in citations)


def shape(
    turn: Turn, progress: Progress, capacity: Capacity | Missing
) -> Result[tuple[Prompt, tuple[Placed, ...]], BadInput]:
    current, renderings = progress.queue[0], progress.ledger.renderings
    prompt, at_most = current.prompt, current.reference_bytes
    if turn.mentions is Mentions.STAGED:
        guarded = unstaged(prompt)
        prompt, rendered = guarded.prompt, guarded.rendered(capacity, turn.budget, renderings, at_most)
    elif progress.excerpts:
        rendered = render_citations(progress.citations, progress.excerpts, capacity, turn.budget, renderings, at_most)
    else:
        return Success((prompt, ()))
    return rendered.map(lambda placed: (with_blocks(prompt, placed), placed))


_NONE_TO_READ: Result[tuple[Citation, ...], BadInput] = Success(())
