"""Ask for a summary, and judge the one that comes back. ADR 0023 has the rules."""

import re
from collections.abc import Iterator

from attrs import evolve, field, frozen

from routefit_core.compaction.keeping import Split
from routefit_core.wire.frames import framed_summary
from routefit_core.wire.prompts import Entry, Prompt, Speaker, editor_of
from routefit_core.wire.replies import Answer, Stop
from routefit_core.wire.sizes import utf8_bytes

LEAST_PIECE_BYTES = 512
_PASSAGE_CHARS = 256
# Some templates put the opening tag in the prompt. The closing one then has a line of its own.
_REASONING = re.compile(r"\A(?:\s*<think>.*?</think>|.*?^</think>$)", re.DOTALL | re.MULTILINE)


def summary_request(prompt: Prompt, split: Split, instruction: str) -> Prompt:
    """The same system text, tools and messages, and one instruction. The route's cache holds nearly all of it."""
    editor = editor_of(prompt)
    asking = editor.new_message(Speaker.USER, instruction)
    return Prompt(editor.for_summary(with_tools=True), (*prompt.messages[: split.shown], asking))


def usable_summary(answer: Answer, replaced_bytes: int | None) -> str | None:
    """The summary's text, unless it is empty, cut off, blocked, a tool call, or no smaller than what it replaces."""
    if answer.said is None or answer.said.calls or answer.stop not in (Stop.FINISHED, None):
        return None
    text = _REASONING.sub("", "".join(answer.said.texts)).strip()
    is_smaller = replaced_bytes is None or utf8_bytes(framed_summary(text)) < replaced_bytes
    return text if text and is_smaller else None


@frozen
class Fold:
    """A history that no route takes whole, summarised piece by piece. `done` of its `passages` are in `summary`."""

    passages: tuple[str, ...] = field(repr=False)
    piece_bytes: int
    done: int = 0
    summary: str = field(default="", repr=False)

    @property
    def piece_end(self) -> int:
        end, left_bytes = self.done + 1, self.piece_bytes - utf8_bytes(self.passages[self.done])
        while end < len(self.passages) and (left_bytes := left_bytes - utf8_bytes(self.passages[end])) >= 0:
            end += 1
        return end

    @property
    def is_last_piece(self) -> bool:
        return self.piece_end == len(self.passages)

    @property
    def piece(self) -> str:
        return "".join(self.passages[self.done : self.piece_end])

    def request(self, prompt: Prompt, instruction: str) -> Prompt:
        so_far = f"<summary-so-far>\n{self.summary}\n</summary-so-far>\n\n" if self.summary else ""
        editor = editor_of(prompt)
        asking = editor.new_message(Speaker.USER, f"{so_far}<transcript>{self.piece}\n</transcript>\n\n{instruction}")
        return Prompt(editor.for_summary(with_tools=False), (asking,))

    def after(self, summary: str) -> "Fold":
        return evolve(self, done=self.piece_end, summary=summary)

    def smaller(self, most_bytes: int | None) -> "Fold | None":
        half = min(self.piece_bytes, utf8_bytes(self.piece)) // 2
        return evolve(self, piece_bytes=min(half, most_bytes or half)) if half >= LEAST_PIECE_BYTES else None


def fold_of(prompt: Prompt, split: Split, piece_bytes: int) -> Fold:
    passages = tuple(passage for at in split.dropped for passage in _passages(prompt.entries[at]))
    return Fold(passages, max(piece_bytes, LEAST_PIECE_BYTES))


def _passages(entry: Entry) -> Iterator[str]:
    """A message as text, in lengths that any piece can hold."""
    calls, media = (f"[calls {call}]" for call in entry.calls), ["[an image or a file]"] * entry.has_media
    text = f"\n\n{entry.speaker.value}: " + "\n".join([*entry.results, *entry.texts, *calls, *media])
    text = text.replace("</transcript>", "</ transcript>")
    start = 0
    while start < len(text):
        end = start + _PASSAGE_CHARS
        space = text.rfind(" ", start + _PASSAGE_CHARS // 2, end) if end < len(text) else -1
        end = space if space >= 0 else end
        yield text[start:end]
        start = end
