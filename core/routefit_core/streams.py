"""When a stream has begun to answer. Until then it can still fall back."""

from enum import Enum

from routefit_core.refusals import refusal_in
from routefit_core.shapes import dig, entries, fields

_PREAMBLES = (
    "message_start", "ping", "keepalive", "response.created", "response.queued", "response.in_progress",
    "response.output_item.added", "response.content_part.added",
)  # fmt: skip


class Stage(Enum):
    PREAMBLE = "preamble"
    ERROR = "error"
    CONTENT = "content"


def stage_of(event: object) -> Stage:
    """Say what an event does to a stream that has had no content yet. An unknown event is taken for content."""
    return Stage.ERROR if refusal_in(event) else Stage.PREAMBLE if _is_preamble(event) else Stage.CONTENT


def _is_preamble(event: object) -> bool:
    record = fields(event)
    if record.get("choices") is not None:
        deltas = [
            fields(dig(choice, "delta") or {"text": dig(choice, "text")}) for choice in entries(record["choices"])
        ]
        return not any(value for delta in deltas for name, value in delta.items() if name != "role")
    if record.get("type") == "content_block_start":
        return dig(record, "content_block", "type") in ("text", "thinking") and not dig(record, "content_block", "text")
    return record.get("type") in _PREAMBLES or "messageStart" in record
