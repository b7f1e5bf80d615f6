"""Conversations go on after a failed turn, and citations survive what hosts and guards do to them."""

from dataclasses import replace

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import OpenAI
from pydantic_ai import Agent, capture_run_messages
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from routefit import Router, openai_chat
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import MessageTooLong, Route
from tests.support.provider import assistant, user

SESSIONS = {"a": [user("The pin is ZEBRA.")]}
CITING = "See @[it](session:a)."


def conversation(provider, **options):
    provider.models = {"m": (4_000, 4)}
    send = openai_chat(OpenAI(base_url=provider.url, api_key="unused"))
    return Router({Route("local", "m"): send}, **options).conversation(sessions=SESSIONS)


def guarded(provider, guard):
    provider.models = {"m": (4_000, 4)}
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=provider.url, api_key="unused"))
    return Agent(model, capabilities=[ProcessHistory(guard), RouteFit(sessions=SESSIONS)])


def tool_round(name):
    call = {"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": name, "content": "r"}]


@pytest.mark.parametrize("before", [[], [user("Hi."), assistant()]])
def test_a_paste_that_fits_no_window_costs_one_turn_even_if_the_host_keeps_it(provider, before):
    chat, messages = conversation(provider, compact=True), [*before, user("Paste me. " * 3_000)]
    assert isinstance(chat.send({"messages": messages}).failure(), MessageTooLong)
    for said in ("Sorry, hello.", "And again."):
        served = chat.send({"messages": (messages := [*messages, user(said)])}).unwrap()
        assert (served.history, served.truncated) == (messages, False)
        assert served.request["messages"][-1]["content"].endswith(said)
        messages = [*messages, assistant()]


def test_a_mistyped_mention_costs_one_turn_even_if_the_host_keeps_it(provider):
    chat, messages = conversation(provider), [user("See @[it](session:typo).")]
    assert "no session 'typo'" in str(chat.send({"messages": messages}).failure())
    assert "ZEBRA" in str(chat.send({"messages": [*messages, user(CITING)]}).unwrap().request)


def test_a_citation_straight_after_a_tool_s_result_lasts_in_the_router(provider):
    chat = conversation(provider)
    request = {"messages": [user("Go."), *tool_round("1"), user(CITING), *tool_round("2")]}
    assert "ZEBRA" in str(chat.send(request).unwrap().request)
    assert "ZEBRA" in chat.run_session_tool(request, {"session_id": "a"})


def test_the_session_tool_reads_what_the_host_cited_by_id(provider):
    chat, request = conversation(provider), {"messages": [user("Which pin?")]}
    assert "has not cited" in chat.run_session_tool(request, {"session_id": "a"})
    chat.send(request, cite=["a"]).unwrap()
    assert "ZEBRA" in chat.run_session_tool(request, {"session_id": "a"})


def test_the_history_of_a_bare_input_is_a_list_that_responses_takes():
    served = Router({Route("a", "m"): lambda *_: {}}).conversation().send({"input": "Hi."}).unwrap()
    assert (served.request["input"], served.history) == ("Hi.", [user("Hi.")])


def test_a_guard_that_fences_the_input_drops_no_citation(provider):
    def fence(messages):
        return [
            replace(one, parts=[replace(p, content=f"```\n{p.content}\n```") for p in one.parts]) for one in messages
        ]

    run = guarded(provider, fence).run_sync(CITING)
    assert "ZEBRA" in str(provider.requests[-1])
    assert "<referenced-sessions" in run.all_messages()[0].parts[0].content


def test_a_guard_that_raises_costs_one_turn_even_if_the_host_keeps_the_messages(provider):
    def block(messages):
        if "ZEBRA" in str(messages):
            raise PermissionError
        return messages

    agent = guarded(provider, block)
    with capture_run_messages() as kept, pytest.raises(PermissionError):
        agent.run_sync(CITING)
    assert agent.run_sync("Never mind.", message_history=kept).output == "ok"


def test_a_model_that_is_its_own_fallback_is_retried(provider):
    provider.models, failures = {"m": (4_000, 4)}, [ConnectionError()]

    class Flaky(ChatOpenAI):
        def _generate(self, *arguments, **options):
            if failures:
                raise failures.pop()
            return super()._generate(*arguments, **options)

    model = Flaky(model="m", base_url=provider.url, api_key="unused")
    agent = create_agent(model, middleware=[RouteFitMiddleware(model)])
    assert agent.invoke({"messages": [("user", "Hi.")]})["messages"][-1].content == "ok"
