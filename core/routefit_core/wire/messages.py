"""Read one message of OpenAI's, Anthropic's, Gemini's, Bedrock's or Ollama's API, or copy it with a change."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any

from attrs import evolve, field, frozen

from routefit_core.wire.frames import SUMMARY_OPENING
from routefit_core.wire.shapes import Record, dig, entries, fields, sent_fields, text_of


class Speaker(Enum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


SPEAKERS = {
    "system": Speaker.SYSTEM, "developer": Speaker.SYSTEM, "user": Speaker.USER, "human": Speaker.USER,
    "assistant": Speaker.ASSISTANT, "model": Speaker.ASSISTANT, "ai": Speaker.ASSISTANT, "tool": Speaker.TOOL,
    "function": Speaker.TOOL, "ipython": Speaker.TOOL, "toolresult": Speaker.TOOL,
}  # fmt: skip
"""Whom each name of a role stands for, in requests and in stored sessions."""
_RESULT_PARTS = ("toolResult", "functionResponse", "function_response")
_RESULT_FIELDS = ("content", "output", "text", "response", "result", "json", "parts", *_RESULT_PARTS)
"""The fields that lead from a tool result to its text. No other is followed, so image bytes never count as text."""
_RESULT_DEPTH = 8
_CALL_PARTS = ("toolUse", "functionCall", "function_call")
_SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use", "server_tool_call")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "reasoningContent", "thinking", "thought")
_INLINE_MEDIA = ("inline_data", "inlineData", "file_data", "fileData")
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint", "cachePoint")
# Where Claude's thinking has its signature: in its own API, on Bedrock, and in LangChain's forms of those.
_SIGNATURES = {
    "thinking": ("signature",),
    "redacted_thinking": ("data",),
    None: ("reasoningContent",),
    "reasoning_content": ("reasoning_content",),
    "reasoning": ("extras", "signature"),
}
_THINKING_HOLDERS = ("content", "thinking_blocks", "reasoning_details")  # The last two are LiteLLM's and OpenRouter's.


@frozen
class Entry:
    """The facts about one message.

    `texts` is what the speaker says, part by part. `results` has the text of each tool result, and `calls` describes
    each tool call. Some APIs send results in the user's role: the speaker is then `USER` only if there is more.
    `has_media` covers every part that is none of those, images included.
    `is_typed` is false for a message in the user's role that no person wrote, such as a summary.
    `server_calls` is its calls of the server's own tools, less its results of those.
    `has_compaction` says that it holds the provider's own compaction item.
    """

    speaker: Speaker
    texts: tuple[str, ...] = field(default=(), repr=False)
    results: tuple[str, ...] = field(default=(), repr=False)
    calls: tuple[str, ...] = field(default=(), repr=False)
    has_image: bool = False
    has_media: bool = False
    has_reasoning: bool = False
    is_typed: bool = True
    server_calls: int = 0
    has_compaction: bool = False

    @property
    def is_summary(self) -> bool:
        """Whether this starts with a summary that routefit wrote."""
        return self.speaker is Speaker.USER and bool(self.texts) and self.texts[0].startswith(SUMMARY_OPENING)

    @property
    def opens_turn(self) -> bool:
        """Whether this is in the user's role, and carries no tool's result."""
        return self.speaker is Speaker.USER and not self.results

    @property
    def text(self) -> str:
        """All the text that the message holds."""
        return "".join(self.texts + self.results + self.calls)

    @property
    def transcript(self) -> str:
        """The message as a model can read it out of its place, in a summary request or a search."""
        media = ["[an image or a file]"] * self.has_media
        return "\n".join([*self.results, *self.texts, *(f"[calls {call}]" for call in self.calls), *media])


def read_entry(message: object) -> Entry:
    """Read a message, an item of the Responses API, or bare text, which is the user's."""
    if isinstance(message, str):
        return Entry(Speaker.USER, (message,))
    record = fields(message)
    speaker = speaker_in(record)
    content = record.get("content")
    if speaker is Speaker.TOOL:
        has_image = any(map(_is_image, [*entries(content), *entries(record.get("output"))]))
        return Entry(speaker, results=("\n".join(_result_texts(record)),), has_image=has_image, has_media=has_image)
    if len(record) == 2 and "role" in record and content:
        return Entry(speaker, (content,)) if type(content) is str else read_parts(speaker, entries(content))
    calls = [*entries(record.get("tool_calls")), *filter(None, [record.get("function_call")])]
    if text_of(record.get("type")).endswith("_call"):
        calls.append(record)
    said = read_parts(speaker, _parts_of(record) if "role" in record or "parts" in record else ())
    return evolve(
        said,
        calls=(*said.calls, *map(_describe_call, calls)),
        has_image=said.has_image or bool(record.get("images")),
        has_media=said.has_media or any(map(record.get, ("images", "audio"))),
        has_reasoning=said.has_reasoning or _is_reasoning(record),
        is_typed=not record.get("checkpoint"),
        has_compaction=said.has_compaction or _is_compaction(record),
    )


def read_parts(speaker: Speaker, parts: Sequence[object]) -> Entry:
    """Read a message's content: strings and content blocks."""
    texts, results, calls, others, has_image, has_reasoning = [], [], [], [], False, False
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
            calls.append(_describe_call(record))
        elif "cachePoint" not in record:
            others.append(text_of(record.get("type")))
            has_image = has_image or _is_image(record)
    if results and not (texts or calls or others or has_reasoning):
        speaker = Speaker.TOOL
    server_calls = sum((kind in _SERVER_CALL_TYPES) - kind.endswith("_tool_result") for kind in others)
    return Entry(
        speaker,
        tuple(texts),
        tuple(results),
        tuple(calls),
        has_image,
        has_media=has_image or bool(others),
        has_reasoning=has_reasoning,
        server_calls=server_calls,
        has_compaction="compaction" in others,
    )


