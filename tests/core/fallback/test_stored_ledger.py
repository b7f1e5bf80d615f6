"""The ledger's stored form, field by field (ADR 0014)."""

import json

import pytest
from attrs import astuple

from routefit_core import Ledger
from routefit_core.fallback.evidence import Counted, Cut, Evidence, LearnedLimit, Refused, Rejected
from routefit_core.fallback.fingerprints import Fingerprint, Sketch
from routefit_core.references.citing import Rendering
from routefit_core.wire.sizes import Size

A, B, C = "a" * 16, "b" * 16, "c" * 16
ENTRY = {"route": A, "digest": B, "length": 1, "at": 5}


def stored(entry, **more):
    return {"version": 2, "evidence": [ENTRY | entry], **more}


def opened(document):
    return Ledger.from_json(json.dumps(document))


@pytest.mark.parametrize(
    ("entry", "finding"),
    [
        ({"counted": [1, 0, 2]}, Counted(1, 0, 2)),
        ({"refused": [False, 9, 0]}, Refused(False, 9)),
        ({"cut": 7}, Cut(7)),
        ({"rejected": [1, 0]}, Rejected()),
    ],
)
def test_an_entry_has_one_finding_and_leaves_out_fields_at_their_default(entry, finding):
    ledger = Ledger((Evidence(A, Fingerprint(B, 1), finding, 5),))
    assert (json.loads(ledger.to_json()), opened(stored(entry)).unwrap()) == (stored(entry), ledger)
    assert astuple(opened(stored(entry)).unwrap().evidence[0].finding) == astuple(finding)


def test_every_field_of_version_2_is_read_and_written():
    entry = {"cut": 7, "shrinks": True, "settled": [C, 2], "sketch": [A, [3, 4, 6]], "v1": True}
    document = stored(
        entry | {"reported": 8, "passed": True},
        limits=[[A, 9, 10, False, 11]],
        summary_failed_at=12,
        cited=[[C, 0, None, 13]],
    )
    fingerprint = Fingerprint(B, 1, True, C, 2, Sketch(A, Size(3, 4, 6)), True)
    ledger = Ledger(
        (Evidence(A, fingerprint, Cut(7), 5, 8, True),),
        (LearnedLimit(A, 9, 10, False, 11),),
        12,
        (Rendering(C, 0, None, 13),),
    )
    assert (json.loads(ledger.to_json()), opened(document).unwrap()) == (document, ledger)


@pytest.mark.parametrize(
    "document",
    [
        stored({"cut": 7, "new": 1}),
        stored({"cut": 7}, new=1),
        stored({"cut": 7, "length": 0}),
        stored({"cut": 7, "digest": "B" * 16}),
        stored({"counted": [1, -1, 0]}),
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
