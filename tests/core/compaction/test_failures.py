"""What happens when a summary can't be had, or can't help (ADR 0023)."""

import copy
import re

import pytest

from routefit_core import Ledger, MessageTooLong, NoRoute
from routefit_core.fallback.evidence import Overflowed
from routefit_core.fallback.outcomes import Spoilt
from routefit_core.routing import Send
from routefit_core.routing.state import Owner
from tests.core.compaction.chats import SUMMARY, SYSTEM, Chat, L, S, chat_round, completion, marks, talk
from tests.support.provider import assistant, user
from tests.support.simulation import http_error, too_long

SORRY = completion("I'm sorry, I can't help with that.")


@pytest.mark.parametrize(
    ("bad", "spoilt"),
    [
        (SORRY, Spoilt.NO_SUMMARY),
        (completion(f"<think>{SUMMARY}"), Spoilt.NO_SUMMARY),
        (completion(SUMMARY, finish="content_filter"), Spoilt.NO_SUMMARY),
        (completion(SUMMARY, tool_calls=[{"function": {"name": "f"}}]), Spoilt.NO_SUMMARY),
        (completion(SUMMARY, tokens=9), Spoilt.CUT),
        (http_error(503), None),
        (ValueError("A bug in the sender."), None),
    ],
)
def test_a_failed_early_summary_replaces_nothing_fails_nothing_and_shows_in_the_outcome(bad, spoilt):
    chat = Chat(script=[bad] * 99)
    chat.converse(14)
    served = chat.state.served
    assert (served.request["messages"], served.truncated) == (served.history, False)
    assert (served.compaction.has_failed, served.compaction.failures[0].spoilt) == (True, spoilt)
    assert "a summary failed" in str(served)


def test_a_route_whose_summary_failed_is_asked_ever_more_seldom_until_one_succeeds():
    chat = Chat(script=[http_error(503)] * 2)
    assert [turn for turn, _ in chat.converse(17)] == [13, 14, 16]
    assert (chat.state.served.compaction.has_failed, chat.ledger.habits_of(S).summary_failures) == (False, 0)


def test_a_summary_with_a_rough_count_is_taken_from_a_route_whose_answers_have_them_too():
    chat = Chat(script=[completion(SUMMARY, tokens=9)])
    chat.ledger = chat.ledger.with_habits(S, 0, has_rough_counts=True)
    assert (chat.converse(14), chat.state.served.compaction.has_failed) == (
        [(13, "summarise on small, ask small")],
        False,
    )


def test_a_view_that_loses_things_and_has_no_count_lifts_no_bar():
    chat = Chat({S: 2_000}, script=[http_error(503)])
    counted = chat.answer
    chat.answer = lambda sent: completion("ok") if len(sent.request["messages"]) == 3 else counted(sent)
    assert (chat.send(talk(41)).truncated, chat.state.served.reading) == (True, None)
    assert isinstance(chat.ledger.get(S).finding, Overflowed)


def test_an_unfinished_summary_is_finished_as_it_stands_although_the_history_has_grown():
    chat = Chat(script=[None, None, SORRY])
    assert chat.send(talk(41)).truncated
    (unfinished,), chat.ledger = chat.summaries.written, Ledger()
    served = chat.send(talk(45))
    assert (served.truncated, served.compaction.messages) == (False, unfinished.length)


def test_images_may_account_for_an_excess_that_the_text_cannot():
    chat, image = Chat(), user([{"type": "image_url", "image_url": {"url": "u"}}])
    counted = chat.answer
    chat.answer = lambda sent: too_long(99_000, 2_000) if sent.prompt.has_images else counted(sent)
    assert not chat.send([image, *talk(5)[1:]]).truncated


def test_no_summary_is_begun_while_its_only_writer_waits():
    chat = Chat(script=[http_error(503)] * 2)
    chat.converse(15)
    before = chat.summaries
    assert (chat.converse(1), chat.summaries) == ([], before)


def test_a_rejected_summary_is_asked_for_again_as_a_plain_transcript():
    chat = Chat(script=[SORRY])
    assert chat.converse(14) == [(13, "summarise on small, a piece on small, a piece on small, ask small")]
    assert not chat.state.served.compaction.has_failed


def test_the_largest_route_writes_first_and_one_that_is_down_is_not_asked():
    chat = Chat({S: 2_000, L: 3_000}, script=[http_error(503)])
    assert not chat.send(talk(33)).truncated
    assert re.fullmatch("ask small, ask large, a piece on large(, a piece on small)+, ask small", chat.calls)
    chat = Chat({S: 2_000, L: 3_000})
    chat.down = {L}
    assert not chat.send(talk(33)).truncated
    assert re.fullmatch("ask small, ask large(, a piece on small)+, ask small", chat.calls)


@pytest.mark.parametrize("owner", Owner)
def test_a_long_history_is_summarised_newest_first_in_a_dozen_calls_a_step_and_finished_later(owner):
    chat, messages = Chat(owner=owner), talk(141)
    served = chat.send(messages)
    starts = [min(int(mark.strip("#")) for mark in marks(sent.piece.text)) for sent in chat.asked]
    assert (len(starts), starts, starts[0] > 125) == (12, sorted(set(starts), reverse=True), True)
    assert (served.truncated, served.compaction.is_partial, served.compaction.messages) == (True, True, 0)
    assert marks(served.request) >= marks(messages[starts[-1] :])
    served = chat.send([*messages, assistant(), user("Go on.")])
    assert (served.truncated, marks(served.request)) == (False, marks(messages))
    assert marks([sent.piece.text for sent in chat.asked]).isdisjoint(marks(messages[starts[-1] : 139]))


