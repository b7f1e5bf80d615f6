"""Each API's rules for a summary request: it must be valid, keep its cache, and do nothing else. See ADR 0028."""

import re
from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from routefit_core.routes import Route
from routefit_core.wire import items
from routefit_core.wire.editing import has_bare_blocks, unbound
from routefit_core.wire.messages import Speaker
from routefit_core.wire.prompts import OUTPUT_HOLDERS, Line, Prompt, read_settings
from routefit_core.wire.shapes import Record, dig, entries, fields, sent_fields, text_of


@frozen
class Api:
    """Where an API takes its output limit and its choice of tools, and the choice that bans them all."""

    output_path: tuple[str, ...]
    choice_path: tuple[str, ...] = ("tool_choice",)
    ban: object = None


CHAT = Api(("max_tokens",), ban="none")
OPENAI_CHAT = Api(("max_completion_tokens",), ban="none")
RESPONSES = Api(("max_output_tokens",), ban="none")
MESSAGES = Api(("max_tokens",), ban={"type": "none"})
GEMINI = Api(("config", "max_output_tokens"), ("config", "tool_config"), {"function_calling_config": {"mode": "NONE"}})
GEMINI_REST = Api(("generationConfig", "maxOutputTokens"), ("toolConfig",), {"functionCallingConfig": {"mode": "NONE"}})
BEDROCK = Api(("inferenceConfig", "maxTokens"), ("toolConfig", "toolChoice"))
OLLAMA = Api(("options", "num_predict"))

_FORCING = frozenset({
    "response_format", "output_format", "format", "stop", "stop_sequences", "n", "stream", "prediction", "audio",
    "modalities", "structured_outputs", "guided_json", "guided_choice", "guided_regex", "guided_grammar", "grammar",
    "json_schema", "response_schema", "response_json_schema", "response_mime_type", "responseSchema",
    "responseJsonSchema", "responseMimeType", "stopSequences", "candidate_count", "candidateCount",
    "response_modalities", "responseModalities", "textFormat",
})  # fmt: skip
"""Settings that would keep the answer from being one plain text, or would end it early."""
_ACTING = frozenset({
    "conversation", "conversation_id", "thread", "background", "background_options", "truncation",
    "web_search_options", "search_parameters", "enable_search", "plugins", "transforms",
})  # fmt: skip
"""Settings with which the server stores the exchange, starts a job, searches, or cuts the prompt."""
_FOR_THE_HOSTS_PROMPT = frozenset({
    "tools", "functions", "function_call", "tool_choice", "parallel_tool_calls", "toolConfig", "tool_config",
    "mcp_servers", "container", "system", "instructions", "system_instruction", "systemInstruction", "documents",
    "previous_response_id", "prompt", "cached_content", "cachedContent", "cache_control", "context_management",
    "previous_message_id",
})  # fmt: skip
"""Settings that a piece of transcript has no use for."""
_HOLDERS = OUTPUT_HOLDERS | {"text", "output_config", "outputConfig", "extra_body", "model_kwargs"}
_SERVER_TOOLS = ("mcp_servers", "native_tools", "builtin_tools", "prompt")  # A stored prompt can have tools.
_CLIENT_TOOLS = ("function", "custom", "namespace", "bash_", "text_editor_", "computer", "memory_", "apply_patch")
_TOOL_SEARCH = "tool_search"  # The server runs it, but it only finds the host's own tools, which may be deferred.
_ANTHROPIC_TOOL_TYPE = re.compile(r"_\d{8}$|toolset")
_LANGCHAIN_BEDROCK = "aws"
_GEMINI_FUNCTIONS = {"function_declarations", "functionDeclarations"}


def for_summary(prompt: Prompt, route: Route, output_tokens: int | None, *, is_piece: bool) -> Prompt:
    """Give a summary's prompt its settings. All that the cache depends on stays as it is, wherever that is safe."""
    api = _api_of(prompt, route)
    request = plain_settings(prompt.given, is_piece=is_piece)
    if not is_piece:
        request = _without_tool_use(request, api, prompt.messages)
    if output_tokens and read_settings(request).output_tokens is None:
        request = _with_setting(request, api.output_path, output_tokens)
    plain = evolve(prompt, given=request, settings=read_settings(request), output_tokens=None)
    return plain.with_output(output_tokens) if output_tokens else plain


def plain_settings(request: Record, *, is_piece: bool, can_ban: bool = True) -> dict[str, Any]:
    """Copy a request without the settings that no summary may have, at any depth.

    Unless the caller `can_ban` the tools that run by themselves, those go too.
    """
    dropped = (_FORCING | _ACTING | _FOR_THE_HOSTS_PROMPT) if is_piece else (_FORCING | _ACTING)
    kept = {name: value for name, value in request.items() if name not in dropped}
    for name in ("plugins", "transforms"):  # OpenRouter cuts a prompt unless one of these turns that off.
        if isinstance(request.get(name), list):
            kept[name] = [one for one in request[name] if dig(one, "enabled") is False]
    if not can_ban:
        kept = _without_server_tools(kept)
    for name in _HOLDERS.intersection(kept):
        inner = sent_fields(kept[name])
        plain = plain_settings(inner, is_piece=is_piece, can_ban=can_ban and name != "extra_body")
        if plain != inner:
            kept[name] = plain
    return kept


def _without_server_tools(settings: Record) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if name not in _SERVER_TOOLS}
    if any(map(runs_by_itself, entries(kept.get("tools")))):
        kept["tools"] = [tool for tool in kept["tools"] if not runs_by_itself(tool)]
    return kept


