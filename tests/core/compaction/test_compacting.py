"""The compaction machine, against simulated models."""

import copy
import itertools
import json
import re

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from routefit_core import (
    BadInput,
    Capacity,
    CompactionPolicy,
    Ledger,
    MessageTooLong,
    NoRoute,
    Reading,
    Route,
    read_session,
    summary_due,
)
from routefit_core.routing import Turn
from routefit_core.routing.compacting import begin_compacting
from routefit_core.wire.frames import SUMMARY_OPENING, SUMMARY_RECEIPT, framed_summary
from tests.support.provider import assistant, characters, user
from tests.support.simulation import http_error, prompt_of, run_on, sends, too_long

S, L = Route("s", "m"), Route("l", "m")
WINDOWS = {S: 2_000, L: 6_000}
POLICY = CompactionPolicy(instruction="SUMMARISE in {words}")
SYSTEM = {"role": "system", "content": "Be brief."}


def completion(text, tokens=None, finish="stop", **more):
    return {
        "choices": [{"message": assistant(text) | more, "finish_reason": finish}],
        "usage": {"prompt_tokens": tokens},
    }


class Models:
    """A token is four characters. A summary lists the marks, such as `#7#`, that its writer was shown."""

    def __init__(self, refusal=too_long, summaries=(), windows=WINDOWS):
        self.refusal, self.summaries, self.windows = refusal, iter(summaries), windows
        self.shown, self.sent, self.ledger, self.memos = set(), [], Ledger(), ()

    def answer(self, sent):
        tokens = characters(sent.request.get("messages") or sent.request["input"]) // 4 + 1
        if tokens > self.windows[sent.route]:
            return self.refusal(tokens, self.windows[sent.route])
        if not sent.is_summary:
            return completion("ok", tokens)
        if (scripted := next(self.summaries, None)) is not None:
            return scripted
        self.shown |= marks(sent.request)
        return completion("A summary.", tokens)

    def send(self, messages, key="messages", known=None, policy=POLICY, pin=None, **settings):
        request = {key: messages, **settings}
        turn = Turn(tuple(self.windows), request, 0, pin=pin, compaction=policy)
        state, actions = run_on(begin_compacting(turn, prompt_of(request), self.ledger, self.memos), self.answer, known)
        self.ledger, self.memos = Ledger.from_json(state.ledger.to_json()).unwrap(), state.memos
        self.sent = sends(actions)
        return state.action.result

    def calls(self):
        return " ".join(sent.route.provider + "*" * sent.is_summary for sent in self.sent)

    def converse(self, turns, size=400, **options):
        self.history, calls = [SYSTEM], []
        for turn in range(turns):
            served = self.send([*self.history, user(f"#{turn}# ".ljust(size, "x"))], **options).unwrap()
            self.history = [*served.request["messages"], assistant()]
            calls.append(self.calls())
        return [(turn, call) for turn, call in enumerate(calls) if call != "s"]


def marks(value):
    return set(re.findall(r"#\d+#", json.dumps(value)))


def chat_round(ids, said, results):
    calls = [{"id": one, "function": {"name": "f", "arguments": said}} for one in ids]
    return [
        assistant(None) | {"tool_calls": calls},
        *({"role": "tool", "tool_call_id": one, "content": results} for one in ids),
    ]


def messages_round(ids, said, results):
    calls = [{"type": "tool_use", "id": one, "name": "f", "input": said} for one in ids]
    return [assistant(calls), user([{"type": "tool_result", "tool_use_id": one, "content": results} for one in ids])]


def responses_round(ids, said, results):
    calls = [{"type": "function_call", "call_id": one, "name": "f", "arguments": said} for one in ids]
    return [
        {"type": "reasoning"},
        *calls,
        *({"type": "function_call_output", "call_id": one, "output": results} for one in ids),
    ]


sizes = st.sampled_from([5, 5, 300, 300, 2_000, 9_000, 60_000])
turns = st.lists(st.tuples(sizes, st.lists(st.tuples(st.integers(1, 2), sizes), max_size=4)), min_size=1, max_size=6)
bad_summaries = st.sampled_from([ConnectionError(), completion(""), completion("a", finish="length"), http_error(400)])
refusals = st.sampled_from([too_long, lambda *_: too_long(), lambda *_: http_error(400)])