def test_one_bad_piece_never_erases_the_pieces_before_it():
    chat, messages = Chat(script=[None, None, SORRY]), talk(41)
    served = chat.send(messages)
    assert (chat.calls, served.truncated) == (
        "ask small, a piece on small, a piece on small, a piece on small, ask small",
        True,
    )
    assert marks(served.request) >= marks([sent.piece.text for sent in chat.asked[:2]])


@pytest.mark.parametrize("owner", Owner)
def test_with_no_summary_the_view_is_served_without_one_and_that_is_not_permanent(owner):
    chat, messages = Chat(script=[http_error(503)], owner=owner), [user("Never touch vendor/."), *talk(41)[1:]]
    served = chat.send(messages)
    assert (chat.calls, served.truncated, served.history) == ("ask small, a piece on small, ask small", True, messages)
    assert served.request["messages"][1:] == messages[-2:]
    assert "Never touch vendor/." in served.request["messages"][0]["content"]
    served = chat.send([*messages, assistant(), user("Go on.")])
    assert (served.truncated, marks(served.request)) == (False, marks(messages))


@pytest.mark.parametrize("known", [False, True])
def test_a_route_that_rejects_every_summary_with_a_blank_400_is_still_sent_a_view(known):
    chat = Chat(known=known, script=[http_error(400)] * 99, refusal=lambda *_: http_error(400))
    served = chat.send([*talk(40), newest := user("word " * 800)])
    assert (served.truncated, served.request["messages"][-1]["content"].endswith(newest["content"])) == (True, True)


def test_another_route_s_unfinished_summary_is_taken_up_although_little_has_come_since():
    chat, messages = Chat({L: 3_000, S: 2_000}, script=[http_error(503)]), [*talk(41), assistant(), user("Go on.")]
    chat.down = {L}
    assert chat.send(messages).truncated
    chat.down = {S}
    served = chat.send([*messages, assistant(), user("Go on.")])
    assert (served.route, served.truncated, marks(served.request)) == (L, False, marks(messages))


def test_a_tool_result_that_fits_no_window_keeps_its_ends_and_is_whole_again_for_a_route_with_room():
    chat, messages = Chat({L: 99_999, S: 2_000}), [user("Q"), *chat_round(["1"], "", "HEAD" + "中" * 9_999 + "TAIL")]
    chat.down = {L}
    served = chat.send(messages)
    result = served.request["messages"][-1]["content"]
    assert re.fullmatch(r"HEAD中+\n\[…the middle of this text was cut[^\]]*\]\n中+TAIL", result)
    assert (served.truncated, 2_000 < len(result.encode()) <= served.compaction.result_bytes) == (True, True)
    chat.down = set()
    assert (chat.send(messages).request["messages"], chat.state.served.truncated) == (messages, False)


@pytest.mark.parametrize("owner", Owner)
@pytest.mark.parametrize("later", [http_error(503), http_error(400), ConnectionError()])
def test_an_answer_in_hand_is_never_traded_for_a_failure(owner, later):
    chat, cut = Chat(owner=owner), completion("From a cut prompt.", tokens=1_900)
    chat.answer = lambda sent: later if chat.log else cut
    served = chat.send(talk(41))
    assert (served.response, served.truncated, len(chat.log) > 1) == (cut, True, True)


def test_an_answer_from_a_cut_prompt_gives_way_to_one_from_a_summary():
    chat = Chat(refusal=lambda *_: completion("From a cut prompt.", tokens=1_900))
    served = chat.send(talk(41))
    assert (served.truncated, marks(served.request)) == (False, marks(talk(41)))


def test_a_user_s_message_that_fits_no_window_is_named_and_costs_no_summary():
    chat = Chat({S: 2_000, L: 6_000})
    chat.send([SYSTEM, user("y" * 999), assistant(), user("x" * 99_999)])
    failure = chat.state.failure
    assert (type(failure), failure.position, failure.rollover_due, chat.calls) == (
        MessageTooLong,
        3,
        False,
        "ask small, ask large",
    )
    assert str(copy.deepcopy(failure)).startswith("The user's message at position 3, of 99,999 bytes, fits no route's")


def test_a_message_is_at_fault_only_if_it_is_most_of_the_least_view_and_every_route_spoke_of_size():
    def failure(system_bytes, down=()):
        chat = Chat({S: 100, L: 100})
        chat.down = down
        chat.send([SYSTEM | {"content": "x" * system_bytes}, user("y" * 9_000)])
        return type(chat.state.failure)

    assert [failure(8_900), failure(9_000), failure(9, down={L})] == [MessageTooLong, NoRoute, NoRoute]


def test_a_last_answer_that_fits_no_window_is_summarised_too():
    chat = Chat()
    served = chat.send([user("Q"), assistant("#1# " + "x" * 9_000), user("Now.")])
    (only,) = served.request["messages"]
    assert (served.truncated, marks(only), only["content"].endswith("\n\nNow.")) == (False, {"#1#"}, True)
    assert sum(isinstance(sent, Send) for sent, _ in chat.log) <= 3
