"""Read the ledger from LangGraph's stored messages, and bring those up to date with what was served."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import RemoveMessage

from routefit.runtime.metadata import latest_ledger
from routefit_core import Ledger
from routefit_core.compaction.memos import unchanged_at_end


def ledger_in(messages: Sequence[Any]) -> Ledger:
    return latest_ledger(message.response_metadata for message in reversed(messages))


def with_metadata(message: Any, metadata: dict[str, Any]) -> Any:
    return message.model_copy(update={"response_metadata": message.response_metadata | metadata})


def edits(before: Sequence[Any], after: Sequence[Any]) -> list[Any]:
    """The messages that were changed in place. They keep their ids."""
    return [new for old, new in zip(before, after, strict=True) if new is not old]


def compaction_update(stored: Sequence[Any], before: Sequence[Any], after: Sequence[Any]) -> list[Any]:
    """The update that does to the stored messages what compaction did to the request's.

    LangGraph replaces a message in place by its id, and can insert only at the end. So the changed messages take the
    ids of the first old ones, and the rest of those are removed. An old id also keeps them out of the user's stream.
    """
    same = unchanged_at_end(before, after)
    own = {message.id: message for message in stored}
    unchanged = {id(message) for message in before}
    # A message that an earlier middleware added or edited for this call alone is not stored as it was sent.
    changed = [own.get(one.id) if id(one) in unchanged else one for one in after[: len(after) - same]]
    new = [message for message in changed if message is not None]
    ids = [message.id for message in before[: len(before) - same] if message.id in own]
    if len(ids) < len(new):
        return []
    replaced = [one.model_copy(update={"id": old}) for one, old in zip(new, ids, strict=False) if own[old] is not one]
    return [*replaced, *(RemoveMessage(id=old) for old in ids[len(new) :])]
