"""What a stated or an observed limit does to a route's capacity, and when it ends (ADR 0013)."""

import pytest

from routefit_core import Capacity, Ledger, Missing, Route, RoutingPolicy, Source
from routefit_core.fallback.evidence import LearnedLimit, window_of
from routefit_core.routing import Turn
from tests.support.provider import assistant, user
from tests.support.simulation import counted, http_error, play, too_long

S, POLICY, UNKNOWN = Route("s", "m"), RoutingPolicy(), Missing.CAPACITY
STATED, OBSERVED = LearnedLimit(S.key, 1_000, 0), LearnedLimit(S.key, 1_000, 0, is_stated=False)
FROM_REFUSAL, FROM_COUNT = Capacity(1_000, source=Source.REFUSAL), Capacity(1_000, source=Source.OBSERVED)
FIRST = [user("one")]


def server(window):
    return Capacity(window, source=Source.SERVER)


def current(lookup, limit, now):
    return window_of(lookup, limit, now, POLICY).current


def likely(lookup, limit, now):
    return window_of(lookup, limit, now, POLICY).likely


def after(reply, messages=FIRST, ledger=Ledger(), lookup=UNKNOWN):  # noqa: B008
    return play(Turn((S,), {"messages": messages}, 7), lambda _: reply, {S: lookup}, ledger)[0].ledger


def limit_after(tokens, added_bytes=2, reply=None, limits=(), **options):
    before = after(counted(tokens), ledger=Ledger(limits=limits), **options)
    longer = [*FIRST, assistant("a"), user("x" * (added_bytes - 1))]
    return after(reply or too_long(), longer, before, **options).limit(S)


def test_a_stated_limit_judges_its_route_for_an_hour_and_an_observed_one_never():
    assert [current(UNKNOWN, STATED, now) for now in (3_599, 3_600)] == [FROM_REFUSAL, UNKNOWN]
    assert current(UNKNOWN, OBSERVED, 0) is UNKNOWN


@pytest.mark.parametrize(("limit", "capacity"), [(STATED, FROM_REFUSAL), (OBSERVED, FROM_COUNT)])
def test_both_kinds_of_limit_say_when_to_compact_for_a_day(limit, capacity):
    assert [likely(UNKNOWN, limit, now) for now in (86_399, 86_400)] == [capacity, None]


@pytest.mark.parametrize("rule", [current, likely])
def test_only_a_trusted_service_that_reports_more_room_ends_a_stated_limit(rule):
    assert rule(server(1_001), STATED, 0) == server(1_001)
    assert rule(Capacity(9_000), STATED, 0) == FROM_REFUSAL
    reported = LearnedLimit(S.key, 1_000, 0, reported_tokens=4_000)
    lookups = (Capacity(4_000), Capacity(4_001), Capacity(4_001, source=Source.CATALOG))
    assert [rule(lookup, reported, 0) for lookup in lookups] == [FROM_REFUSAL, Capacity(4_001), FROM_REFUSAL]


def test_a_trusted_window_under_twice_an_observed_limit_is_the_better_number():
    lookups = (server(1_999), server(2_000), Capacity(1_999, source=Source.CATALOG))
    assert [likely(one, OBSERVED, 0) for one in lookups] == [server(1_999), FROM_COUNT, FROM_COUNT]


def test_a_limit_is_observed_only_from_1024_tokens_and_two_thirds_of_the_bytes_added():
    assert [limit_after(tokens) for tokens in (1_023, 1_024)] == [None, LearnedLimit(S.key, 1_024, 7, False)]
    assert [limit_after(2_000, added) is not None for added in (3_001, 3_002)] == [True, False]


def test_no_limit_is_observed_from_an_unexplained_error_or_another_conversation():
    assert limit_after(2_000, reply=http_error(400)) is None
    assert after(too_long(), [user("other")], after(counted(2_000))).limits == ()
    cut = after(counted(1_500), [user("word " * 3_000)])
    assert after(too_long(), [user("word " * 3_000), assistant(), user("x")], cut).limits == ()


def test_an_observed_limit_replaces_a_stated_one_only_if_that_is_twice_as_large():
    def left(tokens, is_stated=True):
        return limit_after(2_000, limits=(LearnedLimit(S.key, tokens, 0, is_stated),)).tokens

    assert (left(3_999), left(4_000), left(3_999, is_stated=False)) == (3_999, 2_000, 2_000)


def test_a_count_must_be_larger_than_a_stated_limit_to_end_it():
    assert [after(counted(n), ledger=Ledger(limits=(STATED,))).limit(S) for n in (999, 1_001)] == [STATED, None]
    old = LearnedLimit(S.key, 1_000, -9_999)
    assert after(counted(1_000), ledger=Ledger(limits=(old,))).limit(S) == old


def test_a_limit_and_a_finding_note_what_a_trusted_service_reported_at_the_time():
    for lookup, reported in ((server(9_000), 9_000), (Capacity(9_000, source=Source.CATALOG), None)):
        ledger = after(too_long(2_000, 1_000), lookup=lookup)
        assert ledger.limit(S) == LearnedLimit(S.key, 1_000, 7, True, reported)
        assert ledger.get(S).reported_tokens == limit_after(2_000, lookup=lookup).reported_tokens == reported
