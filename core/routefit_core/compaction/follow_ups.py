"""Find where the user came back to something that they had said, so that a view shows both. ADR 0023 has the rules.

A correction either names its subject, or comes straight after what it corrects. So it is looked for in the later
sentences that share the rarest words, and in the start of the next message.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from heapq import nlargest
from itertools import chain
from math import fsum, log

from attrs import field, frozen

from routefit_core.compaction.turns import SHORT_BYTES, Line
from routefit_core.references.ranking import stem_of, telling_words
from routefit_core.wire.prompts import utf8_bytes
from routefit_core.wire.view_frames import USER_LABELS, Label

_MATCHES_PER_SENTENCE = 2  # The best match may only mention the subject.
_LEAST_SHARE = 1 / 10  # Of a sentence's weight. A correction often repeats only one of its words.
_MOST_USES = 100  # Only a word's newest uses are weighed. One with more than this tells little.
_END_CHARS = 8_000  # Text that is further than this from both ends of its message is taken for a paste.
_LEAST_SENTENCE_CHARS = 24  # "About the port." says nothing without the next one.
_MOST_SENTENCE_CHARS = 240
# A sentence never runs past its line, and cuts no word. So a key that is pasted beside it does not come along in part,
# which a mask of the host's might miss.
_SENTENCE = re.compile(
    rf"\S.{{{_LEAST_SENTENCE_CHARS},{_MOST_SENTENCE_CHARS}}}?(?:[.!?](?=\s)|[。！？])"
    rf"|\S.{{0,{_MOST_SENTENCE_CHARS}}}(?<=\S)(?!\S)"  # With no full stop in reach, whole words
    r"|(?P<too_long>\S[^\s。！？]*)"
)
_AN_ENDING = re.compile(r"(?<=[.!?。！？])|[^\S\n]*$", re.MULTILINE)


@frozen(eq=False)
class Sentence:
    """A range of characters in the line at `place`, and the stems of its words."""

    place: int
    start: int
    end: int
    stems: frozenset[str] = field(repr=False)


@frozen
class _Match:
    """A later sentence, and the weight of the words that it shares with an earlier one."""

    sentence: Sentence
    weight: float


class UserWords:
    """The sentences of the user's messages among some lines. A message is known by its place among those.

    `shown` has the places of the messages that are in the view already, and so are never a follow-up.
    If the view `is_masked`, each message counts as one sentence, and so is shown whole or not at all.
    """

    def __init__(self, lines: Sequence[Line], *, is_masked: bool) -> None:
        self._lines = lines
        stems_of = cache(_stems_of)
        divide = _as_one_sentence if is_masked else _sentences_in
        self._sentences = {
            place: list(divide(line.text, place, stems_of))
            for place, line in enumerate(lines)
            if line.label in USER_LABELS
        }
        self._uses: defaultdict[str, list[Sentence]] = defaultdict(list)  # By stem, oldest first
        for sentence in chain.from_iterable(self._sentences.values()):
            for stem in sentence.stems:
                self._uses[stem].append(sentence)
        self._rarities = {stem: _rarity(uses, len(self._sentences)) for stem, uses in self._uses.items()}

    def follow_ups(self, place: int, shown: Container[int]) -> list[Sentence]:
        """The sentences that may correct this message, the likeliest first."""
        matches = [match for one in self._sentences[place] for match in self._best_matches(one, shown)]
        best_first = [match.sentence for match in sorted(matches, key=_merit, reverse=True)]
        return list(dict.fromkeys([*best_first[:1], *self._start_of_the_next(place, shown), *best_first[1:]]))

    def thread_from(self, sentence: Sentence, shown: Container[int]) -> Iterator[Sentence]:
        """A sentence, then its best match, then that one's, and so on. A correction may be corrected in its turn."""
        yield sentence
        while matches := self._best_matches(sentence, shown):
            sentence = matches[0].sentence
            yield sentence

    def first_line_of(self, place: int, most_chars: int) -> list[Sentence]:
        """The sentences of a message's first line. There are none if that is longer than `most_chars`."""
        line_end = self._lines[place].text.find("\n", 0, most_chars + 1)
        return [sentence for sentence in self._sentences[place] if sentence.end <= line_end]

    def _start_of_the_next(self, place: int, shown: Container[int]) -> list[Sentence]:
        """Of the user's next message, if that is long. After the gap of an earlier view, the next one is not known."""
        for later in range(place + 1, len(self._lines)):
            line = self._lines[later]
            if line.label in (*USER_LABELS, Label.GAP):
                is_wanted = later not in shown and utf8_bytes(line.text) > SHORT_BYTES
                first = self._sentences[later][:1] if is_wanted else []
                return [sentence for sentence in first if _ends_by_itself(sentence, line.text)]
        return []

    def _best_matches(self, earlier: Sentence, shown: Container[int]) -> list[_Match]:
        """Of the later sentences that share enough of its words, best first."""
        uses = [*self._uses[stem][-_MOST_USES:] for stem in earlier.stems]
        later = {one for one in uses if one.place > earlier.place and one.place not in shown}
        # The lines of a pasted log all share the same words, so only the last of them counts.
        distinct = {(one.place, one.stems & earlier.stems): one for one in sorted(later, key=in_order)}
        matches = [_Match(sentence=one, weight=self._weight(shared)) for (_, shared), one in distinct.items()]
        least_weight = _LEAST_SHARE * self._weight(earlier.stems)
        return nlargest(_MATCHES_PER_SENTENCE, [match for match in matches if match.weight >= least_weight], key=_merit)

    def _weight(self, stems: frozenset[str]) -> float:
        """Unlike `sum`, `fsum` gives the same in whatever order a set is read."""
        return fsum(self._rarities[stem] for stem in stems)


def _ends_by_itself(sentence: Sentence, text: str) -> bool:
    """At a full stop or with its line. Words that only run on may be the start of a key."""
    return _AN_ENDING.match(text, sentence.end) is not None


def _rarity(uses: list[Sentence], messages: int) -> float:
    """The fewer messages have a word, the more it weighs."""
    messages_with_it = len({sentence.place for sentence in uses})
    return log(1 + messages / messages_with_it)


def in_order(sentence: Sentence) -> tuple[int, int]:
    return sentence.place, sentence.start


def _merit(match: _Match) -> tuple[float, tuple[int, int]]:
    """Ties go to the newer."""
    return match.weight, in_order(match.sentence)


def _stems_of(token: str) -> list[str]:
    return [stem_of(word) for word in telling_words(token)]


def _sentences_in(text: str, place: int, stems_of: Callable[[str], list[str]]) -> Iterator[Sentence]:
    for found in _outside_a_paste(text):
        if found["too_long"]:
            continue
        stems = frozenset(chain.from_iterable(map(stems_of, found[0].split())))
        yield Sentence(place=place, start=found.start(), end=found.end(), stems=stems)


def _as_one_sentence(text: str, place: int, stems_of: Callable[[str], list[str]]) -> Iterator[Sentence]:
    stems = frozenset(chain.from_iterable(one.stems for one in _sentences_in(text, place, stems_of)))
    yield Sentence(place=place, start=0, end=len(text), stems=stems)


def _outside_a_paste(text: str) -> list[re.Match[str]]:
    if len(text) <= 2 * _END_CHARS:
        return list(_SENTENCE.finditer(text))
    head = list(_SENTENCE.finditer(text, 0, _END_CHARS))
    tail = list(_SENTENCE.finditer(text, len(text) - _END_CHARS))
    return head[:-1] + tail[1:]  # The two at the cuts may be only parts of words or numbers.
