"""What the store and the search add to a turn in each host, and how long a first step holds the event loop."""

import asyncio
import gc
import time

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from routefit import Router
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import SESSION_TOOL, Route
from tests.benchmarks.timing import median_ms, table
from tests.support.provider import assistant, user
from tests.support.texts import chat

FINDING, MISSING = "Search.", "Call the tool, but find nothing."
QUERIES = {FINDING: {"query": "stale cache worker logs"}, MISSING: {"session_id": "none"}}
TOKENS_A_MESSAGE = 250


def router(messages, compact):
    def send(_, request):
        usage = {"prompt_tokens": TOKENS_A_MESSAGE * len(request["messages"])}
        return {"choices": [{"message": assistant()}], "usage": usage}

    talk = Router({Route("local", "m"): send}, compact=compact, catalog=False).conversation(session_id="a")
    stored = list(messages)

    async def turn(said):
        request = {"messages": [*stored, user(said)]}
        stored[:] = [*(await talk.asend(request)).unwrap().history, assistant()]
        if said in QUERIES:
            await talk.arun_session_tool(request, QUERIES[said])

    return turn


def pydantic_ai(messages, compact):
    async def answer(sent, _):
        query = QUERIES.get(sent[-1].parts[-1].content)
        part = ToolCallPart(SESSION_TOOL["name"], query) if query else TextPart("ok")
        return ModelResponse([part], usage=RequestUsage(input_tokens=TOKENS_A_MESSAGE * len(sent)))

    fit = RouteFit(compact=bool(compact), catalog=False)
    agent = Agent(FunctionModel(answer), capabilities=[] if compact is None else [fit], tools=[fit.session_tool])
    kinds = {"user": (ModelRequest, UserPromptPart), "assistant": (ModelResponse, TextPart)}
    stored = [message([part(one["content"])]) for one in messages for message, part in [kinds[one["role"]]]]

    async def turn(said):
        stored[:] = (await agent.run(said, message_history=stored, conversation_id="a")).all_messages()

    return turn


class Searching(BaseChatModel):
    model: str = "m"
    _llm_type = "searching"

    def bind_tools(self, *_, **__):
        return self

    def _generate(self, messages, *_, **__):
        query, tokens = QUERIES.get(messages[-1].content), TOKENS_A_MESSAGE * len(messages)
        calls = [{"id": "c", "name": SESSION_TOOL["name"], "args": query}] if query else []
        usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("ok", tool_calls=calls, usage_metadata=usage))])


def langchain(messages, compact):
    fit = RouteFitMiddleware(compact=bool(compact), catalog=False)
    agent = create_agent(Searching(), [fit.session_tool], middleware=[] if compact is None else [fit])
    stored = list(messages)

    async def turn(said):
        stored[:] = (await agent.ainvoke({"messages": [*stored, user(said)]}))["messages"]

    return turn


HOSTS = {"Router": router, "pydantic-ai": pydantic_ai, "LangChain": langchain}


def costs(loop):
    for count in (400, 4_000):
        messages = chat("english", count + 1, 1_000)[:-1]
        for name, host in HOSTS.items():
            plain, compacting, searching = host(messages, False), host(messages, True), host(messages, False)
            turns = [(plain, "Go on."), (compacting, "Go on."), (searching, MISSING), (searching, FINDING)]
            calls = [lambda _, turn=turn, said=said: loop.run_until_complete(turn(said)) for turn, said in turns]
            alone, with_store, without_search, with_search = median_ms(*calls, rounds=15, in_a_row=5)
            yield f"{name}, {count * TOKENS_A_MESSAGE:,} tokens", alone, with_store, with_search - without_search


async def longest_block_ms(turn):
    work, longest = asyncio.ensure_future(turn("Go on.")), 0.0
    while not work.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before)
    await work
    return longest * 1e3


def blocks(loop, messages):
    """With `compact` as `None`, a framework has no routefit."""
    for name, host in HOSTS.items():
        alone = "" if host is router else loop.run_until_complete(longest_block_ms(host(messages, None)))
        yield name, loop.run_until_complete(longest_block_ms(host(messages, True))), alone


def main():
    gc.freeze()  # Or a full collection of the imported SDKs would be charged to whoever runs then.
    loop = asyncio.new_event_loop()
    table("The store and the search", ["Host", "A turn, ms", "With `compact`, ms", "A search, ms"], costs(loop))
    messages = chat("english", 101, 1_000)[:-1] * 200
    header = ["Host", "Longest block of the loop, ms", "Without routefit, ms"]
    table("A first step on 20,000 messages", header, blocks(loop, messages))
