"""Rank the short passages of a conversation for a query, with no index. ADR 0026 has the rules.

A query becomes a few tests of a passage, from loose to exact. Each test that a passage passes adds to its score, and
adds more the fewer passages pass it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import log

from attrs import frozen

PASSAGE_CHARS = 400
_MOST_WORDS = 24
_LEAST_STEM_CHARS = 3
_USUAL_PASSAGE_CHARS = 80
_NEIGHBOUR_SHARE = 0.5  # An answer seldom repeats all the words of the question before it.
_DEFINITION_BONUS = 0.5

# Scripts that put no space between words: Thai, Japanese and Chinese. Korean joins its endings to each word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"(?P<unspaced>[{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")
_NAME = re.compile(r"[^\s,;:?!\"'`()\[\]{}。，？！、]+")
_ENDING = re.compile(r"(?:ations?|ments?|ings?|ied|ies|ed|es|ly|(?<!s)s|e|y)\Z")
_DOUBLED_ENDING = re.compile(r"(?<=([bdgmnprt]))\1\Z")
_COMMON_WORDS = frozenset({
    "a", "an", "and", "are", "as", "at", "be", "by", "can", "did", "do", "does", "for", "from", "had", "has", "have",
    "how", "i", "in", "is", "it", "me", "my", "of", "on", "or", "our", "that", "the", "this", "to", "was", "we", "were",
    "what", "when", "where", "which", "who", "why", "will", "with", "would", "you", "your",
})  # fmt: skip
# A tool's arguments are JSON on one line. There a passage ends with each field, and with each escaped line break.
_BREAK = re.compile(r'(\n|\\n|", ?(?="\w+":))')
_PIECE_OF_A_LINE = re.compile(
    rf".{{1,{PASSAGE_CHARS}}}\Z|.{{{PASSAGE_CHARS // 4},{PASSAGE_CHARS}}}(?:[.!?] |[。！？])"
    rf"|.{{{PASSAGE_CHARS // 4},{PASSAGE_CHARS}}}\s|.{{1,{PASSAGE_CHARS}}}",
    re.DOTALL,
)
_LINE_NUMBER = re.compile(r"(?:\s|\\t)*+(?:\d++(?:→|\t|\\t)(?:\s|\\t)*+)?")
_DEFINING = ("def", "class", "func", "function", "fn", "type", "struct", "interface", "enum", "const", "let", "var")
_GIVEN_A_VALUE = r'"? ?(?::?=(?!=)|: )'


@frozen(weakref_slot=False)
class Passage:
    """A range of characters in one of the texts."""

    text_index: int
    start: int
    end: int


def words_in(text: str) -> list[str]:
    """A text's words in lower case. Where there are no spaces, each pair of neighbouring characters is a word.

    >>> words_in("Pool_size: 连接池")
    ['pool', 'size', '连接', '接池']
    """
    words = []
    for found in _WORD.finditer(_lower(text)):
        word = found[0]
        if found["unspaced"] and len(word) > 1:
            words += [word[at : at + 2] for at in range(len(word) - 1)]
        else:
            words.append(word)
    return words


def ranked(texts: Sequence[str], query: str) -> list[Passage]:
    """The passages that match, best first. Ties go to the newer, and so does a line that is repeated."""
    words = _words_to_look_for(query)
    stems = {word: stem_of(word) for word in words}
    passages, total = _passages_with(texts, set(stems.values()))
    lines = list(passages)
    scores: defaultdict[str, float] = defaultdict(float)
    for passing, weight in _tests(lines, stems, query):
        rarity = log(1 + total / len(passing)) if passing else 0
        for line in passing:
            scores[line] += weight * rarity

    best_in_text: defaultdict[int, float] = defaultdict(float)
    for line, score in scores.items():
        index = passages[line].text_index
        best_in_text[index] = max(best_in_text[index], score)

    def merit(line: str) -> tuple[float, int, int]:
        index = passages[line].text_index
        beside = max(best_in_text[index - 1], best_in_text[index + 1])
        return scores[line] + _NEIGHBOUR_SHARE * beside, index, -passages[line].start

    return [passages[line] for line in sorted(scores, key=merit, reverse=True)]


def _words_to_look_for(query: str) -> list[str]:
    start = query[: _MOST_WORDS * PASSAGE_CHARS]
    words = telling_words(start) or words_in(start)
    return list(dict.fromkeys(words))[:_MOST_WORDS]


def telling_words(text: str) -> list[str]:
    return [word for word in words_in(text) if word not in _COMMON_WORDS]


def stem_of(word: str) -> str:
    """What a word's English forms start with: "stopped" and "stops" both give "stop"."""
    stem = _ENDING.sub("", word)
    if stem != word:
        stem = _DOUBLED_ENDING.sub("", stem)
    return stem if len(stem) >= _LEAST_STEM_CHARS else word


