"""Form voids no summary, content does, and a summary must earn its price (ADR 0030)."""

import json

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from routefit_core.compaction.summaries import Void
from routefit_core.fallback.pacing import STEPS_TO_EARN, Pacing
from routefit_core.routing import Summarise, Turn, begin
from tests.core.compaction.chats import POLICY, Chat, L, S, completion, marked, marks, talk
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of, run_on

LONG = "The card is 4111. " + "More text. " * 60
EARLY = evolve(POLICY, at_tokens=1_000)


def call(arguments='{"path": "a", "line": 1}', **more):
    return assistant(None) | {"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}], **more}


def result(text):
    return {"role": "tool", "tool_call_id": "1", "content": text}


def blocks(text):
    return user([{"type": "tool_result", "tool_use_id": "1", "content": text}])


def picture(data):
    return user([{"type": "image_url", "image_url": {"url": data}}])


def why_void(before, after):
    """Summarise a history that has the messages `before`, and then put those of `after` in their place."""
    chat = Chat()
    chat.send([user("Look."), *before, assistant(), *talk(21)])
    (summary,) = chat.summaries.written[-1:]
    return summary.why_void(prompt_of({"messages": [user("Look."), *after, assistant(), *talk(21)]}))


THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
FORM = {
    "null fields": ([call(refusal=None, audio=None), result("a")], [call(), result("a")]),
    "spelling of arguments": ([call(), result("a")], [call('{"line":1,"path":"a"}'), result("a")]),
    "arguments as an object": ([call(), result("a")], [call({"line": 1, "path": "a"}), result("a")]),
    "a reasoning field": ([call(reasoning_content="Hm."), result("a")], [call(), result("a")]),
    "a thinking block": ([assistant([THINKING, {"type": "text", "text": "A"}])], [assistant("A")]),
    "a reasoning item": ([{"type": "reasoning", "summary": []}, assistant("A")], [assistant("A")]),
    "a cache mark": ([user("Q")], [user([{"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}])]),
    "a long result gives way": ([call(), result(LONG)], [call(), result("Too old to keep.")]),
    "a short result is cleared": ([call(), result("ok")], [call(), result("[cleared]")]),
    "a result block is cleared": ([call(), blocks(LONG)], [call(), blocks("[Old tool result content cleared]")]),
}
CONTENT = {
    "other words": ([user("Q")], [user("R")], Void.EDITED),
    "another speaker": ([user("Q")], [assistant("Q")], Void.EDITED),
    "other arguments": ([call(), result("a")], [call('{"path": "b", "line": 1}'), result("a")], Void.EDITED),
    "another picture": ([picture("a")], [picture("b")], Void.EDITED),
    "a redaction in a result": (
        [call(), result(LONG)],
        [call(), result(LONG.replace("4111", "x"))],
        Void.RESULT_EDITED,
    ),
    "a redaction in a block": ([call(), blocks(LONG)], [call(), blocks(LONG.replace("4111", "x"))], Void.RESULT_EDITED),
    "a redaction in a short one": ([call(), result("PIN 1234")], [call(), result("PIN [removed]")], Void.RESULT_EDITED),
    "a whole result is redacted": ([call(), result(LONG)], [call(), result("[REDACTED]")], Void.RESULT_EDITED),
    "a placeholder is filled": ([call(), result("[cleared]")], [call(), result(LONG)], Void.RESULT_EDITED),
}


@pytest.mark.parametrize("name", FORM)
def test_form_voids_no_summary(name):
    assert why_void(*FORM[name]) is None


@pytest.mark.parametrize("name", CONTENT)
def test_content_voids_a_summary(name):
    before, after, why = CONTENT[name]
    assert why_void(before, after) is why


@given(st.sets(st.integers(0, 9)))
def test_the_view_is_the_same_whichever_reasoning_items_the_host_drops(dropped):
    def history(without):
        thought = [{"type": "reasoning", "summary": []}]
        turns = [[user(marked(at)), *(() if at in without else thought), assistant(marked(at))] for at in range(10)]
        return [item for turn in turns for item in turn] + [user("Next."), assistant(), user("And?")]

    chat = Chat(key="input")
    view = chat.send(history(())).request
    assert (chat.send(history(dropped)).request, chat.calls) == (view, "ask small")


def test_a_voided_summary_is_dropped_with_its_reason_but_not_by_a_request_on_the_side():
    chat = Chat({S: 99_000}, compaction=EARLY)
    chat.converse(12)
    chat.send([user("Give this chat a title.")])
    assert (len(chat.summaries.written), chat.state.dropped) == (1, ())
    chat.send([user("Edited."), *chat.history[2:-1]])
    assert (chat.summaries.written, chat.state.dropped) == ((), (Void.EDITED,))


def test_each_summary_that_a_sliding_window_voids_doubles_the_wait():
    chat, history, summarised_at = Chat({S: 99_000}, compaction=EARLY), talk(140), []
    for turn in range(60):
        chat.send(history[2 * turn : 2 * turn + 15])
        summarised_at += [turn] * bool(chat.asked)
    assert summarised_at == [1, 5, 11, 21, 39]  # One step shows the waste, and then 2, 4, 8 and 16 are waited.


def test_a_summary_that_has_earned_its_price_ends_the_doubling():
    pacing = Pacing(steps=5, wasted=3).after_writing("digest")
    for _ in range(STEPS_TO_EARN):
        pacing = pacing.at_next_step()
    assert (pacing.wasted, pacing.at_next_step().wasted, pacing.at_next_step().trial) == (3, 0, None)


def turns_of_a_host_that_hangs_up(windows, turns):
    """For each turn, "X" if the host gave up on a summary, "t" for a truncated answer, and "." for a whole one."""
    chat, outcomes = Chat(windows), ""
    chat.hangs_up_on = Summarise
    for turn in range(turns):
        served = chat.send([*chat.history, user(marked(turn))])
        outcomes += "X" if served is None else "t" if served.truncated else "."
        chat.history = [*served.history, assistant()] if served else chat.history
    return outcomes.lstrip(".")


def test_a_cancelled_summary_doubles_the_wait_while_a_larger_route_answers():
    assert turns_of_a_host_that_hangs_up({S: 2_000, L: 99_000}, 33) == "X..X....X........X.."


def test_with_no_route_left_the_wait_ends_until_the_host_has_twice_hung_up_on_that():
    assert turns_of_a_host_that_hangs_up({S: 2_000}, 31) == "X..X....XXXttttttt"  # The last two were needed.


def test_at_tokens_goes_by_the_bytes_on_a_route_that_reports_no_count():
    chat = Chat({S: 99_000}, compaction=EARLY)
    counting = chat.answer
    chat.answer = lambda sent: completion(counting(sent)["choices"][0]["message"]["content"])
    assert [turn for turn, _ in chat.converse(12)][:1] == [8]


def test_a_summary_on_request_uses_the_cached_prefix_and_the_next_turn_does_not_wait():
    chat = Chat({S: 99_000})
    chat.converse(8)
    report = chat.summarise(chat.history).unwrap()
    assert (chat.asked[0].request["messages"][:-1], report.messages) == (chat.history, 15)
    assert (chat.summarise(chat.history).unwrap().calls, chat.calls) == ((), "")
    served = chat.say("Go on.")
    assert (chat.calls, len(served.request["messages"]), marks(served.request)) == ("ask small", 4, marks(chat.history))
    assert '"content": "."' not in json.dumps(served.request)


def test_a_summary_on_request_falls_back_and_fails_only_if_no_route_writes_it():
    chat = Chat({S: 99_000, L: 99_000})
    chat.converse(8)
    chat.down = {S, L}
    assert [one.route for one in chat.summarise(chat.history).failure().attempts] == [S, L]
    chat.down = {S}
    assert [one.route for one in chat.summarise(chat.history).unwrap().calls] == [L]


def test_a_summary_on_request_needs_something_to_summarise_and_compaction():
    assert Chat().summarise([user("Hi."), assistant()]).unwrap().messages == 0
    assert "compact=True" in str(Chat(compaction=None).summarise(talk(4)).failure())


def test_a_summary_on_request_is_tried_although_the_last_one_has_just_failed():
    chat, history = Chat({S: 99_000}, script=[completion("No.", 900)] * 2), talk(12)
    assert not chat.summarise(history).value_or(None)
    assert chat.summarise([*history, user("More.")]).unwrap().messages


def test_a_summary_of_a_route_s_own_history_is_voided_only_by_that_history():
    """A framework may prepare other messages for each model."""

    def summaries_left(first, second):
        turn = Turn((L, S), {}, 0, compaction=POLICY, requests={L: {"messages": first}, S: {"messages": second}})
        chat.down = {L}
        return run_on(begin(turn, chat.ledger, chat.summaries), chat.answer, chat.known, ())[0].summaries

    chat, own = Chat({L: 99_000, S: 2_000}), talk(21)
    chat.summaries = summaries_left([user("Other."), *own[1:]], own)
    assert [one.has_own_history for one in chat.summaries.written] == [True]
    assert summaries_left(talk(3, 99), own) == chat.summaries
    assert summaries_left(own, talk(3, 99)).written == ()
