"""Real Ollama, which cuts prompts silently, with a large model behind it."""

import random

import pytest
from langchain.agents import create_agent
from openai import OpenAI
from pydantic_ai import Agent
from pydantic_ai.capabilities import ModelFallback

from routefit import Router, openai_chat, outcome_of
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import Capacity, Route
from tests.support.frameworks import LangChain, PydanticAI
from tests.support.provider import assistant, user
from tests.support.texts import text


def through_the_router(servers, **options):
    senders = {Route("local", one.model): openai_chat(OpenAI(base_url=one.url, api_key="unused")) for one in servers}
    chat, history = Router(senders, **options).conversation(), []

    def say(system, said):
        served = chat.send({"messages": [{"role": "system", "content": system}, *history, user(said)]}).unwrap()
        history.extend([user(said), assistant()])
        return served.route.model

    return say


def through_pydantic_ai(servers):
    first, second = (PydanticAI.model(one.model, one.url) for one in servers)
    agent, history = Agent(first, capabilities=[ModelFallback(second), RouteFit()]), []

    def say(system, said):
        history[:] = agent.run_sync(said, message_history=history, instructions=system).all_messages()
        return outcome_of(history[-1]).route.model

    return say


def through_langchain(servers):
    (first, second), history = (LangChain.model(one.model, one.url) for one in servers), []

    def say(system, said):
        agent = create_agent(first, system_prompt=system, middleware=[RouteFitMiddleware(second)])
        history[:] = agent.invoke({"messages": [*history, ("user", said)]})["messages"]
        return outcome_of(history[-1]).route.model

    return say


@pytest.mark.parametrize("host", [through_the_router, through_pydantic_ai, through_langchain])
@pytest.mark.parametrize("kind", ["english", "python"])
@pytest.mark.parametrize("has_clock", [False, True])
def test_at_most_one_answer_comes_from_a_cut_prompt(host, kind, has_clock, ollama, medium, large):
    say, pick, history, cut, wrongly_skipped = host([ollama, large]), random.Random(kind), [], 0, 0
    for turn in range(24):
        system = f"It is 09:{turn:02}. " * has_clock + "Be brief."
        history.append(user(text(kind, pick.choice([40, 150, 600, 1_400]), turn)))
        fits = medium.count([{"role": "system", "content": system}, *history]) <= 2_048  # It has Ollama's tokenizer.
        is_ollama = say(system, history[-1]["content"]) == ollama.model
        cut, wrongly_skipped = cut + (is_ollama and not fits), wrongly_skipped + (fits and not is_ollama)
        history.append(assistant())
    assert (fits, cut <= 1, wrongly_skipped) == (False, True, 0)


@pytest.mark.parametrize("seed", range(3))
def test_with_a_declared_window_neither_tables_nor_changing_documents_hide_a_cut(seed, ollama, medium, large):
    pick, history, sizes = random.Random(seed), [], {ollama.model: [], large.model: []}
    say = through_the_router([ollama, large], capacity={Route("local", ollama.model): Capacity(2_048)})

    def passage():
        table = "\n".join(f"{pick.randrange(10**6)},{pick.random():.4f}" for _ in range(pick.randint(1, 30)))
        return pick.choice([table, text("english", pick.randint(50, 1_500), pick.random())])

    for _ in range(16):
        system = passage()
        history.append(user(passage()))
        sizes[say(system, history[-1]["content"])].append(
            medium.count([{"role": "system", "content": system}, *history])
        )
        history.append(assistant())
    assert (max(sizes[ollama.model]) <= 2_048, min(sizes[large.model]) > 0.9 * 2_048) == (True, True)
