"""What the adapters and the commands cost, against what users already pay."""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelFallbackMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from tests.benchmarks.timing import median_ms, table
from tests.support.frameworks import thread
from tests.support.texts import chat

MEASURE = """
import contextlib, json, os, pathlib, sys, time, rich.console, routefit.cli
status = lambda name: int(pathlib.Path("/proc/self/status").read_text().split(name)[1].split()[0]) * 1024
before, start = status("VmRSS:"), time.perf_counter()
with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
    assert not ({})
print(time.perf_counter() - start, status("VmHWM:") - before)
"""


class Instant(BaseChatModel):
    model: str = "instant"
    _llm_type = "instant"

    def _generate(self, messages, *_, **__):
        usage = {"input_tokens": len(messages), "output_tokens": 1, "total_tokens": len(messages) + 1}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("ok", usage_metadata=usage))])


class Idle(AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request)


def pydantic_ai_turn(messages, *own):
    async def answer(sent, _):
        return ModelResponse([TextPart("ok")], usage=RequestUsage(input_tokens=len(sent)))

    agent = Agent(FunctionModel(answer), capabilities=[ModelFallback(FunctionModel(answer)), *own])
    stored = [
        ModelRequest([UserPromptPart(one["content"])])
        if one["role"] == "user"
        else ModelResponse([TextPart(one["content"])])
        for one in messages
    ]
    loop = asyncio.new_event_loop()
    stored = loop.run_until_complete(agent.run("Go on.", message_history=stored)).all_messages()
    return lambda _: loop.run_until_complete(agent.run("Go on.", message_history=stored))


def langchain_turn(messages, checkpointer, *own):
    agent = create_agent(
        Instant(), middleware=[ModelFallbackMiddleware(Instant()), *own], checkpointer=checkpointer and checkpointer()
    )
    stored = agent.invoke({"messages": [*messages, ("user", "Go on.")]}, thread("a"))["messages"]
    return lambda _: agent.invoke({"messages": [*([] if checkpointer else stored), ("user", "Go on.")]}, thread("a"))


def adapters():
    for tokens in (1_000, 100_000):
        messages = chat("english", tokens // 250 + 1, 1_000)[:-1]
        for name, alone, added in (
            ("pydantic-ai", pydantic_ai_turn(messages), pydantic_ai_turn(messages, RouteFit())),
            (
                "LangChain, checkpointed",
                langchain_turn(messages, InMemorySaver),
                langchain_turn(messages, InMemorySaver, RouteFitMiddleware()),
            ),
            (
                "LangChain, no checkpointer",
                langchain_turn(messages, None),
                langchain_turn(messages, None, RouteFitMiddleware()),
            ),
            (
                "The same, with a middleware that does nothing",
                langchain_turn(messages, None),
                langchain_turn(messages, None, Idle()),
            ),
        ):
            without, with_it = median_ms(alone, added, rounds=61)
            yield f"{name}, {tokens:,} tokens", without, with_it, f"{with_it / without - 1:.1%}"


def commands():
    def measure(expression, path):
        runs = [
            subprocess.check_output([sys.executable, "-c", MEASURE.format(expression), path]).split() for _ in range(5)
        ]
        return min(float(seconds) for seconds, _ in runs) * 1e3, int(runs[0][1])

    def as_blocks(message):
        return {"role": message["role"], "content": [{"type": "text", "text": message["content"]}]}

    for name, sample in (
        ("1 KB messages", chat("english", 500, 1_000)),
        ("1 KB Chinese messages", chat("chinese", 500, 1_000)),
        ("1 KB content blocks", list(map(as_blocks, chat("english", 500, 1_000)))),
        ("150-byte messages", chat("english", 500, 150)),
    ):
        with tempfile.TemporaryDirectory() as folder:
            copies = 50_000_000 // len(json.dumps(sample, ensure_ascii=False).encode())
            (path := Path(folder, "session.json")).write_text(json.dumps(sample * copies, ensure_ascii=False), "utf-8")
            parsing, _ = measure("json.loads(pathlib.Path(sys.argv[1]).read_bytes()) is None", path)
            for command in ("plan", "reference"):
                ours, peak = measure(f"routefit.cli.main(['{command}', '--route', 'a/m=1000000', sys.argv[1]])", path)
                yield f"`{command}`, {name}", parsing, ours, ours / parsing, peak / path.stat().st_size


def main():
    table("A framework's turn against an instant model", ["Turn", "Alone, ms", "With it, ms", "Added"], adapters())
    table(
        "A 50 MB session file",
        ["Command", "`json.loads`, ms", "routefit, ms", "Ratio", "Peak memory / size"],
        commands(),
    )
