"""What a history says, apart from the form that it is in, and digests of that. ADR 0030 has the rules.

Hosts tidy their messages: they drop null fields and old reasoning, and spell a tool's arguments anew. None of that
changes a digest here. Tool results are digested one by one, since a host may clear those.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from itertools import chain
from typing import Any

import msgspec
from attrs import field, frozen

from routefit_core.wire.encoding import UNREADABLE, encoded
from routefit_core.wire.messages import (
    RESULT_FIELDS,
    Part,
    Speaker,
    calls_beside_content,
    is_reasoning,
    kind_of,
    name_and_arguments,
    parts_of,
    read_entry,
    result_texts,
    speaker_in,
)
from routefit_core.wire.shapes import Record, fields

_BLOCK_MESSAGES = 16  # Digests are chained block by block, so that any prefix costs at most one block more.
_SPEECH_ROLES = ("user", "assistant")
_RESULT = {"role": "tool"}
_CONTENT_BESIDE_PARTS = frozenset({"name", "refusal", "images", "audio", "tools"})
_BOOKKEEPING = frozenset({"id", "status", "timestamp", "created_at", "cache_control", "prompt_cache_breakpoint"})
_MARK_DIGITS = 8
_LONG_RESULT_BYTES = 400
_MOST_PLACEHOLDER_CHARS = 160
_IN_BRACKETS = r"[^\[\]<>()]*"
_CLEARED = "(?:clear|omit|elid|prun|trim|truncat|remov|compact)"
_SAYS_IT_WAS_CLEARED = re.compile(rf"[\[<(]{_IN_BRACKETS}{_CLEARED}{_IN_BRACKETS}[\]>)]", re.IGNORECASE)
_SAYS_IT_WAS_REDACTED = re.compile(r"redact|withh[eo]ld|\*\*\*", re.IGNORECASE)


@frozen(eq=False)
class Content:
    """The messages after a history's head that say something. One that holds only reasoning does not count.

    `positions` has the place of each in the history, and `forms` what each says, less its tool results.
    `results` has those, and `result_owners` the number of the message that each is in.
    """

    positions: Sequence[int] = field(repr=False)
    forms: Sequence[object] = field(repr=False)
    results: Sequence[object] = field(repr=False)
    result_owners: Sequence[int] = field(repr=False)

    def __len__(self) -> int:
        return len(self.positions)

    def words_digest(self, length: int) -> str:
        """Of the first `length` messages, without their tool results."""
        blocks = length // _BLOCK_MESSAGES
        rest = self.forms[blocks * _BLOCK_MESSAGES : length]
        return _chained(self._block_digests[blocks], rest).hex()

    def whole_digest(self, length: int) -> str:
        """Of the first `length` messages, with their tool results."""
        results = "".join(self._result_digests[: self._results_within(length)])
        return sha256(f"{self.words_digest(length)}{results}".encode()).hexdigest()

    def message_digest(self, number: int) -> str:
        return _chained(b"", [self.forms[number]]).hex()

    def result_marks(self, length: int) -> tuple[str, ...]:
        """For each tool result in the first `length` messages, "DIGEST:BYTES"."""
        return self._result_marks[: self._results_within(length)]

    def telling_result(self, length: int) -> str | None:
        """The mark that is hardest to guess: of the last long tool result in `length` messages, or else of the last."""
        newest_first = self.result_marks(length)[::-1]
        return next(chain(filter(_is_long, newest_first), newest_first), None)

    def gave_way(self, number: int, earlier_mark: str) -> bool:
        """Say whether the result that had this mark is now a placeholder, such as "[cleared]"."""
        text = "\n".join(result_texts(self.results[number])).strip()
        if len(text) > _MOST_PLACEHOLDER_CHARS or _SAYS_IT_WAS_REDACTED.search(text):
            return False
        # One short text in the place of another may be an edit, so there the placeholder must say what it is.
        return _is_long(earlier_mark) or _SAYS_IT_WAS_CLEARED.fullmatch(text) is not None

    def _results_within(self, length: int) -> int:
        return bisect_left(self.result_owners, length)

    @cached_property
    def _block_digests(self) -> list[bytes]:
        digests = [b""]
        for end in range(_BLOCK_MESSAGES, len(self.forms) + 1, _BLOCK_MESSAGES):
            digests.append(_chained(digests[-1], self.forms[end - _BLOCK_MESSAGES : end]))
        return digests

    @cached_property
    def _result_digests(self) -> list[str]:
        """Each is a digest, a colon and a size."""
        return [f"{sha256(data).hexdigest()}:{len(data)}" for data in map(_bytes_of, self.results)]

    @cached_property
    def _result_marks(self) -> tuple[str, ...]:
        return tuple(one[:_MARK_DIGITS] + one[one.index(":") :] for one in self._result_digests)


def _is_long(mark: str) -> bool:
    return int(mark.partition(":")[2]) >= _LONG_RESULT_BYTES


def content_of(messages: Sequence[Any], start: int) -> Content:
    """Read the messages from position `start` on. Every step with compaction does this, so plain text costs no call."""
    positions: list[int] = []
    forms: list[object] = []
    results: list[object] = []
    owners: list[int] = []
    for position, message in enumerate(messages[start:], start):
        form: object = None
        if type(message) is dict and len(message) == 2 and message.get("role") in _SPEECH_ROLES:
            content = message.get("content")
            form = message if content and type(content) is str else _form_of_one_block(message["role"], content)
        if form is None:
            form = _form_of(message, results)
            while len(owners) < len(results):
                owners.append(len(forms))
        if form is not None:
            positions.append(position)
            forms.append(form)
    return Content(positions=positions, forms=forms, results=results, result_owners=owners)


def _form_of_one_block(role: str, content: Any) -> object:
    """The same as `_form_of` gives, but sooner, if the content is one block of plain text. Otherwise `None`."""
    if type(content) is not list or len(content) != 1 or type(block := content[0]) is not dict:
        return None
    text = block.get("text")
    is_plain = len(block) == 2 and block.get("type") == "text" and type(text) is str and text
    return {"role": role, "content": text} if is_plain else None


def _form_of(message: object, results: list[object]) -> object:
    """What one message says, or `None` if that is nothing. Its tool results go in `results`."""
    if isinstance(message, str):
        return {"role": "user", "content": message}
    record = fields(message)
    speaker = speaker_in(record)
    if speaker is Speaker.TOOL:
        results.append(_result_form(record))
        return _RESULT
    if "role" not in record and "parts" not in record:
        return None if is_reasoning(record) else _item_form(record) or message
    said = [form for part in parts_of(record) if (form := _part_form(part, results))]
    said += map(_call_form, calls_beside_content(record))
    others = {name: record[name] for name in _CONTENT_BESIDE_PARTS.intersection(record) if record[name]}
    if speaker is Speaker.ASSISTANT and not said and others.keys() <= {"name"}:
        return None
    return {"role": speaker.value, "content": _alone_or_all(said), **others}


def _part_form(part: object, results: list[object]) -> object:
    if isinstance(part, str):
        return part
    record = fields(part)
    match kind_of(part):
        case Part.TEXT:
            return record["text"]
        case Part.CALL:
            return _call_form(record)
        case Part.RESULT:
            results.append(_result_form(record))
            return _RESULT
        case Part.MEDIA:
            return _without_bookkeeping(record)
    return None


def _item_form(item: Record) -> object:
    """An item of the Responses API."""
    form = _without_bookkeeping(item)
    return form | {"arguments": _parsed(form["arguments"])} if "arguments" in form else form


def _call_form(call: object) -> object:
    name, arguments = name_and_arguments(call)
    return [name, _parsed(arguments) or None]


def _parsed(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        return msgspec.json.decode(arguments)
    except UNREADABLE:
        return arguments


def _result_form(record: Record) -> object:
    content = record.get("content", record.get("output"))
    if type(content) is str:
        return content
    if isinstance(content, list):
        parts = [fields(part).get("text") or part for part in content]
        return _alone_or_all(parts)
    return {name: record[name] for name in RESULT_FIELDS if record.get(name)} or _without_bookkeeping(record)


def _alone_or_all(parts: list[object]) -> object:
    """Hosts wrap a text in a list in order to put a cache mark on it."""
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def _without_bookkeeping(record: Record) -> dict[str, object]:
    return {name: held for name, held in record.items() if held is not None and name not in _BOOKKEEPING}


def _chained(earlier: bytes, forms: Sequence[object]) -> bytes:
    hasher = sha256(earlier)
    try:
        hasher.update(encoded(forms))
    except UNREADABLE:
        hasher.update(b"".join(map(_bytes_of, forms)))
    return hasher.digest()


def _bytes_of(form: object) -> bytes:
    try:
        return encoded(form)
    except UNREADABLE:  # A value with no stable bytes, such as an open file. The text beside it still counts.
        return encoded([read_entry(form).text, *result_texts(form)])
