"""Fit a session, or a part of one that remembers its place, into a byte budget. ADR 0007 has the rules."""

import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.sessions.session import Message, Session
from routefit_core.wire.prompts import utf8_bytes

_USEFUL_BYTES = 160  # A smaller excerpt is made only when it is the last that fits.
_SHORT_BYTES = 400  # A message of a few sentences is short in any budget.
_SHARES = 16  # Until its turn to grow, a message takes at most this part of the budget.
_PINNED_SHARES = 4  # The newest message and the opening request start with this part.
_OPENING_BUDGET_BYTES = 2_048  # A smaller budget is better spent on the newest messages alone.
_WIDEST_BYTES = 6  # One character, escaped.
_SURROGATES = re.compile("[\ud800-\udfff]")
_encode = msgspec.json.Encoder().encode
_OPENING = {role: b'{"role":"%b","text":' % role.encode() for role in ("user", "assistant")}
_MOST_LABEL_CHARS = 200
_MOST_CWD_CHARS = 400


@frozen
class Snapshot:
    """A session as compact JSON. `kept` has the numbers of its messages, from 1, and `cut` those that lost a middle."""

    session_id: str
    text: str = field(repr=False)
    size_bytes: int
    total_messages: int
    kept: tuple[int, ...] = field(repr=False)
    cut: tuple[int, ...] = ()

    @property
    def kept_messages(self) -> int:
        return len(self.kept)

    @property
    def shortened_messages(self) -> int:
        return len(self.cut)

    @property
    def is_whole(self) -> bool:
        return self.kept_messages == self.total_messages and not self.shortened_messages


def _tagless_json(value: object) -> bytes:
    return _encode(value).replace(b"<", b"\\u003c")


def json_text(text: str) -> bytes:
    """Encode a string so that it can neither hold a tag nor fail as UTF-8."""
    try:
        return _tagless_json(text)
    except UnicodeEncodeError:
        return json_text(_SURROGATES.sub("\ufffd", text))


def fit_session(session: Session, max_bytes: int) -> Result[Snapshot, BadInput]:
    """Keep as much of a session as `max_bytes` of UTF-8 holds. It fails only when no message at all fits.

    >>> talk = Session("a", (Message("user", "first " + "x" * 999 + " last"),))
    >>> print(fit_session(talk, 144).unwrap().text.partition("conversation")[2])
    ":[{"role":"user","text":"first […997 bytes cut…]xx last"}]}
    """
    if type(max_bytes) is not int:
        return Failure(BadInput(f"max_bytes must be a whole number, not {quoted(max_bytes)}"))
    opening = b'{"sessionId":%b,"label":%b,"cwd":%b,"capturedThroughSeq":%b,"conversation":' % (
        json_text(session.id),
        json_text(session.id if session.label is None else session.label),
        b"null" if session.cwd is None else json_text(session.cwd),
        _encode(session.captured_through),
    )
    messages = [message for message in session.messages if message.text]
    if (data := _whole(opening, messages, max_bytes)) is not None:
        every_number = tuple(range(1, len(messages) + 1))
        return Success(_snapshot(session, data, len(messages), every_number, ()))
    # Every entry ends in a comma. The last one's byte pays for the closing bracket, which leaves the brace.
    room = _Filling(messages, max_bytes - len(opening) - len(b"[}"))
    entries_by_index = room.fill(max_bytes) if messages else {}
    if not entries_by_index:
        return Failure(BadInput(f"{max_bytes:,} bytes is too small a budget to show session {quoted(session.id)}"))
    indexes = sorted(entries_by_index)
    entries = b"".join([entries_by_index[index] for index in indexes])
    data = b"%b[%b]}" % (opening, entries.removesuffix(b","))
    kept = tuple([index + 1 for index in indexes])
    cut = tuple(index + 1 for index in sorted(room.shortened))
    return Success(_snapshot(session, data, len(messages), kept, cut))


def _snapshot(session: Session, data: bytes, total: int, kept: tuple[int, ...], cut: tuple[int, ...]) -> Snapshot:
    return Snapshot(
        session_id=session.id, text=data.decode(), size_bytes=len(data), total_messages=total, kept=kept, cut=cut
    )


