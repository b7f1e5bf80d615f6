"""Fit a session, or a part of one that remembers its place, into a byte budget. ADR 0007 has the rules."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec
from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.sessions.session import Message, Session
from routefit_core.wire.prompts import utf8_bytes

_USEFUL_BYTES = 160  # A smaller excerpt is made only when it is the last that fits.
_SHARES = 16  # A message is oversized past this part of the budget.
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
        return Success(
            Snapshot(session.id, data.decode(), len(data), len(messages), tuple(range(1, len(messages) + 1)))
        )
    # Every entry ends in a comma. The last one's byte pays for the closing bracket, which leaves the brace.
    room = _Room(messages, max_bytes - len(opening) - len(b"[}"))
    if messages:
        room.fill(share=max(_USEFUL_BYTES, max_bytes // _SHARES), keeps_opening=max_bytes >= _OPENING_BUDGET_BYTES)
    if not room.kept:
        return Failure(BadInput(f"{max_bytes:,} bytes is too small a budget to show session {quoted(session.id)}"))
    *entries, last = (room.kept[index] for index in sorted(room.kept))
    data = b"".join([opening, b"[", *entries, last[:-1], b"]}"])
    kept, cut = (tuple(index + 1 for index in sorted(indexes)) for indexes in (room.kept, room.shortened))
    return Success(Snapshot(session.id, data.decode(), len(data), len(messages), kept, cut))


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


class _Room:
    """The scratch state of one fit: the entries chosen so far, by position, and the bytes left."""

    def __init__(self, messages: Sequence[Message], left: int) -> None:
        self.messages = messages
        self.left = left
        self.kept: dict[int, bytes] = {}
        self.shortened: list[int] = []

    def fill(self, share: int, *, keeps_opening: bool) -> None:
        newest = len(self.messages) - 1
        checkpoints = [index for index, message in enumerate(self.messages) if message.checkpoint and index < newest]
        requests = (index for index, one in enumerate(self.messages) if one.role == "user" and not one.checkpoint)
        pinned = dict.fromkeys([newest, *islice(requests, keeps_opening), *reversed(checkpoints)])
        older = (index for index in range(newest, -1, -1) if index not in pinned)
        oversized = self._keep_smallest(self._admit(list(pinned)))
        if oversized:
            held = max(self.left // 2, _USEFUL_BYTES * len(oversized))
        else:
            oversized = self._keep_until_one_is_too_big(older)
            held = max(min(self.left // 2, share), _USEFUL_BYTES)
        oversized += self._keep_short(older, held, share)
        rest = self._keep_smallest(oversized)
        for done, index in enumerate(rest):
            self._keep_within(index, self.left // (len(rest) - done))

    def _entry(self, index: int, limit: int) -> bytes | None:
        """A whole message, if it takes at most `limit` bytes. A huge one is never encoded."""
        message = self.messages[index]
        if len(message.text) > limit:
            return None
        entry = _OPENING[message.role] + json_text(message.text) + b"},"
        return entry if len(entry) <= limit else None

    def _keep(self, index: int, entry: bytes) -> None:
        self.kept[index] = entry
        self.left -= len(entry)

    def _admit(self, pinned: list[int]) -> list[int]:
        """Choose the pinned messages that can each have a useful part of the room, newest first."""
        admitted, left = list[int](), self.left
        for index in pinned:
            if left <= len(_OPENING["user"]):
                break
            entry = self._entry(index, min(left, _USEFUL_BYTES))
            if entry or left >= _USEFUL_BYTES or (not admitted and _excerpt(self.messages[index], left)):
                admitted.append(index)
                left -= len(entry) if entry else _USEFUL_BYTES
        return admitted

    def _keep_smallest(self, indexes: list[int]) -> list[int]:
        """Keep whole each message that is within an equal share of the room. Return the others, smallest first."""
        whole = {index: self._entry(index, self.left) for index in indexes}
        by_size = sorted(indexes, key=lambda index: len(whole[index] or b"") or self.left + 1)
        for done, index in enumerate(by_size):
            entry = whole[index]
            if entry is None or len(entry) > self.left // (len(by_size) - done):
                return by_size[done:]
            self._keep(index, entry)
        return []

    def _keep_until_one_is_too_big(self, older: Iterator[int]) -> list[int]:
        for index in older:
            if (entry := self._entry(index, self.left)) is None:
                return [index]
            self._keep(index, entry)
        return []

    def _keep_short(self, older: Iterator[int], held: int, share: int) -> list[int]:
        """Go on past an oversized message with the room that is not held for it. Return any further ones."""
        oversized = []
        for index in older:
            entry = self._entry(index, share)
            if (len(entry) if entry else share) > self.left - held:
                break
            if entry:
                self._keep(index, entry)
            else:
                oversized.append(index)
                held += share
        return oversized

    def _keep_within(self, index: int, limit: int) -> None:
        if entry := self._entry(index, limit):
            self._keep(index, entry)
        elif entry := _excerpt(self.messages[index], limit):
            self._keep(index, entry)
            self.shortened.append(index)


def _excerpt(message: Message, limit: int) -> bytes | None:
    """An entry of at most `limit` bytes with the message's head and tail, or `None` if they don't fit."""
    text, opening = message.text, _OPENING[message.role]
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
        taken, used = taken + len(piece), used + cost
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
    label, cwd = _at_most(session.label, _MOST_LABEL_CHARS), _at_most(session.cwd, _MOST_CWD_CHARS)
    said = [message for message in session.messages if message.text]
    return Excerpt(evolve(session, messages=said, label=label, cwd=cwd), len(said), range(1, len(said) + 1))


def _at_most(text: str | None, chars: int) -> str | None:
    return text if text is None or len(text) <= chars else text[: chars - 1] + "…"
