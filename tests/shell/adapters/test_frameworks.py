"""What both adapters promise, shown with the real frameworks over loopback."""

import asyncio
import json
import subprocess
import sys

import pytest

from routefit import Router, openai_chat, outcome_of
from routefit_core import BadInput, BudgetPolicy, Capacity, Outcome, Route, read_session
from routefit_core.wire.frames import BLOCK_OPENING
from tests.support.frameworks import FRAMEWORKS, MODES, SEEING_THE_CHAIN, LangChainAfterFallback
from tests.support.provider import LARGE, Provider, assistant, chunk, user
from tests.support.texts import text

every_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
seeing_the_chain = pytest.mark.parametrize("framework", SEEING_THE_CHAIN)
every_mode = pytest.mark.parametrize("mode", MODES)
SESSIONS = {"old": [(user, assistant)[n % 2](f"note {n} " + "x" * 500) for n in range(2_000)]}
CITING = "see @[the notes](session:old)"


def chain(provider, *names):
    return [(name, provider.url) for name in names or ("small", "large")]


def declared(framework, provider):
    models = {name: framework.model(name, provider.url) for name in provider.models}
    return {framework.route_of(model): Capacity(provider.models[name][0]) for name, model in models.items()}


def calls_of(host, provider, *texts):
    return [host.say(text) and provider.calls() for text in texts]


def block_bytes(request):
    return len(request["messages"][0]["content"].split("\n")[2].encode())


@seeing_the_chain
@every_mode
def test_an_overflow_costs_one_call_and_trimming_lets_the_route_back(framework, mode, provider):
    host = framework(chain(provider), mode)
    assert calls_of(host, provider, "x" * 5_000, "more", "more") == ["small:400 large", "large", "large"]
    assert host.say("hello", "another") == "ok"
    assert provider.calls() == "small"
    host.trim(2)
    assert calls_of(host, provider, "more") == ["small"]
    assert "routefit_ledger" in host.saved()
    assert "routefit" not in json.dumps(provider.requests)


@seeing_the_chain
@every_mode
def test_a_route_is_skipped_on_its_own_reading_and_never_on_another_s(framework, mode, provider):
    host = framework(chain(provider), mode, capacity=declared(framework, provider))
    provider.script("small", 429, {"error": {"message": "Too many tokens, please wait."}})
    calls = calls_of(host, provider, "x" * 3_000, "x" * 850, "more")
    assert calls == ["small:429 large", "small", "large"]


@seeing_the_chain
@every_mode
def test_references_are_fitted_to_the_model_that_is_called_and_kept_as_served(framework, mode, provider):
    host = framework(
        chain(provider, "medium", "large"), mode, sessions=SESSIONS, capacity=declared(framework, provider)
    )
    provider.script("medium", 503, {"error": {"message": "down"}})
    assert host.say(CITING) == "ok"
    assert [round(block_bytes(request), -2) for request in provider.requests] == [65_500, 400_000]
    served = provider.requests[-1]["messages"][0]
    assert served["content"].endswith(CITING)
    provider.calls()
    assert calls_of(host, provider, "and then?", "more") == ["medium:400 large", "large"]
    assert provider.requests[-1]["messages"][0] == served
    assert json.dumps(provider.requests[-1]).count(BLOCK_OPENING) == 1


@every_mode
def test_after_langchain_s_own_fallback_it_makes_the_calls_that_are_made_without_it(mode, provider):
    def fetch() -> str:
        """Fetch a page."""
        return "x" * 5_000

    def requests(fit):
        host = LangChainAfterFallback(chain(provider), mode, tools=[fetch], fit=fit)
        assert calls_of(host, provider, "use the tool", "more") == ["small small:400 large", "small:400 large"]
        sent, provider.requests = provider.requests, []
        return sent

    assert requests(fit=True) == requests(fit=False)


@every_mode
def test_after_langchain_s_own_fallback_references_are_still_fitted_to_each_model(mode, provider):
    capacity = declared(LangChainAfterFallback, provider)
    host = LangChainAfterFallback(chain(provider, "medium", "large"), mode, sessions=SESSIONS, capacity=capacity)
    provider.script("medium", 503, {"error": {"message": "down"}})
    assert calls_of(host, provider, CITING, "more") == ["medium:503 large", "medium:400 large"]
    assert [round(block_bytes(request), -2) for request in provider.requests] == [65_500, *[400_000] * 3]
    assert host.saved().count(BLOCK_OPENING) == 1


@every_framework
@every_mode
def test_a_lone_small_model_serves_a_large_reference_by_default(framework, mode, provider):
    host = framework(chain(provider, "small"), mode, sessions=SESSIONS)
    assert calls_of(host, provider, CITING) == ["small:400 small"]
    assert host.saved().count(BLOCK_OPENING) == 1


