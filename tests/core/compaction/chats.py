"""A host's conversation with simulated models, driven through the step function."""

import json
import re

from attrs import evolve

from routefit_core import Capacity, CompactionPolicy, Ledger, Route
from routefit_core.compaction.summaries import Summaries, Summary
from routefit_core.routing import Paused, Probe, Send, Summarise, Turn, begin
from routefit_core.routing.frameworks import offer, out_of_routes
from routefit_core.routing.state import Owner
from routefit_core.wire.digests import size_of
from tests.support.provider import assistant, user
from tests.support.simulation import http_error, prompt_of, run_on, too_long

S, L = Route("small", "m"), Route("large", "m")
POLICY = CompactionPolicy(instruction="SUMMARISE in {words}")
SYSTEM = {"role": "system", "content": "Be brief."}
SUMMARY = "A summary. " + "So it went. " * 33 + "The end."


def completion(text, tokens=None, finish="stop", **more):
    choice = {"message": assistant(text) | more, "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": tokens}}


def marked(number, size_bytes=400):
    return (f"#{number}# " + "and " * (size_bytes // 4))[: size_bytes - 1] + "."


def marks(value):
    return set(re.findall(r"#\d+#", json.dumps(value)))


def talk(count, size_bytes=400):
    """Marked messages that take turns, from the user's."""
    return [(user, assistant)[at % 2](marked(at, size_bytes)) for at in range(count)]


def chat_round(ids, said, result):
    calls = [{"id": one, "function": {"name": "f", "arguments": said}} for one in ids]
    results = [{"role": "tool", "tool_call_id": one, "content": result} for one in ids]
    return [assistant(None) | {"tool_calls": calls}, *results]


def messages_round(ids, said, result):
    calls = [{"type": "tool_use", "id": one, "name": "f", "input": said} for one in ids]
    return [assistant(calls), user([{"type": "tool_result", "tool_use_id": one, "content": result} for one in ids])]


def responses_round(ids, said, result):
    calls = [{"type": "function_call", "call_id": one, "name": "f", "arguments": said} for one in ids]
    results = [{"type": "function_call_output", "call_id": one, "output": result} for one in ids]
    return [{"type": "reasoning"}, *calls, *results]


def in_words(sent):
    if isinstance(sent, Summarise):
        return f"{'a piece' if sent.piece else 'summarise'} on {sent.route.provider}"
    return f"{'probe' if isinstance(sent, Probe) else 'ask'} {sent.route.provider}"


class Chat:
    """A token is four bytes. A summary repeats the marks, such as `#7#`, that its writer was shown.

    `script` has the replies to the next summary requests, where `None` is a good one. Routes in `down` give a 503.
    The host cancels the step at the first call of the kind that it `hangs_up_on`.
    """

    def __init__(self, windows=None, *, known=True, script=(), refusal=too_long, key="messages", **rules):
        self.windows = windows or {S: 2_000}
        self.known = {route: Capacity(tokens) for route, tokens in self.windows.items()} if known else {}
        self.script, self.refusal, self.key, self.down = list(script), refusal, key, set()
        self.hangs_up_on = ()
        self.rules = {"compaction": POLICY} | rules
        self.history, self.ledger, self.summaries, self.sessions = [SYSTEM], Ledger(), Summaries(), ()

    def answer(self, sent):
        tokens, window = size_of(sent.prompt).text_bytes // 4 + 1, self.windows[sent.route]
        if sent.route in self.down:
            return http_error(503)
        if tokens > window:
            return self.refusal(tokens, window)
        if isinstance(sent, Send):
            return completion("ok", tokens)
        scripted = self.script.pop(0) if self.script else None
        return scripted or completion(" ".join([SUMMARY, *sorted(marks(sent.request))]), tokens)

    def send(self, messages, **settings):
        """Take one step, and keep only what a stateless worker would."""
        turn = Turn(tuple(self.windows), {self.key: messages, **settings}, 0, **self.rules)
        self.log = []
        self.state = self._offer_each(turn) if turn.owner is Owner.FRAMEWORK else self._run(self._begin(turn))
        self.ledger = Ledger.from_json(self.state.ledger.to_json()).unwrap()
        self.summaries = Summaries.from_json(self.state.summaries.to_json()).unwrap()
        return self.state.served

    def summarise(self, messages):
        self.rules["only_summarises"] = True
        self.send(messages)
        self.rules["only_summarises"] = False
        return self.state.action.result

    def say(self, text, answer="ok", **settings):
        served = self.send([*self.history, user(text)], **settings)
        self.history = [*served.history, assistant(answer)]
        return served

    def converse(self, turns, size_bytes=400, **settings):
        """The turns that took anything but one call of the first route."""
        notable = []
        for turn in range(turns):
            self.say(marked(len(self.history), size_bytes), **settings)
            if self.calls != f"ask {next(iter(self.windows)).provider}":
                notable.append((turn, self.calls))
        return notable

    @property
    def calls(self):
        """The last step's calls in words, such as "summarise on large, ask small"."""
        return ", ".join(in_words(sent) for sent, _ in self.log)

    @property
    def asked(self):
        return [sent for sent, _ in self.log if isinstance(sent, Summarise)]

    def _begin(self, turn):
        return begin(turn, self.ledger, self.summaries)

    def _run(self, state):
        def logged(sent):
            self.log.append((sent, reply := self.answer(sent)))
            assert len(self.log) < 99, "the step does not end"
            return reply

        return run_on(state, logged, self.known, self.sessions, stops_at=self.hangs_up_on)[0]

    def _offer_each(self, turn):
        first, *rest = turn.chain
        state = self._begin(evolve(turn, chain=(first,), is_open=bool(rest)))
        while not (state := self._run(state)).served:
            if rest:
                state = offer(state, rest.pop(0), turn.request, is_open=bool(rest))
            elif isinstance((state := out_of_routes(state)).action, Paused):
                state = offer(state, state.action.wanted, turn.request)
            else:
                break
        return state


def history(outline, **settings):
    """Each word is a message: its kind, and then its bytes of text if they are not one, as in "result:900"."""
    kinds = {
        "system": lambda text: {"role": "system", "content": text},
        "user": user,
        "answer": assistant,
        "call": lambda text: assistant(text) | {"tool_calls": [{"id": "1"}]},
        "result": lambda text: {"role": "tool", "content": text},
        "server_call": lambda text: assistant([{"type": "server_tool_use"}]),
    }
    words = [word.partition(":") for word in outline.split()]
    return prompt_of({"messages": [kinds[kind]("x" * int(size or 1)) for kind, _, size in words], **settings})


def summary_of(length, *parts, route=S, digest="digest", **kept):
    return Summary(
        route_key=route.key, length=length, digest_length=length, digest=digest, parts=parts or ("Text.",), **kept
    )
