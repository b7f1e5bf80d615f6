"""Which later requests a route's finding still speaks of, seen through whole turns."""

import pytest

from routefit_core import Capacity, Ledger, Reason, Refusal, RefusalKind, Route, Source
from routefit_core.routing import Replied, Turn
from routefit_core.wire.replies import Answer
from tests.support.provider import assistant, user
from tests.support.simulation import counted, http_error, play, sends, too_long

S, L = Route("s", "m"), Route("l", "m")
SYSTEM = {"role": "system", "content": "It is 09:00."}
FIRST = [SYSTEM, user("one " * 50), assistant("settled"), user("two")]
MORE = [assistant(), user("three")]
IMAGE = {"type": "image_url", "image_url": {"url": "data:" + "A" * 9_999}}
RESULT = {"role": "tool", "content": "t"}


def after(reply, messages=FIRST, ledger=Ledger(), known=None, now=5_000, **settings):  # noqa: B008
    turn = Turn((S, L), {"messages": messages, **settings}, now)
    return play(turn, lambda sent: reply if sent.route == S else {}, known, ledger)[0].progress.ledger


def skip(ledger, messages=FIRST, known=None, now=5_000, **settings):
    """Why the small route is passed over, if it is."""
    state, _ = play(Turn((S, L), {"messages": messages, **settings}, now), lambda _: {}, known, ledger)
    return next((attempt.reason for attempt in state.progress.attempts), None)


REFUSED = after(too_long())


@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        (FIRST, {}),
        ([*FIRST, *MORE], {}),
        ([SYSTEM | {"content": "It is 09:01."}, *FIRST[1:]], {}),
        ([SYSTEM | {"content": "Found: a document."}, *FIRST[1:]], {}),
        (FIRST, {"tools": [{"name": "new"}]}),
        ([*FIRST[:3], user("t"), *MORE], {}),
        ([SYSTEM, *FIRST[2:], assistant(), user("new " * 50)], {}),
    ],
    ids=["same", "extended", "clock", "retrieved", "tools", "unstored note", "sliding"],
)
def test_a_refusal_holds_while_the_conversation_is_recognisable_and_no_smaller(messages, settings):
    assert skip(REFUSED, messages, **settings) is Reason.REFUSED_BEFORE


@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        ([SYSTEM, *FIRST[2:], *MORE], {}),
        ([*FIRST[:3], user("tw")], {}),
        ([SYSTEM, user("other " * 99)], {}),
        ([SYSTEM, *FIRST[2:], assistant(), user([IMAGE])], {}),
        (FIRST, {"extra_headers": {"anthropic-beta": "wider"}}),
        (FIRST, {"options": {"num_ctx": 99_999}}),
    ],
    ids=["trimmed", "one byte less", "another conversation", "image bytes", "beta", "num_ctx"],
)
def test_a_trim_or_a_wider_window_lets_the_route_back_at_once(messages, settings):
    assert skip(REFUSED, messages, **settings) is None


def test_less_dense_text_or_fewer_images_are_a_trim_too():
    assert skip(after(too_long(), [user("中" * 9), *FIRST[2:]]), [user("x" * 99), *FIRST[2:]]) is None
    assert skip(after(too_long(), [user([IMAGE]), *FIRST[2:]]), [user("x" * 99), *FIRST[2:]]) is None


def test_losing_fewer_bytes_than_the_stated_excess_is_no_trim():
    ledger = after(too_long(1_010, 1_000), [user("é" * 50), *FIRST[2:]])
    assert [skip(ledger, [user("é" * size), *FIRST[2:]]) for size in (45, 44)] == [Reason.REFUSED_BEFORE, None]


def test_a_first_message_is_its_own_anchor():
    ledger = after(too_long(), FIRST[:2])
    assert skip(ledger, [SYSTEM | {"content": "It is later now."}, *FIRST[1:]]) is Reason.REFUSED_BEFORE


def test_a_nearly_full_count_survives_a_clock_and_text_added_since_can_outgrow_the_window():
    known, later = {S: Capacity(1_000)}, [SYSTEM | {"content": "It is 09:01."}, *FIRST[1:], assistant()]
    assert skip(after(counted(951), known=known), [*later, user("x")], known) is Reason.TOO_FULL
    half = after(counted(900), known=known)
    assert [skip(half, [*later, user("word " * words)], known) for words in (111, 112)] == [None, Reason.OUTGROWN]
    assert skip(half, [*later, user("word " * 999)], {S: Capacity(1_000, source=Source.CATALOG)}) is None


