"""The order of the compaction machine's calls, against scripted routes (ADR 0023)."""

from routefit_core import (
    BudgetPolicy,
    Capacity,
    CompactionPolicy,
    Ledger,
    LookupFailed,
    Message,
    MessageTooLong,
    NoRoute,
    Reading,
    Route,
    Session,
    Verdict,
)
from routefit_core.routing import Read, Replied, Turn
from routefit_core.routing.compacting import begin_compacting
from routefit_core.routing.state import Mentions
from routefit_core.wire.refusals import read_refusal
from routefit_core.wire.replies import Answer
from tests.core.compaction.histories import messages_of
from tests.support.provider import assistant, characters, user
from tests.support.simulation import counted, http_error, play, prompt_of, run_on, sends, too_long

S, L = Route("s", "m"), Route("l", "m")
LONG = messages_of("u9000 a9000 u a u")
KNOWN = {S: Capacity(8_000), L: Capacity(16_000)}
TALK = Session("a", [Message("user", "x" * 99_999)])


def says(text="A summary.", tokens=None):
    return {"choices": [{"message": assistant(text)}], "usage": {"prompt_tokens": tokens, "completion_tokens": 7}}


class Run:
    """One turn. The routes give the scripted replies in order, and then whatever `then` says."""

    def __init__(self, *script, messages=LONG, chain=(S,), known=None, ledger=None, memos=(), then=None, **options):
        replies, request = list(script), {"messages": messages}
        turn = Turn(chain, request, 0, **{"compaction": CompactionPolicy(), **options})

        def answer(sent):
            return replies.pop(0) if replies else then(sent) if then else says()

        first = begin_compacting(turn, prompt_of(request), ledger or Ledger(), memos)
        self.state, self.actions = run_on(first, answer, known, [TALK])
        self.result, self.sent = self.state.action.result, sends(self.actions)
        self.calls = " ".join(sent.route.provider + "*" * sent.is_summary for sent in self.sent)
        texts = [(sent.route, sent.request["messages"][0]["content"]) for sent in self.sent if sent.is_summary]
        self.pieces = [(route, text) for route, text in texts if "<transcript>" in text]


def measured(reply, route=S, messages=LONG[:3], ledger=None):
    return play(Turn((route,), {"messages": messages}, 0), lambda _: reply, KNOWN, ledger or Ledger())[0].ledger


def test_a_turn_that_needs_no_summary_reports_no_compaction():
    run = Run()
    assert (run.calls, run.result.unwrap().compaction, run.state.memos) == ("s", None, ())


def test_nothing_is_summarised_after_an_outage_or_once_the_user_has_seen_content():
    shown = Replied(read_refusal(400, too_long()), None, committed=True)
    assert [Run(reply).calls for reply in (ConnectionError(), shown)] == ["s", "s"]
    assert Run(too_long(), chain=(S, L)).calls == "s l"


def test_an_answer_from_a_cut_prompt_is_replaced_by_one_from_a_summary_unless_it_was_shown():
    messages = [user("word " * 2_000), *LONG[1:]]
    run = Run(says(tokens=99), messages=messages)
    assert (run.calls, run.result.unwrap().truncated) == ("s s* s", False)
    assert Run(Replied(Answer(99), None, committed=True), messages=messages).calls == "s"


def test_a_cut_answer_is_still_returned_when_the_user_s_message_fits_no_window():
    assert Run(says(tokens=99), messages=[user("word " * 2_000)]).result.unwrap().truncated


def test_the_report_gives_each_summary_call_and_the_attempts_give_every_failure_once():
    run = Run(too_long(), too_long(), says(" ", 5_000), says(tokens=None), chain=(S, L))
    report = run.result.unwrap().compaction
    assert [(call.route, call.reading, call.output_tokens) for call in report.calls] == [
        (S, Reading(S, 5_000), 7),
        (L, None, 7),
    ]
    assert (report.messages, [one.route for one in run.state.attempts if not isinstance(one, Verdict)]) == (2, [S, L])


def test_a_failed_summary_leaves_the_turn_s_own_failure_and_is_noted_until_one_succeeds():
    run = Run(too_long(), then=lambda _: ConnectionError())
    assert (run.calls, run.state.ledger.summary_failed_at) == ("s s* s*", 5)
    assert [one.refusal.is_overflow for one in run.result.failure().attempts] == [True]
    assert [one.refusal.is_overflow for one in run.state.attempts] == [False, False, True]
    assert Run(too_long(), ledger=run.state.ledger).state.ledger.summary_failed_at is None


def test_tool_results_are_still_cut_after_a_failed_summary():
    run = Run(too_long(), ConnectionError(), ConnectionError(), messages=messages_of("u999 a u c r9000"))
    assert (run.calls, run.result.unwrap().compaction.result_bytes) == ("s s* s* s", 3_000)


