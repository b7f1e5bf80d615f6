"""Ask Ollama whether a request fits, through a chat model's own client. ADR 0029 has the rules."""

from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import convert_to_openai_messages
from langchain_core.utils.function_calling import convert_to_openai_tool

from routefit.langchain.translation import innermost, output_tools, settings_of
from routefit.runtime.driver import Prober
from routefit.runtime.effects import Program, arun, run
from routefit.services.live import running_models, send_probe
from routefit_core.routing import Probe
from routefit_core.wire.ollama import PROBE_FLAG

_SHAPING = ("extra_body", "extra_headers", "extra_query", "reasoning_effort")


def prober_of(model: Any, build: Callable[[Probe], ModelRequest[Any]], *, is_async: bool) -> Prober | None:
    """`build` gives the request that a probe is made of. Only `ChatOpenAI` and `ChatOllama` can be probed."""
    inner = innermost(model)
    if client := vars(inner).get("root_async_client" if is_async else "root_client"):
        return Prober(
            lambda probe: send_probe(client, _chat_request(build(probe), probe)), lambda: running_models(client)
        )
    if not hasattr(inner, "_chat_params"):
        return None

    def ask(method: str, path: str, body: object = None) -> Any:
        # The `ollama` client's public methods refuse the probe's flag.
        client = inner._async_client if is_async else inner._client
        return (arun if is_async else run)(_json_of(client._request_raw(method, path, json=body)))

    return Prober(lambda probe: ask("POST", "/api/chat", _native_request(build(probe))), lambda: ask("GET", "/api/ps"))


def _chat_request(request: ModelRequest[Any], probe: Probe) -> dict[str, Any]:
    own = settings_of(request.model) | request.model_settings
    own = (own.get("model_kwargs") or {}) | own
    shaping = {name: own[name] for name in _SHAPING if own.get(name)}
    return {
        "model": probe.route.model,
        "messages": convert_to_openai_messages(_messages(request)),
        **_tools(request),
        **shaping,
    }


def _native_request(request: ModelRequest[Any]) -> dict[str, Any]:
    """With other options than the real call's, Ollama would load the model anew, and judge by another window."""
    settings = {**getattr(request.model, "kwargs", {}), **request.model_settings, **_tools(request), "stream": False}
    body: dict[str, Any] = innermost(request.model)._chat_params(_messages(request), **settings)
    return {name: value for name, value in body.items() if value is not None} | PROBE_FLAG


def _messages(request: ModelRequest[Any]) -> list[Any]:
    return [*filter(None, [request.system_message]), *request.messages]


def _tools(request: ModelRequest[Any]) -> dict[str, Any]:
    tools = [*map(convert_to_openai_tool, request.tools), *output_tools(request)]
    return {"tools": tools} if tools else {}


def _json_of(response: Any) -> Program[object]:
    return (yield response).json()
