"""Drive the core's machine through one of LangChain's model steps."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Self, TypeAlias

from attrs import frozen
from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError, LangChainException
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from routefit.langchain.probes import prober_of
from routefit.langchain.translation import (
    forms_of,
    history_prompt,
    messages_of,
    names_in,
    plain_request,
    read_answer,
    request_for,
    route_of,
    settings_of,
)
from routefit.runtime.adapting import Adapter, ModelStep, latest_ledger
from routefit.runtime.effects import Program
from routefit_core import Attempt, BadInput, Failed, Ledger, MessageTooLong, Request, Route, Served
from routefit_core.fallback.outcomes import explain
from routefit_core.references.staging import with_served_blocks
from routefit_core.routing import Probe, Replied, Send, State, Summarise
from routefit_core.routing.state import Owner
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, read_failure
from routefit_core.wire.shapes import dig

FallbackOn: TypeAlias = tuple[type[Exception], ...] | Callable[[Exception], bool]
Handler: TypeAlias = Callable[[ModelRequest[Any]], Any]
_SUMMARY_SOURCE = "summarization"


class RouteSkipped(ContextOverflowError):
    """The conversation is too long for a model, by that model's own earlier calls or by its spoilt answer."""


class RouteUnfit(LangChainException):
    """A model was passed over, for a reason that calls for no compaction."""


def error_for(attempt: Attempt) -> Exception:
    """A model's own error where it has one. Whatever compaction can cure is the framework's overflow error."""
    if not (isinstance(attempt, Failed) and isinstance(error := attempt.error, Exception)):
        return (RouteSkipped if attempt.needs_compaction else RouteUnfit)(explain(attempt))
    if not attempt.needs_compaction or isinstance(error, ContextOverflowError):
        return error
    return _as_an_overflow(error)


def _as_an_overflow(error: Exception) -> Exception:
    kind: type = type(error)
    overflow = _also_an_overflow(kind).__new__(_also_an_overflow(kind), *error.args)
    overflow.args, overflow.__cause__ = error.args, error
    vars(overflow).update(vars(error))
    return overflow


@cache
def _also_an_overflow(kind: type) -> type[Exception]:
    """As with LangChain's own errors, code that catches the SDK's class keeps working."""

    def reduce(overflow: Exception) -> tuple[object, ...]:
        return _as_an_overflow, (overflow.__cause__,)

    return type(kind.__name__, (kind, ContextOverflowError), {"__reduce__": reduce})


@frozen
class Started:
    name: object
    serialized: object
    messages: list[Any]
    tools: list[Any] | None


class CallWatcher(BaseCallbackHandler):
    """Notes which chat models start during one call of the handler."""

    run_inline = True

    def __init__(self, source: str | None) -> None:
        self._source = source
        self.started: list[Started] = []
        self.counts_streamed = 0

    def __enter__(self) -> Self:
        self._token = _watcher.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _watcher.reset(self._token)

    def on_chat_model_start(self, serialized: dict[str, Any], messages: Any, **details: Any) -> None:
        if dig(details, "metadata", "lc_source") == self._source:  # Or it is a middleware's own side call.
            name, tools = dig(details, "metadata", "ls_model_name"), dig(details, "invocation_params", "tools")
            self.started.append(Started(name, serialized, messages[0], tools))
            self.counts_streamed = 0

    def on_llm_new_token(self, token: Any, **details: Any) -> None:
        self.counts_streamed += bool(dig(details, "chunk", "message", "usage_metadata", "input_tokens"))

    def saw_another_than(self, model: Any) -> bool:
        if not self.started:
            return False
        last, own = self.started[-1], settings_of(model)
        names = names_in(own)
        # Azure reports a model with its version, and Bedrock the model behind a profile.
        aliases = [*names, *(f"{name}-{own.get('model_version')}" for name in names), str(own.get("base_model_id"))]
        same_name = not names or not isinstance(last.name, str) or any(one.endswith(last.name) for one in aliases)
        return not same_name or last.serialized != self.started[0].serialized


_watcher = ContextVar[CallWatcher | None]("routefit_watcher", default=None)

register_configure_hook(_watcher, inheritable=False)


def ledger_in(messages: Sequence[Any]) -> Ledger:
    return latest_ledger(message.response_metadata for message in reversed(messages))


def with_metadata(message: Any, metadata: dict[str, Any]) -> Any:
    return message.model_copy(update={"response_metadata": message.response_metadata | metadata})


def edits(before: Sequence[Any], after: Sequence[Any]) -> list[Any]:
    """The messages that were changed in place. They keep their ids."""
    return [new for old, new in zip(before, after, strict=True) if new is not old]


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
