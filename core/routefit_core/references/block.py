"""The untrusted block that carries snapshots into a prompt."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from attrs import field, frozen
from returns.result import Result

from routefit_core.capacity import Capacity, Missing
from routefit_core.errors import BadInput, collect
from routefit_core.references.budget import Budget, BudgetPolicy, reference_budget, sendable_bytes
from routefit_core.references.excerpts import Excerpt, whole
from routefit_core.references.fitting import Snapshot, json_text
from routefit_core.sessions.session import Session
from routefit_core.wire.frames import BLOCK_CLOSING, BLOCK_OPENING, BLOCK_WARNING

_MOST_LISTED = 8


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
