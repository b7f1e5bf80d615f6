"""Whole conversations against simulated models whose tokenizers disagree, checked by an oracle that keeps the text."""

import copy

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from routefit_core import Capacity, Ledger, Route, Verdict
from routefit_core.routing import Turn
from tests.support.provider import assistant, user
from tests.support.simulation import counted, play, too_long

# A window, the tokens for one "a" and for one "中", and whether refusals state numbers.
MODELS = {
    Route("declared", "m"): (100, 1, 3, False),
    Route("numbers", "m"): (160, 2, 1, True),
    Route("silent", "m"): (240, 1, 2, False),
}
DECLARED = {Route("declared", "m"): Capacity(100)}
routes = st.sampled_from(list(MODELS))
texts = st.builds(lambda letter, times: letter * times, st.sampled_from("a中"), st.integers(1, 45))


def tokens(route, messages):
    _, latin, chinese, _ = MODELS[route]
    return sum(
        1 + message["content"].count("a") * latin + message["content"].count("中") * chinese for message in messages
    )


class Conversation(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.history, self.chain, self.down, self.now = [], list(MODELS), set(), 0
        self.stored = Ledger().to_json()
        self.last_seen = {}

    @rule(text=texts, output=st.sampled_from([1, 1, 30]))
    def append(self, text, output):
        self.history.append(user(text))
        turn = Turn(tuple(self.chain), {"messages": self.history, "max_tokens": output}, self.now)
        state, _ = play(
            turn, lambda sent: self.answer(sent.route, output), DECLARED, Ledger.from_json(self.stored).unwrap()
        )
        self.stored = state.progress.ledger.to_json()
        for attempt in state.progress.attempts:
            if isinstance(attempt, Verdict):
                self.check_skip(attempt.route, output)
        self.history.append(assistant("a"))

    def own_evidence(self, route):
        """The route's last refusal or count, if it is fresh and the history extends its request."""
        request, at, refused_output = self.last_seen.get(route, (None, 0, None))
        is_valid = request is not None and self.history[: len(request)] == request and self.now - at < 3_600
        return (request, refused_output) if is_valid else (None, None)

    def answer(self, route, output):
        _, refused_output = self.own_evidence(route)
        assert refused_output is None or output < refused_output, "a refused request was sent again"
        if route in self.down:
            return ConnectionError()
        window, _, _, states_numbers = MODELS[route]
        count = tokens(route, self.history)
        is_refused = count + output > window
        self.last_seen[route] = (copy.deepcopy(self.history), self.now, output if is_refused else None)
        return (too_long(count, window) if states_numbers else too_long()) if is_refused else counted(count)

    def check_skip(self, route, output):
        request, refused_output = self.own_evidence(route)
        assert request is not None, "a route was skipped without its own valid evidence"
        window = MODELS[route][0]
        if refused_output is None:
            assert tokens(route, request) * 100 > window * 95
        else:
            assert tokens(route, self.history) + output > window, "a route was skipped that would have fitted"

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

    @rule(seconds=st.sampled_from([1, 1_800, 3_599, 3_600]))
    def clock(self, seconds):
        self.now += seconds


TestConversation = Conversation.TestCase
TestConversation.settings = settings(stateful_step_count=60)
