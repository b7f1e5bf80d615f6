"""Where a probe goes, what it carries and what a failed one costs, on a stand-in for Ollama."""

import asyncio
import gc
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from openai import OpenAI

from routefit import openai_chat, outcome_of
from routefit.langchain import RouteFitMiddleware
from routefit.langchain.probing import can_probe
from tests.support.frameworks import LangChain
from tests.support.hosts import CHAT_OLLAMA, HOSTS, SENDERS, conversation
from tests.support.provider import Provider, asks_for_summary, characters
from tests.support.texts import text

FLAG = "_debug_render_only"
FITS, TOO_LONG = text("english", 1_500), text("english", 3_000, 1)
UNDERSTOOD, IGNORED = "understood", "ignored"


class Ollama(Provider):
    """Takes 1,000 tokens. `on_probe` is what it makes of the flag, or the status and body that it gives instead."""

    def __init__(self, on_probe=UNDERSTOOD, is_marked=True):
        super().__init__()
        self.on_probe, self.is_marked, self.probes = on_probe, is_marked, []

    def _answer(self, path, request):
        if request.get(FLAG):
            self.probes.append(request)
            if self.on_probe == UNDERSTOOD:
                kept = request["messages"] if characters(request["messages"]) < 4_000 else request["messages"][-1:]
                return 200, {"model": request["model"], "_debug_info": {"rendered_template": json.dumps(kept)}}
            return self._usual(path, request) if self.on_probe == IGNORED else self.on_probe
        self.requests.append(request)
        return self._usual(path, request)

    def _usual(self, path, request):
        api = "messages" if "/messages" in path else "responses" if "/responses" in path else "chat"
        status, body = self._serve(api, request)
        if path == "/api/chat":
            counts = {"prompt_eval_count": characters(request["messages"]) // 4 + 1, "eval_count": 1}
            return 200, {
                "message": {"role": "assistant", "content": "ok"},
                "done": True,
                "done_reason": "stop",
            } | counts
        if self.is_marked and api == "chat" and isinstance(body, dict):
            body |= {"system_fingerprint": "fp_ollama"}
        return status, body


def said_in(request):
    return [(message["role"], message["content"]) for message in request["messages"]]


def chain(ollama, provider):
    return [("small", ollama.root), ("large", provider.root)]


@pytest.mark.parametrize("host", HOSTS)
def test_each_host_s_probe_reaches_the_server(host, provider):
    """Some hosts are probed through private methods. A probe fails silently, so this shows that one has changed."""
    with Ollama() as ollama, conversation(host, chain(ollama, provider)) as say:
        served = [say("Be brief.", said).route.model for said in ("Hello.", FITS, TOO_LONG)]
    assert (served, len(ollama.probes), len(ollama.requests)) == (["small", "small", "large"], 2, 2)
    assert set(ollama.gets) == {"/api/ps"}
    assert (provider.gets, [FLAG in request for request in provider.requests]) == ([], [False])


@pytest.mark.parametrize("host", ["chat-send", "responses-astream", "messages-asend", *HOSTS[len(SENDERS) :]])
@pytest.mark.parametrize(
    "on_probe",
    [(404, {"error": "no"}), (200, ("text/html", "<html>")), (200, {"_debug_info": 7}), IGNORED],
    ids=["404", "html", "odd", "ignored"],
)
def test_a_probe_that_fails_costs_only_itself_and_is_not_repeated(host, on_probe, provider):
    with Ollama(on_probe) as ollama, conversation(host, chain(ollama, provider)) as say:
        turns = [say("Be brief.", said) for said in ("Hello.", FITS, "More.", FITS)]
    assert [(one.route.model, one.truncated) for one in turns] == [("small", False)] * 4
    assert (len(ollama.probes), len(ollama.requests), provider.requests) == (1, 4, [])


@pytest.mark.parametrize("host", [host for host in HOSTS if host not in CHAT_OLLAMA])
def test_a_route_that_is_not_known_to_be_ollama_is_not_probed(host, provider):
    with Ollama(is_marked=False) as other, conversation(host, chain(other, provider), is_named=False) as say:
        served = [say("Be brief.", said).route.model for said in ("Hello.", FITS, TOO_LONG)]
    assert (served, other.probes, other.gets, provider.gets) == (["small", "small", "large"], [], [], [])


@pytest.mark.parametrize("host", HOSTS)
def test_a_probe_carries_the_tools_options_and_headers_of_its_call(host, provider):
    own = {"num_ctx": 1_000, "num_gpu": 0, "keep_alive": "7m", "reasoning": False}
    settings = own if host in CHAT_OLLAMA else {"extra_body": {"keep_alive": "7m"}}
    with Ollama() as ollama, conversation(host, chain(ollama, provider), tool="Finds.", settings=settings) as say:
        say("Be brief.", "Hello.")
        say("Be brief.", FITS)
    probe, call = ollama.probes[-1], ollama.requests[-1]
    assert [headers["x-team"] for headers in ollama.headers] == ["blue"] * len(ollama.probes + ollama.requests)
    assert (probe["model"], probe["messages"][0]["content"]) == ("small", "Be brief.")
    assert [tool["function"]["description"] for tool in probe["tools"]] == ["Finds."]
    if host.startswith(("responses", "messages")):  # These are probed in another form.
        return
    for request in (probe, call):
        request.get("options", {}).pop("num_predict", None)
    shared = ("options", "keep_alive", "think")
    assert [probe.get(name) for name in shared] == [call.get(name) for name in shared]
    assert said_in(probe)[:1] + said_in(probe)[3:] == said_in(call)


@pytest.mark.parametrize("host", ["chat-send", "pydantic_ai-asend", "ChatOpenAI-asend", *CHAT_OLLAMA])
def test_a_summary_request_is_probed_too(host):
    with Ollama() as ollama, conversation(host, [("small", ollama.root)], compact=True) as say:
        for turn in range(6):
            say("Be brief.", text("english", 900, turn))
    summaries = [said_in(request)[-1] for request in ollama.requests if asks_for_summary(request)]
    assert summaries
    assert all(last in [said_in(probe)[-1] for probe in ollama.probes] for last in summaries)


class Redacting(AgentMiddleware):
    """It counts its runs, and retries after any error."""

    runs = 0

    def redacted(self, request):
        self.runs += 1
        messages = [one.model_copy(update={"content": one.text.replace("4111", "****")}) for one in request.messages]
        return request.override(messages=messages)

    def wrap_model_call(self, request, handler):
        try:
            return handler(self.redacted(request))
        except Exception:
            return handler(self.redacted(request))

    async def awrap_model_call(self, request, handler):
        return await handler(self.redacted(request))


class Tracer(BaseCallbackHandler):
    run_inline, open_calls = True, 0

    def on_chat_model_start(self, *_, **__):
        self.open_calls += 1

    def on_llm_end(self, *_, **__):
        self.open_calls -= 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("has_fallback", "runs"), [(False, 3), (True, 4)])
