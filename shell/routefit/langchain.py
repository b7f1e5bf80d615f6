"""routefit for LangChain: `middleware=[ModelFallbackMiddleware(large), RouteFitMiddleware()]`."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import warnings
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Unpack, cast

try:
    from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, ModelRequest, ModelResponse
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.exceptions import ModelError
    from langchain_core.messages import AIMessage, AnyMessage
    from langchain_core.tools import BaseTool
    from langchain_core.tracers.context import register_configure_hook
    from langgraph.types import Command
except ImportError as error:
    raise ImportError("routefit.langchain needs its extra: pip install 'routefit[langchain]'") from error

from routefit.adapting import LEDGER_KEY, Adapter, AdapterOptions, Step
from routefit.effects import Program, arun, run
from routefit_core import Ledger, NoRoute, Route
from routefit_core.digests import telling_settings
from routefit_core.requests import Request, content_with_block, entering_index, entering_mentions
from routefit_core.routing import Answered, Send
from routefit_core.shapes import dig

__all__ = ["RouteFitMiddleware", "RouteSkipped", "route_of"]

_ORDER = "List RouteFitMiddleware after ModelFallbackMiddleware and any middleware that switches models."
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
_UNNAMED = "unnamed"
_STEP_KEY = "routefit_step"


class RouteSkipped(ModelError):
    """A candidate was not called. It is no overflow error, which would start a summary."""


def route_of(model: Any) -> Route:
    """The route that `RouteFitMiddleware` knows a chat model by. Use it as the key when declaring a capacity."""
    own = _settings(model)
    provider = type(vars(model).get("bound", model)).__module__.partition(".")[0].removeprefix("langchain_")
    name = next(iter(_names(own)), _UNNAMED)
    stated = next((own[key] for key in _ENDPOINTS if own.get(key)), None)
    return Route(provider, name, getattr(own.get("root_client"), "base_url", stated))


def _settings(model: Any) -> dict[str, Any]:
    """A chat model's fields, with whatever `bind` has put over them."""
    if (inner := vars(model).get("bound")) is None:
        return vars(model)
    return {
        **_settings(inner),
        **model.kwargs,
        **({"model_name": model.kwargs["model"]} if "model" in model.kwargs else {}),
    }


def _names(own: dict[str, Any]) -> list[str]:
    return [name for key in _NAMES if isinstance(name := own.get(key), str) and name]


class _Witness(BaseCallbackHandler):
    """Notes which chat models really start during one call of the handler."""

    run_inline = True

    def __init__(self) -> None:
        self.started: list[tuple[object, object]] = []

    def on_chat_model_start(self, serialized: dict[str, Any], messages: Any, **details: Any) -> None:
        self.started.append((dig(details, "metadata", "ls_model_name"), serialized))

    def saw_another_than(self, model: Any) -> bool:
        if not self.started:
            return False
        (name, last), first = self.started[-1], self.started[0]
        names = _names(_settings(model))
        same_name = not names or not isinstance(name, str) or any(own.endswith(name) for own in names)
        return not same_name or last != first[1]


_witness = ContextVar[_Witness | None]("routefit_witness", default=None)
register_configure_hook(_witness, inheritable=False)


