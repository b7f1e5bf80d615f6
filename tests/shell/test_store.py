"""With `compact`, routefit remembers for itself (ADR 0030)."""

import asyncio
import json
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit import Router, openai_chat
from routefit.services import store as stores
from routefit_core import BadInput, CompactionPolicy, Route
from tests.core.compaction.chats import SUMMARY, chat_round, completion, marked, marks
from tests.support.provider import MEDIUM, asks_for_summary, assistant, user
from tests.support.strategies import json_values

ROUTE, EARLY = Route("local", "m"), CompactionPolicy(at_tokens=1_500)


class Model:
    """Each summary is named, as in "<summary 1>", and repeats the marks that its writer was shown."""

    def __init__(self):
        self.summaries = 0

    def __call__(self, _route, request):
        tokens = len(json.dumps(request["messages"])) // 4
        if not asks_for_summary(request):
            return completion("ok", tokens)
        self.summaries += 1
        return completion(" ".join([f"<summary {self.summaries}>", SUMMARY, *marks(request)]), tokens)


def requests(turns, result=lambda turn: marked(f"9{turn}", 500), system="Be brief."):
    """The messages of each step of a conversation whose every turn calls a tool."""
    history, steps = [{"role": "system", "content": system}], []
    for turn in range(turns):
        steps.append(history := [*history, user(f"Read part {turn}.")])
        steps.append(history := [*history, *chat_round([str(turn)], "{}", result(turn))])
        history = [*history, assistant(f"Part {turn} is read.")]
    return steps


def stateless(router, steps, session_id=None):
    """A host that keeps only the messages. It gives the last step's conversation, and what was sent."""
    for messages in steps:
        chat = router.conversation(session_id=session_id)
        served = chat.send({"messages": messages}).unwrap()
    return chat, json.dumps(served.request)


def router_on(model, **options):
    return Router({ROUTE: model}, **{"compact": EARLY} | options)


def summaries_for(steps, session_id=None, **options):
    stateless(router_on(model := Model(), **options), steps, session_id)
    return model.summaries


def faithful(steps):
    chat = router_on(model := Model()).conversation()
    for messages in steps:
        chat.send({"messages": messages}).unwrap()
    return model.summaries


def with_a_clock(steps):
    return [[{"role": "system", "content": f"It is {at:04}."}, *messages[1:]] for at, messages in enumerate(steps)]


def cleared(messages, keep):
    results = [at for at, one in enumerate(messages) if one["role"] == "tool"]
    old = results[: max(0, len(results) - keep)]
    return [one | {"content": "[cleared]"} if at in old else one for at, one in enumerate(messages)]


@pytest.mark.parametrize("session_id", [None, "chat-1"])
def test_a_host_that_keeps_only_the_messages_pays_no_more_and_its_store_does_not_grow(session_id):
    store = {}
    assert summaries_for(requests(40), session_id, store=store) == faithful(requests(40)) > 3
    assert len(store) == 5 + bool(session_id)  # Four records, and the latest one's key by opening and by id


def test_an_id_that_is_new_at_each_request_is_no_worse_than_none():
    router = router_on(model := Model())
    for number, messages in enumerate(requests(20)):
        stateless(router, [messages], f"run-{number}")
    assert model.summaries == faithful(requests(20))


def test_a_retry_a_regeneration_and_another_question_all_find_the_summary():
    router, steps = router_on(model := Model()), requests(12)
    stateless(router, steps)
    for again in (steps[-1], steps[-2], [*steps[-2][:-1], user("No, something else.")]):
        assert ("<summary 1>" in stateless(router, [again])[1], model.summaries) == (True, 1)


def test_changing_system_text_needs_an_id_and_is_warned_of_once_without(caplog):
    assert (summaries_for(with_a_clock(requests(20)), "chat-1"), caplog.messages) == (faithful(requests(20)), [])
    assert summaries_for(with_a_clock(requests(20))) == 0
    (warning,) = caplog.messages
    assert "Give it an id: session_id" in warning


def test_a_host_with_an_id_may_clear_its_old_results_as_it_goes():
    router, steps = router_on(model := Model()), requests(15)
    stateless(router, steps[:24], "chat-1")
    sent = stateless(router, [cleared(messages, keep=3) for messages in steps[24:]], "chat-1")[1]
    assert ("<summary 1>" in sent, model.summaries) == (True, 1)