def _passages_with(texts: Sequence[str], stems: set[str]) -> tuple[dict[str, Passage], int]:
    """Each distinct passage that has one of the stems, by its text in lower case. Also the number of all passages."""
    has_a_stem = re.compile("|".join(map(re.escape, sorted(stems)))).search
    passages: dict[str, Passage] = {}
    total = 0
    for index, text in enumerate(map(_lower, texts)):
        total += 1 + len(text) // _USUAL_PASSAGE_CHARS
        if not has_a_stem(text):
            continue
        starts = _passage_starts(text)
        for passage in filter(has_a_stem, starts):
            line = _LINE_NUMBER.sub("", passage, count=1).rstrip()  # A file that is read again has other numbers.
            start = starts[passage]
            passages[line if has_a_stem(line) else passage] = Passage(index, start, start + len(passage))
    return passages, total


def _passage_starts(text: str) -> dict[str, int]:
    """A short message is one passage. A longer one has one for each line, or for each part of a long line."""
    if len(text) <= PASSAGE_CHARS:
        return {text: 0}
    lines_and_breaks = _BREAK.split(text)
    offsets = list(accumulate(map(len, lines_and_breaks), initial=0))
    starts = dict(zip(lines_and_breaks[::2], offsets[::2], strict=True))
    for line in [line for line in starts if len(line) > PASSAGE_CHARS]:
        start = starts.pop(line)
        starts.update((piece[0], start + piece.start()) for piece in _PIECE_OF_A_LINE.finditer(line))
    return starts


def _tests(lines: list[str], stems: dict[str, str], query: str) -> Iterator[tuple[list[str], float]]:
    """For each test, the lines that pass it, and its weight."""
    for word, stem in stems.items():
        with_stem = [line for line in lines if stem in line]
        yield with_stem, 1
        if word.isascii():
            yield _matching(_starting_a_word(stem), with_stem), 1
            yield _matching(_starting_a_word(word) + r"(?![^\W_])", with_stem), 0.5
    names = list(dict.fromkeys(name.strip(".") for name in _NAME.findall(_lower(query))))[:_MOST_WORDS]
    for name in names:
        if not name or name in _COMMON_WORDS:
            continue
        with_name = [line for line in lines if name in line]
        if name not in stems:  # Several words in one, such as a path
            yield with_name, 1
        defining = _matching(_after_a_keyword(name), with_name)
        assigning = _matching(_starting_a_word(name) + _GIVEN_A_VALUE, with_name)
        yield list(dict.fromkeys([*defining, *assigning])), _DEFINITION_BONUS
    if len(names) > 1:
        yield from _tests_of_the_whole_query(lines, names)


def _tests_of_the_whole_query(lines: list[str], names: list[str]) -> Iterator[tuple[list[str], float]]:
    """Common words find nothing by themselves, but here they tell apart the lines that the other words have found."""
    with_every_name = [line for line in lines if all(name in line for name in names)]
    yield with_every_name, 1
    phrase = " ".join(names)
    yield [line for line in with_every_name if phrase in line], 1


def _starting_a_word(text: str) -> str:
    """A pattern. It starts with the text itself, which is many times faster to scan for. "\\t" in JSON is a space."""
    escaped = re.escape(text)
    return rf"{escaped}(?:(?<![^\W_]{escaped})|(?<=\\[nt]{escaped}))"


def _after_a_keyword(name: str) -> str:
    """A pattern for a definition. It too starts with the name. In Go, a method's name follows a bracket."""
    escaped = re.escape(name)
    keywords = "|".join(f"(?<={keyword} {escaped})" for keyword in _DEFINING)
    return rf"{escaped}\b(?:{keywords}|(?<=\) {escaped})\()"


def _matching(pattern: str, lines: list[str]) -> list[str]:
    return list(filter(re.compile(pattern).search, lines))


def _lower(text: str) -> str:
    return text.replace("İ", "I").lower()  # The one letter whose lower case is longer.
