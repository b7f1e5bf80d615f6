"""Route each of LangChain's model calls, and keep what was learned in its messages."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, Unpack

from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from routefit.langchain.citing import CitingHooks, session_tool
from routefit.langchain.stages import Stages
from routefit.langchain.step import FallbackOn, LangChainStep
from routefit.runtime.adapting import Adapter, AdapterOptions
from routefit.runtime.effects import Program, arun, run
from routefit_core import BadInput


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
