"""LangChain's models, requests and responses in the core's terms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from attrs import evolve, frozen
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langchain_core.tools import BaseTool

from routefit_core import Route
from routefit_core.checks import is_count
from routefit_core.wire.frames import FROM_A_TOOL
from routefit_core.wire.messages import changed_texts, content_with_prefix, describe_call, read_parts, speaker_of
from routefit_core.wire.prompts import Dialect, Entry, Prompt, Settings, Speaker
from routefit_core.wire.replies import Answer, shows_ollama, stop_in
from routefit_core.wire.settings import OUTPUT_KEYS, for_plain_text, read_settings, under_api_names
from routefit_core.wire.shapes import dig, entries, fields
from routefit_core.wire.usage import ran_on_server

_ROLES = {"human": "user", "ai": "assistant", "HumanMessageChunk": "user", "AIMessageChunk": "assistant"}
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

UNNAMED = "unnamed"


def route_of(model: Any) -> Route:
    """The route that `RouteFitMiddleware` knows a chat model by. Use it as the key when declaring a capacity."""
    model = init_chat_model(model) if isinstance(model, str) else model
    own = settings_of(model)
    provider = type(vars(model).get("bound", model)).__module__.partition(".")[0].removeprefix("langchain_")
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


class MessagesDialect:
    """How to read and edit LangChain's messages."""

    def entry(self, message: Any) -> Entry:
        return read_message(message)

    def with_prefix(self, message: Any, text: str) -> Any:
        return message.model_copy(update={"content": content_with_prefix(message.content, text)})

    def with_texts(self, message: Any, change: Callable[[str], str]) -> Any:
        content = changed_texts(message.content, change)
        if isinstance(content, list):
            content = [part for part in content if part != "" and dig(part, "text") != ""]
        return message.model_copy(update={"content": content})

    with_results = with_texts


def history_prompt(messages: Sequence[Any]) -> Prompt:
    """Stored messages, which are read and edited but never sent."""
    return Prompt(cast("Dialect", MessagesDialect()), tuple(messages))


@frozen
class LangChainDialect(MessagesDialect):
    """The dialect of one step's request. `models` are those that may get it."""

    given: ModelRequest[Any]
    models: Mapping[Route, Any]

    def stable_forms(self, messages: Sequence[Any]) -> Sequence[Any]:
        return [_stable_form(message.__dict__) for message in messages]

    def settings_for(self, route: Route) -> Settings:
        request, own = self.given, settings_of(self.models[route])
        settings = read_settings({
            **under_api_names({**own, **(own.get("model_kwargs") or {}), **request.model_settings}),
            "config": None,  # On a chat model, this is its HTTP client's.
            "system": request.system_message and request.system_message.content,
            "tools": [_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools],
            "tool_choice": request.tool_choice,
            "response_format": getattr(request.response_format, "schema", None),
        })  # fmt: skip
        # Nothing tells one unnamed model from another.
        return evolve(settings, leaves_evidence=False) if route.model == UNNAMED else settings

    def new_message(self, speaker: Speaker, text: str) -> Any:
        return HumanMessage(text) if speaker is Speaker.USER else AIMessage(text)

    def for_summary(self, *, with_tools: bool) -> "LangChainDialect":
        settings = for_plain_text(self.given.model_settings, with_tools=with_tools)
        tools = self.given.tools if with_tools else []
        return evolve(
            self,
            given=self.given.override(tools=tools, tool_choice=None, response_format=None, model_settings=settings),
        )

    def request(self, prompt: Prompt, route: Route) -> ModelRequest[Any]:
        request, model = self.given.override(messages=list(prompt.messages)), self.models[route]
        if prompt.output_tokens:
            own = settings_of(model) | request.model_settings
            lowered = {key: prompt.output_tokens for key in OUTPUT_KEYS if is_count(own.get(key))}
            request = request.override(model_settings=request.model_settings | lowered)
        return request if model is request.model else _for_fallback(request, model)


def _for_fallback(request: ModelRequest[Any], model: Any) -> Any:
    """Have the framework's fallback prepare the request, since it knows which cache settings a provider refuses.

    It has no public way to do only that. So the first call fails on purpose, and the second hands back its request.
    """

    def take_the_second(offered: ModelRequest[Any]) -> Any:
        if offered is request:
            raise LookupError
        return offered

    return ModelFallbackMiddleware(model).wrap_model_call(request, take_the_second)


def read_message(message: AnyMessage) -> Entry:
    role = _ROLES.get(message.type) or getattr(message, "role", message.type)
    said = read_parts(speaker_of(role), [message.content] if isinstance(message.content, str) else message.content)
    if said.speaker is Speaker.TOOL:
        return Entry(
            Speaker.TOOL,
            results=("\n".join(said.texts + said.results),),
            has_image=said.has_image,
            has_media=said.has_media,
        )
    extra = message.additional_kwargs
    return Entry(
        said.speaker,
        said.texts,
        said.results,
        tuple(map(describe_call, getattr(message, "tool_calls", ()))),
        has_image=said.has_image,
        has_media=said.has_media,
        has_reasoning=said.has_reasoning or "reasoning_content" in extra or "reasoning" in extra,
        # Summaries and notices have the user's role, but nobody typed them.
        is_typed="lc_source" not in extra and FROM_A_TOOL not in extra,
    )


def _tool(tool: BaseTool) -> object:
    schema = tool.args_schema
    arguments = getattr(schema, "model_fields", None)
    return (
        tool.name,
        tool.description,
        schema if arguments is None else [(name, one.description) for name, one in arguments.items()],
    )


def _stable_form(own: dict[str, Any]) -> dict[str, Any]:
    item = {"role": _ROLES.get(own["type"]) or own.get("role", own["type"]), "content": own["content"]}
    if own.get("tool_calls"):
        item["tool_calls"] = own["tool_calls"]
    if extra := own["additional_kwargs"]:
        item["reasoning"] = extra.get("reasoning_content")
        item["checkpoint"] = "lc_source" in extra
    return item


def read_answer(response: ModelResponse[Any], is_sum: bool) -> Answer:
    """The framework's count includes the cache."""
    message = next((one for one in response.result if isinstance(one, AIMessage)), None)
    if message is None:
        return Answer()
    raw, usage = message.response_metadata, fields(message.usage_metadata)
    is_sum = is_sum or len(entries(dig(raw, "usage", "iterations"))) > 1 or ran_on_server(message.content)
    is_sum = is_sum or bool(raw.get("grounding_metadata"))  # Gemini's own tools
    tokens = usage.get("input_tokens")
    prompt_tokens = tokens if is_count(tokens) and not is_sum else None
    return Answer(prompt_tokens, usage.get("output_tokens"), stop_in(raw), read_message(message), shows_ollama(raw))
