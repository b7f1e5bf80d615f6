"""What stays when a summary replaces the rest (ADR 0023)."""

import pytest

from routefit_core.compaction.keeping import split_of, with_shorter_results, with_summary
from routefit_core.wire.frames import SUMMARY_RECEIPT
from tests.core.compaction.histories import history, messages_of
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of


def kept(outline, keeps_tail=True):
    return split_of(history(outline), keeps_tail=keeps_tail).kept


@pytest.mark.parametrize(
    ("outline", "expected"),
    [
        ("u880 a10 u50 a50 u10", (2, 3, 4)),
        ("u879 a10 u50 a50 u10", (4,)),
        ("s9999 u879 a10 u50 a50 u10", (5,)),
        ("u999999 a u8192 a8192 u", (2, 3, 4)),
        ("u999999 a u8192 a8193 u", (4,)),
        ("u999999 a i a12288 u", (2, 3, 4)),
        ("u999999 a i a12289 u", (4,)),
    ],
)
def test_the_tail_is_at_most_a_tenth_of_the_history_and_16_kib(outline, expected):
    assert kept(outline) == expected


def test_the_tail_has_no_gap_and_holds_no_earlier_summary():
    assert kept("u a u a9999 u a u") == (4, 5, 6)
    assert kept("u99999 a m a u a u") == (4, 5, 6)
    assert kept("u99999 a u a m a u") == (6,)
    assert kept("m u a9999 u", keeps_tail=False) == (3,)


def test_a_tail_starts_with_the_user_unless_it_lies_inside_the_current_turn():
    assert kept("u9999 c r a u") == (4,)
    assert kept("u9999 c b a u") == (4,)
    assert kept("u c r9999 c r c r") == (0, 3, 4, 5, 6)
    assert kept("u9999 a u c r c r") == (2, 3, 4, 5, 6)


@pytest.mark.parametrize(
    ("outline", "expected"),
    [
        ("u a u", (2,)),
        ("u a u0 a u", (4,)),
        ("u a u u", (2, 3)),
        ("u a u s u", (2, 3, 4)),
        ("m u", (1,)),
        ("m c r c r", (3, 4)),
        ("u c r c r r", (0, 3, 4, 5)),
        ("u c r a c r", (0, 3, 4, 5)),
        ("u9999 c r c r", (0, 3, 4)),
        ("s", ()),
    ],
)
def test_the_current_message_and_the_last_tool_call_always_stay_whole(outline, expected):
    assert kept(outline, keeps_tail=False) == expected


@pytest.mark.parametrize(
    ("outline", "expected"),
    [
        ("u a u c r999 u c r", (2, 5, 6, 7)),
        ("u c r999 u c r u c r", (0, 6, 7, 8)),
        ("u c r999 c b", (0, 3, 4)),
        ("u c b999 u", (0, 3)),
        ("u c r999 a u", (4,)),
    ],
)
def test_the_turn_s_opening_stays_too_if_a_tool_may_have_written_the_last_message(outline, expected):
    assert kept(outline, keeps_tail=False) == expected


def test_an_opening_that_is_half_of_the_prompt_is_summarised_after_all():
    rest_bytes = sum(len(entry.text) for entry in history("c r999 u").entries)
    assert [kept(f"u{size} c r999 u", keeps_tail=False) for size in (rest_bytes - 1, rest_bytes)] == [(0, 3), (3,)]


@pytest.mark.parametrize(
    ("outline", "expected"),
    [
        ("s s u a u", (0, 1)),
        ("s u s2 a s3 u s2 a u", (0, 4, 6)),
        ("u s2047 a s2049 u a u", (1, 3)),
        ("u s2048 a s2049 u a u", (3,)),
        ("u s a s4097 u a u", ()),
    ],
)
def test_the_newest_4_kib_of_distinct_system_messages_stay_with_the_leading_ones(outline, expected):
    split = split_of(history(outline), keeps_tail=False)
    assert split.system == expected
    assert sorted(split.system + split.dropped + split.kept) == list(range(len(outline.split())))


@pytest.mark.parametrize(
    ("outline", "shown"),
    [
        ("u9999 a u", 2),
        ("u9999 a u a u", 4),
        ("u9999 a u c r", 2),
        ("u9999 a u u c r", 2),
        ("u c r9999 c r", 3),
        ("m9999 u c r", 1),
        ("u9999 a u c b c r", 5),
        ("u c r", 1),
        ("s", 1),
    ],
)
def test_the_summary_s_writer_sees_up_to_the_current_message_or_the_last_tool_call(outline, shown):
    assert split_of(history(outline), keeps_tail=True).shown == shown


@pytest.mark.parametrize(
    ("outline", "before", "has_receipt", "after"),
    [("s u a u2", "s m", True, "u2"), ("m9 c r c2 r2", "m", False, "c2 r2"), ("m9 u2", "m", False, "u2")],
)
def test_a_receipt_makes_the_roles_take_turns_and_never_lengthens_the_history(outline, before, has_receipt, after):
    prompt = history(outline)
    shorter = with_summary(prompt, split_of(prompt, keeps_tail=False), "x")
    receipt = [assistant(SUMMARY_RECEIPT)] * has_receipt
    assert list(shorter.messages) == [*messages_of(before), *receipt, *messages_of(after)]


def test_only_a_result_past_the_size_is_cut_and_it_keeps_as_much_of_each_end_as_fits():
    texts = ["x" * 600, "h" * 300 + "t" * 301, "\ud800" + "中" * 999 + "."]
    prompt = prompt_of({"messages": [user([{"type": "tool_result", "content": text} for text in texts])]})
    fitting, cut, wide = with_shorter_results(prompt, [0], 600).entries[0].results
    head, _, tail = cut.split("\n")
    assert (fitting, head, tail) == (texts[0], "h" * len(head), "t" * len(head))
    assert len(cut.encode()) in (599, 600) and 594 <= len(wide.encode()) <= 600
    assert with_shorter_results(prompt, [], 600).messages == prompt.messages
