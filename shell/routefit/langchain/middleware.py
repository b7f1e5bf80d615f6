"""Route each of LangChain's model calls, and stage cited text at the start of a run. See ADRs 0020 and 0025."""

import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain.chat_models import init_chat_model
from langchain.tools import ToolRuntime
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from routefit.langchain import translation
from routefit.langchain.step import FallbackOn, Handler, LangChainStep, Response
from routefit.runtime.adapting import TOOL_PARTS, Adapter, SessionsFor
from routefit.runtime.effects import Program, arun, run
from routefit.services.capacity import CapacityOption, CatalogOption
from routefit.services.options import Setup
from routefit.services.sources import SessionSource
from routefit.services.store import Store
from routefit_core import BadInput, BudgetPolicy, CompactionPolicy, RoutingPolicy, hosting

_MOST_NOTES = 2_048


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

        def search(runtime: ToolRuntime[Any, Any], arguments: dict[str, Any]) -> Program[str]:
            answers = (one for one in reversed(runtime.state["messages"]) if isinstance(one, AIMessage))
            answer = next(answers, AIMessage(""))
            asked = next((one["args"] for one in answer.tool_calls if one["id"] == runtime.tool_call_id), {})
            if "runtime" in asked:  # The framework takes that name for its own. What a guard took out stays out.
                arguments = arguments | {"runtime": asked["runtime"]}
            return self._adapter.search(answer.response_metadata, get_runtime(), arguments)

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
        staged = yield from self._adapter.stage(history, translation.thread_id(runtime), runtime, is_vouched=True)
        if (at := hosting.stage_position(staged)) is not None:
            self._reached_a_model.append((messages[at].id, False))
        return {"messages": changed} if (changed := translation.edits(staged, messages)) else None

    def _route(self, request: ModelRequest[Any], handler: Handler, *, is_async: bool) -> Program[Response]:
        step = LangChainStep(self._adapter, request, handler, self._fallback_on, is_async=is_async)
        try:
            return (yield from step.route(self._fallbacks))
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
