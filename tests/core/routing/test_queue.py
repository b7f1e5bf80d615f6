"""The order in which routes are asked, and what a turn's end leaves behind (ADRs 0013, 0015 and 0022)."""

import pytest

from routefit_core import Capacity, CompactionPolicy, Ledger, Missing, Reason, Remedy, Route, Source, Spoilt, Verdict
from routefit_core.routing import Answered, Loaded, Propagate, Replied, Turn, begin, step
from routefit_core.wire.prompts import Entry, Speaker
from routefit_core.wire.replies import Answer, Bug, Stop
from tests.support.provider import assistant, user
from tests.support.simulation import counted, http_error, play, sends, too_long

A, B, C, D, E = ROUTES = tuple(Route(name, "m") for name in "abcde")
MESSAGES = [user("word " * 500)]
KNOWN = dict.fromkeys(ROUTES, Capacity(1_000))
DOWN = ConnectionError()


def run(replies, ledger=Ledger(), messages=MESSAGES, known=KNOWN, **options):  # noqa: B008
    """Play a turn over the routes that have a reply."""
    turn = Turn(tuple(replies), {"messages": messages}, 0, **options)
    state, actions = play(turn, lambda sent: replies[sent.route], known, ledger)
    return state, [sent.route for sent in sends(actions)]


def test_routes_that_were_put_off_are_asked_nearly_full_first_then_failing_then_refusing_then_cutting():
    replies = {A: counted(400), B: too_long(), C: http_error(400), E: {}}
    ledger = run(replies, run({C: http_error(400), E: {}})[0].ledger)[0].ledger
    ledger = run({D: counted(990)}, ledger)[0].ledger
    assert run(dict.fromkeys(ROUTES, DOWN), ledger, known=KNOWN | {E: Capacity(2_000)})[1] == [E, D, C, B, A]


def test_a_route_is_asked_at_once_if_nothing_would_go_before_it():
    ledger = run({A: counted(400), B: too_long(), C: too_long()})[0].ledger
    served = run({A: {}, B: {}}, ledger)[0].action.result.unwrap()
    assert (served.route, [one.route for one in served.attempts]) == (B, [A])
    assert run({B: {}, C: {}}, ledger)[1] == [B]
    assert run({B: {}, D: {}}, ledger, pin=B)[0].attempts == ()
    assert [one.route for one in run({B: {}, C: {}}, ledger)[0].attempts] == [B, C]


def test_only_the_routes_before_the_one_that_served_were_passed_over_and_none_for_a_pin():
    ledger = run({A: too_long(), C: too_long()})[0].ledger
    later = run({A: {}, B: counted(500), C: {}}, ledger)[0].ledger
    assert [later.get(route).passed_over for route in (A, B, C)] == [True, False, False]
    assert not run({A: {}, B: {}}, ledger, pin=B)[0].ledger.get(A).passed_over


def test_an_unexplained_error_after_another_finding_is_the_first_in_its_row():
    ledger = run({A: too_long(), B: {}})[0].ledger
    ledger = run({A: http_error(400), B: {}}, ledger, [user("other")])[0].ledger
    assert run({A: {}, B: {}}, ledger, [user("other")])[1] == [A]


def test_a_route_that_keeps_failing_is_asked_first_again_once_no_other_route_serves():
    ledger = Ledger()
    for replies in ({A: http_error(400), B: {}}, {A: http_error(400), B: {}}, {A: http_error(400), B: DOWN}):
        ledger = run(replies, ledger)[0].ledger
    assert run({A: {}, B: {}}, ledger)[1] == [A]


def test_an_outgrown_route_s_verdict_gives_the_least_that_the_request_takes():
    ledger = run({A: counted(900)})[0].ledger
    state, _ = run({A: {}, B: {}}, ledger, [*MESSAGES, assistant(""), user("word " * 200)])
    assert state.attempts == (Verdict(A, Reason.OUTGROWN, 900, 1_080, 1_000),)


def test_a_count_from_a_changed_request_is_kept_recognisable_only_past_half_of_the_window():
    def reason(tokens, window):
        first = [user("one"), assistant(), *MESSAGES]
        ledger = run({A: counted(tokens)}, messages=first, known={A: Capacity(window)})[0].ledger
        state, _ = run({A: {}}, ledger, [user("changed"), *first[1:]])
        return state.action.result.unwrap().verdict.reason

    assert (reason(501, 1_000), reason(500, 1_000)) == (Reason.FITS, Reason.NO_READING)


def test_a_cut_answer_is_not_listed_among_its_own_attempts_and_outlasts_a_later_failure():
    served = run({A: counted(400), B: DOWN})[0].action.result.unwrap()
    assert (served.route, served.summary_due, [one.route for one in served.attempts]) == (A, True, [B])


def test_a_stream_that_breaks_after_its_content_fails_the_turn_even_with_a_cut_answer_in_hand():
    state = begin(Turn((A, B, C), {"messages": MESSAGES}, 0), Ledger())
    for event in (Missing.CAPACITY, Answered(counted(400)), Missing.CAPACITY, Answered([too_long()], committed=True)):
        state = step(state, event)
    assert [(one.route, one.spoilt) for one in state.action.result.failure().attempts] == [(A, Spoilt.CUT), (B, None)]