def speaker_in(record: Record) -> Speaker:
    if (role := record.get("role")) and isinstance(role, str):
        return SPEAKERS.get(role, Speaker.ASSISTANT)
    if "parts" in record:  # Gemini's default
        return Speaker.USER
    # The Responses API's tool calls, their outputs and its reasoning have a type and no role.
    return Speaker.TOOL if text_of(record.get("type")).endswith(("_output", "_response")) else Speaker.ASSISTANT


def _parts_of(record: Record) -> Sequence[Any]:
    content = record.get("content") or record.get("parts")
    return [content] if isinstance(content, str) else entries(content)


def _is_result(part: Record) -> bool:
    return part.get("type") == "tool_result" or any(map(part.get, _RESULT_PARTS))


def _is_compaction(part: object) -> bool:
    return fields(part).get("type") == "compaction"


def _data_text(data: object) -> str:
    """What a tool gave as Gemini's `response` or Bedrock's `json`, which can be any JSON."""
    if len(record := fields(data)) == 1 and isinstance(only := next(iter(record.values())), str):
        return only
    with suppress(ValueError, RecursionError):
        return json.dumps(data, ensure_ascii=False, skipkeys=True, default=str)
    return ""


def _describe_call(call: object) -> str:
    """A tool call as `name(arguments)`."""
    record = fields(call)
    record = next((fields(record[name]) for name in ("function", "custom", *_CALL_PARTS) if record.get(name)), record)
    arguments = next((record[name] for name in ("arguments", "input", "args") if record.get(name)), "")
    return f"{text_of(record.get('name') or record.get('type'))}({arguments})"


def _is_reasoning(part: Record) -> bool:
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
        for inner in entries(value):
            yield from _result_texts(inner, depth - 1)
        record = fields(value)
        for name in filter(record.get, _RESULT_FIELDS):
            is_data = name in ("response", "json")
            yield from [_data_text(record[name])] if is_data else _result_texts(record[name], depth - 1)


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
    first = next((at for at, part in enumerate(content) if not _is_result(fields(part))), 0)
    typed = {"type": _text_type(key)} if dig(content[first], "type") else {}
    at = len(content) if at_end else first
    part = text if isinstance(content[first], str) else typed | {"text": text}
    return _with_content(message, [*content[:at], part, *content[at:]])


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
    parts = [_changed(part, change) if _is_result(fields(part)) else part for part in _parts_of(record)]
    return _with_content(message, parts)


def without_bound_thinking(message: Any) -> Any | None:
    """Take out the thinking that Claude ties to all that came before it. `None` means that nothing else is left."""
    record = sent_fields(message)
    holders = [name for name in _THINKING_HOLDERS if any(map(_is_bound_thinking, entries(record.get(name))))]
    if not holders:
        return message
    kept = {name: [part for part in record.pop(name) if not _is_bound_thinking(part)] for name in holders}
    record |= {name: parts for name, parts in kept.items() if parts or name == "content"}
    return record if record.get("content") or record.get("tool_calls") else None


def only_compaction(message: Any) -> Any:
    """A provider's own compaction item, without the answer that it came with."""
    if _is_compaction(message):
        return message
    return {"role": dig(message, "role"), "content": list(filter(_is_compaction, _parts_of(fields(message))))}


def with_cache_mark_of(message: Any, marked: Sequence[Any], key: str) -> Any:
    """Give a message the last cache mark that the `marked` messages have. A request with no mark reads no cache."""
    holders = [fields(holder) for one in marked for holder in (*_parts_of(fields(one)), one)]
    marks = [{name: holder[name]} for holder in holders for name in _CACHE_MARKS if holder.get(name)]
    if not marks:
        return message
    *parts, last = _parts_of(fields(message))
    if "cachePoint" in marks[-1]:
        return _with_content(message, [*parts, last, marks[-1]])
    block = {"type": _text_type(key), "text": last} if isinstance(last, str) else last
    return _with_content(message, [*parts, block | marks[-1]])


def _is_bound_thinking(part: object) -> bool:
    is_signed = any(dig(part, "type") == kind and dig(part, *path) for kind, path in _SIGNATURES.items())
    return is_signed or dig(part, "format") == "anthropic-claude-v1"


def _text_type(key: str) -> str:
    return "input_text" if key == "input" else "text"


def _with_content(message: object, content: object) -> dict[str, Any]:
    record = sent_fields(message)
    return record | {"parts" if record.get("parts") else "content": content}


def _changed(value: Any, change: Callable[[str], str], depth: int = _RESULT_DEPTH) -> Any:
    """Copy some content, with each text changed. A tool's JSON that changes becomes text."""
    if isinstance(value, str):
        return change(value)
    if depth and entries(value):
        return [_changed(inner, change, depth - 1) for inner in value]
    record = sent_fields(value)
    if not depth or record.keys().isdisjoint(_RESULT_FIELDS):
        return value
    for name in record.keys() & {"response", "json"}:
        if (text := change(whole := _data_text(record[name]))) == whole:
            return value
        return {"text": text} if name == "json" else record | {name: {"output": text}}
    return record | {name: _changed(record[name], change, depth - 1) for name in _RESULT_FIELDS if name in record}