def test_a_langchain_probe_holds_only_what_later_middleware_lets_through(
    has_fallback, runs, is_async, provider, recwarn
):
    gc.collect()  # Earlier tests may have left coroutines of their own.
    recwarn.clear()
    redacting, tracer, history = Redacting(), Tracer(), []
    fit = RouteFitMiddleware(*([LangChain.model("large", provider.url)] if has_fallback else []))
    with Ollama() as ollama:
        ollama.cutting.add("small")
        for said in (FITS, "More.", TOO_LONG):
            agent = create_agent(ChatOllama(model="small", base_url=ollama.root), middleware=[fit, redacting])
            turn, config = {"messages": [*history, ("user", f"My card is 4111. {said}")]}, {"callbacks": [tracer]}
            history = (asyncio.run(agent.ainvoke(turn, config)) if is_async else agent.invoke(turn, config))["messages"]
    assert len(ollama.probes) == 3
    assert "4111" not in str([ollama.probes, ollama.requests, provider.requests])
    assert (redacting.runs, tracer.open_calls) == (runs, 0)
    assert outcome_of(history[-1]).truncated != has_fallback
    gc.collect()
    assert not [one for one in recwarn if "never awaited" in str(one.message)]


def test_a_client_that_points_at_ollama_s_cloud_is_never_probed():
    cloud = "https://ollama.com"
    assert openai_chat(OpenAI(base_url=f"{cloud}/v1", api_key="unused")).prober is None
    assert not can_probe(ChatOllama(model="m", base_url=cloud))
    assert not can_probe(ChatOpenAI(model="m", base_url=f"{cloud}/v1", api_key="unused"))
