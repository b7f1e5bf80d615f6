from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from returns.primitives.exceptions import UnwrapFailedError

from routefit_core import (
    BadInput,
    BudgetPolicy,
    Capacity,
    Explicit,
    Floor,
    LookupFailed,
    Missing,
    Scaled,
    reference_budget,
)
from routefit_core.references.budget import sendable_bytes
from tests.support.strategies import windows


def budget(window, **policy):
    return reference_budget(Capacity(window), BudgetPolicy(**policy)).unwrap()


def test_a_small_window_gets_the_floor_and_a_large_one_its_share():
    assert budget(81_919) == Floor(65_536, Capacity(81_919))
    assert budget(81_920) == Scaled(65_536, Capacity(81_920))
    assert reference_budget(Capacity(1_000_000)).unwrap().max_bytes == 800_000


@pytest.mark.parametrize(
    ("window", "fraction", "max_bytes"),
    [
        (100_000, 0.29, 116_000),
        (200_001, 0.1, 80_000),
        (200_002, 0.2, 160_001),
        (10**6, 0, 65_536),
        (10**5, 1, 400_000),
        (300_000, Fraction(1, 3), 400_000),
    ],
)
def test_the_fraction_is_converted_exactly_and_rounded_down(window, fraction, max_bytes):
    assert budget(window, fraction=fraction).max_bytes == max_bytes


@pytest.mark.parametrize("lookup", [Capacity(10**6), Missing.ROUTE, LookupFailed(OSError())])
def test_an_explicit_budget_is_exact_whatever_the_lookup(lookup):
    assert reference_budget(lookup, BudgetPolicy(max_bytes=1)).unwrap() == Explicit(1)
    assert (BudgetPolicy(max_bytes=1).needs_capacity, BudgetPolicy(max_sources=1).needs_capacity) == (False, True)


@pytest.mark.parametrize("missing", Missing)
def test_absent_metadata_gives_the_floor_and_says_what_is_missing(missing):
    floor = reference_budget(missing).unwrap()
    assert floor == Floor(65_536, missing)
    assert str(floor) == f"65,536 bytes a session (the floor: {missing.explain()})"


def test_a_budget_says_why():
    assert [str(one) for one in (budget(9, max_bytes=1_000), budget(10**6), budget(9))] == [
        "1,000 bytes a session (explicit)",
        "800,000 bytes a session (scaled to the window)",
        "65,536 bytes a session (the floor: the window's share is smaller)",
    ]


def test_a_failed_lookup_propagates_and_its_cause_shows_in_a_traceback():
    failed = LookupFailed(cause := OSError())
    assert reference_budget(failed).failure() is failed
    with pytest.raises(UnwrapFailedError) as raised:
        reference_budget(failed).unwrap()
    assert raised.value.__cause__.__cause__ is cause


@pytest.mark.parametrize("window", [0, -5])
def test_a_non_positive_window_is_a_failure(window):
    assert isinstance(reference_budget(Capacity(window)).failure(), LookupFailed)


@pytest.mark.parametrize(
    ("name", "value"),
    [("fraction", value) for value in (-0.1, 1.01, float("nan"), True, "0.2")]
    + [(name, value) for name in ("max_bytes", "max_sources") for value in (0, 1.0, True)],
)
def test_a_bad_policy_is_refused_when_it_is_built(name, value):
    with pytest.raises(BadInput, match=f"^{name} must be .*, not {value!r}$"):
        BudgetPolicy(**{name: value})


@given(windows, windows, st.floats(0, 1))
def test_the_budget_is_monotone_in_the_window_and_never_under_the_floor(one, other, fraction):
    small, large = (budget(window, fraction=fraction).max_bytes for window in sorted([one, other]))
    assert 65_536 <= small <= large


@given(windows, st.integers(1, 3))
def test_sent_references_take_at_most_three_fifths_of_the_window(window, sources):
    """And the cap takes nothing from a scaled budget."""
    whole = budget(window)
    each = sendable_bytes(whole, sources)
    assert each * sources * 5 <= window * 4 * 3
    assert each == whole.max_bytes or (isinstance(whole, Floor) and (each + 1) * sources * 5 > window * 4 * 3)


def test_only_a_floor_with_a_known_window_is_capped():
    capped = Floor(65_536, Capacity(50_000, input_tokens=1_000))
    uncapped = (Explicit(99_999), Floor(65_536, Missing.CAPACITY), budget(20_000, fraction=1))
    assert [sendable_bytes(one, 3) for one in (capped, *uncapped)] == [800, 99_999, 65_536, 80_000]
