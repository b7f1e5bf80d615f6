"""No parser raises on any JSON value. Keys come from the parser's own source, so that values reach its branches."""

import inspect
import json
import re
from copy import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Result

from routefit_core import Capacity, Ledger, Missing, Refusal, Route, Summaries, find_mentions, fit_session
from routefit_core.compaction import summaries
from routefit_core.fallback import ledger_rows
from routefit_core.references.citing import entering_positions, find_citations
from routefit_core.routing import begin, memory, overview
from routefit_core.sessions import claude_code, codex, codex_speech, deepseek_harness, folders, reading, session
from routefit_core.wire import catalogs, digests, listings, messages, prompts, refusals, replies, usage
from routefit_core.wire.prompts import fewest_tokens
from tests.core.compaction.chats import Chat, L, S, chat_round, marked
from tests.core.fallback.test_ledger import VERSION_1
from tests.core.fallback.test_stored_ledger import EVERY_FIELD, VERSION_2
from tests.support.provider import user
from tests.support.simulation import draft_of, prompt_of, run_on
from tests.support.strategies import json_values


def routable(value):
    prompt = prompt_of(value if isinstance(value, dict) else {"messages": value})
    _ = prompt.has_images, fewest_tokens(prompt.entries), find_citations(prompt, entering_positions(prompt))
    for at in entering_positions(prompt)[:1]:
        prompt = prompt.with_prefix(at, "BLOCK")
        assert "BLOCK" in json.dumps(prompt.request)
    return prompt.entries


def listing(value):
    listings.next_page(value), listings.native_listing(value)
    return listings.read_listing(value, "id")


PARSERS = {
    usage: (usage.read_usage, Result),
    refusals: (lambda value: refusals.refusal_in(value) or refusals.read_refusal(400, value), Refusal),
    listings: (listing, Capacity | Missing),
    catalogs: (catalogs.read_models_dev, Result),
    reading: (lambda value: reading.read_session("s", value).bind(lambda talk: fit_session(talk, 200)), Result),
    messages: (routable, tuple),
    digests: (lambda value: draft_of(value if isinstance(value, dict) else {"input": value}).sketch(), object),
    replies: (replies.read_response, replies.Answer | Refusal),
    prompts: (lambda value: prompts.read_settings(value if isinstance(value, dict) else {}), object),
    overview: (lambda value: overview.read_saved(Route("a", "m"), value), Result),
}


@pytest.mark.parametrize("module", PARSERS, ids=lambda module: module.__name__)
def test_no_parser_raises_on_any_json_value(module):
    parse, returned = PARSERS[module]
    names = sorted({*re.findall(r'"([\w.-]+)"', inspect.getsource(module)), "messages", "content", "route", "at"})

    @settings(max_examples=settings().max_examples * 3)
    @given(json_values(names))
    def check(value):
        assert isinstance(parse(value), returned)

    check()


TEXT = [{"type": "text", "text": "x"}]
SAID = {"role": "user", "content": TEXT}
ASKING = {"type": "function_call", "name": "request_user_input", "arguments": {"questions": [{"id": "a"}]}}
SESSIONS = {
    "claude_code": [
        {"type": "user", "uuid": "a", "parentUuid": None, "message": SAID},
        {"type": "queue-operation", "operation": "enqueue", "content": "x"},
        {"type": "attachment", "parentUuid": "a", "attachment": {"type": "queued_command", "prompt": "x"}},
        {"type": "system", "uuid": "b", "subtype": "compact_boundary", "compactMetadata": {"preservedSegment": {}}},
        {"type": "assistant", "uuid": "c", "parentUuid": "b", "message": {"id": "a", "content": TEXT}},
    ],
    "codex": [
        {"type": "response_item", "payload": {"type": "message", **SAID}},
        {"type": "response_item", "payload": ASKING},
        {"type": "response_item", "payload": {"type": "function_call_output", "output": '{"answers": {"a": {}}}'}},
        {"type": "event_msg", "payload": {"type": "thread_goal_updated", "goal": {"objective": "x"}}},
        {"type": "compacted", "payload": {"message": "x", "replacement_history": [SAID]}},
        {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}},
        {"type": "event_msg", "payload": {"type": "item_completed", "item": {"type": "UserMessage", "content": TEXT}}},
    ],
    "deepseek_harness": [
        {"type": "session", "version": 0, "createdAt": 0},
        {"type": "user/message", "seq": 0, "surfaceOp": "append", "data": {"source": {"kind": "user"}, **SAID}},
        {"type": "text-chunks", "seq0": 1, "data": {"texts": ["x"]}},
        {"type": "assistant/message", "surfaceOp": {"start": 0, "end": 0}, "data": {"message": SAID}},
    ],
    "pydantic_ai": [
        {"kind": "request", "parts": [{"part_kind": "tool-return"}, {"part_kind": "user-prompt", "content": ["x"]}]},
        [{"kind": "response", "run_id": "a", "parts": [{"part_kind": "compaction", "content": "x"}]}],
    ],
    "langchain": [{"values": {"messages": [{"type": "constructor", "id": ["HumanMessage"], "kwargs": SAID}]}}],
    "api": [SAID, {"choices": [{"message": SAID}]}, {"object": "response", "output": [SAID]}, ["user", "x"]],
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