def test_an_empty_answer_is_spoilt_by_a_count_past_the_threshold_unless_it_was_shown():
    def served(tokens, known=KNOWN, committed=False):
        reply = Replied(Answer(tokens, 99, Stop.LENGTH, Entry(Speaker.ASSISTANT)), None, committed)
        return run({A: reply, B: {}}, known=known)[1][-1]

    assert [served(951), served(950), served(None), served(951, {}), served(951, committed=True)] == [B, A, A, A, A]


def test_a_served_turn_says_whether_a_summary_is_due_counting_its_answer():
    def due(tokens, output_tokens=None, known=KNOWN, **options):
        state, _ = run({A: Replied(Answer(tokens, output_tokens), None)}, known=known, **options)
        return state.action.result.unwrap().summary_due

    assert [due(519), due(520), due(519, 1), due(None), due(999, known={})] == [False, True, True, False, False]
    assert due(519, compaction=CompactionPolicy(summary_tokens=126))
    assert due(520, known={A: Capacity(1_000, source=Source.CATALOG)})


def test_a_request_that_reaches_the_model_at_its_full_size_lifts_no_bar():
    ledger = run({A: too_long()})[0].ledger
    reply = Replied(Answer(500), None, received={"messages": MESSAGES})
    assert run({A: {}, B: {}}, run({A: {}, B: reply}, ledger)[0].ledger)[1] == [B]


@pytest.mark.parametrize("event", [Answered({}), Loaded([])])
def test_an_event_that_answers_no_action_is_the_driver_s_bug(event):
    looking_up = begin(Turn((A,), {"messages": MESSAGES}, 0), Ledger())
    citing = step(begin(Turn((A,), {"messages": MESSAGES}, 0, cited=("a",)), Ledger()), Missing.CAPACITY)
    for state, wrong in ((looking_up, event), (run({A: {}})[0], event), (citing, Missing.CAPACITY)):
        with pytest.raises(TypeError, match="is no answer to"):
            step(state, wrong)


def test_a_nearly_full_route_stays_in_its_round_whatever_was_added():
    state, _ = run({A: {}, B: {}}, run({A: counted(990)})[0].ledger, [*MESSAGES, assistant(), user("word " * 200)])
    assert state.attempts[0].reason is Reason.TOO_FULL


def test_a_stream_is_judged_on_the_route_s_own_count_where_there_is_one():
    longer = [*MESSAGES, assistant(), user("word " * 200)]
    assert run({A: {}, B: {}}, run({A: counted(900)})[0].ledger, longer, is_stream=True)[1] == [B]


def test_unexplained_errors_make_a_row_only_if_a_later_route_served_each_time():
    ledger = run({A: http_error(400), B: {}}, run({A: http_error(400), B: DOWN})[0].ledger)[0].ledger
    assert run({A: {}, B: {}}, ledger)[1] == [A]


def test_a_skip_for_size_spends_none_of_a_failing_route_s_steps():
    ledger = run({A: http_error(400), B: {}})[0].ledger
    state, asked = run({A: {}, B: {}}, ledger, [user("word " * 9_999)], {A: KNOWN[A]}, is_stream=True)
    assert (asked, state.ledger) == ([B], ledger)


def test_after_a_bug_only_earlier_routes_that_were_put_off_are_asked_and_none_once_content_was_shown():
    bug, ledger = KeyError(), run({A: too_long()})[0].ledger
    state, asked = run({A: DOWN, B: bug, C: {}}, ledger)
    assert (asked, state.action) == ([B, A], Propagate(bug))
    assert run({A: {}, B: Replied(Bug(bug), None, committed=True)}, ledger)[1] == [B]
    assert run({A: {}, B: bug, C: {}}, run({C: too_long()}, ledger)[0].ledger)[1] == [B, A]
    assert run({A: {}, B: DOWN, C: bug}, run({B: too_long()}, ledger)[0].ledger)[1] == [C, A]


def test_a_later_sender_s_bug_does_not_lose_a_cut_answer_that_is_in_hand():
    bug = KeyError()
    served = run({A: counted(400), B: bug})[0].served
    assert (served.truncated, served.attempts[0].error) == (True, bug)


def test_a_count_that_has_expired_no_longer_shows_a_route_to_be_outgrown():
    turn = Turn((A, B), {"messages": [*MESSAGES, assistant(), user("word " * 200)]}, 3_600)
    assert play(turn, lambda _: {}, KNOWN, run({A: counted(900)})[0].ledger)[0].attempts == ()


def test_an_empty_answer_from_a_full_window_advises_compaction_whatever_output_was_asked_for():
    reply = Replied(Answer(9, 0, Stop.WINDOW_FULL, Entry(Speaker.ASSISTANT)), None)
    state, _ = play(Turn((A,), {"messages": [user("Q")], "max_tokens": 9_000}, 0), lambda _: reply)
    assert [one.remedy for one in state.attempts] == [Remedy.COMPACT]
