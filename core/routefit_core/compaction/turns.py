"""Read a history as the lines that a view could show: the user's words, the start of each answer, and kept tools."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from attrs import evolve, field, frozen

from routefit_core.compaction.summaries import Shown
from routefit_core.wire.frames import without_blocks, without_reasoning
from routefit_core.wire.messages import Entry, Speaker
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.tool_calls import Place, answer_tools, results_by_call, tool_name
from routefit_core.wire.view_frames import GAP_MARK, USER_LABELS, Label, ViewLine, unframed_view

SHORT_BYTES = 400
"""A message of a few sentences is short in any room."""
_LEAST_START_CHARS = 40  # A first sentence such as "Sure!" says nothing, so the next one is shown too.
_MOST_START_CHARS = 200
_ANY_TEXT = re.compile(r"\S")
_SENTENCE_END = re.compile(r"[.!?](?= )|[。！？]")


@frozen
class Line:
    """A line that a view could show, with its text."""

    shown: Shown
    text: str = field(default="", repr=False)
    has_media: bool = False

    @property
    def label(self) -> Label:
        return self.shown.label

    def part(self, start: int, end: int) -> Line:
        """These characters alone, with a mark at each side that has more."""
        before = f"{GAP_MARK} " if _ANY_TEXT.search(self.text, 0, start) else ""
        after = f" {GAP_MARK}" if _ANY_TEXT.search(self.text, end) else ""
        label = Label.USER_OR_PASTE if before and self.label is Label.USER else self.label
        return Line(evolve(self.shown, label=label, start=start, end=end), before + self.text[start:end] + after)


def lines_of(history: Prompt, kept_tools: Collection[str]) -> list[Line]:
    """Every line, oldest first. A result comes straight after its call."""
    said = history.said
    structured = answer_tools(history)
    results = results_by_call(history) if _calls_any(said, kept_tools) else {}
    lines: list[Line] = []
    start = 0  # The number of the first message since the user last spoke
    for number, entry in enumerate(said):
        for index, call in enumerate(entry.calls):
            if tool_name(call) in kept_tools:
                lines += _call_and_result(said, Place(number, index), results)
        if entry.speaker is not Speaker.USER or not (entry.is_typed or entry.is_summary):
            continue
        since = said[start : number + 1]
        answer = _ending_answer(since, structured)
        if answer is not None:
            lines.append(_line(said, Shown(Label.ANSWER, start + answer)))
        is_unsure = answer is None and _follows_a_tool(since, lines)
        lines += _user_lines(entry, number, Label.USER_OR_TOOL if is_unsure else Label.USER)
        start = number + 1
    return lines


def _follows_a_tool(since: Sequence[Entry], lines: Sequence[Line]) -> bool:
    """A tool's content may come in the user's role after its result, in one message or in several."""
    if any(entry.results for entry in since):
        return True
    had_an_answer = any(entry.speaker is Speaker.ASSISTANT for entry in since)
    return not had_an_answer and bool(lines) and lines[-1].label is Label.USER_OR_TOOL


def lines_for(history: Prompt, shown: Iterable[Shown]) -> list[Line]:
    """The text of lines that were chosen earlier. Only their own messages are read."""
    lines = []
    read: dict[int, Entry] = {}
    views: dict[int, list[ViewLine]] = {}
    for one in shown:
        if one.label in (Label.GAP, Label.ANSWER_LEFT_OUT):
            lines.append(Line(one))
            continue
        if one.number not in read:
            entry = read[one.number] = history.entry(history.content.positions[one.number])
            if entry.is_summary:
                views[one.number] = _lines_in_view(entry)
        if one.number in views:
            lines += [Line(one, line.text) for line in views[one.number][one.index : one.index + 1]]
        else:
            lines.append(Line(one, _text_of(read[one.number], one)))
    return [line.part(line.shown.start, line.shown.end) if line.shown.end else line for line in lines]


def start_of(answer: str) -> str:
    """An answer's first sentence, on one line.

    >>> start_of("Sure! I have restarted the staging server. It took a minute.")
    'Sure! I have restarted the staging server. …'
    """
    text = " ".join(answer.lstrip()[: 2 * _MOST_START_CHARS].split())
    sentence_end = _SENTENCE_END.search(text, _LEAST_START_CHARS, _MOST_START_CHARS)
    end = sentence_end.end() if sentence_end else _MOST_START_CHARS
    if end >= len(text):
        return text
    # A word that is cut in two could be taken for a whole name or number.
    start = text[:end] if sentence_end else text[:end].rpartition(" ")[0] or text[:end]
    return f"{start} …"


def _ending_answer(said: Iterable[Entry], structured: Collection[str]) -> int | None:
    """Which of these messages starts the answer that ended the turn. There is none while a tool loop goes on."""
    answer = None
    is_structured = False
    for at, entry in enumerate(said):
        if _calls_any([entry], structured):
            answer = at
            is_structured = True
        elif entry.calls or (entry.results and not is_structured):
            answer = None
            is_structured = False
        elif answer is None and entry.speaker is Speaker.ASSISTANT and any(entry.texts):
            answer = at
    return answer


def _calls_any(said: Iterable[Entry], names: Collection[str]) -> bool:
    return any(tool_name(call) in names for entry in said for call in entry.calls)


def _call_and_result(said: tuple[Entry, ...], call: Place, results: dict[Place, Place]) -> Iterator[Line]:
    yield _line(said, Shown(Label.CALL, call.number, call.index))
    if result := results.get(call):
        yield _line(said, Shown(Label.RESULT, result.number, result.index))


def _user_lines(entry: Entry, number: int, label: Label) -> list[Line]:
    if not entry.is_summary:
        shown = Shown(label, number)
        text = _text_of(entry, shown)
        return [Line(shown, text, entry.has_media)] if text.strip() else []
    # The host has gone on from a view, whose own lines are now part of the history.
    inner = _lines_in_view(entry)
    newest = max((index for index, line in enumerate(inner) if line.label in USER_LABELS), default=None)
    return [
        Line(Shown(line.label, number, index), line.text, has_media=entry.has_media and index == newest)
        for index, line in enumerate(inner)
        if line.label is not Label.SUMMARY
    ]


def _lines_in_view(entry: Entry) -> list[ViewLine]:
    return unframed_view(without_blocks("\n".join(entry.texts)))


def _line(said: tuple[Entry, ...], shown: Shown) -> Line:
    return Line(shown, _text_of(said[shown.number], shown))


def _text_of(entry: Entry, shown: Shown) -> str:
    if shown.label is Label.CALL:
        return "".join(entry.calls[shown.index : shown.index + 1])
    if shown.label is Label.RESULT:
        return "".join(entry.results[shown.index : shown.index + 1])
    if shown.label is Label.ANSWER:
        return start_of(" ".join(entry.calls) or without_reasoning("".join(entry.texts)))
    return "\n".join([*map(without_blocks, entry.texts), *entry.media_marks])
