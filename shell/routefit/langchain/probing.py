"""Ask Ollama whether a LangChain call fits, with just what that call gives the model. See ADR 0029."""

from functools import partial
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import convert_to_openai_messages

from routefit.langchain import translation
from routefit.langchain.watching import ModelCall
from routefit.runtime.effects import Program, arun, run
from routefit.services.probing import ask, running_models, send_probe
from routefit_core import hosting
from routefit_core._internal import dig, fields
from routefit_core.routing import Probe, Probed

_SHAPING = ("tools", "extra_body", "extra_headers", "extra_query", "reasoning_effort")


def can_probe(model: Any) -> bool:
    """Only `ChatOpenAI` and `ChatOllama` have a client to ask with."""
    inner = translation.innermost(model)
    if hasattr(inner, "_chat_params"):
        address = dig(inner._client, "_client").base_url
    else:
        address = getattr(vars(inner).get("root_client"), "base_url", None)
    return address is not None and not hosting.is_ollama_cloud(address)


def probe_of_call(probe: Probe, request: ModelRequest[Any], call: ModelCall, *, is_async: bool) -> Program[Probed]:
    """`request` is what routefit sent, and `call` what later middleware has made of it."""
    model = translation.innermost(request.model)
    messages = translation.messages_of(probe.marked(translation.history_prompt(call.messages)), call.messages)
    settings = {**getattr(request.model, "kwargs", {}), **request.model_settings, "tools": call.tools}

    def through_openai(_: Probe) -> Any:
        own = translation.settings_of(request.model) | settings
        own = (own.get("model_kwargs") or {}) | own
        body = {"model": probe.route.model, "messages": convert_to_openai_messages(messages)}
        return send_probe(client, body | {name: own[name] for name in _SHAPING if own.get(name)})

    def natively(method: str, path: str, body: object = None) -> Any:
        # The `ollama` client's public methods refuse the probe's flag.
        native = model._async_client if is_async else model._client
        return (arun if is_async else run)(_json_of(native._request_raw(method, path, json=body)))

    def through_ollama(_: Probe) -> Any:
        # With other options than the real call's, Ollama would load the model anew, and judge by another window.
        body = model._chat_params(messages, **settings | {"stream": False})
        body = {name: value for name, value in body.items() if value is not None}
        body["options"] = {**fields(body.get("options")), "num_predict": 1}
        return natively("POST", "/api/chat", body | hosting.PROBE_FLAG)

    if client := vars(model).get("root_async_client" if is_async else "root_client"):
        return ask(through_openai, partial(running_models, client), probe, is_exact=True)
    return ask(through_ollama, partial(natively, "GET", "/api/ps"), probe, is_exact=True)


def _json_of(response: Any) -> Program[object]:
    return (yield response).json()
