"""Stage cited text at the start of a run, before any guard, and keep tools' messages from citing."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import HumanMessage, convert_to_messages
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from routefit.langchain.history import edits, ledger_in, with_metadata
from routefit.langchain.stages import Stages
from routefit.langchain.translation import history_prompt, messages_of
from routefit.runtime.adapting import Adapter
from routefit.runtime.citing import run_session_tool
from routefit.runtime.effects import Program, arun, run
from routefit.runtime.metadata import metadata_of
from routefit_core import SESSION_TOOL
from routefit_core.wire.frames import FROM_A_TOOL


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
