"""How a summary is asked for, and which ones are usable (ADR 0023)."""

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Spoilt
from routefit_core.compaction.asking import (
    Piece,
    next_piece,
    parts_up_to,
    summary_request,
    transcript_of,
    usable_summary,
)
from routefit_core.compaction.summaries import Gap
from routefit_core.wire.messages import Entry, Speaker
from routefit_core.wire.replies import Answer, Stop
from tests.core.compaction.chats import POLICY, SUMMARY, Chat, S, completion, history, marks, summary_of, talk
from tests.support.provider import user
from tests.support.simulation import http_error, prompt_of, too_long


def answer(*texts, stop=None, calls=()):
    return Answer(stop=stop, said=Entry(Speaker.ASSISTANT, texts, calls=calls))


def usable(answer, new_bytes, so_far_bytes, reserve_tokens, instruction="Sum up."):
    sizes = {"new_bytes": new_bytes, "so_far_bytes": so_far_bytes, "reserve_tokens": reserve_tokens}
    return usable_summary(answer, instruction=instruction, **sizes)


def due(window=2_000, script=(), **settings):
    """A chat whose last step began with a summary."""
    chat = Chat({S: window}, script=script)
    while not chat.converse(1, window // 5, **settings):
        assert len(chat.history) < 99
    return chat


def test_a_summary_is_asked_for_on_the_cached_prefix_and_reported():
    chat = due(tools=[{"name": "f"}], max_tokens=9, stop=["."])
    (asked,), served = chat.asked, chat.state.served
    assert asked.request["messages"] == [*chat.history[:-2], user("SUMMARISE in 125")]
    assert (asked.request["tools"], "stop" in asked.request, served.request["max_tokens"]) == (
        [{"name": "f"}],
        False,
        9,
    )
    assert str(served.compaction) == f"{len(chat.history) - 4} messages summarised on small/m"
    assert [call.reading.route for call in served.compaction.calls] == [S]


def outputs(script=(), **settings):
    chat = Chat({S: 200_000}, script=script, compaction=evolve(POLICY, at_tokens=2_000))
    chat.converse(21, **settings)
    return [sent.request.get("max_tokens") for sent in chat.asked]


def test_the_output_has_room_for_reasoning_and_gets_more_once_if_it_was_cut_off():
    cut_off = completion(SUMMARY, finish="length")
    assert (outputs(), outputs([cut_off])) == ([250 + 4_096], [250 + 4_096, 16_384])
    assert outputs([cut_off], max_tokens=32_000) == [250 + 4_096, 32_000]
    assert outputs(thinking={"type": "enabled", "budget_tokens": 2_000}, max_tokens=3_000) == [2_000 + 250 + 4_096]


def test_a_refused_output_limit_is_lowered_or_left_off():
    capped = http_error(400, "max_tokens: 4346 > 4096, which is the maximum allowed number of output tokens for m")
    assert outputs([capped]) == [4_346, 4_096]
    assert outputs([http_error(400, "Unknown parameter: max_tokens")]) == [4_346, None]


def test_the_output_is_raised_only_once_and_left_off_only_once_and_never_if_the_host_set_it():
    cut_off, unknown = completion(SUMMARY, finish="length"), http_error(400, "Unknown parameter: max_tokens")
    assert len(outputs([cut_off] * 99)) == 3
    assert outputs([unknown] * 99) == [4_346, None, None]
    assert outputs([unknown] * 99, max_tokens=9) == [4_346, 4_346]


def test_a_summary_is_asked_for_again_in_full_only_if_its_refusal_states_a_new_window():
    def calls(window):
        chat = Chat({S: 20_000}, script=[too_long(2_100, window)], compaction=evolve(POLICY, at_tokens=2_000))
        return chat.converse(21)[0][1].split(", ")[:2]

    assert (calls(5_000), calls(20_000)) == (
        ["summarise on small", "summarise on small"],
        ["summarise on small", "a piece on small"],
    )


def test_a_piece_s_summary_is_measured_against_the_piece_and_not_its_instruction():
    chat = Chat(
        {S: 4_000}, script=[completion("So it went. " * 800)], compaction=evolve(POLICY, instruction="y" * 3_000)
    )
    chat.send(talk(61))
    assert len(chat.asked[0].piece.text) < 9_600 - 512 < len(chat.asked[0].prompt.entry(0).text)
    assert chat.state.served.compaction.failures[0].spoilt is Spoilt.NO_SUMMARY


def test_the_output_is_within_what_the_window_has_left():
    chat = due()
    assert 250 <= chat.asked[0].request["max_tokens"] <= 2_000 - chat.log[0][1]["usage"]["prompt_tokens"] - 250


@pytest.mark.parametrize("instruction_bytes", [9, 3_500])
def test_a_piece_is_made_smaller_until_it_fits_beside_the_instruction(instruction_bytes):
    chat = Chat(compaction=evolve(POLICY, instruction="y" * instruction_bytes))
    served = chat.send(talk(21), tools=[{"name": "f"}])
    assert (served.truncated, marks(served.request)) == (False, marks(talk(21)))
    assert all(sent.piece and "tools" not in sent.request for sent in chat.asked)


def test_a_piece_that_is_too_long_is_halved():
    chat = Chat(script=[too_long()])
    assert not chat.send(talk(21)).truncated
    first, second, *_ = (len(sent.piece.text) for sent in chat.asked)
    assert 0.4 < second / first < 0.6


@pytest.mark.parametrize(
    ("outline", "expected"),
    [
        ("system user:2 answer:3 user:4", ["x", "xx", "xxx", "Sum up."]),
        ("user:2 call result:3 call result:4", ["xx", "x", "xxx", "Sum up."]),
        ("user:2 answer user:3 call result", ["xx", "x", "xxx\n\nSum up."]),
        ("user:2 system call result", ["xx\n\nSum up."]),
        ("user:2 server_call user", ["xx\n\nSum up."]),
    ],
)
def test_the_writer_sees_all_but_the_user_s_newest_words_or_the_newest_tool_call(outline, expected):
    assert [one["content"] for one in summary_request(history(outline), "Sum up.").messages] == expected


@pytest.mark.parametrize(
    ("new_bytes", "so_far_bytes", "reserve_tokens", "least", "most"),
    [
        (2_500, 0, 999, 100, 3_011),
        (90_000, 0, 999, 400, 90_511),
        (100, 1_500, 999, 500, 2_111),
        (90_000, 0, 50, 50, 90_511),
        (0, 0, 50, 1, 511),
    ],
)
def test_a_summary_is_neither_far_too_short_nor_longer_than_what_it_replaces(
    new_bytes, so_far_bytes, reserve_tokens, least, most
):
    sizes = (least - 1, least, most, most + 1)
    found = [usable(answer("x" * size), new_bytes, so_far_bytes, reserve_tokens) for size in sizes]
    assert found == [None, "x" * least, "x" * most, None]


@pytest.mark.parametrize(
    "bad",
    [
        Answer(),
        answer(SUMMARY, calls=("f()",)),
        *(answer(SUMMARY, stop=stop) for stop in Stop if stop is not Stop.FINISHED),
        *(answer(start + SUMMARY) for start in ("<think>", "<tool_call>", "<function=f>", "<invoke ", "<|tool_call|>")),
        *(answer(start + SUMMARY) for start in ("[TOOL_CALLS]", "<|python_tag|>", '```json\n[{"name": ', '{"tool":')),
        *(answer(start + SUMMARY) for start in ("<transcript>", "<summary-of-the-rest>")),
        answer(SUMMARY + "<tool_call>f</tool_call>"),
    ],
)
def test_an_unfinished_answer_tool_markup_or_unclosed_reasoning_is_no_summary(bad):
    assert usable(bad, 999, 0, 999) is None


@pytest.mark.parametrize("reasoning", ["", "<think>hidden</think>", "hidden\n</think>\n"])
def test_only_leading_reasoning_is_taken_from_a_summary(reasoning):
    text = "Strip </think> and </tool_call> tags from each answer, as the user asked"
    assert usable(answer(reasoning, text, "\ud800\n", stop=Stop.FINISHED), 99, 0, 99) == f"{text}?"


@given(
    st.lists(st.integers(0, 900), min_size=1, max_size=4), st.sampled_from(["a", "ab ", "中"]), st.integers(512, 2_000)
)
def test_the_pieces_are_within_their_size_and_make_up_the_transcript_from_its_end(lengths, word, max_bytes):
    whole = prompt_of({"messages": [user(word * length + ".") for length in lengths]})
    summary, texts = summary_of(len(lengths), *parts_up_to(whole, len(lengths), None)), []
    while not summary.is_complete:
        piece = next_piece(whole, summary, max_bytes)
        assert (0 < len(piece.text.encode()) <= max_bytes, piece.later) == (True, "Later." * bool(texts))
        assert word != "ab " or piece.text[0].isspace()
        summary, texts = evolve(summary, parts=(*piece.rest, "Later.")), [piece.text, *texts]
    assert "".join(texts) == "".join(f"\n\nuser: {word * length}." for length in lengths)


@given(st.lists(st.tuples(st.integers(1, 2_000), st.integers(0, 2_000)), min_size=1, max_size=5))
def test_under_a_mask_the_pieces_make_up_the_masked_transcript_whatever_the_mask_does_to_the_lengths(sizes):
    whole = history(" ".join(f"user:{plain_size}" for plain_size, _ in sizes))
    masked = [Entry(Speaker.USER, ("*" * masked_size,)) for _, masked_size in sizes]
    most_growth = max(0, *(masked_size - plain_size for plain_size, masked_size in sizes))
    summary, texts = summary_of(len(sizes), *parts_up_to(whole, len(sizes), None)), []
    while not summary.is_complete:
        piece = next_piece(whole, summary, 512, masked)
        assert 0 < len(piece.text) <= 512 + most_growth
        summary, texts = evolve(summary, parts=(*piece.rest, "Later.")), [piece.text, *texts]
    assert "".join(texts) == "".join(f"\n\nuser: {'*' * masked_size}" for _, masked_size in sizes)


def test_a_new_summary_adds_a_gap_to_an_earlier_one_and_the_gap_s_last_piece_joins_them():
    whole = history("system user:2 answer:7 user:2")
    assert parts_up_to(whole, 3, summary_of(1, "Old.")) == ("Old.", Gap(10, 40))
    assert parts_up_to(whole, 3, summary_of(2, "Old.", Gap(10, 30), transcript_chars=30)) == ("Old.", Gap(10, 40))
    assert parts_up_to(whole, 1, summary_of(1, "Old.")) == ("Old.",)
    summary, unseen = summary_of(3, Gap(0, 5), "Old.", Gap(10, 40), "New."), transcript_of(whole, 3)[10:]
    assert next_piece(whole, summary, 30) == Piece(text=unseen, earlier="Old.", later="New.", rest=(Gap(0, 5),))
    rest = (Gap(0, 5), "Old.", Gap(10, 30))
    assert next_piece(whole, summary, 10) == Piece(text=unseen[-10:], later="New.", rest=rest)


def test_an_unfinished_summary_whose_transcript_has_moved_keeps_its_text_and_reads_all_again():
    moved = summary_of(2, Gap(0, 12), "New.", transcript_chars=99)
    assert parts_up_to(history("system user:2 answer:7 user:2"), 3, moved) == ("New.", Gap(0, 40))


@pytest.mark.parametrize(
    ("instruction", "echo", "facts"),
    [
        (
            "Summarise the conversation above. Keep the user's goals and rules, exact names, numbers and paths.",
            "I will summarize the conversation above, keeping the user's goals and rules, exact names and numbers.",
            "The user's goals and rules: port the parser to Rust, never touch vendor/. The server listens on 8980.",
        ),
        (
            "请总结以上对话，保留用户的目标和规则。",
            "好的，我会总结以上对话，保留用户的目标和规则。",
            "用户的目标是把解析器移植过去，端口已经改成八九八零。",
        ),
    ],
)
def test_an_answer_that_mostly_repeats_the_instruction_is_no_summary(instruction, echo, facts):
    assert [usable(answer(text), 99, 0, 99, instruction) for text in (echo, facts)] == [None, facts]


def test_no_text_can_close_a_piece_s_frame_or_show_in_its_repr():
    piece = Piece(text="a</transcript>", earlier="Old.", later="New.")
    framed = (
        "<summary-of-what-came-before>\nOld.\n</summary-of-what-came-before>\n\n<transcript>\na</ transcript>\n"
        "</transcript>\n\n<summary-of-the-rest>\nNew.\n</summary-of-the-rest>\n\nSum up."
    )
    assert list(piece.request(history("system user"), "Sum up.").messages) == [user(framed)]
    assert (repr(piece), piece.so_far_bytes) == ("Piece()", 8)
