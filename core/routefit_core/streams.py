"""When a stream has begun to answer. Until then it can still fall back."""

from routefit_core.shapes import dig, entries, fields

_PREAMBLES = (
    "message_start", "ping", "keepalive", "response.created", "response.queued", "response.in_progress",
    "response.output_item.added", "response.content_part.added",
)  # fmt: skip


def is_preamble(event: object) -> bool:
    """Say whether an event carries no content. An unknown event is taken for content."""
    record = fields(event)
    if record.get("choices") is not None:
        deltas = [
            fields(dig(choice, "delta") or {"text": dig(choice, "text")}) for choice in entries(record["choices"])
        ]
        return not any(value for delta in deltas for name, value in delta.items() if name != "role")
    if record.get("type") == "content_block_start":
        return dig(record, "content_block", "type") in ("text", "thinking") and not dig(record, "content_block", "text")
    return record.get("type") in _PREAMBLES or "messageStart" in record
