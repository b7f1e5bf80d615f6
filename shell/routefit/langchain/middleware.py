"""Route each candidate that LangChain offers, and keep what was learned in its state."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import warnings
from collections.abc import Awaitable, Callable
from typing import Any, Unpack, cast

from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.exceptions import ModelError
from langchain_core.messages import AIMessage
from langgraph.types import Command

from routefit.langchain.translation import LangChainDialect, read_answer, route_of
from routefit.langchain.watcher import CallWatcher
from routefit.runtime.adapting import LEDGER_KEY, Adapter, AdapterOptions, ModelStep
from routefit.runtime.driver import Driver, Suspended, log
from routefit.runtime.effects import Program, arun, run
from routefit_core import BadInput, Ledger, Mention, NoRoute, Route
from routefit_core.references.citing import entering_mentions, entering_position
from routefit_core.routing import Replied, Send
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.shapes import dig

_ORDER = "List RouteFitMiddleware after ModelFallbackMiddleware and any middleware that switches models."
_STEP_KEY = "routefit_step"


class RouteSkipped(ModelError):
    """A candidate was not called. It is no overflow error, which would start a summary."""


class RouteFitMiddleware(AgentMiddleware[Any, Any, Any]):
    """Skips a candidate on its own evidence, and fits references to the model that is called. List it last."""

    def __init__(self, **options: Unpack[AdapterOptions]) -> None:
        super().__init__()
        self._adapter = Adapter(options)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        return run(self._attempt(request, handler))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        return await arun(self._attempt(request, handler))

    def _step(self, request: ModelRequest[Any]) -> ModelStep:
        """A step's candidates share the node's copy of the state. It is never stored, and ends with the step."""
        state = cast("dict[str, Any]", request.state)
        if _STEP_KEY not in state:
            metadata = (message.response_metadata for message in reversed(state.get("messages") or request.messages))
            thread_id = getattr(getattr(request.runtime, "execution_info", None), "thread_id", None)
            state[_STEP_KEY] = ModelStep(self._adapter, metadata, thread_id, request.runtime)
        return cast("ModelStep", state[_STEP_KEY])

    def _attempt(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]
    ) -> Program[ModelResponse[Any] | ExtendedModelResponse[Any]]:
        step, route = self._step(request), route_of(request.model)
        dialect = LangChainDialect(request, {route: request.model})
        plain = Prompt(dialect, tuple(request.messages))
        calls: list[tuple[Send, ModelResponse[Any]]] = []

        def call(sent: Send) -> Program[Replied | Suspended]:
            try:
                with CallWatcher() as watcher:
                    calls.append((sent, (yield handler(sent.request))))
            except Exception as error:
                if watcher.saw_another_than(request.model):
                    raise _NotThisRoute from error
                raise
            if watcher.saw_another_than(request.model):
                _warn_of_order(route)
                return Suspended()  # The count is another model's, so nothing is learned.
            return Replied(read_answer(calls[-1][1]), calls[-1][1])

        def skip(failure: NoRoute) -> Exception:
            return RouteSkipped(f"{failure.attempts[-1]}. {failure.attempts[-1].advice} To fall back instead: {_ORDER}")

        def attempt(cited: list[Mention]) -> Program[Driver]:
            window = dig(getattr(request.model, "profile", None), "max_input_tokens")
            return step.attempt(route, lambda: window, plain, cited, call, skip)

        mentions = entering_mentions(plain) if self._adapter.sessions_for else []
        try:
            try:
                yield from attempt(mentions)
            except BadInput as error:
                # A message whose citation failed stays in the checkpoint, and must not fail every later turn too.
                newest = entering_mentions(Prompt(dialect, tuple(request.state["messages"][-1:])))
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
    history = Prompt(LangChainDialect(request, {}), tuple(request.state["messages"]))
    if sent.references is None or (entering := entering_position(history)) is None:
        return response
    rendered = history.with_prefix(entering, sent.references.block).messages[entering]
    return ExtendedModelResponse(response, Command(update={"messages": [rendered]}))
