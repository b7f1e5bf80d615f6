"""One model step in LangChain: call the handler for each route in turn, and store what was learned. See ADR 0020."""

import warnings
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

from attrs import evolve
from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from routefit.langchain import probing, translation
from routefit.langchain.watching import CallWatcher, Gate, ModelCall, Stopped, watching
from routefit.runtime.adapting import Adapter, ModelStep
from routefit.runtime.effects import Program
from routefit_core import SESSION_TOOL, Route, Served, hosting
from routefit_core._internal import dig
from routefit_core.routing import Owner, Probe, Probed, Replied, Send, Summarise

type FallbackOn = tuple[type[Exception], ...] | Callable[[Exception], bool]
type Handler = Callable[[ModelRequest[Any]], Any]
type Response = ModelResponse[Any] | ExtendedModelResponse[Any]
_AS_A_SUMMARY: RunnableConfig = {"tags": [TAG_NOSTREAM], "metadata": {"lc_source": "summarization"}}
"""How LangChain marks its own summaries. It also keeps the call out of the user's stream."""
_CALLS_THE_MODEL = "_execute_model"
"""How the last middleware's handler is named. If that changes, later middleware is assumed, which is the safe side."""
_ANOTHER_MODEL = (
    "RouteFitMiddleware saw {route}, but another model was called. "
    "List RouteFitMiddleware after any middleware that switches models, or give it the fallbacks."
)


