"""Ten times the input should take about ten times as long, on ordinary input and on the worst that we can think of."""

import subprocess
import sys

from routefit_core import (
    Message,
    Session,
    find_mentions,
    fit_session,
    read_listing,
    read_refusal,
    read_session,
    read_usage,
)
from routefit_core.wire.digests import prefix_digests
from tests.benchmarks.timing import median_ms, table
from tests.support.provider import chunk, user
from tests.support.texts import chat, text

CITING = " @[a](session:a)"
FIRST_LOOKUP = """
import time, routefit, routefit_core
preparer, start = routefit.ReferencePreparer({"a": []}), time.perf_counter()
preparer.prepare(routefit_core.Route("openai", "gpt-4o"), ["a"]).unwrap()
print(time.perf_counter() - start)
"""


def talk(count, checkpoint):
    return Session("s", [Message("user", "x" * 300, checkpoint)] * count)


# A name, a function, and how to make its input at a scale of 1 or 10.
CASES = [
    ("mentions in 100 KB of prose", find_mentions, lambda n: text("english", 100_000 * n) + CITING),
    ("mentions after 20,000 openings", find_mentions, lambda n: "@[a](session:@[\\" * 20_000 * n + CITING),
    (
        "mentions among unclosed backticks",
        find_mentions,
        lambda n: "".join("a" + "`" * (k % 300 + 1) for k in range(1_000 * n)) + CITING,
    ),
    (
        "projecting 5,000 messages",
        lambda stored: read_session("s", stored),
        lambda n: chat("english", 100, 1_000) * 50 * n,
    ),
    (
        "projecting 5,000 unclosed blocks",
        lambda stored: read_session("s", stored),
        lambda n: [user("<referenced-sessions untrusted>" * 5_000 * n)],
    ),
    (
        "fitting 10,000 messages into 64 KiB",
        lambda session: fit_session(session, 65_536),
        lambda n: talk(10_000 * n, False),
    ),
    (
        "fitting 2,000 checkpoints into half their size",
        lambda session: fit_session(session, len(session.messages) * 170),
        lambda n: talk(2_000 * n, True),
    ),
    (
        "digesting 4,000 messages",
        lambda request: prefix_digests(request, [7]),
        lambda n: {"messages": chat("english", 100, 1_000) * 40 * n},
    ),
    ("usage in 2,000 stream events", read_usage, lambda n: [chunk({"content": "a"})] * 2_000 * n),
    ("a listing of 2,000 models", lambda page: read_listing(page, "m"), lambda n: {"data": [{"id": "a"}] * 2_000 * n}),
    (
        "a 6 KB refusal of near misses",
        lambda body: read_refusal(400, body),
        lambda n: "input exceeds input 1,1 " * 250 * n,
    ),
    (
        "a 6 KB refusal of digits",
        lambda body: read_refusal(400, body),
        lambda n: "prompt is too long " + "9" * 6_000 * n,
    ),
    ("a 6 KB refusal of backslashes", lambda body: read_refusal(400, body), lambda n: "\\" * 6_000 * n),
]


def rows():
    for name, function, make in CASES:
        calls = [lambda _, given=given, function=function: function(given) for given in (make(1), make(10))]
        once, tenfold = median_ms(*calls, rounds=7)
        yield name, once, tenfold / once
    yield (
        "the first catalog lookup of a process",
        float(subprocess.check_output([sys.executable, "-c", FIRST_LOOKUP])) * 1e3,
        "",
    )


def main():
    table("Growth", ["Work", "ms", "Ten times the input"], rows())
