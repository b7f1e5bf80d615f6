import pytest

from routefit_core import Refusal, RefusalKind, Route, RoutingPolicy
from routefit_core.fallback.evidence import (
    Counted,
    Evidence,
    Fingerprint,
    Refused,
    StatedLimit,
    after_overflow,
    finding_for,
    limit_after,
    stated_limit,
)
from routefit_core.wire.settings import read_settings
from tests.support.provider import assistant, user
from tests.support.simulation import digests_of, prompt_of

ROUTE, POLICY = Route("a", "m"), RoutingPolicy()
FIRST = [user("one"), assistant(), user("two")]
MARK = Fingerprint(digests_of({"messages": FIRST}, [])[3], 3, mid_turn=False)
COUNT = Evidence(ROUTE, MARK, Counted(9), 5_000)


def holds(evidence, messages=FIRST, now=5_000, **settings):
    request = {"messages": messages, **settings}
    found = finding_for(evidence, prompt_of(request), read_settings(request), digests_of(request, [3]), now, POLICY)
    assert found in (None, evidence.finding)
    return found is not None


def refused(prompt=None, limit=None, earlier=None, **settings):
    refusal = Refusal(RefusalKind.CONTEXT_OVERFLOW, 400, prompt, limit)
    return after_overflow(ROUTE, MARK, read_settings(settings), refusal, 5_000, earlier)


def test_evidence_counts_only_for_its_own_request_or_an_extension():
    assert holds(COUNT)
    assert holds(COUNT, [*FIRST, assistant(), user("three")])
    for other in (FIRST[:2], FIRST[1:], [user("edited"), *FIRST[1:]], [*FIRST[:2], user("a branch"), user("more")]):
        assert not holds(COUNT, other)
    assert not holds(COUNT, system="new")


def test_evidence_expires_and_allows_for_clocks_that_differ():
    assert [holds(COUNT, now=5_000 + age) for age in (3_599, 3_600, -3_599, -3_600)] == [True, False, True, False]


def test_a_new_user_turn_voids_evidence_from_the_middle_of_a_turn():
    mid_turn = Evidence(ROUTE, Fingerprint(MARK.digest, 3, mid_turn=True), Counted(9), 5_000)
    assert holds(mid_turn, [*FIRST, assistant(), {"role": "tool", "content": "t"}])
    assert not holds(mid_turn, [*FIRST, user("three")])


@pytest.mark.parametrize(
    ("before", "asked", "still_holds"),
    [(50, 50, True), (50, 51, True), (50, 49, False), (None, None, True), (50, None, False), (None, 50, False)],
)
@pytest.mark.parametrize("numbers", [(None, None), (99, 100), (99, None), (None, 100)])
def test_less_output_voids_a_refusal_that_output_may_have_caused(numbers, before, asked, still_holds):
    assert holds(refused(*numbers, max_tokens=before), max_tokens=asked) is still_holds


def test_less_output_does_not_help_a_prompt_that_is_too_long_alone():
    assert refused(100, 100, max_tokens=50) == Evidence(
        ROUTE, MARK, Refused(True, None), 5_000, StatedLimit(100, 5_000)
    )
    assert holds(refused(100, 100, max_tokens=50), max_tokens=1)


def test_a_stated_limit_outlives_its_request_until_it_expires_or_a_count_exceeds_it():
    limit = StatedLimit(100, 4_000)
    assert refused(earlier=limit).limit is limit
    assert refused(earlier=limit).finding == Refused(False, None)
    kept = Evidence(ROUTE, MARK, Counted(100), 5_000, limit)
    assert [stated_limit(kept, now, POLICY) for now in (7_599, 7_600)] == [limit, None]
    assert [limit_after(tokens, limit) for tokens in (100, 101)] == [limit, None]
    assert stated_limit(COUNT, 5_000, POLICY) is stated_limit(None, 5_000, POLICY) is None
