"""What each library decides, on real llama.cpp servers."""

import json
import logging
import threading
import urllib.error
import urllib.request
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from openai import OpenAI
from pydantic_ai import Agent
from pydantic_ai.capabilities import ModelFallback

from routefit import Router, live_capacity, openai_chat
from routefit_core import BudgetPolicy, Capacity, Route
from tests.benchmarks.timing import table
from tests.support.frameworks import LangChain, PydanticAI
from tests.support.llama import Llama
from tests.support.provider import assistant, user
from tests.support.texts import chat, text

SMALL_WINDOW, LARGE_WINDOW = 2_048, 32_768
TURNS, TURNS_AFTER_TRIM = 20, 5
OUTAGE = "The small server is down for this turn."
# Chosen because SmolLM2 needs fewer tokens for such words than OpenAI's tokenizer does.
BIOLOGY = (
    "Photosynthesis in chloroplasts and respiration in mitochondria sustain eukaryotic phytoplankton and zooplankton. "
)
CONVERSATIONS = {
    **{
        kind: [text(kind, size, turn) for turn in range(TURNS)]
        for kind, size in (("english", 900), ("python", 650), ("chinese", 300))
    },
    "biology": [BIOLOGY * 4] * TURNS,
    "brim": [" a" * 1_740, *["Go on."] * (TURNS - 1)],
    "outage": [OUTAGE, *["Go on."] * (TURNS - 1)],
    "paste": [text("english", 15_000), *["Go on."] * (TURNS - 1)],
}


def post(url, body):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"})) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


@contextmanager
def recorded(server, calls):
    """A proxy that notes each call, so that no library is taken at its word."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            is_down = server.window == SMALL_WINDOW and json.loads(body)["messages"][-1]["content"] == OUTAGE
            status, reply = (503, b"{}") if is_down else post(server.root + self.path, body)
            calls.append((server, status, body))
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield server.model, f"http://127.0.0.1:{proxy.server_port}/v1"
        proxy.shutdown()


class PlainHost:
    def __init__(self, send):
        self.send, self.history = send, []

    def say(self, said):
        self.history.append(user(said))
        self.send(self.history)
        self.history.append(assistant())

    def trim(self, keep):
        del self.history[:-keep]


def with_routefit(chain, declared):
    senders = {
        Route("local", name): openai_chat(OpenAI(base_url=url, api_key="unused", max_retries=0)) for name, url in chain
    }
    windows = dict(zip(senders, map(Capacity, (SMALL_WINDOW, LARGE_WINDOW)), strict=True)) if declared else {}
    talk = Router(senders, capacity=windows).conversation()
    return PlainHost(lambda messages: talk.send({"messages": messages}).unwrap())


def with_litellm(chain):
    import litellm

    litellm.disable_hf_tokenizer_download = litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM Router").disabled = True
    deployments = [
        {
            "model_name": name,
            "litellm_params": {"model": f"openai/{name}", "api_base": url, "api_key": "unused"},
            "model_info": {"max_input_tokens": window},
        }
        for (name, url), window in zip(chain, (SMALL_WINDOW, LARGE_WINDOW), strict=True)
    ]
    fallbacks = [{chain[0][0]: [chain[1][0]]}]
    router = litellm.Router(
        deployments, enable_pre_call_checks=True, context_window_fallbacks=fallbacks, fallbacks=fallbacks, num_retries=0
    )
    return PlainHost(lambda messages: router.completion(chain[0][0], messages))


class Sticky(PydanticAI):
    def agent(self):
        small, large = (self.model(*link) for link in self.chain)
        return Agent(small, capabilities=[ModelFallback(large, sticky=True)])


LIBRARIES = {
    "routefit": partial(with_routefit, declared=False),
    "routefit, windows declared": partial(with_routefit, declared=True),
    "LiteLLM, windows declared": with_litellm,
    "pydantic-ai": partial(PydanticAI, fit=False),
    "pydantic-ai, sticky": Sticky,
    "pydantic-ai + RouteFit": PydanticAI,
    "LangChain": partial(LangChain, fit=False),
    "LangChain + RouteFitMiddleware": LangChain,
}


def mistakes(host, turns, small, calls):
    """A skip is checked by sending the served request to the small server after all."""
    found = Counter()
    for number, said in enumerate([*turns, *["Go on."] * TURNS_AFTER_TRIM]):
        if number == TURNS:
            host.trim(2)
        calls.clear()
        host.say(said)
        found["doomed"] += sum(status == 400 for _, status, _ in calls)
        if all(server is not small for server, _, _ in calls):
            found["skipped"] += post(f"{small.url}/chat/completions", calls[-1][2])[0] == 200
    return found


def fallbacks():
    calls = []
    with (
        Llama("smol", SMALL_WINDOW) as small,
        Llama("gpt2", LARGE_WINDOW) as large,
        recorded(small, calls) as first,
        recorded(large, calls) as second,
    ):
        return {
            name: [mistakes(make([first, second]), turns, small, calls) for turns in CONVERSATIONS.values()]
            for name, make in LIBRARIES.items()
        }


def references():
    for model, window in (("smol", 8_192), ("gpt2", 32_768), ("gpt2", 200_000)):
        with Llama(model, window) as server:
            route, client = Route("local", model), OpenAI(base_url=server.url, api_key="unused")
            kept = []
            for policy in (BudgetPolicy(max_bytes=65_536), BudgetPolicy()):
                router = Router({route: openai_chat(client)}, capacity=live_capacity({route: client}), budget=policy)
                result = router.conversation(sessions={"old": chat("english", 300, 1_000)}).send(
                    {"messages": [user("Well?")]}, cite=["old"]
                )
                kept.append(
                    result.map(lambda served: f"{served.references.snapshots[0].size_bytes:,}").value_or("refused")
                )
            yield f"{window:,}", *kept


def chart(totals):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panel = figure.subplots()
    doomed, skipped = ([found[kind] for found in totals.values()] for kind in ("doomed", "skipped"))
    for counts, left, label, colour in (
        (doomed, 0, "doomed calls", "#c2410c"),
        (skipped, doomed, "skips that would have fitted", "#1d4ed8"),
    ):
        bars = panel.barh(list(totals), counts, left=left, label=label, color=colour)
        panel.bar_label(bars, [count or "" for count in counts], label_type="center", color="white")
    panel.set(title=f"Mistakes in {len(CONVERSATIONS) * (TURNS + TURNS_AFTER_TRIM)} turns (fewer is better)", xticks=[])
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.legend(frameon=False)
    panel.invert_yaxis()
    figure.savefig(Path(__file__).with_name("decisions.png"), dpi=120, metadata={"Software": None})


def main():
    results = fallbacks()
    totals = {name: sum(found, Counter()) for name, found in results.items()}
    rows = (
        [name, *(f"{one['doomed']} / {one['skipped']}" for one in [*found, totals[name]])]
        for name, found in results.items()
    )
    table("Doomed calls / skips that would have fitted", ["Library", *map(str.title, CONVERSATIONS), "All"], rows)
    table("Bytes kept of a 300 KB session", ["Window", "A fixed 64 KiB", "routefit"], references())
    chart(totals)
