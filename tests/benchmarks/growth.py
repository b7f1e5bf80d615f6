"""Ten times the input should take about ten times as long, on ordinary input and on the worst that we can think of."""

import gc
from functools import partial

from routefit import Router
from routefit_core import (
    Capacity,
    Message,
    Route,
    Session,
    find_mentions,
    fit_session,
    read_listing,
    read_refusal,
    read_session,
    read_usage,
    search_session,
)
from tests.benchmarks.timing import median_ms, table
from tests.support.provider import SUMMARY, assistant, chunk, user
from tests.support.texts import chat, text

CITING = " @[a](session:a)"
ROUTE = Route("local", "small")


def talk(count, checkpoint):
    return Session("s", [Message("user", "x" * 300, checkpoint)] * count)


def pages(scale):
    """About 100,000 tokens at a scale of 1."""
    return chat("english", 400 * scale + 1, 1_000)


def saved(scale):
    return read_session("s", chat("english", 1_000, 1_000) * scale).unwrap()


def model(window):
    """It counts a token for five bytes, which is few enough that the cut check has to scan the text."""

    def send(_, request):
        tokens = sum(len(message["content"]) for message in request["messages"]) // 5
        if tokens > window:
            return {"error": f"prompt is too long: {tokens} tokens > {window} maximum"}
        return {"choices": [{"message": assistant(SUMMARY)}], "usage": {"prompt_tokens": tokens}}

    return send


def first_step(messages, route=ROUTE):
    router = Router({route: model(10**7)}, catalog=False)
    assert not router.conversation().send({"messages": messages}).unwrap().truncated


def nearly_full(scale):
    """A conversation whose last step left a summary due, and its next request."""
    messages, window = pages(scale), 88_000 * scale
    router = partial(Router, {ROUTE: model(window)}, capacity={ROUTE: Capacity(window)}, compact=True)
    (talk := router().conversation()).send({"messages": messages}).unwrap()
    return router, talk.ledger, [*messages, assistant(), user("Go on.")]


def far_too_long(scale):
    return partial(Router, {ROUTE: model(32_768 * scale)}, catalog=False, compact=True), None, pages(scale)


def compact(given):
    """A router would remember its summary, so each round makes a new one."""
    router, ledger, messages = given
    assert router().conversation(ledger=ledger).send({"messages": messages}).unwrap().compaction.messages


# A name, a function, and how to make its input at a scale of 1 or 10.
CASES = [
    ("a step that summarises 400 KB in one call", compact, nearly_full),
    ("a step that summarises 400 KB in pieces, for a window of 40% of that", compact, far_too_long),
    ("a first step, whose cut check scans all 400 KB", first_step, pages),
    ("the same on Ollama, with its estimate", partial(first_step, route=Route("ollama", "small")), pages),
    ("searching a 1 MB session for a missing word", lambda session: search_session(session, "port").unwrap(), saved),
    (
        "searching a 1 MB session for four common words",
        lambda session: search_session(session, "stale cache worker logs").unwrap(),
        saved,
    ),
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


def main():
    gc.freeze()  # Or a full collection of the imported SDKs would be charged to the larger input alone.
    table("Growth", ["Work", "ms", "Ten times the input"], rows())