@seeing_the_chain
@every_mode
def test_a_tool_loop_learns_mid_turn_and_never_expands_a_tool_s_mention(framework, mode, provider):
    def fetch() -> str:
        """Fetch a page."""
        return CITING + "x" * 5_000

    host = framework(chain(provider), mode, tools=[fetch], sessions=SESSIONS)
    calls = calls_of(host, provider, "use the tool", "thanks", "use the tool")
    assert calls == ["small small:400 large", "large", "large large"]
    assert BLOCK_OPENING not in json.dumps(provider.requests)


@seeing_the_chain
def test_a_tool_loop_keeps_its_one_rendering_and_reads_the_source_once(framework, provider):
    def fetch() -> str:
        """Fetch a page."""
        return "a page"

    reads = []

    def sessions(session_id):
        reads.append(session_id)
        return SESSIONS[session_id]

    host = framework(chain(provider), tools=[fetch], sessions=sessions, budget=BudgetPolicy(max_bytes=5_000))
    assert calls_of(host, provider, f"{CITING} and use the tool") == ["small:400 large large"]
    assert [json.dumps(request).count(BLOCK_OPENING) for request in provider.requests] == [1, 1, 1]
    assert reads == ["old"]


@seeing_the_chain
def test_two_servers_with_one_model_name_share_no_evidence(framework, provider):
    with Provider({"small": (100_000, 4)}) as roomy:
        host = framework([("small", provider.url), ("small", roomy.url)])
        assert calls_of(host, provider, "x" * 5_000, "more") == ["small:400", ""]
        assert roomy.calls() == "small small"


@seeing_the_chain
def test_concurrent_runs_of_one_agent_stay_apart(framework, provider):
    host = framework(chain(provider), "async")

    async def converse(agent, name, size):
        for said in (name.ljust(size, "x"), "more", "more"):
            await host.asay(agent, said, name)

    async def together():
        agent = host.agent()
        await asyncio.gather(*(converse(agent, f"c{n}", 5_000 if n % 2 else 10) for n in range(8)))

    asyncio.run(together())
    for n in range(8):
        models = [one["model"] for one in provider.requests if one["messages"][0]["content"].startswith(f"c{n}")]
        assert models == (["small", "large", "large", "large"] if n % 2 else ["small"] * 3)


@every_framework
def test_the_framework_s_own_history_reads_as_a_session(framework, provider):
    def fetch() -> str:
        """Fetch a page."""
        return "tool output"

    host = framework(chain(provider, "large"), tools=[fetch], sessions=SESSIONS)
    host.say(f"{CITING} and use the tool")
    for stored in (host.history(), json.loads(host.saved())):
        said = [(message.role, message.text) for message in read_session("a", stored).unwrap().messages]
        assert said == [("user", f"{CITING} and use the tool"), ("assistant", "ok")]


@every_framework
@every_mode
def test_a_nearly_full_lone_model_is_still_asked(framework, mode, provider):
    host = framework(chain(provider, "small"), mode, capacity=declared(framework, provider))
    assert calls_of(host, provider, "x" * 3_900, "more") == ["small", "small"]


@seeing_the_chain
@every_mode
def test_a_model_that_was_put_off_is_asked_when_the_others_fail(framework, mode, provider):
    host = framework(chain(provider), mode)
    host.say("x" * 5_000)
    provider.models["small"] = (9_000, 4)
    provider.script("large", 503, {"error": {"message": "down"}})
    assert calls_of(host, provider, "more", "more") == ["small:400 large large:503 small", "small"]


@seeing_the_chain
def test_a_cut_answer_falls_back_and_is_returned_only_when_nothing_else_serves(framework, provider):
    provider.cutting.add("small")
    host, said = framework(chain(provider)), [text("english", 1_500, seed) for seed in range(5)]
    assert calls_of(host, provider, *said[:4]) == ["small", "small", "small large", "large"]
    assert outcome_of(host.history()[-1]) == Outcome(
        Route("openai", "large"), (Route("openai", "small"),), 3_004, None, False, False, False, 0
    )
    provider.script("large", 503, {"error": {"message": "down"}})
    assert calls_of(host, provider, said[4]) == ["large:503 small"]
    assert outcome_of(host.history()[-1]).truncated
    assert provider.root not in str(
        getattr(host.history()[-1], "metadata", None) or host.history()[-1].response_metadata
    )


@seeing_the_chain
def test_a_stream_that_is_empty_for_want_of_room_falls_back_within_its_step(framework, provider):
    host = framework(chain(provider), "stream")
    usage = {"prompt_tokens": 9, "completion_tokens": 0, "total_tokens": 9}
    provider.script("small", 200, [chunk(assistant("")), chunk({}, "length", usage=usage)])
    assert host.say("hello") == "ok"
    assert provider.calls() == "small large"
    assert len(host.history()) == 2, "no empty answer is stored, and no retry is spent on it"