def test_evidence_expires_and_allows_for_clocks_that_differ():
    held = [skip(REFUSED, now=5_000 + age) is not None for age in (3_599, 3_600, -3_599, -3_600)]
    assert held == [True, False, True, False]


@pytest.mark.parametrize(
    ("call", "may_shrink"),
    [
        (assistant(None) | {"tool_calls": [{"id": "1"}]}, False),
        (assistant("Let me look.") | {"tool_calls": [{"id": "1"}]}, True),
        (assistant([{"type": "thinking"}]), True),
    ],
)
def test_a_new_user_turn_voids_evidence_from_a_turn_whose_text_a_template_may_drop(call, may_shrink):
    loop = [*FIRST, call, RESULT]
    ledger = after(too_long(), loop)
    assert skip(ledger, [*loop, call, RESULT]) is Reason.REFUSED_BEFORE
    assert (skip(ledger, [*loop, *MORE]) is None) == may_shrink


@pytest.mark.parametrize(
    ("before", "asked", "still_holds"),
    [(9, 9, True), (9, 10, True), (9, 8, False), (None, None, True), (9, None, False), (None, 9, False)],
)
@pytest.mark.parametrize("numbers", [(), (99, 100)])
def test_less_output_voids_a_refusal_that_output_may_have_caused(numbers, before, asked, still_holds):
    assert (skip(after(too_long(*numbers), max_tokens=before), max_tokens=asked) is not None) is still_holds


def test_less_output_does_not_help_a_prompt_that_is_too_long_alone():
    assert skip(after(too_long(100, 100), max_tokens=50), max_tokens=1) is Reason.REFUSED_BEFORE


def test_a_service_that_reports_more_room_voids_a_refusal():
    def server(window):
        return {S: Capacity(window, source=Source.SERVER)}

    stated = after(too_long(2_000, 1_000))
    assert [skip(stated, known=server(window)) for window in (1_000, 1_001)] == [Reason.REFUSED_BEFORE, None]
    assert skip(stated, known={S: Capacity(9_000)}) is skip(REFUSED, known=server(9_000)) is Reason.REFUSED_BEFORE
    capped = after(too_long(2_000, 1_000), known=server(4_000))  # An input cap below the reported window.
    assert [skip(capped, known=server(window)) for window in (4_000, 4_001)] == [Reason.REFUSED_BEFORE, None]


def test_a_route_that_keeps_failing_while_another_serves_is_probed_at_growing_intervals():
    def probes(error, large_reply, turns=60):
        ledger, asked = Ledger(), []
        for number in range(turns):
            turn = Turn((S, L), {"messages": FIRST}, number)
            state, actions = play(turn, lambda sent: error if sent.route == S else large_reply, ledger=ledger)
            ledger = Ledger.from_json(state.progress.ledger.to_json()).unwrap()
            asked += [number] * (sends(actions)[0].route == S)
        return asked, ledger

    assert probes(http_error(400), {})[0] == probes(http_error(413), {})[0] == [0, 1, 6, 15, 32, 49]
    for error, large_reply in [(http_error(400), http_error(400)), *((http_error(n), {}) for n in (401, 429, 500))]:
        assert probes(error, large_reply, 5)[0] == [0, 1, 2, 3, 4]
    ledger = probes(http_error(400), {}, 2)[1]
    assert [skip(ledger, now=now) for now in (300, 301)] == [Reason.KEEPS_FAILING, None]
    assert skip(ledger, FIRST[2:], now=2) is None


def test_an_answer_with_no_count_still_lifts_a_bar():
    state, _ = play(Turn((S,), {"messages": FIRST}, 5_000), lambda _: {}, ledger=REFUSED)
    assert (state.action.result.unwrap().verdict.reason, state.progress.ledger) == (Reason.LAST_RESORT, Ledger())


def test_a_request_that_is_trimmed_on_its_way_lifts_every_bar_and_sets_none():
    def through(messages, reply):
        return Replied(reply, None, received={"messages": messages})

    turn = Turn((S, L), {"messages": FIRST}, 5_000)
    for received, reason in ((FIRST[2:], None), ([*FIRST, user("a reminder")], Reason.REFUSED_BEFORE)):
        state, _ = play(turn, lambda _, received=received: through(received, Answer(70)), ledger=REFUSED)
        assert skip(state.progress.ledger) is reason
        assert skip(after(through(received, Refusal(RefusalKind.CONTEXT_OVERFLOW))), [*FIRST, *MORE * 9]) is reason
