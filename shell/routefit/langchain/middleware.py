"""Route each of LangChain's model calls, and stage cited text at the start of a run. See ADRs 0020 and 0025."""

import time
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import Runnable
from langchain_core.runnables.config import RunnableConfig, merge_configs, var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from routefit.langchain import translation
from routefit.runtime.adapting import TOOL_PARTS, Adapter, ModelStep, SessionsFor
from routefit.runtime.effects import Program, arun, run
from routefit.services.capacity import CapacityOption, CatalogOption
from routefit.services.options import Setup
from routefit.services.sources import SessionSource
from routefit.services.store import Store
from routefit_core import BadInput, BudgetPolicy, CompactionPolicy, Request, RoutingPolicy, Served, hosting
from routefit_core.routing import Owner, Replied, Send, Summarise

FallbackOn: TypeAlias = tuple[type[Exception], ...] | Callable[[Exception], bool]
Handler: TypeAlias = Callable[[ModelRequest[Any]], Any]
Response: TypeAlias = ModelResponse[Any] | ExtendedModelResponse[Any]
_MOST_NOTES = 2_048
_AS_A_SUMMARY: RunnableConfig = {"tags": [TAG_NOSTREAM], "metadata": {"lc_source": "summarization"}}
"""How LangChain marks its own summaries. It also keeps the call out of the user's stream."""


