"""Make a message in an API's own form, or copy one with a change. No message is changed in place."""

from collections.abc import Callable, Sequence
from typing import Any

from routefit_core.wire.messages import (
    RESULT_DEPTH,
    RESULT_FIELDS,
    Part,
    Speaker,
    data_text,
    is_compaction,
    is_result,
    kind_of,
    parts_of,
    speaker_in,
)
from routefit_core.wire.shapes import dig, entries, fields, sent_fields

_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint", "cachePoint")
# Where Claude's thinking has its signature: in its own API, on Bedrock, and in LangChain's forms of those.
_SIGNATURES = {
    "thinking": ("signature",),
    "redacted_thinking": ("data",),
    None: ("reasoningContent",),
    "reasoning_content": ("reasoning_content",),
    "reasoning": ("extras", "signature"),
}
_CITATIONS = ("citations", "annotations")  # The second is LangChain's name for them.
_THINKING_HOLDERS = ("content", "thinking_blocks", "reasoning_details")  # The last two are LiteLLM's and OpenRouter's.


def user_message(text: str, neighbours: Sequence[Any], key: str) -> dict[str, Any]:
    """A new message of the user's, in the form of a request's other messages. `key` is where the request keeps them."""
    if key == "contents":
        return {"role": "user", "parts": [{"text": text}]}
    example = next((record for record in map(fields, neighbours) if record.get("role") == "user"), {})
    typed = {"type": "message"} if example.get("type") == "message" else {}
    return {**typed, "role": "user", "content": [{"text": text}] if has_bare_blocks(example) else text}


def has_bare_blocks(message: object) -> bool:
    """Only Bedrock's content blocks have no type."""
    first = fields(next(iter(entries(dig(message, "content"))), None))
    return bool(first) and "type" not in first


def with_text(message: Any, text: str, key: str, *, at_end: bool = False) -> Any:
    """Put text before or after what the user said, in the form of its neighbour. Tool results must stay first."""
    content = message if isinstance(message, str) else dig(message, "parts") or dig(message, "content") or ""
    if not isinstance(content, list | tuple):
        joined = f"{content}\n\n{text}" if at_end else f"{text}\n\n{content}"
        return joined if isinstance(message, str) else _with_content(message, joined)
    first = next((at for at, part in enumerate(content) if not is_result(fields(part))), 0)
    typed = {"type": _text_type(key)} if dig(content[first], "type") else {}
    at = len(content) if at_end else first
    part = text if isinstance(content[first], str) else typed | {"text": text}
    return _with_content(message, [*content[:at], part, *content[at:]])


def with_media_of(message: Any, sources: Sequence[Any], key: str) -> Any:
    """Add the images and files of other messages after a message's own content."""
    records = [fields(source) for source in sources]
    media = [part for record in records for part in parts_of(record) if kind_of(part) is Part.MEDIA]
    images = [image for record in records for image in entries(record.get("images"))]  # Ollama's own API
    if isinstance(message, str):
        message = user_message(message, sources, key)
    if media:
        own = [_as_block(part, key) for part in parts_of(fields(message))]
        message = _with_content(message, [*own, *media])
    if images:
        message = sent_fields(message) | {"images": [*images, *entries(dig(message, "images"))]}
    return message


def with_changed_speech(message: Any, change: Callable[[str], str]) -> Any:
    """Change each text of a user's message. A part whose text becomes empty is left out."""
    content = _changed(dig(message, "content"), change)
    if isinstance(content, list):
        content = [part for part in content if part != "" and dig(part, "text") != ""]
    return _with_content(message, content)


def with_changed_results(message: Any, change: Callable[[str], str]) -> Any:
    record = fields(message)
    if speaker_in(record) is Speaker.TOOL:
        return _changed(message, change)
    parts = [_changed(part, change) if is_result(fields(part)) else part for part in parts_of(record)]
    return _with_content(message, parts)


def unbound(message: Any) -> Any | None:
    """Take out what Claude ties to all that came before: thinking and citations. `None` means that nothing is left."""
    message = _without_citations(message)
    record = sent_fields(message)
    holders = [name for name in _THINKING_HOLDERS if any(map(_is_bound_thinking, entries(record.get(name))))]
    if not holders:
        return message
    kept = {name: [part for part in record.pop(name) if not _is_bound_thinking(part)] for name in holders}
    record |= {name: parts for name, parts in kept.items() if parts or name == "content"}
    return record if record.get("content") or record.get("tool_calls") else None


def _without_citations(message: Any) -> Any:
    parts = list(entries(dig(message, "content")))
    plain: list[Any] = []
    for part in parts:
        record = fields(part)
        if record.get("citationsContent"):  # Bedrock wraps the text in its citations.
            plain += entries(dig(record, "citationsContent", "content"))
        elif record.get("type") == "text" and any(map(record.get, _CITATIONS)):
            plain.append({name: held for name, held in sent_fields(part).items() if name not in _CITATIONS})
        else:
            plain.append(part)
    return message if plain == parts else _with_content(message, plain)


def only_compaction(message: Any) -> Any:
    """A provider's own compaction item, without the answer that it came with."""
    if is_compaction(message):
        return message
    return {"role": dig(message, "role"), "content": list(filter(is_compaction, parts_of(fields(message))))}


def with_cache_mark_of(message: Any, marked: Sequence[Any], key: str) -> Any:
    """Give a message the last cache mark that the `marked` messages have. A request with no mark reads no cache."""
    holders = [fields(holder) for one in marked for holder in (*parts_of(fields(one)), one)]
    marks = [{name: holder[name]} for holder in holders for name in _CACHE_MARKS if holder.get(name)]
    if not marks:
        return message
    *parts, last = parts_of(fields(message))
    if "cachePoint" in marks[-1]:
        return _with_content(message, [*parts, last, marks[-1]])
    return _with_content(message, [*parts, _as_block(last, key) | marks[-1]])


def _as_block(part: Any, key: str) -> Any:
    return {"type": _text_type(key), "text": part} if isinstance(part, str) else part


def _is_bound_thinking(part: object) -> bool:
    is_signed = any(dig(part, "type") == kind and dig(part, *path) for kind, path in _SIGNATURES.items())
    return is_signed or dig(part, "format") == "anthropic-claude-v1"


def _text_type(key: str) -> str:
    return "input_text" if key == "input" else "text"


def _with_content(message: object, content: object) -> dict[str, Any]:
    record = sent_fields(message)
    return record | {"parts" if record.get("parts") else "content": content}


def _changed(value: Any, change: Callable[[str], str], depth: int = RESULT_DEPTH) -> Any:
    """Copy some content, with each text changed. A tool's JSON that changes becomes text."""
    if isinstance(value, str):
        return change(value)
    if depth and entries(value):
        return [_changed(inner, change, depth - 1) for inner in value]
    record = sent_fields(value)
    if not depth or record.keys().isdisjoint(RESULT_FIELDS):
        return value
    for name in record.keys() & {"response", "json"}:
        if (text := change(whole := data_text(record[name]))) == whole:
            return value
        return {"text": text} if name == "json" else record | {name: {"output": text}}
    return record | {name: _changed(record[name], change, depth - 1) for name in RESULT_FIELDS if name in record}
