"""pydantic-ai's requests and responses, as objects or as `all_messages_json` saves them."""

from collections.abc import Sequence

from routefit_core.sessions.session import Message
from routefit_core.sessions.speech import Role, Row, spoken, texts_in
from routefit_core.wire.shapes import entries, fields, text_of

_OUTPUT_RECEIPT = "Final result processed."


def recognises(item: Row) -> bool:
    return item.get("kind") in ("request", "response") and isinstance(item.get("parts"), list | tuple)


def add_item(messages: list[Message], item: Row, previous: Row) -> None:
    """Add what one request or response says. A readable compaction part replaces the turns before it."""
    role: Role = "user" if item["kind"] == "request" else "assistant"
    parts = [fields(part) for part in entries(item["parts"])]
    texts: list[str] = []
    for part in _without_tool_content(parts, is_same_run=item.get("run_id") == previous.get("run_id")):
        kind = part.get("part_kind")
        if kind in ("user-prompt", "text"):
            texts += texts_in(part.get("content"))
        elif kind == "speech":
            texts.append(text_of(part.get("transcript")))
        elif kind == "compaction" and (summary := text_of(part.get("content"))):
            messages[:] = spoken(role, [summary], checkpoint=True)
            texts = texts if role == "user" else []
        elif kind is None:
            texts += texts_in(part)
    messages += spoken(role, texts)


def _without_tool_content(parts: Sequence[Row], *, is_same_run: bool) -> Sequence[Row]:
    """Leave out what tools returned as user prompts, which follows their results in the same request.

    The user's own words can be there too: last, if a new run began with them, or older than the results, if they
    were queued while the tools ran.
    """
    results = [at for at, part in enumerate(parts) if part.get("part_kind") == "tool-return"]
    if not results:
        return parts
    first_result_time = min(str(parts[at].get("timestamp", "")) for at in results)
    may_end_in_prompt = not is_same_run or any(parts[at].get("content") == _OUTPUT_RECEIPT for at in results)
    return [
        part
        for at, part in enumerate(parts)
        if part.get("part_kind") != "user-prompt"
        or at < results[0]
        or (may_end_in_prompt and at == len(parts) - 1)
        or str(part.get("timestamp", first_result_time)) < first_result_time
    ]
