"""What a debugger or a crash report prints of a machine holds no conversation text (ADR 0015)."""

import pytest
from returns.result import Success

from routefit_core import Capacity, CompactionPolicy, Ledger, Message, Missing, Route, Session
from routefit_core.routing import (
    Answered,
    Done,
    Loaded,
    LookUp,
    Raised,
    Read,
    Replied,
    Send,
    Summarise,
    Turn,
    begin,
    step,
)
from routefit_core.wire.replies import Answer
from tests.support.provider import assistant, user
from tests.support.simulation import counted, http_error, too_long

S, L = Route("s", "m"), Route("l", "m")
REQUEST = {"messages": [user("secret " * 999), assistant("secret"), user("secret")]}
ANSWER = {"choices": [{"message": assistant("secret")}]}


def printed(state, *replies):
    found = [repr(state)]
    for reply in replies:
        for event in (Missing.CAPACITY, reply):
            state = step(state, event)
            found += [repr(event), repr(state)]
    return "".join(found)


def test_no_state_or_event_of_a_turn_prints_the_request_the_answer_or_an_error_s_message():
    start = begin(Turn((S, L), REQUEST, 0), Ledger())
    for last in (Answered(ANSWER), Replied(Answer(), ANSWER), Raised(KeyError("secret"))):
        assert "secret" not in printed(start, Raised(http_error(400, "secret")), last)


def test_a_bug_that_waits_on_an_earlier_route_is_not_printed():
    turn = Turn((S, L), REQUEST, 0)
    refused = step(step(begin(turn, Ledger()), Missing.CAPACITY), Answered(too_long())).ledger
    considering_large = step(begin(turn, refused), Missing.CAPACITY)
    assert "secret" not in printed(considering_large, Raised(KeyError("secret")), Answered(counted(1_001)))


def states_of(turn, summary):
    """Every state of a turn on a small server, which answers each summary request with `summary`."""
    states = [begin(turn, Ledger())]
    while not isinstance(action := states[-1].action, Done):
        if isinstance(action, LookUp):
            event = Capacity(4_000)
        elif isinstance(action, Read):
            event = Loaded([Success(Session("a", [Message("user", "secret " * 50)] * 50))])
        elif len(str(action.request)) > 16_000:
            event = Answered(too_long())
        else:
            event = summary if isinstance(action, Summarise) else Answered(ANSWER)
        states.append(step(states[-1], event))
    return states


@pytest.mark.parametrize(
    ("summary", "is_written"),
    [
        (Answered({"choices": [{"message": assistant("The secret was kept. " * 40)}]}), True),
        (Answered(ANSWER), False),
        (Raised(http_error(500, "secret")), False),
    ],
    ids=["written", "rejected", "failed"],
)
def test_no_state_of_a_compacting_turn_prints_the_history_a_view_a_cited_session_or_a_summary(summary, is_written):
    messages = [*[user("secret"), assistant("secret " * 500)] * 9, user("secret")]
    request = {"messages": messages, "system": "secret"}
    turn = Turn((S,), request, 0, cited=("a",), compaction=CompactionPolicy(), requests={S: request})
    states = states_of(turn, summary)
    last, actions = states[-1], [state.action for state in states]
    assert ("secret" in last.summaries.to_json(), last.served.truncated) == (is_written, not is_written)
    # A record that its holder's repr leaves out is still printed where it is a local variable.
    records = [one.call for one in actions if isinstance(one, Send | Summarise)]
    records += [(one.shaped, one.prompt.entries) for one in actions if isinstance(one, Send)]
    assert "secret" not in repr([states, records]) + str(last.served) + last.ledger.to_json()
