"""When a summary that nothing forces is worth writing (ADR 0023)."""

import pytest
from attrs import evolve

from routefit_core import BadInput, Capacity, CompactionPolicy, Reading, Route, RoutingPolicy, summary_due
from routefit_core.compaction.keeping import split_of
from routefit_core.compaction.timing import is_waiting, is_worth_it, wins_route_back
from routefit_core.fallback.evidence import Evidence, Refused
from routefit_core.fallback.fingerprints import Sketch
from routefit_core.wire.sizes import Size, size_of
from tests.core.compaction.histories import messages_of
from tests.support.provider import user
from tests.support.simulation import draft_of

S = Route("s", "m")


def split_and_draft(messages, **settings):
    draft = draft_of({"messages": messages, **settings})
    return split_of(draft.prompt, keeps_tail=False), draft


def test_a_summary_is_due_past_the_rollover_threshold_too():
    known, policy = {S: Capacity(100_000)}, RoutingPolicy(threshold=0.5)
    assert [summary_due(Reading(S, n), known, policy=policy).unwrap() for n in (50_000, 50_001)] == [False, True]


@pytest.mark.parametrize("answer_tokens", [True, 1.0, "1"])
def test_answer_tokens_must_be_a_whole_number(answer_tokens):
    with pytest.raises(BadInput, match="answer_tokens must be"):
        summary_due(Reading(S, 9), {}, answer_tokens=answer_tokens)


def test_the_reserve_is_the_policy_s_own_or_an_eighth_of_the_limit_up_to_4096_tokens():
    capacities = (Capacity(800), Capacity(9_000, 800), Capacity(999_999), None)
    assert list(map(CompactionPolicy().reserve_tokens, capacities)) == [100, 100, 4_096, 1_024]
    assert list(map(CompactionPolicy(summary_tokens=1).reserve_tokens, capacities)) == [1] * 4
    assert CompactionPolicy().request_for(100).endswith("at most 50 words.")


def test_an_early_summary_must_replace_a_quarter_of_the_prompt():
    _, empty = split_and_draft([user("")])
    room = 3_000 - size_of(empty.prompt, empty.settings).text_bytes
    assert [is_worth_it(*split_and_draft(messages_of(f"u999 a u{n}"))) for n in (room, room + 1)] == [True, False]


def test_a_route_is_won_back_only_if_what_stays_is_at_most_three_quarters_of_what_it_could_not_take():
    def wins(kept_bytes):
        split, draft = split_and_draft(messages_of(f"u999 a u{kept_bytes - settings_bytes}"))
        lost = Evidence(S.key, evolve(draft.fingerprint(None), sketch=Sketch("", Size(4_000, 0, 0))), Refused(True), 0)
        return wins_route_back(split, draft, lost, None)

    _, empty = split_and_draft([user("")])
    settings_bytes = size_of(empty.prompt, empty.settings).text_bytes
    assert (wins(3_000), wins(3_001)) == (True, False)


def test_a_route_is_won_back_only_if_the_floor_of_what_stays_is_at_most_half_of_its_limit():
    messages = [{"role": "system", "content": "word " * 30}, *messages_of("u999 a"), user("word " * 40)]
    split, draft = split_and_draft(messages, system="word " * 30)
    unsketched = Evidence(S.key, draft.fingerprint(None), Refused(True), 0)
    for lost in (None, unsketched):
        assert [wins_route_back(split, draft, lost, Capacity(limit)) for limit in (180, 179)] == [True, False]


@pytest.mark.parametrize(("failed_at", "next_try"), [(10, 18), (100, 125)])
def test_after_a_failed_summary_the_conversation_must_grow_by_a_quarter_and_by_eight_messages(failed_at, next_try):
    assert [length for length in range(200) if is_waiting(failed_at, length)] == list(range(failed_at, next_try))