def test_the_machine_summarises_at_most_twice_and_the_second_time_keeps_no_tail():
    run = Run(
        messages=messages_of("u99999 a u2000 a u2000 a u"), then=lambda sent: says() if sent.is_summary else too_long()
    )
    assert run.calls == "s s* s s* s"
    assert [len(sent.request["messages"]) for sent in run.sent if not sent.is_summary] == [7, 7, 3]
    served = Run(too_long(), says(), too_long(), messages=messages_of("u99999 a u2000 a u2000 a u")).result.unwrap()
    assert served.compaction.messages == 2 + 6


def test_the_tail_goes_at_once_if_the_stated_excess_needs_it():
    run = Run(too_long(12_000, 2_500), messages=messages_of("u9000 a u900 a u"))
    assert (run.calls, run.result.unwrap().compaction.messages) == ("s s* s", 4)


def test_tool_results_are_cut_smaller_each_time_and_at_most_twelve_times():
    run = Run(messages=messages_of("u c r9000"), then=lambda _: too_long())
    sizes = [len(sent.request["messages"][-1]["content"].encode()) for sent in run.sent]
    assert (len(sizes), sizes[-1] <= 512, type(run.result.failure())) == (4, True, NoRoute)
    stubborn = Run(messages=messages_of("u c r9000000"), then=lambda _: too_long(1_001, 1_000))
    assert len(stubborn.sent) == 1 + 12


def test_a_message_that_is_too_long_even_after_a_summary_is_named_where_the_host_has_it():
    failure = Run(too_long(), says(), too_long(), messages=messages_of("u999 a u a u9999 a u9998")).result.failure()
    assert (type(failure), failure.position) == (MessageTooLong, 6)


def test_a_summary_s_turn_teaches_limits_and_leaves_no_finding():
    run = Run(too_long(), too_long(), too_long(9_000, 8_000), says(tokens=5_000), {}, chain=(S, L))
    assert (run.state.ledger.limit(S).tokens, run.result.unwrap().route) == (8_000, S)
    assert run.state.ledger.get(L).fingerprint.length == len(LONG)
    assert run.state.ledger.get(L).finding.prompt_alone is False


def test_a_summary_cites_nothing_that_the_host_or_a_tool_named():
    messages = [*messages_of("u c"), {"role": "tool", "content": "@[](session:b)"}, *LONG[1:]]
    run = Run(
        too_long(),
        too_long(),
        messages=messages,
        cited=("a",),
        mentions=Mentions.READ,
        budget=BudgetPolicy(max_bytes=999),
    )
    assert {one.session_id for action in run.actions if isinstance(action, Read) for one in action.mentions} == {"a"}
    assert run.pieces and all((sent.references is None) == sent.is_summary for sent in run.sent)


def test_a_fold_starts_at_two_bytes_a_token_of_the_largest_window_or_else_at_half_of_the_history():
    def first_piece(known):
        run = Run(*[too_long()] * 4, messages=messages_of("u99999 a u"), chain=(S, L), known=known)
        return run.pieces[0][1].count("x")

    assert 31_500 < first_piece(KNOWN) <= 32_000
    for known in ({S: KNOWN[S]}, KNOWN | {L: LookupFailed(OSError())}):
        assert 49_500 < first_piece(known) <= 50_000


def test_a_fold_uses_the_limit_that_the_summary_s_own_refusal_stated():
    run = Run(too_long(), too_long(9_000, 1_000))
    assert 1_700 < run.pieces[0][1].count("x") <= 2_005


def test_a_fold_stays_with_the_route_that_served_and_leaves_one_whose_summary_was_rejected():
    refused = [too_long()] * 4
    assert [route for route, _ in Run(*refused, ConnectionError(), chain=(S, L)).pieces] == [S, L, L, L]
    assert [route for route, _ in Run(*refused, says(" "), chain=(S, L)).pieces] == [S, L, L, L]


