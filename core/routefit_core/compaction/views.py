"""The view that a route is sent in the place of a long history. ADR 0023 has the rules.

A view is the system text, one message with the summary and the earlier turns in brief, and the history's tail.
"""

from collections.abc import Sequence
from functools import partial

import xxhash
from attrs import field, frozen

from routefit_core.compaction.boundaries import with_linked_items
from routefit_core.compaction.brief import shrunk
from routefit_core.compaction.summaries import Summary
from routefit_core.compaction.turns import lines_for
from routefit_core.fallback.evidence import ViewStart
from routefit_core.references.search import SESSION_TOOL
from routefit_core.wire import editing, items
from routefit_core.wire.digests import settings_text
from routefit_core.wire.messages import Entry, read_entry
from routefit_core.wire.prompts import Line, Prompt, utf8_bytes
from routefit_core.wire.shapes import fields
from routefit_core.wire.summary_rules import without_thinking_and_citations
from routefit_core.wire.view_frames import Label, ViewLine, framed_view

WHOLE = "0" * 16
"""The digest of the view that is the whole history."""
_LEAST_RESULT_BYTES = 192  # Less would leave little but the mark of the cut.
_LEAST_BYTES_FOR_MEDIA = 512  # Only the very shortest view gives up the task's files, and items that are not known.
_CUT_MARK = "\n[…the middle of this text was cut to fit the context window…]\n"
_LEFT_OUT_MARK = "[…this text was left out, since it is too long for the context window…]"
_UNSEEN = " Part of it is not in the summary either."
_SEARCH = f" To search all of it, tool results included, call {SESSION_TOOL['name']} with a query and no session_id."


@frozen
class View:
    """`digest` stays the same for as long as a view only grows at its end.

    `is_lossy` says that something is neither in it nor behind its summary. `result_bytes` is the size that its tool
    results were cut to, if any were.
    """

    prompt: Prompt
    summary: Summary | None = field(default=None, repr=False)
    digest: str = WHOLE
    is_lossy: bool = False
    result_bytes: int | None = None


@frozen
class _SummaryMessage:
    """The view's one new message, the host's messages whose images and files go in it, and those that follow it."""

    text: str = field(repr=False)
    media: tuple[int, ...]
    standing: tuple[int, ...]


def view_of(
    history: Prompt, summary: Summary | None, last: ViewStart | None, most_bytes: int | None, *, is_masked: bool = False
) -> View:
    """Build a view. `last` is the one that last answered.

    With `most_bytes` it may lose things: its summary, its earlier turns and its tool results are each cut to that size.
    If it `is_masked`, no text is divided for that, since a mask may not know a secret in a part of it.
    """
    if summary is None and last is None and most_bytes is None:
        return View(history)
    start = history.position_after(summary.length) if summary else history.head_length
    result_bytes = _fair_share(history.entries_from(start), most_bytes) if most_bytes else None
    record = _record_of(history, summary, most_bytes, is_masked=is_masked) if summary else None
    digest = _digest_of(summary, record, result_bytes)
    began_at = last.history_length if last and last.digest == digest else len(history.messages)

    lines = _tail(history, start, began_at, result_bytes, is_masked=is_masked)
    is_lossy = result_bytes is not None
    if summary and record:
        lines = _with_record(history, summary, record, lines)
        is_lossy = is_lossy or _loses_things(history, summary, record, most_bytes)
    lines = [*enumerate(history.messages[: history.head_length]), *lines]
    prompt = history.with_lines(lines) if lines else history
    return View(prompt=prompt, summary=summary, digest=digest, is_lossy=is_lossy, result_bytes=result_bytes)


def _tail(history: Prompt, start: int, began_at: int, result_bytes: int | None, *, is_masked: bool) -> list[Line]:
    """The messages from `start` on. Those before `began_at` were written under another view."""
    tail: list[Line] = list(enumerate(history.messages[start:], start))
    if result_bytes:
        shorten = partial(_with_shorter_results, max_bytes=result_bytes, is_masked=is_masked)
        tail = [(position, shorten(message)) for position, message in tail]
    older = max(0, began_at - start)
    # The thinking and citations of the older ones are not valid under this view.
    return [*without_thinking_and_citations(tail[:older]), *tail[older:]]


