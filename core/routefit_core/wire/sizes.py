"""How much text a prompt holds, and the fewest tokens that any tokenizer makes of it. ADR 0022 has the rules."""

import re
from collections.abc import Sequence

from attrs import frozen

from routefit_core.wire.digests import settings_text
from routefit_core.wire.frames import without_reasoning
from routefit_core.wire.messages import Entry, Speaker, read_parts
from routefit_core.wire.prompts import Prompt, Settings
from routefit_core.wire.shapes import entries

_HAN = "\u3400-\u9fff"
_MARKS = r"!-/:-@\[-`{-~"
# A piece is up to three Chinese characters, a word, or a run of punctuation that can't join the word after it.
_PIECE = re.compile(
    rf"[{_HAN}]{{1,3}}|[^\s{_MARKS}{_HAN}]+(?:'[a-z]+)?|(?<![{_MARKS}])[{_MARKS}]++(?![^\s\d])",
)
_SYSTEM_SETTINGS = ("system", "instructions")


@frozen
class Size:
    """A prompt's text in UTF-8, the part of that which is not ASCII, and its messages that hold more than text."""

    text_bytes: int
    non_ascii_bytes: int
    opaque_messages: int

    @property
    def weight_bytes(self) -> int:
        """One number to compare two prompts by. An image or a model's reasoning is taken to weigh a kilobyte."""
        return self.text_bytes + 1_024 * self.opaque_messages


def utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def text_bytes(said: Sequence[Entry]) -> int:
    return sum([utf8_bytes(entry.text) for entry in said])


def size_of(prompt: Prompt) -> Size:
    texts = [settings_text(prompt.settings), *(entry.text for entry in prompt.entries)]
    return Size(
        sum(map(utf8_bytes, texts)),
        sum(utf8_bytes(text) - len(text.encode("ascii", "ignore")) for text in texts if not text.isascii()),
        sum(entry.has_media or entry.has_reasoning for entry in prompt.entries),
    )


def system_entries(settings: Settings) -> list[Entry]:
    """The system text that some APIs take as a setting."""
    given = [settings.prompting[name] for name in _SYSTEM_SETTINGS if name in settings.prompting]
    return [read_parts(Speaker.SYSTEM, entries(text) or [text]) for text in given]


def floor_tokens(said: Sequence[Entry]) -> int:
    """Nine tokens for every ten pieces of the text that no server may drop.

    >>> floor_tokens([Entry(Speaker.USER, ("One, two, three, four, five! " + "-" * 999,))])
    9
    """
    pieces, user_speaks_next = 0, False
    for entry in reversed(said):
        texts = entry.texts + entry.results
        if entry.speaker is Speaker.ASSISTANT:
            # Templates drop reasoning, and some drop what was said beside a tool call.
            texts = tuple(without_reasoning(text) for text in texts) if user_speaks_next else ()
        elif entry.speaker is not Speaker.SYSTEM:
            user_speaks_next = not entry.results
        pieces += sum(len(_PIECE.findall(text)) for text in texts)
    return pieces * 9 // 10
