"""What is left to try when no route takes a request (ADR 0023)."""

import pytest

from routefit_core import Capacity, Failed, Missing, Reason, Refusal, RefusalKind, Remedy, Route, Source, Verdict
from routefit_core.compaction.keeping import split_of
from routefit_core.compaction.rescue import (
    may_be_size,
    message_at_fault,
    result_bytes_to_try,
    summary_can_help,
    surely_fits,
)
from routefit_core.wire.sizes import size_of
from tests.core.compaction.histories import history

S, L = Route("s", "m"), Route("l", "m")
SKIP = Verdict(S, Reason.TOO_FULL)
OUTAGE, UNEXPLAINED = (Failed(L, Refusal(RefusalKind.OTHER, status), None) for status in (500, 400))


def overflow(tokens=None, limit=None, route=S):
    return Failed(route, Refusal(RefusalKind.CONTEXT_OVERFLOW, 400, tokens, limit), None, Remedy.COMPACT)


def judged(rule, outline, *attempts):
    prompt = history(outline)
    return rule(prompt, split_of(prompt, keeps_tail=False), attempts)


def at_fault(outline, *attempts, given=None):
    found = judged(lambda *rest: message_at_fault(history(given or outline), *rest), outline, *attempts)
    return found and (found.position, found.size_bytes)


def test_an_overflow_or_an_unexplained_4xx_on_any_route_may_be_about_size():
    assert may_be_size([OUTAGE, overflow()]) and may_be_size([SKIP, UNEXPLAINED])
    assert not may_be_size([SKIP, OUTAGE])


def test_a_summary_needs_512_bytes_that_are_not_already_a_summary():
    outlines = ("u511 a u", "u510 a u", "m9999 a511 u")
    assert [judged(summary_can_help, outline, overflow()) for outline in outlines] == [True, False, False]


@pytest.mark.parametrize(
    ("attempts", "can_help"),
    [
        ([overflow(3_000, 2_000)], True),
        ([overflow(3_001, 2_000)], False),
        ([overflow(3_001, 2_000), SKIP, OUTAGE], False),
        ([overflow(3_001, 2_000), overflow(3_001, 2_900, L)], True),
        ([overflow(3_001, 2_000), UNEXPLAINED], True),
    ],
)
def test_no_summary_is_written_if_every_stated_excess_is_more_than_it_could_remove(attempts, can_help):
    assert judged(summary_can_help, "u999 a u", *attempts) is can_help


def test_tool_results_are_cut_only_if_they_are_a_third_of_the_prompt():
    call_bytes = len(history("c").entries[0].text)
    sizes = [judged(result_bytes_to_try, f"u{size - call_bytes} c r3000", overflow()) for size in (6_000, 6_001)]
    assert sizes == [1_000, None]
    assert judged(result_bytes_to_try, "u0", overflow()) is None


@pytest.mark.parametrize(
    ("attempts", "max_bytes"),
    [
        ([overflow(4_000, 1_000)], 1_125),
        ([overflow(4_000, 1_000), SKIP, OUTAGE], 1_125),
        ([overflow(4_000, 1_000), overflow(4_000, 2_000, L)], 2_250),
        ([overflow(900, 1_000)], 4_500),
        ([overflow(4_000, 1_000), overflow(route=L)], 3_000),
        ([overflow(None, 1_000)], 3_000),
        ([overflow(4_000, None)], 3_000),
        ([UNEXPLAINED], 3_000),
    ],
)
def test_the_longest_result_gets_half_of_the_widest_stated_window_or_else_a_third_of_its_size(attempts, max_bytes):
    assert judged(result_bytes_to_try, "u c r9000 r9", *attempts) == max_bytes


def test_a_result_is_never_cut_below_512_bytes():
    assert [judged(result_bytes_to_try, f"u c r{size} r9", overflow()) for size in (513, 512)] == [512, None]


def test_a_user_s_message_is_at_fault_only_if_it_is_most_of_what_is_left():
    assert at_fault("s100 u999 a u101", overflow()) == (3, 101)
    assert at_fault("s100 u999 a u100", overflow()) is None
    assert at_fault("u c r9999", overflow()) is None


def test_a_message_is_at_fault_only_if_each_route_s_last_word_was_about_size():
    assert at_fault("u99", SKIP, OUTAGE, overflow(route=L)) == (0, 99)
    assert at_fault("u99", overflow(), OUTAGE) is at_fault("u99", SKIP) is None


def test_the_position_at_fault_is_in_the_history_that_the_host_gave():
    assert at_fault("m a u999", overflow(), given="u999 a u a u999") == (4, 999)


@pytest.mark.parametrize("asked", [None, 50])
def test_text_and_output_of_no_more_bytes_than_a_trusted_limit_surely_fit(asked):
    prompt = history("u999", max_tokens=asked)
    needed = size_of(prompt, prompt.settings_for(S)).text_bytes + (asked or 0)
    assert [surely_fits(prompt, S, Capacity(limit)) for limit in (needed, needed - 1)] == [True, False]


def test_a_catalog_s_window_is_sure_only_at_the_provider_s_own_address_and_an_image_never_surely_fits():
    listed, elsewhere = Capacity(9_999, source=Source.CATALOG), Route("s", "m", "http://localhost")
    assert [surely_fits(history("u"), route, listed) for route in (S, elsewhere)] == [True, False]
    assert not surely_fits(history("u"), S, Missing.CAPACITY)
    assert not surely_fits(history("i"), S, Capacity(9_999))
