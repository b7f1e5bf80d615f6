"""Read one message of OpenAI's, Anthropic's, Gemini's, Bedrock's or Ollama's API."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from attrs import evolve, field, frozen

from routefit_core.wire import items
from routefit_core.wire.shapes import Record, entries, fields, text_of
from routefit_core.wire.view_frames import is_view


class Speaker(Enum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class Part(Enum):
    """What one block of a message's content is."""

    TEXT = auto()
    CALL = auto()
    RESULT = auto()
    REASONING = auto()
    CACHE_POINT = auto()
    MEDIA = auto()
    """An image, a file, or any block that is none of the above."""


SPEAKERS = {
    "system": Speaker.SYSTEM, "developer": Speaker.SYSTEM, "user": Speaker.USER, "human": Speaker.USER,
    "assistant": Speaker.ASSISTANT, "model": Speaker.ASSISTANT, "ai": Speaker.ASSISTANT, "tool": Speaker.TOOL,
    "function": Speaker.TOOL, "ipython": Speaker.TOOL, "toolresult": Speaker.TOOL,
}  # fmt: skip
"""Whom each name of a role stands for, in requests and in stored sessions."""
_RESULT_PARTS = ("toolResult", "functionResponse", "function_response")
RESULT_FIELDS = ("content", "output", "text", "response", "result", "json", "parts", *_RESULT_PARTS)
"""The fields that lead from a tool result to its text. No other is followed, so image bytes never count as text."""
RESULT_DEPTH = 8
_CALL_PARTS = ("toolUse", "functionCall", "function_call")
_SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use", "server_tool_call")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "reasoningContent", "thinking", "thought")
_INLINE_MEDIA = ("inline_data", "inlineData", "file_data", "fileData")
# The last is what a host calls a file in pydantic-ai.
_FILE_NAMES = ("filename", "file_name", "title", "name", "display_name", "displayName", "_identifier")
_FILE_ADDRESSES = ("url", "image_url", "file_url", "file_uri", "fileUri")
_MOST_NAME_CHARS = 120


@frozen
class Entry:
    """The facts about one message.

    `texts` is what the speaker says, part by part. `results` has the text of each tool result, and `calls` describes
    each tool call. Some APIs send results in the user's role: the speaker is then `USER` only if there is more.
    `has_media` covers every part that is none of those, images included. `file_names` has the names that those give.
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
    file_names: tuple[str, ...] = field(default=(), repr=False)

    @property
    def is_summary(self) -> bool:
        """Whether this starts with a summary that routefit wrote."""
        return self.speaker is Speaker.USER and bool(self.texts) and is_view(self.texts[0])

    @property
    def opens_turn(self) -> bool:
        """Whether this is in the user's role, and carries no tool's result."""
        return self.speaker is Speaker.USER and not self.results

    @property
    def text(self) -> str:
        """All the text that the message holds."""
        return "".join(self.texts + self.results + self.calls)

    @property
    def media_marks(self) -> list[str]:
        """What stands for its images and files where only text can go."""
        if not self.has_media or self.speaker is Speaker.SYSTEM:
            return []
        return [f"[an image or a file: {name}]" for name in self.file_names] or ["[an image or a file]"]

    @property
    def transcript(self) -> str:
        """The message as a model can read it out of its place, in a summary request or a search."""
        calls = [f"[calls {call}]" for call in self.calls]
        return "\n".join([*self.results, *self.texts, *calls, *self.media_marks])


def read_entry(message: object) -> Entry:
    """Read a message, an item of the Responses API, or bare text, which is the user's."""
    if isinstance(message, str):
        return Entry(Speaker.USER, (message,))
    record = fields(message)
    speaker = speaker_in(record)
    if speaker is Speaker.TOOL:
        return _read_result(record)
    content = record.get("content")
    if len(record) == 2 and "role" in record and content:  # Most messages have no other field.
        return Entry(speaker, (content,)) if type(content) is str else read_parts(speaker, entries(content))
    return _read_with_extras(speaker, record)


def _read_result(record: Record) -> Entry:
    parts = [*entries(record.get("content")), *entries(record.get("output"))]
    images = [part for part in parts if _is_image(part)]
    return Entry(
        Speaker.TOOL,
        results=("\n".join(result_texts(record)),),
        has_image=bool(images),
        has_media=bool(images),
        file_names=_file_names(images),
    )


def _read_with_extras(speaker: Speaker, record: Record) -> Entry:
    """Some APIs put calls, images or reasoning beside a message's content, and not in it."""
    has_parts = "role" in record or "parts" in record
    said = read_parts(speaker, parts_of(record) if has_parts else ())
    return evolve(
        said,
        calls=(*said.calls, *map(_describe_call, calls_beside_content(record))),
        has_image=said.has_image or bool(record.get("images")),
        has_media=said.has_media or any(map(record.get, ("images", "audio"))) or items.is_setting(record),
        has_reasoning=said.has_reasoning or is_reasoning(record),
        is_typed=not record.get("checkpoint"),
        has_compaction=said.has_compaction or is_compaction(record),
    )


