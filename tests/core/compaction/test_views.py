"""What a view keeps (ADR 0023)."""

import json

import pytest

from routefit_core import Message, Session
from routefit_core.compaction.boundaries import Boundaries, boundaries_of, holds_current_results, standing_messages
from routefit_core.compaction.summaries import Gap, Shown
from routefit_core.compaction.views import WHOLE, shortened, view_of
from routefit_core.fallback.evidence import ViewStart
from routefit_core.references.search import SESSION_TOOL
from routefit_core.routing.state import Mentions
from routefit_core.wire.view_frames import (
    GAP_MARK,
    SUMMARY_RECEIPT,
    USER_LABELS,
    Label,
    ViewLine,
    framed_view,
    unframed_view,
)
from tests.core.compaction.chats import SYSTEM, Chat, chat_round, history, marked, marks, summary_of, talk
from tests.support.provider import assistant, user
from tests.support.released import old_view
from tests.support.simulation import prompt_of

OPENING, RULE = "Port the parser to Rust, and keep each of its error messages as it is.", "Never touch vendor/."
TEXT = ViewLine(Label.SUMMARY, "Text.")


def quotes_in(request):
    return [line.text for line in unframed_view(request["messages"][1]["content"]) if line.label in USER_LABELS]


@pytest.mark.parametrize("goes_on_from_the_view", [False, True])
@pytest.mark.parametrize("start", [[], [user(old_view("From 0.2.0: #999#")), assistant(SUMMARY_RECEIPT)]])
def test_the_user_s_words_outlast_any_number_of_summaries(goes_on_from_the_view, start):
    chat, summaries = Chat(), 0
    chat.history += start
    for text in [OPENING, marked(0, 900), RULE, *(marked(number, 900) for number in range(1, 30))]:
        served = chat.say(text)
        summaries += bool(served.compaction)
        if goes_on_from_the_view:
            chat.history = [*served.request["messages"], assistant()]
    whole = [text for text in quotes_in(served.request) if GAP_MARK not in text]
    assert (summaries >= 5, served.truncated, whole[:2]) == (True, False, [OPENING, RULE])
    assert marks(served.request) == marks(start) | {f"#{number}#" for number in range(30)}
    assert json.dumps(served.request).count("<earlier-conversation>") == 1


def test_the_current_task_and_the_last_answer_stay_after_go_on():
    chat, task = Chat(), marked("task", 1_500)
    chat.say(OPENING)
    chat.say(task)
    for number in range(12):
        served = chat.say("Go on.", answer=marked(number, 1_200))
    assert quotes_in(served.request)[:2] == [OPENING, task]
    assert served.request["messages"][-2:] == [assistant(marked(10, 1_200)), user("Go on.")]


def test_an_old_mention_never_cites_again():
    chat, asking = Chat(mentions=Mentions.READ), "See @[notes](session:notes)."
    chat.sessions = [Session("notes", [Message("user", "The port is 8443.")])]
    assert "8443" in chat.say(asking).history[1]["content"]
    chat.sessions = ()  # Reading one now would raise.
    chat.converse(16)
    view = chat.state.served.request
    assert (quotes_in(view)[0], "8443" in json.dumps(view)) == (asking, False)
    assert chat.send([*view["messages"], assistant(), user("And?")]).references is None
    assert chat.send([*view["messages"][:2]]).references is None


@pytest.mark.parametrize(
    ("outline", "lengths"),
    [
        ("system", (0, 0)),
        ("system user answer user", (1, 2)),
        ("user answer user answer", (1, 2)),
        ("user answer user user", (1, 3)),
        ("user answer system user", (1, 3)),
        ("user answer answer user", (1, 3)),
        ("user call result call result result", (3, 6)),
        ("user call result server_call result call result", (3, 7)),
        ("user server_call user call result", (3, 5)),
    ],
)
def test_a_summary_ends_before_the_last_answer_or_before_the_user_s_newest_words(outline, lengths):
    assert boundaries_of(history(outline)) == Boundaries(*lengths)


@pytest.mark.parametrize(
    ("outline", "length", "holds"),
    [
        ("system user call result call result", 3, True),
        ("system user call result call result", 2, False),
        ("user call result answer user call result", 5, False),
        ("user call result user call result", 4, True),
    ],
)
def test_results_are_current_until_the_user_speaks_after_an_answer(outline, length, holds):
    assert holds_current_results(history(outline), length) is holds


@pytest.mark.parametrize(("room_bytes", "kept"), [(5, (2, 4)), (4, (4,)), (2, (4,)), (1, ())])
def test_the_newest_distinct_system_messages_stay_while_there_is_room(room_bytes, kept):
    assert (
        standing_messages(
            history("system user system:2 system:3 answer system:2 user system:1 answer user"), 6, room_bytes
        )
        == kept
    )


@pytest.mark.parametrize("texts", [[], [{"type": "text", "text": "Look."}]])
def test_a_system_message_that_text_cannot_measure_stays_with_no_room(texts):
    shown = {"role": "system", "content": [*texts, {"type": "image_url", "image_url": {"url": "u"}}]}
    assert standing_messages(prompt_of({"messages": [user("Q"), shown, assistant(), user("Q")]}), 3, 0) == (1,)