def _loses_things(history: Prompt, summary: Summary, record: _SummaryMessage, most_bytes: int | None) -> bool:
    was_shrunk = most_bytes is not None and record != _record_of(history, summary, None)
    return was_shrunk or not summary.is_complete


def shortened(text: str, max_bytes: int) -> str:
    """A text's head and tail around a mark, if it is longer than `max_bytes`."""
    if utf8_bytes(text) <= max_bytes:
        return text
    data = text.encode(errors="replace")
    each = max(1, (max_bytes - utf8_bytes(_CUT_MARK)) // 2)
    return data[:each].decode(errors="ignore") + _CUT_MARK + data[-each:].decode(errors="ignore")


def _digest_of(summary: Summary | None, record: _SummaryMessage | None, result_bytes: int | None) -> str:
    if summary is None and result_bytes is None:
        return WHOLE
    made_of = [summary and summary.digest, record and record.text, record and record.media, result_bytes]
    return xxhash.xxh3_64_hexdigest("".join(map(str, made_of)).encode(errors="replace"))


def _record_of(
    history: Prompt, summary: Summary, most_bytes: int | None, *, is_masked: bool = False
) -> _SummaryMessage:
    text = summary.text
    lines = lines_for(history, summary.shown)
    media = summary.media
    standing = [history.content.positions[number] for number in summary.standing]
    if most_bytes:
        text = shortened(text, most_bytes)
        if sum(utf8_bytes(line.text) for line in lines) > most_bytes:
            lines = shrunk(lines, summary.length, most_bytes, is_masked=is_masked)
    if most_bytes and most_bytes < _LEAST_BYTES_FOR_MEDIA:
        media = ()
        standing = [position for position in standing if not items.is_unknown(fields(history.messages[position]))]
    notice = "" if summary.is_complete else _UNSEEN
    if SESSION_TOOL["name"] in settings_text(history.settings):
        notice += _SEARCH
    # The summary goes first. It may be wrong, and the view says that later words overrule earlier ones.
    summarised = [ViewLine(Label.SUMMARY, text)] if text else []
    turns = [ViewLine(line.label, line.text) for line in lines]
    return _SummaryMessage(text=framed_view([*summarised, *turns], notice), media=media, standing=tuple(standing))


def _with_record(history: Prompt, summary: Summary, record: _SummaryMessage, tail: list[Line]) -> list[Line]:
    """Roles must take turns, a provider's compaction item must come first, and a system message after a user's."""
    positions = history.content.positions
    compactions: list[Line] = []
    standing: list[Line] = []
    for position in with_linked_items(history, record.standing, history.position_after(summary.length)):
        if history.entry(position).has_compaction:
            compactions.append((position, editing.only_compaction(history.messages[position])))
        else:
            standing.append((position, history.messages[position]))

    newest_words = _leading_user_messages(tail)
    origin = None
    message = editing.user_message(record.text, history.messages, history.key)
    if newest_words:
        origin, first = newest_words[0]
        message = editing.with_text(first, record.text, history.key)
    if record.media:
        sources = [history.messages[positions[number]] for number in record.media]
        message = editing.with_media_of(message, sources, history.key)
    return [*compactions, (origin, message), *newest_words[1:], *standing, *tail[len(newest_words) :]]


def _leading_user_messages(lines: list[Line]) -> list[Line]:
    for count, (_, message) in enumerate(lines):
        if not read_entry(message).opens_turn:
            return lines[:count]
    return lines


def _fair_share(said: Sequence[Entry], most_bytes: int) -> int | None:
    """The size to cut the longest tool results to, so that all of them take `most_bytes`. `None` if they do now."""
    sizes = sorted(utf8_bytes(result) for entry in said for result in entry.results)
    for done, size in enumerate(sizes):
        share = max(most_bytes // (len(sizes) - done), _LEAST_RESULT_BYTES)
        if size > share:
            return share
        most_bytes -= size
    return None


def _with_shorter_results(message: object, max_bytes: int, *, is_masked: bool) -> object:
    is_long = any(utf8_bytes(result) > max_bytes for result in read_entry(message).results)
    if not is_long:
        return message
    if is_masked:
        return editing.with_changed_results(message, lambda _: _LEFT_OUT_MARK)
    return editing.with_changed_results(message, partial(shortened, max_bytes=max_bytes))
