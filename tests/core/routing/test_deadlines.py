"""A framework's deadline cancels an attempt, which then reports nothing (ADR 0020)."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import CompactionPolicy, Ledger, Route
from routefit_core.routing import Paused, Probe, Probed, Send, Summarise, Turn, begin, offer, out_of_routes
from routefit_core.routing.state import Owner
from tests.core.compaction.chats import SUMMARY, completion
from tests.support.provider import assistant, user
from tests.support.simulation import counted, play, run_on

ROUTE = Route("ollama", "m")
POLICY = CompactionPolicy(at_tokens=2_000)
EARLIER = [user("Go on."), assistant("word " * 480)] * 8
REQUEST = {"messages": [*EARLIER, user("And now?")]}
MOST_ATTEMPTS = 5  # Far more than any turn here may take.


def server(sent):
    text = "\n".join(message["content"] for message in sent.request["messages"])
    if isinstance(sent, Probe):
        return Probed({"_debug_info": {"rendered_template": text}}, None)
    tokens = len(text) // 3
    return completion(SUMMARY, tokens) if isinstance(sent, Summarise) else counted(tokens)


def attempts_until_the_end(hangs_on, *, is_due, can_probe):
    """Give the last state, and the kind of call that was cancelled in each attempt."""
    ledger = play(Turn((ROUTE,), {"messages": EARLIER[:-1]}, 0), server)[0].ledger if is_due else Ledger()
    probed = frozenset([ROUTE] if can_probe else [])
    state = begin(Turn((ROUTE,), REQUEST, 0, owner=Owner.FRAMEWORK, compaction=POLICY, can_probe=probed), ledger)
    cancelled = []
    for _ in range(MOST_ATTEMPTS):
        state, _ = run_on(state, server, stops_at=tuple(hangs_on))
        if state.served:
            break
        cancelled.append(type(state.action))
        state = out_of_routes(state)
        if not isinstance(state.action, Paused):
            break
        state = offer(state, ROUTE, REQUEST, can_probe=can_probe)
    return state, cancelled


@given(hangs_on=st.sets(st.sampled_from([Send, Summarise, Probe])), is_due=st.booleans(), can_probe=st.booleans())
def test_a_turn_ends_whichever_calls_a_deadline_cancels(hangs_on, is_due, can_probe):
    state, cancelled = attempts_until_the_end(hangs_on, is_due=is_due, can_probe=can_probe)
    assert len(cancelled) <= 2
    assert bool(state.served) == (Send not in hangs_on)


@pytest.mark.parametrize(("is_due", "sends"), [(False, 1), (True, 2)])
def test_a_request_is_sent_again_only_if_a_summary_took_some_of_its_time(is_due, sends):
    assert attempts_until_the_end([Send], is_due=is_due, can_probe=False)[1] == [Send] * sends
