"""LangChain's models, requests and responses in the core's terms."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain.agents.middleware import ModelFallbackMiddleware, ModelRequest, ModelResponse
from langchain.agents.structured_output import AutoStrategy, OutputToolBinding, ToolStrategy
from langchain.chat_models import init_chat_model
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from routefit_core import Request, Route
from routefit_core.errors import is_count
from routefit_core.routes import UNNAMED
from routefit_core.routing import Send, Summarise
from routefit_core.wire.frames import FROM_A_TOOL
from routefit_core.wire.messages import read_entry
from routefit_core.wire.ollama import shows_ollama
from routefit_core.wire.prompts import OUTPUT_KEYS, Prompt, read_request, under_api_names, with_output
from routefit_core.wire.replies import Answer, stop_in
from routefit_core.wire.shapes import dig, entries, fields
from routefit_core.wire.summary_rules import forces_a_call, plain_settings, runs_by_itself, without_thinking
from routefit_core.wire.usage import ran_on_server, with_cached

_ROLES = {"human": "user", "ai": "assistant", "HumanMessageChunk": "user", "AIMessageChunk": "assistant"}
_NEW = {"user": HumanMessage, "assistant": AIMessage}
_NAMES = ("deployment_name", "model_name", "model", "model_id")
_ENDPOINTS = (
    "azure_endpoint",
    "openai_api_base",
    "anthropic_api_url",
    "base_url",
    "api_base",
    "endpoint_url",
    "endpoint",
)


def route_of(model: Any) -> Route:
    """The route that `RouteFitMiddleware` knows a chat model by. Use it as the key when declaring a capacity."""
    model = init_chat_model(model) if isinstance(model, str) else model
    own = settings_of(model)
    provider = type(innermost(model)).__module__.partition(".")[0].removeprefix("langchain_")
    name = next(iter(names_in(own)), UNNAMED)
    stated = next((own[key] for key in _ENDPOINTS if own.get(key)), None)
    return Route(provider, name, getattr(own.get("root_client"), "base_url", stated))


def settings_of(model: Any) -> dict[str, Any]:
    """A chat model's fields, with whatever `bind` has put over them."""
    if (inner := vars(model).get("bound")) is None:
        return dict(vars(model))
    return {
        **settings_of(inner),
        **model.kwargs,
        **({"model_name": model.kwargs["model"]} if "model" in model.kwargs else {}),
    }


def names_in(own: dict[str, Any]) -> list[str]:
    return [name for key in _NAMES if isinstance(name := own.get(key), str) and name]


