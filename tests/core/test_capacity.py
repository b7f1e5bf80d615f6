import pickle

import pytest

from routefit_core import Capacity, LookupFailed, Missing, Route, Source
from routefit_core.capacity import checked, is_settled, stronger, with_stated_limit
from routefit_core.wire.catalogs import Provider, catalog_capacity, listed, profile_capacity, read_models_dev

DECLARED, SERVER, CATALOG = (
    Capacity(8_000, vision=True, source=source) for source in ("declared", "server", "catalog")
)
FAILED = LookupFailed(KeyError("sk-secret"), Route("a", "m"))
KNOWN = {
    "acme": Provider(r"https://api\.acme\.ai", {"big": listed(100), "big-20260101": None, "big-mini": listed(50)}),
    "aws": Provider(r"https://aws\.", {"m": listed(7)}),
}


def test_an_answer_is_found_missing_or_failed():
    assert [checked(answer) for answer in (DECLARED, None, Missing.ADAPTER, FAILED)] == [
        DECLARED, Missing.CAPACITY, Missing.ADAPTER, FAILED,
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Capacity(0), "a window must be a positive whole number, not 0"),
        (Capacity(True), "a window must be a positive whole number, not True"),
        (Capacity(9, -1), "a window must be a positive whole number, not -1"),
        (8_192, "expected a Capacity or None, not int"),
    ],
)
def test_an_impossible_answer_is_a_failure(answer, cause):
    assert str(checked(answer, Route("a", "m"))) == f"a/m: the capacity lookup failed ({cause})"


def test_a_failed_lookup_keeps_its_cause_without_showing_its_words():
    assert FAILED.cause is FAILED.__cause__
    assert repr(pickle.loads(pickle.dumps(LookupFailed(FAILED.cause, FAILED.route)))) == repr(FAILED)
    assert LookupFailed(FAILED.cause, FAILED.route).args == (FAILED.cause, FAILED.route)
    assert repr(FAILED) == "LookupFailed('a/m: the capacity lookup failed (KeyError)')"
    assert str(LookupFailed(OSError())) == "the capacity lookup failed (OSError)"


def test_the_stronger_answer_wins_in_either_order():
    ladder = [Missing.ADAPTER, Missing.CAPACITY, CATALOG, SERVER]
    for at, weak in enumerate(ladder):
        for strong in ladder[at + 1 :]:
            assert stronger(weak, strong) == stronger(strong, weak) == strong
    assert stronger(CATALOG, FAILED) is stronger(FAILED, SERVER) is FAILED
    assert stronger(DECLARED, SERVER) is DECLARED
    assert stronger(FAILED, CATALOG) is FAILED
    assert stronger(CATALOG, listed(5)) is CATALOG
    assert stronger(Missing.SERVICE, Missing.ADAPTER) is Missing.ADAPTER
    assert [is_settled(one) for one in (*ladder, FAILED)] == [False, False, False, True, True]


def test_a_stated_limit_only_lowers_a_trusted_window_and_replaces_a_catalog_s():
    assert with_stated_limit(DECLARED, 7_999) == Capacity(7_999, vision=True, source=Source.REFUSAL)
    assert with_stated_limit(DECLARED, 8_000) is DECLARED
    for weak in (CATALOG, Missing.CAPACITY):
        assert with_stated_limit(weak, 9_000) == Capacity(9_000, source=Source.REFUSAL)


@pytest.mark.parametrize(
    ("route", "found"),
    [
        (Route("acme", "big"), listed(100)),
        (Route("acme", "big-2026-03-01"), listed(100)),
        (Route("acme", "big-mini@20260301"), listed(50)),
        (Route("acme", "big-20260101"), Missing.CAPACITY),
        (Route("acme", "big-chat-latest"), Missing.CAPACITY),
        (Route("acme", "big:1.5b"), Missing.CAPACITY),
        (Route("acme", "big", "https://api.acme.ai/v1"), listed(100)),
        (Route("acme", "big", "https://api.acme.ai.example.net"), Missing.ADAPTER),
        (Route("acme", "big", "http://127.0.0.1:8080"), Missing.ADAPTER),
        (Route("bedrock", "m", "https://aws.example"), listed(7)),
        (Route("other", "big"), Missing.ADAPTER),
    ],
)
def test_a_catalog_matches_exactly_and_only_at_the_provider_s_own_endpoint(route, found):
    assert catalog_capacity(KNOWN, route) == found


def test_a_profile_is_a_catalog_s_word_and_does_not_follow_a_name_to_another_server():
    for trusted in (
        Route("acme", "big"),
        Route("acme", "big", "https://api.acme.ai"),
        Route("acme", "mine", "http://h"),
    ):
        assert profile_capacity(lambda: KNOWN, trusted, 9) == Capacity(9, source=Source.CATALOG)
    assert profile_capacity(lambda: KNOWN, Route("acme", "big", "http://h"), 100) is None


def test_a_models_dev_file_gives_input_caps_and_takes_zero_for_unknown():
    models = {
        "m": {"limit": {"context": 400, "input": 272}, "modalities": {"input": ["text", "image"]}},
        "text": {"limit": {"context": 9, "input": 0}, "modalities": {"input": ["text"]}},
        "bare": {"limit": {"context": 9}},
        "zero": {"limit": {"context": 0}},
    }
    catalog = read_models_dev({"p": {"api": "https://p.ai/X/", "models": models}, "q": {"models": models}}).unwrap()
    assert [catalog_capacity(catalog, Route("p", name, "https://p.ai/X")) for name in models] == [
        Capacity(400, 272, True, Source.CATALOG), listed(9, vision=False), listed(9), Missing.CAPACITY,
    ]  # fmt: skip
    assert catalog_capacity(catalog, Route("q", "m", "/anywhere")) is Missing.ADAPTER
    assert "not a models.dev catalog" in str(read_models_dev({"p": {}}).failure())