@pytest.mark.parametrize("session_id", [None, "guessed"])
@pytest.mark.parametrize(
    "other",
    [
        pytest.param(requests(12, lambda turn: marked(f"8{turn}", 500))[-1], id="other results"),
        pytest.param(cleared(requests(12)[-1], keep=0), id="placeholders for the results"),
        pytest.param(requests(12)[0], id="the same opening"),
        pytest.param([user("Hello."), assistant(), user("What did they say?")], id="other words"),
    ],
)
def test_nobody_gets_a_summary_of_text_that_they_did_not_send(other, session_id):
    router = router_on(Model())
    owner, sent = stateless(router, requests(12), session_id)
    owner.send({"messages": requests(1)[0]})
    chat, theirs = stateless(router, [other, other], session_id)
    assert "<summary 1>" in sent and "<summary 1>" not in theirs + chat.summaries.to_json()


def test_with_no_id_other_system_text_or_other_tools_share_no_summary():
    router, last = router_on(Model()), requests(12)[-1]
    stateless(router, requests(12))
    for request in ({"messages": requests(12, system="Be kind.")[-1]}, {"messages": last, "tools": [{"name": "f"}]}):
        assert "<summary 1>" not in str(router.conversation().send(request).unwrap().request)


@pytest.mark.parametrize("keeps", ["an id", "the conversation"])
def test_a_summary_that_an_edit_voided_lingers_nowhere_and_the_log_says_why(keeps, caplog):
    store, session_id = {}, "chat-1" if keeps == "an id" else None
    router = router_on(Model(), store=store)
    chat, _ = stateless(router, requests(12), session_id)
    assert "#90#" in str(store)
    chat = router.conversation(session_id=session_id) if session_id else chat
    with caplog.at_level(logging.INFO, "routefit"):
        chat.send({"messages": requests(13, lambda turn: marked(f"9{turn}" if turn else "x", 500))[-2]}).unwrap()
    assert "#90#" not in str(store) + chat.summaries.to_json()
    assert "a summary is dropped, since a tool result that it was written from was edited" in caplog.messages


def test_a_subagent_with_the_same_id_costs_its_parent_nothing():
    router, steps = router_on(model := Model()), requests(13)
    stateless(router, steps[:-1], "thread")
    stateless(router, [[user("A subtask.")], [user("A subtask."), assistant("Hm."), user("More.")]], "thread")
    assert ("<summary 1>" in stateless(router, steps[-1:], "thread")[1], model.summaries) == (True, 1)


def test_without_compact_nothing_is_remembered_and_a_store_is_a_mapping():
    stateless(router_on(Model(), compact=False, store=(store := {})), requests(2), "chat-1")
    assert store == {}
    with pytest.raises(BadInput, match="store must be a mutable mapping"):
        router_on(Model(), store="redis://localhost")


class Counting(dict):
    uses = 0

    def get(self, key):
        self.uses += 1
        return super().get(key)

    def __setitem__(self, key, value):
        self.uses += 1
        super().__setitem__(key, value)


@pytest.mark.parametrize("turns", [3, 300])
def test_a_step_makes_a_few_reads_and_writes_however_long_the_history_is(turns):
    router = router_on(Model(), compact=True, store=(store := Counting()))
    stateless(router, requests(turns)[-3:-1])
    store.uses = 0
    stateless(router, requests(turns)[-1:])
    assert store.uses == 4


def test_a_store_that_is_down_costs_no_turn_and_no_summary_and_its_message_is_not_logged(caplog):
    class Down(dict):
        def get(self, *_):
            raise ConnectionError("redis://me:password@host")

        __setitem__ = get

    assert summaries_for(requests(20), store=Down()) == faithful(requests(20))
    assert caplog.messages == ["the store failed (ConnectionError), so this process remembers by itself for now"]


def test_a_store_that_hangs_is_given_up_on_and_blocks_no_event_loop(monkeypatch):
    monkeypatch.setattr(stores, "WAIT_SECONDS", 0.05)
    model, released, threads = Model(), threading.Event(), []

    class Hanging(dict):
        def get(self, _key):
            threads.append(threading.current_thread())
            released.wait(60)

    async def send(route, request):
        return model(route, request)

    async def talk(router):
        return [(await router.conversation().asend({"messages": one})).unwrap() for one in requests(12)]

    asyncio.run(talk(router_on(send, store=Hanging())))
    released.set()
    assert (model.summaries, len(threads), threading.main_thread() in threads) == (1, 1, False)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(st.data())
