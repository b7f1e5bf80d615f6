"""History is never given up for an error that is not about its size, or for a summary that is none."""

import pytest

from routefit_core import Capacity, CompactionPolicy, Ledger, NoRoute, Route, Source
from routefit_core.routing import Turn
from routefit_core.routing.compacting import begin_turn
from tests.support.provider import assistant, characters, user
from tests.support.simulation import http_error, prompt_of, run_on, sends, too_long

S = Route("s", "m")
HISTORY = [(user, assistant)[number % 2]("word " * 100) for number in range(41)]


def completion(text, finish="stop"):
    return {"choices": [{"message": assistant(text), "finish_reason": finish}]}


def compacted(answer, summary=None, known=None, **settings):
    request = {"messages": HISTORY, **settings}
    start = begin_turn(Turn((S,), request, 0, compaction=CompactionPolicy()), prompt_of(request), Ledger())
    return run_on(start, lambda sent: (summary or completion("A summary.")) if sent.is_summary else answer(sent), known)


def takes_a_short_request(refusal):
    return lambda sent: refusal if characters(sent.request["messages"]) > 9_000 else completion("ok")


@pytest.mark.parametrize(
    ("status", "known"), [(403, None), (404, None), (400, {S: Capacity(30_000, source=Source.CATALOG)})]
)
def test_an_error_that_cannot_be_about_size_starts_no_summary(status, known):
    assert len(sends(compacted(lambda sent: http_error(status), known=known)[1])) == 1


def test_a_guess_at_size_is_remembered_only_if_the_shorter_request_was_served():
    helped, in_vain = compacted(takes_a_short_request(http_error(400)))[0], compacted(lambda sent: http_error(400))[0]
    assert (len(helped.memos), in_vain.report.messages > 0, in_vain.memos) == (1, True, ())
    assert [one.refusal.status for one in helped.routing.served.attempts] == [400]


@pytest.mark.parametrize("reason", ["content_filter", "refusal"])
def test_a_blocked_summary_replaces_nothing(reason):
    assert compacted(takes_a_short_request(too_long()), completion("I can't", reason))[0].report.messages == 0


@pytest.mark.parametrize("reasoning", ["", "<think>hidden</think>", "hidden\n</think>\n"])
def test_only_leading_reasoning_is_taken_from_a_summary(reasoning):
    state, _ = compacted(takes_a_short_request(too_long()), completion(reasoning + "Strip </think> tags."))
    assert "\n\nStrip </think> tags.\n" in state.routing.served.request["messages"][0]["content"]


def test_a_summary_is_free_of_a_schema_or_stop_in_a_nested_setting():
    nested = {"extra_body": {"guided_choice": ["yes"], "top_k": 9}, "options": {"stop": ["\n"]}}
    asked = sends(compacted(takes_a_short_request(too_long()), **nested)[1])[1].request
    assert (asked["extra_body"], asked["options"]) == ({"top_k": 9}, {})


def test_a_summary_that_failed_does_not_put_the_blame_on_the_user_s_message():
    failure = compacted(lambda sent: too_long(), http_error(503))[0].action.result.failure()
    assert (type(failure), failure.rollover_due) == (NoRoute, True)


def test_a_summary_that_the_host_asks_for_is_never_compacted():
    turn = Turn((S,), {"messages": HISTORY}, 0, pin=S, summary_tokens=99, compaction=CompactionPolicy())
    assert len(sends(run_on(begin_turn(turn, prompt_of(turn.request), Ledger()), lambda sent: too_long())[1])) == 1


def test_a_fold_that_meets_an_outage_gives_up_without_trying_smaller_pieces():
    assert len(sends(compacted(lambda sent: too_long(), http_error(503))[1])) == 3
