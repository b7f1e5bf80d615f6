"""Summaries, and the view that a route is sent in the place of a long history. ADR 0023 has the rules.

A view is the system text, one message with the summary and the user's own earlier words, and the history's tail.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from math import inf
from typing import Annotated, TypeAlias

import msgspec
import xxhash
from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.references.citing import after_a_tool_call
from routefit_core.references.search import SESSION_TOOL
from routefit_core.routes import Route
from routefit_core.wire import messages
from routefit_core.wire.digests import history_digests, settings_text, size_of
from routefit_core.wire.frames import Quote, framed_summary, unframed_summary, without_blocks
from routefit_core.wire.prompts import Line, Prompt, text_bytes, utf8_bytes
from routefit_core.wire.summary_rules import lines_without_thinking

VERSION = 1
MAX_SUMMARIES_BYTES = 1 << 24
_Position = Annotated[int, msgspec.Meta(ge=0)]

Gap: TypeAlias = tuple[_Position, _Position]
"""A range of characters, in the history's transcript, that no summariser has seen."""
WHOLE = "0" * 16
"""The digest of the view that is the whole history."""
_NUDGE_BYTES = 64  # A message as short as "Go on." sets no new task.
_QUOTE_FRAME_BYTES = 32
_LEAST_RESULT_BYTES = 192
_CUT_MARK = "\n[…the middle of this text was cut to fit the context window…]\n"
_LEFT_OUT = "The conversation up to here is left out."
_UNSEEN = " Part of it is not in the record either."
_SEARCH = f" To search all of it, tool results included, call {SESSION_TOOL['name']} with a query and no session_id."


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


@frozen
class View:
    """`digest` stays the same for as long as a view only grows at its end.

    `is_lossy` says that something is neither in it nor behind its summary.
    """

    prompt: Prompt
    summary: Summary | None = field(default=None, repr=False)
    digest: str = WHOLE
    is_lossy: bool = False
    result_bytes: int | None = None


def view_of(history: Prompt, summary: Summary | None, last: tuple[str, int] | None, most_bytes: int | None) -> View:
    """`last` is the ledger's note of the last view. `most_bytes` bounds the summary's message, and the tool results."""
    if summary is None and last is None and most_bytes is None:
        return View(history)
    head, record = history.head_length, ""
    start = head + (summary.length if summary else 0)
    tail: list[Line] = list(enumerate(history.messages[start:], start))
    is_lossy = summary is not None and not summary.is_complete
    if summary:
        record = _record(history, summary, most_bytes)
        is_lossy = is_lossy or (most_bytes is not None and record != _record(history, summary, None))
    result_bytes = _fair_share(history.entries_from(start), most_bytes) if most_bytes else None
    if result_bytes:
        tail = [(at, _with_shorter_results(message, result_bytes)) for at, message in tail]
    marks = f"{record}{summary and summary.digest}{result_bytes}".encode(errors="replace")
    digest = xxhash.xxh3_64_hexdigest(marks) if summary or result_bytes else WHOLE
    began_at = last[1] if last and last[0] == digest else len(history.messages)
    older = max(0, began_at - start)  # Thinking that was written under another view is not valid under this one.
    tail = [*lines_without_thinking(tail[:older]), *tail[older:]]
    lines = [*enumerate(history.messages[:head]), *(_opened(history, summary, record, tail) if summary else tail)]
    prompt = history.with_lines(lines) if lines else history
    return View(prompt, summary, digest, is_lossy or result_bytes is not None, result_bytes)


def summary_lengths(history: Prompt) -> tuple[int, int]:
    """How many messages a summary may stand for: those before the model's last answer, or all but the user's newest.

    An answer is never parted from its tool calls and their results, nor from a call of the server's that it ends.
    """
    said = history.entries[history.head_length :]
    if said and said[-1].speaker is messages.Speaker.ASSISTANT:  # A prefill is no answer.
        said = said[:-1]
    before_answer, before_newest, open_calls, before = 0, 0, 0, messages.Speaker.SYSTEM
    for at, entry in enumerate(said):
        if entry.opens_turn:
            before_newest, open_calls, before = at, 0, messages.Speaker.USER
        elif entry.speaker is not messages.Speaker.SYSTEM:
            if (
                entry.speaker is messages.Speaker.ASSISTANT
                and before is not messages.Speaker.ASSISTANT
                and open_calls <= 0
            ):
                before_answer = at
            before_newest, open_calls, before = at + 1, open_calls + entry.server_calls, entry.speaker
    return before_answer, before_newest


def least_view_bytes(history: Prompt) -> int:
    """The text that no summary can stand for: the system text, the tools, and the user's newest words."""
    said = history.entries[history.head_length :]
    return size_of(history).text_bytes - text_bytes(said[: summary_lengths(history)[1]])


def holds_current_results(history: Prompt, length: int) -> bool:
    """Say whether this many messages include a tool result from after the user last spoke."""
    said = history.entries[history.head_length :]
    opening = max((at for at, entry in enumerate(said) if entry.opens_turn and not said[at - 1].results), default=0)
    return any(entry.results for entry in said[opening:length])


