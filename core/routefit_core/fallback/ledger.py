"""One conversation's evidence. `ledger_rows` has its stored form. See ADR 0014."""

from collections.abc import Sequence
from typing import Any

import msgspec
from attrs import evolve, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.fallback import ledger_rows as rows
from routefit_core.fallback.evidence import Evidence, Habits, LearnedLimit, ViewStart, Withheld
from routefit_core.fallback.pacing import Pacing
from routefit_core.routes import Route

MAX_LEDGER_BYTES = 1 << 20
type _AnyNote = Evidence | LearnedLimit | Habits
_NO_STEPS = Pacing()


@frozen
class Ledger:
    """Each route's latest evidence in one conversation. It holds no conversation text, and no name of a route.

    >>> Ledger.from_json(Ledger().to_json()).unwrap() == Ledger()
    True
    """

    evidence: tuple[Evidence, ...] = ()
    limits: tuple[LearnedLimit, ...] = ()
    habits: tuple[Habits, ...] = ()
    view: ViewStart | None = None
    pacing: Pacing = _NO_STEPS
    memory_key: str | None = None
    """Where the store has this conversation's latest state (ADR 0030)."""
    withheld: Withheld = Withheld.NOTHING

    def get(self, route: Route) -> Evidence | None:
        return _find(self.evidence, route.key)

    def limit(self, route: Route) -> LearnedLimit | None:
        return _find(self.limits, route.key)

    def habits_of(self, route: Route) -> Habits:
        return _find(self.habits, route.key) or Habits(route.key)

    def with_evidence(self, route: Route, new: Evidence | None) -> Ledger:
        return evolve(self, evidence=_replaced(self.evidence, route.key, new))

    def with_limit(self, route: Route, new: LearnedLimit | None) -> Ledger:
        return self if new is self.limit(route) else evolve(self, limits=_replaced(self.limits, route.key, new))

    def with_habits(self, route: Route, now: int, **changes: Any) -> Ledger:
        old = self.habits_of(route)
        if (new := evolve(old, **changes)) == old:
            return self
        return evolve(self, habits=_replaced(self.habits, route.key, evolve(new, taken_at=now)))

    def merged(self, before: Ledger, after: Ledger) -> Ledger:
        """Take over what a turn changed from `before` to `after`, although other turns may have changed this ledger."""
        if self is before:
            return after
        return Ledger(
            evidence=_merged(self.evidence, before.evidence, after.evidence),
            limits=_merged(self.limits, before.limits, after.limits),
            habits=_merged(self.habits, before.habits, after.habits),
            view=self.view if after.view == before.view else after.view,
            pacing=self.pacing if after.pacing == before.pacing else after.pacing,
            memory_key=self.memory_key if after.memory_key == before.memory_key else after.memory_key,
            withheld=self.withheld if after.withheld == before.withheld else after.withheld,
        )

    def to_json(self) -> str:
        stored = rows.Stored(
            version=rows.VERSION,
            evidence=list(map(rows.evidence_row, self.evidence)),
            limits=tuple(map(rows.limit_row, self.limits)),
            habits=tuple(map(rows.habits_row, self.habits)),
            view=rows.ViewRow(digest=self.view.digest, history_length=self.view.history_length) if self.view else None,
            pacing=None if self.pacing == _NO_STEPS else rows.pacing_row(self.pacing),
            memory=self.memory_key,
            withheld=self.withheld,
        )
        return msgspec.json.encode(stored).decode()

    @staticmethod
    def from_json(text: str | bytes) -> Result[Ledger, BadInput]:
        """Open a stored ledger, whole or not at all."""
        if not isinstance(text, str | bytes) or len(text) > MAX_LEDGER_BYTES:
            return Failure(BadInput("a stored ledger is JSON text of at most 1 MiB"))
        try:
            return Success(_opened(text))
        except BadInput as error:
            return Failure(error)
        except (ValueError, RecursionError) as error:
            return Failure(BadInput(f"the ledger is damaged: {quoted(str(error))}"))


def _find[Note: _AnyNote](notes: Sequence[Note], key: str) -> Note | None:
    for note in notes:
        if note.route_key == key:
            return note
    return None


def _replaced[Note: _AnyNote](notes: Sequence[Note], key: str, new: Note | None) -> tuple[Note, ...]:
    by_key: dict[str, Note | None] = {note.route_key: note for note in notes}
    by_key[key] = new
    return tuple(filter(None, by_key.values()))


def _merged[Note: _AnyNote](
    current: tuple[Note, ...], before: Sequence[Note], after: Sequence[Note]
) -> tuple[Note, ...]:
    """Where two turns changed one route's note, the one that began later wins, and then the longer request."""
    for key in dict.fromkeys(note.route_key for note in (*before, *after)):
        old = _find(before, key)
        ours = _find(after, key)
        theirs = _find(current, key)
        if ours == old:
            continue
        is_uncontested = theirs in (old, None)
        if is_uncontested or (ours and theirs and _recency(ours) >= _recency(theirs)):
            current = _replaced(current, key, ours)
    return current


def _recency(note: Evidence | LearnedLimit | Habits) -> tuple[int, int]:
    return note.taken_at, note.fingerprint.length if isinstance(note, Evidence) else 0


def _opened(text: str | bytes) -> Ledger:
    stored = rows.read(text)
    return Ledger(
        evidence=tuple(map(rows.evidence_of, stored.evidence)),
        limits=tuple(map(rows.limit_of, stored.limits)),
        habits=tuple(map(rows.habits_of, stored.habits)),
        view=ViewStart(digest=stored.view.digest, history_length=stored.view.history_length) if stored.view else None,
        pacing=rows.pacing_of(stored.pacing),
        memory_key=stored.memory,
        withheld=stored.withheld,
    )
