"""A long stream through the router, beside the same stream read bare."""

import time
import tracemalloc
from functools import partial

from openai.types.chat import ChatCompletionChunk

from routefit import Router
from routefit_core import Route
from tests.benchmarks.timing import medians, table
from tests.support.provider import chunk, user

EVENTS = 100_000


def bare(*_):
    """Each event is made as it is read, as the SDK does it."""
    for number in range(EVENTS - 2):
        yield ChatCompletionChunk.construct(**chunk({"content": f" word{number}"}))
    yield ChatCompletionChunk.construct(**chunk({}, "stop"))
    yield ChatCompletionChunk.construct(**chunk(usage={"prompt_tokens": 9, "completion_tokens": EVENTS}))


def routed():
    router = Router({Route("local", "small"): bare}, catalog=False)
    return router.conversation().stream({"messages": [user("Hi.")]}).unwrap()


def read_ms(open_stream):
    """The whole time, and the wait after the last event."""
    start = time.process_time()
    for _ in open_stream():
        last = time.process_time()
    end = time.process_time()
    return (end - start) * 1e3, (end - last) * 1e3


def peak_mib(open_stream):
    tracemalloc.start()
    read_ms(open_stream)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


def main():
    streams = {"Bare": bare, "Through routefit": routed}
    times = medians(*(partial(read_ms, one) for one in streams.values()), rounds=3)
    rows = ((name, *ms, peak_mib(one)) for (name, one), ms in zip(streams.items(), times, strict=True))
    table(f"A stream of {EVENTS:,} events", ["Stream", "Whole, ms", "Stall at the end, ms", "Peak MiB"], rows)