def kept_words(history: Prompt, length: int, room_bytes: int) -> tuple[tuple[int, int], ...]:
    """Choose the user's words that a view keeps: the current task, the opening request, and then the shortest."""
    head = history.head_length
    sizes = {
        (at, index): utf8_bytes(quote.text) + _QUOTE_FRAME_BYTES
        for at, entry in enumerate(history.entries[head:])
        for index, quote in enumerate(_quotes(entry))
    }
    after_tools = {at - head for at in after_a_tool_call(history)}
    tasks = [key for key, size in sizes.items() if size > _NUDGE_BYTES + _QUOTE_FRAME_BYTES]
    # What follows a tool call may be the tool's, so the task before it stays too.
    current = [*[key for key in tasks if key[0] not in after_tools][-1:], *tasks[-1:]]
    # A long task or opening takes only a third of the room, and the rest on top, so it crowds out no short rule.
    most_bytes = dict.fromkeys(list(sizes)[:1], room_bytes) | dict.fromkeys(current, 3 * room_bytes)
    kept, left_bytes = [], room_bytes
    for key in dict.fromkeys([*current, *most_bytes, *sorted(sizes, key=lambda key: (sizes[key], -key[0]))]):
        is_extra = room_bytes // 2 < sizes[key] <= most_bytes.get(key, 0)
        if key[0] < length and (is_extra or sizes[key] <= left_bytes):
            kept.append(key)
            left_bytes -= room_bytes // 3 if is_extra else sizes[key]
    return tuple(kept)


def standing_messages(history: Prompt, length: int, room_bytes: int) -> tuple[int, ...]:
    """A provider's compaction items stay, and so do system messages: the newest of each text, while there is room."""
    kept, seen = [], set()
    for at, entry in reversed(list(enumerate(history.entries[history.head_length :][:length]))):
        is_system = entry.speaker is messages.Speaker.SYSTEM
        if entry.has_compaction or (is_system and (not entry.text or entry.has_media)):
            kept.append(at)
        elif is_system and entry.text not in seen and utf8_bytes(entry.text) <= room_bytes:
            kept.append(at)
            seen.add(entry.text)
            room_bytes -= utf8_bytes(entry.text)
    return tuple(reversed(kept))


def shortened(text: str, max_bytes: int) -> str:
    """A text's head and tail around a mark, if it is longer than `max_bytes`."""
    if utf8_bytes(text) <= max_bytes:
        return text
    data, each = text.encode(errors="replace"), max(1, (max_bytes - utf8_bytes(_CUT_MARK)) // 2)
    return data[:each].decode(errors="ignore") + _CUT_MARK + data[-each:].decode(errors="ignore")


def _quotes(entry: messages.Entry) -> list[Quote]:
    """The user's words in a message. A host that goes on from a view has them inside its summary's message."""
    if entry.speaker is not messages.Speaker.USER:
        return []
    text = "\n".join(entry.texts)
    said = unframed_summary(text)[1] if entry.is_summary else [Quote(text)] * entry.is_typed
    return [evolve(one, text=words) for one in said if (words := without_blocks(one.text)).strip()]


def _record(history: Prompt, summary: Summary, most_bytes: int | None) -> str:
    """The text of the view's one new message."""
    text = shortened(summary.text, most_bytes) if most_bytes else summary.text
    quotes, left_bytes = {}, most_bytes or inf
    for at, index in summary.quoted:
        position = history.head_length + at
        entry = history.entry(position)
        for quote in _quotes(entry)[index : index + 1]:
            if utf8_bytes(quote.text) <= left_bytes:
                left_bytes -= utf8_bytes(quote.text)
                is_after_tool = quote.is_after_tool or _follows_a_result(history, position)
                quotes[at, index] = Quote(quote.text, is_after_tool)
    can_search = SESSION_TOOL["name"] in settings_text(history.settings)
    notice = _LEFT_OUT + _UNSEEN * (not summary.is_complete) + _SEARCH * can_search
    return framed_summary(text, [quotes[key] for key in sorted(quotes)], notice)


def _follows_a_result(history: Prompt, position: int) -> bool:
    for entry in map(history.entry, range(position, -1, -1)):
        if entry.results or entry.speaker is messages.Speaker.ASSISTANT:
            return bool(entry.results)
    return False


def _opened(history: Prompt, summary: Summary, record: str, tail: list[Line]) -> list[Line]:
    """Roles must take turns, a provider's compaction item must come first, and a system message after a user's."""
    head = history.head_length
    standing = [(head + at, history.messages[head + at]) for at in summary.standing]
    compactions = [
        (at, messages.only_compaction(one)) for at, one in standing if messages.read_entry(one).has_compaction
    ]
    system = [(at, one) for at, one in standing if not messages.read_entry(one).has_compaction]
    asking = next((count for count, (_, one) in enumerate(tail) if not messages.read_entry(one).opens_turn), len(tail))
    opening: list[Line] = [(None, messages.user_message(record, history.messages, history.key))]
    if asking:
        opening = [(tail[0][0], messages.with_text(tail[0][1], record, history.key)), *tail[1:asking]]
    return [*compactions, *opening, *system, *tail[asking:]]


def _fair_share(said: Sequence[messages.Entry], most_bytes: int) -> int | None:
    """The size to cut the longest tool results to, so that all of them take `most_bytes`. `None` if they do now."""
    sizes = sorted(utf8_bytes(result) for entry in said for result in entry.results)
    for done, size in enumerate(sizes):
        if size > (share := max(most_bytes // (len(sizes) - done), _LEAST_RESULT_BYTES)):
            return share
        most_bytes -= size
    return None


def _with_shorter_results(message: object, max_bytes: int) -> object:
    is_long = any(utf8_bytes(result) > max_bytes for result in messages.read_entry(message).results)
    return messages.with_changed_results(message, partial(shortened, max_bytes=max_bytes)) if is_long else message