@settings(max_examples=settings().max_examples * 3)
@given(
    turns, st.sampled_from([chat_round, messages_round, responses_round]), refusals, st.lists(bad_summaries, max_size=3)
)
def test_the_machine_ends_keeps_tool_pairs_whole_and_drops_nothing_unseen(said, tool_round, refusal, bad):
    history, numbers = [SYSTEM], iter(range(999))

    def marked(size):
        return f"#{next(numbers)}# ".ljust(size, "x")

    for size, rounds in said:
        history += [assistant(marked(5))] * (len(history) > 1)
        history.append(current := user(marked(size)))
        for count, result_size in rounds:
            history += tool_round([f"id{next(numbers)}." for _ in range(count)], marked(5), marked(result_size))
    models, key, before = (
        Models(refusal, bad),
        "input" if tool_round is responses_round else "messages",
        copy.deepcopy(history),
    )
    result = models.send(history, key)
    assert (history, len(models.sent) < 600) == (before, True)
    for sent in models.sent:
        ids = re.findall(r"id\d+\.", json.dumps(sent.request))
        assert all(ids.count(one) == 2 for one in ids), "a tool call was parted from its result"
    if (served := result.value_or(None)) is None:
        assert bad or len(current["content"]) > 4 * WINDOWS[L], "a turn was lost"
        return
    kept = served.request[key]
    assert marks(history) <= marks(kept) | models.shown, "a message was dropped unseen"
    assert (kept[0], kept[1]["role"], current in kept) == (SYSTEM, "user", True)
    roles = [one.get("role") for one in kept]
    assert not any(first == second in ("user", "assistant") for first, second in itertools.pairwise(roles))


def test_the_first_overflow_teaches_the_window_and_every_later_summary_is_written_on_the_cached_prefix():
    models = Models()
    assert models.converse(45) == [(19, "s l"), (20, "l* s"), (31, "s* s"), (43, "s* s")]
    before = copy.deepcopy(models.history)
    models.send([*before, user("x" * 4_400)], tools=[{"name": "f"}], max_tokens=9)
    before += [user("x" * 4_400), assistant()]
    served = models.send(
        [*before, user("now")], tools=[{"name": "f"}], max_tokens=9, tool_choice="required", stop=["."]
    ).unwrap()
    assert models.sent[0].request == {
        "messages": [*before, user("SUMMARISE in 125")],
        "tools": [{"name": "f"}],
        "max_tokens": 250,
    }
    assert served.request["messages"] == [
        SYSTEM,
        user(framed_summary("A summary.")),
        assistant(SUMMARY_RECEIPT),
        user("now"),
    ]
    assert str(served.compaction) == f"{len(before) - 1} messages summarised on s/m"
    assert (served.compaction.calls[0].reading.route, served.request["max_tokens"]) == (S, 9)


def test_a_known_window_needs_no_refusal_and_a_policy_can_use_every_window_first():
    known = {route: Capacity(window) for route, window in WINDOWS.items()}
    assert Models().converse(15, known=known) == [(13, "s* s")]
    calls = Models().converse(48, known=known, policy=evolve(POLICY, use_every_window=True))
    assert (calls[0], calls[-2:]) == ((19, "l"), [(43, "l"), (44, "l* s")])


def test_no_summary_is_written_for_a_route_that_it_would_not_win_back():
    models, heavy = Models(), {"role": "system", "content": "x" * 9_000}
    for length in (1, 15, 31):
        models.send([heavy, *[(user, assistant)[at % 2]("y" * 400) for at in range(length)]])
    assert models.calls() == "l"
    models = Models()
    assert [call for _, call in models.converse(2, size=9_000)] == ["s l", "l"]


@pytest.mark.parametrize(
    "bad",
    [
        ConnectionError(),
        completion(" "),
        completion("<think>Hm.</think>"),
        completion("a", finish="length"),
        completion("a", tool_calls=[{"function": {"name": "f"}}]),
        completion("x" * 9_999),
    ],
)
def test_a_rejected_summary_goes_to_the_next_route_and_a_failed_one_loses_nothing_and_waits(bad):
    known = {S: Capacity(2_000)}
    assert Models(summaries=[bad]).converse(14, known=known) == [(13, "s* l* s")]
    models = Models(summaries=[bad] * 99)
    assert models.converse(19, known=known) == [(13, "s* l* s"), (17, "l* s* s")]  # By then it has no room.
    assert len(models.history) == 39


def test_a_pinned_conversation_is_summarised_on_its_own_route_only():
    models = Models()
    assert {call for _, calls in models.converse(40, pin=S) for call in calls.split()} == {"s", "s*"}


