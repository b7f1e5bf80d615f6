"""One conversation's evidence, and its JSON. It writes format version 3, and reads versions 1 to 3. See ADR 0014."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from attrs import astuple, evolve, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.fallback import evidence as findings
from routefit_core.fallback.evidence import Amount, Count, Digest, Evidence, Fingerprint, Habits, LearnedLimit, Sketch
from routefit_core.routes import Route
from routefit_core.wire.digests import Size

Note = TypeVar("Note", Evidence, LearnedLimit, Habits)
VERSION = 3
MAX_LEDGER_BYTES = 1 << 20


@frozen
class ViewStart:
    """The view that last answered, and the number of messages that the history had when it first did."""

    digest: str
    history_length: int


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

    def get(self, route: Route) -> Evidence | None:
        return _find(self.evidence, route.key)

    def limit(self, route: Route) -> LearnedLimit | None:
        return _find(self.limits, route.key)

    def habits_of(self, route: Route) -> Habits:
        return _find(self.habits, route.key) or Habits(route.key)

    def with_evidence(self, route: Route, new: Evidence | None) -> "Ledger":
        return Ledger(_replaced(self.evidence, route.key, new), self.limits, self.habits, self.view)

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
            (self if after.view == before.view else after).view,
        )

    def to_json(self) -> str:
        rows, limits = list(map(_row, self.evidence)), tuple(map(astuple, self.limits))
        view = (self.view.digest, self.view.history_length) if self.view else None
        return msgspec.json.encode(_Stored(VERSION, rows, limits, self.habits, view)).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Result[Ledger, BadInput]":
        """Open a stored ledger, whole or not at all."""
        if not isinstance(text, str | bytes) or len(text) > MAX_LEDGER_BYTES:
            return Failure(BadInput("a stored ledger is JSON text of at most 1 MiB"))
        try:
            return Success(_opened(text))
        except BadInput as error:
            return Failure(error)
        except (ValueError, RecursionError) as error:
            return Failure(BadInput(f"the ledger is damaged: {quoted(str(error))}"))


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


class _Row(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    route: Digest
    digest: Digest
    length: Count
    at: int
    shrinks: bool = False
    settled: tuple[Digest, Amount] | None = None
    sketch: tuple[Digest, tuple[Amount, Amount, Amount]] | None = None
    v1: bool = False
    counted: tuple[Count, Amount, Amount] | None = None
    refused: tuple[bool, Amount | None, Amount] | None = None
    cut: Count | None = None
    rejected: tuple[Count, Amount] | None = None
    reported: Count | None = None
    passed: bool = False
    scale: Count | None = None
    doubtful: bool = False


class _Stored(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Versions 2 and 3. Only version 3 has `habits` and `view`, and only version 2 has the fields after those."""

    version: int
    evidence: list[_Row]
    limits: tuple[tuple[Digest, Count, int, bool, Count | None], ...] = ()
    habits: tuple[Habits, ...] = ()
    view: tuple[Digest, Amount] | None = None
    summary_failed_at: Count | None = None
    cited: tuple[tuple[Digest, Amount, int | None, Count], ...] = ()


class _Version1Row(msgspec.Struct, forbid_unknown_fields=True):
    route: tuple[str, str, str | None]
    digest: Digest
    length: Count
    at: int
    mid_turn: bool = False
    tokens: Count | None = None
    refused: tuple[bool, Count | None] | None = None
    limit: tuple[Count, int] | None = None


class _Version1(msgspec.Struct):
    evidence: list[_Version1Row]


class _AnyVersion(msgspec.Struct):
    version: int


def _opened(text: str | bytes) -> Ledger:
    version = msgspec.json.decode(text, type=_AnyVersion).version
    if version not in range(1, VERSION + 1):
        raise BadInput(f"the ledger has format version {version}, and this routefit reads versions 1 to {VERSION}")
    stored = _migrated(text) if version == 1 else msgspec.json.decode(text, type=_Stored)
    if len({row.route for row in stored.evidence}) < len(stored.evidence):
        raise msgspec.ValidationError("a route is listed twice")
    habits = stored.habits
    if stored.summary_failed_at:  # Version 2 does not say whose summary it was.
        habits = tuple(Habits(row.route, row.at, stored.summary_failed_at, 1) for row in stored.evidence)
    limits = tuple(LearnedLimit(*one) for one in stored.limits)
    return Ledger(
        tuple(map(_evidence, stored.evidence)), limits, habits, ViewStart(*stored.view) if stored.view else None
    )


def _migrated(text: str | bytes) -> _Stored:
    old = msgspec.json.decode(text, type=_Version1)
    rows = [
        _Row(
            Route(*row.route).key,
            row.digest,
            row.length,
            row.at,
            shrinks=row.mid_turn,
            v1=True,
            counted=(row.tokens, 0, 0) if row.tokens else None,
            refused=(*row.refused, 0) if row.refused else None,
            passed=row is not old.evidence[-1],  # Entries are in the order of writing.
        )
        for row in old.evidence
    ]
    limits = tuple((Route(*row.route).key, *row.limit, True, None) for row in old.evidence if row.limit)
    return _Stored(VERSION, rows, limits)


def _row(evidence: Evidence) -> _Row:
    fingerprint, finding, sketch = evidence.fingerprint, evidence.finding, evidence.fingerprint.sketch
    return _Row(
        evidence.route_key,
        fingerprint.digest,
        fingerprint.length,
        evidence.taken_at,
        shrinks=fingerprint.may_shrink,
        settled=(fingerprint.settled, fingerprint.last_bytes) if fingerprint.settled else None,
        sketch=(sketch.anchor, astuple(sketch.size)) if sketch else None,
        v1=fingerprint.is_version_1,
        counted=astuple(finding)[:3] if isinstance(finding, findings.Counted) else None,
        refused=astuple(finding) if isinstance(finding, findings.Overflowed) else None,
        cut=finding.least_tokens if isinstance(finding, findings.Cut) else None,
        rejected=astuple(finding) if isinstance(finding, findings.Failing) else None,
        reported=evidence.reported_tokens,
        passed=evidence.passed_over,
        scale=evidence.scale,
        doubtful=isinstance(finding, findings.Counted) and finding.is_doubtful,
    )


def _evidence(row: _Row) -> Evidence:
    given: list[findings.Finding | None] = [
        findings.Counted(*row.counted, row.doubtful) if row.counted else None,
        findings.Overflowed(*row.refused) if row.refused else None,
        findings.Cut(row.cut) if row.cut else None,
        findings.Failing(*row.rejected) if row.rejected else None,
    ]
    found = [finding for finding in given if finding]
    if len(found) != 1:
        raise msgspec.ValidationError("an entry needs exactly one finding")
    sketch = Sketch(row.sketch[0], Size(*row.sketch[1])) if row.sketch else None
    settled, last_bytes = row.settled or (None, 0)
    fingerprint = Fingerprint(row.digest, row.length, row.shrinks, settled, last_bytes, sketch, row.v1)
    return Evidence(row.route, fingerprint, found[0], row.at, row.reported, row.passed, row.scale)