LOGS = {"claude_code": claude_code, "codex": codex, "deepseek_harness": deepseek_harness}


@pytest.mark.parametrize("name", SESSIONS)
def test_no_reader_raises_on_a_damaged_session(name):
    """Random values seldom get past a signature, so each run starts from a valid session."""
    source = "".join(map(inspect.getsource, (LOGS.get(name, reading), session, reading, codex_speech)))
    names = sorted({*re.findall(r'"([\w./-]+)"', source), "a", "b", "c"})
    reading.read_session("s", SESSIONS[name]).unwrap()

    @settings(max_examples=settings().max_examples * 3)
    @given(st.data())
    def check(data):
        rows = json.loads(json.dumps(SESSIONS[name]))
        for _ in range(data.draw(st.integers(1, 3))):
            holder, key = data.draw(st.sampled_from(list(places(rows))))
            if isinstance(holder, dict):
                key = data.draw(st.just(key) | st.sampled_from(names))
            holder[key] = data.draw(st.sampled_from(names) | json_values(names))
        saved = "\n".join(map(json.dumps, rows)).encode()
        at = data.draw(st.integers(0, len(saved)))
        for content in (saved, saved[:at], saved[:at] + data.draw(st.binary(max_size=3)) + saved[at:]):
            assert isinstance(reading.read_session_bytes("s", content), Result)
            folders.SessionFile("s", ("s.jsonl",)).glance(content, content[at:])

    check()


@given(
    st.lists(
        st.sampled_from(["@[", "]", "](session:", ")", "`", "``", "```", "~~~", "\n", "\\", "%", "%ff", "a", "\ud800"])
    )
)
def test_mention_scanning_never_raises_and_finds_only_what_is_there(pieces):
    assert len(find_mentions("".join(pieces))) <= pieces.count("](session:")


def a_used_chat():
    """It has counts, a refusal, a stated limit, tool results and summaries, so it stores many kinds of row."""
    chat = Chat({S: 2_000, L: 9_000}, known=False)
    for turn in range(16):
        chat.history += [user(marked(turn)), *chat_round([f"c{turn}"], "{}", marked(turn))]
        chat.send(chat.history)
    return chat


def damaged(text, data, module):
    """One value gives way to one of its own type, as damage that still opens does, or to any JSON."""
    stored = json.loads(text)
    names = sorted(set(re.findall(r"^    (\w+): ", inspect.getsource(module), re.MULTILINE)))
    holder, key = data.draw(st.sampled_from(list(places(stored))))
    alike = [other[at] for other, at in places(stored) if type(other[at]) is type(holder[key])]
    numbers = st.sampled_from([0, 1, 7, 10**6, 10**13, -1]) if type(holder[key]) is int else st.nothing()
    holder[key] = data.draw(st.sampled_from(json.loads(json.dumps(alike))) | numbers | json_values(names))
    return json.dumps(stored)


@pytest.mark.parametrize(
    ("name", "kind", "module"), [("ledger", Ledger, ledger_rows), ("summaries", Summaries, summaries)]
)
def test_damage_to_what_a_host_stores_is_refused_or_costs_no_turn(name, kind, module):
    used, results = a_used_chat(), []

    @settings(max_examples=settings().max_examples * 3)
    @given(st.data())
    def check(data):
        opened = kind.from_json(damaged(getattr(used, name).to_json(), data, module)).value_or(None)
        results.append(opened not in (None, getattr(used, name)))
        if opened is not None:
            chat = copy(used)
            setattr(chat, name, opened)
            assert chat.send([*used.history, user("And?")])

    check()
    assert len(results) / 10 < sum(results) < len(results), "damage must often get past the parser, and reach a step"


@pytest.mark.parametrize("text", [VERSION_1, VERSION_2, json.dumps(EVERY_FIELD)], ids=["1", "2", "4"])
def test_damage_to_any_field_of_any_version_of_a_ledger_is_refused_or_is_stored_again(text):
    results = []

    @given(st.data())
    def check(data):
        opened = Ledger.from_json(damaged(text, data, ledger_rows)).value_or(None)
        results.append(opened is not None)
        assert opened is None or Ledger.from_json(opened.to_json()).unwrap() == opened

    check()
    assert 0 < sum(results) < len(results)


def test_damage_to_a_store_s_record_is_passed_over_or_costs_no_turn():
    used, results = a_used_chat(), []
    visit = memory.visit_of(state := begin(used.state.turn, Ledger()), None)
    record = memory.changes_for(used.state, visit, None).writes[visit.own_key]

    @given(st.data())
    def check(data):
        found = memory.find(visit, Summaries(), {visit.own_key: damaged(record, data, memory)}.get)
        results.append(found is not None)
        last, _ = run_on(memory.recalled(state, visit, found), used.answer, used.known, ())
        assert last.served
        assert memory.changes_for(last, visit, found).writes

    check()
    assert 0 < sum(results) < len(results)
