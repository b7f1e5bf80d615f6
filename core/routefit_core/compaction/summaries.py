"""The small records that stand beside a history for its older part. ADR 0023 has the rules, and the format."""

from collections.abc import Iterable, Sequence
from typing import Annotated, TypeAlias

import msgspec
from attrs import field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.routes import Route
from routefit_core.wire.digests import history_digests
from routefit_core.wire.prompts import Prompt

VERSION = 1
MAX_SUMMARIES_BYTES = 1 << 24
_Position = Annotated[int, msgspec.Meta(ge=0)]

Gap: TypeAlias = tuple[_Position, _Position]
"""A range of characters, in the history's transcript, that no summariser has seen."""


@frozen
class Summary:
    """It stands for the first `length` messages after the head, and was written to fit one route.

    Its writer may also have seen the answer that follows those, so the `digest` is of `digest_length` messages.
    `parts` is its text in the history's order, with a `Gap` wherever some is missing. Positions count from the head.
    `quoted` has the user's words that a view keeps, the dearest first: a message, and which of its quotes.
    `standing` has the system messages and the provider's own compaction items that a view keeps.
    """

    route_key: str
    length: _Position
    digest_length: _Position
    digest: str
    parts: tuple[str | Gap, ...] = field(repr=False)
    quoted: tuple[tuple[_Position, _Position], ...] = field(default=(), repr=False)
    standing: tuple[_Position, ...] = field(default=(), repr=False)

    @property
    def text(self) -> str:
        return "\n\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_complete(self) -> bool:
        return all(isinstance(part, str) for part in self.parts)


@frozen
class Summaries:
    """One conversation's latest summaries, oldest first. Unlike a ledger, it holds text.

    >>> Summaries.from_json(Summaries().to_json()).unwrap() == Summaries()
    True
    """

    written: tuple[Summary, ...] = ()

    def adding(self, new: Iterable[Summary]) -> "Summaries":
        """Each route keeps its newest summary, and its two newest complete ones, since an edit may void the first."""
        written = self.written
        for summary in new:
            own = [one for one in written if one.route_key == summary.route_key and one.is_complete and one != summary]
            others = [one for one in written if one.route_key != summary.route_key]
            written = (*others, *own[-1 if summary.is_complete else -2 :], summary)
        return Summaries(written)

    def since(self, earlier: "Summaries") -> tuple[Summary, ...]:
        return tuple(one for one in self.written if one not in earlier.written)

    def merged(self, before: "Summaries", after: "Summaries") -> "Summaries":
        """Take over what a turn changed from `before` to `after`, although other turns may have added to these."""
        return after if self is before else self.adding(after.since(before))

    def of(self, history: Prompt) -> list[Summary]:
        """Those that still stand for the start of this history."""
        digests = history_digests(history, (one.digest_length for one in self.written)) if self.written else {}
        return [one for one in self.written if digests.get(one.digest_length) == one.digest]

    def to_json(self) -> str:
        return msgspec.json.encode(_Stored(VERSION, self.written)).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Result[Summaries, BadInput]":
        if not isinstance(text, str | bytes) or len(text) > MAX_SUMMARIES_BYTES:
            return Failure(BadInput("stored summaries are JSON text of at most 16 MiB"))
        try:
            stored = msgspec.json.decode(text, type=_Stored)
        except (ValueError, RecursionError) as error:
            return Failure(BadInput(f"the summaries are damaged: {quoted(str(error))}"))
        if stored.version != VERSION:
            return Failure(BadInput(f"the summaries have format version {stored.version}, and not {VERSION}"))
        if not all(map(_is_sound, stored.summaries)):
            return Failure(BadInput("the summaries are damaged: one does not agree with its own length"))
        return Success(Summaries(stored.summaries))


class _Stored(msgspec.Struct):
    version: int
    summaries: tuple[Summary, ...]


def _is_sound(summary: Summary) -> bool:
    kept = (*summary.standing, *dict(summary.quoted))
    return bool(summary.parts) and max(kept, default=0) < summary.length <= summary.digest_length


def summary_for(route: Route, chain: Sequence[Route], valid: Iterable[Summary]) -> Summary | None:
    """A complete summary applies to its own route and to those after it. The one that reaches furthest is used."""
    ranks = {one.key: rank for rank, one in enumerate(chain[: chain.index(route) + 1])}
    usable = [one for one in valid if one.is_complete and one.route_key in ranks]
    return max(reversed(usable), key=lambda one: (one.length, ranks[one.route_key]), default=None)
