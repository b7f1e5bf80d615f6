"""Route each candidate that LangChain offers, and keep what was learned in its state."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import warnings
from collections.abc import Awaitable, Callable
from typing import Any, Unpack, cast

from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.exceptions import ModelError
from langchain_core.messages import AIMessage, AnyMessage
from langgraph.types import Command

from routefit.adapting import LEDGER_KEY, Adapter, AdapterOptions, Step
from routefit.driver import Run, log
from routefit.effects import Program, arun, run
from routefit.langchain.translation import (
    UNNAMED,
    core_messages,
    core_request,
    core_response,
    route_of,
)
from routefit.langchain.witness import Witness
from routefit_core import BadInput, Ledger, Mention, NoRoute, References, Route
from routefit_core.requests import content_with_block, entering_index, entering_mentions
from routefit_core.routing import Answered, Send
from routefit_core.shapes import dig

_ORDER = "List RouteFitMiddleware after ModelFallbackMiddleware and any middleware that switches models."
_STEP_KEY = "routefit_step"


class RouteSkipped(ModelError):
    """A candidate was not called. It is no overflow error, which would start a summary."""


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
        step, plain, route = self._step(request), core_request(request), route_of(request.model)
        if route.model == UNNAMED:  # Nothing tells it from another such model, so it must leave no evidence.
            plain = {**plain, "conversation": "out of sight"}
        calls: list[tuple[Send, ModelResponse[Any]]] = []

        def call(sent: Send) -> Program[Answered | None]:
            try:
                with Witness() as witness:
                    calls.append((sent, (yield handler(_sending(request, sent.references)))))
            except Exception as error:
                if witness.saw_another_than(request.model):
                    raise _NotThisRoute from error
                raise
            if witness.saw_another_than(request.model):
                _warn_of_order(route)
                return None  # The count is another model's, so nothing is learned.
            return Answered(core_response(calls[-1][1]))

        def skip(failure: NoRoute) -> Exception:
            return RouteSkipped(f"{failure.attempts[-1]}. {failure.attempts[-1].advice} To fall back instead: {_ORDER}")

        def attempt(cited: list[Mention]) -> Program[Run]:
            window = dig(getattr(request.model, "profile", None), "max_input_tokens")
            return step.attempt(route, lambda: window, plain, cited, call, skip)

        mentions = entering_mentions(plain) if self._adapter.sessions_for else []
        try:
            try:
                yield from attempt(mentions)
            except BadInput as error:
                # A message whose citation failed stays in the checkpoint, and must not fail every later turn too.
                newest = entering_mentions(core_messages(request.state["messages"][-1:]))
                if newest == mentions:
                    raise
                log.warning("leaving out an earlier message's citations: %s", str(error))
                yield from attempt(newest)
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


def _with_block(message: AnyMessage, block: str) -> AnyMessage:
    return message.model_copy(update={"content": content_with_block(message.content, block)})


def _sending(request: ModelRequest[Any], references: References | None) -> ModelRequest[Any]:
    if references is None or (at := entering_index(core_messages(request.messages))) is None:
        return request
    messages = list(request.messages)
    messages[at] = _with_block(messages[at], references.block)
    return request.override(messages=messages)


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
    history = request.state["messages"]
    if sent.references is None or (entering := entering_index(core_messages(history))) is None:
        return response
    rendered = _with_block(history[entering], sent.references.block)
    return ExtendedModelResponse(response, Command(update={"messages": [rendered]}))
