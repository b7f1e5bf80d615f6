import pickle

import pytest

from routefit_core import Capacity, LookupFailed, Missing, Route, Source
from routefit_core.routes import checked, is_settled, stronger, with_stated_limit

DECLARED, SERVER, CATALOG = (
    Capacity(8_000, vision=True, source=source) for source in ("declared", "server", "catalog")
)
FAILED = LookupFailed(KeyError("sk-secret"), Route("a", "m"))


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
    assert stronger(CATALOG, Capacity(5, source="catalog")) is CATALOG
    assert stronger(Missing.SERVICE, Missing.ADAPTER) is Missing.ADAPTER
    assert [is_settled(one) for one in (*ladder, FAILED)] == [False, False, False, True, True]


def test_a_stated_limit_only_lowers_a_trusted_window_and_replaces_a_catalog_s():
    assert with_stated_limit(DECLARED, 7_999) == Capacity(7_999, vision=True, source=Source.REFUSAL)
    assert with_stated_limit(DECLARED, 8_000) is DECLARED
    for weak in (CATALOG, Missing.CAPACITY):
        assert with_stated_limit(weak, 9_000) == Capacity(9_000, source=Source.REFUSAL)
