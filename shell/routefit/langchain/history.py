"""Read the ledger from LangGraph's stored messages, and bring those up to date with what was served."""

from collections.abc import Sequence
from typing import Any

from routefit.runtime.metadata import latest_ledger
from routefit_core import Ledger


def ledger_in(messages: Sequence[Any]) -> Ledger:
    return latest_ledger(message.response_metadata for message in reversed(messages))


def with_metadata(message: Any, metadata: dict[str, Any]) -> Any:
    return message.model_copy(update={"response_metadata": message.response_metadata | metadata})


def edits(before: Sequence[Any], after: Sequence[Any]) -> list[Any]:
    """The messages that were changed in place. They keep their ids."""
    return [new for old, new in zip(before, after, strict=True) if new is not old]
