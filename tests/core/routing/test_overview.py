import pytest

from routefit_core import (
    BudgetPolicy,
    Capacity,
    Message,
    Missing,
    Reading,
    Reason,
    Refusal,
    RefusalKind,
    Route,
    Session,
    Verdict,
)
from routefit_core.routing.overview import overview, read_saved
from tests.support.simulation import counted, too_long

ROUTE, POLICY = Route("a", "m"), BudgetPolicy()
TALK = Session("s", [Message("user", "x" * 99_999)])


def test_a_saved_body_is_a_reading_a_refusal_or_unknown():
    assert read_saved(ROUTE, counted(9)).unwrap() == Reading(ROUTE, 9)
    assert read_saved(ROUTE, too_long(9, 5)).unwrap() == Refusal(RefusalKind.CONTEXT_OVERFLOW, 200, 9, 5)
    assert read_saved(ROUTE, "Rate limit reached").unwrap() == Refusal(RefusalKind.RATE_LIMIT)
    for response in ({"choices": []}, [{"choices": []}]):
        assert str(read_saved(ROUTE, response).unwrap()) == "the response reports no prompt count"
    passes = {"usage": {"iterations": [{"type": "message", "input_tokens": 9}] * 2}}
    assert str(read_saved(ROUTE, passes).unwrap()) == "the server ran several passes, so its count is not the request's"
    assert (
        str(read_saved(ROUTE, {"name": 1}).failure())
        == "it holds neither a model's response, as JSON, nor a refusal that routefit knows"
    )


@pytest.mark.parametrize(
    ("observed", "window", "verdict"),
    [
        (Reading(ROUTE, 19), 1_000, Verdict(ROUTE, Reason.FITS, 19, 20, 1_000)),
        (
            Refusal(RefusalKind.CONTEXT_OVERFLOW, 400, 900, 500),
            500,
            Verdict(ROUTE, Reason.REFUSED_BEFORE, limit_tokens=500),
        ),
        (Refusal(RefusalKind.CONTEXT_OVERFLOW), 1_000, Verdict(ROUTE, Reason.REFUSED_BEFORE, limit_tokens=1_000)),
        (Refusal(RefusalKind.RATE_LIMIT), 1_000, Verdict(ROUTE, Reason.NO_READING, limit_tokens=1_000)),
    ],
)
def test_an_overview_shows_the_whole_budget_and_what_would_be_sent(observed, window, verdict):
    for sessions, share in (([], 1), ([TALK, TALK], 2)):
        shown = overview(ROUTE, Capacity(1_000), observed, sessions, POLICY).unwrap()
        assert (shown.capacity.window_tokens, shown.observed, shown.verdict) == (window, observed, verdict)
        assert (shown.references.max_bytes, shown.send_bytes) == (65_536, window * 12 // 5 // share)


def test_an_overview_fails_as_its_fit_does():
    assert "too small" in str(overview(ROUTE, Missing.CAPACITY, None, [TALK], BudgetPolicy(max_bytes=9)).failure())
