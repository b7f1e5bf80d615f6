"""Both frameworks in hosts that forget, tidy and hang up (ADR 0030)."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ClearToolUsesEdit, ContextEditingMiddleware
from langchain_core.messages import convert_to_openai_messages
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent
from pydantic_ai.capabilities import Instrumentation, ModelFallback
from pydantic_ai.models.instrumented import InstrumentationSettings

from routefit import outcome_of
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import CompactionPolicy
from tests.support.frameworks import MODES, LangChain, PydanticAI, thread
from tests.support.provider import asks_for_summary, characters, user

EARLY = CompactionPolicy(at_tokens=1_000)
TURNS = [f"turn {turn} {'x' * 500} use the tool" for turn in range(12)]


def fetch() -> str:
    """Fetch a page."""
    return "y" * 700


def summaries(provider):
    asked = sum(map(asks_for_summary, provider.requests))
    provider.requests.clear()
    return asked


def pydantic_agent(provider, *capabilities):
    model = PydanticAI.model("medium", provider.url)
    return Agent(model, tools=[fetch], capabilities=[RouteFit(compact=EARLY), *capabilities])


@pytest.mark.parametrize(("module", "name"), [("vercel_ai", "VercelAIAdapter"), ("ag_ui", "AGUIAdapter")])
@pytest.mark.parametrize("conversation_id", [None, "chat-1"])
def test_a_front_end_that_holds_the_history_pays_for_no_more_summaries(module, name, conversation_id, provider):
    adapter = getattr(pytest.importorskip(f"pydantic_ai.ui.{module}"), name)

    def through_the_browser(history):
        for message in history:
            message.metadata = None
        return adapter.load_messages(adapter.dump_messages(history))

    def play(keep):
        agent, history = pydantic_agent(provider), []
        for said in TURNS:
            history = agent.run_sync(
                said, message_history=keep(history), conversation_id=conversation_id
            ).all_messages()
        return summaries(provider)

    assert 1 < play(through_the_browser) <= play(list)


def play_in_langchain(provider, keep=list, before=(), after=()):
    middleware = [*before, RouteFitMiddleware(compact=EARLY), *after]
    agent, history = create_agent(LangChain.model("medium", provider.url), [fetch], middleware=middleware), []
    for said in TURNS:
        history = agent.invoke({"messages": [*keep(history), user(said)]})["messages"]
    assert max(characters(request["messages"]) for request in provider.requests) < 6_000
    return summaries(provider)


def test_a_langchain_host_that_keeps_only_roles_and_text_pays_for_no_more_summaries(provider):
    assert 1 < play_in_langchain(provider, convert_to_openai_messages) <= play_in_langchain(provider)


@pytest.mark.parametrize("place", ["before", "after"])
def test_at_tokens_works_beside_langchain_s_context_editing(place, provider):
    clearing = ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=1, keep=1)])
    assert 1 <= play_in_langchain(provider, **{place: [clearing]}) <= play_in_langchain(provider)


@pytest.mark.parametrize("framework", [PydanticAI, LangChain])
@pytest.mark.parametrize("mode", MODES)
def test_a_summary_that_an_edit_voided_leaves_the_stored_messages(framework, mode, provider):
    host = framework([("medium", provider.url)], mode, tools=[fetch], compact=EARLY)
    for said in TURNS[:8]:
        host.say(said)
    assert host.saved().count("SUMMARY") > 1
    host.rewrite_first("Withdrawn.")
    host.say("Go on.")
    assert ("SUMMARY" in host.saved(), len(host.history())) == (False, 34)


@pytest.mark.parametrize("framework", ["pydantic-ai", "langchain"])
def test_a_host_that_never_waits_for_a_summary_goes_on_with_its_fallback(framework, provider):
    if framework == "langchain":
        small, large = (LangChain.model(name, provider.url) for name in ("small", "large"))
        agent = create_agent(small, middleware=[RouteFitMiddleware(large, compact=True)])
    else:
        small, large = (PydanticAI.model(name, provider.url) for name in ("small", "large"))
        agent = Agent(small, capabilities=[ModelFallback(large), RouteFit(compact=True)])

    async def turn(history, said):
        if framework == "langchain":
            return (await agent.ainvoke({"messages": [*history, user(said)]}))["messages"]
        return (await agent.run(said, message_history=list(history))).all_messages()

    async def talk():
        history, outcomes, loop = [], "", asyncio.get_running_loop()
        for number in range(24):
            task = asyncio.create_task(turn(history, f"{number} {'x' * 500}"))
            provider.on_request = lambda sent, task=task: (
                asks_for_summary(sent) and loop.call_soon_threadsafe(task.cancel)
            )
            await asyncio.wait([task])
            outcomes += "X" if task.cancelled() else "."
            history = history if task.cancelled() else task.result()
        return outcomes

    assert asyncio.run(talk()).strip(".") == "X..X....X"


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_summary_call_shows_in_pydantic_ai_s_traces_and_in_the_outcome(is_stream, provider):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    tracer, spans = TracerProvider(), InMemorySpanExporter()
    tracer.add_span_processor(SimpleSpanProcessor(spans))
    agent, history = pydantic_agent(provider, Instrumentation(InstrumentationSettings(tracer_provider=tracer))), []

    async def read(_ctx, events):
        async for _ in events:
            pass

    for said in TURNS[:6]:
        history = agent.run_sync(
            said, message_history=history, event_stream_handler=read if is_stream else None
        ).all_messages()
    billed = [(asks_for_summary(one), characters(one["messages"]) // 4 + 1) for one in provider.requests]
    traced = [one.attributes["gen_ai.usage.input_tokens"] for one in spans.get_finished_spans() if "chat" in one.name]
    assert traced == [tokens for _, tokens in billed]
    costs = [call.reading.tokens for one in history[1::2] for call in outcome_of(one).summary_calls]
    assert costs == [tokens for is_summary, tokens in billed if is_summary] != []


def test_in_deepagents_routefit_takes_the_place_of_the_summariser_for_subagents_too(provider):
    deepagents = pytest.importorskip("deepagents")

    class Compaction(RouteFitMiddleware):
        name = "SummarizationMiddleware"

    model = LangChain.model("medium", provider.url).model_copy(update={"profile": {"max_input_tokens": 30_000}})
    fit = Compaction(compact=True)
    agent = deepagents.create_deep_agent(model, [fit.session_tool], middleware=[fit], checkpointer=InMemorySaver())
    for said in ["Hello.", "Never touch vendor/.", *(f"{turn} {'x' * 9_000}" for turn in range(16))]:
        agent.invoke({"messages": [user(said)]}, thread("a"))
    assert "User: Never touch vendor/." in str(provider.requests[-1])
    assert "Context Extraction" not in str(provider.requests)

    task = {"name": "task", "arguments": '{"description": "Look.", "subagent_type": "general-purpose"}'}
    provider.script_call("medium", task)
    events = agent.stream({"messages": [user("Delegate.")]}, thread("a"), stream_mode="values", subgraphs=True)
    answers = [state["messages"][-1] for inside, state in events if inside]
    assert outcome_of(answers[-1]).route.model == "medium"
