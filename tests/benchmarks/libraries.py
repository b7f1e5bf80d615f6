"""Each library, set up on a small and a large model.

A setup gives a function of (history, turn), which returns the history to store and the id of the response.
"""

from functools import partial

import litellm
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, SummarizationMiddleware
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI, OpenAI
from pydantic_ai import Agent
from pydantic_ai.capabilities import CompactionThreshold, ModelFallback
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.ollama import OllamaProvider
from pydantic_ai.providers.openai import OpenAIProvider

from routefit import Router, openai_chat
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import Capacity, Route
from tests.support.provider import assistant, user


def connection(server):
    return {"base_url": server.url, "api_key": "unused", "max_retries": 0}


def prompt(history, turn):
    return [{"role": "system", "content": turn.system}, *history, user(turn.said)]


def with_router(*chain, declared=False, compact=False):
    routes = {Route("local", one.model): one for one in chain}
    senders = {route: openai_chat(OpenAI(**connection(one))) for route, one in routes.items()}
    windows = {route: Capacity(one.window) for route, one in routes.items() if declared}
    chat = Router(senders, capacity=windows, compact=compact).conversation()

    def say(history, turn):
        served = chat.send({"messages": prompt(history, turn)}).unwrap()
        return [*served.history[1:], assistant()], served.response.id

    return say


def with_litellm(small, large):
    litellm.disable_hf_tokenizer_download = litellm.suppress_debug_info = True
    deployments = [
        {
            "model_name": one.model,
            "litellm_params": {"model": f"openai/{one.model}", "api_base": one.url, "api_key": "unused"},
            "model_info": {"max_input_tokens": one.window},
        }
        for one in (small, large)
    ]
    fallbacks = [{small.model: [large.model]}]
    router = litellm.Router(
        deployments, enable_pre_call_checks=True, context_window_fallbacks=fallbacks, fallbacks=fallbacks, num_retries=0
    )

    def say(history, turn):
        router.completion(small.model, prompt(history, turn))
        # LiteLLM gives Ollama's responses new ids. It stops at the first answer, so that is the last call's.
        return [*history, user(turn.said), assistant()], (large.calls or small.calls)[-1].id

    return say


def with_pydantic_ai(*chain, fit=False, sticky=False, declared=False, compact=False):
    small, large = (
        OpenAIChatModel(
            one.model,
            provider=(OllamaProvider if one.is_ollama else OpenAIProvider)(
                openai_client=AsyncOpenAI(**connection(one))
            ),
            profile={"context_window": one.window} if declared else None,
        )
        for one in chain
    )
    capabilities = [ModelFallback(large, sticky=sticky)]
    if compact:
        from pydantic_ai_harness.compaction import InContextCompaction, SummarizingCompaction

        keep_tokens = chain[0].window * 3 // 10
        capabilities += [CompactionThreshold(), InContextCompaction(), SummarizingCompaction(keep_tokens=keep_tokens)]
    agent = Agent(small, capabilities=[*capabilities, *[RouteFit()] * fit])

    def say(history, turn):
        result = agent.run_sync(turn.said, message_history=history, instructions=turn.system)
        return result.all_messages(), result.response.provider_response_id

    return say


def with_langchain(*chain, fit=False, declared=False, compact=False, large_summarises=False):
    small, large = (
        ChatOpenAI(model=one.model, profile={"max_input_tokens": one.window} if declared else None, **connection(one))
        for one in chain
    )
    middleware = [RouteFitMiddleware(large, compact=compact) if fit else ModelFallbackMiddleware(large)]
    if compact and not fit:
        sizes = {"trigger": ("fraction", 0.8), "keep": ("fraction", 0.3)}
        middleware.insert(0, SummarizationMiddleware(small, summarizer=large if large_summarises else None, **sizes))

    def say(history, turn):
        agent = create_agent(small, system_prompt=turn.system, middleware=middleware)
        stored = agent.invoke({"messages": [*history, ("user", turn.said)]})["messages"]
        return stored, stored[-1].response_metadata["id"]

    return say


FALLING_BACK = {
    "routefit": with_router,
    "routefit, told": partial(with_router, declared=True),
    "pydantic-ai + routefit": partial(with_pydantic_ai, fit=True),
    "LangChain + routefit": partial(with_langchain, fit=True),
    "LiteLLM, told": with_litellm,
    "pydantic-ai": with_pydantic_ai,
    "pydantic-ai, sticky": partial(with_pydantic_ai, sticky=True),
    "LangChain": with_langchain,
}
COMPACTING = {
    "routefit, compacting": partial(with_router, compact=True),
    "routefit, compacting, told": partial(with_router, compact=True, declared=True),
    "LangChain + routefit, compacting": partial(with_langchain, fit=True, compact=True),
    "LangChain's summariser, told": partial(with_langchain, compact=True, declared=True),
    "LangChain's summariser on large, told": partial(
        with_langchain, compact=True, declared=True, large_summarises=True
    ),
    "pydantic-ai's summariser, told": partial(with_pydantic_ai, compact=True, declared=True),
    "pydantic-ai's summariser + routefit": partial(with_pydantic_ai, compact=True, fit=True),
}
