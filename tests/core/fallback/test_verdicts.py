import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import (
    BadInput,
    Capacity,
    Missing,
    Reading,
    Reason,
    Route,
    RoutingPolicy,
    Source,
    Verdict,
    plan_summary,
    preflight,
    reference_budget,
    rollover_due,
)
from routefit_core.fallback.verdicts import judge
from tests.support.strategies import ROUTES, routes, windows

S, L = Route("s", "m"), Route("l", "m")
WINDOWS = {S: Capacity(1_000), L: Capacity(1_000_000)}
capacities = st.dictionaries(routes, st.builds(Capacity, windows, source=st.sampled_from(Source)))
readings = st.builds(Reading, routes, st.integers(0, 6_000_000))


def verdicts(*arguments, **options):
    return preflight(*arguments, **options).map(lambda plan: plan.verdicts).alt(lambda none: none.attempts)._inner_value


def test_the_three_readings_call_the_small_route_twice_and_the_large_once():
    table = [Reading(L, 900_000), Reading(L, 999_999), Reading(S, 900_000)]
    assert [preflight([S, L], WINDOWS, [reading]).unwrap().routes for reading in table] == [(S, L), (S,), (L,)]


@pytest.mark.parametrize(
    ("known", "tokens", "verdict", "words"),
    [
        (
            Capacity(1_000),
            950,
            (Reason.FITS, 950, 1_000, 1_000),
            "try, its own 950 tokens need a window of 1,000, and it has 1,000",
        ),
        (
            Capacity(1_000),
            951,
            (Reason.TOO_FULL, 951, 1_002, 1_000),
            "skip, its own 951 tokens need a window of 1,002, and it has 1,000",
        ),
        (Capacity(9_000, 1_000), 951, (Reason.TOO_FULL, 951, 1_002, 1_000), "skip"),
        (Capacity(1_000, 9_000), 951, (Reason.TOO_FULL, 951, 1_002, 1_000), "skip"),
        (Capacity(1_000), 0, (Reason.FITS, 0, 0, 1_000), "try"),
        (Capacity(1_000), None, (Reason.NO_READING, None, None, 1_000), "try, it has no reading of its own"),
        (
            Missing.CAPACITY,
            951,
            (Reason.NO_CAPACITY, 951, 1_002, None),
            "try, it counted 951 tokens, but its window is unknown",
        ),
        (Capacity(0), 951, (Reason.NO_CAPACITY, 951, 1_002, None), "try"),
        (Capacity(1_000, source="catalog"), 951, (Reason.CATALOG_ONLY, 951, 1_002, 1_000), "try, its own 951"),
        (Capacity(1_000, source="catalog"), 950, (Reason.FITS, 950, 1_000, 1_000), "try"),
    ],
)
def test_every_verdict_carries_its_reason_and_numbers(known, tokens, verdict, words):
    (given,) = verdicts([S], {S: known}, [] if tokens is None else [Reading(S, tokens)])
    assert given == Verdict(S, *verdict)
    assert str(given).startswith(f"s/m: {words}")
    assert (given.advice != "") == given.skip


def test_exactly_six_reasons_mean_try():
    tried = [reason for reason in Reason if not Verdict(S, reason).skip]
    assert tried == [
        Reason.FITS,
        Reason.NO_READING,
        Reason.NO_CAPACITY,
        Reason.CATALOG_ONLY,
        Reason.LAST_RESORT,
        Reason.SERVER_DECIDES,
    ]


def test_the_default_policy():
    assert RoutingPolicy() == RoutingPolicy(threshold=0.95, evidence_seconds=3_600, summary_margin_tokens=256)
    assert RoutingPolicy(evidence_seconds=0).evidence_seconds == 0


def test_a_route_s_latest_reading_counts():
    assert preflight([S], WINDOWS, [Reading(S, 999), Reading(S, 5)]).unwrap().routes == (S,)


def test_passing_lifts_neither_a_pin_nor_vision():
    assert verdicts([S, L], WINDOWS, pin=L)[0] == Verdict(S, Reason.NOT_PINNED)
    assert preflight([S, L], WINDOWS, pin=L).unwrap().routes == (L,)
    assert preflight([S, L], WINDOWS, [Reading(S, 999)], pin=S).failure().rollover_due
    blind = {S: Capacity(1_000, vision=False)}
    assert verdicts([S, L], blind, has_images=True)[0] == Verdict(S, Reason.NO_VISION)
    assert preflight([S], blind).unwrap().routes == (S,)
    for unsure in (Capacity(9), Capacity(9, vision=True), Capacity(9, vision=False, source="catalog")):
        assert preflight([S], {S: unsure}, has_images=True).unwrap().routes == (S,)


def test_with_nothing_left_the_failure_says_what_to_do():
    failure = preflight([S, L], WINDOWS, [Reading(S, 999)], pin=S).failure()
    assert str(failure).splitlines() == [
        "No route can take this request.",
        "  s/m: skip, its own 999 tokens need a window of 1,052, and it has 1,000. "
        "Compact the conversation or roll over to a new one.",
        "  l/m: skip, the request is pinned to another route. Drop the pin to use it.",
    ]
    assert failure.args == (failure.attempts,)
    assert not preflight([S], WINDOWS, pin=L).failure().rollover_due
    assert str(preflight([], {}).failure()) == "No route can take this request.\n  The chain is empty."


