"""A turn whose chain a framework walks (ADR 0020)."""

import pytest

from routefit_core import Capacity, Ledger, LookupFailed, Missing, Reason, Route, RoutingPolicy, Source
from routefit_core.fallback.evidence import LearnedLimit
from routefit_core.routing import Paused, Propagate, Turn, begin
from routefit_core.routing.frameworks import offer, out_of_routes, window_to_share, windows_of
from routefit_core.routing.state import Owner
from tests.support.provider import user
from tests.support.simulation import counted, play, play_in_a_framework, run_on, sends, too_long

S, L = Route("s", "m"), Route("l", "m")
REQUEST = {"messages": [user("word " * 999)], "max_tokens": 500}
SHORTER = {"messages": [user("short")], "max_tokens": 500}


def first_offer(reply, ledger=Ledger()):  # noqa: B008
    return play(Turn((S,), REQUEST, 0, owner=Owner.FRAMEWORK), lambda _: reply, ledger=ledger)


def alone_in_an_open_chain(reply, ledger=Ledger()):  # noqa: B008
    return play(Turn((S,), REQUEST, 0, is_open=True), lambda _: reply, ledger=ledger)


def refused_and_followed():
    return play(Turn((S, L), REQUEST, 0), lambda sent: too_long() if sent.route == S else {})[0].ledger


def test_a_route_that_was_put_off_is_asked_when_the_framework_is_about_to_fail_the_turn():
    state, actions = first_offer({}, first_offer(too_long())[0].ledger)
    assert (state.action, sends(actions)) == (Paused(), [])
    state, _ = run_on(offer(state, L, REQUEST), lambda _: ConnectionError())
    state = out_of_routes(state)
    assert (state.action, state.turn.chain) == (Paused(S), (S, L))
    state, _ = run_on(offer(state, S, REQUEST), lambda _: {})
    served = state.action.result.unwrap()
    assert (served.route, served.verdict.reason, state.turn.chain) == (S, Reason.LAST_RESORT, (S, L))


def test_a_route_that_is_offered_again_keeps_its_lowered_output_and_takes_the_framework_s_request():
    state = out_of_routes(first_offer(too_long(900, 1_000))[0])
    _, actions = run_on(offer(state, S, SHORTER), lambda _: {})
    assert sends(actions)[0].request == {"messages": [user("short")], "max_tokens": 99}


def test_an_offer_for_the_framework_s_own_reason_voids_earlier_plans_for_that_route_alone():
    state, _ = first_offer(too_long(900, 1_000))
    state, _ = run_on(offer(state, L, REQUEST), lambda _: too_long(900, 1_000))
    state, actions = run_on(offer(state, S, SHORTER), lambda _: ConnectionError())
    assert (sends(actions)[0].request["max_tokens"], out_of_routes(state).action) == (500, Paused(L))


def test_once_the_framework_has_run_out_no_route_is_put_off_again():
    state = out_of_routes(first_offer(too_long())[0])
    assert [attempt.route for attempt in state.action.result.failure().attempts] == [S]
    assert len(sends(run_on(offer(state, S, REQUEST), lambda _: {})[1])) == 1


def test_a_turn_that_ended_on_its_input_stays_ended():
    state = begin(Turn((S,), REQUEST, 0, pin=L, owner=Owner.FRAMEWORK), Ledger())
    assert offer(state, L, SHORTER).action == out_of_routes(state).action == state.action


def test_output_is_never_lowered_in_an_open_chain():
    state, actions = alone_in_an_open_chain(too_long(900, 1_000))
    assert (len(sends(actions)), len(state.action.result.failure().attempts)) == (1, 1)


def test_an_open_chain_gets_a_cut_answer_since_no_later_route_may_follow():
    assert alone_in_an_open_chain(counted(600))[0].served.truncated


def test_the_only_route_of_an_open_chain_is_asked_although_it_has_refused_before():
    assert alone_in_an_open_chain({}, refused_and_followed())[0].served.verdict.reason is Reason.LAST_RESORT


def test_a_route_that_has_served_is_not_asked_again_if_the_framework_rejects_its_answer():
    state, _ = play_in_a_framework(Turn((S,), REQUEST, 0), lambda _: {})
    for ended in (state, first_offer(KeyError())[0]):
        assert out_of_routes(ended).action.result.failure().attempts == ()


@pytest.mark.parametrize(
    ("lookups", "limits", "window"),
    [
        ({S: Capacity(9_000, 2_000), L: Capacity(5_000)}, (), 2_000),
        ({S: Capacity(2_000, source=Source.CATALOG), L: Capacity(5_000)}, (), 5_000),
        ({S: Missing.CAPACITY, L: LookupFailed(OSError())}, (), None),
        ({S: LookupFailed(OSError()), L: Capacity(5_000)}, (LearnedLimit(S.key, 700, 0),), 700),
    ],
)
def test_a_framework_is_told_the_smallest_declared_reported_or_learned_limit(lookups, limits, window):
    assert window_to_share(windows_of(lookups, Ledger(limits=limits), 0, RoutingPolicy())) == window


def test_a_later_offer_is_judged_on_its_evidence_as_the_first_is():
    state, actions = play_in_a_framework(
        Turn((Route("down", "m"), S, L), REQUEST, 0),
        lambda sent: {} if sent.route == L else ConnectionError(),
        ledger=refused_and_followed(),
    )
    assert ([sent.route.provider for sent in sends(actions)], state.attempts[1].route) == (["down", "l"], S)


def test_a_bug_goes_to_the_framework_at_once_although_a_route_is_waiting():
    state, _ = first_offer({}, refused_and_followed())
    state, actions = run_on(offer(state, L, REQUEST), lambda _: KeyError())
    assert (type(state.action), len(sends(actions))) == (Propagate, 1)
