"""Put a Responses or Messages request in the form of Chat Completions, which alone takes Ollama's probe.

It follows what Ollama itself makes of those two APIs, so that the same text is rendered. See ADR 0029.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from routefit_core.wire.encoding import encodable
from routefit_core.wire.messages import (
    Part,
    Speaker,
    calls_beside_content,
    kind_of,
    name_and_arguments,
    parts_of,
    read_entry,
    result_texts,
    speaker_in,
)
from routefit_core.wire.prompts import Prompt, system_entries, text_bytes, utf8_bytes
from routefit_core.wire.shapes import Record, dig, entries, fields, text_of

Message = dict[str, Any]
_SLACK_SHARE = 20  # A twentieth is also what the default threshold keeps free.
_FILLER = " the"  # One token, of the usual size
_EFFORT_FOR_THINKING = {"enabled": "medium", "disabled": "none"}


def as_chat(prompt: Prompt) -> dict[str, Any]:
    messages: list[Message] = [{"role": "system", "content": one.text} for one in system_entries(prompt.settings)]
    for item in prompt.messages:
        for message in _messages_of(item):
            if messages and _continues(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
    _add_slack(messages, prompt)
    given = prompt.given
    effort = _EFFORT_FOR_THINKING.get(text_of(dig(given, "thinking", "type")))
    effort = effort or dig(given, "reasoning", "effort") or dig(given, "output_config", "effort")
    tools = list(map(_tool, entries(given.get("tools"))))
    return _without_empty({"messages": messages, "tools": tools, "reasoning_effort": effort})


def _add_slack(messages: list[Message], prompt: Prompt) -> None:
    """Ollama may word calls and reasoning otherwise in the real call. So a probe with any is made a little longer."""
    if any(message.get("tool_calls") or message.get("reasoning") for message in messages):
        thoughts = "".join(message.get("reasoning", "") for message in messages)
        slack_bytes = (text_bytes(prompt.entries) + utf8_bytes(thoughts)) // _SLACK_SHARE
        first_text = next((message for message in messages if isinstance(message["content"], str)), {"content": ""})
        first_text["content"] += _FILLER * (slack_bytes // len(_FILLER))


def _messages_of(item: object) -> Iterator[Message]:
    record = {"role": "user", "content": item} if isinstance(item, str) else fields(item)
    if speaker_in(record) is Speaker.TOOL:
        yield _result(record)
        return
    parts = parts_of(record) if record.get("role") else ()
    yield from (_result(fields(part)) for part in parts if kind_of(part) is Part.RESULT)
    calls = [*(part for part in parts if kind_of(part) is Part.CALL), *calls_beside_content(record)]
    # Ollama hands out its reasoning as `encrypted_content`, although it is plain text.
    thoughts = [record.get("encrypted_content"), *(dig(part, "thinking") for part in parts)]
    said = {
        "content": _content("".join(read_entry(item).texts), parts),
        "reasoning": "".join(map(text_of, thoughts)),
        "tool_calls": list(map(_call, calls)),
    }
    if any(said.values()):
        yield {"role": record.get("role") or "assistant", "content": ""} | _without_empty(said)


def _continues(earlier: Message, later: Message) -> bool:
    """In the Responses API, an answer's reasoning, its text and each of its calls are items of their own."""
    is_one_answer = earlier["role"] == later["role"] == "assistant"
    return is_one_answer and not later.get("reasoning") and not (earlier["content"] and later["content"])


def _joined(earlier: Message, later: Message) -> Message:
    calls = [*earlier.get("tool_calls", ()), *later.get("tool_calls", ())]
    return earlier | _without_empty({"content": later["content"], "tool_calls": calls})


def _result(record: Record) -> Message:
    parts = [*entries(record.get("content")), *entries(record.get("output"))]
    call_id = record.get("tool_use_id") or record.get("call_id")
    return {"role": "tool", "content": _content("".join(result_texts(record)), parts), "tool_call_id": call_id}


def _content(text: str, parts: Any) -> object:
    images = [{"type": "image_url", "image_url": {"url": url}} for url in map(_image_url, parts) if url]
    return [{"type": "text", "text": text}, *images] if images else text


def _image_url(part: object) -> str:
    if dig(part, "type") == "image" and (data := text_of(dig(part, "source", "data"))):
        return f"data:{dig(part, 'source', 'media_type')};base64,{data}"
    return text_of(dig(part, "image_url"))


def _call(call: object) -> Message:
    name, arguments = name_and_arguments(call)
    if not text_of(arguments).startswith("{"):  # Ollama takes only a JSON object, as text.
        members = fields(arguments) or _without_empty({"input": arguments})
        arguments = msgspec.json.encode(members, enc_hook=encodable).decode()
    call_id = dig(call, "call_id") or dig(call, "id")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool(tool: object) -> Message:
    record = fields(tool)
    schema = record.get("parameters") or record.get("input_schema")
    function = {"name": record.get("name"), "description": record.get("description"), "parameters": schema}
    return {"type": "function", "function": function}


def _without_empty(members: Message) -> Message:
    return {name: value for name, value in members.items() if value}