def test_a_summary_is_pinned_to_its_prefix_and_has_its_own_room_check():
    assert plan_summary(Reading(S, 500), WINDOWS, 244).unwrap().routes == (S,)
    short = plan_summary(Reading(S, 500), WINDOWS, 245).failure()
    assert short.attempts == (Verdict(S, Reason.NO_SUMMARY_ROOM, 500, 1_001, 1_000),)
    assert plan_summary(Reading(S, 500), WINDOWS, 500, policy=RoutingPolicy(summary_margin_tokens=0)).unwrap()
    assert plan_summary(Reading(S, 951), WINDOWS, 1).failure().attempts[0].reason is Reason.NO_SUMMARY_ROOM
    assert plan_summary(Reading(S, 500), {S: Capacity(2_000, 600)}, 1_000).unwrap().routes == (S,)
    assert plan_summary(Reading(S, 500), {S: Capacity(2_000, 600)}, 1_500).failure().attempts[0].limit_tokens == 2_000
    for unsure in (
        {},
        {S: Capacity(1_000, source="refusal")},
        {S: Capacity(1_000, source="catalog")},
        {S: Capacity(9_000, vision=False)},
    ):
        assert plan_summary(Reading(S, 500), unsure, 999).unwrap().routes == (S,)


@pytest.mark.parametrize("threshold", [0, 1.5, float("nan")])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises(BadInput, match=r"^threshold must be (more than 0$|a number)"):
        RoutingPolicy(threshold=threshold)


def test_rollover_is_unknown_without_the_reading_s_own_window():
    assert str(rollover_due(Reading(S, 999), {L: Capacity(5)}).failure()) == "the window of s/m is unknown"


@given(st.integers(0, 2_000), st.integers(1, 100))
def test_one_threshold_serves_the_preflight_and_rollover(tokens, percent):
    policy, reading = RoutingPolicy(threshold=percent / 100), Reading(S, tokens)
    (verdict,) = verdicts([S], WINDOWS, [reading], policy=policy)
    assert verdict.skip == rollover_due(reading, WINDOWS, policy=policy).unwrap() == (tokens > percent * 10)
    assert (verdict.required_tokens - 1) * percent < tokens * 100 <= verdict.required_tokens * percent


@given(capacities, st.lists(readings), readings)
def test_a_reading_on_another_route_never_changes_a_verdict(known, before, extra):
    pairs = zip(verdicts(ROUTES, known, before), verdicts(ROUTES, known, [*before, extra]), strict=True)
    assert all(old == new for old, new in pairs if old.route != extra.route)


@given(st.permutations(ROUTES), capacities, st.lists(readings))
def test_the_plan_is_a_subsequence_of_the_chain(chain, known, taken):
    kept = preflight(chain, known, taken).map(lambda plan: plan.routes).value_or(())
    assert list(kept) == [route for route in chain if route in kept]
    assert set(chain) - set(kept) <= known.keys() & {reading.route for reading in taken}


@pytest.mark.parametrize(
    "call",
    [
        lambda: preflight([S], {S: 1_000}),
        lambda: preflight([S], {"s/m": Capacity(9)}),
        lambda: preflight([S], [Capacity(9)]),
        lambda: preflight(["s/m"], {}),
        lambda: preflight([S], {}, [900]),
        lambda: preflight([S], {}, pin="s/m"),
        lambda: preflight([S], {}, policy=0.9),
        lambda: plan_summary(Reading(S, 900), WINDOWS, -500),
        lambda: rollover_due(900, WINDOWS),
        lambda: reference_budget(200_000),
        lambda: reference_budget(Capacity(9), 65_536),
    ],
)
def test_a_value_of_the_wrong_kind_is_bad_input(call):
    with pytest.raises(BadInput, match=r"must be a|is given as a Capacity"):
        call()


def test_a_summary_with_room_is_planned_in_the_last_twentieth():
    windows, prefix = {L: Capacity(100_000)}, Reading(L, 99_000)
    assert plan_summary(prefix, windows, 744).unwrap().verdicts == (Verdict(L, Reason.FITS, 99_000, 100_000, 100_000),)
    assert plan_summary(prefix, {L: Capacity(200_000, 99_256)}, 744).unwrap().routes == (L,)
    assert plan_summary(prefix, {L: Capacity(200_000, 99_255)}, 744).failure().attempts[0].reason is Reason.TOO_FULL


def test_a_limit_from_a_refusal_stops_only_a_summary_whose_prefix_is_past_it():
    def reason(tokens, **options):
        return judge(S, Capacity(1_000, source=Source.REFUSAL), Reading(S, tokens), **options).reason

    assert [reason(tokens, summary_tokens=500) for tokens in (1_000, 1_001)] == [Reason.FITS, Reason.TOO_FULL]
    assert reason(1_000) is Reason.TOO_FULL


def test_a_summary_that_exactly_fits_the_window_is_still_held_to_the_input_cap():
    assert judge(S, Capacity(1_756, 1_000), Reading(S, 1_000), summary_tokens=500).reason is Reason.TOO_FULL


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_is_stored_under_its_name_is_explained_and_has_a_remedy_if_it_skips(reason):
    verdict = Verdict(S, reason, 1, 2, 3)
    assert (reason.value, verdict.remedy is not None) == (reason.name.lower(), verdict.skip)
    assert str(verdict) == f"s/m: {'skip' if verdict.skip else 'try'}, {verdict.why}"
