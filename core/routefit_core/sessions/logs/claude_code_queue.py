"""Prompts that Claude Code's user typed while it was working. Some never get a row in the conversation's tree."""

import re
from collections import deque
from collections.abc import Sequence

from routefit_core.sessions.logs.claude_code_text import typed_texts
from routefit_core.sessions.speech import Role, Row, texts_in

_COMMAND = re.compile(r"/[\w:-]+(?:\s|\Z)")
_MOST_WAITING = 64


class PromptQueue:
    """Follows a log's queue, to find the prompts that only its `queue-operation` rows hold. Each has a number."""

    def __init__(self) -> None:
        self._length = 0
        self._texts: list[str] = []  # A prompt is blanked when it gets a row of its own, or is taken back.
        self._waiting: deque[int] = deque(maxlen=_MOST_WAITING)  # These may still get a row.
        self._unplaced: list[int] = []
        self._next_rows: dict[int, str] = {}

    def apply(self, row: Row) -> None:
        operation = row.get("operation")
        text = "\n".join(typed_texts(texts_in(row.get("content") or "")))
        if operation == "enqueue":
            self._length += 1
            if text and not _COMMAND.match(text):
                self._waiting.append(len(self._texts))
                self._unplaced.append(len(self._texts))
                self._texts.append(text)
            return
        self._length = 0 if operation == "popAll" else max(0, self._length - 1)
        meant = [number for number in self._waiting if not row.get("content") or self._texts[number] == text]
        if operation == "popAll":  # The user took it back, to edit it.
            for number in meant:
                self._texts[number] = ""
        elif operation == "remove":  # It was handed to the model here, in the middle of a turn.
            self._unplaced += meant

    def see_message(self, uuid: str, role: Role, texts: Sequence[str]) -> None:
        if role == "user" and self._waiting:
            self._blank_prompts_in("\n".join(texts))
        if role == "assistant" or texts:
            self._next_rows.update(dict.fromkeys(self._unplaced, uuid))
            self._unplaced.clear()
        if role == "assistant" and not self._length:
            self._waiting.clear()

    def prompts_by_next_row(self) -> dict[str | None, list[str]]:
        """The prompts that have no row, under the message that followed them, or `None` at the end of the log."""
        prompts: dict[str | None, list[str]] = {}
        for number, text in enumerate(self._texts):
            if text:
                prompts.setdefault(self._next_rows.get(number), []).append(text)
        return prompts

    def _blank_prompts_in(self, message: str) -> None:
        """One row can deliver several prompts, each on its own lines."""
        lines = f"\n{message.strip()}\n"
        for number in list(self._waiting):
            before, found, after = lines.partition(f"\n{self._texts[number].strip()}\n")
            if found:
                lines, self._texts[number] = f"{before}\n{after}", ""
                self._waiting.remove(number)
