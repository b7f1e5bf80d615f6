"""Drive the core's machine through one of LangChain's model steps."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias, cast

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp
from langgraph.graph import add_messages
from langgraph.types import Command

from routefit.langchain.errors import RouteSkipped, error_for
from routefit.langchain.history import compaction_update, edits, ledger_in, with_metadata
from routefit.langchain.translation import LangChainDialect, history_prompt, read_answer, route_of
from routefit.langchain.watcher import CallWatcher
from routefit.runtime.adapting import Adapter, ModelStep
from routefit.runtime.driver import Driver
from routefit.runtime.effects import Program
from routefit.runtime.metadata import metadata_of
from routefit_core import MessageTooLong, Route, Served
from routefit_core.references.staging import with_served_blocks
from routefit_core.routing import Done, Replied, Send
from routefit_core.routing.phases import Compacting
from routefit_core.routing.state import Owner
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, read_failure
from routefit_core.wire.shapes import dig

FallbackOn: TypeAlias = tuple[type[Exception], ...] | Callable[[Exception], bool]
Handler: TypeAlias = Callable[[ModelRequest[Any]], Any]


class LangChainStep(ModelStep):
    def __init__(self, adapter: Adapter, request: ModelRequest[Any], fallback_on: FallbackOn) -> None:
        super().__init__(adapter, ledger_in(request.state.get("messages") or request.messages))
        self._fallback_on = fallback_on
        self._saw_another_model = False
        self.reached_a_model = False
        self.is_stream = _has_stream_reader()

    def route(
        self, request: ModelRequest[Any], fallbacks: Sequence[Any], handler: Handler
    ) -> Program[ModelResponse[Any] | ExtendedModelResponse[Any]]:
        models = {self._enrol(model): model for model in (request.model, *fallbacks)}
        prompt = Prompt(LangChainDialect(request, models), tuple(request.messages))
        if fallbacks or self.adapter.setup.compaction:
            driver = self.begin(list(models), prompt, Owner.ROUTEFIT)
        else:
            driver = self.offer(next(iter(models)), prompt, Owner.SILENT_FRAMEWORK)
        yield from driver.drive(partial(self._call, handler))
        if driver.served is None:
            raise _failure(driver, list(models))
        return self._stored(request, driver.served)

    def _enrol(self, model: Any) -> Route:
        return self.enrol(model, route_of(model), lambda: dig(getattr(model, "profile", None), "max_input_tokens"))

    def _call(self, handler: Handler, sent: Send) -> Program[Replied]:
        request: ModelRequest[Any] = sent.request
        with CallWatcher() as watcher, _unstreamed() if sent.is_summary else nullcontext():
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
        return Replied(reply, outcome, received=_received(request, sent.route, watcher))

    def _falls_back(self, error: Exception) -> bool:
        if isinstance(error, GraphBubbleUp):
            return False
        rule = self._fallback_on
        return isinstance(error, rule) if isinstance(rule, tuple | type) else rule(error)

    def _stored(
        self, request: ModelRequest[Any], served: Served[Any]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        """Put the ledger on the answer, and the summary and the served blocks in the stored history."""
        metadata = metadata_of(self.ledger, None if self._saw_another_model else served)
        result = [with_metadata(one, metadata) if isinstance(one, AIMessage) else one for one in served.response.result]
        response = ModelResponse(result, served.response.structured_response)
        history: list[Any] = request.state["messages"]
        update = []
        if served.compaction and self.driver and isinstance(compacted := self.driver.state, Compacting):
            update = compaction_update(history, request.messages, compacted.prompt.messages)
            history = cast("list[Any]", add_messages(list(history), list(update)))
        if self.adapter.sessions_for:
            blocks = self.blocks.get(served.route, ())
            update += edits(
                history, with_served_blocks(history_prompt(history), blocks, self.ledger.renderings).messages
            )
        return ExtendedModelResponse(response, Command(update={"messages": update})) if update else response


def _has_stream_reader() -> bool:
    """LangChain streams a model's tokens whenever one of the run's callbacks taps them."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return any(hasattr(one, "tap_output_iter") for one in getattr(callbacks, "handlers", ()))


@contextmanager
def _unstreamed() -> Iterator[None]:
    """Keep a model call out of the user's stream."""
    config = var_child_runnable_config.get() or {}
    token = var_child_runnable_config.set({**config, "tags": [*config.get("tags", ()), TAG_NOSTREAM]})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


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
    attempts = driver.routing.attempts[::-1]
    action = driver.state.action
    if isinstance(action, Done) and isinstance(failure := action.result.failure(), MessageTooLong):
        return RouteSkipped(failure.headline)
    return driver.routing.problem or error_for(next((one for one in attempts if one.route == chain[-1]), attempts[0]))
