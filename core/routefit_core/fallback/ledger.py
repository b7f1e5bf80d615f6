"""One conversation's evidence, and its JSON. It writes format version 3, and reads versions 1 to 3. See ADR 0014."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from attrs import astuple, evolve, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import MAX_COUNT, BadInput, quoted
from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Evidence,
    Finding,
    Fingerprint,
    Habits,
    LearnedLimit,
    Refused,
    Rejected,
    Sketch,
)
from routefit_core.references.citing import Rendering
from routefit_core.routes import Route
from routefit_core.wire.sizes import Size

Note = TypeVar("Note", Evidence, LearnedLimit, Habits)
VERSION = 3
MAX_LEDGER_BYTES = 1 << 20
_MOST = 4 * MAX_COUNT  # A finding can be a sum of counts.

Parts: TypeAlias = tuple[
    tuple[Evidence, ...], tuple[LearnedLimit, ...], tuple[Habits, ...], tuple[Rendering, ...], tuple[str, int] | None
]
_Count = Annotated[int, msgspec.Meta(gt=0, le=_MOST)]
_Amount = Annotated[int, msgspec.Meta(ge=0, le=_MOST)]
_Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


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


class _Row(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    route: _Digest
    digest: _Digest
    length: _Count
    at: int
    shrinks: bool = False
    settled: tuple[_Digest, _Amount] | None = None
    sketch: tuple[_Digest, tuple[_Amount, _Amount, _Amount]] | None = None
    v1: bool = False
    counted: tuple[_Count, _Amount, _Amount] | None = None
    refused: tuple[bool, _Amount | None, _Amount] | None = None
    cut: _Count | None = None
    rejected: tuple[_Count, _Amount] | None = None
    reported: _Count | None = None
    passed: bool = False
    scale: _Count | None = None
    doubtful: bool = False


class _HabitsRow(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    route_key: _Digest
    taken_at: int
    summary_failed_at: _Amount = 0
    summary_failures: _Amount = 0
    output_cap: tuple[_Count, int] | None = None
    is_ollama: bool = False
    probe_failed_at: int | None = None
    has_rough_counts: bool = False


class _Stored(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Versions 2 and 3. Only version 2 has `summary_failed_at`, and only version 3 has `habits` and `view`."""

    version: int
    evidence: list[_Row]
    limits: tuple[tuple[_Digest, _Count, int, bool, _Count | None], ...] = ()
    summary_failed_at: _Count | None = None
    cited: tuple[tuple[_Digest, _Amount, int | None, _Count], ...] = ()
    habits: tuple[_HabitsRow, ...] = ()
    view: tuple[_Digest, _Amount] | None = None


class _Version1Row(msgspec.Struct, forbid_unknown_fields=True):
    route: tuple[str, str, str | None]
    digest: _Digest
    length: _Count
    at: int
    mid_turn: bool = False
    tokens: _Count | None = None
    refused: tuple[bool, _Count | None] | None = None
    limit: tuple[_Count, int] | None = None


class _Version1(msgspec.Struct):
    evidence: list[_Version1Row]


class _AnyVersion(msgspec.Struct):
    version: int


def write_ledger(
    evidence: Sequence[Evidence],
    limits: Sequence[LearnedLimit],
    habits: Sequence[Habits],
    renderings: Sequence[Rendering],
    view: tuple[str, int] | None,
) -> str:
    stored = _Stored(
        VERSION,
        list(map(_row, evidence)),
        tuple(map(astuple, limits)),
        cited=tuple(map(astuple, renderings)),
        habits=tuple(_HabitsRow(*astuple(one)) for one in habits),
        view=view,
    )
    return msgspec.json.encode(stored).decode()


def read_ledger(text: str | bytes) -> Result[Parts, BadInput]:
    if not isinstance(text, str | bytes) or len(text) > MAX_LEDGER_BYTES:
        return Failure(BadInput("a stored ledger is JSON text of at most 1 MiB"))
    try:
        version = msgspec.json.decode(text, type=_AnyVersion).version
        if version == 1:
            stored = _migrated(msgspec.json.decode(text, type=_Version1))
        elif version in (2, 3):
            stored = msgspec.json.decode(text, type=_Stored)
        else:
            readable = f"this routefit reads versions 1 to {VERSION}"
            return Failure(BadInput(f"the ledger has format version {quoted(version)}, and {readable}"))
        if len({row.route for row in stored.evidence}) < len(stored.evidence):
            raise BadInput("a route is listed twice")
        limits = tuple(LearnedLimit(*one) for one in stored.limits)
        renderings = tuple(Rendering(*one) for one in stored.cited)
        habits = tuple(Habits(*msgspec.structs.astuple(one)) for one in stored.habits)
        if stored.summary_failed_at:  # Version 2 does not say whose summary it was.
            habits = tuple(Habits(row.route, row.at, stored.summary_failed_at, 1) for row in stored.evidence)
        return Success((tuple(map(_evidence, stored.evidence)), limits, habits, renderings, stored.view))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return Failure(BadInput(f"the ledger is damaged: {quoted(str(error))}"))


def _migrated(old: _Version1) -> _Stored:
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
        counted=astuple(finding)[:3] if isinstance(finding, Counted) else None,
        refused=astuple(finding) if isinstance(finding, Refused) else None,
        cut=finding.least_tokens if isinstance(finding, Cut) else None,
        rejected=astuple(finding) if isinstance(finding, Rejected) else None,
        reported=evidence.reported_tokens,
        passed=evidence.passed_over,
        scale=evidence.scale,
        doubtful=isinstance(finding, Counted) and finding.is_doubtful,
    )


def _evidence(row: _Row) -> Evidence:
    given: list[Finding | None] = [
        Counted(*row.counted, row.doubtful) if row.counted else None,
        Refused(*row.refused) if row.refused else None,
        Cut(row.cut) if row.cut else None,
        Rejected(*row.rejected) if row.rejected else None,
    ]
    findings = [finding for finding in given if finding]
    if len(findings) != 1:
        raise BadInput("an entry needs exactly one finding")
    sketch = Sketch(row.sketch[0], Size(*row.sketch[1])) if row.sketch else None
    settled, last_bytes = row.settled or (None, 0)
    fingerprint = Fingerprint(row.digest, row.length, row.shrinks, settled, last_bytes, sketch, row.v1)
    return Evidence(row.route, fingerprint, findings[0], row.at, row.reported, row.passed, row.scale)
