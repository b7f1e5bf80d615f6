"""A summary, the summaries of one conversation, and their JSON. ADR 0023 has the rules and the format."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cached_property
from typing import Annotated

import msgspec
from attrs import asdict, evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.routes import Route
from routefit_core.wire.digests import version_1_history_digest
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.view_frames import Label

VERSION = 2
MAX_SUMMARIES_BYTES = 1 << 24
_COMPLETE_SUMMARIES_KEPT = 2  # The older one still stands if the user takes back the newest turns.


@frozen
class Gap:
    """A range of characters, in the history's transcript, that no summariser has seen."""

    start: int
    end: int


@frozen
class Shown:
    """One line of a view. `number` is its message, and `index` says which call, result or line of that it is.

    If `end` is not 0, only the characters from `start` to there are shown.
    """

    label: Label
    number: int = 0
    index: int = 0
    start: int = 0
    end: int = 0


class Void(StrEnum):
    """Why a summary no longer stands for a history."""

    SHORTENED = "the history has lost messages that it was written from"
    EDITED = "a message that it was written from was edited"
    RESULT_EDITED = "a tool result that it was written from was edited"


@frozen(kw_only=True)
class Summary:
    """It stands for the first `length` messages of `Prompt.said`, and was written to fit one route.

    Its writer may also have seen the answer that follows those, so `digest` and `result_marks` are of `digest_length`
    messages. `parts` is its text in the history's order, with a `Gap` wherever some is missing. The gaps are in a
    transcript of `transcript_chars` characters.

    The rest is what its view keeps. It is chosen once, so that the view stays in the provider's cache: the lines that
    are `shown`, the messages whose `media` stay, and the `standing` ones, which stay whole.
    """

    route_key: str
    length: int
    digest_length: int
    digest: str
    result_marks: tuple[str, ...] = field(default=(), repr=False)
    parts: tuple[str | Gap, ...] = field(repr=False)
    transcript_chars: int = field(default=0, repr=False)
    shown: tuple[Shown, ...] = field(default=(), repr=False)
    media: tuple[int, ...] = field(default=(), repr=False)
    standing: tuple[int, ...] = field(default=(), repr=False)
    has_own_history: bool = field(default=False, repr=False)
    """A framework gave its route other messages than it gave the chain's first."""
    is_version_1: bool = field(default=False, repr=False)
    """It counts and digests messages as they are written. A turn renews it before it is used."""

    @property
    def text(self) -> str:
        return "\n\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_complete(self) -> bool:
        return all(isinstance(part, str) for part in self.parts)

    def with_parts(self, parts: tuple[str | Gap, ...]) -> Summary:
        """The same summary with more of it written."""
        summary = evolve(self, parts=parts)
        return evolve(summary, transcript_chars=0) if summary.is_complete else summary

    def why_void(self, history: Prompt) -> Void | None:
        """Form voids no summary, and content does."""
        if self.is_version_1:
            return None if version_1_history_digest(history, self.digest_length) == self.digest else Void.EDITED
        content = history.content
        if len(content) < self.digest_length:
            return Void.SHORTENED
        marks = content.result_marks(self.digest_length)
        if content.words_digest(self.digest_length) != self.digest or len(marks) != len(self.result_marks):
            return Void.EDITED
        if marks == self.result_marks:
            return None
        changed = [(number, then) for number, then in enumerate(self.result_marks) if marks[number] != then]
        return None if all(content.gave_way(number, then) for number, then in changed) else Void.RESULT_EDITED


