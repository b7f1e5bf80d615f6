"""See what really reaches which chat model, since a middleware listed after ours can change both."""

from contextvars import ContextVar
from typing import Any, Self

from attrs import frozen
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from routefit.langchain.translation import names_in, settings_of
from routefit_core.wire.shapes import dig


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
