import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Capacity, CompactionPolicy, Ledger, Reason, Route
from routefit_core.errors import MAX_COUNT
from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Evidence,
    Failing,
    Fingerprint,
    LearnedLimit,
    Overflowed,
    Sketch,
)
from routefit_core.fallback.ledger import MAX_LEDGER_BYTES
from routefit_core.routing import Probe, Probed, Turn
from routefit_core.wire.digests import Size
from tests.support.provider import assistant, user
from tests.support.simulation import counted, http_error, play, too_long
from tests.support.strategies import routes, windows

VERSION_1 = (
    '{"version":1,"evidence":[{"route":["local","small","http://127.0.0.1:8080/v1"],"digest":"00ff00ff00ff00ff",'
    '"length":3,"at":1798871486,"refused":[false,512],"limit":[2048,1798871400]},'
    '{"route":["openai","gpt-5",null],"digest":"0123456789abcdef","length":5,"at":1798871487,"mid_turn":true,'
    '"tokens":4321}]}'
)
WRITTEN_BY_0_1_0 = (
    '{"version":1,"evidence":[{"route":["local","small","http://127.0.0.1:8080/v1"],"digest":"33959de430228897","le'
    'ngth":2,"at":1000,"refused":[true,null],"limit":[800,1000]},{"route":["openai","gpt-5",null],"digest":"33959de'
    '430228897","length":2,"at":1000,"tokens":77}]}'
)
SMALL, GPT = Route("local", "small", "http://127.0.0.1:8080/v1"), Route("openai", "gpt-5")
times, digests = st.integers(0, 4_000_000_000), st.binary(min_size=8, max_size=8).map(bytes.hex)
sketches = st.builds(Sketch, digests, st.builds(Size, windows, windows, st.integers(0, 9_999)))
evidence = st.builds(
    Evidence,
    routes.map(lambda route: route.key),
    st.builds(Fingerprint, digests, st.integers(1, 99_999), st.booleans(), digests, windows, st.none() | sketches),
    st.builds(Counted, windows, windows, windows)
    | st.builds(Overflowed, st.booleans(), st.none() | windows, windows)
    | st.builds(Cut, windows)
    | st.builds(Failing, windows, st.integers(0, 16)),
    times,
    st.none() | windows,
    st.booleans(),
)


def test_a_version_1_ledger_opens_whole():
    ledger = Ledger.from_json(VERSION_1).unwrap()
    first, second = (
        Fingerprint("00ff00ff00ff00ff", 3, is_version_1=True),
        Fingerprint("0123456789abcdef", 5, True, is_version_1=True),
    )
    assert ledger == Ledger(
        (
            Evidence(SMALL.key, first, Overflowed(False, 512), 1798871486, passed_over=True),
            Evidence(GPT.key, second, Counted(4321), 1798871487),
        ),
        (LearnedLimit(SMALL.key, 2048, 1798871400),),
    )
    assert Ledger.from_json(ledger.to_json()).unwrap() == ledger
    assert "127.0.0.1" not in ledger.to_json()
    assert SMALL.key == "ca703bee311f8368"


def test_version_1_evidence_still_holds():
    def served(system):
        messages = [{"role": "system", "content": system}, user("Q"), assistant(), user("More.")]
        turn = Turn((SMALL, GPT), {"messages": messages, "tools": [{"name": "f"}]}, 1_001)
        return play(turn, lambda _: counted(99), ledger=Ledger.from_json(WRITTEN_BY_0_1_0).unwrap())[
            0
        ].action.result.unwrap()

    assert (served("S").attempts[0].reason, served("S").verdict.tokens) == (Reason.REFUSED_BEFORE, 77)
    assert served("Edited").route == SMALL


@given(st.lists(st.tuples(routes, evidence, windows, times)))
def test_a_ledger_keeps_each_route_s_latest_evidence_and_round_trips_small(recorded):
    ledger, latest = Ledger(), {}
    for route, one, tokens, at in recorded:
        latest[route] = (evolve(one, route_key=route.key), LearnedLimit(route.key, tokens, at, False, tokens))
        ledger = ledger.with_evidence(route, latest[route][0]).with_limit(route, latest[route][1])
    opened = Ledger.from_json(ledger.to_json().encode()).unwrap()
    assert {route: (opened.get(route), opened.limit(route)) for route in latest} == latest
    assert (opened.get(Route("never", "seen")), opened.to_json()) == (None, ledger.to_json())
    assert len(ledger.to_json()) < 400 * max(1, len(latest))