class RouteFitMiddleware(AgentMiddleware[Any, Any, Any]):
    """Skips a candidate on its own evidence, and fits references to the model that is called. List it last."""

    def __init__(self, **options: Unpack[AdapterOptions]) -> None:
        super().__init__()
        self._adapter = Adapter(**options)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        return run(self._attempt(request, handler))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        return await arun(self._attempt(request, handler))

    def _step(self, request: ModelRequest[Any]) -> Step:
        """A step's candidates share the node's copy of the state. It is never stored, and ends with the step."""
        state = cast("dict[str, Any]", request.state)
        if _STEP_KEY not in state:
            metadata = (message.response_metadata for message in reversed(state.get("messages") or request.messages))
            thread_id = getattr(getattr(request.runtime, "execution_info", None), "thread_id", None)
            state[_STEP_KEY] = Step(self._adapter, metadata, thread_id, request.runtime)
        return cast("Step", state[_STEP_KEY])

    def _attempt(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]
    ) -> Program[ModelResponse[Any] | ExtendedModelResponse[Any]]:
        step, plain, route = self._step(request), _request(request), route_of(request.model)
        if route.model == _UNNAMED:  # Nothing tells it from another such model, so it must leave no evidence.
            plain = {**plain, "conversation": "out of sight"}
        calls: list[tuple[Send, ModelResponse[Any]]] = []

        def call(sent: Send) -> Program[Answered | None]:
            witness = _Witness()
            token = _witness.set(witness)
            try:
                calls.append((sent, (yield handler(_sending(request, sent)))))
            except Exception as error:
                if witness.saw_another_than(request.model):
                    raise _NotThisRoute from error
                raise
            finally:
                _witness.reset(token)
            if witness.saw_another_than(request.model):
                _warn_of_order(route)
                return None  # The count is another model's, so nothing is learned.
            return Answered(_usage(calls[-1][1]))

        def skip(failure: NoRoute) -> Exception:
            return RouteSkipped(f"{failure.attempts[-1]}. {failure.attempts[-1].advice} To fall back instead: {_ORDER}")

        mentions = entering_mentions(plain) if self._adapter.sessions is not None else []
        try:
            yield from step.attempt(
                route,
                lambda: dig(getattr(request.model, "profile", None), "max_input_tokens"),
                plain,
                mentions,
                call,
                skip,
            )
        except _NotThisRoute as hidden:
            _warn_of_order(route)
            raise cast("Exception", hidden.__cause__) from None
        cast("dict[str, Any]", request.state).pop(_STEP_KEY, None)
        return _stored(step.ledger, request, *calls[-1])


class _NotThisRoute(Exception):
    """Carries another model's error past the router, which would take it for this route's."""


def _warn_of_order(route: Route) -> None:
    warnings.warn(
        f"RouteFitMiddleware saw {route}, but another model was called. {_ORDER}", RuntimeWarning, stacklevel=2
    )


def _request(request: ModelRequest[Any]) -> Request:
    """The request in the core's terms, with one item for each message."""
    own = _settings(request.model)
    return {
        **telling_settings({**own, **(own.get("model_kwargs") or {}), **request.model_settings}),
        "config": None,  # On a chat model, this is its HTTP client's.
        "system": request.system_message and request.system_message.content,
        "tools": [_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools],
        "tool_choice": request.tool_choice,
        "response_format": getattr(request.response_format, "schema", None),
        "messages": [_item(message.__dict__) for message in request.messages],
    }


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


def _with_block(message: AnyMessage, block: str) -> AnyMessage:
    return message.model_copy(update={"content": content_with_block(message.content, block)})


def _sending(request: ModelRequest[Any], sent: Send) -> ModelRequest[Any]:
    if sent.references is None or (at := entering_index(sent.request)) is None:
        return request
    messages = list(request.messages)
    messages[at] = _with_block(messages[at], sent.references.block)
    return request.override(messages=messages)


def _usage(response: ModelResponse[Any]) -> dict[str, Any]:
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


def _stored(
    ledger: Ledger, request: ModelRequest[Any], sent: Send, response: ModelResponse[Any]
) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
    """Put the ledger on the answer, and the served block on the history's own copy of the entering message."""
    result = list(response.result)
    for at, message in enumerate(result):
        if isinstance(message, AIMessage) and ledger.evidence:
            metadata = {**message.response_metadata, LEDGER_KEY: ledger.to_json()}
            result[at] = message.model_copy(update={"response_metadata": metadata})
    response = ModelResponse(result, response.structured_response)
    if sent.references is None or (entering := entering_index(sent.request)) is None:
        return response
    stored = [message for message in request.state["messages"] if message.id == request.messages[entering].id]
    rendered = [_with_block(message, sent.references.block) for message in stored]
    return ExtendedModelResponse(response, Command(update={"messages": rendered}))