@every_framework
@every_mode
def test_a_count_that_is_repeated_on_every_chunk_is_never_added_up(framework, mode, provider):
    usage = {"prompt_tokens": 300, "completion_tokens": 1, "total_tokens": 301}
    host = framework(chain(provider), mode)
    if mode == "stream":
        deltas = [(assistant(""), None), (assistant("o"), None), (assistant("k"), None), ({}, "stop")]
        provider.script("small", 200, [chunk(*delta, usage=usage) for delta in deltas])
    host.say("hello")
    assert outcome_of(host.history()[-1]).prompt_tokens == (None if mode == "stream" else 2)


@every_framework
def test_each_run_can_have_its_own_source(framework, provider):
    def sessions_for(context):
        return {"old": [user(f"for {getattr(context, 'prompt', None) or context.execution_info.thread_id}")]}

    framework(chain(provider), sessions_for=sessions_for).say(CITING, CITING)
    assert f'"text":"for {CITING}"' in provider.requests[0]["messages"][0]["content"]


@every_framework
def test_a_mistyped_citation_does_not_block_the_conversation(framework, provider):
    host = framework(chain(provider, "large"), sessions=SESSIONS)
    with pytest.raises(BadInput):
        host.say("see @[it](session:typo)")
    assert host.say(CITING) == host.say("thanks") == "ok"
    assert [json.dumps(request).count(BLOCK_OPENING) for request in provider.requests] == [1, 1]


@every_framework
def test_a_model_s_name_gives_its_route(framework, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert framework.route_of("openai:gpt-5") == Route("openai", "gpt-5")


@every_framework
def test_an_unknown_session_is_an_error_and_nothing_is_sent(framework, provider):
    with pytest.raises(BadInput, match="there is no session 'old'"):
        framework(chain(provider), sessions={}).say(CITING)
    assert provider.calls() == ""


@every_framework
def test_a_well_known_name_on_a_local_server_does_not_get_the_well_known_window(framework, provider):
    provider.models["gpt-4o"] = (500_000, 4)
    framework(chain(provider, "gpt-4o"), sessions=SESSIONS).say(CITING)
    assert round(block_bytes(provider.requests[0]), -2) == 65_500


@pytest.mark.parametrize(("module", "extra"), [("pydantic_ai", "pydantic-ai"), ("langchain", "langchain")])
def test_importing_an_adapter_without_its_extra_says_what_to_install(module, extra):
    code = f"import sys; sys.modules[{module!r}] = None; import routefit.{module}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"routefit[{extra}]" in error.splitlines()[-1]


@every_framework
@every_mode
def test_a_front_end_that_resends_what_was_typed_gets_the_same_block_each_time(framework, mode, provider):
    sessions = {"old": SESSIONS["old"][:]}
    host = framework(chain(provider, "large"), mode, sessions=sessions)
    host.say(CITING)
    for _ in range(2):
        host.rewrite_first(CITING)
        host.say("and then?")
    first, *later = (request["messages"][0] for request in provider.requests)
    assert (later, json.dumps(provider.requests[-1]).count(BLOCK_OPENING)) == ([first, first], 1)
    sessions.clear()
    host.rewrite_first(CITING)
    assert (host.say("more"), "staged" in host.saved() + json.dumps(provider.requests)) == ("ok", False)


@every_framework
def test_an_adapter_renders_the_router_s_block(framework, provider):
    sessions = {"old": {"title": "T", "cwd": "/w", "messages": [user("sum") | {"checkpoint": True}, *SESSIONS["old"]]}}
    framework(chain(provider, "large"), sessions=sessions).say(CITING)
    Router({LARGE: openai_chat(provider.openai())}).conversation(sessions=sessions).send({"messages": [user(CITING)]})
    assert provider.requests[0]["messages"] == provider.requests[1]["messages"]


@every_framework
@every_mode
def test_the_session_tool_reaches_what_was_left_out_of_a_cited_session_only(framework, mode, provider):
    sessions = SESSIONS | {"private": [user("a secret")]}
    host = framework(chain(provider, "large"), mode, sessions=sessions, lists_session_tool=True)
    for session_id, said in (("old", CITING), ("private", "and the other?")):
        provider.arguments = {"session_id": session_id, "query": "note 1234"}
        host.say(f"{said} use the tool")
    found, refused = (one["content"] for one in provider.requests[-1]["messages"] if one["role"] == "tool")
    assert "[1235] user: note 1234 " in found and "note 1234" not in provider.requests[0]["messages"][0]["content"]
    assert refused == "Error: the user has not cited session 'private'. Omit session_id for this one."


@pytest.mark.parametrize("kind", SEEING_THE_CHAIN)
def test_a_stream_is_not_sent_to_a_model_whose_declared_window_it_cannot_fit(kind, provider):
    provider.cutting.add("small")
    known = {kind.route_of(kind.model("small", provider.url)): Capacity(1_000)}
    host = kind([("small", provider.url), ("large", provider.url)], "stream", capacity=known)
    assert (host.say("word " * 2_000), provider.calls()) == ("ok", "large")
