"""Choose which of the earlier turns a view shows. It may lack things, but must not mislead. ADR 0023 has the rules.

Lines are known here by their place in one list, which is oldest first.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import chain, takewhile, zip_longest
from math import inf

from attrs import define, field, frozen

from routefit_core.compaction.follow_ups import Sentence, UserWords, in_order
from routefit_core.compaction.summaries import Shown
from routefit_core.compaction.turns import SHORT_BYTES, Line, lines_of
from routefit_core.wire.prompts import Prompt, utf8_bytes
from routefit_core.wire.tool_calls import tool_name
from routefit_core.wire.view_frames import USER_LABELS, Label

TO_DO_TOOLS = ("write_todos", "write_plan", "TodoWrite", "update_plan")
"""The planning tools of LangChain, pydantic-ai, Claude Code and Codex. Each call replaces the whole list."""
_NUDGE_BYTES = 64  # A message as short as "Go on." sets no new task.
_FRAME_BYTES = 16  # A line's label, and the mark of a gap or of an answer beside it
_SHORT_SHARE = 16  # In a large room, a message that takes a sixteenth of it is still short.
_PINNED_SHARE = 3  # A pinned line may be larger, but takes only a third of the room from the user's short messages.
_FOLLOW_UP_SHARE = 8  # The opening request can't give way, so its follow-ups need a share even of a full room.


@frozen
class Brief:
    """The lines that a view shows, and the messages whose images and files it keeps."""

    shown: tuple[Shown, ...]
    media: tuple[int, ...]


def brief_of(
    history: Prompt, length: int, *, room_bytes: int, task_bytes: int, keep_tools: Collection[str], is_masked: bool
) -> Brief:
    """Choose from the first `length` messages. Later ones are in the view anyway, but may hold the current task.

    `is_masked` says that the host masks words in the view. Its mask may not know a secret in a part of a message.
    """
    lines = _without_old_to_do_lists(lines_of(history, keep_tools))
    choice = _Choice(lines=lines, length=length, room_bytes=room_bytes, left_bytes=room_bytes, is_masked=is_masked)
    shown = [line.shown for line in choice.make(task_bytes)]
    has_hidden_steps = bool(history.said[length - 1].results) and shown[-1:] != [Shown(Label.GAP)]
    if has_hidden_steps:
        shown.append(Shown(Label.GAP))
    media = [number for number in _messages_with_current_media(lines) if number < length]
    return Brief(shown=tuple(shown), media=tuple(media))


def shrunk(lines: Sequence[Line], length: int, most_bytes: int, *, is_masked: bool) -> list[Line]:
    """Choose again from a view's own lines, for a view that may lose things. Even the task must fit `most_bytes`."""
    choice = _Choice(
        lines=lines,
        length=length,
        room_bytes=most_bytes,
        left_bytes=most_bytes,
        spare_bytes=most_bytes,
        is_masked=is_masked,
    )
    return choice.make(task_bytes=most_bytes)


