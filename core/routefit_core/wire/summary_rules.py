"""Each API's rules for a summary request: it must be valid, keep its cache, and do nothing else. See ADR 0028."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from routefit_core.routes import Route
from routefit_core.wire.editing import has_bare_blocks
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.settings import OUTPUT_HOLDERS, read_settings
from routefit_core.wire.shapes import dig, entries, fields, text_of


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
})  # fmt: skip
"""Settings that would keep the answer from being one plain text, or would end it early."""
_ACTING = frozenset({
    "conversation", "conversation_id", "background", "truncation", "web_search_options", "search_parameters",
    "enable_search", "plugins", "transforms",
})  # fmt: skip
"""Settings with which the server stores the exchange, starts a job, searches, or cuts the prompt."""
_FOR_THE_HOSTS_PROMPT = frozenset({
    "tools", "functions", "function_call", "tool_choice", "parallel_tool_calls", "toolConfig", "tool_config",
    "mcp_servers", "container", "system", "instructions", "system_instruction", "systemInstruction", "documents",
    "previous_response_id", "prompt", "cached_content", "cachedContent", "cache_control", "context_management",
})  # fmt: skip
"""Settings that a piece of transcript has no use for."""
_HOLDERS = OUTPUT_HOLDERS | {"text", "output_config", "extra_body"}
_CLIENT_TOOLS = ("function", "custom", "namespace", "bash_", "text_editor_", "computer", "memory_", "apply_patch")
_GEMINI_FUNCTIONS = ("function_declarations", "functionDeclarations")


def for_summary(prompt: Prompt, route: Route, output_tokens: int | None, *, is_piece: bool) -> Prompt:
    """Give a summary's prompt its settings. All that the cache depends on stays as it is, wherever that is safe."""
    api = _api_of(prompt, route)
    request = plain_settings(prompt.given, is_piece=is_piece)
    if not is_piece:
        request = _without_tool_use(request, api)
    if output_tokens and read_settings(request).output_tokens is None:
        request = _with_setting(request, api.output_path, output_tokens)
    plain = evolve(prompt, given=request, settings=read_settings(request), output_tokens=None)
    return plain.with_output(output_tokens) if output_tokens else plain


def plain_settings(request: Mapping[str, Any], *, is_piece: bool) -> dict[str, Any]:
    """Copy a request without the settings that no summary may have, at any depth."""
    dropped = _FORCING | _ACTING | (_FOR_THE_HOSTS_PROMPT if is_piece else frozenset())
    kept = {name: value for name, value in request.items() if name not in dropped}
    for name in _HOLDERS.intersection(kept):
        inner = {key: value for key, value in fields(kept[name]).items() if value is not None}
        if (plain := plain_settings(inner, is_piece=is_piece)) != inner:
            kept[name] = plain
    return kept


def runs_by_itself(tool: object) -> bool:
    """Say whether the server, or the SDK, would run this tool with no word from the host."""
    record = fields(tool)
    if kind := text_of(record.get("type")):
        return not kind.startswith(_CLIENT_TOOLS)
    is_declaration = not {"name", "toolSpec", "cachePoint"}.isdisjoint(record) or _is_functions(record)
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
    if not {"options", "keep_alive", "think"}.isdisjoint(request):
        return OLLAMA
    tools = [fields(tool) for tool in entries(request.get("tools"))]
    if request.get("mcp_servers") or any("name" in tool and "function" not in tool for tool in tools):
        return MESSAGES
    return OPENAI_CHAT if route.provider in ("openai", "azure") else CHAT


def _without_tool_use(request: dict[str, Any], api: Api) -> dict[str, Any]:
    """Nobody runs a call of the host's own tools, so those need a ban only in the place of a choice that forces one."""
    tools_path = (*api.choice_path[:-1], "tools")
    tools = entries(dig(request, *tools_path))
    may_run = request.get("mcp_servers") or any(map(runs_by_itself, tools))
    if api in (GEMINI, GEMINI_REST) and may_run:  # Its ban covers functions only.
        functions = [tool for tool in tools if callable(tool) or _is_functions(fields(tool))]
        request = _with_setting(request, tools_path, functions or None)
        if not functions:
            return _with_setting(request, api.choice_path, None)
    if _forces_a_call(request.get("function_call")):
        request = _with_setting(request, ("function_call",), "none")
    if (may_run and api.ban) or _forces_a_call(dig(request, *api.choice_path)):
        return _with_setting(request, api.choice_path, api.ban)
    return request


def _is_functions(tool: Mapping[str, Any]) -> bool:
    given = [name for name, value in tool.items() if value is not None]
    return bool(given) and all(name in _GEMINI_FUNCTIONS for name in given)


def _forces_a_call(choice: object) -> bool:
    record = fields(choice)
    inner = fields(record.get("function_calling_config") or record.get("functionCallingConfig"))
    mode = inner.get("mode") or record.get("mode") or dig(record, "allowed_tools", "mode") or record.get("type")
    if mode := text_of(mode or choice):
        return mode.lower() not in ("auto", "none", "validated")
    return not {"any", "tool", "name"}.isdisjoint(record)


def _with_setting(holder: object, path: Sequence[str], value: object) -> dict[str, Any]:
    """Copy some settings, with this value at the end of the path. `None` removes the setting."""
    name, record = path[0], fields(holder)
    new = {name: _with_setting(record.get(name), path[1:], value) if path[1:] else value}
    return {key: held for key, held in {**record, **new}.items() if held is not None}
