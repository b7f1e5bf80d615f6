"""What the frameworks really save, as objects and as JSON."""

import json

from agents import Agent as OpenAIAgent
from agents import Runner, function_tool
from agents.models.openai_chatcompletions import OpenAIChatCompletionsModel
from agents.run import RunConfig
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    messages_to_dict,
)
from langgraph.checkpoint.memory import InMemorySaver
from openai import AsyncOpenAI
from pydantic_ai import Agent, RunContext, ToolReturn
from pydantic_ai.messages import CompactionPart, ModelMessagesTypeAdapter, ModelRequest, ModelResponse, TextPart
from pydantic_ai.models.test import TestModel as ScriptedModel

from routefit_core import Message, read_session


def texts(stored):
    return [message.text for message in read_session("s", stored).unwrap().messages]


def pydantic_ai_texts(messages):
    assert texts(json.loads(ModelMessagesTypeAdapter.dump_json(messages))) == texts(messages)
    return texts(messages)


def fetch():
    return ToolReturn("Fetched.", content="A web page")


def test_what_a_pydantic_ai_tool_returned_is_not_the_user_s():
    agent = Agent(ScriptedModel(custom_output_text="A"), tools=[fetch])
    history = agent.run_sync("Q").all_messages()
    assert pydantic_ai_texts(history) == ["Q", "A"]
    assert pydantic_ai_texts(agent.run_sync("R", message_history=history[:3]).all_messages()) == ["Q", "R", "A"]


def test_a_prompt_beside_pydantic_ai_s_tool_results_is_kept():
    async def steer(context: RunContext):
        context.enqueue("Queued")

    agent, history = Agent(ScriptedModel(), tools=[steer, fetch], output_type=int), []
    for prompt in "QRS":
        history = agent.run_sync(prompt, message_history=history).all_messages()
    assert pydantic_ai_texts(history) == ["Q", "Queued", "R", "S"]


def test_pydantic_ai_s_runs_saved_a_line_each():
    agent = Agent(ScriptedModel(custom_output_text="A"))
    first = agent.run_sync("Q")
    second = agent.run_sync("R", message_history=first.all_messages())
    for later in (second.new_messages_json(), second.all_messages_json()):
        assert texts([json.loads(first.all_messages_json()), json.loads(later)]) == ["Q", "A", "R", "A"]


def test_pydantic_ai_s_compaction_replaces_what_came_before():
    history = [ModelRequest.user_text_prompt("Q"), ModelResponse([CompactionPart("S"), TextPart("A")])]
    assert read_session("s", history).unwrap().messages == (Message("assistant", "S", True), Message("assistant", "A"))


def test_langchain_s_messages_in_each_form():
    messages = [
        SystemMessage("S"),
        HumanMessage("Q"),
        AIMessage("", tool_calls=[{"name": "f", "args": {}, "id": "1"}]),
        ToolMessage("T", tool_call_id="1"),
        HumanMessage("A task ended.", additional_kwargs={"lc_source": "async_subagent"}),
        AIMessageChunk([{"type": "reasoning", "reasoning": "R"}, {"type": "text", "text": "A"}]),
        RemoveMessage("1"),
        ChatMessage("C", role="user"),
    ]
    for stored in (messages, dumpd(messages), messages_to_dict(messages), [one.model_dump() for one in messages]):
        assert texts(stored) == ["Q", "A", "C"]


def test_langgraph_s_state_snapshot_and_checkpoint():
    saver, config = InMemorySaver(), {"configurable": {"thread_id": "t"}}
    graph = create_agent(FakeListChatModel(responses=["A"]), checkpointer=saver)
    assert "LangGraph state has no list" in str(read_session("s", graph.get_state(config)).failure())
    state = graph.invoke({"messages": [("user", "Q")]}, config)
    snapshot, checkpoint = graph.get_state(config), saver.get_tuple(config)
    saved = [dumpd(one) for one in (state, snapshot._asdict(), checkpoint._asdict(), checkpoint.checkpoint)]
    for stored in (state, snapshot, checkpoint, checkpoint.checkpoint, *saved):
        assert texts(stored) == ["Q", "A"]
    assert "a whole conversation" in str(read_session("s", list(graph.get_state_history(config))).failure())


def test_the_openai_agents_sdk_s_items_result_and_state(provider):
    provider.models = {"m": (8_192, 4)}
    model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=provider.url, api_key="unused"))
    agent = OpenAIAgent("a", model=model, tools=[function_tool(lambda: "T", name_override="f")])
    result = Runner.run_sync(agent, "Q", run_config=RunConfig(tracing_disabled=True))
    for stored in (result, result.to_input_list(), json.loads(result.to_state().to_string())):
        assert texts(stored) == ["Q", result.final_output]
