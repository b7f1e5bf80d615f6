"""Cases where a careless rule would lose a turn, or pass a cut answer, that a plain fallback would not."""

import pytest

from routefit_core import Capacity, Reason, Route, Source
from routefit_core.routing import Propagate, Turn
from tests.support.provider import assistant, chunk, user
from tests.support.simulation import counted, play, sends, too_long

S, L = Route("s", "m"), Route("l", "m")
KNOWN = {S: Capacity(1_000)}
PASTE = user("word " * 5_000)


@pytest.mark.parametrize("setting", [{"extra_body": {"logit_bias": {7: 1}}}, {"tools": [object()]}])
def test_a_value_that_has_no_digest_does_not_hide_a_cut(setting):
    state, _ = play(
        Turn((S, L), {"messages": [PASTE], **setting}, 0), lambda sent: counted(900 if sent.route == S else 5_000)
    )
    assert state.served.route == L


def test_a_low_count_is_no_cut_when_the_server_holds_a_summary_of_the_start():
    messages = [PASTE, assistant([{"type": "compaction", "content": "S"}]), user("Q"), object()]
    served = play(Turn((S, L), {"messages": messages}, 0), lambda sent: counted(20))[0].served
    assert (served.route, served.truncated) == (S, False)


@pytest.mark.parametrize(
    ("is_stream", "settings", "first"), [(True, {}, L), (False, {}, S), (True, {"truncation": "auto"}, S)]
)
def test_only_a_stream_puts_off_an_unmeasured_route_that_the_text_cannot_fit(is_stream, settings, first):
    turn = Turn((S, L), {"messages": [PASTE], **settings}, 0, is_stream=is_stream)
    state, actions = play(turn, lambda sent: counted(5_000), KNOWN)
    assert sends(actions)[0].route == first
    assert [one.reason for one in state.attempts] == [Reason.OUTGROWN] * (first == L)


@pytest.mark.parametrize("small_serves", [True, False])
def test_a_bug_in_a_later_sender_is_raised_only_if_the_route_that_was_put_off_does_not_serve(small_serves):
    request, bug = {"messages": [user("Q")]}, TypeError("no key")
    ledger = play(Turn((S, L), request, 0), lambda sent: counted(990), KNOWN)[0].ledger
    answers = {S: counted(990) if small_serves else too_long(), L: bug}
    state, actions = play(Turn((S, L), request, 0), lambda sent: answers[sent.route], KNOWN, ledger)
    assert [sent.route for sent in sends(actions)] == [L, S]
    assert state.served.attempts[-1].error is bug if small_serves else state.action == Propagate(bug)


def test_a_request_for_no_output_is_answered_with_none():
    warmed = {"content": [], "stop_reason": "max_tokens", "usage": {"input_tokens": 9, "output_tokens": 0}}
    assert play(Turn((S, L), {"messages": [user("Q")], "max_tokens": 0}, 0), lambda sent: warmed)[0].served.route == S


def test_usage_after_an_error_event_does_not_make_a_stream_an_answer():
    events = [chunk(assistant("half")), {"error": {"message": "died", "code": 502}}, chunk(usage={"prompt_tokens": 9})]
    assert play(Turn((S,), {"messages": [user("Q")]}, 0), lambda sent: events)[0].served is None


def test_a_catalog_s_window_puts_off_no_stream():
    turn = Turn((S, L), {"messages": [PASTE]}, 0, is_stream=True)
    assert play(turn, lambda sent: counted(5_000), {S: Capacity(1_000, source=Source.CATALOG)})[0].served.route == S


def test_a_route_with_no_vision_takes_a_request_with_no_image():
    turn = Turn((S, L), {"messages": [user("Q")]}, 0)
    assert play(turn, lambda sent: counted(9), {S: Capacity(1_000, vision=False)})[0].served.route == S
