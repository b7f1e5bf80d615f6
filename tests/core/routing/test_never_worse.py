"""Cases where a careless rule would lose a turn, or pass a cut answer, that a plain fallback would not."""

import pytest
from attrs import evolve

from routefit_core import Capacity, CompactionPolicy, Ledger, Reason, Route, Source
from routefit_core.fallback.evidence import LearnedLimit
from routefit_core.routing import Propagate, Turn
from tests.support.provider import assistant, chunk, user
from tests.support.simulation import counted, play, sends, too_long

S, L = Route("s", "m"), Route("l", "m")
KNOWN = {S: Capacity(1_000)}
PASTE = user("word " * 5_000)
ESTIMATE = 1_955  # Of a message of 1,950 digits: a unit for each, and five for the message and its request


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


@pytest.mark.parametrize("large", [L, Route("ollama", "m")])
@pytest.mark.parametrize(("small_tokens", "goes_first"), [(ESTIMATE - 1, False), (ESTIMATE, True), (None, True)])
def test_a_route_that_seems_too_small_does_not_overtake_a_larger_one_that_is_nearly_full(
    large, small_tokens, goes_first
):
    """Digits have few fragments, so only an estimate shows their size."""
    turn = Turn((large, S), {"messages": [user("1" * 1_950)]}, 0)
    known = {large: Capacity(2_000)} | ({S: Capacity(small_tokens)} if small_tokens else {})
    ledger = play(evolve(turn, chain=(large,)), lambda sent: counted(1_954), known)[0].ledger
    assert play(turn, lambda sent: counted(1_950), known, ledger)[0].served.route == (S if goes_first else large)


@pytest.mark.parametrize(
    ("first", "later_tokens", "is_overtaken"),
    [
        (S, None, False),
        (S, 3_999, False),
        (S, 4_000, True),
        (Route("ollama", "m"), 2_000, False),
        (Route("ollama", "m"), 2_001, True),
        (Route("ollama", "m"), None, True),
    ],
)
def test_a_stream_goes_past_a_nearly_full_route_only_to_one_that_is_safer(first, later_tokens, is_overtaken):
    turn = Turn((first, L), {"messages": [user("1" * 1_950)]}, 0, is_stream=True)
    known = {first: Capacity(2_000)} | ({L: Capacity(later_tokens)} if later_tokens else {})
    ledger = play(evolve(turn, chain=(first,)), lambda sent: counted(1_954), known)[0].ledger
    assert play(turn, lambda sent: counted(1_954), known, ledger)[0].served.route == (L if is_overtaken else first)


@pytest.mark.parametrize(
    ("has_refused", "compaction", "is_asked_first"),
    [(False, None, False), (True, None, True), (True, CompactionPolicy(use_every_window=True), False)],
)
def test_a_stream_that_seems_too_long_goes_on_to_an_unknown_route_unless_the_first_is_known_to_refuse(
    has_refused, compaction, is_asked_first
):
    opening, known = [user("1" * 1_950)], {S: Capacity(2_000)}
    ledger = play(Turn((S,), {"messages": opening}, 0), lambda sent: counted(1_954), known)[0].ledger
    if has_refused:
        ledger = ledger.with_limit(S, LearnedLimit(S.key, 2_000, taken_at=0, reported_tokens=2_000))
    turn = Turn((S, L), {"messages": [*opening, assistant(), user("2" * 60)]}, 0, is_stream=True, compaction=compaction)
    _, actions = play(turn, lambda sent: counted(2_020), known, ledger)
    assert sends(actions)[0].route == (S if is_asked_first else L)


@pytest.mark.parametrize(("earlier_tokens", "has_cut"), [(900, True), (5_004, False)])
def test_in_a_stream_a_route_that_cuts_at_an_unknown_size_does_not_overtake_one_that_only_may_cut(
    earlier_tokens, has_cut
):
    ollama = Route("ollama", "m")
    ledger = play(Turn((S,), {"messages": [PASTE]}, 0), lambda sent: counted(earlier_tokens))[0].ledger
    turn = Turn((ollama, S), {"messages": [user("1" * 2_500)]}, 0, is_stream=True)
    _, actions = play(turn, lambda sent: counted(1_500), {ollama: Capacity(2_000)}, ledger)
    assert sends(actions)[0].route == (ollama if has_cut else S)


