"""One conversation's evidence. ADR 0014 has the rules, and `stored_ledger` the format."""

from collections.abc import Sequence
from typing import Any, TypeVar

from attrs import evolve, frozen
from returns.result import Result

from routefit_core.errors import BadInput
from routefit_core.fallback.evidence import Evidence, Habits, LearnedLimit
from routefit_core.fallback.stored_ledger import read_ledger, write_ledger
from routefit_core.references.citing import Rendering
from routefit_core.routes import Route

Note = TypeVar("Note", Evidence, LearnedLimit, Habits)


@frozen
class Ledger:
    """Each route's latest evidence in one conversation. It holds no conversation text, and no name of a route.

    >>> Ledger.from_json(Ledger().to_json()).unwrap() == Ledger()
    True
    """

    evidence: tuple[Evidence, ...] = ()
    limits: tuple[LearnedLimit, ...] = ()
    habits: tuple[Habits, ...] = ()
    renderings: tuple[Rendering, ...] = ()
    view: tuple[str, int] | None = None
    """The digest of the view that last answered, and the number of messages that the history had when it first did."""

    def get(self, route: Route) -> Evidence | None:
        return _find(self.evidence, route.key)

    def limit(self, route: Route) -> LearnedLimit | None:
        return _find(self.limits, route.key)

    def habits_of(self, route: Route) -> Habits:
        return _find(self.habits, route.key) or Habits(route.key)

    def with_evidence(self, route: Route, new: Evidence | None) -> "Ledger":
        return Ledger(_replaced(self.evidence, route.key, new), self.limits, self.habits, self.renderings, self.view)

    def with_limit(self, route: Route, new: LearnedLimit | None) -> "Ledger":
        return self if new is self.limit(route) else evolve(self, limits=_replaced(self.limits, route.key, new))

    def with_habits(self, route: Route, now: int, **changes: Any) -> "Ledger":
        old = self.habits_of(route)
        if (new := evolve(old, **changes)) == old:
            return self
        return evolve(self, habits=_replaced(self.habits, route.key, evolve(new, taken_at=now)))

    def merged(self, before: "Ledger", after: "Ledger") -> "Ledger":
        """Take over what a turn changed from `before` to `after`, although other turns may have changed this ledger."""
        if self is before:
            return after
        return Ledger(
            _merged(self.evidence, before.evidence, after.evidence),
            _merged(self.limits, before.limits, after.limits),
            _merged(self.habits, before.habits, after.habits),
            (self if after.renderings is before.renderings else after).renderings,
            (self if after.view == before.view else after).view,
        )

    def to_json(self) -> str:
        return write_ledger(self.evidence, self.limits, self.habits, self.renderings, self.view)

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


def _recency(note: Evidence | LearnedLimit | Habits) -> tuple[int, int]:
    return note.taken_at, note.fingerprint.length if isinstance(note, Evidence) else 0
