"""The ledger's stored form, field by field (ADR 0014)."""

import json

import pytest
from attrs import astuple

from routefit_core import Ledger, Message, Reason, Route, Session
from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Evidence,
    Failing,
    Fingerprint,
    Habits,
    LastSize,
    LearnedLimit,
    OutputCap,
    Overflowed,
    Sketch,
    ViewStart,
)
from routefit_core.fallback.pacing import Pacing, Trial
from routefit_core.routing import Turn
from routefit_core.wire.digests import Size
from tests.support.provider import user
from tests.support.simulation import play

A, B, C = "a" * 16, "b" * 16, "c" * 16
ENTRY = {"route": A, "digest": B, "length": 1, "at": 5}
# As the last code to write version 2 stored it, after a turn that cited a session and fell back.
VERSION_2 = (
    '{"version":2,"evidence":[{"route":"4dca0f814fe1b72e","digest":"cd2708e0be87195b","length":1,"at":100,'
    '"settled":["6139e0cd9f92e58f",5354],"sketch":["95598261522000f2",[5356,0,0]],"refused":[true,null,2000],"passed":true},'
    '{"route":"793f058e948ef6ea","digest":"cd2708e0be87195b","length":1,"at":100,'
    '"settled":["6139e0cd9f92e58f",5354],"counted":[3000,0,0]}],'
    '"limits":[["4dca0f814fe1b72e",1000,100,true,null]],"summary_failed_at":1,"cited":[["e6c632b61e964e1f",1,null,65536]]}'
)


def stored(entry, **more):
    return {"version": 4, "evidence": [ENTRY | entry], **more}


def opened(document):
    return Ledger.from_json(json.dumps(document))


@pytest.mark.parametrize(
    ("entry", "finding"),
    [
        ({"counted": [1, 0, 2]}, Counted(1, 0, 2)),
        ({"refused": [False, 9, 0]}, Overflowed(False, 9)),
        ({"cut": 7}, Cut(7)),
        ({"rejected": [1, 0]}, Failing()),
    ],
)
def test_an_entry_has_one_finding_and_leaves_out_fields_at_their_default(entry, finding):
    ledger = Ledger((Evidence(A, Fingerprint(B, 1), finding, 5),))
    assert (json.loads(ledger.to_json()), opened(stored(entry)).unwrap()) == (stored(entry), ledger)
    assert astuple(opened(stored(entry)).unwrap().evidence[0].finding) == astuple(finding)


EVERY_FIELD = stored(
    {"cut": 7, "shrinks": True, "settled": [C, 2], "kinds": [1, 1], "sketch": [A, [3, 4, 6]], "v1": True}
    | {"reported": 8, "passed": True},
    limits=[[A, 9, 10, False, 11]],
    habits=[
        {"route_key": A, "taken_at": 14, "summary_failed_at": 12, "summary_failures": 2, "output_cap": [15, 13]}
        | {"is_ollama": True, "probe_failed_at": 0, "has_rough_counts": True, "last_size": [17, 18]}
    ],
    view=[B, 16],
    pacing={"steps": 19, "wasted": 1, "waits_through": 20, "hang_ups": 2, "trial": [A * 4, 3]},
    memory=B * 4,
)


def test_every_field_is_read_and_written():
    fingerprint = Fingerprint(B, 1, True, C, 2, Sketch(A, Size(3, 4, 6)), True, last_kinds=(1, 1))
    ledger = Ledger(
        (Evidence(A, fingerprint, Cut(7), 5, 8, True),),
        (LearnedLimit(A, 9, 10, False, 11),),
        (Habits(A, 14, 12, 2, OutputCap(15, 13), True, 0, True, LastSize(17, 18)),),
        ViewStart(B, 16),
        Pacing(steps=19, wasted=1, waits_through=20, hang_ups=2, trial=Trial(A * 4, 3)),
        B * 4,
    )
    assert (json.loads(ledger.to_json()), opened(EVERY_FIELD).unwrap()) == (EVERY_FIELD, ledger)


def test_a_version_2_ledger_opens_whole_and_its_failed_summary_counts_for_each_route():
    ledger = Ledger.from_json(VERSION_2).unwrap()
    old, new = json.loads(VERSION_2), json.loads(ledger.to_json())
    assert (new["evidence"], new["limits"]) == (old["evidence"], old["limits"])
    assert ledger.habits == tuple(Habits(row["route"], 100, 1, 1) for row in old["evidence"])
    assert (new["version"], opened(new).unwrap()) == (4, ledger)


def test_a_version_2_ledger_still_speaks_of_the_request_that_it_was_written_for():
    small, large, ledger = Route("s", "m"), Route("l", "m"), Ledger.from_json(VERSION_2).unwrap()
    turn = Turn((small, large), {"messages": [user("word " * 999)]}, 100, cited=("a",))
    served = play(turn, lambda _: {}, None, ledger, [Session("a", [Message("user", "hi")])])[0].served
    assert (served.attempts[0].reason, served.route, served.verdict.tokens) == (Reason.REFUSED_BEFORE, large, 3_000)


@pytest.mark.parametrize(
    "document",
    [
        stored({"cut": 7, "new": 1}),
        stored({"cut": 7}, new=1),
        stored({"cut": 7, "length": 0}),
        stored({"cut": 7, "digest": "B" * 16}),
        stored({"counted": [1, -1, 0]}),
        stored({"cut": 7}, habits=[{"route_key": A, "summary_failures": -1}]),
        stored({"cut": 7}, view=[B, -1]),
        {"version": 1, "evidence": [ENTRY | {"route": ["a", "m", None], "tokens": 1, "new": 1}]},
    ],
)
def test_an_unknown_field_or_an_impossible_value_is_damage(document):
    assert str(opened(document).failure()).startswith("the ledger is damaged: ")


def test_a_version_1_count_has_no_answer_tokens_and_no_shortfall():
    ledger = opened({"version": 1, "evidence": [ENTRY | {"route": ["a", "m", None], "tokens": 9}]}).unwrap()
    assert json.loads(ledger.to_json())["evidence"][0]["counted"] == [9, 0, 0]


def test_a_stored_ledger_may_take_exactly_1_mib():
    text = Ledger().to_json().ljust(1_048_576)
    assert [Ledger.from_json(one).value_or(None) for one in (text, text + " ")] == [Ledger(), None]


def test_a_version_3_ledger_opens_whole():
    """As release 0.3.0 wrote it, with every field of a route's habits."""
    habits = {"route_key": A, "taken_at": 1, "summary_failed_at": 0, "summary_failures": 0, "output_cap": [15, 13]}
    habits |= {"is_ollama": False, "probe_failed_at": None, "has_rough_counts": False}
    ledger = opened(stored({"cut": 7}, version=3, habits=[habits], view=[B, 16])).unwrap()
    assert (ledger.evidence[0].finding, ledger.view) == (Cut(7), ViewStart(B, 16))
    assert ledger.habits == (Habits(A, taken_at=1, output_cap=OutputCap(15, 13)),)
