"""Cut answers and needless fallbacks on real Ollama, which drops the start of a long prompt without an error."""

import logging
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from random import Random

from openai import OpenAI, OpenAIError

from routefit import Router, openai_chat
from routefit_core import Route
from tests.benchmarks.stdlib import KINDS
from tests.benchmarks.timing import table
from tests.support.llama import Llama, Ollama
from tests.support.provider import LARGE, Provider, assistant, user

WINDOW, CONVERSATIONS, TURNS_PAST = 2_048, 12, 3
SMALL = Route("ollama", "smol")


def conversation(seed, client, tokenizer):
    """Each request, and whether Ollama cuts it: whether it counts fewer tokens than llama.cpp finds in all of it."""
    pick, turns = Random(seed), []
    kinds = ["prose", *pick.sample(sorted(KINDS), 2)]
    messages = [{"role": "system", "content": "Answer in one word."}]
    while sum(is_cut for _, is_cut in turns) < TURNS_PAST:
        said = "\n".join(KINDS[pick.choice(kinds)](pick) for _ in range(pick.randint(1, 6))).strip()
        messages = [*messages, user(said or "Go on.")]
        read = client.chat.completions.create(model=SMALL.model, messages=messages).usage.prompt_tokens
        turns.append((messages, read < tokenizer.count(messages)))
        messages = [*messages, assistant()]
    return turns


def custom(client):
    """routefit can't probe through this."""

    def send(route, request):
        usage = {"stream_options": {"include_usage": True}} if request.get("stream") else {}
        return client.chat.completions.create(model=route.model, **request, **usage)

    return send


def plain(clients):
    def ask(messages, is_stream):
        for route, client in clients.items():
            try:
                list(custom(client)(route, {"messages": messages, "stream": is_stream}))
            except OpenAIError:
                continue
            return route, False
        raise RuntimeError("No model answered.")

    return ask


def routed(clients, sender):
    chat = Router({route: sender(client) for route, client in clients.items()}).conversation()

    def ask(messages, is_stream):
        if is_stream:
            with chat.stream({"messages": messages}).unwrap() as stream:
                list(stream)
        served = stream.served if is_stream else chat.send({"messages": messages}).unwrap()
        return served.route, served.truncated

    return ask


SETUPS = {
    "A plain fallback": plain,
    "routefit, ready sender": partial(routed, sender=openai_chat),
    "routefit, custom sender": partial(routed, sender=custom),
}


def rows(clients, conversations):
    for name, setup in SETUPS.items():
        for is_stream in (False, True):
            found = Counter()
            for turns in conversations:
                ask = setup(clients)
                for messages, is_cut in turns:
                    route, is_flagged = ask(messages, is_stream)
                    found["cut"] += is_cut and route == SMALL
                    found["flagged"] += is_cut and route == SMALL and is_flagged
                    found["needless"] += not is_cut and route != SMALL
                    found["alarms"] += is_flagged and not (is_cut and route == SMALL)
            yield (
                name,
                "stream" if is_stream else "plain",
                *(found[key] for key in ("cut", "flagged", "needless", "alarms")),
            )


def main():
    logging.disable()
    with tempfile.TemporaryDirectory() as home, Ollama(Path(home), WINDOW) as ollama, Provider() as large:
        ollama.create(SMALL.model)
        clients = {SMALL: OpenAI(base_url=ollama.url, api_key="unused", max_retries=0), LARGE: large.openai()}
        with Llama(SMALL.model, WINDOW) as tokenizer:
            conversations = [conversation(seed, clients[SMALL], tokenizer) for seed in range(CONVERSATIONS)]
        sizes = Counter(is_cut for turns in conversations for _, is_cut in turns)
        table(
            f"{sizes[False]} requests that fit Ollama's window, and {sizes[True]} that don't",
            ["Set-up", "Calls", "Cut answers", "Of those, flagged", "Needless fallbacks", "False flags"],
            rows(clients, conversations),
        )