def test_views_of_different_histories_differ_although_their_summaries_read_the_same():
    said = history("user answer user")
    one, other = (view_of(said, summary_of(1, digest=digest), None, None) for digest in "ab")
    assert (one.prompt.request == other.prompt.request, one.digest == other.digest) == (True, False)


def test_a_view_is_the_system_text_one_message_and_the_tail():
    rule = {"role": "developer", "content": "Use metric."}
    messages = [SYSTEM, user("One."), rule, *chat_round(["1"], "", "r"), user("Two."), assistant(), user("Now.")]
    whole, kept = prompt_of({"messages": messages}), {"standing": (1,)}
    kept["shown"] = (Shown(Label.USER, 0), Shown(Label.GAP), Shown(Label.USER_OR_TOOL, 4))
    record = framed_view(
        [TEXT, ViewLine(Label.USER, "One."), ViewLine(Label.GAP), ViewLine(Label.USER_OR_TOOL, "Two.")]
    )
    early, late = (view_of(whole, summary_of(length, **kept), None, None) for length in (5, 6))
    assert (list(early.prompt.messages), early.is_lossy) == ([SYSTEM, user(record), rule, *messages[-2:]], False)
    assert list(late.prompt.messages) == [SYSTEM, user(f"{record}\n\nNow."), rule]


def test_a_provider_s_compaction_item_stays_first():
    item = {"type": "compaction", "content": "Earlier."}
    whole = prompt_of({"messages": [user("Q"), assistant([item, {"type": "text", "text": "A"}]), *talk(3)]})
    view = view_of(whole, summary_of(3, standing=standing_messages(whole, 3, 0)), None, None)
    assert view.prompt.messages[0] == assistant([item])


def test_a_view_says_what_no_summary_covers_and_names_the_search_only_if_the_host_lists_it():
    def notice(summary, **settings):
        view = view_of(history("user answer user", **settings), summary, None, None)
        return view.is_lossy, view.prompt.messages[0]["content"].splitlines()[1].partition("are done.")[2]

    assert notice(summary_of(1)) == (False, "")
    assert notice(summary_of(1, Gap(0, 5), "Text.")) == (True, " Part of it is not in the summary either.")
    assert f"call {SESSION_TOOL['name']} with a query" in notice(summary_of(1), tools=[dict(SESSION_TOOL)])[1]


def test_only_thinking_that_was_written_under_this_view_stays():
    thought = assistant([{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "A"}])
    whole, summary = prompt_of({"messages": [user("Q"), thought] * 3 + [user("Q")]}), summary_of(1)
    digest = view_of(whole, summary, None, None).digest

    def thoughts(summary, last):
        return view_of(whole, summary, last and ViewStart(*last), None).prompt.messages.count(thought)

    assert [thoughts(summary, last) for last in (None, (WHOLE, 0), (digest, 3), (digest, 4))] == [0, 0, 2, 1]
    assert [thoughts(None, last) for last in (None, (digest, 3), (WHOLE, 5))] == [3, 0, 1]


@pytest.mark.parametrize(("most_bytes", "share"), [(1_700, None), (1_699, 999), (900, 400), (1, 192)])
def test_tool_results_share_their_room_and_the_longest_are_cut(most_bytes, share):
    view = view_of(history("user call result:100 result:600 result:1000"), None, None, most_bytes)
    assert (view.result_bytes, view.is_lossy, view.digest == WHOLE) == (share, bool(share), not share)
    for entry, size in zip(view.prompt.entries[2:], (100, 600, 1_000), strict=True):
        assert min(size, share or size) - len(entry.text.encode()) in (0, 1)


@pytest.mark.parametrize(("text_bytes", "quote_bytes", "is_lossy"), [(300, 300, False), (301, 9, True), (9, 301, True)])
def test_a_view_that_cuts_its_summary_or_drops_a_quote_is_lossy(text_bytes, quote_bytes, is_lossy):
    summary = summary_of(1, "y" * text_bytes, shown=(Shown(Label.USER, 0),))
    assert view_of(history(f"user:{quote_bytes} answer user"), summary, None, 300).is_lossy is is_lossy


def test_a_text_past_the_size_keeps_as_much_of_each_end_as_fits():
    assert shortened("x" * 600, 600) == "x" * 600
    head, _, tail = (cut := shortened("h" * 300 + "t" * 301, 600)).split("\n")
    assert (head, tail, len(cut.encode()) in (599, 600)) == ("h" * len(head), "t" * len(head), True)
    assert 594 <= len(shortened("\ud800" + "中" * 999 + ".", 600).encode()) <= 600


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("contents", lambda role, text: {"role": role.replace("assistant", "model"), "parts": [{"text": text}]}),
        ("messages", lambda role, text: {"role": role, "content": [{"text": text}]}),
        ("input", lambda role, text: {"type": "message", "role": role, "content": text}),
    ],
)
def test_a_summary_has_the_form_of_its_neighbours(key, said):
    whole = prompt_of({key: [said("user", "Q"), said("assistant", "A"), said("user", "Q")]})
    first = view_of(whole, summary_of(1), None, None).prompt.messages[0]
    assert first == said("user", framed_view([TEXT]))
