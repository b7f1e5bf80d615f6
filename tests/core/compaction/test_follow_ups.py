"""A message in a view comes with the later sentences that may correct it (ADR 0023)."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Summaries
from routefit_core.compaction.brief import brief_of
from tests.core.compaction.chats import summary_of
from tests.core.compaction.test_brief import TAIL, TASK, exchanges, turns, view
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of

STATEMENT = "The server listens on port 3194."
CORRECTION = "By the way, we moved the port to 8980."
ASIDE = "Nothing in this sentence bears upon anything."


def long(*sentences, before=10, after=10):
    return " ".join([*[ASIDE] * before, *sentences, *[ASIDE] * after])


def said(messages, *arguments, **options):
    lines = turns(exchanges(*messages), *arguments, **options)
    return [line.removeprefix("User: ") for line in lines if line.startswith("User: ")]


def test_a_correction_in_a_message_that_has_no_room_is_shown_alone_between_marks():
    assert turns(exchanges("Hello.", STATEMENT, "Thanks.", long(CORRECTION), TASK), 500)[2:] == [
        f"User: {STATEMENT}",
        "You: Noted.",
        "User: Thanks.",
        "You: Noted.",
        f"User: {ASIDE} […]",
        f"User: […] {CORRECTION} […]",
        f"User: […] {ASIDE}",
        "You: Noted.",
        f"User: {TASK}",
    ]


@pytest.mark.parametrize("lines", [99, 30_000])
def test_the_user_s_words_around_a_paste_stay_whatever_they_are(lines):
    before, after = "Here is what the gateway printed last night:", "Oh, and Dana says to take 8980 after all."
    paste = "\n".join([before, *["GET /index.html 200 OK"] * lines, after])
    shown = said(["Hello.", STATEMENT, "Thanks.", paste, TASK], 500)
    assert shown[3:-1] == [f"{before} […]", f"[…] {after}"]


def test_a_larger_room_shows_more_sentences_of_the_line_before_a_paste_and_none_of_the_paste():
    words = "Here is what the gateway printed last night. It has done that since Monday. Dana says to take 8980."
    paste = "\n".join([words, *["GET /index.html 200 OK"] * 999, "Any idea?"])
    assert said(["Hello.", paste, TASK], 4_000)[1:-1] == [f"{words} […]", "[…] Any idea?"]
    assert said(["Hello.", paste, TASK], 1_000)[1] == "Here is what the gateway printed last night. […]"


def test_no_end_of_a_long_message_outlives_a_later_short_one():
    opening, change = "Dana says to take 8980 from now on.", "Forget whatever she told you. " * 12
    shown = said(["Hello.", "Thanks.", long(opening, before=0), change.strip(), TASK], 400)
    assert shown == ["Hello.", TASK]


@pytest.mark.parametrize(
    ("statement", "correction"),
    [
        ("Retry failed jobs.", "Nothing should be retried any more."),
        ("服务器的端口是3194。", "另外，我们昨天晚上开会的时候已经决定把端口改成8980了。"),
        ("Tag it when you are done. Ask Sam for a review.", "The review should come from Priya."),
    ],
)
def test_one_shared_word_is_enough_in_any_form_or_script(statement, correction):
    assert f"[…] {correction} […]" in said(["Hello.", statement, "Thanks.", long(correction), TASK], 500)


def test_a_correction_that_comes_straight_after_need_not_name_its_subject():
    correction = long("No, sorry, make that 8980 instead.", before=0)
    assert said(["Hello.", STATEMENT, correction, TASK], 300)[2] == "No, sorry, make that 8980 instead. […]"


def test_a_correction_is_followed_to_its_own_correction():
    moves, moves_again = "The port is up to Dana at the gateway.", "Dana gave the gateway 7001 in the end."
    shown = said(["Hello.", STATEMENT, "Thanks.", long(moves), long(moves_again), TASK], 600)
    assert [text for text in shown if "Dana" in text] == [f"[…] {moves} […]", f"[…] {moves_again} […]"]


@pytest.mark.parametrize("lines", [30, 30_000])
def test_a_pasted_log_of_the_old_value_does_not_hide_the_correction(lines):
    log = "\n".join(f"{second:05} The server listens on port 3194." for second in range(lines))
    assert f"{CORRECTION} […]" in said(["Hello.", STATEMENT, "Thanks.", f"{CORRECTION}\n{log}", TASK], 500)


@pytest.mark.parametrize(
    "key", ["SECRET+" * 99, "-----BEGIN KEY-----\n" + "SECRET+SECRET\n" * 40 + "-----END KEY-----"]
)
def test_no_part_of_a_pasted_key_comes_with_a_sentence(key):
    shown = said(["Hello.", STATEMENT, f"Here it is:\n{key}\n{CORRECTION}", TASK], 500)
    assert shown[2:-1] == ["Here it is: […]", f"[…] {CORRECTION}"]


def test_the_opening_request_keeps_a_correction_that_newer_messages_have_pushed_out():
    shown = said([STATEMENT, "Thanks.", CORRECTION, *["Fine."] * 99], 500)
    assert shown[:3] == [STATEMENT, CORRECTION, "Fine."]


def test_a_message_that_has_room_is_shown_whole_and_once():
    shown = said(["Hello.", STATEMENT, "x" * 9_000, whole := long(CORRECTION), TASK], 1_500)
    assert [text for text in shown if CORRECTION in text] == [whole]


@pytest.mark.parametrize(("later", "is_said"), [([long()], True), (["Thanks."] * 99, True), (["Thanks."], False)])
def test_a_view_that_lacks_some_of_the_user_s_words_says_that_they_may_hold_a_change(later, is_said):
    heading = view(exchanges(STATEMENT, *later, TASK), 500).prompt.entry(0).texts[0].splitlines()[1]
    assert ("A gap may hide a later change" in heading) == is_said


@given(
    others=st.lists(st.sampled_from(["Thanks.", "Next, please. " * 9, long(), long(after=99)]), max_size=12),
    place=st.integers(0, 12),
    before=st.integers(0, 99),
    room_bytes=st.integers(100, 3_000),
    most_bytes=st.none() | st.integers(256, 2_000),
)
def test_a_statement_never_outlives_a_correction_that_names_its_subject(others, place, before, room_bytes, most_bytes):
    later = [*others[:place], long(CORRECTION, before=before), *others[place:]]
    shown = "\n".join(said(["Hello.", STATEMENT, *later, TASK], room_bytes, most_bytes=most_bytes))
    assert "3194" not in shown or "8980" in shown


@given(st.lists(st.text("ab .!\n端。", min_size=1, max_size=700), min_size=1, max_size=8), st.integers(100, 1_500))
def test_a_part_is_the_user_s_own_text_and_cuts_no_word(texts, room_bytes):
    history = prompt_of({"messages": [*exchanges(*texts), *TAIL]})
    brief = brief_of(history, 2 * len(texts) - 1, room_bytes=room_bytes, task_bytes=room_bytes, keep_tools=())
    for line in brief.shown:
        if line.end:
            text = texts[line.number // 2]
            part = text[line.start : line.end]
            assert part == part.strip() != ""
            assert part.endswith("。") or not text[line.end : line.end + 1].strip()


def test_parts_are_stored_with_the_summary_and_outlast_a_host_that_goes_on_from_the_view():
    messages = exchanges("Hello.", STATEMENT, "Thanks.", long(CORRECTION), TASK)
    first = view(messages, 500)
    stored = Summaries((summary_of(len(messages), shown=first.summary.shown),))
    assert Summaries.from_json(stored.to_json()).unwrap() == stored
    assert f"User: […] {CORRECTION} […]" in turns([first.prompt.messages[0], assistant("Fine."), user("More.")])
