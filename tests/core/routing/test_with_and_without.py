"""One conversation, played against the same servers through a plain fallback and through routefit."""

import copy
from itertools import count, cycle, islice

from attrs import evolve, frozen
from hypothesis import given, settings
from hypothesis import strategies as st

from routefit import Router
from routefit_core import Capacity, Ledger, Route, Spoilt
from routefit_core.compaction.summaries import Shown, Summaries
from routefit_core.compaction.views import view_of
from routefit_core.routing import Probe, Probed, Send, Turn, begin
from routefit_core.wire.view_frames import Label
from tests.core.compaction.chats import POLICY, SUMMARY, SYSTEM, chat_round, completion, summary_of
from tests.support.provider import assistant, user
from tests.support.simulation import counted, http_error, play, prompt_of, run_on, too_long

REFUSALS = {"numbers": too_long, "bare": lambda *_: too_long(), "odd": lambda *_: http_error(400)}
ALWAYS_QUOTED_BYTES = 3 * (2_048 // 10)
EDGE_TOKENS = 10
"""A probe's own exchange takes this many, and a count that fills the window is taken for a cut (ADRs 0022 and 0029)."""


def text_of(message):
    return (message.get("content") or "") + "".join(
        call["function"]["arguments"] for call in message.get("tool_calls", ())
    )


@frozen
class Server:
    """Past its window it refuses in one of the `REFUSALS`, or cuts as Ollama does, `probed` or `unprobed`."""

    kind: str
    window: int
    bytes_per_token: int
    is_declared: bool

    def tokens(self, messages):
        return sum(4 + len(text_of(one)) // self.bytes_per_token for one in messages)

    def fits(self, messages):
        return self.tokens(messages) <= self.window

    def answers(self, messages):
        return self.kind not in REFUSALS or self.fits(messages)

    def kept(self, messages):
        """The oldest messages go first, but neither system text nor the newest one."""
        head, said = messages[: messages[0] == SYSTEM], messages[messages[0] == SYSTEM :]
        while len(said) > 1 and not self.fits(head + said):
            said = said[1:]
        return head + said

    def reply(self, sent):
        messages = sent.request["messages"]
        if not self.answers(messages):
            return REFUSALS[self.kind](self.tokens(messages), self.window)
        kept = self.kept(messages)
        if isinstance(sent, Probe):
            rendered = {"_debug_info": {"rendered_template": "".join(map(text_of, kept))}}
            running = {"models": [{"name": sent.route.model, "context_length": self.window}]}
            return Probed(rendered, running if sent.wants_window else None)
        return completion("ok" if isinstance(sent, Send) else SUMMARY, min(self.tokens(kept), self.window))


servers = st.builds(
    Server,
    st.sampled_from(["probed", "unprobed", *REFUSALS]),
    st.sampled_from([2_048, 3_000, 4_096, 8_192]),
    st.sampled_from([2, 3, 4]),
    st.booleans(),
)
sizes = st.sampled_from([40, 400, 1_500, 3_000, 5_000, 9_000, 20_000]) | st.integers(20, 6_000)
changes = st.none() | st.tuples(st.sampled_from(["edit", "trim", "undo"]), st.integers(0, 9), sizes)
outages = st.just(frozenset()) | st.frozensets(st.integers(0, 2), max_size=2)
tool_rounds = st.lists(st.tuples(st.integers(1, 2), sizes), max_size=2)
turns = st.lists(st.tuples(changes, sizes, tool_rounds, outages, st.sampled_from([1, 3_600])), min_size=3, max_size=8)


def steps_of(turns):
    """The host's list at each step, the places in the chain that are down, and the time."""
    exchanges, numbers, now = [], count(), 0

    def text(size_bytes):
        return (f"#{next(numbers)}# " + "word " * size_bytes)[:size_bytes]

    for change, size, rounds, down, seconds in turns:
        if change and exchanges:
            kind, at, new_size = change[0], change[1] % len(exchanges), change[2]
            exchanges = {
                "edit": [*exchanges[:at], [user(text(new_size)), *exchanges[at][1:]], *exchanges[at + 1 :]],
                "trim": exchanges[at + 1 :],
                "undo": exchanges[:at],
            }[kind]
        earlier, current = [SYSTEM, *(one for exchange in exchanges for one in exchange)], [user(text(size))]
        yield earlier + current, down, (now := now + seconds)
        for calls, result_size in rounds:
            current += chat_round([f"id{next(numbers)}" for _ in range(calls)], text(40), text(result_size))
            yield earlier + current, down, now
        exchanges.append([*current, assistant(text(40))])


def play_step(turn, chain, up, stored):
    """Return the last state, and the messages behind each response, from nothing but what was stored as JSON."""
    sent_for = []

    def answer(sent):
        if sent.route not in up:
            return Probed(None, None) if isinstance(sent, Probe) else http_error(503)
        sent_for.append((reply := chain[sent.route].reply(sent), sent))
        assert len(sent_for) < 199, "the step does not end"
        return reply

    known = {route: Capacity(server.window) for route, server in chain.items() if server.is_declared}
    state = begin(turn, Ledger.from_json(stored[0]).unwrap(), Summaries.from_json(stored[1]).unwrap())
    return run_on(state, answer, known)[0], sent_for


def check_view(view, history, is_flagged):
    newest = next(one for one in reversed(history) if one["role"] == "user")
    # Once tools have been called for it, a long task may be left to the summary, and any task in a flagged view.
    if newest is history[-1] or (len(newest["content"]) <= ALWAYS_QUOTED_BYTES and not is_flagged):
        assert any(newest["content"] in text_of(one) for one in view), "the user's newest message was lost"
    calls = [call["id"] for one in view for call in one.get("tool_calls", ())]
    assert calls == [one["tool_call_id"] for one in view if one["role"] == "tool"], "a call was parted from its result"


@given(st.lists(servers, min_size=1, max_size=3), turns, st.sampled_from([None, POLICY]))
def test_routefit_is_never_worse_than_a_plain_fallback(servers, turns, compaction):
    chain = {Route("hosted" if one.kind in REFUSALS else "ollama", f"m{at}"): one for at, one in enumerate(servers)}
    probed = frozenset(route for route, server in chain.items() if server.kind == "probed")
    stored = Ledger().to_json(), Summaries().to_json()
    for history, down, now in steps_of(turns):
        up = [route for at, route in enumerate(chain) if at not in down]
        plain = next((chain[route] for route in up if chain[route].answers(history)), None)

        request = {"messages": copy.deepcopy(history)}
        turn = Turn(tuple(chain), request, now, compaction=compaction, can_probe=probed)
        state, sent_for = play_step(turn, chain, up, stored)
        served, stored = state.served, (state.ledger.to_json(), state.summaries.to_json())

        assert served or not plain, "a turn was lost"
        if not served:
            continue
        (view,) = [sent.request["messages"] for reply, sent in sent_for if reply is served.response]
        was_cut = not chain[served.route].fits(view)
        assert served.history == request["messages"] == history
        assert compaction or view == history
        if was_cut and served.route in probed:
            assert served.truncated, "a cut was not flagged"
        if plain and plain.tokens(history) + EDGE_TOKENS <= plain.window:
            assert not was_cut, "a whole answer was traded for a cut one"
            assert not served.truncated, "a whole answer was flagged, or traded for one that lost things"
        check_view(view, history, served.truncated)


def test_a_quote_that_is_too_long_for_a_shortened_view_costs_no_other():
    messages = [user("x" * 5_000), assistant(), user("Now delete tmp/ only."), *chat_round(["a"], "", "r")]
    summary = summary_of(3, SUMMARY, shown=(Shown(Label.USER, 0), Shown(Label.USER, 2)))
    view = view_of(prompt_of({"messages": messages}), summary, None, 3_000)
    assert "Now delete tmp/ only." in view.prompt.messages[0]["content"]


def test_a_long_task_is_not_summarised_away_while_the_whole_request_fits():
    route, ledger, task = Route("hosted", "m"), Ledger(), [SYSTEM, user("word " * 1_120)]
    for messages, tokens in ((task, 1_420), ([*task, *chat_round(["a"], "", "r")], 1_450)):
        turn = Turn((route,), {"messages": messages}, 0, compaction=POLICY)
        state, _ = play(turn, lambda _, tokens=tokens: completion(SUMMARY, tokens), {route: Capacity(2_048)}, ledger)
        ledger = state.ledger
    assert (state.served.summary_due, state.served.request["messages"]) == (True, messages)


def test_an_edit_that_lengthens_the_last_message_does_not_mislead_later_estimates():
    route, ledger, long = Route("ollama", "m"), Ledger(), [SYSTEM, user("word " * 4_000), assistant(), user("Go on.")]
    steps = [([SYSTEM, user("hi")], 12), (long, 4_022), ([*long, assistant(), user("word " * 2_000)], 6_031)]
    for messages, tokens in steps:
        turn = Turn((route,), {"messages": messages}, 0)
        state, _ = play(turn, lambda _, tokens=tokens: counted(tokens), {route: Capacity(8_192)}, ledger)
        ledger = state.ledger
        assert not state.served.truncated


def test_of_two_doubtful_answers_the_first_is_kept_since_their_counts_do_not_compare():
    counts = {Route("ollama", "a"): 5_290, Route("ollama", "b"): 8_020}
    turn = Turn(tuple(counts), {"messages": [user("9" * 10_500)]}, 0)
    served = play(turn, lambda sent: counted(counts[sent.route]), dict.fromkeys(counts, Capacity(8_192)))[0].served
    assert (served.route.model, served.truncated, served.attempts[-1].spoilt) == ("a", True, Spoilt.DOUBTFUL)


def tidied(history):
    return [{name: held for name, held in one.items() if held is not None} for one in history]


def with_cleared_results(history):
    old = [at for at, one in enumerate(history) if one["role"] == "tool"][:-3]
    return [one | {"content": "[cleared]"} if at in old else one for at, one in enumerate(history)]


def last_ten_turns(history):
    return [SYSTEM, *history[[at for at, one in enumerate(history) if one["role"] == "user"][-10:][0] :]]


def with_retrieved_text(history):
    newest = max(at for at, one in enumerate(history) if one["role"] == "user")
    return [*history[:newest], user("Found: " * 99 + history[newest]["content"]), *history[newest + 1 :]]


def with_a_clock(history):
    return [SYSTEM | {"content": f"It is {len(history):05}."}, *history[1:]]


class HungUp(BaseException):
    pass


class Bill:
    """A model with a prompt cache. A token costs 1, a cached one 0.1, and one of output 5."""

    def __init__(self, window, hangs_up):
        self.server, self.hangs_up = Server("numbers", window, 4, True), hangs_up
        self.cache, self.total = set(), 0

    def __call__(self, _route, request):
        messages, prefix = request["messages"], None
        if not self.server.fits(messages):
            return too_long(self.server.tokens(messages), self.server.window)
        for message in messages:
            prefix = hash((prefix, text_of(message)))
            self.total += self.server.tokens([message]) * (0.1 if prefix in self.cache else 1)
            self.cache.add(prefix)
        is_summary = "SUMMARISE" in text_of(messages[-1])
        self.total += 5 * (len(SUMMARY) // 4 if is_summary else 50)
        if is_summary and self.hangs_up:
            raise HungUp
        return completion(SUMMARY if is_summary else "ok", self.server.tokens(messages))


@settings(max_examples=settings().max_examples // 3)
@given(
    st.sets(st.sampled_from(range(5)), max_size=2),
    st.sampled_from(["everything", "an id", "the messages"]),
    st.booleans(),
    st.sampled_from([None, 3_000]),
    st.lists(st.tuples(st.integers(200, 1_500), st.integers(0, 3)), min_size=1, max_size=4),
)
def test_no_habit_makes_a_conversation_die_or_cost_a_tenth_more(edits, keeps, hangs_up, at_tokens, rhythm):
    habits = [tidied, with_cleared_results, last_ten_turns, with_retrieved_text, with_a_clock]
    script = [(None, size, [(1, size)] * rounds, frozenset(), 1) for size, rounds in islice(cycle(rhythm), 40)]
    steps = [history for history, _, _ in steps_of(script)]
    for habit in sorted(edits):
        steps = list(map(habits[habit], steps))

    def cost(compact):
        bills = {Route("local", "small"): Bill(8_192, hangs_up), Route("local", "large"): Bill(999_999, hangs_up)}
        router = Router(bills, compact=compact)
        chat = router.conversation()
        for messages in steps:
            chat = chat if keeps == "everything" else router.conversation(session_id="a" if keeps == "an id" else None)
            try:
                chat.send({"messages": messages}).unwrap()
            except HungUp:  # The user tries again, and must get through.
                assert not chat.send({"messages": messages}).unwrap().truncated
        return sum(bill.total for bill in bills.values())

    assert cost(evolve(POLICY, at_tokens=at_tokens)) < 1.1 * cost(False)