class RouteFitMiddleware(AgentMiddleware[Any, Any, Any]):
    """Falls back from the agent's model to `fallbacks`, asking first those that can take the conversation.

    `fallbacks` and `fallback_on` are as for `ModelFallbackMiddleware`. With no `fallbacks`, it judges each model that
    the middleware before it chooses. `sessions` is one source for all runs, and `sessions_for` gives each `Runtime`
    its own. The other options are the `Router`'s.
    """

    def __init__(
        self,
        *fallbacks: str | BaseChatModel,
        fallback_on: FallbackOn = (Exception,),
        sessions: SessionSource | None = None,
        sessions_for: SessionsFor | None = None,
        capacity: CapacityOption = (),
        catalog: CatalogOption = True,
        budget: BudgetPolicy = BudgetPolicy(),  # noqa: B008
        policy: RoutingPolicy = RoutingPolicy(),  # noqa: B008
        clock: Callable[[], float] = time.time,
        compact: bool | CompactionPolicy = False,
        store: Store | None = None,
    ) -> None:
        setup = Setup(
            capacity=capacity, catalog=catalog, budget=budget, policy=policy, clock=clock, compact=compact, store=store
        )
        self._adapter = Adapter(setup, sessions, sessions_for)
        if not all(isinstance(model, str | Runnable) for model in fallbacks):
            raise BadInput("each fallback must be a chat model or its name, as an argument of its own")
        self._fallbacks = [init_chat_model(model) if isinstance(model, str) else model for model in fallbacks]
        self._fallback_on = fallback_on
        self._reached_a_model: deque[tuple[str | None, bool]] = deque(maxlen=_MOST_NOTES)
        """By the id of a message with staged text. A failed run stores nothing, so only this process can know."""

    @property
    def session_tool(self) -> BaseTool:
        """A tool that searches this conversation, and the sessions that its user cited. List it in `tools`."""

        def search(runtime: ToolRuntime[Any, Any], arguments: object) -> Program[str]:
            messages = runtime.state["messages"]
            stored = [one.response_metadata for one in messages]
            return self._adapter.search(translation.history_prompt(messages), stored, get_runtime(), arguments)

        def call(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
            return run(search(runtime, arguments))

        async def acall(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
            return await arun(search(runtime, arguments))

        name, description, schema = TOOL_PARTS
        return _ToolOfAnyArguments(name=name, description=description, args_schema=schema, func=call, coroutine=acall)

    def before_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return run(self._stage(state["messages"], runtime)) if self._adapter.cites else None

    async def abefore_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return await arun(self._stage(state["messages"], runtime)) if self._adapter.cites else None

    def wrap_model_call(self, request: ModelRequest[Any], handler: Handler) -> Response:
        return run(self._route(request, handler, is_async=False))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Handler) -> Response:
        return await arun(self._route(request, handler, is_async=True))

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        return _marked(handler(request)) if self._adapter.cites else handler(request)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return _marked(await handler(request)) if self._adapter.cites else await handler(request)

    def _stage(self, messages: list[Any], runtime: Runtime[Any]) -> Program[dict[str, Any] | None]:
        history = translation.history_prompt(messages)
        if (at := hosting.stage_position(history)) is not None:
            history = hosting.after_a_stopped_run(
                history, reached_a_model=dict(self._reached_a_model).get(messages[at].id)
            )
        staged = yield from self._adapter.stage(history, _thread_id(runtime), runtime, is_vouched=True)
        if (at := hosting.stage_position(staged)) is not None:
            self._reached_a_model.append((messages[at].id, False))
        return {"messages": changed} if (changed := translation.edits(staged, messages)) else None

    def _route(self, request: ModelRequest[Any], handler: Handler, *, is_async: bool) -> Program[Response]:
        step = LangChainStep(self._adapter, request, handler, self._fallback_on)
        try:
            return (yield from step.route(self._fallbacks, is_async=is_async))
        except BaseException:
            messages = request.state["messages"] if step.reached_a_model and self._adapter.cites else []
            if (at := hosting.stage_position(translation.history_prompt(messages))) is not None:
                self._reached_a_model.append((messages[at].id, True))
            raise


class _ToolOfAnyArguments(StructuredTool):
    """A model may name an argument anything, and "self" would clash with the parent's signature."""

    def _run(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        return self.func and self.func(**arguments)

    async def _arun(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        return self.coroutine and await self.coroutine(**arguments)


def _thread_id(runtime: object) -> str | None:
    return getattr(getattr(runtime, "execution_info", None), "thread_id", None)


def _marked(result: Any) -> Any:
    """Mark each message that a tool adds in the user's role."""
    if isinstance(result, list):
        return list(map(_marked, result))
    if not (isinstance(result, Command) and isinstance(result.update, dict) and result.update.get("messages")):
        return result
    added = result.update["messages"]
    messages = [
        one.model_copy(update={"additional_kwargs": {**one.additional_kwargs, hosting.FROM_A_TOOL: True}})
        if isinstance(one, HumanMessage)
        else one
        for one in convert_to_messages(added if isinstance(added, list) else [added])
    ]
    return replace(result, update={**result.update, "messages": messages})


class LangChainStep(ModelStep):
    def __init__(self, adapter: Adapter, request: ModelRequest[Any], handler: Handler, fallback_on: FallbackOn) -> None:
        stored = [one.response_metadata for one in request.state.get("messages") or request.messages]
        super().__init__(adapter, stored, _thread_id(request.runtime))
        self._request = request
        self._handler = handler
        self._fallback_on = fallback_on
        self._saw_another_model = self.reached_a_model = False
        self.is_staged = adapter.cites
        # LangChain streams a model's tokens whenever one of the run's callbacks taps them.
        callbacks = hosting.dig(var_child_runnable_config.get(), "callbacks")
        self.is_stream = any(hasattr(one, "tap_output_iter") for one in getattr(callbacks, "handlers", ()))

    def route(self, fallbacks: Sequence[Any], *, is_async: bool) -> Program[Response]:
        request, forms, requests = self._request, translation.forms_of(self._request.messages), {}
        for given in (request.model, *fallbacks):
            model = copy(given) if any(given is one for one in self.models.values()) else given  # Listed twice: a retry
            profile = getattr(model, "profile", None)
            route = self.enrol(model, translation.route_of(model), partial(hosting.dig, profile, "max_input_tokens"))
            requests[route] = translation.plain_request(request, model, forms)
            if prober := translation.prober_of(model, request, is_async=is_async):
                self.probers[route] = prober
        # With no fallback of its own, it may be listed after the framework's.
        driver = self.begin(requests, Owner.ROUTEFIT, is_open=not (fallbacks or self.adapter.setup.compaction))
        yield from driver.drive(self._call)
        if driver.state.served is None:
            raise translation.error_of(driver.state)
        return self._stored(driver.state.served)

    def _call(self, sent: Send | Summarise) -> Program[Replied]:
        request = translation.request_for(sent, self._request, self.models[sent.route], sent.prompt)
        with _watching(_AS_A_SUMMARY if isinstance(sent, Summarise) else {}) as watcher:
            try:
                outcome = yield self._handler(request)
            except Exception as error:
                outcome = error
            finally:
                self.reached_a_model |= bool(watcher.models)
        if isinstance(outcome, Exception) and not self._falls_back(outcome):
            return Replied(hosting.Bug(outcome), outcome, committed=isinstance(outcome, GraphBubbleUp))
        self._saw_another_model = watcher.saw_another_than(request.model)
        if self._saw_another_model:  # The count or the error is another model's, so nothing is learned.
            order = "List RouteFitMiddleware after any middleware that switches models, or give it the fallbacks."
            warnings.warn(
                f"RouteFitMiddleware saw {sent.route}, but another model was called. {order}", RuntimeWarning, 2
            )
            return Replied(hosting.UNEXPLAINED if isinstance(outcome, Exception) else hosting.Answer(), outcome)
        is_sum = watcher.counts_streamed > 1  # The framework adds up the counts of a stream's chunks.
        reply = (
            hosting.read_failure(outcome)
            if isinstance(outcome, Exception)
            else translation.read_answer(outcome, is_sum)
        )
        return Replied(reply, outcome, received=watcher.received(request))

    def _falls_back(self, error: Exception) -> bool:
        if isinstance(error, GraphBubbleUp):
            return False
        rule = self._fallback_on
        return isinstance(error, rule) if isinstance(rule, tuple | type) else rule(error)

    def _stored(self, served: Served[Any]) -> Response:
        """Put the ledger and any new summary on the answer, and the served blocks in the stored history."""
        metadata, result = self.metadata(None if self._saw_another_model else served), list(served.response.result)
        if (at := next((at for at, one in enumerate(result) if isinstance(one, AIMessage)), None)) is not None:
            result[at] = result[at].model_copy(update={"response_metadata": result[at].response_metadata | metadata})
        response = ModelResponse(result, served.response.structured_response)
        update = self._changed_history(served)
        return ExtendedModelResponse(response, Command(update={"messages": update})) if update else response

    def _changed_history(self, served: Served[Any]) -> list[Any]:
        """The stored messages that get the served blocks, or lose a voided summary. Their ids keep them in place."""
        history = self._request.state.get("messages") or []
        changed = []
        if self.is_staged:
            blocks = self.blocks.get(served.route, ())
            changed += translation.edits(
                hosting.with_served_blocks(translation.history_prompt(history), blocks), history
            )
        for message in history:
            if (metadata := self.without_voided(message.response_metadata)) is not None and message.id:
                changed.append(message.model_copy(update={"response_metadata": metadata}))
        return changed


class CallWatcher(BaseCallbackHandler):
    """Notes which chat models start during one call of the handler, and what the last of them is given."""

    run_inline = True

    def __init__(self, source: str | None) -> None:
        self._source = source
        self.models: list[object] = []
        self.counts_streamed = 0

    def on_chat_model_start(self, serialized: dict[str, Any], messages: Any, **details: Any) -> None:
        if hosting.dig(details, "metadata", "lc_source") == self._source:  # Or it is a middleware's own side call.
            self.models.append(serialized)
            self._messages, self._details, self.counts_streamed = messages[0], details, 0

    def on_llm_new_token(self, token: Any, **details: Any) -> None:
        self.counts_streamed += bool(hosting.dig(details, "chunk", "message", "usage_metadata", "input_tokens"))

    def saw_another_than(self, model: Any) -> bool:
        if not self.models:
            return False
        return self.models[-1] != self.models[0] or not translation.is_named(
            model, hosting.dig(self._details, "metadata", "ls_model_name")
        )

    def received(self, request: ModelRequest[Any]) -> Request | None:
        """The request that the model got, if a later middleware changed it."""
        if not self.models:
            return None
        messages, tools = self._messages, hosting.dig(self._details, "invocation_params", "tools")
        system = messages[0] if messages and messages[0].type == "system" else None
        has_same_tools = tools is None or len(tools) == len(request.tools)
        if has_same_tools and messages == [*filter(None, [request.system_message]), *request.messages]:
            return None
        changed = request.override(system_message=system, tools=request.tools if tools is None else tools)
        return translation.plain_request(
            changed, request.model, translation.forms_of(messages[1:] if system else messages)
        )


@contextmanager
def _watching(config: RunnableConfig) -> Iterator[CallWatcher]:
    """Add a watcher and this `config` to the run's own, which every model call in the block inherits."""
    watcher = CallWatcher(hosting.dig(config, "metadata", "lc_source"))
    merged = merge_configs(var_child_runnable_config.get(), {**config, "callbacks": [watcher]})
    token = var_child_runnable_config.set(merged)
    try:
        yield watcher
    finally:
        var_child_runnable_config.reset(token)
