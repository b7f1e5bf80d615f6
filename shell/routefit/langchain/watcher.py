"""See which chat model really runs, since a middleware listed after ours can switch it."""

from contextvars import ContextVar
from typing import Any, Self

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from routefit.langchain.translation import names_in, settings_of
from routefit_core.wire.shapes import dig


class CallWatcher(BaseCallbackHandler):
    """Notes which chat models really start during one call of the handler."""

    run_inline = True

    def __init__(self) -> None:
        self.started: list[tuple[object, object]] = []

    def __enter__(self) -> Self:
        self._token = _watcher.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _watcher.reset(self._token)

    def on_chat_model_start(self, serialized: dict[str, Any], messages: Any, **details: Any) -> None:
        if not dig(details, "metadata", "lc_source"):  # Or it is a middleware's own side call.
            self.started.append((dig(details, "metadata", "ls_model_name"), serialized))

    def saw_another_than(self, model: Any) -> bool:
        if not self.started:
            return False
        (name, last), first = self.started[-1], self.started[0]
        names = names_in(settings_of(model))
        same_name = not names or not isinstance(name, str) or any(own.endswith(name) for own in names)
        return not same_name or last != first[1]


_watcher = ContextVar[CallWatcher | None]("routefit_watcher", default=None)

register_configure_hook(_watcher, inheritable=False)
