"""Read and change one message of OpenAI's, Anthropic's, Gemini's, Bedrock's or Ollama's API."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from routefit_core.wire.prompts import Entry, Speaker
from routefit_core.wire.shapes import entries, fields, text_of

_SPEAKERS = {
    "system": Speaker.SYSTEM, "developer": Speaker.SYSTEM, "user": Speaker.USER, "assistant": Speaker.ASSISTANT,
    "model": Speaker.ASSISTANT, "tool": Speaker.TOOL, "function": Speaker.TOOL, "ipython": Speaker.TOOL,
}  # fmt: skip
_RESULT_PARTS = ("toolResult", "functionResponse", "function_response")
_CALL_PARTS = ("toolUse", "functionCall", "function_call")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "reasoningContent", "thinking", "thought")
_INLINE_MEDIA = ("inline_data", "inlineData", "file_data", "fileData")
# The fields that lead from a tool result to its text. No other is followed, so image bytes never count as text.
_RESULT_TEXT = ("content", "output", "text", "response", "result", "json", *_RESULT_PARTS)
_RESULT_DEPTH = 8


def read_entry(message: object) -> Entry:
    """Read a message, an item of the Responses API, or bare text, which is the user's."""
    if isinstance(message, str):
        return Entry(Speaker.USER, (message,))
    record = fields(message)
    speaker = _speaker(record)
    content = record.get("content")
    if type(content) is str and len(record) == 2 and speaker is not Speaker.TOOL:
        return Entry(speaker, (content,))
    if speaker is Speaker.TOOL:
        parts = [*entries(content), *entries(record.get("output"))]
        has_image = any(map(_is_image, parts))
        return Entry(speaker, results=("\n".join(_result_texts(record)),), has_image=has_image, has_media=has_image)
    calls = [*entries(record.get("tool_calls")), *filter(None, [record.get("function_call")])]
    if text_of(record.get("type")).endswith("_call"):
        calls.append(record)
    is_message = "role" in record or "parts" in record
    said = read_parts(speaker, _parts(record) if is_message else ())
    return Entry(
        said.speaker,
        said.texts,
        said.results,
        (*said.calls, *map(describe_call, calls)),
        has_image=said.has_image or bool(record.get("images")),
        has_media=said.has_media or any(map(record.get, ("images", "audio"))),
        has_reasoning=said.has_reasoning or _is_reasoning(record),
        is_typed=not record.get("checkpoint"),
    )


def read_parts(speaker: Speaker, parts: Sequence[object]) -> Entry:
    """Read a message's content: strings and content blocks."""
    texts, results, calls, has_image, has_media, has_reasoning = [], [], [], False, False, False
    for part in parts:
        record = fields(part)
        if isinstance(part, str):
            texts.append(part)
        elif _is_result(record):
            results.append("\n".join(_result_texts(record)))
            has_image = has_image or any(map(_is_image, entries(record.get("content"))))
        elif _is_reasoning(record):
            has_reasoning = True
        elif isinstance(record.get("text"), str):
            texts.append(record["text"])
        elif record.get("type") == "tool_use" or any(map(record.get, _CALL_PARTS)):
            calls.append(describe_call(record))
        else:
            has_image, has_media = has_image or _is_image(record), True
    if results and len(results) == len(parts):
        speaker = Speaker.TOOL
    return Entry(speaker, tuple(texts), tuple(results), tuple(calls), has_image, has_media or has_image, has_reasoning)


def speaker_of(role: str) -> Speaker:
    return _SPEAKERS.get(role, Speaker.ASSISTANT)


def describe_call(call: object) -> str:
    """A tool call as `name(arguments)`."""
    record = fields(call)
    record = next((fields(record[name]) for name in ("function", "custom", *_CALL_PARTS) if record.get(name)), record)
    arguments = next((record[name] for name in ("arguments", "input", "args") if record.get(name)), "")
    return f"{text_of(record.get('name') or record.get('type'))}({arguments})"


