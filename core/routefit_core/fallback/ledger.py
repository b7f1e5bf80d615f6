"""One conversation's evidence, and its stored form. ADR 0014 has the format."""

from typing import Annotated

import msgspec
from attrs import frozen
from returns.result import Failure, Result, Success

from routefit_core.checks import MAX_COUNT
from routefit_core.errors import BadInput, quoted
from routefit_core.fallback.evidence import Counted, Evidence, Fingerprint, Refused, StatedLimit
from routefit_core.routes import Route

VERSION = 1
MAX_LEDGER_BYTES = 1 << 20

_Count = Annotated[int, msgspec.Meta(gt=0, le=MAX_COUNT)]


class _Row(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    route: tuple[str, str, str | None]
    digest: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    length: _Count
    at: int
    mid_turn: bool = False
    tokens: _Count | None = None
    refused: tuple[bool, _Count | None] | None = None
    limit: tuple[_Count, int] | None = None


class _Stored(msgspec.Struct):
    version: int
    evidence: msgspec.Raw = msgspec.Raw(b"null")


@frozen
class Ledger:
    """Each route's latest evidence in one conversation. It holds no conversation text.

    >>> Ledger.from_json(Ledger().to_json()).unwrap()
    Ledger(evidence=())
    """

    evidence: tuple[Evidence, ...] = ()

    def get(self, route: Route) -> Evidence | None:
        for evidence in self.evidence:
            if evidence.route == route:
                return evidence
        return None

    def record(self, new: Evidence) -> "Ledger":
        return Ledger((*[old for old in self.evidence if old.route != new.route], new))

    def to_json(self) -> str:
        return msgspec.json.encode({"version": VERSION, "evidence": list(map(_row, self.evidence))}).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Result[Ledger, BadInput]":
        """Open a stored ledger, whole or not at all."""
        if not isinstance(text, str | bytes) or len(text) > MAX_LEDGER_BYTES:
            return Failure(BadInput("a stored ledger is JSON text of at most 1 MiB"))
        try:
            stored = msgspec.json.decode(text, type=_Stored)
            if stored.version != VERSION:
                known = f"this routefit reads version {VERSION}"
                return Failure(BadInput(f"the ledger has format version {quoted(stored.version)}, and {known}"))
            evidence = tuple(map(_evidence, msgspec.json.decode(stored.evidence, type=list[_Row])))
            if len({one.route for one in evidence}) < len(evidence):
                raise BadInput("a route is listed twice")
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            return Failure(BadInput(f"the ledger is damaged: {quoted(str(error))}"))
        return Success(Ledger(evidence))


def _row(evidence: Evidence) -> _Row:
    route, fingerprint, finding, limit = evidence.route, evidence.fingerprint, evidence.finding, evidence.limit
    return _Row(
        route=(route.provider, route.model, route.endpoint),
        digest=fingerprint.digest,
        length=fingerprint.length,
        at=evidence.taken_at,
        mid_turn=fingerprint.mid_turn,
        tokens=finding.tokens if isinstance(finding, Counted) else None,
        refused=(finding.prompt_alone, finding.output_tokens) if isinstance(finding, Refused) else None,
        limit=(limit.tokens, limit.taken_at) if limit else None,
    )


def _evidence(row: _Row) -> Evidence:
    finding = Counted(row.tokens) if row.tokens else Refused(*row.refused) if row.refused else None
    if finding is None or (row.tokens and row.refused):
        raise BadInput("an entry needs either 'tokens' or 'refused'")
    fingerprint = Fingerprint(row.digest, row.length, row.mid_turn)
    return Evidence(Route(*row.route), fingerprint, finding, row.at, StatedLimit(*row.limit) if row.limit else None)
