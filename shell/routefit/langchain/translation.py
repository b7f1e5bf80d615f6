"""LangChain's models, requests, responses and errors, to and from the core's terms."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from langchain.agents.middleware import ModelFallbackMiddleware, ModelRequest, ModelResponse
from langchain.agents.structured_output import AutoStrategy, OutputToolBinding, ToolStrategy
from langchain.chat_models import init_chat_model
from langchain_core.exceptions import ContextOverflowError, LangChainException
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from routefit_core import Attempt, BadInput, Failed, MessageTooLong, Request, Route, hosting
from routefit_core._internal import dig, entries, fields, is_count
from routefit_core.routing import Send, State, Summarise

_ROLES = {"human": "user", "ai": "assistant", "HumanMessageChunk": "user", "AIMessageChunk": "assistant"}
_NAMES = ("deployment_name", "model_name", "model", "model_id")
_ENDPOINTS = (
    "azure_endpoint", "openai_api_base", "anthropic_api_url", "base_url", "api_base", "endpoint_url", "endpoint",
)  # fmt: skip


class RouteSkipped(ContextOverflowError):
    """The conversation is too long for a model, by that model's own earlier calls or by its spoilt answer."""


class RouteUnfit(LangChainException):
    """A model was passed over, for a reason that calls for no compaction."""


def route_of(model: Any) -> Route:
    """The route that `RouteFitMiddleware` knows a chat model by. Use it as the key when declaring a capacity."""
    model = init_chat_model(model) if isinstance(model, str) else model
    own = settings_of(model)
    provider = type(innermost(model)).__module__.partition(".")[0].removeprefix("langchain_")
    name = next(iter(_names_in(own)), hosting.UNNAMED)
    stated = next((own[key] for key in _ENDPOINTS if own.get(key)), None)
    return Route(provider, name, getattr(own.get("root_client"), "base_url", stated))


def settings_of(model: Any) -> dict[str, Any]:
    """A chat model's fields, with whatever `bind` has put over them."""
    if "bound" not in vars(model):
        return dict(vars(model))
    renamed = {"model_name": model.kwargs["model"]} if "model" in model.kwargs else {}
    return {**settings_of(model.bound), **model.kwargs, **renamed}


def innermost(model: Any) -> Any:
    return innermost(model.bound) if "bound" in vars(model) else model


def _names_in(own: dict[str, Any]) -> list[str]:
    return [name for key in _NAMES if isinstance(name := own.get(key), str) and name]


def is_named(model: Any, reported: object) -> bool:
    """Say whether the name that a call reports can be this model's."""
    own = settings_of(model)
    names = _names_in(own)
    # Azure reports a model with its version, and Bedrock the model behind a profile.
    aliases = [*names, *(f"{name}-{own.get('model_version')}" for name in names), str(own.get("base_model_id"))]
    return not names or not isinstance(reported, str) or any(one.endswith(reported) for one in aliases)


def thread_id(runtime: object) -> str | None:
    return getattr(getattr(runtime, "execution_info", None), "thread_id", None)


