"""Drive the core's machine through one of LangChain's model steps."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from routefit.langchain.errors import RouteSkipped, error_for
from routefit.langchain.history import edits, with_metadata
from routefit.langchain.probes import prober_of
from routefit.langchain.translation import (
    forms_of,
    history_prompt,
    messages_of,
    plain_request,
    read_answer,
    request_for,
    route_of,
)
from routefit.langchain.watcher import CallWatcher
from routefit.runtime.adapting import Adapter, ModelStep
from routefit.runtime.effects import Program
from routefit_core import BadInput, MessageTooLong, Request, Route, Served
from routefit_core.references.staging import with_served_blocks
from routefit_core.routing import Probe, Replied, Send, State, Summarise
from routefit_core.routing.state import Owner
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, read_failure
from routefit_core.wire.shapes import dig

FallbackOn: TypeAlias = tuple[type[Exception], ...] | Callable[[Exception], bool]
Handler: TypeAlias = Callable[[ModelRequest[Any]], Any]
_SUMMARY_SOURCE = "summarization"


class LangChainStep(ModelStep):
    def __init__(
        self, adapter: Adapter, request: ModelRequest[Any], fallback_on: FallbackOn, *, is_async: bool
    ) -> None:
        super().__init__(adapter, [one.response_metadata for one in request.state.get("messages") or request.messages])
        self._request = request
        self._is_async = is_async
        self._models: dict[Route, Any] = {}
        self._fallback_on = fallback_on
        self._saw_another_model = False
        self.reached_a_model = False
        self.is_stream = _has_stream_reader()

    def route(
        self, fallbacks: Sequence[Any], handler: Handler
    ) -> Program[ModelResponse[Any] | ExtendedModelResponse[Any]]:
        request, forms = self._request, forms_of(self._request.messages)
        self._models = {self._enrol(model): model for model in (request.model, *fallbacks)}
        requests = {route: plain_request(request, model, forms) for route, model in self._models.items()}
        for route, model in self._models.items():
            if prober := prober_of(model, self._probe_request, is_async=self._is_async):
                self.probers[route] = prober
        # With no fallback of its own, it may be listed after the framework's.
        driver = self.begin(requests, Owner.ROUTEFIT, is_open=not (fallbacks or self.adapter.setup.compaction))
        yield from driver.drive(partial(self._call, handler))
        if driver.served is None:
            raise _failure(driver.state)
        return self._stored(driver.served)

    def _probe_request(self, probe: Probe) -> ModelRequest[Any]:
        return request_for(probe.waiting, self._request, self._models[probe.route], probe.prompt)

    def _enrol(self, model: Any) -> Route:
        return self.enrol(model, route_of(model), lambda: dig(getattr(model, "profile", None), "max_input_tokens"))

    def _call(self, handler: Handler, sent: Send | Summarise) -> Program[Replied]:
        request = request_for(sent, self._request, self._models[sent.route], sent.prompt)
        source = _SUMMARY_SOURCE if isinstance(sent, Summarise) else None
        with CallWatcher(source) as watcher, _as_a_summary() if source else nullcontext():
            try:
                outcome = yield handler(request)
            except Exception as error:
                outcome = error
            finally:
                self.reached_a_model |= bool(watcher.started)
        if isinstance(outcome, Exception) and not self._falls_back(outcome):
            return Replied(Bug(outcome), outcome, committed=isinstance(outcome, GraphBubbleUp))
        self._saw_another_model = watcher.saw_another_than(request.model)
        if self._saw_another_model:  # The count or the error is another model's, so nothing is learned.
            order = "List RouteFitMiddleware after any middleware that switches models, or give it the fallbacks."
            warnings.warn(
                f"RouteFitMiddleware saw {sent.route}, but another model was called. {order}", RuntimeWarning, 2
            )
            return Replied(UNEXPLAINED if isinstance(outcome, Exception) else Answer(), outcome)
        is_sum = watcher.counts_streamed > 1  # The framework adds up the counts of a stream's chunks.
        reply = read_failure(outcome) if isinstance(outcome, Exception) else read_answer(outcome, is_sum)
        return Replied(reply, outcome, received=_received(request, watcher))

    def _falls_back(self, error: Exception) -> bool:
        if isinstance(error, GraphBubbleUp):
            return False
        rule = self._fallback_on
        return isinstance(error, rule) if isinstance(rule, tuple | type) else rule(error)

    def _stored(self, served: Served[Any]) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        """Put the ledger and any new summary on the answer, and the served blocks in the stored history."""
        metadata = self.metadata(None if self._saw_another_model else served)
        first = next((one for one in served.response.result if isinstance(one, AIMessage)), None)
        result = [with_metadata(one, metadata) if one is first else one for one in served.response.result]
        response = ModelResponse(result, served.response.structured_response)
        if not self.adapter.sessions_for:
            return response
        history, blocks = self._request.state["messages"], self.blocks.get(served.route, ())
        cited = with_served_blocks(history_prompt(history), blocks, self.ledger.renderings)
        update = edits(history, messages_of(cited, history))
        return ExtendedModelResponse(response, Command(update={"messages": update})) if update else response


def _has_stream_reader() -> bool:
    """LangChain streams a model's tokens whenever one of the run's callbacks taps them."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return any(hasattr(one, "tap_output_iter") for one in getattr(callbacks, "handlers", ()))


@contextmanager
def _as_a_summary() -> Iterator[None]:
    """Mark a model call as LangChain marks its own summaries, which also keeps it out of the user's stream."""
    config = var_child_runnable_config.get() or {}
    tags, metadata = (
        [*config.get("tags", ()), TAG_NOSTREAM],
        {**config.get("metadata", {}), "lc_source": _SUMMARY_SOURCE},
    )
    token = var_child_runnable_config.set({**config, "tags": tags, "metadata": metadata})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def _received(request: ModelRequest[Any], watcher: CallWatcher) -> Request | None:
    """The request that the model got, if a later middleware changed it."""
    if not watcher.started:
        return None
    messages, tools = watcher.started[-1].messages, watcher.started[-1].tools
    system = messages[0] if messages and messages[0].type == "system" else None
    has_same_tools = tools is None or len(tools) == len(request.tools)
    if has_same_tools and messages == [*filter(None, [request.system_message]), *request.messages]:
        return None
    changed = request.override(system_message=system, tools=request.tools if tools is None else tools)
    return plain_request(changed, request.model, forms_of(messages[1:] if system else messages))


def _failure(state: State) -> Exception:
    """As the framework's own fallback does, raise what came of the chain's last model."""
    if isinstance(state.failure, MessageTooLong):
        return RouteSkipped(state.failure.headline)
    if isinstance(state.failure, BadInput):
        return state.failure
    attempts = state.attempts[::-1]
    return error_for(next((one for one in attempts if one.route == state.turn.chain[-1]), attempts[0]))