@pytest.mark.parametrize(
    ("added_words", "asked"), [(1, "s ollama"), (1_500, "ollama")], ids=["nearly full", "outgrown"]
)
def test_a_route_that_cuts_waits_only_for_one_that_may_have_room_and_then_comes_next(added_words, asked):
    ollama, opening = Route("ollama", "m"), [user("word " * 900)]
    known = {S: Capacity(1_000), ollama: Capacity(32_000), L: Capacity(500)}
    ledger = play(Turn((S,), {"messages": opening}, 0), lambda sent: counted(990), known)[0].ledger
    request = {"messages": [*opening, assistant(), user("word " * added_words)]}
    turn = Turn((S, ollama, L), request, 0, is_stream=True)
    _, actions = play(turn, lambda sent: counted(3_000) if sent.route == ollama else too_long(), known, ledger)
    assert " ".join(sent.route.provider for sent in sends(actions)) == asked


def test_an_unknown_route_does_not_overtake_one_that_has_given_way():
    ollama, known = Route("ollama", "m"), {S: Capacity(2_000)}
    turn = Turn((S, ollama, L), {"messages": [user("1" * 1_950)]}, 0)
    ledger = play(evolve(turn, chain=(S,)), lambda sent: counted(1_954), known)[0].ledger
    assert play(turn, lambda sent: counted(1_954), known, ledger)[0].served.route == S


def test_a_route_of_the_same_size_does_not_overtake_one_that_only_may_cut():
    ollama = Route("ollama", "m")
    turn = Turn((ollama, S), {"messages": [user("1" * 2_500)]}, 0, is_stream=True)
    known = dict.fromkeys(turn.chain, Capacity(2_000))
    assert sends(play(turn, lambda sent: counted(1_500), known)[1])[0].route == ollama


@pytest.mark.parametrize("earlier_tokens", [None, 990])
def test_a_route_that_is_surely_too_small_is_not_asked_before_a_larger_one_that_only_may_cut(earlier_tokens):
    ollama, opening = Route("ollama", "m"), [user("Q")]
    known, ledger = KNOWN | {ollama: Capacity(5_200)}, Ledger()
    if earlier_tokens:
        ledger = play(Turn((S,), {"messages": opening}, 0), lambda sent: counted(earlier_tokens), known)[0].ledger
    turn = Turn((ollama, S), {"messages": [*opening, assistant(), PASTE]}, 0, is_stream=True)
    state, actions = play(turn, lambda sent: counted(5_020), known, ledger)
    assert (state.attempts[0].reason, [sent.route for sent in sends(actions)]) == (Reason.MAY_CUT, [ollama])


@pytest.mark.parametrize(("first", "is_asked_first"), [(S, True), (Route("ollama", "small"), False)])
def test_a_route_that_cuts_overtakes_a_nearly_full_one_only_if_that_cuts_too(first, is_asked_first):
    ollama, known = Route("ollama", "m"), {first: Capacity(1_000)}
    turn = Turn((first, ollama), {"messages": [user("word " * 900)]}, 0)
    ledger = play(evolve(turn, chain=(first,)), lambda sent: counted(990), known)[0].ledger
    served = play(turn, lambda sent: counted(990), known, ledger)[0].served
    assert served.route == (first if is_asked_first else ollama)


def test_a_route_that_seems_too_small_is_still_asked_if_the_larger_one_refuses():
    turn = Turn((L, S), {"messages": [user("1" * 1_950)]}, 0)
    known = KNOWN | {L: Capacity(2_000)}
    ledger = play(turn, lambda sent: counted(1_954), known)[0].ledger
    _, actions = play(turn, lambda sent: counted(650) if sent.route == S else too_long(), known, ledger)
    assert [sent.route for sent in sends(actions)] == [L, S]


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
