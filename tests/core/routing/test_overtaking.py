"""Which routes may be asked before an earlier one that is only nearly full (ADR 0027)."""

import pytest
from attrs import evolve, frozen
from hypothesis import example, given
from hypothesis import strategies as st

from routefit_core import Capacity, CompactionPolicy, Ledger, Reason, Route, Source, Spoilt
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
    is_named_ollama: bool = False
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
    is_named_ollama=st.booleans(),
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
    chain=[Server(2_048, cuts=True, digit_tokens=6, is_named_ollama=True, is_declared=True), Server(1_024, cuts=True)],
    turns=[(0, "12345" * 500)],
    is_stream=True,
    player=play,
)
def test_a_route_that_was_only_nearly_full_never_loses_a_whole_answer_to_a_cut_one(chain, turns, is_stream, player):
    """Each turn keeps so many of the earlier ones, and adds a message."""
    by_route = {Route("ollama" if one.is_named_ollama else "local", f"m{at}"): one for at, one in enumerate(chain)}
    known = {route: Capacity(one.window) for route, one in by_route.items() if one.is_declared}

    def reply(sent):
        return by_route[sent.route].reply(sent.request["messages"], is_stream)

    history, ledger = [], Ledger()
    for kept, said in turns:
        history = [*history[: 2 * kept], user(said)]
        turn = Turn(tuple(by_route), {"messages": history}, 0, is_stream=is_stream)
        state, _ = player(turn, reply, known, ledger)
        plain = next((one for one in chain if one.takes(history) or one.cuts), None)
        failed_it = [one.route for one in state.attempts if has_seemed_to_fail(one)]
        if plain and plain.takes(history) and not any(by_route[route] is plain for route in failed_it):
            assert by_route[state.served.route].takes(history)
        history, ledger = [*history, assistant(" ok")], state.ledger


def asked_first(chain, known, ledger=Ledger(), is_stream=False):  # noqa: B008
    """The first route has counted 1,954 tokens of its 2,000."""
    turn = Turn(chain, {"messages": DIGITS}, 0, is_stream=is_stream)
    known = {chain[0]: Capacity(2_000)} | known
    ledger = play(evolve(turn, chain=chain[:1]), lambda sent: counted(1_954), known, ledger)[0].ledger
    return sends(play(turn, lambda sent: counted(1_954), known, ledger)[1])[0].route


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("first", [S, OLLAMA])
@pytest.mark.parametrize(("later_tokens", "is_overtaken"), [(None, False), (3_999, False), (4_000, True)])
def test_a_window_of_twice_the_size_overtakes(first, later_tokens, is_overtaken, is_stream):
    known = {L: Capacity(later_tokens)} if later_tokens else {}
    assert asked_first((first, L), known, is_stream=is_stream) == (L if is_overtaken else first)


@pytest.mark.parametrize(("endpoint", "is_overtaken"), [(None, True), ("http://127.0.0.1:1234/v1", False)])
def test_a_catalog_s_window_counts_only_at_the_provider_s_own_endpoint(endpoint, is_overtaken):
    later = Route("l", "m", endpoint)
    assert asked_first((S, later), {later: Capacity(128_000, source=Source.CATALOG)}) == (later if is_overtaken else S)


@pytest.mark.parametrize(
    ("earlier_reply", "is_overtaken"),
    [(counted(3_999), False), (counted(4_000), True), (too_long(), False), (too_long(3_500, limit=3_000), True)],
)
def test_a_route_overtakes_once_it_has_counted_twice_as_much_or_has_stated_its_limit(earlier_reply, is_overtaken):
    ledger = play(Turn((L,), {"messages": [user("Something else.")]}, 0), lambda sent: earlier_reply)[0].ledger
    assert asked_first((S, L), {}, ledger) == (L if is_overtaken else S)


def test_nobody_overtakes_a_route_of_unknown_size_that_has_given_way():
    assert asked_first((S, OLLAMA, L), {L: Capacity(8_000)}) == S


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


@pytest.mark.parametrize("use_every_window", [False, True])
def test_a_route_that_gave_way_is_still_used_before_a_summary_if_the_host_wants_every_window_used(use_every_window):
    def server(sent):
        if isinstance(sent, Summarise):
            return completion(SUMMARY, 1_000)
        is_whole = len(sent.request["messages"]) == len(messages)
        return too_long() if sent.route == S and is_whole else counted(3_950)

    earlier = [user("Go on."), assistant("word " * 480)] * 8
    messages, known = [*earlier, user("And now?")], {S: Capacity(4_000)}
    ledger = play(Turn((S,), {"messages": earlier[:-1]}, 0), lambda sent: counted(3_900), known)[0].ledger
    turn = Turn((S, L), {"messages": messages}, 0, compaction=CompactionPolicy(use_every_window=use_every_window))
    state, actions = play(turn, server, known, ledger)
    was_summarised = any(isinstance(one, Summarise) for one in actions)
    assert (state.served.route, was_summarised) == ((L, False) if use_every_window else (S, True))