@define(kw_only=True)
class _Choice:
    """The scratch state of one choice. `left_bytes` is what is left of the room, and `spare_bytes` of a hard limit.

    The lines in `kept` are shown whole. Of the others, the sentences in `parts` are shown.
    """

    lines: Sequence[Line]
    length: int
    room_bytes: int
    left_bytes: int
    is_masked: bool
    spare_bytes: float = inf
    kept: set[int] = field(factory=set)
    parts: defaultdict[int, set[Sentence]] = field(factory=lambda: defaultdict(set))

    def make(self, task_bytes: int) -> list[Line]:
        words = self._places(USER_LABELS)
        for place in _current_task(self.lines):
            self._pin([place], max(task_bytes, self.room_bytes))
        self._pin(words[-1:], self.room_bytes)  # The newest words, which may be only a nudge
        self._pin(words[:1], self.room_bytes)  # The opening request
        self._pin(self._newest_calls_first(), self.room_bytes)

        others = [place for place in words if place not in self.kept]
        if self._spend(sum(map(self._size, others))):
            self.kept.update(others)
        else:
            self._keep_some_of(words)
        self._add_answers()
        self._add_first_lines([place for place in reversed(words) if place not in self.kept])
        self._add_answers()  # To those lines
        return self._with_gaps()

    @property
    def _short_bytes(self) -> int:
        return max(SHORT_BYTES, self.room_bytes // _SHORT_SHARE)

    def _keep_some_of(self, words: list[int]) -> None:
        newest_first = [place for place in reversed(words) if place not in self.kept]
        short = [place for place in newest_first if self._size(place) <= self._short_bytes]
        long = [place for place in newest_first if self._short_bytes < self._size(place) <= self.room_bytes]
        held_back_bytes = self.room_bytes // _FOLLOW_UP_SHARE
        self.left_bytes -= held_back_bytes
        self._keep_until_one_does_not_fit(short)
        self.left_bytes += held_back_bytes
        self._add_follow_ups([place for place in words if place in self.kept])
        self._keep_until_one_does_not_fit([place for place in short if place not in self.kept])
        self._keep_until_one_does_not_fit(long)

    def _places(self, labels: Collection[Label]) -> list[int]:
        return [place for place, line in enumerate(self.lines) if line.label in labels and self._is_covered(place)]

    def _is_covered(self, place: int) -> bool:
        return self.lines[place].shown.number < self.length

    def _size(self, place: int) -> int:
        return _size_of([self.lines[place]])

    def _pin(self, places: Iterable[int], most_bytes: int) -> None:
        """Keep these, in this order, for as long as they take at most `most_bytes` together."""
        used_bytes = 0
        for place in places:
            if place in self.kept or not self._is_covered(place):
                continue
            if used_bytes + self._size(place) > min(most_bytes, self.spare_bytes):
                break
            self.kept.add(place)
            used_bytes += self._size(place)
        self.left_bytes -= min(used_bytes, self.room_bytes // _PINNED_SHARE)
        self.spare_bytes -= used_bytes

    def _keep_until_one_does_not_fit(self, places: Iterable[int]) -> None:
        """Each comes with its likeliest correction. To go on past one would let an older statement outlive it."""
        for place in places:
            unpaid_bytes = self._size(place) - self._size_of_parts(self.parts[place])
            if not self._show_if_they_fit(self._follow_ups(place)[:1], with_bytes=unpaid_bytes):
                return
            self.kept.add(place)

    def _add_follow_ups(self, places: Iterable[int]) -> None:
        """First each message's likeliest, then its second, and so on."""
        for sentences in zip_longest(*map(self._follow_ups, places)):
            for sentence in filter(None, sentences):
                if sentence.end - sentence.start > self.left_bytes:  # That saves looking for its thread.
                    continue
                self._show_if_they_fit(self._user_words.thread_from(sentence, self.kept))

    def _add_answers(self) -> None:
        """An answer takes the place of its own mark, so its frame is paid for already."""
        if self.is_masked:  # Its start is only a part of a message.
            return
        for place in reversed(self._answers_to_kept_words()):
            if place not in self.kept and self._spend(utf8_bytes(self.lines[place].text)):
                self.kept.add(place)

    def _add_first_lines(self, places: Iterable[int]) -> None:
        """The line before a paste is usually the user's own. The last line may be anyone's, and is not shown."""
        for place in places:
            if self._size(place) <= self._short_bytes:
                return  # This short message had no room, and no older line may outlive it.
            first_line = self._user_words.first_line_of(place, self._short_bytes)
            if not self._show_if_they_fit(chain.from_iterable(map(self._new_thread, first_line))):
                return

    def _new_thread(self, sentence: Sentence) -> Iterable[Sentence]:
        """A sentence and what may correct it, up to the first of those that is shown already."""
        thread = self._user_words.thread_from(sentence, self.kept)
        return takewhile(lambda one: one not in self.parts[one.place], thread)

    def _follow_ups(self, place: int) -> list[Sentence]:
        return self._user_words.follow_ups(place, self.kept)

    @cached_property
    def _user_words(self) -> UserWords:
        return UserWords([line for line in self.lines if line.shown.number < self.length], is_masked=self.is_masked)

    def _show_if_they_fit(self, sentences: Iterable[Sentence], with_bytes: int = 0) -> bool:
        """Show all of these or none. `with_bytes` is the size of whatever must fit together with them."""
        new = {one for one in sentences if one not in self.parts[one.place]}
        fits = self._spend(self._size_of_parts(new) + with_bytes)
        if fits:
            for sentence in new:
                self.parts[sentence.place].add(sentence)
        return fits

    def _size_of_parts(self, sentences: Iterable[Sentence]) -> int:
        return _size_of(self.lines[one.place].part(one.start, one.end) for one in sentences)

    def _spend(self, size_bytes: int) -> bool:
        """Take this from the room, if that much is left."""
        fits = size_bytes <= min(self.left_bytes, self.spare_bytes)
        if fits:
            self.left_bytes -= size_bytes
            self.spare_bytes -= size_bytes
        return fits

    def _newest_calls_first(self) -> list[int]:
        """Each call, and then its result."""
        results = set(self._places([Label.RESULT]))
        places = []
        for call in reversed(self._places([Label.CALL])):
            places += [call, call + 1] if call + 1 in results else [call]
        return places

    def _answers_to_kept_words(self) -> list[int]:
        answers = []
        is_asked = False
        for place in self._places([*USER_LABELS, Label.ANSWER, Label.ANSWER_LEFT_OUT]):
            if self.lines[place].label in USER_LABELS:
                is_asked = is_asked or place in self.kept or bool(self.parts[place])
            elif is_asked:
                answers.append(place)
                is_asked = False
        return answers

    def _with_gaps(self) -> list[Line]:
        """A request whose answer had no room is still shown to have had one."""
        answers = set(self._answers_to_kept_words())
        lines: list[Line] = []
        for place in self._places(tuple(Label)):
            if place in self.kept:
                lines.append(self.lines[place])
            elif parts := self.parts[place]:
                lines += _joined(self.lines[place], parts)
            elif place in answers:
                lines.append(Line(Shown(Label.ANSWER_LEFT_OUT)))
            elif not lines or lines[-1].label is not Label.GAP:
                lines.append(Line(Shown(Label.GAP)))
        return lines


def _joined(line: Line, sentences: Iterable[Sentence]) -> list[Line]:
    """These parts of a line. Sentences that follow each other become one part, with no mark between them."""
    parts: list[Line] = []
    for sentence in sorted(sentences, key=in_order):
        follows_on = bool(parts) and sentence.start <= parts[-1].shown.end + len(" ")
        start = parts.pop().shown.start if follows_on else sentence.start
        parts.append(line.part(start, sentence.end))
    return parts


def _size_of(lines: Iterable[Line]) -> int:
    return sum(utf8_bytes(line.text) + _FRAME_BYTES for line in lines)


def _current_task(lines: Sequence[Line]) -> list[int]:
    """The newest message that is more than a nudge. If that may be a tool's, the one before it counts too."""
    tasks = [at for at, line in enumerate(lines) if line.label in USER_LABELS and utf8_bytes(line.text) > _NUDGE_BYTES]
    return _newest_and_newest_sure(lines, tasks)


def _newest_and_newest_sure(lines: Sequence[Line], places: list[int]) -> list[int]:
    """The newest of these lines, which a tool may have written, and the newest that the user certainly did."""
    sure = [place for place in places if lines[place].label is Label.USER]
    return [*sure[-1:], *places[-1:]]


def _messages_with_current_media(lines: Sequence[Line]) -> list[int]:
    """The newest images and files, unless the user has set a new task since the turn that they came in."""
    turns = _turn_numbers(lines)
    task_turn = min((turns[place] for place in _current_task(lines)), default=0)
    with_media = [place for place, line in enumerate(lines) if line.has_media and turns[place] >= task_turn]
    kept = _newest_and_newest_sure(lines, with_media)
    # The user may send several files for one task, each in a message of its own.
    kept_turns = {turns[place] for place in kept}
    kept += [place for place in with_media if lines[place].label is Label.USER and turns[place] in kept_turns]
    return sorted({lines[place].shown.number for place in kept})


def _turn_numbers(lines: Sequence[Line]) -> list[int]:
    """For each line, how many answers have come before it."""
    numbers = []
    answers = 0
    for line in lines:
        numbers.append(answers)
        if line.label in (Label.ANSWER, Label.ANSWER_LEFT_OUT):
            answers += 1
    return numbers


def _without_old_to_do_lists(lines: Sequence[Line]) -> list[Line]:
    lists = [at for at, line in enumerate(lines) if line.label is Label.CALL and tool_name(line.text) in TO_DO_TOOLS]
    old_calls = set(lists[:-1])
    old_results = {at + 1 for at in old_calls if lines[at + 1].label is Label.RESULT}
    old = old_calls | old_results
    return [line for at, line in enumerate(lines) if at not in old]
