"""Which route is asked for a summary first, and for how much output (ADRs 0019 and 0023)."""

import pytest

from routefit_core import Capacity, CompactionPolicy, Ledger, Route
from routefit_core.routing import Turn
from routefit_core.routing.planning import plan_for
from tests.core.compaction.histories import history, messages_of
from tests.support.simulation import play, too_long

A, B, C = (Route(name, "m") for name in "abc")
KNOWN = {A: Capacity(80_000), B: Capacity(8_000)}


def ledger_of(*calls):
    ledger = Ledger()
    for route, outline, tokens in calls:
        reply = {"usage": {"prompt_tokens": tokens, "completion_tokens": 44}} if tokens else too_long()
        turn = Turn((route,), {"messages": messages_of(outline)}, 0)
        ledger = play(turn, lambda _, reply=reply: reply, KNOWN, ledger)[0].ledger
    return ledger


def plan(*calls, known=KNOWN, policy=None, **settings):
    prompt = history("u a2 u3 a4 u5", **settings)
    turn = Turn((A, B, C), prompt, 0, compaction=policy or CompactionPolicy(instruction="{words}"))
    return plan_for(turn, ledger_of(*calls), prompt, known)


@pytest.mark.parametrize(
    ("calls", "chain"),
    [
        ([], (A, B, C)),
        ([(C, "u", 9)], (C, A, B)),
        ([(B, "u a2 u3", 9), (C, "u", 9)], (B, A, C)),
        ([(B, "u", 9), (C, "u a2 u3", 9)], (C, A, B)),
        ([(B, "u", 9), (C, "u", 9)], (B, A, C)),
        ([(B, "u", 9), (C, "u9 a9 u9", 9)], (B, A, C)),
        ([(B, "u", 9), (C, "u a2 u3", None)], (B, A, C)),
        ([(C, "u a2 u9", 9)], (C, A, B)),
        ([(B, "s u a2 u3", 5_000)], (B, A, C)),
    ],
)
def test_the_route_that_counted_the_longest_prefix_of_this_conversation_is_asked_first(calls, chain):
    assert plan(*calls).chain == chain


def test_the_route_that_holds_the_prefix_is_asked_last_if_the_summary_does_not_fit_it():
    exact_tokens = 8_000 - 1_000 - 256 - 44
    assert [plan((B, "u", exact_tokens + more)).chain for more in (0, 1)] == [(B, A, C), (A, C, B)]


def test_the_summary_is_sized_for_the_smallest_known_window():
    assert (plan().instruction, plan(known={}).instruction) == ("500", "512")


@pytest.mark.parametrize(
    ("tokens", "asked", "expected"),
    [(9, None, None), (9, 50, 1_000), (9, 3_000, 3_000), (6_600, 3_000, 1_100), (6_700, 3_000, 1_000)],
)
def test_the_output_asked_for_holds_the_summary_and_fits_the_route_with_the_prefix(tokens, asked, expected):
    assert plan((B, "u", tokens), max_tokens=asked).output_tokens == expected


def test_the_output_is_not_lowered_for_a_route_with_no_room_or_no_known_window():
    assert [plan((route, "u", 7_000), max_tokens=3_000).output_tokens for route in (B, C)] == [3_000, 3_000]