def forms_of(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """LangChain's messages as plain data, which is all that the core reads."""
    return [_form(message.__dict__) for message in messages]


def history_prompt(messages: Sequence[Any]) -> Prompt:
    return read_request({"messages": forms_of(messages)}).unwrap()


def messages_of(prompt: Prompt, given: Sequence[Any]) -> list[Any]:
    """Turn a prompt that the core made from the `given` messages back into LangChain's. Most stay the same objects."""
    forms = prompt.given["messages"]
    return [
        _NEW[form["role"]](form["content"])
        if at is None
        else given[at]
        if form is forms[at]
        else _edited(given[at], form)
        for at, form in prompt.lines
    ]


def plain_request(request: ModelRequest[Any], model: Any, forms: Sequence[dict[str, Any]]) -> Request:
    """The request that this model would get, under the names that the APIs use."""
    own = settings_of(model)
    return {
        **under_api_names({**own, **(own.get("model_kwargs") or {}), **request.model_settings}),
        "config": None,  # On a chat model, this is its HTTP client's.
        "system": request.system_message and request.system_message.content,
        "tools": [_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools],
        "tool_choice": request.tool_choice,
        "response_format": getattr(request.response_format, "schema", None),
        "messages": forms,
    }


def request_for(sent: Send | Summarise, given: ModelRequest[Any], model: Any, prompt: Prompt) -> ModelRequest[Any]:
    """Build LangChain's request from the core's `prompt`, which is that of `sent` or of its probe."""
    request = given.override(messages=messages_of(prompt, given.messages))
    if isinstance(sent, Summarise) and _loses_tools(given, model):
        request = given.override(messages=messages_of(without_thinking(prompt), given.messages))
    if model is not given.model:
        request = _for_fallback(request, model)
    if isinstance(sent, Summarise):
        request = _for_summary(request, is_piece=sent.piece is not None, can_ban=sent.route.provider == "openai")
    return _with_output(request, tokens) if (tokens := prompt.output_tokens) else request


def _with_output(request: ModelRequest[Any], tokens: int) -> ModelRequest[Any]:
    """A model's field is not always a keyword of its calls, so each limit is changed where it was set."""
    bound = {key: one for key, one in getattr(request.model, "kwargs", {}).items() if key in {*OUTPUT_KEYS, "options"}}
    call_settings, own = with_output(bound | request.model_settings, tokens), vars(innermost(request.model))
    fields_to_set = sorted(OUTPUT_KEYS.intersection(own), key=lambda name: (not own[name], name))[:1]
    if "num_predict" in own and call_settings.get("options"):  # These take the place of all its fields.
        call_settings["options"] = {**call_settings["options"], "num_predict": tokens}
    if OUTPUT_KEYS.intersection(call_settings):
        fields_to_set = []
    model = _with_fields(request.model, dict.fromkeys(fields_to_set, tokens))
    return request.override(model=model, model_settings=call_settings)


def _for_summary(request: ModelRequest[Any], *, is_piece: bool, can_ban: bool) -> ModelRequest[Any]:
    """Keep the same tools, for the cache, but force no call. Those that the server would run are banned or left out."""
    tools = [tool for tool in request.tools if can_ban or not _runs_by_itself(tool)]
    choice = request.tool_choice
    if forces_a_call(choice) or any(map(_runs_by_itself, tools)):
        choice = "none" if can_ban else None
    return request.override(
        model=_plain_model(request.model, is_piece=is_piece),
        system_message=None if is_piece else request.system_message,
        tools=[] if is_piece else [*tools, *output_tools(request)],
        tool_choice=None if is_piece else choice,
        response_format=None,
        model_settings=plain_settings(request.model_settings, is_piece=is_piece, can_ban=False),
    )


def _plain_model(model: Any, *, is_piece: bool) -> Any:
    """A copy without the settings that no summary may have, whether they are its fields or were bound to it."""
    if "bound" in (own := vars(model)):
        kwargs = plain_settings(model.kwargs, is_piece=is_piece, can_ban=False)
        return model.model_copy(update={"kwargs": kwargs, "bound": _plain_model(model.bound, is_piece=is_piece)})
    plain = plain_settings(own, is_piece=is_piece, can_ban=False) | ({"n": 1} if own.get("n") else {})
    return _with_fields(
        model, {name: plain.get(name) for name, one in own.items() if plain.get(name) is not one and one}
    )


def _runs_by_itself(tool: object) -> bool:
    return not isinstance(tool, BaseTool) and runs_by_itself(tool)


def _loses_tools(request: ModelRequest[Any], model: Any) -> bool:
    own = settings_of(model) | request.model_settings
    return bool(own.get("mcp_servers")) or any(map(_runs_by_itself, [*request.tools, *entries(own.get("tools"))]))


def output_tools(request: ModelRequest[Any]) -> list[dict[str, Any]]:
    """The tools that the agent adds for a structured answer, unless the provider takes the schema itself."""
    strategy = request.response_format
    if isinstance(strategy, AutoStrategy) and not dig(getattr(request.model, "profile", None), "structured_output"):
        strategy = ToolStrategy(strategy.schema)
    specs = strategy.schema_specs if isinstance(strategy, ToolStrategy) else []
    return [convert_to_openai_tool(OutputToolBinding.from_schema_spec(spec).tool) for spec in specs]


def innermost(model: Any) -> Any:
    return innermost(model.bound) if "bound" in vars(model) else model


def _with_fields(model: Any, changes: dict[str, Any]) -> Any:
    if changes and "bound" in vars(model):
        changes = {"bound": _with_fields(model.bound, changes)}
    return model.model_copy(update=changes) if changes else model


def _for_fallback(request: ModelRequest[Any], model: Any) -> Any:
    """Have the framework's fallback prepare the request, since it knows which cache settings a provider refuses.

    It has no public way to do only that. So the first call fails on purpose, and the second hands back its request.
    """

    def take_the_second(offered: ModelRequest[Any]) -> Any:
        if offered is request:
            raise LookupError
        return offered

    return ModelFallbackMiddleware(model).wrap_model_call(request, take_the_second)


def _edited(message: Any, form: Mapping[str, Any]) -> Any:
    calls = {"tool_calls": form.get("tool_calls", [])} if isinstance(message, AIMessage) else {}
    return message.model_copy(update={"content": form["content"], **calls})


def _tool(tool: BaseTool) -> object:
    schema = tool.args_schema
    arguments = getattr(schema, "model_fields", None)
    return (
        tool.name,
        tool.description,
        schema if arguments is None else [(name, one.description) for name, one in arguments.items()],
    )


def _form(own: dict[str, Any]) -> dict[str, Any]:
    item = {"role": _ROLES.get(own["type"]) or own.get("role", own["type"]), "content": own["content"]}
    if own.get("tool_calls"):
        item["tool_calls"] = own["tool_calls"]
    if extra := own["additional_kwargs"]:
        item["reasoning"] = extra.get("reasoning_content") or extra.get("reasoning")
        # Summaries and notices have the user's role, but nobody typed them.
        item["checkpoint"] = "lc_source" in extra or FROM_A_TOOL in extra
    return item


def read_answer(response: ModelResponse[Any], is_sum: bool) -> Answer:
    """The framework's count includes the cache."""
    message = next((one for one in response.result if isinstance(one, AIMessage)), None)
    if message is None:
        return Answer()
    raw, usage = message.response_metadata, fields(message.usage_metadata)
    is_sum = is_sum or len(entries(dig(raw, "usage", "iterations"))) > 1 or ran_on_server(message.content)
    is_sum = is_sum or bool(raw.get("grounding_metadata"))  # Gemini's own tools
    tokens = with_cached(usage.get("input_tokens"), dig(usage, "input_token_details", "cache_read"))
    prompt_tokens = tokens if is_count(tokens) and not is_sum else None
    return Answer(
        prompt_tokens, usage.get("output_tokens"), stop_in(raw), read_entry(_form(message.__dict__)), shows_ollama(raw)
    )
