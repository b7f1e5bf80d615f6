"""What each adapter adds to its framework's turn, against an instant model."""

import asyncio

from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from routefit import outcome_of
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from tests.benchmarks.timing import median_ms, table
from tests.support.frameworks import thread
from tests.support.texts import chat


def count(tokens, sent):
    """A believable count, or routefit would take it for a cut."""
    return tokens + 5 * len(sent)


class Instant(BaseChatModel):
    model: str
    tokens: int
    _llm_type = "instant"

    def _generate(self, messages, *_, **__):
        tokens = count(self.tokens, messages)
        usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("ok", usage_metadata=usage))])


def pydantic_ai_turn(messages, tokens, fit):
    async def answer(sent, _):
        return ModelResponse([TextPart("ok")], usage=RequestUsage(input_tokens=count(tokens, sent)))

    small, large = (FunctionModel(answer, model_name=name) for name in ("small", "large"))
    agent = Agent(small, capabilities=[ModelFallback(large), *[RouteFit()] * fit])
    stored = [
        ModelRequest([UserPromptPart(one["content"])])
        if one["role"] == "user"
        else ModelResponse([TextPart(one["content"])])
        for one in messages
    ]
    loop = asyncio.new_event_loop()
    stored = loop.run_until_complete(agent.run("Go on.", message_history=stored)).all_messages()
    return lambda _: loop.run_until_complete(agent.run("Go on.", message_history=stored)).response


def langchain_turn(messages, tokens, fit, checkpointer=None):
    small, large = (Instant(model=name, tokens=tokens) for name in ("small", "large"))
    middleware = RouteFitMiddleware(large) if fit else ModelFallbackMiddleware(large)
    agent = create_agent(small, middleware=[middleware], checkpointer=checkpointer)
    stored = agent.invoke({"messages": [*messages, ("user", "Go on.")]}, thread("a"))["messages"]
    resent = [] if checkpointer else stored
    return lambda _: agent.invoke({"messages": [*resent, ("user", "Go on.")]}, thread("a"))["messages"][-1]


TURNS = {
    "pydantic-ai": pydantic_ai_turn,
    "LangChain with a checkpointer": lambda *given: langchain_turn(*given, InMemorySaver()),
    "LangChain without one": langchain_turn,
}


def rows():
    for tokens in (1_000, 100_000):
        messages = chat("english", tokens // 250 + 1, 1_000)[:-1]
        for name, make in TURNS.items():
            alone, fitted = make(messages, tokens, False), make(messages, tokens, True)
            without, with_it = median_ms(alone, fitted, rounds=61)
            assert outcome_of(fitted(0)).route.model == "small"
            yield f"{name}, {tokens:,} tokens", without, with_it, f"{with_it / without - 1:.0%}"


def main():
    table("A framework's turn", ["Turn", "Alone, ms", "With routefit, ms", "Added"], rows())
