"""LangChain's models, requests and responses in the core's terms."""

from collections.abc import Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain_core.messages import AIMessage, AnyMessage
from langchain_core.tools import BaseTool

from routefit_core import Route
from routefit_core.digests import telling_settings
from routefit_core.requests import Request
from routefit_core.shapes import dig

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


def core_request(request: ModelRequest[Any]) -> Request:
    """The request in the core's terms, with one item for each message."""
    own = settings_of(request.model)
    return {
        **telling_settings({**own, **(own.get("model_kwargs") or {}), **request.model_settings}),
        "config": None,  # On a chat model, this is its HTTP client's.
        "system": request.system_message and request.system_message.content,
        "tools": [_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools],
        "tool_choice": request.tool_choice,
        "response_format": getattr(request.response_format, "schema", None),
        **core_messages(request.messages),
    }


def core_messages(messages: Sequence[AnyMessage]) -> Request:
    return {"messages": [_item(message.__dict__) for message in messages]}


def _tool(tool: BaseTool) -> object:
    schema = tool.args_schema
    arguments = getattr(schema, "model_fields", None)
    return (
        tool.name,
        tool.description,
        schema if arguments is None else [(name, one.description) for name, one in arguments.items()],
    )


def _item(own: dict[str, Any]) -> dict[str, Any]:
    item = {"role": _ROLES.get(own["type"]) or own.get("role", own["type"]), "content": own["content"]}
    if own.get("tool_calls"):
        item["tool_calls"] = own["tool_calls"]
    if extra := own["additional_kwargs"]:
        item["reasoning"] = extra.get("reasoning_content")
        item["checkpoint"] = "lc_source" in extra  # Summaries and notices have the user's role, but nobody typed them.
    return item


def core_response(response: ModelResponse[Any]) -> dict[str, Any]:
    """The response in the core's terms. The framework's count includes the cache."""
    message = next((one for one in response.result if isinstance(one, AIMessage)), None)
    if message is None:
        return {}
    raw = message.response_metadata
    usage = {
        "prompt_tokens": dig(message.usage_metadata, "input_tokens"),
        "iterations": dig(raw, "usage", "iterations"),
    }
    return {"usage": usage, "content": message.content}
