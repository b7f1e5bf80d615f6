"""One conversation's evidence. ADR 0014 has the rules, and `stored_ledger` the format."""

from collections.abc import Sequence
from typing import TypeVar

from attrs import evolve, frozen
from returns.result import Result

from routefit_core.errors import BadInput
from routefit_core.fallback.evidence import Evidence, LearnedLimit
from routefit_core.fallback.stored_ledger import read_ledger, write_ledger
from routefit_core.references.citing import Rendering
from routefit_core.routes import Route

Note = TypeVar("Note", Evidence, LearnedLimit)


@frozen
class Ledger:
    """Each route's latest evidence in one conversation. It holds no conversation text, and no name of a route.

    >>> Ledger.from_json(Ledger().to_json()).unwrap() == Ledger()
    True
    """

    evidence: tuple[Evidence, ...] = ()
    limits: tuple[LearnedLimit, ...] = ()
    summary_failed_at: int | None = None
    """The number of messages that the conversation had when a summary of it last failed."""
    renderings: tuple[Rendering, ...] = ()

    def get(self, route: Route) -> Evidence | None:
        return _find(self.evidence, route.key)

    def limit(self, route: Route) -> LearnedLimit | None:
        return _find(self.limits, route.key)

    def with_evidence(self, route: Route, new: Evidence | None) -> "Ledger":
        return Ledger(_replaced(self.evidence, route.key, new), self.limits, self.summary_failed_at, self.renderings)

    def with_limit(self, route: Route, new: LearnedLimit | None) -> "Ledger":
        return self if new is self.limit(route) else evolve(self, limits=_replaced(self.limits, route.key, new))

    def merged(self, before: "Ledger", after: "Ledger") -> "Ledger":
        """Take over what a turn changed from `before` to `after`, although other turns may have changed this ledger."""
        if self is before:
            return after
        evidence = _merged(self.evidence, before.evidence, after.evidence)
        limits = _merged(self.limits, before.limits, after.limits)
        renderings = self.renderings if after.renderings is before.renderings else after.renderings
        failed_at = (self if after.summary_failed_at == before.summary_failed_at else after).summary_failed_at
        return Ledger(evidence, limits, failed_at, renderings)

    def to_json(self) -> str:
        return write_ledger(self.evidence, self.limits, self.summary_failed_at, self.renderings)

    @staticmethod
    def from_json(text: str | bytes) -> "Result[Ledger, BadInput]":
        """Open a stored ledger, whole or not at all."""
        return read_ledger(text).map(lambda parts: Ledger(*parts))


def _find(notes: Sequence[Note], key: str) -> Note | None:
    for note in notes:
        if note.route_key == key:
            return note
    return None


def _replaced(notes: Sequence[Note], key: str, new: Note | None) -> tuple[Note, ...]:
    by_key: dict[str, Note | None] = {note.route_key: note for note in notes}
    by_key[key] = new
    return tuple(filter(None, by_key.values()))


def _merged(current: tuple[Note, ...], before: Sequence[Note], after: Sequence[Note]) -> tuple[Note, ...]:
    """Where two turns changed one route's note, the one that began later wins, and then the longer request."""
    for key in dict.fromkeys(note.route_key for note in (*before, *after)):
        old, ours, theirs = _find(before, key), _find(after, key), _find(current, key)
        if ours != old and (theirs in (old, None) or (ours and theirs and _recency(ours) >= _recency(theirs))):
            current = _replaced(current, key, ours)
    return current


def _recency(note: Evidence | LearnedLimit) -> tuple[int, int]:
    return note.taken_at, note.fingerprint.length if isinstance(note, Evidence) else 0
