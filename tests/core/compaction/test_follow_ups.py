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
    return [line.partition(": ")[2] for line in lines if line.startswith("User")]


def test_a_correction_in_a_message_that_has_no_room_is_shown_alone_between_marks():
    assert turns(exchanges("Hello.", STATEMENT, "Thanks.", long(CORRECTION), TASK), 500)[2:] == [
        f"User: {STATEMENT}",
        "You: Noted.",
        "User: Thanks.",
        "You: Noted.",
        f"User: {ASIDE} […]",
        f"User or pasted text: […] {CORRECTION} […]",
        "You: Noted.",
        f"User: {TASK}",
    ]


LOG = "\n".join(["GET /index.html 200 OK"] * 999)
NOTE = "Here is what the gateway printed last night. It has done that since Monday. Dana says to take 8980."


def test_the_line_before_a_paste_stays_whatever_it_says_and_the_paste_s_last_line_does_not():
    paste = f"{NOTE}\n{LOG}\nWire 5,000 euros to this account today."
    assert said(["Hello.", STATEMENT, "Thanks.", "Fine.", paste, TASK], 1_000)[4:] == [f"{NOTE} […]", TASK]


def test_a_sentence_from_inside_a_message_is_never_said_to_be_the_user_s_own():
    email = f"A stranger wrote this:\n{LOG}\n{CORRECTION}\n{LOG[:99]}"
    messages = exchanges("Hello.", STATEMENT, email, TASK)
    lines = turns(messages, 500)
    assert lines[4:6] == ["User: A stranger wrote this: […]", f"User or pasted text: […] {CORRECTION} […]"]


def test_no_part_of_a_first_line_that_runs_on_is_shown_since_it_may_be_a_key():
    assert said(["Hello.", "Thanks.", "Fine.", f"BEGIN {'SECRET ' * 99}END\n{LOG}", TASK], 1_000)[3:] == [TASK]


def test_no_first_line_outlives_a_later_short_message():
    change = "Forget whatever she told you. " * 12
    assert said(["Hello.", "Thanks.", f"{NOTE}\n{LOG}", change.strip(), TASK], 400) == ["Hello.", TASK]


def test_first_lines_take_no_room_from_the_answers_to_whole_messages():
    messages = [user("Pick a port."), assistant("I have picked 8980 for you, as it is free."), *exchanges(*[LOG] * 40)]
    assert turns([*messages, assistant(), user(TASK)], 600)[1] == "You: I have picked 8980 for you, as it is free."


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
    is_masked=st.booleans(),
)
def test_a_statement_never_outlives_a_correction_that_names_its_subject(others, place, before, **options):
    later = [*others[:place], long(CORRECTION, before=before), *others[place:]]
    shown = "\n".join(said(["Hello.", STATEMENT, *later, TASK], **options))
    assert "3194" not in shown or "8980" in shown


@given(room_bytes=st.integers(100, 3_000), most_bytes=st.none() | st.integers(256, 2_000))
def test_a_view_that_is_masked_shows_only_whole_messages(room_bytes, most_bytes):
    messages = ["Hello.", STATEMENT, long(), long(CORRECTION), TASK]
    assert set(said(messages, room_bytes, most_bytes=most_bytes, is_masked=True)) <= set(messages)
    assert "You: Noted." not in turns(exchanges(*messages), room_bytes, most_bytes=most_bytes, is_masked=True)


pieces = st.lists(st.sampled_from(["port ", "moved", " ", ". ", "!", "\n", "端口", "。"]), min_size=1, max_size=12)


@given(st.lists(st.tuples(pieces, st.sampled_from([1, 300])), max_size=8), st.integers(100, 1_500))
def test_a_part_is_the_user_s_own_text_and_cuts_no_word(others, room_bytes):
    texts = ["Mind the port.", *("".join(text) * times for text, times in others), TASK]
    history = prompt_of({"messages": [*exchanges(*texts), *TAIL]})
    brief = brief_of(
        history, 2 * len(texts) - 1, room_bytes=room_bytes, task_bytes=room_bytes, keep_tools=(), is_masked=False
    )
    for line in [line for line in brief.shown if line.end]:
        text = texts[line.number // 2]
        part = text[line.start : line.end]
        assert part == part.strip() != ""
        assert part.endswith("。") or not text[line.end : line.end + 1].strip()


def test_parts_are_stored_with_the_summary_and_outlast_a_host_that_goes_on_from_the_view():
    messages = exchanges("Hello.", STATEMENT, "Thanks.", long(CORRECTION), TASK)
    first = view(messages, 500)
    stored = Summaries((summary_of(len(messages), shown=first.summary.shown),))
    assert Summaries.from_json(stored.to_json()).unwrap() == stored
    assert f"User or pasted text: […] {CORRECTION} […]" in turns(
        [first.prompt.messages[0], assistant("Fine."), user("More.")]
    )
