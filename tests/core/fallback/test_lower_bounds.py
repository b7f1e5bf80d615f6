"""The least that a request can take, and how far a count may fall below it (ADR 0022)."""

import pytest
from attrs import evolve

from routefit_core import Capacity, Missing
from routefit_core.fallback.cuts import Baseline, baseline_for, is_empty_from_a_full_window, judge_count
from routefit_core.fallback.evidence import Counted, Cut, Evidence, Overflowed
from routefit_core.wire.messages import read_entry
from routefit_core.wire.prompts import Entry, Speaker
from routefit_core.wire.replies import Answer, Stop
from tests.support.provider import assistant, user
from tests.support.simulation import draft_of

FIRST = [user("one"), assistant("settled"), user("two " * 10)]
MORE = [assistant(), user("three")]


def judged(tokens, least_tokens, capacity=Missing.CAPACITY, output_tokens=None):
    draft = draft_of({"messages": FIRST})
    return judge_count(tokens, Answer(tokens, output_tokens), draft, Baseline(least_tokens, ()), capacity)


def built_on(finding, later, earlier=FIRST):
    draft = draft_of({"messages": earlier})
    evidence = Evidence("route", draft.fingerprint(draft.sketch()), finding, 0)
    baseline = baseline_for(evidence, draft_of({"messages": later}, [len(earlier)]))
    return baseline and (baseline.tokens, len(baseline.added))


@pytest.mark.parametrize(("tokens", "slack"), [(127, 8), (128, 9), (15_359, 127), (15_360, 128), (999_999, 128)])
def test_the_slack_is_8_tokens_and_one_more_in_every_128_up_to_128(tokens, slack):
    assert judged(tokens, tokens + slack) == Counted(tokens)
    assert judged(tokens, tokens + slack + 1) == Cut(tokens + slack + 1)
    assert judged(tokens, 2 * tokens) == Cut(2 * tokens)


def test_after_a_count_that_fills_the_window_the_same_count_is_a_cut_with_no_window_known():
    assert judged(100, 0, Capacity(100)) == Cut(109) == judged(100, 109)


def test_a_count_notes_its_answer_and_its_shortfall():
    counts = (judged(100, 103, output_tokens=7), judged(100, 50))
    assert [(one.answer_tokens, one.missing_tokens) for one in counts] == [(7, 3), (0, 0)]


def test_the_lower_bound_is_taken_as_zero_if_the_count_allows_a_token_for_every_four_bytes():
    baseline = Baseline(1_000, (read_entry(user("a " * 200)),))
    assert [baseline.least_tokens(unless_within=count) for count in (1_100, 1_099)] == [1_000, 1_180]


def test_the_whole_request_s_lower_bound_stands_in_for_a_missing_count():
    draft = draft_of({"messages": [user("a " * 200)]})
    assert judge_count(9, Answer(9), draft, None, Missing.CAPACITY) == Cut(180)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("two " * 9 + "1234", (96, 2)),
        ("two " * 9 + "12345", (60, 3)),
        ("two " * 10 + "more", (100, 2)),
        ("two " * 10 + " more", (60, 3)),
        ("*" * 40, (60, 3)),
    ],
)
def test_a_last_message_that_is_over_a_tenth_new_counts_as_removed_and_added_anew(last, expected):
    assert built_on(Counted(100), [*FIRST[:2], user(last), *MORE]) == expected


def test_a_last_message_whose_kinds_of_bytes_were_not_stored_counts_as_removed_and_added_anew():
    fingerprint = evolve(draft_of({"messages": FIRST}).fingerprint(None), last_kinds=())
    later = draft_of({"messages": [*FIRST[:2], user("two " * 9), *MORE]}, [len(FIRST)])
    baseline = baseline_for(Evidence("route", fingerprint, Counted(100), 0), later)
    assert (baseline.tokens, len(baseline.added)) == (60, 3)


def test_bytes_removed_from_the_last_message_lower_the_bound_and_bytes_added_to_it_count_for_nothing():
    lasts = ("two " * 10, "two " * 9, "two " * 11)
    assert [built_on(Counted(100), [*FIRST[:2], user(last), *MORE]) for last in lasts] == [(100, 2), (96, 2), (100, 2)]
    assert built_on(Counted(100), FIRST) == (100, 0)


def test_only_a_cut_is_built_on_by_a_request_that_merely_resembles_its_own():
    slid = [user("longer than one"), *FIRST[1:]]
    assert [built_on(finding, slid) for finding in (Cut(100), Counted(100), Overflowed(True))] == [(100, 0), None, None]
    assert built_on(Cut(100), [user("on"), *FIRST[1:]]) is None
    assert built_on(Cut(100), [user("another conversation " * 9)]) is None


def test_a_count_is_not_built_on_once_a_template_may_have_dropped_part_of_its_prompt():
    loop = [*FIRST, assistant("Let me look.") | {"tool_calls": [{"id": "1"}]}, {"role": "tool", "content": "t"}]
    assert built_on(Counted(100), [*loop, *MORE], loop) is None


def test_an_empty_answer_that_stopped_for_length_with_no_count_of_its_output_is_spoilt_only_near_the_limit():
    answer = Answer(stop=Stop.LENGTH, said=Entry(Speaker.ASSISTANT))
    assert [is_empty_from_a_full_window(answer, 100, is_full) for is_full in (True, False)] == [True, False]


def test_a_model_that_wrote_none_of_the_one_token_it_was_given_did_not_spend_its_output():
    assert is_empty_from_a_full_window(Answer(9, 0, Stop.LENGTH, Entry(Speaker.ASSISTANT)), 1, False)
