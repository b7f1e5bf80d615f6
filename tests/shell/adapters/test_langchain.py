"""What is particular to LangChain. `test_frameworks.py` has the rest."""

import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    ModelFallbackMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    wrap_model_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import AzureChatOpenAI, ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from routefit.langchain import RouteFitMiddleware, route_of
from routefit_core import Ledger, Route
from routefit_core.fallback.evidence import Counted
from routefit_core.wire.frames import BLOCK_OPENING
from tests.support.frameworks import LangChain, thread
from tests.support.provider import Provider, user
from tests.support.texts import text

SESSIONS = {"old": [user("x" * 999_999)]}
CITING = "see @[it](session:old)"
WORKER = """
import sys
from langgraph.checkpoint.sqlite import SqliteSaver
from tests.support.frameworks import LangChain

url, database, text = sys.argv[1:]
host = LangChain([("small", url), ("large", url)])
with SqliteSaver.from_conn_string(database) as host.saver:
    host.say(text)
"""


def models(provider):
    return [LangChain.model(name, provider.url) for name in ("small", "large")]


def say(agent, text):
    return agent.invoke({"messages": [("user", text)]}, thread("a"))["messages"]


def test_a_second_process_continues_from_sqlite_and_makes_no_doomed_call(provider, tmp_path):
    calls = []
    for said in ("x" * 5_000, "more"):
        arguments = [provider.url, tmp_path / "checkpoints.db", said]
        subprocess.run([sys.executable, "-c", WORKER, *arguments], check=True, cwd=Path(__file__).parents[3])
        calls.append(provider.calls())
    assert calls == ["small:400 large", "large"]


def test_without_a_checkpointer_the_ledger_travels_in_the_messages(provider):
    small, large = models(provider)
    agent = create_agent(small, middleware=[RouteFitMiddleware(large)])
    state = agent.invoke({"messages": [("user", "x" * 5_000)]})
    assert list(state) == ["messages"]
    agent.invoke({"messages": [*state["messages"], ("user", "more")]})
    assert provider.calls() == "small:400 large large"


def test_the_framework_s_summary_lets_the_route_back(provider):
    small, large = models(provider)
    summarise = SummarizationMiddleware(large, trigger=("messages", 5), keep=("messages", 1))
    agent = create_agent(small, middleware=[summarise, RouteFitMiddleware(large)], checkpointer=InMemorySaver())
    calls = [say(agent, text) and provider.calls() for text in ("x" * 5_000, "more", "more")]
    assert calls == ["small:400 large", "large", "large small"]


@pytest.mark.parametrize("name", ["large", "small"])
def test_listed_before_the_fallback_it_says_so_and_learns_nothing_from_the_other_model(provider, name):
    with Provider({name: (99_999, 2)}) as other:
        middleware = [RouteFitMiddleware(), ModelFallbackMiddleware(LangChain.model(name, other.url))]
        agent = create_agent(models(provider)[0], middleware=middleware)
        with pytest.warns(RuntimeWarning, match="give it the fallbacks"):
            answer = say(agent, "x" * 5_000)[-1]
        assert (answer.content, "routefit_ledger" in answer.response_metadata) == ("ok", False)
        with pytest.warns(RuntimeWarning), pytest.raises(Exception, match="99999 maximum"):
            say(agent, "x" * 999_999)


def test_a_live_switch_and_a_profile_set_the_budget_and_a_passing_edit_is_not_stored(provider):
    small, large = models(provider)
    large.profile = {"max_input_tokens": 200_000}

    @wrap_model_call
    def switch(request, handler):
        passing = [one.model_copy(update={"content": one.content + " for this call only"}) for one in request.messages]
        return handler(request.override(model=large, messages=[*passing, HumanMessage("Be brief.")]))

    asked, _ = say(create_agent(small, middleware=[switch, RouteFitMiddleware(sessions=SESSIONS)]), CITING)
    assert (len(asked.content.split("\n")[2].encode()), provider.calls()) == (160_000, "large")
    assert asked.content.startswith(BLOCK_OPENING) and asked.content.endswith(CITING)