def read_parts(speaker: Speaker, parts: Sequence[object]) -> Entry:
    """Read a message's content: strings and content blocks."""
    texts: list[str] = []
    calls: list[str] = []
    results: list[Record] = []
    media: list[Record] = []
    has_reasoning = False
    for part in parts:
        record = fields(part)
        match kind_of(part):
            case Part.TEXT:
                texts.append(part if isinstance(part, str) else record["text"])
            case Part.RESULT:
                results.append(record)
            case Part.CALL:
                calls.append(_describe_call(record))
            case Part.REASONING:
                has_reasoning = True
            case Part.MEDIA:
                media.append(record)
    said = Entry(speaker, texts=tuple(texts), calls=tuple(calls), has_reasoning=has_reasoning)
    if results:
        said = _with_results(said, results, parts)
        media += [inner for result in results for inner in entries(result.get("content")) if _is_image(inner)]
    return _with_media(said, media) if media else said


def _with_results(said: Entry, results: Sequence[Record], parts: Sequence[object]) -> Entry:
    holds_nothing_else = all(kind_of(part) in (Part.RESULT, Part.CACHE_POINT) for part in parts)
    texts = tuple("\n".join(result_texts(result)) for result in results)
    return evolve(said, results=texts, speaker=Speaker.TOOL if holds_nothing_else else said.speaker)


def _with_media(said: Entry, media: Sequence[object]) -> Entry:
    types = [text_of(fields(part).get("type")) for part in media]
    server_calls = sum(one in _SERVER_CALL_TYPES for one in types)
    server_results = sum(one.endswith("_tool_result") for one in types)
    is_the_models = said.speaker is Speaker.ASSISTANT  # A `name` there is that of a server's tool.
    return evolve(
        said,
        has_image=any(map(_is_image, media)),
        has_media=True,
        server_calls=server_calls - server_results,
        has_compaction="compaction" in types,
        file_names=() if is_the_models else _file_names(media),
    )


def kind_of(part: object) -> Part:
    if isinstance(part, str):
        return Part.TEXT
    record = fields(part)
    if is_result(record):
        return Part.RESULT
    if is_reasoning(record):
        return Part.REASONING
    if isinstance(record.get("text"), str):
        return Part.TEXT
    if record.get("type") == "tool_use" or any(map(record.get, _CALL_PARTS)):
        return Part.CALL
    return Part.CACHE_POINT if "cachePoint" in record else Part.MEDIA


def calls_beside_content(record: Record) -> list[object]:
    """A Chat Completions message's calls. In the Responses API, a call is an item of its own."""
    calls = list(entries(record.get("tool_calls")))
    if record.get("function_call"):
        calls.append(record["function_call"])
    if items.is_call(record):
        calls.append(record)
    return calls


def speaker_in(record: Record) -> Speaker:
    if (role := record.get("role")) and isinstance(role, str):
        return SPEAKERS.get(role, Speaker.ASSISTANT)
    if "parts" in record:  # Gemini's default
        return Speaker.USER
    if items.is_result(record):
        return Speaker.TOOL
    return Speaker.SYSTEM if items.is_setting(record) else Speaker.ASSISTANT


def parts_of(record: Record) -> Sequence[Any]:
    content = record.get("content") or record.get("parts")
    return [content] if isinstance(content, str) else entries(content)


def is_result(part: Record) -> bool:
    return part.get("type") == "tool_result" or any(map(part.get, _RESULT_PARTS))


def is_compaction(part: object) -> bool:
    return fields(part).get("type") == "compaction"


def data_text(data: object) -> str:
    """What a tool gave as Gemini's `response` or Bedrock's `json`, which can be any JSON."""
    if len(record := fields(data)) == 1 and isinstance(only := next(iter(record.values())), str):
        return only
    with suppress(ValueError, RecursionError):
        return json.dumps(data, ensure_ascii=False, skipkeys=True, default=str)
    return ""


def name_and_arguments(call: object) -> tuple[str, object]:
    record = fields(call)
    for wrapper in ("function", "custom", *_CALL_PARTS):
        if record.get(wrapper):
            record = fields(record[wrapper])
            break
    arguments = record.get("arguments") or record.get("input") or record.get("args") or record.get("code") or ""
    return text_of(record.get("name") or record.get("type")), arguments


def _describe_call(call: object) -> str:
    """A tool call as `name(arguments)`."""
    name, arguments = name_and_arguments(call)
    return f"{name}({arguments})"


def _file_names(media: Sequence[object]) -> tuple[str, ...]:
    return tuple(name[:_MOST_NAME_CHARS] for name in map(_file_name, media) if name)


def _file_name(part: object) -> str:
    """The name of an image or a file, or the end of its address. The APIs put it in the block, or one level down."""
    holders = [fields(part), *map(fields, fields(part).values())]
    for name in (text_of(holder.get(key)) for holder in holders for key in _FILE_NAMES):
        if name:
            return name
    for address in (text_of(holder.get(key)) for holder in holders for key in _FILE_ADDRESSES):
        if address and not address.startswith("data:"):
            return address.partition("?")[0].rpartition("/")[2]  # A query can hold a key.
    return ""


def is_reasoning(part: Record) -> bool:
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


def result_texts(value: object, depth: int = RESULT_DEPTH) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth:
        for inner in entries(value):
            yield from result_texts(inner, depth - 1)
        record = fields(value)
        for name in filter(record.get, RESULT_FIELDS):
            is_data = name in ("response", "json")
            yield from [data_text(record[name])] if is_data else result_texts(record[name], depth - 1)