def test_a_history_past_every_window_is_folded_with_each_summary_carried_into_the_next_piece():
    models, history = Models(), [(user, assistant)[at % 2](f"#{at}# " + "word " * 200) for at in range(101)]
    served = models.send(history, tools=[{"name": "f"}]).unwrap()
    pieces = [sent.request for sent in models.sent if sent.is_summary and len(sent.request["messages"]) == 1]
    assert (models.shown | marks(served.request), served.request["messages"][-1]) == (marks(history), history[-1])
    assert not any("tools" in piece for piece in pieces)
    assert pieces[-1]["messages"][0]["content"].startswith("<summary-so-far>\nA summary.\n</summary-so-far>")
    assert len(served.compaction.calls) == 8


def test_a_tool_result_that_fits_no_window_keeps_its_head_and_tail():
    served = Models().send([user("Q"), *chat_round(["1"], "", "HEAD" + "中" * 99_999 + "TAIL")]).unwrap()
    result = served.request["messages"][-1]["content"]
    assert re.fullmatch(r"HEAD中+\n\[…the middle of this result was cut[^\]]*\]\n中+TAIL", result)
    assert (served.compaction.messages, len(result.encode()) <= served.compaction.result_bytes) == (0, True)


def test_a_user_s_message_that_fits_no_window_is_named_and_costs_no_summary():
    models = Models()
    failure = models.send([SYSTEM, user("y" * 999), assistant(), user("x" * 99_999)]).failure()
    assert (type(failure), failure.position, failure.rollover_due, models.calls()) == (MessageTooLong, 3, False, "s l")
    assert str(copy.deepcopy(failure)).startswith("The user's message at position 3, of 99,999 bytes, fits no route's")
    assert type(models.send([SYSTEM | {"content": "x" * 99_999}, user("Q")]).failure()) is NoRoute


def test_a_standing_system_message_and_the_turn_s_opening_stay_deep_in_a_tool_loop():
    rule, asked, added = {"role": "developer", "content": "Use metric."}, user("The task."), user("A tool's page.")
    loop = [message for number in range(9) for message in chat_round([str(number)], "", "x" * 3_000)]
    kept = (
        Models().send([user("x" * 999), assistant(), rule, rule, asked, *loop[:-2], added, *loop[-2:]]).unwrap().request
    )
    assert kept["messages"][0] == rule and kept["messages"][3:] == [asked, added, *loop[-2:]]


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("contents", lambda role, text: {"role": role.replace("assistant", "model"), "parts": [{"text": text}]}),
        ("messages", lambda role, text: {"role": role, "content": [{"text": text}]}),
        ("input", lambda role, text: {"type": "message", "role": role, "content": text}),
    ],
)
def test_a_summary_has_the_form_of_its_neighbours_and_is_a_checkpoint_when_cited(key, said):
    models = Models()
    models.answer = lambda sent: (
        "A </conversation-summary>." if sent.is_summary else too_long() if len(sent.request[key]) > 3 else {}
    )
    kept = models.send([said(("user", "assistant")[at % 2], "x" * 999) for at in range(5)], key).unwrap().request[key]
    assert kept[:2] == [said("user", framed_summary("A </conversation-summary>.")), said("assistant", SUMMARY_RECEIPT)]
    first, _ = read_session("a", kept).unwrap().messages
    assert (first.text, first.checkpoint, SUMMARY_OPENING in first.text) == ("A </conversation summary>.", True, False)


@given(st.integers(2_000, 2_000_000), st.integers(0, 2_000_000), st.integers(0, 4_000))
def test_a_summary_is_due_a_tenth_of_the_window_before_its_room_ends(window, tokens, answer_tokens):
    due = summary_due(Reading(S, tokens), {S: Capacity(window)}, answer_tokens=answer_tokens).unwrap()
    assert due == (tokens + answer_tokens + min(window // 8, 4_096) + 256 + window // 10 > window)


def test_wrong_input_is_named():
    assert str(summary_due(Reading(S, 9), {}).failure()) == "the window of s/m is unknown"
    for call, cause in (
        (lambda: CompactionPolicy(instruction=" "), "must not be blank"),
        (lambda: CompactionPolicy(instruction=None), "instruction must be a str"),
        (lambda: CompactionPolicy(summary_tokens=0), "summary_tokens must be"),
        (lambda: CompactionPolicy(use_every_window="yes"), "use_every_window must be a bool"),
        (lambda: summary_due(Reading(S, 9), {}, answer_tokens=-1), "answer_tokens must be"),
        (lambda: summary_due(Reading(S, 9), {}, compaction=True), "compaction must be a CompactionPolicy"),
    ):
        with pytest.raises(BadInput, match=cause):
            call()
