"""Tell Ollama from other servers, and ask it whether a request fits. ADR 0029 has the rules."""

import json
from collections.abc import Iterator
from typing import Any

import xxhash

from routefit_core.routes import Route
from routefit_core.wire.editing import user_message
from routefit_core.wire.messages import Entry
from routefit_core.wire.prompts import Prompt, system_entries
from routefit_core.wire.shapes import Record, dig, entries, fields, text_of

PROBE_FLAG = {"_debug_render_only": True}
"""With this in its body, Ollama returns the prompt that it would evaluate, and evaluates nothing."""


def is_ollama(route: Route) -> bool:
    return "ollama" in route.provider or ":11434" in (route.endpoint or "")


def is_hosted(route: Route) -> bool:
    """Ollama's cloud models are passed through to a server that refuses, and that would charge for a probe."""
    return route.model.endswith((":cloud", "-cloud")) or "//ollama.com" in (route.endpoint or "")


def shows_ollama(record: Record) -> bool:
    """Say whether a response, an event or a framework's metadata has the marks of Ollama's two APIs."""
    return record.get("system_fingerprint") == "fp_ollama" or "done_reason" in record


def probe_of(prompt: Prompt) -> Prompt:
    """Put a tiny exchange before the oldest message. Ollama drops the oldest first, so it stays only if all fits."""
    asking = user_message(_mark(prompt), prompt.messages, prompt.key)
    lines, head = prompt.lines, prompt.head_length
    exchange = [(None, asking), (None, {"role": "assistant", "content": "."})]
    return prompt.with_lines([*lines[:head], *exchange, *lines[head:]]).with_output(1)


def read_probe(prompt: Prompt, response: object) -> bool | None:
    """Say whether the prompt fits. `None` means that the server did not understand."""
    rendered = text_of(dig(response, "_debug_info", "rendered_template"))
    return _mark(prompt) in rendered if rendered else None


def as_chat(prompt: Prompt) -> dict[str, Any]:
    """A Responses or Messages request in the form of Chat Completions, since only that takes the probe."""
    said = [*system_entries(prompt.settings), *prompt.entries]
    tools = [
        {"name": tool.get("name"), "description": tool.get("description")}
        | {"parameters": tool.get("parameters") or tool.get("input_schema")}
        for tool in map(fields, entries(prompt.given.get("tools")))
    ]
    declared = {"tools": [{"type": "function", "function": tool} for tool in tools]} if tools else {}
    return {"messages": [message for entry in said for message in _chat_messages(entry)], **declared}


def _chat_messages(entry: Entry) -> Iterator[dict[str, str]]:
    yield from ({"role": "tool", "content": result} for result in entry.results)
    # A template wraps each call in about this much.
    calls = [f"<tool_call>{json.dumps({'name': '', 'arguments': call})}</tool_call>" for call in entry.calls]
    if entry.texts or calls:
        yield {"role": entry.speaker.value, "content": "\n".join([*entry.texts, *calls])}


def _mark(prompt: Prompt) -> str:
    """It depends on the newest message, so that no conversation holds it by chance, or by quoting an earlier one."""
    newest = f"{len(prompt.messages)}{prompt.entry(-1).text}"
    return "q" + xxhash.xxh3_64_hexdigest(newest.encode(errors="replace"))[:7]