def _whole(opening: bytes, messages: Sequence[Message], max_bytes: int) -> bytes | None:
    """The usual case, in one call of the encoder: a session that looks as if it fits, and does."""
    likely_bytes = 0
    for message in messages:
        likely_bytes += len(message.text) * (1 if message.text.isascii() else 3)
        if likely_bytes > max_bytes:
            return None
    try:
        data = opening + _tagless_json([{"role": message.role, "text": message.text} for message in messages]) + b"}"
    except UnicodeEncodeError:
        return None
    return data if len(data) <= max_bytes else None


class _Filling:
    """The scratch state of one fit. Messages are known by their index, and each chosen one has an allowance."""

    def __init__(self, messages: Sequence[Message], room_bytes: int) -> None:
        self.messages = messages
        self.free_bytes = room_bytes
        self.whole: dict[int, bytes] = {}
        self.allowances: dict[int, int] = {}  # Of the chosen messages that are not whole
        self.shortened: list[int] = []

    def fill(self, max_bytes: int) -> dict[int, bytes]:
        """Give the entry of each message that is kept."""
        share_bytes = max(_SHORT_BYTES, max_bytes // _SHARES)
        newest = [len(self.messages) - 1]
        opening = _opening_request(self.messages) if max_bytes >= _OPENING_BUDGET_BYTES else []
        summaries = _summaries(self.messages)
        for index in (*newest, *opening, *summaries[:1]):
            self._allow(index, _USEFUL_BYTES)
        for index in (*newest, *opening):
            self._allow(index, max(_SHORT_BYTES, max_bytes // _PINNED_SHARES))
        self._grow(newest)

        has_every_request = self._take(_requests(self.messages), share_bytes)
        has_every_summary = self._take(summaries, share_bytes)
        if has_every_request and has_every_summary and self._take(_ending_answers(self.messages), share_bytes):
            self._take(reversed(range(len(self.messages))), share_bytes)
        return self._with_excerpts()

    def _take(self, rank: Iterable[int], share_bytes: int) -> bool:
        """Say whether all of a rank had room. To go on past one that has none would let an older message outlive it."""
        has_room = all(self._allow(index, share_bytes) for index in rank)
        self._grow(list(self.allowances))
        return has_room

    def _entry(self, index: int, limit: int) -> bytes | None:
        """A whole message, if it takes at most `limit` bytes. A huge one is never encoded."""
        message = self.messages[index]
        if len(message.text) > limit:
            return None
        entry = _OPENING[message.role] + json_text(message.text) + b"},"
        return entry if len(entry) <= limit else None

    def _allow(self, index: int, most_bytes: int) -> bool:
        """Let a message have all that it needs, up to `most_bytes`. Say whether there was room for that."""
        had_bytes = self.allowances.get(index, 0)
        if index in self.whole or had_bytes >= most_bytes:
            return True
        limit = min(most_bytes, had_bytes + self.free_bytes)
        if self._keep_whole(index, limit):
            return True
        is_the_only_hope = not (self.whole or self.allowances) and _excerpt(self.messages[index], limit)
        if limit >= _USEFUL_BYTES or is_the_only_hope:
            self.allowances[index] = limit
            self.free_bytes -= limit - had_bytes
        return limit == most_bytes

    def _grow(self, indexes: Iterable[int]) -> None:
        """Make whole each of these messages for which there is room. A huge paste waits, and evicts nothing."""
        for index in indexes:
            if index in self.allowances:
                self._keep_whole(index, self.allowances[index] + self.free_bytes)

    def _keep_whole(self, index: int, limit: int) -> bool:
        entry = self._entry(index, limit)
        if entry:
            self.whole[index] = entry
            self.free_bytes -= len(entry) - self.allowances.pop(index, 0)
        return entry is not None

    def _with_excerpts(self) -> dict[int, bytes]:
        """The messages that are not whole divide the free bytes. What one does not use passes to the later ones."""
        entries = dict(self.whole)
        shortest_first = sorted(self.allowances, key=lambda index: len(self.messages[index].text))
        for done, index in enumerate(shortest_first):
            allowed_bytes = self.allowances[index]
            limit = allowed_bytes + self.free_bytes // (len(shortest_first) - done)
            entry = self._entry(index, limit)
            if entry is None and (entry := _excerpt(self.messages[index], limit)):
                self.shortened.append(index)
            if entry:
                entries[index] = entry
            self.free_bytes += allowed_bytes - len(entry or b"")
        return entries


def _is_request(message: Message) -> bool:
    return message.role == "user" and not message.checkpoint


def _opening_request(messages: Sequence[Message]) -> list[int]:
    return next(([index] for index, message in enumerate(messages) if _is_request(message)), [])


def _summaries(messages: Sequence[Message]) -> list[int]:
    """The newest, and then the older ones that cost little. The newest stands for the others too."""
    indexes = [index for index, message in enumerate(messages) if message.checkpoint][::-1]
    return indexes[:1] + [index for index in indexes[1:] if len(messages[index].text) <= _SHORT_BYTES]


def _requests(messages: Sequence[Message]) -> Iterator[int]:
    """Newest first."""
    return (index for index in reversed(range(len(messages))) if _is_request(messages[index]))


def _ending_answers(messages: Sequence[Message]) -> Iterator[int]:
    """Newest first. The model's other messages only tell of its work between tool calls."""
    for index in _requests(messages):
        if index and messages[index - 1].role == "assistant" and not messages[index - 1].checkpoint:
            yield index - 1


def _excerpt(message: Message, limit: int) -> bytes | None:
    """An entry of at most `limit` bytes with the message's head and tail, or `None` if they don't fit."""
    text = message.text
    opening = _OPENING[message.role]
    total_bytes = utf8_bytes(text)
    room = limit - len(opening) - len(json_text(_marker(total_bytes))) - len(b"},")
    if room < 2 * _WIDEST_BYTES:
        return None
    head, head_bytes = _end(text, room // 2, from_tail=False)
    tail, _ = _end(text, room - head_bytes, from_tail=True)
    return opening + json_text(head + _marker(total_bytes - utf8_bytes(head) - utf8_bytes(tail)) + tail) + b"},"


def _end(text: str, room: int, *, from_tail: bool) -> tuple[str, int]:
    """The longest head or tail that takes at most `room` bytes once escaped, and the bytes that it takes."""
    taken = used = 0
    while taken < len(text):
        step = max(1, (room - used) // _WIDEST_BYTES)
        piece = text[-taken - step : -taken or None] if from_tail else text[taken : taken + step]
        cost = len(json_text(piece)) - len(b'""')
        if used + cost > room:
            break
        taken = taken + len(piece)
        used = used + cost
    return (text[len(text) - taken :] if from_tail else text[:taken]), used


def _marker(cut_bytes: int) -> str:
    return f"[…{cut_bytes} bytes cut…]"


@frozen
class Excerpt:
    """`numbers` gives each message's number in the whole session, from 1. Those in `cut` have lost their middle."""

    session: Session
    total_messages: int
    numbers: Sequence[int] = field(repr=False)
    cut: frozenset[int] = frozenset()

    def fitted(self, max_bytes: int) -> Result[Snapshot, BadInput]:
        return fit_session(self.session, max_bytes).map(self._renumbered)

    def _renumbered(self, snapshot: Snapshot) -> Snapshot:
        if len(self.numbers) == self.total_messages and not self.cut:
            return snapshot
        kept = tuple(self.numbers[number - 1] for number in snapshot.kept)
        cut = self.cut.intersection(kept).union(self.numbers[number - 1] for number in snapshot.cut)
        return evolve(snapshot, total_messages=self.total_messages, kept=kept, cut=tuple(sorted(cut)))


def whole(session: Session) -> Excerpt:
    """A title can be a whole pasted prompt, and must not take the conversation's room."""
    label = _at_most(session.label, _MOST_LABEL_CHARS)
    cwd = _at_most(session.cwd, _MOST_CWD_CHARS)
    said = [message for message in session.messages if message.text]
    return Excerpt(evolve(session, messages=said, label=label, cwd=cwd), len(said), range(1, len(said) + 1))


def _at_most(text: str | None, chars: int) -> str | None:
    return text if text is None or len(text) <= chars else text[: chars - 1] + "…"
