"""Route each of LangChain's model calls, and stage cited text at the start of a run, before any guard."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Unpack

from attrs import evolve
from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain.tools import ToolRuntime
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, convert_to_messages
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from routefit.langchain.step import FallbackOn, LangChainStep, edits, ledger_in, with_metadata
from routefit.langchain.translation import history_prompt, messages_of
from routefit.runtime.adapting import Adapter, AdapterOptions, metadata_of
from routefit.runtime.effects import Program, arun, run
from routefit.services.sources import run_session_tool
from routefit_core import SESSION_TOOL, BadInput, Ledger
from routefit_core.references.staging import left_over, stage_position
from routefit_core.wire.frames import FROM_A_TOOL

_MOST_IDS = 1_024


class Stages:
    """The latest messages that this process staged text in, by id. A run that fails stores nothing of its own."""

    def __init__(self) -> None:
        self._staged: deque[str] = deque(maxlen=_MOST_IDS)
        self._reached_a_model: deque[str] = deque(maxlen=_MOST_IDS)

    def note_staged(self, messages: Sequence[Any]) -> None:
        self._staged.extend(_staged_id(messages))

    def note_reached(self, messages: Sequence[Any]) -> None:
        self._reached_a_model.extend(_staged_id(messages))

    def with_withheld(self, ledger: Ledger, messages: Sequence[Any]) -> Ledger:
        """Mark as withheld any session that a guard stopped."""
        history = history_prompt(messages)
        if (at := stage_position(history)) is None:
            return ledger
        message_id = messages[at].id
        reached = message_id in self._reached_a_model if message_id in self._staged else None
        return evolve(ledger, renderings=left_over(history, at, ledger.renderings, reached_a_model=reached))


def _staged_id(messages: Sequence[Any]) -> list[str]:
    at = stage_position(history_prompt(messages))
    return [] if at is None else [messages[at].id]


class CitingHooks(AgentMiddleware[Any, Any, Any]):
    _adapter: Adapter
    _stages: Stages

    def before_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return run(self._stage(state["messages"], runtime))

    async def abefore_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return await arun(self._stage(state["messages"], runtime))

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        return _marked(handler(request))

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return _marked(await handler(request))

    def _stage(self, messages: list[Any], runtime: Runtime[Any]) -> Program[dict[str, Any] | None]:
        thread_id = getattr(getattr(runtime, "execution_info", None), "thread_id", None)
        history, stored = history_prompt(messages), ledger_in(messages)
        ledger = self._stages.with_withheld(stored, messages)
        prompt = yield from self._adapter.stage(history, ledger, thread_id, runtime, is_typed=True)
        self._stages.note_staged(staged := messages_of(prompt, messages))
        if ledger != stored:
            staged[-1] = with_metadata(staged[-1], metadata_of(ledger))
        changed = edits(messages, staged)
        return {"messages": changed} if changed else None


def _marked(result: Any) -> Any:
    """Mark each message that a tool adds in the user's role."""
    if isinstance(result, list):
        return list(map(_marked, result))
    if not (isinstance(result, Command) and isinstance(result.update, dict) and result.update.get("messages")):
        return result
    added = result.update["messages"]
    messages = [
        one.model_copy(update={"additional_kwargs": {**one.additional_kwargs, FROM_A_TOOL: True}})
        if isinstance(one, HumanMessage)
        else one
        for one in convert_to_messages(added if isinstance(added, list) else [added])
    ]
    return replace(result, update={**result.update, "messages": messages})


def session_tool(adapter: Adapter) -> BaseTool:
    def program(runtime: ToolRuntime[Any, Any], arguments: dict[str, Any]) -> Program[str]:
        messages = runtime.state["messages"]
        return run_session_tool(adapter.source(get_runtime()), history_prompt(messages), ledger_in(messages), arguments)

    def call(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
        return run(program(runtime, arguments))

    async def acall(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
        return await arun(program(runtime, arguments))

    name, description, schema = (SESSION_TOOL[key] for key in ("name", "description", "parameters"))
    return StructuredTool(name=name, description=description, args_schema=schema, func=call, coroutine=acall)


class MiddlewareOptions(AdapterOptions, total=False):
    """The router's options, and a session source."""


class RouteFitMiddleware(AgentMiddleware[Any, Any, Any]):
    """Falls back from the agent's model to `fallbacks`, asking first those that can take the conversation.

    `fallbacks` and `fallback_on` are as for `ModelFallbackMiddleware`. With no `fallbacks`, it judges each model that
    the middleware before it chooses.
    """

    def __new__(cls, *fallbacks: object, **options: object) -> RouteFitMiddleware:
        """LangChain adds a node to the graph for each hook that a class has, so only a citing one has more."""
        kind: type = cls
        cites = options.get("sessions") is not None or options.get("sessions_for") is not None
        return super().__new__(_with_citing(kind) if cites else cls)

    def __init__(
        self,
        *fallbacks: str | BaseChatModel,
        fallback_on: FallbackOn = (Exception,),
        **options: Unpack[MiddlewareOptions],
    ) -> None:
        super().__init__()
        if not all(isinstance(model, str | Runnable) for model in fallbacks):
            raise BadInput("each fallback must be a chat model or its name, as an argument of its own")
        self._adapter = Adapter(options)
        self._fallbacks = [init_chat_model(model) if isinstance(model, str) else model for model in fallbacks]
        self._fallback_on = fallback_on
        self._stages = Stages()

    @property
    def session_tool(self) -> BaseTool:
        """A tool that searches this conversation, and the sessions that its user cited. List it in `tools`."""
        return session_tool(self._adapter)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        return run(self._route(request, handler, is_async=False))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        return await arun(self._route(request, handler, is_async=True))

    def _route(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any], *, is_async: bool
    ) -> Program[ModelResponse[Any] | ExtendedModelResponse[Any]]:
        step = LangChainStep(self._adapter, request, self._fallback_on, is_async=is_async)
        try:
            return (yield from step.route(self._fallbacks, handler))
        except BaseException:
            if step.reached_a_model and self._adapter.sessions_for:
                self._stages.note_reached(request.state["messages"])
            raise


@cache
def _with_citing(kind: type) -> type[RouteFitMiddleware]:
    return type(kind.__name__, (kind, CitingHooks), {})
