"""What each library decides, on real llama.cpp and Ollama servers."""

import logging
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from tests.benchmarks.chart import draw
from tests.benchmarks.conversations import CONVERSATIONS, ENDLESS
from tests.benchmarks.judge import MEASURES, score
from tests.benchmarks.libraries import COMPACTING, FALLING_BACK
from tests.benchmarks.proxy import Proxy
from tests.benchmarks.timing import table
from tests.support.llama import Llama, Ollama

SMALL_WINDOW, LARGE_WINDOW = 2_048, 16_384
CONTESTS = {
    "Eleven conversations of 20 turns": (FALLING_BACK, CONVERSATIONS),
    "One conversation of 80 turns, which outgrows both models": (COMPACTING, ENDLESS),
}


def play(setup, turns, small_server, tokenizer):
    """llama.cpp starts anew, so that no library finds another's prompts in the cache."""
    with small_server as first, Llama("gpt2", LARGE_WINDOW) as second, Proxy(first) as small, Proxy(second) as large:
        return score(setup(small, large), turns, small, large, tokenizer)


def contest(title, libraries, conversations, servers, tokenizer):
    """Print each conversation's scores, and return the totals by library and server."""
    totals = {name: {server: Counter() for server in servers} for name in libraries}

    def rows():
        for server, small in servers.items():
            for conversation, turns in conversations.items():
                for name, setup in libraries.items():
                    found = play(setup, turns, small, tokenizer)
                    totals[name][server] += found
                    yield server, conversation, name, *(found[measure] for measure in (*MEASURES, "sent"))

    table(f"{title}, in detail", ["Server", "Conversation", "Library", *MEASURES.values(), "Tokens sent"], rows())
    return totals


def summary(totals):
    for name, by_server in totals.items():
        yield name, *(" / ".join(f"{found[key]:,}" for found in by_server.values()) for key in (*MEASURES, "sent"))


def main():
    logging.disable()
    with (
        tempfile.TemporaryDirectory() as home,
        Ollama(Path(home), SMALL_WINDOW) as ollama,
        Llama("smol", SMALL_WINDOW) as tokenizer,
    ):
        ollama.model, ollama.window = "smol", SMALL_WINDOW
        ollama.create(ollama.model)
        servers = {"llama.cpp": Llama("smol", SMALL_WINDOW), "Ollama": nullcontext(ollama)}
        contests = {title: contest(title, *entries, servers, tokenizer) for title, entries in CONTESTS.items()}
    for title, totals in contests.items():
        table(f"{title}: llama.cpp / Ollama", ["Library", *MEASURES.values(), "Tokens sent"], summary(totals))
    draw(contests)
