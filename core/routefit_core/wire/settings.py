"""Which of a request's settings matter to routing."""

from collections.abc import Mapping
from typing import Any

from routefit_core.checks import is_count
from routefit_core.wire.prompts import Settings
from routefit_core.wire.shapes import dig, entries, fields

OUTPUT_KEYS = frozenset({
    "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict",
    "maxOutputTokens", "maxTokens",
})  # fmt: skip
_OUTPUT_HOLDERS = frozenset({"config", "generation_config", "generationConfig", "inferenceConfig", "options"})
# Besides the messages, these settings put text in the prompt or change the room for it.
_PROMPTING = frozenset({
    "system", "instructions", "system_instruction", "systemInstruction", "tools", "functions", "tool_choice",
    "function_call", "tool_config", "toolConfig", "mcp_servers", "documents", "response_format", "text", "format",
    "output_config", "output_format", "thinking", "think", "reasoning", "reasoning_effort", "chat_template_kwargs",
    "config", "options", "extra_body", "betas", "num_ctx",
})  # fmt: skip
# With these the server adds to the prompt, or takes from it, out of our sight.
_STATEFUL = frozenset({
    "previous_response_id", "previous_message_id", "conversation", "prompt", "context", "context_management",
    "cached_content", "cachedContent", "truncation", "truncate", "truncate_prompt_tokens", "transforms", "plugins",
    "conversation_id", "web_search_options", "search_parameters", "enable_search",
})  # fmt: skip
_RELEVANT = _PROMPTING | _STATEFUL | OUTPUT_KEYS | _OUTPUT_HOLDERS | {"extra_headers"}
_COMMON_WORDS = ("prompt", "context", "config", "options", "text", "format", "tools")
_FORCING = frozenset({
    "response_format", "output_format", "format", "function_call", "stop", "stop_sequences", "n", "stream",
    "stream_options", "prediction", "audio", "modalities", "structured_outputs", "guided_json", "guided_choice",
    "guided_regex", "guided_grammar", "grammar", "json_schema", "response_schema", "response_json_schema",
    "response_mime_type", "responseSchema", "responseMimeType", "stopSequences", "toolChoice", "tool_config",
})  # fmt: skip
_TOOL_SETTINGS = frozenset({"tools", "functions", "tool_choice", "parallel_tool_calls", "toolConfig", "mcp_servers"})
_SETTING_HOLDERS = _OUTPUT_HOLDERS | {"text", "output_config", "extra_body", "toolConfig"}
_NONE_SET = Settings()


def read_settings(request: Mapping[str, Any]) -> Settings:
    """Read a request's keyword arguments.

    >>> read_settings({"max_tokens": 9, "previous_response_id": "r", "temperature": 1})
    Settings(output_tokens=9, leaves_evidence=False)
    """
    if _RELEVANT.isdisjoint(request):
        return _NONE_SET
    prompting = {key: request[key] for key in _PROMPTING.intersection(request) if request[key]}
    if beta := dig(request.get("extra_headers"), "anthropic-beta"):  # It can widen the window.
        prompting["beta"] = beta
    holders = [request, *(fields(request[name]) for name in _OUTPUT_HOLDERS.intersection(request))]
    asked = [holder[key] for holder in holders for key in OUTPUT_KEYS.intersection(holder)]
    amounts = [tokens for tokens in asked if is_count(tokens) or tokens == 0]  # None at all only warms a cache.
    return Settings(prompting, min(amounts, default=None), not _is_stateful(request))


def with_output(request: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """Copy a request, with this much output wherever it asks for some.

    >>> with_output({"max_tokens": 900, "options": {"num_predict": 900}}, 50)
    {'max_tokens': 50, 'options': {'num_predict': 50}}
    """

    def changes(holder: Mapping[str, Any]) -> dict[str, Any]:
        return {key: tokens for key in OUTPUT_KEYS.intersection(holder) if is_count(holder[key])}

    holders = {name: fields(request[name]) for name in _OUTPUT_HOLDERS.intersection(request)}
    inner = {name: {**holder, **changes(holder)} for name, holder in holders.items() if changes(holder)}
    return {**request, **changes(request), **inner}


def for_plain_text(request: Mapping[str, Any], *, with_tools: bool) -> dict[str, Any]:
    """Copy a request without what would force a tool call or a schema on its answer, or end it early."""
    dropped = _FORCING if with_tools else _FORCING | _TOOL_SETTINGS
    choice = request.get("tool_choice")
    if choice not in ("auto", "none") and dig(choice, "type") not in ("auto", "none"):
        dropped |= {"tool_choice"}
    kept = {name: value for name, value in request.items() if name not in dropped}
    for name in _SETTING_HOLDERS.intersection(kept):
        inner = {key: value for key, value in fields(kept[name]).items() if value is not None}
        if (plain := for_plain_text(inner, with_tools=with_tools)) != inner:
            kept[name] = plain
    return kept


def under_api_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pick from a framework's settings those that `read_settings` knows, and drop the provider's prefix from each.

    >>> under_api_names({"openai_truncation": "auto", "seed": 1})
    {'truncation': 'auto'}
    """
    picked = {}
    for name, value in settings.items():
        if value is not None:
            key = name if name in _RELEVANT else name.partition("_")[2]
            if key in _RELEVANT and (key == name or key not in _COMMON_WORDS):
                picked[key] = value
    return picked


def _is_stateful(request: Mapping[str, Any]) -> bool:
    for settings in (request, fields(request.get("extra_body")), fields(request.get("config"))):
        for key in _STATEFUL.intersection(settings):
            value = settings[key]
            if key == "plugins":
                value = any(dig(plugin, "id") in ("context-compression", "web") for plugin in entries(value))
            if (value and value != "disabled") or (key == "web_search_options" and value == {}):
                return True
    return False