def test_a_damaged_record_costs_no_turn(data):
    router, steps = router_on(Model(), store=(store := {})), requests(12)
    stateless(router, steps[16:-1], "chat-1")
    key = store[next(key for key, text in store.items() if not text.startswith("{"))]
    record = json.loads(store[f"routefit:{key}"])
    inner = {name: json.loads(record[name]) for name in ("ledger", "summaries")}
    assert inner["summaries"]["summaries"]
    holder, name = data.draw(st.sampled_from([*places(inner), *places(record)]))
    holder[name] = data.draw(st.integers(0, 99) | json_values(["user", "call", "gap"]))
    if holder is not record:
        record |= {name: json.dumps(value) for name, value in inner.items()}
    store[f"routefit:{key}"] = data.draw(st.sampled_from([json.dumps(record)] * 7 + ["{", b"\xff", 7]))
    assert "#911#" in stateless(router, steps[-1:], "chat-1")[1]


def test_the_default_store_is_bounded_in_bytes_and_safe_for_threads(monkeypatch):
    monkeypatch.setattr(stores, "DEFAULT_BYTES", 50_000)
    router = router_on(Model())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: stateless(router, requests(6, system=str(number))), range(40)))
    assert 25_000 < sum(len(key + text) for key, text in router._setup._memories._own.items()) < 50_000


WORKER = """
import json, sys
from diskcache import Cache
from openai import OpenAI
from routefit import Router, openai_chat
from routefit_core import CompactionPolicy, Route
from routefit.services import store

store.WAIT_SECONDS = 60  # The disk may be busy.
url, folder = sys.argv[1:]
senders = {Route("test", "medium"): openai_chat(OpenAI(base_url=url, api_key="unused"))}
router = Router(senders, compact=CompactionPolicy(at_tokens=1_000), store=Cache(folder))
for line in sys.stdin:
    print(len(router.conversation().send(json.loads(line)).unwrap().request["messages"]), flush=True)
"""


def test_two_processes_share_a_diskcache(provider, tmp_path):
    command, pipes = [sys.executable, "-c", WORKER, provider.url, tmp_path], subprocess.PIPE
    options = {"stdin": pipes, "stdout": pipes, "text": True, "cwd": Path(__file__).parents[2]}
    history, sent = [], []
    with subprocess.Popen(command, **options) as first, subprocess.Popen(command, **options) as second:
        for turn, worker in enumerate([first, second] * 4):
            history += [assistant(marked(turn, 900))] * bool(turn) + [user("Go on.")]
            print(json.dumps({"messages": history}), file=worker.stdin, flush=True)
            sent.append(int(worker.stdout.readline()))
    assert (sent, sum(map(asks_for_summary, provider.requests))) == ([1, 3, 5, 7, 9, 11, 3, 5], 1)


def test_a_summary_that_is_asked_for_between_turns_serves_the_next_request(provider):
    history = [(user, assistant)[at % 2](marked(at, 900)) for at in range(8)]

    async def talk():
        router = Router({MEDIUM: openai_chat(provider.openai(openai.AsyncOpenAI))}, compact=True)
        report = (await router.conversation().asummarise({"messages": history})).unwrap()
        return report, (await router.conversation().asend({"messages": [*history, user("Go on.")]})).unwrap()

    report, served = asyncio.run(talk())
    assert (report.messages, len(served.request["messages"]), len(provider.requests)) == (7, 3, 2)


def test_a_stream_that_is_left_early_still_passes_its_summary_on(provider):
    provider.models["medium"] = (2_000, 4)
    router, history = Router({MEDIUM: openai_chat(provider.openai())}, compact=True), [user("Go.")]
    for turn in range(15):
        with router.conversation().stream({"messages": history}).unwrap() as stream:
            next(stream)
        history = [*history, assistant(marked(turn, 900)), user("Go on.")]
    assert provider.calls().count(":400") == 1


def test_with_an_id_an_edit_of_the_first_message_still_finds_and_deletes_the_summary():
    store = {}
    router = router_on(Model(), store=store)
    stateless(router, requests(12), "chat-1")
    system, _, *rest = requests(13)[-2]
    router.conversation(session_id="chat-1").send({"messages": [system, user("Edited."), *rest]}).unwrap()
    assert "<summary" not in str(store)
