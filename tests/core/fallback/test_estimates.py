"""Estimates of size, for routes that cut silently."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Capacity, CompactionPolicy, Ledger, Missing, Reason, Route, RoutingPolicy, Source
from routefit_core.fallback.cuts import Baseline, Estimate, estimate_of, is_doubtful, scale_of
from routefit_core.fallback.evidence import Counted, Evidence, LearnedLimit, window_of
from routefit_core.routing import Turn
from tests.support.provider import assistant, user
from tests.support.simulation import counted, draft_of, http_error, play, sends, too_long

OLLAMA, PLAIN, LARGE = Route("ollama", "m"), Route("local", "m"), Route("large", "m")
WINDOW = 2_000
TABLE = user("1234567890" * 200)


def true_tokens(messages):
    """A token for each digit and each space, and four for each message."""
    return sum(4 + sum(letter.isdigit() or letter == " " for letter in one["content"]) for one in messages)


def drops_old_messages(sent):
    messages = sent.request["messages"]
    while sent.route != LARGE and true_tokens(messages) > WINDOW:
        messages = messages[1:]
    return counted(true_tokens(messages))


def first_route(route, messages, ledger=Ledger()):  # noqa: B008
    turn = Turn((route, LARGE), {"messages": messages}, 0)
    return sends(play(turn, drops_old_messages, {route: Capacity(WINDOW)}, ledger)[1])[0].route


texts = st.builds(lambda piece, count: piece * count, st.sampled_from([" word", "12345"]), st.integers(1, 300))


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=8))
def test_a_route_that_cuts_never_answers_from_a_cut_prompt_once_its_window_is_known(turns):
    history, ledger = [], Ledger()
    for documents, said in turns:
        history.append(user(said))
        messages = [{"role": "system", "content": documents}, *history]
        turn = Turn((OLLAMA, LARGE), {"messages": messages}, 0)
        state, _ = play(turn, drops_old_messages, {OLLAMA: Capacity(WINDOW)}, ledger)
        assert true_tokens(messages) <= WINDOW if state.served.route == OLLAMA else true_tokens(messages) > 0.9 * WINDOW
        history.append(assistant(" ok"))
        ledger = Ledger.from_json(state.ledger.to_json()).unwrap()


@pytest.mark.parametrize(
    ("route", "earlier_answer", "is_put_off"),
    [
        (PLAIN, counted(300), False),
        (OLLAMA, counted(300), True),
        (Route("openai", "m", "http://localhost:11434/v1"), counted(300), True),
        (PLAIN, counted(300) | {"system_fingerprint": "fp_ollama"}, True),
        (PLAIN, [{"prompt_eval_count": 300, "done": True, "done_reason": "stop"}], True),
        (PLAIN, counted(256), True),
        (PLAIN, counted(20), False),
        (PLAIN, too_long(), False),
    ],
)
def test_only_a_route_that_is_known_to_cut_is_put_off_on_an_estimate(route, earlier_answer, is_put_off):
    ledger = play(Turn((route,), {"messages": [user(" word" * 300)]}, 0), lambda sent: earlier_answer)[0].ledger
    assert first_route(route, [TABLE], ledger) == (LARGE if is_put_off else route)


def test_the_route_s_own_counts_correct_the_estimate():
    ledger = play(Turn((OLLAMA,), {"messages": [TABLE]}, 0), lambda sent: counted(1_100))[0].ledger
    assert (ledger.get(OLLAMA).scale, first_route(OLLAMA, [user("9" * 3_000)], ledger)) == (599, OLLAMA)
    assert first_route(OLLAMA, [user("9" * 3_200)], ledger) == LARGE


def test_the_scale_is_bounded_and_learns_nothing_from_an_image():
    assert [Estimate(0, 1_000, 1_000, True).scale_after(tokens) for tokens in (1, 9_999)] == [500, 3_000]
    draft = draft_of({"messages": [user([{"type": "image_url", "image_url": {"url": "a"}}])]})
    assert estimate_of(draft, None, 1_000).scale_after(9_999) == 1_000


def test_a_lone_route_is_asked_and_its_answer_is_marked_as_cut():
    messages = [user(" word" * 600), assistant(" ok"), user("1234567890" * 180)]
    served = play(Turn((OLLAMA,), {"messages": messages}, 0), drops_old_messages, {OLLAMA: Capacity(WINDOW)})[0].served
    assert (served.verdict.reason, served.truncated) == (Reason.LAST_RESORT, True)


@pytest.mark.parametrize(
    ("tokens", "estimated", "limit", "is_cut"),
    [
        (1_800, 2_001, 2_000, True),
        (1_801, 2_001, 2_000, False),
        (900, 2_000, 2_000, False),
        (2_048, 2_048, None, True),
        (2_048, 2_048, 4_096, False),
        (1_024, 1_024, None, False),
    ],
)
def test_which_counts_are_doubtful_at_a_limit_or_at_a_power_of_two(tokens, estimated, limit, is_cut):
    assert is_doubtful(tokens, Estimate(estimated, 0, 1_000, True), limit, None) is is_cut


def test_an_observed_limit_is_rounded_up_for_an_hour_and_a_catalog_s_is_not_used():
    def cuts_at(lookup, limit, now):
        return window_of(lookup, limit, now, RoutingPolicy()).cutting_tokens

    observed = LearnedLimit(OLLAMA.key, 1_900, 0, is_stated=False)
    assert [cuts_at(Missing.CAPACITY, observed, now) for now in (3_599, 3_600)] == [2_048, None]
    given = [Capacity(1_900, source=source) for source in (Source.DECLARED, Source.CATALOG)]
    assert [cuts_at(one, None, 0) for one in given] == [1_900, None]


def test_a_refusal_is_named_before_a_bound_or_an_estimate():
    turn, known = Turn((OLLAMA, LARGE), {"messages": [user("9" * 900)]}, 0), {OLLAMA: Capacity(1_000)}
    ledger = play(turn, lambda sent: too_long() if sent.route == OLLAMA else {}, known)[0].ledger
    longer = {"messages": [user("9" * 900), assistant(), user("a " * 3_000)]}
    state, _ = play(Turn(turn.chain, longer, 0, is_stream=True), lambda _: {}, known, ledger)
    assert [one.reason for one in state.attempts] == [Reason.REFUSED_BEFORE]


def test_a_stated_limit_is_not_rounded_up():
    stated = LearnedLimit(OLLAMA.key, 1_900, 0, is_stated=True)
    assert window_of(Missing.CAPACITY, stated, 0, RoutingPolicy()).cutting_tokens == 1_900


@pytest.mark.parametrize("was_doubtful", [False, True])
def test_only_a_doubted_window_is_cleared_by_a_count_past_it(was_doubtful):
    earlier = Evidence(OLLAMA.key, None, Counted(1_900, is_doubtful=was_doubtful), 0)
    assert is_doubtful(3_000, Estimate(5_000, 0, 1_000, True), None, earlier) is not was_doubtful


def test_with_no_window_a_count_that_stops_under_a_power_of_two_falls_back_until_a_larger_one_clears_it():
    def routes_called(digits, tokens, ledger):
        turn = Turn((OLLAMA, LARGE), {"messages": [user("9" * digits)]}, 0)
        state, actions = play(turn, lambda sent: counted(tokens), ledger=ledger)
        return [sent.route for sent in sends(actions)], state.ledger

    doubted, ledger = routes_called(2_100, 1_900, Ledger())
    assert (doubted, ledger.get(OLLAMA).scale) == ([OLLAMA, LARGE], 1_000)
    ledger = Ledger.from_json(ledger.to_json()).unwrap()
    assert routes_called(5_000, 2_047, ledger)[0] == [OLLAMA, LARGE]
    cleared, ledger = routes_called(5_000, 2_100, ledger)
    assert (cleared, routes_called(6_000, 2_900, ledger)[0]) == ([OLLAMA], [OLLAMA])


@pytest.mark.parametrize(
    ("tokens", "estimated", "expected"),
    [(900, 2_048, False), (900, 2_049, True), (2_000, 2_062, False), (2_000, 2_063, True), (2_049, 4_096, False)],
)
def test_which_counts_are_doubtful(tokens, estimated, expected):
    assert is_doubtful(tokens, Estimate(estimated, 0, 1_000, True), None, None) is expected


def test_units_are_words_digits_marks_and_ruled_lines():
    draft = draft_of({"messages": [user("Hello, мир 2027 " + "-" * 64)]})
    assert estimate_of(draft, Baseline(100, draft.prompt.entries), 2_000).tokens == 100 + 2 * (10 + 4)


def test_an_outage_or_a_rejection_leaves_a_route_known_to_cut_and_a_refusal_does_not():
    def scale_after(answer):
        ledger = play(Turn((OLLAMA,), {"messages": [TABLE]}, 0), lambda sent: counted(1_100))[0].ledger
        state, _ = play(Turn((OLLAMA,), {"messages": [user("Q")]}, 0), lambda sent: answer, ledger=ledger)
        return state.ledger.get(OLLAMA).scale, scale_of(
            OLLAMA, state.ledger.get(OLLAMA), state.ledger.habits_of(OLLAMA)
        )

    assert [scale_after(one) for one in (http_error(400), too_long())] == [(599, 599), (None, 1_000)]


def test_a_whole_request_is_estimated_with_its_settings_and_one_opaque_message_stops_the_learning():
    reasoning = assistant("ok") | {"reasoning_content": "Hm."}
    estimate = estimate_of(draft_of({"messages": [user("Q"), reasoning], "system": "Be brief"}), None, 1_000)
    assert estimate == Estimate(0, 2 + 2 * 4 + 6, 1_000, False)


def test_an_estimate_does_not_build_on_the_count_of_a_cut_request():
    messages = [user(" word" * 600), assistant(" ok"), user("1234567890" * 180)]
    ledger = play(Turn((OLLAMA,), {"messages": messages}, 0), drops_old_messages, {OLLAMA: Capacity(WINDOW)})[0].ledger
    later = Turn((OLLAMA, LARGE), {"messages": messages}, now=4_000)
    assert play(later, drops_old_messages, {OLLAMA: Capacity(WINDOW)}, ledger)[0].attempts[0].reason is Reason.MAY_CUT


def test_a_refusal_is_no_count_that_could_clear_a_doubt():
    refused = play(Turn((OLLAMA,), {"messages": [TABLE]}, 0), lambda sent: too_long())[0].ledger.get(OLLAMA)
    assert is_doubtful(900, Estimate(2_049, 0, 1_000, True), None, refused)


def test_a_doubt_shortens_no_history_and_outlives_a_later_sender_s_bug():
    request = {"messages": [user("9" * 1_100), assistant(" ok"), user("9" * 1_100)]}
    turn = Turn((OLLAMA, LARGE), request, 0, compaction=CompactionPolicy())
    state, actions = play(turn, lambda sent: counted(1_200) if sent.route == OLLAMA else KeyError("a bug"))
    served = state.served
    assert (len(sends(actions)), served.request, served.truncated, served.summary_due) == (2, request, True, False)


@pytest.mark.parametrize(
    ("later_tokens", "known", "served_by"),
    [
        (1_424, {}, OLLAMA),
        (1_425, {}, LARGE),
        (2_048, {}, OLLAMA),
        (1_424, {LARGE: Capacity(3_799)}, OLLAMA),
        (1_424, {LARGE: Capacity(3_800)}, LARGE),
        (1_800, {LARGE: Capacity(1_900)}, OLLAMA),
        (1_800, {LARGE: Capacity(1_901)}, LARGE),
    ],
)
def test_a_doubted_answer_does_not_give_way_to_one_that_looks_as_cut(later_tokens, known, served_by):
    turn = Turn((OLLAMA, LARGE), {"messages": [user("9" * 2_100)]}, 0)
    served = play(turn, lambda sent: counted(1_900 if sent.route == OLLAMA else later_tokens), known)[0].served
    assert (served.route, served.truncated) == (served_by, served_by == OLLAMA)