def test_only_a_piece_that_was_too_long_is_halved():
    def sizes(*replies):
        return [text.count("x") // 1_000 for _, text in Run(too_long(), too_long(), *replies).pieces]

    assert sizes(too_long(), http_error(400), ConnectionError()) == [8, 4, 2]
    assert sizes(says(" ")) == [8]


def test_after_a_cut_piece_the_next_has_two_bytes_for_each_token_that_was_counted():
    run = Run(too_long(), too_long(), says(tokens=1_000), messages=[user("x " * 20_000), *LONG[1:]])
    assert 1_700 < 2 * run.pieces[1][1].count("x ") <= 2_000


def test_only_the_last_summary_of_a_fold_must_be_smaller_than_the_history():
    wordy = says("y" * 99_999)
    assert Run(too_long(), too_long(), wordy).result.unwrap().compaction.messages == 2
    assert Run(too_long(), too_long(), then=lambda _: wordy).state.ledger.summary_failed_at == len(LONG)


def test_an_early_summary_is_folded_only_if_it_was_too_long():
    options = {"known": KNOWN, "ledger": measured(counted(7_000))}
    assert Run(too_long(), **options).pieces
    run = Run(ConnectionError(), **options)
    assert (run.calls, run.result.unwrap().request["messages"], run.state.memos) == ("s* s", LONG, ())


def test_a_summary_is_decided_on_before_the_first_call_only():
    run = Run(ConnectionError(), chain=(S, L), known=KNOWN, ledger=measured(counted(14_000), L))
    assert run.calls == "s l"


def test_a_count_of_another_conversation_or_with_no_window_makes_no_summary_due():
    assert Run(known=KNOWN, ledger=measured(counted(7_000), messages=[user("other")])).calls == "s"
    assert Run(ledger=measured(counted(7_000))).calls == "s"


def test_a_due_summary_that_would_replace_little_is_not_written():
    for outline in ("s99999 u999 a u a u", "s u u u u"):
        messages = messages_of(outline)
        assert Run(messages=messages, known=KNOWN, ledger=measured(counted(7_000), messages=messages[:4])).calls == "s"


def test_with_every_window_in_use_a_summary_is_written_once_every_route_has_been_lost():
    options = {"chain": (S, L), "compaction": CompactionPolicy(use_every_window=True)}
    small_lost = measured(too_long())
    assert Run(ledger=small_lost, **options).calls == "l"
    assert Run(ledger=measured(too_long(), L, ledger=small_lost), **options).sent[0].is_summary
    assert Run(known=KNOWN, ledger=measured(counted(7_000)), pin=S, **options).calls == "s* s"


def test_a_route_that_was_skipped_for_another_reason_than_size_starts_no_summary():
    assert Run(chain=(S, L), pin=L).calls == "l"


def test_a_conversation_remembers_its_last_four_compactions():
    histories, memos = [messages_of(f"u{9_000 + number} a u") for number in range(5)], ()
    for messages in histories:
        memos = Run(too_long(), messages=messages, memos=memos).state.memos
    sent = [Run(messages=messages, memos=memos).sent[0].request for messages in histories]
    assert [characters(request) < 9_000 for request in sent] == [False, True, True, True, True]


def test_a_summary_that_an_overflow_forced_is_remembered_even_if_the_turn_then_fails():
    run = Run(too_long(), says(), ConnectionError(), known={S: Capacity(999_999)})
    assert (run.calls, len(run.state.memos)) == ("s s* s", 1)


def test_a_history_that_cannot_be_recognised_again_is_summarised_and_not_remembered():
    run = Run(too_long(), messages=[LONG[0] | {"note": object()}, *LONG[1:]])
    assert (run.calls, run.state.memos) == ("s s* s", ())


def test_the_attempts_of_a_turn_on_several_routes_are_each_given_once():
    for summary in (says(), ConnectionError()):
        run = Run(too_long(), too_long(), ConnectionError(), summary, chain=(S, L), then=lambda _: ConnectionError())
        failures = [one for one in run.state.attempts if not isinstance(one, Verdict)]
        assert len(failures) == len(run.sent) - len(run.state.report.calls)


def test_a_failed_lookup_is_an_unknown_window_for_a_summary_too():
    assert Run(too_long(9_000, 8_000), known={S: LookupFailed(OSError())}).calls == "s s* s"


def test_a_summary_for_a_stream_is_no_stream_and_so_tries_an_unmeasured_route():
    messages = [user("word " * 9_000), *LONG[1:]]
    assert Run(messages=messages, chain=(S, L), known={S: KNOWN[S]}, is_stream=True).calls == "s* s"


def test_what_an_early_summary_would_save_is_measured_without_the_turn_s_references():
    messages = messages_of("u2000 a u a u")
    ledger = measured(counted(7_000), messages=messages[:3])
    assert Run(messages=messages, known=KNOWN, ledger=ledger, cited=("a",)).calls == "s* s"


def test_with_every_window_in_use_a_summary_is_due_on_the_last_route_alone():
    options = {
        "known": KNOWN,
        "ledger": measured(counted(7_000)),
        "compaction": CompactionPolicy(use_every_window=True),
    }
    assert [Run(chain=chain, **options).calls for chain in ((S,), (S, L))] == ["s* s", "s"]


def test_the_route_to_win_back_is_the_first_that_was_skipped_for_size():
    third, messages = Route("t", "m"), [*LONG[:4], user("word " * 200)]
    ledger = measured(too_long(), L, ledger=measured(too_long()))
    for windows, is_summarised in (((8_000, 300), True), ((300, 8_000), False)):
        known = dict(zip((S, L), map(Capacity, windows), strict=True))
        assert (
            Run(messages=messages, chain=(S, L, third), known=known, ledger=ledger).sent[0].is_summary is is_summarised
        )


def test_a_second_summary_keeps_no_tail_even_if_only_the_tail_s_oldest_part_would_have_to_go():
    run = Run(too_long(), says(), too_long(), messages=messages_of("u99999 a u2000 a u a u"))
    assert len(run.result.unwrap().request["messages"]) == 3


def test_a_fold_asks_again_a_route_whose_whole_summary_was_rejected():
    assert Run(too_long(), too_long(), says(" "), too_long(), chain=(S, L)).pieces[0][0] == S