class LangChainStep(ModelStep):
    def __init__(
        self, adapter: Adapter, request: ModelRequest[Any], handler: Handler, fallback_on: FallbackOn, *, is_async: bool
    ) -> None:
        stored = [one.response_metadata for one in request.state.get("messages") or request.messages]
        super().__init__(adapter, stored, translation.thread_id(request.runtime))
        self._request = request
        self._handler = handler
        self._fallback_on = fallback_on
        self._is_async = is_async
        self._saw_another_model = False
        self._last_call: ModelCall | None = None
        self._made_with_a_probe: dict[Route, Replied] = {}
        self.reached_a_model = False
        self.is_staged = adapter.cites
        # LangChain streams a model's tokens whenever one of the run's callbacks taps them.
        callbacks = dig(var_child_runnable_config.get(), "callbacks")
        self.is_stream = any(hasattr(one, "tap_output_iter") for one in getattr(callbacks, "handlers", ()))

    def route(self, fallbacks: Sequence[Any]) -> Program[Response]:
        forms = translation.forms_of(self._request.messages)
        requests = {}
        for given in (self._request.model, *fallbacks):
            is_retry = any(given is one for one in self.models.values())  # A model that is listed twice
            model = copy(given) if is_retry else given
            profile = getattr(model, "profile", None)
            route = self.enrol(model, translation.route_of(model), partial(dig, profile, "max_input_tokens"))
            requests[route] = translation.plain_request(self._request, model, forms)
            if probing.can_probe(model):
                self.probers[route] = self._probe
        # With no fallback of its own, it may be listed after the framework's.
        is_open = not (fallbacks or self.adapter.setup.compaction)
        is_last = getattr(self._handler, "__name__", "").startswith(_CALLS_THE_MODEL)
        driver = self.begin(requests, Owner.ROUTEFIT, is_open=is_open, has_later_middleware=not is_last)
        yield from driver.drive(self._call)
        if (served := driver.state.served) is None:
            raise translation.error_of(driver.state)
        calls = [call for one in served.response.result if isinstance(one, AIMessage) for call in one.tool_calls]
        if searches := [call["args"] for call in calls if call["name"] == SESSION_TOOL["name"]]:
            yield from self.search(translation.history_prompt(self._request.messages), searches)
        return self._with_what_is_stored(served)

    def _call(self, sent: Send | Summarise) -> Program[Replied]:
        return self._made_with_a_probe.pop(sent.route, None) or (yield from self._through_the_handler(sent, None))

    def _probe(self, probe: Probe) -> Program[Probed]:
        """Probe from inside the call, where later middleware has had its say, and let the call go on if it should."""
        request = translation.request_for(probe.waiting, self._request, self.models[probe.route])
        if probe.reply and self._last_call:
            return (yield from probing.probe_of_call(probe, request, self._last_call, is_async=self._is_async))
        probed = Probed(rendered=None, running=None)

        def gate(call: ModelCall) -> Program[None]:
            nonlocal probed
            if translation.is_named(request.model, call.model_name):  # What is meant for another, Ollama never gets.
                probed = yield from probing.probe_of_call(probe, request, call, is_async=self._is_async)
                probed = evolve(probed, received=call.changed_from(request))
                if not self.goes_on_with(probe.waiting, probed):
                    raise Stopped

        if not probe.reply:
            try:
                replied = yield from self._through_the_handler(probe.waiting, gate)
            except Stopped as stopped:
                stopped.tidy_up()
                return probed
            if self.goes_on_with(probe.waiting, probed):
                self._made_with_a_probe[probe.route] = replied
        return probed

    def _through_the_handler(self, sent: Send | Summarise, gate: Gate | None) -> Program[Replied]:
        request = translation.request_for(sent, self._request, self.models[sent.route])
        with watching(_AS_A_SUMMARY if isinstance(sent, Summarise) else {}, gate, is_async=self._is_async) as watcher:
            try:
                outcome = yield self._handler(request)
            except Exception as error:
                outcome = error
            finally:
                self.reached_a_model |= bool(watcher.calls)
        return self._replied(sent.route, request, outcome, watcher)

    def _replied(self, route: Route, request: ModelRequest[Any], outcome: Any, watcher: CallWatcher) -> Replied:
        is_error = isinstance(outcome, Exception)
        if is_error and not self._falls_back(outcome):
            return Replied(hosting.Bug(outcome), outcome, committed=isinstance(outcome, GraphBubbleUp))
        self._last_call = watcher.calls[-1] if watcher.calls else None
        received = self._last_call.changed_from(request) if self._last_call else None
        self._saw_another_model = watcher.saw_another_than(request.model)
        if self._saw_another_model:  # The count or the error is another model's, so nothing is learned from it.
            warnings.warn(_ANOTHER_MODEL.format(route=route), RuntimeWarning, stacklevel=2)
            return Replied(hosting.UNEXPLAINED if is_error else hosting.Answer(), outcome, received=received)
        is_sum = watcher.counts_streamed > 1  # The framework adds up the counts of a stream's chunks.
        reply = hosting.read_failure(outcome) if is_error else translation.read_answer(outcome, is_sum)
        return Replied(reply, outcome, received=received)

    def _falls_back(self, error: Exception) -> bool:
        if isinstance(error, GraphBubbleUp):
            return False
        rule = self._fallback_on
        return isinstance(error, rule) if isinstance(rule, tuple | type) else rule(error)

    def _with_what_is_stored(self, served: Served[Any]) -> Response:
        """Put the ledger and any new summary on the answer, and the served blocks in the stored history."""
        metadata = self.metadata(None if self._saw_another_model else served)
        result = list(served.response.result)
        for at, message in enumerate(result):
            if isinstance(message, AIMessage):
                result[at] = message.model_copy(update={"response_metadata": message.response_metadata | metadata})
                break
        response = ModelResponse(result, served.response.structured_response)
        update = self._changed_history(served)
        return ExtendedModelResponse(response, Command(update={"messages": update})) if update else response

    def _changed_history(self, served: Served[Any]) -> list[Any]:
        """The stored messages that get the served blocks, or lose a voided summary. Their ids keep them in place."""
        history = self._request.state.get("messages") or []
        changed = []
        if self.is_staged:
            blocks = self.blocks.get(served.route, ())
            settled = hosting.with_served_blocks(translation.history_prompt(history), blocks)
            changed += translation.edits(settled, history)
        for message in history:
            if (metadata := self.without_voided(message.response_metadata)) is not None and message.id:
                changed.append(message.model_copy(update={"response_metadata": metadata}))
        return changed
