"""See what a model really gets after later middleware, through one of LangChain's callbacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

from attrs import field, frozen
from langchain.agents.middleware import ModelRequest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import RunnableConfig, merge_configs, var_child_runnable_config

from routefit.langchain import translation
from routefit.runtime.effects import Program, arun, run
from routefit_core import Request
from routefit_core._internal import dig
from routefit_core.routing import CLEARED


@frozen(kw_only=True)
class ModelCall:
    """A call that a chat model is about to make. `model` is that model as LangChain describes it."""

    model: object = field(repr=False)
    model_name: str | None
    messages: list[Any] = field(repr=False)
    tools: list[Any] | None = field(repr=False)

    def changed_from(self, request: ModelRequest[Any]) -> Request | None:
        """This call as plain data, if later middleware has changed it."""
        has_same_tools = self.tools is None or len(self.tools) == len(request.tools)
        if has_same_tools and self.messages == [*filter(None, [request.system_message]), *request.messages]:
            return None
        system = self.messages[0] if self.messages and self.messages[0].type == "system" else None
        changed = request.override(system_message=system, tools=request.tools if self.tools is None else self.tools)
        forms = translation.forms_of(list(map(_marked_if_cleared, self.messages[1:] if system else self.messages)))
        return translation.plain_request(changed, request.model, forms)


def _marked_if_cleared(message: Any) -> Any:
    """LangChain's context editing notes what it has cleared. The core is told so, whatever the host's placeholder."""
    editing = dig(message.response_metadata, "context_editing")
    if dig(editing, "cleared"):
        return message.model_copy(update={"content": CLEARED})
    if cleared_ids := dig(editing, "cleared_tool_inputs"):
        calls = [one | {"args": CLEARED} if one["id"] in cleared_ids else one for one in message.tool_calls]
        return message.model_copy(update={"tool_calls": calls})
    return message


type Gate = Callable[[ModelCall], Program[None]]
"""Runs just before a model is called, and may raise `Stopped`."""


class Stopped(BaseException):
    """Ends a call before it reaches the model. It is no `Exception`, so that no later middleware retries it."""

    def tidy_up(self) -> None:
        """LangChain has made a coroutine for each later callback, and Python would warn that they never ran."""
        for frame, _ in walk_tb(self.__traceback__):
            for waiting in (*frame.f_locals.get("inline_tasks", ()), *frame.f_locals.get("non_inline_tasks", ())):
                waiting.close()


class CallWatcher(BaseCallbackHandler):
    """Notes the chat models' calls during one call of the handler."""

    run_inline = True

    def __init__(self, source: str | None, gate: Gate | None) -> None:
        self._source = source
        self._gate = gate
        self.calls: list[ModelCall] = []
        self.counts_streamed = 0

    def on_chat_model_start(self, serialized: dict[str, Any], messages: Any, **details: Any) -> Any:
        run(self._note(serialized, messages, details))

    def on_llm_new_token(self, token: Any, **details: Any) -> None:
        if dig(details, "chunk", "message", "usage_metadata", "input_tokens"):
            self.counts_streamed += 1

    def saw_another_than(self, model: Any) -> bool:
        if not self.calls:
            return False
        last = self.calls[-1]
        return last.model != self.calls[0].model or not translation.is_named(model, last.model_name)

    def _note(self, serialized: dict[str, Any], messages: Any, details: dict[str, Any]) -> Program[None]:
        if dig(details, "metadata", "lc_source") != self._source:  # It is a middleware's own side call.
            return
        call = ModelCall(
            model=serialized,
            model_name=dig(details, "metadata", "ls_model_name"),
            messages=messages[0],
            tools=dig(details, "invocation_params", "tools"),
        )
        if self._gate:
            yield from self._gate(call)
        self.calls.append(call)
        self.counts_streamed = 0


class _AsyncCallWatcher(CallWatcher):
    async def on_chat_model_start(self, serialized: dict[str, Any], messages: Any, **details: Any) -> None:
        await arun(self._note(serialized, messages, details))


@contextmanager
def watching(config: RunnableConfig, gate: Gate | None, *, is_async: bool) -> Iterator[CallWatcher]:
    """Add a watcher and this `config` to the run's own, which every model call in the block inherits."""
    kind = _AsyncCallWatcher if gate and is_async else CallWatcher
    watcher = kind(dig(config, "metadata", "lc_source"), gate)
    merged = merge_configs(var_child_runnable_config.get(), {**config, "callbacks": [watcher]})
    # It goes first, so that no tracer sees the start of a call that is stopped.
    handlers: Any = getattr(merged["callbacks"], "handlers", merged["callbacks"])
    handlers.sort(key=lambda handler: handler is not watcher)
    token = var_child_runnable_config.set(merged)
    try:
        yield watcher
    finally:
        var_child_runnable_config.reset(token)
