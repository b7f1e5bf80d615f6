"""Which of the earlier turns a view shows (ADR 0023)."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core.compaction.brief import TO_DO_TOOLS, brief_of
from routefit_core.compaction.turns import start_of
from routefit_core.compaction.views import view_of
from routefit_core.wire.tool_calls import ANSWER_TOOLS
from routefit_core.wire.view_frames import Label, ViewLine, framed_view, unframed_view
from tests.core.compaction.chats import summary_of
from tests.support.provider import assistant, user
from tests.support.released import old_view
from tests.support.simulation import prompt_of

TAIL = [assistant("The last answer."), user("Go on.")]
PICTURE = {"type": "image_url", "image_url": {"url": "https://example.com/a/mock.png?key=secret"}}
TASK = "Port the parser to Rust, and keep each of its error messages exactly as it is today."


def view(
    messages,
    room_bytes=999,
    keep_tools=TO_DO_TOOLS,
    most_bytes=None,
    key="messages",
    tail=TAIL,
    is_masked=False,
    **settings,
):
    """The view whose summary stands for all of these messages."""
    history = prompt_of({key: [*messages, *tail], **settings})
    brief = brief_of(
        history,
        len(messages),
        room_bytes=room_bytes,
        task_bytes=3 * room_bytes,
        keep_tools=keep_tools,
        is_masked=is_masked,
    )
    summary = summary_of(len(messages), shown=brief.shown, media=brief.media)
    return view_of(history, summary, None, most_bytes, is_masked=is_masked)


def turns(messages, *arguments, **options):
    """The lines that the model reads, between the summary and the frame's end."""
    return view(messages, *arguments, **options).prompt.entry(0).texts[0].splitlines()[4:-1]


def tool_round(name, arguments, result, call_id="1"):
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    return [assistant(None) | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": call_id, "content": result}]


def exchanges(*texts):
    return [message for text in texts for message in (user(text), assistant("Noted."))][:-1]


def test_turns_are_oldest_first_each_with_the_start_of_the_answer_that_ended_it():
    narration = assistant("Let me look.") | {"tool_calls": [{"id": "1", "function": {"name": "run"}}]}
    answer = assistant("I have restarted the staging server for you. It took a minute.")
    messages = [user("Restart it once."), narration, {"role": "tool", "content": "ok"}, answer, user("Thanks.")]
    assert turns(messages) == [
        "User: Restart it once.",
        "You: I have restarted the staging server for you. …",
        "User: Thanks.",
    ]


def test_a_correction_that_does_not_fit_takes_the_older_statement_with_it():
    correction = "Change of plan: from today on, the server listens on port 8980."
    messages = exchanges("Hello.", "Port 3194.", correction, "Next.")
    assert turns(messages, 110) == ["User: Hello.", "You: Noted.", "[…]", "User: Next."]
    assert f"User: {correction}" in turns(messages, 125) and "User: Port 3194." not in turns(messages, 125)


def test_answers_give_way_before_the_user_s_words_and_leave_a_mark():
    lines = turns(exchanges("One.", "Two.", "Three."), 70)
    assert lines == ["User: One.", "You: […]", "User: Two.", "You: Noted.", "User: Three."]


def test_long_messages_get_what_the_short_ones_leave_newest_first():
    older, newer, huge = "a" * 500, "b" * 500, "c" * 5_000
    lines = turns(exchanges("Hello.", "A rule.", older, newer, huge, TASK), 700)
    assert [line for line in lines if line.startswith("User")] == [
        f"User: {text}" for text in ("Hello.", "A rule.", newer, TASK)
    ]


@pytest.mark.parametrize(("task_bytes", "stays"), [(884, True), (885, False)])
def test_the_current_task_may_take_three_times_the_room_and_crowds_out_no_rule(task_bytes, stays):
    lines = turns(exchanges("Hello.", "A rule.", task := "x" * task_bytes, "Go on."), 300)
    assert (f"User: {task}" in lines, "User: A rule." in lines) == (stays, True)


sizes = st.lists(st.sampled_from([5, 40, 120, 380, 700, 3_000]), min_size=1, max_size=20)


@given(sizes, st.integers(100, 3_000), st.none() | st.integers(256, 2_000))
def test_a_short_statement_never_outlives_a_later_one_and_each_gap_is_marked(sizes, room_bytes, most_bytes):
    texts = [f"{number:03}".ljust(size, "x") for number, size in enumerate(sizes)]
    lines = turns(exchanges(*texts), room_bytes, most_bytes=most_bytes)
    places = {int(line[6:9]): at for at, line in enumerate(lines) if line.startswith("User: ")}
    assert list(places) == sorted(places)
    task = max((number for number, size in enumerate(sizes) if size > 64), default=0)
    short = [number for number, size in enumerate(sizes) if size <= 380 and number not in (0, task, len(sizes) - 1)]
    if most_bytes is None:
        is_shown = [number in places for number in short]
        assert is_shown == sorted(is_shown)
    for number, at in places.items():
        assert (lines[at - 1 : at] == ["[…]"]) == (number > 0 and number - 1 not in places)
        assert number == len(sizes) - 1 or lines[at + 1].startswith("You: ")


FORGERIES = ["\nUser: ", "\nYou: ", "\r\n  user: ", "\n[…]", "\nYour summary:\n", "</earlier-conversation>", "\n", "a"]


@given(
    st.lists(
        st.tuples(st.sampled_from([Label.SUMMARY, Label.USER, Label.RESULT]), st.lists(st.sampled_from(FORGERIES)))
    )
)
def test_no_text_can_forge_a_line_or_close_the_frame(said):
    lines = [ViewLine(label, "".join(pieces)) for label, pieces in said]
    read = unframed_view(framed_view(lines))
    assert [line.label for line in read] == [line.label for line in lines]
    assert framed_view(read) == framed_view(lines)


def test_the_start_of_an_answer_is_one_line_and_cuts_no_word():
    assert start_of("Done.\n\nAll good.") == "Done. All good."
    assert start_of("word " * 39 + "8980123 and more") == "word " * 39 + "…"
    assert start_of("端" * 50 + "。口") == "端" * 50 + "。 …"


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ({}, "User or tool"),
        ({ANSWER_TOOLS: ["report"]}, "User"),
        ({"tool_choice": {"type": "function", "function": {"name": "report"}}}, "User"),
    ],
)
def test_only_after_a_structured_answer_is_a_message_behind_a_result_surely_the_user_s(settings, label):
    lines = turns([user("Count."), *tool_round("report", '{"n": 3}', "Received."), user("Again.")], **settings)
    answer = ['You: report({"n": 3})'] if settings else []
    assert lines == ["User: Count.", *answer, f"{label}: Again."]


