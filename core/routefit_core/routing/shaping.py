"""Build the request that one route would get."""

from returns.result import Result, Success

from routefit_core.capacity import Capacity, Missing
from routefit_core.errors import BadInput
from routefit_core.references.block import References, references_for
from routefit_core.references.citing import entering_position
from routefit_core.routing.state import Progress, Turn
from routefit_core.wire.prompts import Prompt


def shape(
    turn: Turn, progress: Progress, capacity: Capacity | Missing
) -> Result[tuple[Prompt, References | None], BadInput]:
    current = progress.queue[0]
    position = entering_position(current.prompt) if progress.sessions else None
    if position is None:
        return Success((current.prompt, None))
    rendered = references_for(progress.sessions, capacity, turn.budget, capped=True, max_bytes=current.reference_bytes)
    return rendered.map(lambda references: (current.prompt.with_prefix(position, references.block), references))
