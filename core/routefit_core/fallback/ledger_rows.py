"""The ledger's stored form. It writes format version 4, and reads versions 1 to 4. ADR 0014 has each field's meaning.

These classes are the format, so the records that they are made from can change freely. One that is `array_like` is
stored as a JSON array, in the order of its fields.
"""

from typing import Annotated

import msgspec
from msgspec import Struct

from routefit_core.errors import MAX_COUNT, BadInput
from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Evidence,
    Failing,
    Finding,
    Fingerprint,
    Habits,
    LastSize,
    LearnedLimit,
    OutputCap,
    Overflowed,
    Sketch,
    Withheld,
)
from routefit_core.fallback.pacing import Pacing, Trial
from routefit_core.routes import Route
from routefit_core.wire.digests import Size

VERSION = 4
_MOST = 4 * MAX_COUNT  # A finding can be a sum of counts.
Count = Annotated[int, msgspec.Meta(gt=0, le=_MOST)]
Amount = Annotated[int, msgspec.Meta(ge=0, le=_MOST)]
Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
LongDigest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class _Array(Struct, array_like=True, forbid_unknown_fields=True):
    pass


class _Object(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class SettledRow(_Array):
    digest: Digest
    last_bytes: Amount


class SizeRow(_Array):
    text_bytes: Amount
    non_ascii_bytes: Amount
    opaque_messages: Amount


class SketchRow(_Array):
    anchor: Digest
    size: SizeRow


class CountedRow(_Array):
    tokens: Count
    answer_tokens: Amount
    missing_tokens: Amount


class RefusedRow(_Array):
    prompt_alone: bool
    output_tokens: Amount | None
    excess_tokens: Amount


class RejectedRow(_Array):
    times: Count
    skips_left: Amount


class EvidenceRow(_Object):
    route: Digest
    digest: Digest
    length: Count
    at: int
    shrinks: bool = False
    settled: SettledRow | None = None
    kinds: tuple[Amount, ...] = ()
    sketch: SketchRow | None = None
    v1: bool = False
    counted: CountedRow | None = None
    refused: RefusedRow | None = None
    cut: Count | None = None
    rejected: RejectedRow | None = None
    reported: Count | None = None
    passed: bool = False
    scale: Count | None = None
    doubtful: bool = False


class LimitRow(_Array):
    route: Digest
    tokens: Count
    at: int
    is_stated: bool
    reported: Count | None


class OutputCapRow(_Array):
    tokens: Count
    at: int


class LastSizeRow(_Array):
    tokens: Amount
    text_bytes: Amount


class HabitsRow(Struct, omit_defaults=True):
    route_key: Digest
    taken_at: int = 0
    summary_failed_at: Amount = 0
    summary_failures: Amount = 0
    output_cap: OutputCapRow | None = None
    is_ollama: bool = False
    probe_failed_at: int | None = None
    has_rough_counts: bool = False
    last_size: LastSizeRow | None = None


class ViewRow(_Array):
    digest: Digest
    history_length: Amount


class TrialRow(_Array):
    digest: LongDigest
    since: Amount


class PacingRow(_Object):
    steps: Amount = 0
    wasted: Amount = 0
    waits_through: Amount = 0
    hang_ups: Amount = 0
    trial: TrialRow | None = None


class Stored(_Object):
    version: int
    evidence: list[EvidenceRow]
    limits: tuple[LimitRow, ...] = ()
    # From version 3
    habits: tuple[HabitsRow, ...] = ()
    view: ViewRow | None = None
    # From version 4
    pacing: PacingRow | None = None
    memory: LongDigest | None = None
    withheld: Withheld = Withheld.NOTHING
    # Only in version 2
    summary_failed_at: Count | None = None
    cited: tuple[tuple[Digest, Amount, int | None, Count], ...] = ()


class _Version1Refused(_Array):
    prompt_alone: bool
    output_tokens: Count | None


class _Version1Limit(_Array):
    tokens: Count
    at: int


class _Version1Row(_Object):
    route: tuple[str, str, str | None]
    digest: Digest
    length: Count
    at: int
    mid_turn: bool = False
    tokens: Count | None = None
    refused: _Version1Refused | None = None
    limit: _Version1Limit | None = None


class _Version1(Struct):
    evidence: list[_Version1Row]


class _AnyVersion(Struct):
    version: int


def read(text: str | bytes) -> Stored:
    """Bring a stored ledger of any version into today's form. Damage raises `ValueError`."""
    version = msgspec.json.decode(text, type=_AnyVersion).version
    if version not in range(1, VERSION + 1):
        raise BadInput(f"the ledger has format version {version}, and this routefit reads versions 1 to {VERSION}")
    stored = _from_version_1(text) if version == 1 else msgspec.json.decode(text, type=Stored)
    if len({row.route for row in stored.evidence}) < len(stored.evidence):
        raise msgspec.ValidationError("a route is listed twice")
    if failed_at := stored.summary_failed_at:  # Version 2 does not say whose summary it was.
        stored.habits = tuple(
            HabitsRow(route_key=row.route, taken_at=row.at, summary_failed_at=failed_at, summary_failures=1)
            for row in stored.evidence
        )
    return stored


def _from_version_1(text: str | bytes) -> Stored:
    old_rows = msgspec.json.decode(text, type=_Version1).evidence
    evidence = []
    limits = []
    for old in old_rows:
        key = Route(*old.route).key
        row = EvidenceRow(route=key, digest=old.digest, length=old.length, at=old.at, shrinks=old.mid_turn, v1=True)
        row.passed = old is not old_rows[-1]  # Entries are in the order of writing, so the last one served.
        if old.tokens:
            row.counted = CountedRow(tokens=old.tokens, answer_tokens=0, missing_tokens=0)
        if old.refused:
            row.refused = RefusedRow(old.refused.prompt_alone, old.refused.output_tokens, excess_tokens=0)
        if old.limit:
            limits.append(LimitRow(route=key, tokens=old.limit.tokens, at=old.limit.at, is_stated=True, reported=None))
        evidence.append(row)
    return Stored(version=VERSION, evidence=evidence, limits=tuple(limits))


def evidence_row(evidence: Evidence) -> EvidenceRow:
    fingerprint = evidence.fingerprint
    row = EvidenceRow(
        route=evidence.route_key,
        digest=fingerprint.digest,
        length=fingerprint.length,
        at=evidence.taken_at,
        shrinks=fingerprint.may_shrink,
        v1=fingerprint.is_version_1,
        reported=evidence.reported_tokens,
        passed=evidence.passed_over,
        scale=evidence.scale,
    )
    if fingerprint.settled:
        row.settled = SettledRow(digest=fingerprint.settled, last_bytes=fingerprint.last_bytes)
        row.kinds = fingerprint.last_kinds
    if sketch := fingerprint.sketch:
        size = SizeRow(
            text_bytes=sketch.size.text_bytes,
            non_ascii_bytes=sketch.size.non_ascii_bytes,
            opaque_messages=sketch.size.opaque_messages,
        )
        row.sketch = SketchRow(anchor=sketch.anchor, size=size)
    match finding := evidence.finding:
        case Counted():
            row.counted = CountedRow(
                tokens=finding.tokens, answer_tokens=finding.answer_tokens, missing_tokens=finding.missing_tokens
            )
            row.doubtful = finding.is_doubtful
        case Overflowed():
            row.refused = RefusedRow(
                prompt_alone=finding.prompt_alone,
                output_tokens=finding.output_tokens,
                excess_tokens=finding.excess_tokens,
            )
        case Cut():
            row.cut = finding.least_tokens
        case Failing():
            row.rejected = RejectedRow(finding.times, finding.skips_left)
    return row


def evidence_of(row: EvidenceRow) -> Evidence:
    fingerprint = Fingerprint(
        digest=row.digest,
        length=row.length,
        may_shrink=row.shrinks,
        settled=row.settled.digest if row.settled else None,
        last_bytes=row.settled.last_bytes if row.settled else 0,
        last_kinds=row.kinds,
        sketch=_sketch_of(row.sketch) if row.sketch else None,
        is_version_1=row.v1,
    )
    return Evidence(
        route_key=row.route,
        fingerprint=fingerprint,
        finding=_finding_of(row),
        taken_at=row.at,
        reported_tokens=row.reported,
        passed_over=row.passed,
        scale=row.scale,
    )


def _sketch_of(row: SketchRow) -> Sketch:
    size = Size(
        text_bytes=row.size.text_bytes,
        non_ascii_bytes=row.size.non_ascii_bytes,
        opaque_messages=row.size.opaque_messages,
    )
    return Sketch(anchor=row.anchor, size=size)


def _finding_of(row: EvidenceRow) -> Finding:
    found: list[Finding] = []
    if counted := row.counted:
        found.append(
            Counted(
                tokens=counted.tokens,
                answer_tokens=counted.answer_tokens,
                missing_tokens=counted.missing_tokens,
                is_doubtful=row.doubtful,
            )
        )
    if refused := row.refused:
        found.append(
            Overflowed(
                prompt_alone=refused.prompt_alone,
                output_tokens=refused.output_tokens,
                excess_tokens=refused.excess_tokens,
            )
        )
    if row.cut:
        found.append(Cut(least_tokens=row.cut))
    if row.rejected:
        found.append(Failing(times=row.rejected.times, skips_left=row.rejected.skips_left))
    if len(found) != 1:
        raise msgspec.ValidationError("an entry needs exactly one finding")
    return found[0]


def limit_row(limit: LearnedLimit) -> LimitRow:
    return LimitRow(
        route=limit.route_key,
        tokens=limit.tokens,
        at=limit.taken_at,
        is_stated=limit.is_stated,
        reported=limit.reported_tokens,
    )


def limit_of(row: LimitRow) -> LearnedLimit:
    return LearnedLimit(
        route_key=row.route, tokens=row.tokens, taken_at=row.at, is_stated=row.is_stated, reported_tokens=row.reported
    )


def habits_row(habits: Habits) -> HabitsRow:
    cap = habits.output_cap
    size = habits.last_size
    return HabitsRow(
        route_key=habits.route_key,
        taken_at=habits.taken_at,
        summary_failed_at=habits.summary_failed_at,
        summary_failures=habits.summary_failures,
        output_cap=OutputCapRow(tokens=cap.tokens, at=cap.stated_at) if cap else None,
        is_ollama=habits.is_ollama,
        probe_failed_at=habits.probe_failed_at,
        has_rough_counts=habits.has_rough_counts,
        last_size=LastSizeRow(tokens=size.tokens, text_bytes=size.text_bytes) if size else None,
    )


def habits_of(row: HabitsRow) -> Habits:
    cap = row.output_cap
    size = row.last_size
    return Habits(
        route_key=row.route_key,
        taken_at=row.taken_at,
        summary_failed_at=row.summary_failed_at,
        summary_failures=row.summary_failures,
        output_cap=OutputCap(tokens=cap.tokens, stated_at=cap.at) if cap else None,
        is_ollama=row.is_ollama,
        probe_failed_at=row.probe_failed_at,
        has_rough_counts=row.has_rough_counts,
        last_size=LastSize(tokens=size.tokens, text_bytes=size.text_bytes) if size else None,
    )


def pacing_row(pacing: Pacing) -> PacingRow:
    return PacingRow(
        steps=pacing.steps,
        wasted=pacing.wasted,
        waits_through=pacing.waits_through,
        hang_ups=pacing.hang_ups,
        trial=TrialRow(digest=pacing.trial.digest, since=pacing.trial.since) if pacing.trial else None,
    )


def pacing_of(row: PacingRow | None) -> Pacing:
    row = row or PacingRow()
    return Pacing(
        steps=row.steps,
        wasted=row.wasted,
        waits_through=row.waits_through,
        hang_ups=row.hang_ups,
        trial=Trial(digest=row.trial.digest, since=row.trial.since) if row.trial else None,
    )