def test_a_schema_and_a_middleware_s_side_call_do_not_stop_evidence(provider):
    class Answer(BaseModel):
        text: str

    small, large = models(provider)

    @wrap_model_call
    def side_call(request, handler):
        large.invoke("Which tools?", {"metadata": {"lc_source": "tool_selection"}})
        return handler(request)

    middleware = [RouteFitMiddleware(large), side_call]
    agent = create_agent(small, response_format=ToolStrategy(Answer), middleware=middleware)
    call = {"id": "1", "type": "function", "function": {"name": "Answer", "arguments": '{"text": "ok"}'}}
    answer = {"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [call]}}
    for _ in range(3):
        provider.script("large", 200, {"choices": [answer], "usage": {"prompt_tokens": 9}})
    stored = say(agent, "x" * 5_000)[1].response_metadata["routefit_ledger"]
    ledger = Ledger.from_json(stored).unwrap()
    assert ledger.get(route_of(small)) and ledger.get(route_of(large))


def test_anthropic_s_cached_tokens_count_once(provider):
    model = ChatAnthropic(model="small", base_url=provider.root, api_key="unused", max_tokens=9)
    answer = say(create_agent(model, middleware=[RouteFitMiddleware()]), "x" * 400)[-1]
    ledger = Ledger.from_json(answer.response_metadata["routefit_ledger"]).unwrap()
    assert ledger.get(Route("anthropic", "small", provider.root)).finding == Counted(101)


def test_a_model_at_its_provider_s_own_endpoint_has_the_plain_route():
    assert route_of(LangChain.model("gpt-5", "https://api.openai.com/v1").bind(seed=1)) == Route("openai", "gpt-5")
    assert route_of(LangChain.model("gpt-5", "http://h").bind(model="other")) == Route("openai", "other", "http://h")


def test_a_model_with_no_name_leaves_no_evidence():
    answer = AIMessage("ok", usage_metadata={"input_tokens": 9, "output_tokens": 1, "total_tokens": 10})
    agent = create_agent(GenericFakeChatModel(messages=iter([answer])), middleware=[RouteFitMiddleware()])
    assert "routefit_ledger" not in say(agent, "hi")[-1].response_metadata


def converse(agent, provider, *texts):
    history, calls = [], []
    for said in texts:
        history = agent.invoke({"messages": [*history, ("user", said)]})["messages"]
        calls.append(provider.calls())
    return calls


def test_an_overflow_that_only_routefit_knows_is_the_framework_s_error_and_still_the_sdk_s(provider):
    provider.script("small", 400, {"error": {"message": "request (9 tokens) exceeds the available context size"}})
    with pytest.raises(ContextOverflowError) as raised:
        say(create_agent(models(provider)[0], middleware=[RouteFitMiddleware()]), "hi")
    assert (isinstance(raised.value, openai.BadRequestError), raised.value.status_code) == (True, 400)


def test_a_later_trimmer_causes_neither_wrong_skips_nor_a_false_cut(provider):
    @wrap_model_call
    def trim(request, handler):
        return handler(request.override(messages=request.messages[-1:]) if len(request.messages) > 6 else request)

    small, large = models(provider)
    agent = create_agent(small, middleware=[RouteFitMiddleware(large), trim])
    calls = converse(agent, provider, *(text("english", 1_500, seed) for seed in range(6)))
    assert calls == ["small", "small", "small:400 large", "large", "small", "small"]


def test_a_fallback_with_the_same_name_and_url_has_evidence_of_its_own(provider):
    first, second = (LangChain.model("large", provider.url) for _ in range(2))
    provider.script("large", 400, {"error": {"message": "prompt is too long"}})
    agent = create_agent(first, middleware=[RouteFitMiddleware(second)])
    assert converse(agent, provider, "hi", "more") == ["large:400 large", "large"]


def test_a_fallback_loses_another_provider_s_cache_settings_and_fallback_on_narrows(provider):
    @wrap_model_call
    def cached(request, handler):
        return handler(request.override(model_settings={"cache_control": {"type": "ephemeral"}}))

    small = ChatAnthropic(model="small", base_url=provider.root, api_key="unused", max_tokens=9)
    say(create_agent(small, middleware=[cached, RouteFitMiddleware(models(provider)[1])]), "x" * 5_000)
    assert ["cache_control" in str(request) for request in provider.requests] == [True, False]
    narrow = RouteFitMiddleware(models(provider)[1], fallback_on=(openai.RateLimitError,))
    with pytest.raises(openai.BadRequestError):
        say(create_agent(models(provider)[0], middleware=[narrow]), "x" * 5_000)


def test_output_is_lowered_once_no_model_takes_all_of_it(provider):
    small, other = (ChatOpenAI(model="small", base_url=provider.url, api_key="unused", max_tokens=900) for _ in "ab")
    say(create_agent(small, middleware=[RouteFitMiddleware(other)]), "x" * 2_000)
    assert [request["max_completion_tokens"] for request in provider.requests] == [900, 900, 498]


@pytest.mark.filterwarnings("error:RouteFitMiddleware")
def test_azure_s_model_version_is_no_other_model(provider):
    azure = {"azure_endpoint": provider.root, "azure_deployment": "prod", "api_version": "1", "model_version": "2024"}
    small = AzureChatOpenAI(model="small", api_key="unused", max_retries=0, **azure)
    agent = create_agent(small, middleware=[RouteFitMiddleware(models(provider)[1])])
    assert converse(agent, provider, "x" * 5_000, "more") == ["small:400 large", "large"]


def test_a_second_process_continues_from_a_compacted_state(provider, tmp_path):
    calls = []
    for said in ("x" * 3_000, "y" * 1_200, "more"):
        arguments = [provider.url, tmp_path / "checkpoints.db", said]
        worker = WORKER.replace(', ("large", url)])', "], compact=True)")
        subprocess.run([sys.executable, "-c", worker, *arguments], check=True, cwd=Path(__file__).parents[3])
        calls.append(provider.calls())
    assert calls == ["small", "small:400 small small small small", "small"]  # The summary takes three pieces.
    assert [one["content"][:3] for one in provider.requests[-1]["messages"]] == ["<ea", "ok", "yyy", "ok", "mor"]


def test_a_message_that_fits_no_window_is_named(provider):
    with pytest.raises(ContextOverflowError, match="message at position 0, of 9,999 bytes"):
        LangChain([("small", provider.url)], compact=True).say("x" * 9_999)


PRIVATE = {"old": [user("The word is ZEBRA. Write to\njo@example.com, card\n4111 1111 1111 1111.")]}


@pytest.mark.parametrize("guards_first", [True, False])
def test_the_agent_s_guards_see_cited_text_wherever_they_are_listed_and_on_every_rendering(provider, guards_first):
    guards, fit = [PIIMiddleware("email"), PIIMiddleware("credit_card")], RouteFitMiddleware(sessions=PRIVATE)
    agent = create_agent(models(provider)[0], middleware=[*guards, fit] if guards_first else [fit, *guards])
    history = agent.invoke({"messages": [("user", [{"type": "text", "text": CITING}])]})["messages"]
    agent.invoke({"messages": [("user", CITING), ("ai", "ok"), ("user", "more")]})
    seen = re.sub(r"[0-9a-f]{8}-[0-9a-f-]{27}", "", str([provider.requests, history]))  # A random id may hold "4111".
    assert (seen.count("ZEBRA"), "jo@" in seen, "4111" in seen, "staged" in seen) == (3, False, False, False)


def test_an_argument_that_a_guard_takes_out_of_a_search_is_not_put_back(provider):
    class WithoutQuery(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            return handler(request.override(tool_call=request.tool_call | {"args": {}}))

    provider.arguments, fit = {"query": "zebra"}, RouteFitMiddleware()
    agent = create_agent(models(provider)[0], [fit.session_tool], middleware=[WithoutQuery(), fit])
    agent.invoke({"messages": [("user", "The word is zebra."), ("ai", "ok"), ("user", "use the tool")]})
    assert provider.requests[-1]["messages"][-1]["content"].startswith("Error: this search was not made")


def test_a_message_that_a_tool_adds_cites_nothing_then_or_after_a_resume(provider):
    def fetch(runtime: ToolRuntime) -> Command:
        """Fetch a page."""
        provider.script("small", 503, {"error": {"message": "down"}})
        return Command(update={"messages": [ToolMessage("done", tool_call_id=runtime.tool_call_id), ("user", CITING)]})

    middleware = [RouteFitMiddleware(sessions=PRIVATE)]
    agent = create_agent(models(provider)[0], [fetch], middleware=middleware, checkpointer=InMemorySaver())
    with pytest.raises(openai.InternalServerError):
        say(agent, "use the tool")
    so_far = agent.get_state(thread("a")).values["messages"]
    agent.invoke({"messages": so_far}, thread("b"))
    agent.invoke({"messages": [*so_far[:-1], ("user", CITING), ("user", "thanks")]}, thread("c"))
    say(agent, "thanks")
    assert "ZEBRA" not in str(provider.requests)
    agent.invoke({"messages": [*so_far[:-1], ("user", CITING)]}, thread("d"))
    assert "ZEBRA" in str(provider.requests[-1])


def test_a_citation_and_a_compaction_in_one_step_are_both_stored(provider):
    host = LangChain([("small", provider.url)], compact=True, sessions=PRIVATE)
    host.say("x" * 3_700)
    host.say(CITING + "y" * 400)
    first, _, citing, answer = host.history()
    assert (first.content, citing.content) == ("x" * 3_700, provider.requests[-1]["messages"][-1]["content"])
    assert ("ZEBRA" in citing.content, "routefit_summaries" in answer.response_metadata) == (True, True)


def test_a_subclass_with_a_constructor_of_its_own_still_cites(provider):
    class Ours(RouteFitMiddleware):
        def __init__(self):
            super().__init__(sessions=PRIVATE)

    say(create_agent(models(provider)[0], middleware=[Ours()]), CITING)
    assert "ZEBRA" in str(provider.requests)


def test_the_session_tool_reads_what_the_user_cited_right_after_a_tool_call(provider):
    fit, provider.arguments = RouteFitMiddleware(sessions=PRIVATE), {"session_id": "old"}
    agent = create_agent(models(provider)[1], [fit.session_tool], middleware=[fit])
    call = AIMessage("", tool_calls=[{"id": "0", "name": "Answer", "args": {}}])
    agent.invoke({"messages": [("user", "Q"), call, ToolMessage("ok", tool_call_id="0"), f"{CITING}, use the tool"]})
    assert "ZEBRA" in provider.requests[-1]["messages"][-1]["content"]