numbers = st.sampled_from([-1, 0, 1, 300, 2_000, MAX_COUNT, MAX_COUNT + 1, 10**30])
_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
_GEMINI = ("promptTokenCount", "candidatesTokenCount", "thoughtsTokenCount")
replies = st.one_of(
    numbers.map(counted),
    st.fixed_dictionaries({"usage": st.fixed_dictionaries(dict.fromkeys(_INPUTS, numbers))}),
    st.fixed_dictionaries({"usageMetadata": st.fixed_dictionaries(dict.fromkeys(_GEMINI, numbers))}),
    st.builds(too_long, numbers, numbers),
    numbers.map(lambda cap: http_error(400, f"max_tokens must be at most {cap}")),
    st.sampled_from([400, 503]).map(http_error),
)
outputs = numbers | st.sampled_from([None, False, 0.0, "9"])
steps = st.tuples(st.integers(0, 9), st.sampled_from([0, 1, 500]), outputs, replies, replies, numbers)


@given(st.lists(steps, max_size=6), st.sampled_from([None, 1, 2_000, MAX_COUNT]), st.booleans())
def test_every_ledger_that_a_conversation_reaches_opens_again(steps, window, compacts):
    """Each step keeps some of the history, as an edit does, and adds a message."""
    ollama, history, ledger = Route("ollama", "m"), [], Ledger()
    known = dict.fromkeys((ollama, GPT), Capacity(window)) if window else {}
    rules = {"can_probe": frozenset([ollama]), "compaction": CompactionPolicy() if compacts else None}
    for kept, words, output, first, second, running in steps:
        history = [*history[: 2 * kept], user("Q" + " word" * words)]
        probed = Probed(
            {"_debug_info": {"rendered_template": "Q" * (kept % 2)}}, {"id": "m", "context_length": running}
        )
        given = {ollama: first, GPT: second, Probe: probed}
        turn = Turn((ollama, GPT), {"messages": history, "max_tokens": output}, 0, **rules)
        state, _ = play(turn, lambda sent, to=given: to.get(type(sent), to[sent.route]), known, ledger)
        ledger = Ledger.from_json(state.ledger.to_json()).unwrap()
        assert ledger == state.ledger
        history = [*history, assistant()]


@given(evidence, evidence, st.none() | evidence)
def test_overlapping_turns_keep_each_other_s_routes_and_the_newer_note_on_one_route(ours, theirs, base):
    before = Ledger((base,) if base else ())
    mine, current = (
        Ledger((*(one for one in before.evidence if one.route_key != new.route_key), new)) for new in (ours, theirs)
    )
    merged = {one.route_key: one for one in current.merged(before, mine).evidence}
    if ours.route_key != theirs.route_key:
        assert (merged[ours.route_key], merged[theirs.route_key]) == (ours, theirs)
    elif base not in (ours, theirs):
        assert merged[ours.route_key] == max(ours, theirs, key=lambda one: (one.taken_at, one.fingerprint.length))
    assert Ledger(before.evidence).merged(before, Ledger()) == Ledger()


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (VERSION_1[:-9], "is damaged: 'Input data was truncated'"),
        ('{"version":5,"evidence":{"new":1}}', "has format version 5, and this routefit reads versions 1 to 4"),
        ('{"version":1}', "is damaged"),
        (VERSION_1.replace("4321", "-1"), "is damaged: 'Expected `int` >= 1"),
        (VERSION_1.replace(',"tokens":4321', ""), "needs exactly one finding"),
        (VERSION_1.replace('"length":3', '"length":3,"tokens":5'), "needs exactly one finding"),
        (
            VERSION_1.replace('"openai","gpt-5",null', '"local","small","http://127.0.0.1:8080/v1"'),
            "'a route is listed twice'",
        ),
        (VERSION_1.replace('"gpt-5"', '""'), "printable"),
        ('{"version":1,"evidence":' + "[" * 99_999, "is damaged"),
        ("\ud800", "is damaged"),
        (" " * MAX_LEDGER_BYTES, "is damaged"),
        (" " * (MAX_LEDGER_BYTES + 1), "at most 1 MiB"),
        (None, "a stored ledger is JSON text"),
    ],
    ids=range(13),
)
def test_a_damaged_or_unknown_ledger_is_a_clear_failure(stored, cause):
    assert cause in str(Ledger.from_json(stored).failure())
