"""The two frameworks behind one face, so that each scenario is written once.

Every turn builds new models and a new agent from stored history, as a stateless worker does.
"""

import asyncio

from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_core.messages import RemoveMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from routefit import langchain, pydantic_ai


class PydanticAI:
    """`chain` is a list of (model name, base URL). `mode` is sync, async or stream."""

    route_of = staticmethod(pydantic_ai.route_of)
    Skipped = pydantic_ai.RouteSkipped

    def __init__(self, chain, mode="sync", tools=(), fit=True, lists_session_tool=False, **options):
        self.lists_session_tool = lists_session_tool
        self.chain, self.mode, self.tools, self.fit, self.options = chain, mode, tools, fit, options
        self.stored = {}

    @staticmethod
    def model(name, url):
        client = AsyncOpenAI(base_url=url, api_key="unused", max_retries=0)
        return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))

    def own(self):
        return [pydantic_ai.RouteFit(**self.options)] if self.fit else []

    def agent(self):
        first, *others = (self.model(*link) for link in self.chain)
        return self.agent_on(first, [ModelFallback(*others)] if others else [])

    def agent_on(self, model, capabilities):
        own = self.own()
        tools = [own[0].session_tool] if self.lists_session_tool else self.tools
        return Agent(model, tools=tools, capabilities=[*capabilities, *own])

    def rewrite_first(self, text):
        history = self.history()
        history[0].parts[-1].content = text
        self.stored["a"] = ModelMessagesTypeAdapter.dump_json(history)

    def history(self, conversation="a"):
        return ModelMessagesTypeAdapter.validate_json(self.stored.get(conversation, b"[]"))

    def saved(self, conversation="a"):
        return self.stored[conversation].decode()

    def trim(self, keep, conversation="a"):
        self.stored[conversation] = ModelMessagesTypeAdapter.dump_json(self.history(conversation)[-keep:])

    def say(self, text, conversation="a"):
        if self.mode != "sync":
            return asyncio.run(self.asay(self.agent(), text, conversation))
        result = self.agent().run_sync(text, message_history=self.history(conversation))
        self.stored[conversation] = result.all_messages_json()
        return result.output

    async def asay(self, agent, text, conversation):
        if self.mode == "stream":
            async with agent.run_stream(text, message_history=self.history(conversation)) as result:
                output = await result.get_output()
        else:
            result = await agent.run(text, message_history=self.history(conversation))
            output = result.output
        self.stored[conversation] = result.all_messages_json()
        return output


class PydanticAIFallbackModel(PydanticAI):
    def agent(self):
        models = [self.model(*link) for link in self.chain]
        return self.agent_on(FallbackModel(*models) if models[1:] else models[0], [])


class LangChain:
    route_of = staticmethod(langchain.route_of)
    Skipped = langchain.RouteSkipped

    def __init__(self, chain, mode="sync", tools=(), fit=True, lists_session_tool=False, **options):
        self.lists_session_tool = lists_session_tool
        self.chain, self.mode, self.tools, self.fit, self.options = chain, mode, tools, fit, options
        self.saver = InMemorySaver()

    @staticmethod
    def model(name, url):
        # The framework caches one async HTTP client for each URL and timeout, and a client outlives no event loop.
        headers = {"connection": "close"}
        return ChatOpenAI(
            model=name, base_url=url, api_key="unused", max_retries=0, stream_usage=True, default_headers=headers
        )

    def agent(self):
        first, *others = (self.model(*link) for link in self.chain)
        middleware = self.middleware(others)
        tools = [middleware[-1].session_tool] if self.lists_session_tool else self.tools
        return create_agent(first, tools=tools, middleware=middleware, checkpointer=self.saver)

    def rewrite_first(self, text):
        self.agent().update_state(thread("a"), {"messages": [self.history()[0].model_copy(update={"content": text})]})

    def middleware(self, fallbacks):
        if self.fit:
            return [langchain.RouteFitMiddleware(*fallbacks, **self.options)]
        return [ModelFallbackMiddleware(*fallbacks)] if fallbacks else []

    def history(self, conversation="a"):
        return self.agent().get_state(thread(conversation)).values["messages"]

    def saved(self, conversation="a"):
        return "[" + ",".join(message.model_dump_json() for message in self.history(conversation)) + "]"

    def trim(self, keep, conversation="a"):
        removed = [RemoveMessage(id=message.id) for message in self.history(conversation)[:-keep]]
        self.agent().update_state(thread(conversation), {"messages": removed})

    def say(self, text, conversation="a"):
        if self.mode != "sync":
            return asyncio.run(self.asay(self.agent(), text, conversation))
        return self.agent().invoke({"messages": [("user", text)]}, thread(conversation))["messages"][-1].content

    async def asay(self, agent, text, conversation):
        turn = {"messages": [("user", text)]}
        if self.mode == "async":
            return (await agent.ainvoke(turn, thread(conversation)))["messages"][-1].content
        events = agent.astream(turn, thread(conversation), stream_mode="messages")
        return "".join([message.content async for message, _ in events if message.type != "tool"])


class LangChainAfterFallback(LangChain):
    def middleware(self, fallbacks):
        return [*([ModelFallbackMiddleware(*fallbacks)] if fallbacks else []), *super().middleware([])]


def thread(conversation):
    return {"configurable": {"thread_id": conversation}}


SEEING_THE_CHAIN = [PydanticAI, PydanticAIFallbackModel, LangChain]
FRAMEWORKS = [*SEEING_THE_CHAIN, LangChainAfterFallback]
MODES = ["sync", "async", "stream"]


def converse(agent, provider, *texts):
    """The calls that each turn of a pydantic-ai agent made."""
    history, calls = [], []
    for said in texts:
        history = agent.run_sync(said, message_history=history).all_messages()
        calls.append(provider.calls())
    return calls
