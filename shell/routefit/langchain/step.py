"""Drive the core's machine through one of LangChain's model steps."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from routefit.langchain.errors import error_for
from routefit.langchain.translation import LangChainDialect, read_answer, route_of
from routefit.langchain.watcher import CallWatcher
from routefit.runtime.adapting import Adapter, ModelStep
from routefit.runtime.driver import Driver
from routefit.runtime.effects import Program
from routefit_core import Route, Served
from routefit_core.references.citing import entering_mentions, entering_position
from routefit_core.routing import Replied, Send
from routefit_core.routing.state import Owner
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, read_failure
from routefit_core.wire.shapes import dig

FallbackOn: TypeAlias = tuple[type[Exception], ...] | Callable[[Exception], bool]
Handler: TypeAlias = Callable[[ModelRequest[Any]], Any]


class LangChainStep(ModelStep):
    def __init__(self, adapter: Adapter, request: ModelRequest[Any], fallback_on: FallbackOn) -> None:
        history = request.state.get("messages") or request.messages
        thread_id = getattr(getattr(request.runtime, "execution_info", None), "thread_id", None)
        super().__init__(adapter, (one.response_metadata for one in reversed(history)), thread_id, request.runtime)
        self._fallback_on = fallback_on
        self._saw_another_model = False

    def route(
        self, request: ModelRequest[Any], fallbacks: Sequence[Any], handler: Handler
    ) -> Program[ModelResponse[Any] | ExtendedModelResponse[Any]]:
        models = {self._enrol(model): model for model in (request.model, *fallbacks)}
        prompt = Prompt(LangChainDialect(request, models), tuple(request.messages))
        cited = (
            entering_mentions(Prompt(prompt.dialect, tuple(request.state["messages"][-1:])))
            if self.adapter.sessions_for
            else []
        )
        if fallbacks:
            driver = self.begin(list(models), prompt, cited, Owner.ROUTEFIT)
        else:
            driver = self.offer(next(iter(models)), prompt, cited, Owner.SILENT_FRAMEWORK)
        yield from driver.drive(partial(self._call, handler, models))
        if driver.served is None:
            raise _failure(driver, list(models))
        return self._stored(request, driver.served)

    def _enrol(self, model: Any) -> Route:
        return self.enrol(model, route_of(model), lambda: dig(getattr(model, "profile", None), "max_input_tokens"))

    def _call(self, handler: Handler, models: dict[Route, Any], sent: Send) -> Program[Replied]:
        request: ModelRequest[Any] = sent.request
        with CallWatcher() as watcher:
            try:
                outcome = yield handler(request)
            except Exception as error:
                outcome = error
        if isinstance(outcome, Exception) and not self._falls_back(outcome):
            return Replied(Bug(outcome), outcome)
        self._saw_another_model = watcher.saw_another_than(request.model)
        if self._saw_another_model:  # The count or the error is another model's, so nothing is learned.
            order = "List RouteFitMiddleware after any middleware that switches models, or give it the fallbacks."
            warnings.warn(
                f"RouteFitMiddleware saw {sent.route}, but another model was called. {order}", RuntimeWarning, 2
            )
            return Replied(UNEXPLAINED if isinstance(outcome, Exception) else Answer(), outcome)
        is_sum = watcher.counts_streamed > 1  # The framework adds up the counts of a stream's chunks.
        reply = read_failure(outcome) if isinstance(outcome, Exception) else read_answer(outcome, is_sum)
        return Replied(reply, outcome, received=_received(request, sent.route, watcher))

    def _falls_back(self, error: Exception) -> bool:
        if isinstance(error, GraphBubbleUp):
            return False
        rule = self._fallback_on
        return isinstance(error, rule) if isinstance(rule, tuple | type) else rule(error)

    def _stored(
        self, request: ModelRequest[Any], served: Served[Any]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        """Put the ledger on the answer, and the served block on the history's own copy of the entering message."""
        metadata = self.metadata(None if self._saw_another_model else served)
        result = [
            one.model_copy(update={"response_metadata": one.response_metadata | metadata})
            if isinstance(one, AIMessage)
            else one
            for one in served.response.result
        ]
        response = ModelResponse(result, served.response.structured_response)
        if served.references is None:
            return response
        history = Prompt(LangChainDialect(request, {}), tuple(request.state["messages"]))
        if (entering := entering_position(history)) is None:
            return response
        rendered = history.with_prefix(entering, served.references.block).messages[entering]
        return ExtendedModelResponse(response, Command(update={"messages": [rendered]}))


def _received(request: ModelRequest[Any], route: Route, watcher: CallWatcher) -> Prompt | None:
    """The request that the model got, if a later middleware changed it."""
    if not watcher.started:
        return None
    messages, tools = watcher.started[-1].messages, watcher.started[-1].tools
    system = messages[0] if messages and messages[0].type == "system" else None
    has_same_tools = tools is None or len(tools) == len(request.tools)
    if has_same_tools and messages == [*filter(None, [request.system_message]), *request.messages]:
        return None
    changed = request.override(system_message=system, tools=request.tools if tools is None else tools)
    return Prompt(LangChainDialect(changed, {route: request.model}), tuple(messages[1:] if system else messages))


def _failure(driver: Driver, chain: Sequence[Route]) -> Exception:
    """As the framework's own fallback does, raise what came of the chain's last model."""
    attempts = driver.state.progress.attempts[::-1]
    return driver.state.problem or error_for(next((one for one in attempts if one.route == chain[-1]), attempts[0]))