def forms_of(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """LangChain's messages as plain data, which is all that the core reads."""
    return [_form(message.__dict__) for message in messages]


def _form(own: dict[str, Any]) -> dict[str, Any]:
    item = {"role": _ROLES.get(own["type"]) or own.get("role", own["type"]), "content": own["content"]}
    if own.get("tool_calls"):
        item["tool_calls"] = own["tool_calls"]
    if "tool_call_id" in own:
        item["id"] = own["tool_call_id"]
    if extra := own["additional_kwargs"]:
        item["role"] = extra.get("__openai_role__", item["role"])
        item["reasoning"] = extra.get("reasoning_content") or extra.get("reasoning")
        # Summaries and notices have the user's role, but nobody typed them.
        item["checkpoint"] = "lc_source" in extra or hosting.FROM_A_TOOL in extra
    return item


def history_prompt(messages: Sequence[Any]) -> hosting.Prompt:
    return hosting.read_request({"messages": forms_of(messages)}).unwrap()


def messages_of(prompt: hosting.Prompt, given: Sequence[Any]) -> list[Any]:
    """Turn a prompt that the core made from the `given` messages back into LangChain's. Most stay the same objects."""
    forms = prompt.given["messages"]
    return [
        given[at] if at is not None and form is forms[at] else _message(form, at, given) for at, form in prompt.lines
    ]


def _message(form: Mapping[str, Any], origin: int | None, given: Sequence[Any]) -> Any:
    if origin is None:
        return (HumanMessage if form["role"] == "user" else AIMessage)(form["content"])
    calls = {"tool_calls": form.get("tool_calls", [])} if isinstance(given[origin], AIMessage) else {}
    return given[origin].model_copy(update={"content": form["content"], **calls})


def edits(prompt: hosting.Prompt, given: Sequence[Any]) -> list[Any]:
    """The `given` messages that the core changed. They keep their ids, so each takes its old place in the state."""
    return [new for old, new in zip(given, messages_of(prompt, given), strict=True) if new is not old]


def plain_request(request: ModelRequest[Any], model: Any, forms: Sequence[dict[str, Any]]) -> Request:
    """The request that this model would get, under the names that the APIs use."""
    own = settings_of(model)
    return {
        **hosting.under_api_names({**own, **(own.get("model_kwargs") or {}), **request.model_settings}),
        "config": None,  # On a chat model, this is its HTTP client's.
        "system": request.system_message and request.system_message.content,
        "tools": [_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools],
        "tool_choice": request.tool_choice,
        "response_format": getattr(request.response_format, "schema", None),
        "messages": forms,
        hosting.ANSWER_TOOLS: _answer_tool_names(request),
    }


def _tool(tool: BaseTool) -> object:
    schema = tool.args_schema
    arguments = getattr(schema, "model_fields", None)
    if arguments is not None:  # A class's whole JSON schema is slow to build.
        return tool.name, tool.description, [(name, one.description) for name, one in arguments.items()]
    return tool.name, tool.description, schema


def request_for(sent: Send | Summarise, given: ModelRequest[Any], model: Any) -> ModelRequest[Any]:
    """Build LangChain's request from the core's."""
    prompt = sent.prompt
    if isinstance(sent, Summarise) and _loses_tools(given, model):
        prompt = hosting.without_thinking(prompt)
    request = given.override(messages=messages_of(prompt, given.messages))
    if model is not given.model:
        request = _for_fallback(request, model)
    if isinstance(sent, Summarise):
        request = _for_summary(request, is_piece=sent.piece is not None, can_ban=sent.route.provider == "openai")
    return _with_output(request, tokens) if (tokens := prompt.output_tokens) else request


def _with_output(request: ModelRequest[Any], tokens: int) -> ModelRequest[Any]:
    """A model's field is not always a keyword of its calls, so each limit is changed where it was set."""
    bound = {
        key: one
        for key, one in getattr(request.model, "kwargs", {}).items()
        if key in {*hosting.OUTPUT_KEYS, "options"}
    }
    call_settings = hosting.with_output(bound | request.model_settings, tokens)
    own = vars(innermost(request.model))
    fields_to_set = sorted(hosting.OUTPUT_KEYS.intersection(own), key=lambda name: (not own[name], name))[:1]
    if "num_predict" in own and call_settings.get("options"):  # These take the place of all its fields.
        call_settings["options"] = {**call_settings["options"], "num_predict": tokens}
    if hosting.OUTPUT_KEYS.intersection(call_settings):
        fields_to_set = []
    model = _with_fields(request.model, dict.fromkeys(fields_to_set, tokens))
    return request.override(model=model, model_settings=call_settings)


def _for_summary(request: ModelRequest[Any], *, is_piece: bool, can_ban: bool) -> ModelRequest[Any]:
    """Keep the same tools, for the cache, but force no call. Those that the server would run are banned or left out."""
    tools = [tool for tool in request.tools if can_ban or not _runs_by_itself(tool)]
    choice = request.tool_choice
    if hosting.forces_a_call(choice) or any(map(_runs_by_itself, tools)):
        choice = "none" if can_ban else None
    return request.override(
        model=_plain_model(request.model, is_piece=is_piece),
        system_message=None if is_piece else request.system_message,
        tools=[] if is_piece else [*tools, *_output_tools(request)],
        tool_choice=None if is_piece else choice,
        response_format=None,
        model_settings=hosting.plain_settings(request.model_settings, is_piece=is_piece, can_ban=False),
    )


def _plain_model(model: Any, *, is_piece: bool) -> Any:
    """A copy without the settings that no summary may have, whether they are its fields or were bound to it."""
    if "bound" in (own := vars(model)):
        kwargs = hosting.plain_settings(model.kwargs, is_piece=is_piece, can_ban=False)
        return model.model_copy(update={"kwargs": kwargs, "bound": _plain_model(model.bound, is_piece=is_piece)})
    plain = hosting.plain_settings(own, is_piece=is_piece, can_ban=False) | ({"n": 1} if own.get("n") else {})
    return _with_fields(
        model, {name: plain.get(name) for name, one in own.items() if plain.get(name) is not one and one}
    )


def _runs_by_itself(tool: object) -> bool:
    return not isinstance(tool, BaseTool) and hosting.runs_by_itself(tool)


def _loses_tools(request: ModelRequest[Any], model: Any) -> bool:
    own = settings_of(model) | request.model_settings
    return bool(own.get("mcp_servers")) or any(map(_runs_by_itself, [*request.tools, *entries(own.get("tools"))]))


def _answer_tool_names(request: ModelRequest[Any]) -> list[str]:
    strategy = request.response_format
    if isinstance(strategy, AutoStrategy):
        strategy = ToolStrategy(strategy.schema)
    return [spec.name for spec in strategy.schema_specs] if isinstance(strategy, ToolStrategy) else []


def _output_tools(request: ModelRequest[Any]) -> list[dict[str, Any]]:
    """The tools that the agent adds for a structured answer, unless the provider takes the schema itself."""
    strategy = request.response_format
    if isinstance(strategy, AutoStrategy) and not dig(getattr(request.model, "profile", None), "structured_output"):
        strategy = ToolStrategy(strategy.schema)
    specs = strategy.schema_specs if isinstance(strategy, ToolStrategy) else []
    return [convert_to_openai_tool(OutputToolBinding.from_schema_spec(spec).tool) for spec in specs]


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


def read_answer(response: ModelResponse[Any], is_sum: bool) -> hosting.Answer:
    """The framework's count includes the cache."""
    message = next((one for one in response.result if isinstance(one, AIMessage)), None)
    if message is None:
        return hosting.Answer()
    raw = message.response_metadata
    usage = fields(message.usage_metadata)
    is_sum = is_sum or len(entries(dig(raw, "usage", "iterations"))) > 1 or hosting.ran_on_server(message.content)
    is_sum = is_sum or bool(raw.get("grounding_metadata"))  # Gemini's own tools
    tokens = hosting.with_cached(usage.get("input_tokens"), dig(usage, "input_token_details", "cache_read"))
    prompt_tokens = tokens if is_count(tokens) and not is_sum else None
    return hosting.Answer(
        prompt_tokens=prompt_tokens,
        output_tokens=usage.get("output_tokens"),
        stop=hosting.stop_in(raw),
        said=hosting.read_entry(_form(message.__dict__)),
        is_from_ollama=hosting.shows_ollama(raw),
    )


def error_of(state: State) -> Exception:
    """As the framework's own fallback does, raise what came of the chain's last model."""
    if isinstance(state.failure, MessageTooLong):
        return RouteSkipped(state.failure.headline)
    if isinstance(state.failure, BadInput):
        return state.failure
    attempts = state.attempts[::-1]
    return error_for(next((one for one in attempts if one.route == state.turn.chain[-1]), attempts[0]))


def error_for(attempt: Attempt) -> Exception:
    """A model's own error where it has one. Whatever compaction can cure is the framework's overflow error."""
    if not (isinstance(attempt, Failed) and isinstance(error := attempt.error, Exception)):
        return (RouteSkipped if attempt.needs_compaction else RouteUnfit)(hosting.explain(attempt))
    if not attempt.needs_compaction or isinstance(error, ContextOverflowError):
        return error
    return _as_an_overflow(error)


def _as_an_overflow(error: Exception) -> Exception:
    kind: type = type(error)
    overflow = _also_an_overflow(kind).__new__(_also_an_overflow(kind), *error.args)
    overflow.args = error.args
    overflow.__cause__ = error
    vars(overflow).update(vars(error))
    return overflow


@cache
def _also_an_overflow(kind: type) -> type[Exception]:
    """As with LangChain's own errors, code that catches the SDK's class keeps working."""

    def reduce(overflow: Exception) -> tuple[object, ...]:
        return _as_an_overflow, (overflow.__cause__,)

    return type(kind.__name__, (kind, ContextOverflowError), {"__reduce__": reduce})
