"""What a debugger or a crash report prints of a machine holds no conversation text (ADR 0015)."""

from routefit_core import CompactionPolicy, Ledger, Missing, Route
from routefit_core.routing import Answered, Raised, Replied, Turn, begin, step
from routefit_core.routing.compacting import begin_compacting, step_compacting
from routefit_core.wire.replies import Answer
from tests.support.provider import assistant, user
from tests.support.simulation import counted, http_error, prompt_of, too_long

S, L = Route("s", "m"), Route("l", "m")
REQUEST = {"messages": [user("secret " * 999), assistant("secret"), user("secret")]}
ANSWER = {"choices": [{"message": assistant("secret")}]}


def printed(state, advance, *replies):
    found = [repr(state)]
    for reply in replies:
        for event in (Missing.CAPACITY, reply):
            state = advance(state, event)
            found += [repr(event), repr(state)]
    return "".join(found)


def test_no_state_or_event_of_a_turn_prints_the_request_the_answer_or_an_error_s_message():
    start = begin(Turn((S, L), REQUEST, 0), Ledger())
    for last in (Answered(ANSWER), Replied(Answer(), ANSWER), Raised(KeyError("secret"))):
        assert "secret" not in printed(start, step, Raised(http_error(400, "secret")), last)


def test_a_bug_that_waits_on_an_earlier_route_is_not_printed():
    turn = Turn((S, L), REQUEST, 0)
    refused = step(step(begin(turn, Ledger()), Missing.CAPACITY), Answered(too_long())).ledger
    considering_large = step(begin(turn, refused), Missing.CAPACITY)
    assert "secret" not in printed(considering_large, step, Raised(KeyError("secret")), Answered(counted(1_001)))


def test_no_state_of_a_fold_prints_the_history_or_its_summary():
    start = begin_compacting(Turn((S,), REQUEST, 0, compaction=CompactionPolicy()), prompt_of(REQUEST), Ledger())
    assert "secret" not in printed(start, step_compacting, *[Answered(too_long())] * 2, *[Answered(ANSWER)] * 3)