def message_with_prefix(message: Any, text: str, text_type: str) -> Any:
    if isinstance(message, str):
        return content_with_prefix(message, text)
    record = {name: value for name, value in fields(message).items() if value is not None}
    name = "parts" if record.get("parts") else "content"
    return record | {name: content_with_prefix(record.get(name) or "", text, text_type)}


def content_with_prefix(content: str | Sequence[Any], text: str, text_type: str = "text") -> str | list[Any]:
    """Put text before what the user said, in the form of its neighbour. Tool results must stay first."""
    if not isinstance(content, list | tuple):
        return f"{text}\n\n{content}"
    at = next(at for at, part in enumerate(content) if not _is_result(fields(part)))
    typed = {"type": text_type} if fields(content[at]).get("type") else {}
    return [*content[:at], text if isinstance(content[at], str) else typed | {"text": text}, *content[at:]]


def message_like(example: object, speaker: Speaker, text: str, *, has_parts: bool) -> dict[str, Any]:
    """A new message, in the form that a request's other messages have."""
    record, is_user = fields(example), speaker is Speaker.USER
    if has_parts:
        return {"role": "user" if is_user else "model", "parts": [{"text": text}]}
    first = next(iter(entries(record.get("content"))), None)
    is_bedrock = bool(fields(first)) and "type" not in fields(first)
    typed = {"type": "message"} if record.get("type") == "message" else {}
    return {**typed, "role": speaker.value, "content": [{"text": text}] if is_bedrock else text}


def message_with_results(message: object, change: Callable[[str], str]) -> Any:
    record = fields(message)
    if _speaker(record) is Speaker.TOOL:
        return changed_texts(message, change)
    name = "parts" if record.get("parts") else "content"
    parts = [changed_texts(part, change) if _is_result(fields(part)) else part for part in entries(record[name])]
    return {**{key: value for key, value in record.items() if value is not None}, name: parts}


def changed_texts(value: Any, change: Callable[[str], str], depth: int = _RESULT_DEPTH) -> Any:
    """Copy a tool result, with each text that `_result_texts` finds changed."""
    if isinstance(value, str):
        return change(value)
    if depth and entries(value):
        return [changed_texts(inner, change, depth - 1) for inner in value]
    record = {name: inner for name, inner in fields(value).items() if inner is not None}
    if not depth or record.keys().isdisjoint(_RESULT_TEXT):
        return value
    return record | {name: changed_texts(record[name], change, depth - 1) for name in _RESULT_TEXT if name in record}


def _speaker(record: Mapping[str, Any]) -> Speaker:
    if (role := record.get("role")) and isinstance(role, str):
        return speaker_of(role)
    if "parts" in record:  # Gemini's default
        return Speaker.USER
    # The Responses API's tool calls, their outputs and its reasoning have a type and no role.
    return Speaker.TOOL if text_of(record.get("type")).endswith(("_output", "_response")) else Speaker.ASSISTANT


def _parts(record: Mapping[str, Any]) -> Sequence[Any]:
    content = record.get("content") or record.get("parts")
    return [content] if isinstance(content, str) else entries(content)


def _is_result(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "tool_result" or any(map(part.get, _RESULT_PARTS))


def _is_reasoning(part: Mapping[str, Any]) -> bool:
    return part.get("type") in _REASONING_TYPES or any(map(part.get, _REASONING_FIELDS))


def _is_image(part: object) -> bool:
    """Look only where APIs put images. A tool's own data may use the same words."""
    record = fields(part)
    media = [fields(record.get(name)) for name in _INLINE_MEDIA]
    return (
        record.get("type") in ("image", "image_url", "input_image")
        or "source" in fields(record.get("image"))
        or any(text_of(one.get("mime_type") or one.get("mimeType")).startswith("image/") for one in media)
    )


def _result_texts(value: object, depth: int = _RESULT_DEPTH) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth:
        for inner in entries(value) or filter(None, map(fields(value).get, _RESULT_TEXT)):
            yield from _result_texts(inner, depth - 1)
