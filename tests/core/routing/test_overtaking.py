"""Which routes may be asked before an earlier one that is only nearly full (ADR 0027)."""

import pytest
from attrs import evolve, frozen
from hypothesis import example, given
from hypothesis import strategies as st

from routefit_core import Capacity, CompactionPolicy, Ledger, Reason, Route, Spoilt
from routefit_core.fallback.evidence import LearnedLimit
from routefit_core.fallback.outcomes import Failed
from routefit_core.routing import Answered, Summarise, Turn
from tests.core.compaction.chats import SUMMARY, completion
from tests.support.provider import assistant, user
from tests.support.simulation import counted, play, play_in_a_framework, sends, too_long

S, L, OLLAMA = Route("s", "m"), Route("l", "m"), Route("ollama", "m")
DIGITS = [user("1" * 1_950)]  # They have few fragments, so only an estimate shows their size.
PASTE = user("word " * 5_000)


@frozen
class Server:
    """It makes a token of each word, and `digit_tokens` of ten digits. Past its window it refuses, or else cuts."""

    window: int
    cuts: bool
    digit_tokens: int = 10
    is_declared: bool = False

    def tokens(self, messages):
        texts = [one["content"] for one in messages]
        return sum(4 + text.count(" ") + sum(map(str.isdigit, text)) * self.digit_tokens // 10 for text in texts)

    def takes(self, messages):
        return self.tokens(messages) < self.window

    def reply(self, messages, is_stream):
        if not (self.takes(messages) or self.cuts):
            return too_long()
        while len(messages) > 1 and not self.takes(messages):
            messages = messages[1:]
        return Answered(counted(min(self.tokens(messages), self.window)), committed=is_stream)


def has_seemed_to_fail(attempt):
    """The route's answer was doubted, or it has refused or cut a request like this one. Neither is proof."""
    if isinstance(attempt, Failed):
        return attempt.spoilt is Spoilt.DOUBTFUL
    return attempt.reason in (Reason.REFUSED_BEFORE, Reason.CUT_BEFORE)


servers = st.builds(
    Server,
    window=st.sampled_from([2_048, 3_000, 4_096, 8_192]),
    cuts=st.booleans(),
    digit_tokens=st.sampled_from([6, 8, 10]),
    is_declared=st.booleans(),
)
texts = st.builds(lambda piece, count: piece * count, st.sampled_from([" word", "12345"]), st.integers(1, 700))


@given(
    chain=st.lists(servers, min_size=2, max_size=3),
    turns=st.lists(st.tuples(st.integers(0, 8), texts), min_size=1, max_size=10),
    is_stream=st.booleans(),
    player=st.sampled_from([play, play_in_a_framework]),
)
@example(
    chain=[Server(2_048, cuts=True, digit_tokens=6, is_declared=True), Server(1_024, cuts=True)],
    turns=[(0, "12345" * 500)],
    is_stream=True,
    player=play,
)
def test_a_nearly_full_route_loses_no_whole_answer_to_one_that_is_known_to_cut(chain, turns, is_stream, player):
    """Each turn keeps so many of the earlier ones, and adds a message."""
    by_route = {Route("ollama" if one.cuts else "local", f"m{at}"): one for at, one in enumerate(chain)}
    known = {route: Capacity(one.window) for route, one in by_route.items() if one.is_declared}

    def reply(sent):
        return by_route[sent.route].reply(sent.request["messages"], is_stream)

    history, ledger = [], Ledger()
    for kept, said in turns:
        history = [*history[: 2 * kept], user(said)]
        turn = Turn(tuple(by_route), {"messages": history}, 0, is_stream=is_stream)
        state, _ = player(turn, reply, known, ledger)
        plain = next((one for one in chain if one.takes(history) or one.cuts), None)
        passed_over = [one.route for one in state.attempts if has_seemed_to_fail(one)]
        if plain and plain.takes(history) and not any(by_route[route] is plain for route in passed_over):
            assert by_route[state.served.route].takes(history)
        history, ledger = [*history, assistant(" ok")], state.ledger


def asked_first(chain, known, ledger=Ledger(), is_stream=False):  # noqa: B008
    """The first route has counted 1,954 tokens of its 2,000."""
    turn = Turn(chain, {"messages": DIGITS}, 0, is_stream=is_stream)
    known = {chain[0]: Capacity(2_000)} | known
    ledger = play(evolve(turn, chain=chain[:1]), lambda sent: counted(1_954), known, ledger)[0].ledger
    return sends(play(turn, lambda sent: counted(1_954), known, ledger)[1])[0].route


@pytest.mark.parametrize("first", [S, Route("ollama", "first")])
@pytest.mark.parametrize(
    ("later", "later_tokens", "is_overtaken"),
    [
        (L, None, True),
        (L, 2_000, False),
        (L, 2_001, True),
        (OLLAMA, None, False),
        (OLLAMA, 3_999, False),
        (OLLAMA, 4_000, True),
    ],
)
def test_a_route_gives_way_if_it_is_no_larger_or_if_it_cuts_and_is_not_twice_as_large(
    first, later, later_tokens, is_overtaken
):
    known = {later: Capacity(later_tokens)} if later_tokens else {}
    assert asked_first((first, later), known) == (later if is_overtaken else first)


@pytest.mark.parametrize(
    ("first", "later_tokens", "is_overtaken"),
    [
        (S, None, False),
        (S, 3_999, False),
        (S, 4_000, True),
        (OLLAMA, 2_000, False),
        (OLLAMA, 2_001, True),
        (OLLAMA, None, True),
    ],
)
def test_a_stream_goes_past_a_nearly_full_route_only_to_one_that_is_safer(first, later_tokens, is_overtaken):
    known = {L: Capacity(later_tokens)} if later_tokens else {}
    assert asked_first((first, L), known, is_stream=True) == (L if is_overtaken else first)


@pytest.mark.parametrize("has_refused", [False, True])
def test_a_stream_that_seems_too_long_goes_on_to_an_unknown_route_unless_the_first_is_known_to_refuse(has_refused):
    known = {S: Capacity(2_000)}
    ledger = play(Turn((S,), {"messages": DIGITS}, 0), lambda sent: counted(1_954), known)[0].ledger
    if has_refused:
        ledger = ledger.with_limit(S, LearnedLimit(S.key, 2_000, taken_at=0, reported_tokens=2_000))
    turn = Turn((S, L), {"messages": [*DIGITS, assistant(), user("2" * 60)]}, 0, is_stream=True)
    _, actions = play(turn, lambda sent: counted(2_020), known, ledger)
    assert sends(actions)[0].route == (S if has_refused else L)


def test_a_route_that_has_stated_its_limit_in_a_refusal_is_safe_although_it_is_smaller():
    ledger = play(Turn((L,), {"messages": [PASTE]}, 0), lambda sent: too_long(5_000, limit=1_990))[0].ledger
    assert asked_first((S, L), {}, ledger) == L


@pytest.mark.parametrize("last_tokens", [None, 8_000])
def test_nobody_overtakes_a_route_of_unknown_size_that_has_given_way(last_tokens):
    assert asked_first((S, OLLAMA, L), {L: Capacity(last_tokens)} if last_tokens else {}) == S


@pytest.mark.parametrize(("digits", "asked"), [(1_980, "ollama"), (2_020, "ollama l")])
def test_an_answer_is_doubted_if_it_seemed_too_long_and_was_asked_for_only_because_another_gave_way(digits, asked):
    """Its count is within a tenth of the estimate, so at another time it would be believed."""
    turn = Turn((OLLAMA, L), {"messages": [user("1" * digits)]}, 0)
    _, actions = play(turn, lambda sent: counted(1_950), dict.fromkeys(turn.chain, Capacity(2_000)))
    assert " ".join(sent.route.provider for sent in sends(actions)) == asked


@pytest.mark.parametrize(
    ("added_words", "asked"), [(1, "s ollama"), (1_500, "ollama")], ids=["nearly full", "outgrown"]
)
def test_a_route_waits_only_for_one_that_may_have_room_and_then_comes_next(added_words, asked):
    opening = [user("word " * 900)]
    known = {S: Capacity(1_000), L: Capacity(500)}
    ledger = play(Turn((S,), {"messages": opening}, 0), lambda sent: counted(990), known)[0].ledger
    request = {"messages": [*opening, assistant(), user("word " * added_words)]}
    turn = Turn((S, OLLAMA, L), request, 0, is_stream=True)
    _, actions = play(turn, lambda sent: counted(3_000) if sent.route == OLLAMA else too_long(), known, ledger)
    assert " ".join(sent.route.provider for sent in sends(actions)) == asked


def test_routes_that_only_may_cut_are_asked_in_the_chain_s_order():
    larger = Route("ollama", "larger")
    turn = Turn((OLLAMA, larger), {"messages": [user("1" * 2_500)]}, 0, is_stream=True)
    known = {OLLAMA: Capacity(2_000), larger: Capacity(2_400)}
    assert sends(play(turn, lambda sent: counted(1_500), known)[1])[0].route == OLLAMA


@pytest.mark.parametrize("earlier_tokens", [None, 990])
def test_a_route_that_is_surely_too_small_is_not_asked_before_a_larger_one_that_only_may_cut(earlier_tokens):
    opening = [user("Q")]
    known, ledger = {S: Capacity(1_000), OLLAMA: Capacity(5_200)}, Ledger()
    if earlier_tokens:
        ledger = play(Turn((S,), {"messages": opening}, 0), lambda sent: counted(earlier_tokens), known)[0].ledger
    turn = Turn((OLLAMA, S), {"messages": [*opening, assistant(), PASTE]}, 0, is_stream=True)
    state, actions = play(turn, lambda sent: counted(5_020), known, ledger)
    assert (state.attempts[0].reason, [sent.route for sent in sends(actions)]) == (Reason.MAY_CUT, [OLLAMA])


def test_of_two_routes_that_surely_cut_the_larger_is_asked_first():
    larger = Route("ollama", "larger")
    known = {OLLAMA: Capacity(2_000), larger: Capacity(4_000)}
    _, actions = play(Turn((OLLAMA, larger), {"messages": [PASTE]}, 0), lambda sent: counted(1_900), known)
    assert sends(actions)[0].route == larger


def summarised_or_not(chain, known, use_every_window):
    """The first route has counted 3,900 tokens of its 4,000, and refuses the next request."""

    def server(sent):
        if isinstance(sent, Summarise):
            return completion(SUMMARY, 1_000)
        is_whole = len(sent.request["messages"]) == len(messages)
        return too_long() if sent.route == S and is_whole else counted(3_950)

    earlier = [user("Go on."), assistant("word " * 480)] * 8
    messages, known = [*earlier, user("And now?")], known | {S: Capacity(4_000)}
    ledger = play(Turn((S,), {"messages": earlier[:-1]}, 0), lambda sent: counted(3_900), known)[0].ledger
    policy = CompactionPolicy(use_every_window=use_every_window)
    state, actions = play(Turn(chain, {"messages": messages}, 0, compaction=policy), server, known, ledger)
    return state.served.route, any(isinstance(one, Summarise) for one in actions)


@pytest.mark.parametrize(("use_every_window", "expected"), [(False, (S, True)), (True, (OLLAMA, False))])
def test_a_route_that_gave_way_is_used_before_a_summary_if_the_host_wants_every_window_used(use_every_window, expected):
    assert summarised_or_not((S, OLLAMA), {}, use_every_window) == expected


def test_a_route_that_a_summary_wins_back_does_not_wait_for_one_that_gave_way_to_it():
    known = {OLLAMA: Capacity(6_000), L: Capacity(100_000)}
    assert summarised_or_not((S, OLLAMA, L), known, use_every_window=False) == (S, True)
