"""Tell whether staged text that is still in a thread was stopped by a guard, or only by a model's failure."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from routefit.langchain.translation import history_prompt
from routefit_core import Ledger
from routefit_core.references.staging import left_over, stage_position

_MOST_IDS = 1_024


class Stages:
    """The latest messages that this process staged text in, by id. A run that fails stores nothing of its own."""

    def __init__(self) -> None:
        self._staged: deque[str] = deque(maxlen=_MOST_IDS)
        self._reached_a_model: deque[str] = deque(maxlen=_MOST_IDS)

    def note_staged(self, messages: Sequence[Any]) -> None:
        self._staged.extend(_staged_id(messages))

    def note_reached(self, messages: Sequence[Any]) -> None:
        self._reached_a_model.extend(_staged_id(messages))

    def with_withheld(self, ledger: Ledger, messages: Sequence[Any]) -> Ledger:
        """Mark as withheld any session that a guard stopped."""
        history = history_prompt(messages)
        if (at := stage_position(history)) is None:
            return ledger
        message_id = messages[at].id
        reached = message_id in self._reached_a_model if message_id in self._staged else None
        return evolve(ledger, renderings=left_over(history, at, ledger.renderings, reached_a_model=reached))


def _staged_id(messages: Sequence[Any]) -> list[str]:
    at = stage_position(history_prompt(messages))
    return [] if at is None else [messages[at].id]
