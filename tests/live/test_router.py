"""The router against real servers, through each SDK API, sync and async, streamed and not."""

import pytest

from routefit import Router, live_capacity
from routefit_core import Capacity, Failed, Reading, Reason, Route, preflight
from tests.support.provider import assistant, user
from tests.support.texts import chat, text


def route(server):
    return Route("local", server.model, server.url)


def conversation(api, *servers, calls=None, sessions=None, **options):
    def sender(server):
        send = api.sender(server.root)
        return lambda route, request: (calls is not None and calls.append(server)) or send(route, request)

    return Router({route(server): sender(server) for server in servers}, **options).conversation(sessions=sessions)


def live(api, *servers):
    return live_capacity({route(server): api.client(server.root) for server in servers})


def test_a_reading_skips_only_its_own_route(api, small, large):
    """A large count on L, one too large for L, and one too large for S: S is called twice and L once."""
    # L is twice as large, or else a stream would stay on S while that has room (ADR 0027).
    windows, calls = {route(small): Capacity(2_048), route(large): Capacity(4_096)}, []
    # gpt2 spends a token on each space of an indent, and SmolLM2 one on the whole indent.
    indented = "\n" + " " * 16 + "a"
    for measured_on, said in ((large, indented * 150), (large, indented * 260), (small, " a" * 1_990)):
        talk, history = conversation(api, small, large, calls=calls, capacity=windows), [user(said)]
        reading = api.send(talk, history, pin=route(measured_on)).unwrap().reading
        assert (calls.pop(), reading.route) == (measured_on, route(measured_on))
        assert reading.tokens > 0.95 * 2_048
        served = api.send(talk, [*history, assistant(), user("more")]).unwrap()
        assert served.route == preflight(windows, windows, [reading]).unwrap().routes[0]
    assert calls == [small, small, large]
    (skip,) = served.attempts
    assert (skip.reason, Reading(skip.route, skip.tokens)) == (Reason.TOO_FULL, reading)


@pytest.mark.parametrize("knows_window", [False, True])
def test_twenty_turns_cost_at_most_one_refusal_and_compaction_brings_the_route_back(api, small, large, knows_window):
    talk = conversation(api, small, large, capacity=live(api, small, large) if knows_window else ())
    history, turns = [], []
    for turn in range(20):
        history.append(user(text("english", 700, turn)))
        turns.append(api.send(talk, history).unwrap())
        history.append(assistant())
    assert (turns[0].route, turns[-1].route) == (route(small), route(large))
    assert sum(isinstance(attempt, Failed) for served in turns for attempt in served.attempts) <= 1
    assert turns[0].verdict.limit_tokens == (2_048 if knows_window else None)
    assert not any(served.truncated for served in turns)
    assert api.send(talk, [user("A summary."), assistant(), user("Go on.")]).unwrap().route == route(small)


def test_source_that_counts_far_higher_on_gpt2_is_still_served_by_smollm2(api, small, large):
    talk, history = conversation(api, small, large, capacity=live(api, small, large)), [user(text("python", 6_000))]
    on_gpt2 = api.send(talk, history, pin=route(large)).unwrap().reading.tokens
    served = api.send(talk, [*history, assistant(), user("Explain.")]).unwrap()
    assert (served.route, served.attempts) == (route(small), ())
    assert on_gpt2 > max(2_048, 1.8 * served.reading.tokens)


def test_a_killed_server_falls_back_and_serves_again_once_restarted(api, small, large):
    talk, history = conversation(api, small, large), [user("hello")]
    routes = [api.send(talk, history).unwrap().route]
    small.kill()
    try:
        routes.append(api.send(talk, history).unwrap().route)
    finally:
        small.start()
    assert [*routes, api.send(talk, history).unwrap().route] == [route(small), route(large), route(small)]


@pytest.mark.parametrize("language", ["english", "chinese"])
def test_a_lone_small_route_serves_a_300_kb_reference_under_default_settings(api, medium, language):
    talk = conversation(api, medium, sessions={"old": chat(language, 300, 1_000)})
    served = api.send(talk, [user("What did @[we](session:old) decide?")]).unwrap()
    assert 2_000 < served.reading.tokens < 8_192
    assert len(served.attempts) <= 2


def test_ollama_s_silent_cut_is_reported(api, ollama):
    talk, history = conversation(api, ollama), [user(" a" * 1_700)]
    first = api.send(talk, history).unwrap()
    cut = api.send(talk, [*history, assistant(), user(" b" * 600)]).unwrap()
    assert (first.truncated, cut.truncated, cut.rollover_due) == (False, True, True)
    assert cut.reading.tokens < first.reading.tokens


def test_ollama_s_live_window_shows_a_cut_on_the_first_turn(api, ollama):
    api.send(conversation(api, ollama), [user("Load the model.")]).unwrap()
    served = api.send(conversation(api, ollama, capacity=live(api, ollama)), [user(" a" * 3_000)]).unwrap()
    assert (served.verdict.limit_tokens, served.truncated) == (2_048, True)
