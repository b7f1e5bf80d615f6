"""How much of a cited session reaches a real server, with a fixed budget and with one that follows the window."""

from openai import OpenAI

from routefit import Router, live_capacity, openai_chat
from routefit_core import BudgetPolicy, Route
from tests.benchmarks.timing import table
from tests.support.llama import Llama
from tests.support.provider import user
from tests.support.texts import chat


def kept_bytes(server, policy):
    route, client = Route("local", server.model), OpenAI(base_url=server.url, api_key="unused")
    router = Router({route: openai_chat(client)}, capacity=live_capacity({route: client}), budget=policy)
    talk = router.conversation(sessions={"old": chat("english", 300, 1_000)})
    result = talk.send({"messages": [user("Well?")]}, cite=["old"])
    return result.map(lambda served: f"{served.references.snapshots[0].size_bytes:,}").value_or("refused")


def rows():
    for model, window in (("smol", 8_192), ("gpt2", 32_768), ("gpt2", 200_000)):
        with Llama(model, window) as server:
            yield f"{window:,}", kept_bytes(server, BudgetPolicy(max_bytes=65_536)), kept_bytes(server, BudgetPolicy())


def main():
    table("Bytes kept of a 300 KB session", ["Window", "A fixed 64 KiB", "routefit"], rows())
