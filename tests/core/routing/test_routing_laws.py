"""Whole conversations against simulated models whose tokenizers disagree, checked by an oracle that keeps the text."""

import copy

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from returns.pipeline import is_successful

from routefit_core import Capacity, Ledger, Reason, Route, Verdict
from routefit_core.routing import Turn
from routefit_core.routing.state import Owner
from tests.support.provider import assistant, user
from tests.support.simulation import counted, http_error, play, play_in_a_framework, sends, too_long

# A window, the tokens for one "a " and for one "中", and how an overflow is refused.
MODELS = {
    Route("declared", "m"): (100, 1, 3, "bare"),
    Route("numbers", "m"): (160, 2, 1, "numbers"),
    Route("bare", "m"): (240, 1, 2, "bare"),
    Route("odd", "m"): (130, 1, 1, "odd"),
}
DECLARED = {Route("declared", "m"): Capacity(101)}
routes = st.sampled_from(list(MODELS))
texts = st.builds(lambda letter, times: letter * times, st.sampled_from(["a ", "中"]), st.integers(1, 45))


def tokens(route, messages):
    _, latin, chinese, _ = MODELS[route]
    return sum(1 + one["content"].count("a") * latin + one["content"].count("中") * chinese for one in messages)


def text_bytes(messages):
    return sum(len(one["content"].encode()) for one in messages)


class Conversation(RuleBasedStateMachine):
    @initialize(owner=st.sampled_from([Owner.ROUTEFIT, Owner.FRAMEWORK]), has_clock=st.booleans())
    def start(self, owner, has_clock):
        self.owner, self.has_clock = owner, has_clock
        self.history, self.chain, self.down, self.now = [], list(MODELS), set(), 0
        self.stored = Ledger().to_json()
        self.last_seen = {}

    @rule(text=texts, output=st.sampled_from([1, 1, 15]))
    def append(self, text, output):
        self.history.append(user(text))
        request = {"messages": self.history, "max_tokens": output, "system": f"{self.now:09}" * self.has_clock}
        state, actions = (play if self.owner is Owner.ROUTEFIT else play_in_a_framework)(
            Turn(tuple(self.chain), request, self.now),
            lambda sent: self.answer(sent, output),
            DECLARED,
            Ledger.from_json(self.stored).unwrap(),
        )
        self.stored, asked = state.progress.ledger.to_json(), [sent.route for sent in sends(actions)]
        able = [route for route in self.chain if route not in self.down and self.fits(route, output)]
        assert is_successful(state.action.result) == bool(able), "a turn was lost"
        assert able or sorted(asked, key=str) == sorted(self.chain, key=str), "a turn failed before all were asked"
        assert len(set(asked)) == len(asked)
        for attempt in state.progress.attempts:
            if isinstance(attempt, Verdict) and attempt.route not in asked:
                self.check_skip(attempt)
        self.history.append(assistant("a "))

    def fits(self, route, output):
        return tokens(route, self.history) + output <= MODELS[route][0]

    def answer(self, sent, output):
        route, (window, _, _, style) = sent.route, MODELS[sent.route]
        request, at, refused_output = self.last_seen.get(route, (None, 0, None))
        is_repeat = refused_output and output >= refused_output and self.history[: len(request)] == request
        if is_repeat and self.now - at < 3_600 and style != "odd":
            assert sent.verdict.reason is Reason.LAST_RESORT, "a refused request was sent again before the others"
        if route in self.down:
            return ConnectionError()
        count, fits = tokens(route, self.history), self.fits(route, output)
        self.last_seen[route] = (copy.deepcopy(self.history), self.now, None if fits else output)
        if fits:
            return counted(count)
        return http_error(400) if style == "odd" else too_long(count, window) if style == "numbers" else too_long()

    def check_skip(self, verdict):
        request, at, refused_output = self.last_seen[verdict.route]
        assert self.now - at < 3_600, "a route was skipped on stale evidence"
        assert request[max(0, len(request) - 2)] in self.history, "a route was skipped on another conversation"
        window = MODELS[verdict.route][0]
        if verdict.reason is Reason.OUTGROWN:
            assert tokens(verdict.route, self.history) > window or self.history[: len(request)] != request
        elif refused_output is None:
            assert tokens(verdict.route, request) * 100 > window * 95
        excess = max(0, tokens(verdict.route, request) - window)
        assert text_bytes(self.history) + excess >= text_bytes(request), "a real trim did not let a route back"

    @precondition(lambda self: self.history)
    @rule(at=st.integers(0, 99), text=texts)
    def edit(self, at, text):
        self.history[at % len(self.history)]["content"] = text

    @rule(keep=st.sampled_from([0, 2, 4]))
    def compact(self, keep):
        self.history = self.history[len(self.history) - keep :]

    @rule(chain=st.lists(routes, min_size=1, unique=True))
    def switch(self, chain):
        self.chain = chain

    @rule(route=routes)
    def outage(self, route):
        self.down ^= {route}

    @rule(seconds=st.sampled_from([1, 1, 1_800, 3_599, 3_600]))
    def clock(self, seconds):
        self.now += seconds


TestConversation = Conversation.TestCase
TestConversation.settings = settings(stateful_step_count=60)