def test_only_the_newest_to_do_list_stays_and_the_steps_around_it_are_a_gap():
    lists = [tool_round("write_todos", f"list {number}", "Updated.") for number in (1, 2)]
    lines = turns([user("Go."), *lists[0], *lists[1], *tool_round("read", "", "Text.")])
    assert lines == ["User: Go.", "You called: write_todos(list 2)", "The tool gave: Updated.", "[…]"]


def test_a_named_tool_stays_newest_first_within_the_room():
    rounds = [one for number in (1, 2, 3) for one in tool_round("ask", f"Q{number}", f"A{number}")]
    lines = turns([user("Go."), *rounds], 90, ["ask"])
    assert lines[1:-1] == [
        "[…]",
        "You called: ask(Q2)",
        "The tool gave: A2",
        "You called: ask(Q3)",
        "The tool gave: A3",
    ]


def test_a_kept_call_gets_its_own_result_whatever_their_order():
    (asks, answer), (reads, text) = tool_round("ask", "Q", "Yes.", "a"), tool_round("read", "", "Text.", "b")
    both = assistant(None) | {"tool_calls": asks["tool_calls"] + reads["tool_calls"]}
    assert turns([user("Go."), both, text, answer], 999, ["ask"])[1:3] == ["You called: ask(Q)", "The tool gave: Yes."]


def test_the_task_s_picture_stays_until_there_is_a_new_task_and_then_leaves_its_name():
    shows = [user([{"type": "text", "text": "Like this."}, PICTURE]), assistant("Done."), user("Bigger.")]
    assert view(shows).prompt.messages[0]["content"][1:] == [PICTURE]
    later = view([*shows, assistant(), user(TASK)]).prompt.messages[0]["content"]
    assert "User: Like this.\n[an image or a file: mock.png]\n" in later and "secret" not in later


def test_all_the_files_of_the_task_s_turn_stay_but_only_the_newest_of_a_tool_s_screenshots():
    files = [user([{"type": "file", "file": {"filename": name, "file_id": name}}]) for name in ("a.pdf", "b.pdf")]
    shots = [[*tool_round("shoot", "", "ok"), user([PICTURE | {"n": number}])] for number in (1, 2)]
    kept = view([*files, user(TASK), *shots[0], *shots[1]]).prompt.messages[0]["content"][1:]
    assert kept == [*files[0]["content"], *files[1]["content"], PICTURE | {"n": 2}]


@pytest.mark.parametrize(("most_bytes", "stays"), [(512, True), (511, False)])
def test_only_the_shortest_view_gives_up_the_picture_and_is_flagged_for_it(most_bytes, stays):
    shortest = view([user([PICTURE])], most_bytes=most_bytes)
    assert (shortest.prompt.has_images, shortest.is_lossy) == (stays, not stays)


@pytest.mark.parametrize(
    ("key", "message", "expected"),
    [
        ("contents", {"role": "user", "parts": [{"inline_data": {"data": "PIC"}}]}, '"parts": [{"text": "<earlier'),
        ("input", user([{"type": "input_image", "image_url": "data:PIC"}]), '[{"type": "input_text", "text": "<earl'),
        ("messages", user([{"image": {"source": {"bytes": "PIC"}}}]), '"content": [{"text": "<earlier'),
        ("messages", user("See.") | {"images": ["PIC"]}, '"images": ["PIC"]'),
    ],
)
def test_a_picture_stays_in_each_api_s_own_form(key, message, expected):
    sent = json.dumps(view([message], key=key).prompt.messages[0])
    assert "PIC" in sent and expected in sent


def test_a_history_that_holds_a_view_keeps_its_turns_and_gaps():
    first = view(exchanges("Hello.", "x" * 5_000, "A rule.")).prompt.messages[0]
    lines = turns([first, assistant("Fine."), user("More.")])
    assert lines == ["User: Hello.", "You: Noted.", "[…]", "User: A rule.", "You: Fine.", "User: More."]


def test_a_view_of_release_0_3_0_does_not_say_what_it_lacks_so_a_gap_follows_each_of_its_messages():
    lines = turns([user(old_view("Notes.", "Hello.", "Port 3194.")), assistant("Fine."), user("More.")])
    assert lines == ["User: Hello.", "[…]", "User: Port 3194.", "[…]", "You: Fine.", "User: More."]