@frozen
class Summaries:
    """One conversation's latest summaries, oldest first. Unlike a ledger, it holds text.

    >>> Summaries.from_json(Summaries().to_json()).unwrap() == Summaries()
    True
    """

    written: tuple[Summary, ...] = ()

    def adding(self, new: Iterable[Summary]) -> Summaries:
        """Each route keeps its newest summary, and its two newest complete ones."""
        written = self.written
        for summary in new:
            others = [one for one in written if one.route_key != summary.route_key]
            own = [one for one in written if one.route_key == summary.route_key and one.is_complete and one != summary]
            room = _COMPLETE_SUMMARIES_KEPT - 1 if summary.is_complete else _COMPLETE_SUMMARIES_KEPT
            written = (*others, *own[-room:], summary)
        return Summaries(written)

    def without(self, dropped: Sequence[Summary]) -> Summaries:
        return Summaries(tuple(one for one in self.written if one not in dropped))

    def since(self, earlier: Summaries) -> tuple[Summary, ...]:
        return tuple(one for one in self.written if one not in earlier.written)

    def merged(self, before: Summaries, after: Summaries) -> Summaries:
        """Take over what a turn changed from `before` to `after`, although other turns may have added to these."""
        if self is before:
            return after
        return self.without(before.since(after)).adding(after.since(before))

    def of(self, history: Prompt) -> list[Summary]:
        """Those that still stand for the start of this history."""
        return [one for one in self.written if one.why_void(history) is None]

    def to_json(self) -> str:
        return self._json

    @cached_property
    def _json(self) -> str:
        """The store is written at every step, and summaries seldom change."""
        stored = _Stored(version=VERSION, summaries=list(map(_row_of, self.written)))
        return msgspec.json.encode(stored).decode()

    @staticmethod
    def from_json(text: str | bytes) -> Result[Summaries, BadInput]:
        """Open stored summaries of format version 1 or 2, all or none."""
        if not isinstance(text, str | bytes) or len(text) > MAX_SUMMARIES_BYTES:
            return Failure(BadInput("stored summaries are JSON text of at most 16 MiB"))
        try:
            version = msgspec.json.decode(text, type=_AnyVersion).version
            if version not in (1, VERSION):
                known = f"this routefit reads versions 1 and {VERSION}"
                return Failure(BadInput(f"the summaries have format version {version}, and {known}"))
            rows = msgspec.json.decode(text, type=_Stored).summaries
        except (ValueError, RecursionError) as error:
            return Failure(BadInput(f"the summaries are damaged: {quoted(str(error))}"))
        if not all(map(_is_sound, rows)):
            return Failure(BadInput("the summaries are damaged: one does not agree with its own length"))
        return Success(Summaries(tuple(_summary_of(row, version) for row in rows)))


def summary_for(route: Route, chain: Sequence[Route], valid: Iterable[Summary]) -> Summary | None:
    """A complete summary applies to its own route and to those after it. The one that reaches furthest is used."""
    ranks = {one.key: rank for rank, one in enumerate(chain[: chain.index(route) + 1])}
    usable = [one for one in valid if one.is_complete and one.route_key in ranks]
    return max(reversed(usable), key=lambda one: (one.length, ranks[one.route_key]), default=None)


_Number = Annotated[int, msgspec.Meta(ge=0)]
_Mark = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+:[0-9]{1,15}\Z")]


class _ShownRow(msgspec.Struct, array_like=True):
    """It is stored as a list, so this order is part of the format."""

    label: Label
    number: _Number
    index: _Number
    start: _Number = 0
    end: _Number = 0


class _Row(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Version 1 has the fields up to `standing`, and its own choice of the user's words, which is made anew."""

    route_key: str
    length: _Number
    digest_length: _Number
    digest: str
    parts: list[str | tuple[_Number, _Number]]
    standing: tuple[_Number, ...] = ()
    results: tuple[_Mark, ...] = ()
    transcript_chars: _Number = 0
    shown: tuple[_ShownRow, ...] = ()
    media: tuple[_Number, ...] = ()
    own_history: bool = False
    v1: bool = False


class _Stored(msgspec.Struct):
    version: int
    summaries: list[_Row]


class _AnyVersion(msgspec.Struct):
    version: int


def _row_of(summary: Summary) -> _Row:
    return _Row(
        route_key=summary.route_key,
        length=summary.length,
        digest_length=summary.digest_length,
        digest=summary.digest,
        parts=[part if isinstance(part, str) else (part.start, part.end) for part in summary.parts],
        standing=summary.standing,
        results=summary.result_marks,
        transcript_chars=summary.transcript_chars,
        shown=tuple(_ShownRow(**asdict(line)) for line in summary.shown),
        media=summary.media,
        own_history=summary.has_own_history,
        v1=summary.is_version_1,
    )


def _summary_of(row: _Row, version: int) -> Summary:
    return Summary(
        route_key=row.route_key,
        length=row.length,
        digest_length=row.digest_length,
        digest=row.digest,
        result_marks=row.results,
        parts=tuple(part if isinstance(part, str) else Gap(start=part[0], end=part[1]) for part in row.parts),
        transcript_chars=row.transcript_chars,
        shown=tuple(Shown(**msgspec.structs.asdict(line)) for line in row.shown),
        media=row.media,
        standing=row.standing,
        has_own_history=row.own_history,
        is_version_1=row.v1 or version == 1,
    )


def _is_sound(row: _Row) -> bool:
    kept = [*row.standing, *row.media, *(line.number for line in row.shown)]
    return bool(row.parts) and max(kept, default=0) < row.length <= row.digest_length