def is_safe_to_ask(prompt: Prompt, route: Route) -> bool:
    """Say whether a route can take this summary request. If not, it is asked about a plain transcript."""
    records = [fields(message) for message in prompt.messages]
    answers = [position for position, entry in enumerate(prompt.entries) if entry.speaker is Speaker.ASSISTANT]
    since = max(answers, default=-1) + 1
    if any(map(items.may_act, records[since:])):
        return False
    if any(items.type_of(record) == items.CONFIGURATION and record.get("text") for record in records):
        return False  # It may force a schema on the answer.
    # Bedrock merges a user's turns, and only Claude takes text in the turn of a tool's result.
    is_bedrock = _api_of(prompt, route) is BEDROCK or route.provider == _LANGCHAIN_BEDROCK
    follows_a_result = any(entry.results for entry in prompt.entries[since:])
    return not (is_bedrock and follows_a_result and "claude" not in route.model)


def without_thinking(prompt: Prompt) -> Prompt:
    """Claude refuses its earlier thinking in a request whose tools or instructions have changed."""
    return prompt.with_lines(without_thinking_and_citations(prompt.lines))


def without_thinking_and_citations(lines: Sequence[Line]) -> list[Line]:
    return [(at, kept) for at, message in lines if (kept := unbound(message)) is not None]


def runs_by_itself(tool: object) -> bool:
    """Say whether the server, or the SDK, would run this tool with no word from the host."""
    record = fields(tool)
    if kind := text_of(record.get("type")):
        return not kind.startswith((*_CLIENT_TOOLS, _TOOL_SEARCH))
    is_functions = bool(given := sent_fields(tool)) and given.keys() <= _GEMINI_FUNCTIONS
    is_declaration = is_functions or not {"name", "toolSpec", "cachePoint"}.isdisjoint(record)
    return callable(tool) or (bool(record) and not is_declaration)


def _api_of(prompt: Prompt, route: Route) -> Api:
    request = prompt.given
    if prompt.key == "contents":
        is_rest = not {"generationConfig", "systemInstruction", "tools"}.isdisjoint(request)
        return GEMINI_REST if is_rest else GEMINI
    if prompt.key == "input":
        return RESPONSES
    if any(map(has_bare_blocks, prompt.messages[:1])):
        return BEDROCK
    if not {"options", "keep_alive", "think"}.isdisjoint(request) or any(map(callable, entries(request.get("tools")))):
        return OLLAMA
    if request.get("mcp_servers") or any(map(_is_anthropic_tool, entries(request.get("tools")))):
        return MESSAGES
    return OPENAI_CHAT if route.provider in ("openai", "azure") else CHAT


def _is_anthropic_tool(tool: object) -> bool:
    record = fields(tool)
    is_named = "name" in record and "function" not in record
    return is_named or bool(_ANTHROPIC_TOOL_TYPE.search(text_of(record.get("type"))))


def _without_tool_use(request: dict[str, Any], api: Api, messages: Sequence[object]) -> dict[str, Any]:
    """Nobody runs a call of the host's own tools, so those need a ban only in the place of a choice that forces one."""
    tools_path = (*api.choice_path[:-1], "tools")
    tools = entries(dig(request, *tools_path))
    may_run = _may_run_a_tool(request, tools, messages)
    if may_run and api in (GEMINI, GEMINI_REST, BEDROCK):  # They have no ban on the server's own tools.
        functions = [tool for tool in tools if callable(tool) or not runs_by_itself(tool)]
        request = _with_setting(request, tools_path, functions or None)
        if not functions:
            return _with_setting(request, api.choice_path[:1] if api is BEDROCK else api.choice_path, None)
        if api is GEMINI:  # Its SDK would run a call that came in spite of the ban.
            request = _with_setting(request, ("config", "automatic_function_calling"), {"disable": True})
    if forces_a_call(request.get("function_call")):
        request = _with_setting(request, ("function_call",), "none")
    if (may_run and api.ban) or forces_a_call(dig(request, *api.choice_path)):
        return _with_setting(request, api.choice_path, api.ban)
    return request


def _may_run_a_tool(request: Record, tools: Sequence[object], messages: Sequence[object]) -> bool:
    """A message can add tools too, and so may any item that changes the settings."""
    records = [fields(message) for message in messages]
    added = [tool for record in records for tool in entries(record.get("tools"))]
    added += [dig(block, "tool", "definition") for record in records for block in entries(record.get("content"))]
    has_settings = any(map(request.get, _SERVER_TOOLS)) or any(map(items.is_setting, records))
    return has_settings or any(map(runs_by_itself, [*tools, *added]))


def forces_a_call(choice: object) -> bool:
    record = fields(choice)
    inner = fields(record.get("function_calling_config") or record.get("functionCallingConfig"))
    mode = inner.get("mode") or record.get("mode") or dig(record, "allowed_tools", "mode") or record.get("type")
    if mode := text_of(mode or choice):
        return mode.lower() not in ("auto", "none", "validated")
    return not {"any", "tool", "name"}.isdisjoint(record)


def _with_setting(holder: object, path: Sequence[str], value: object) -> dict[str, Any]:
    """Copy some settings, with this value at the end of the path. `None` removes the setting."""
    name = path[0]
    record = fields(holder)
    new = {name: _with_setting(record.get(name), path[1:], value) if path[1:] else value}
    return sent_fields({**record, **new})
