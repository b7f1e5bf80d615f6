"""pydantic-ai's deadlines cancel an attempt from outside."""

import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelRequestTimeout
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from routefit.pydantic_ai import RouteFit, route_of
from routefit_core import Capacity, CompactionPolicy

DEADLINE = {"request_timeout": 1}


def model(name, calls, hangs_on=(), tokens=10):
    """It never answers the calls that are named in `hangs_on`."""

    async def note(messages):
        is_summary = "SUMMARISE" in str(messages[-1].parts[-1].content)
        calls.append(f"{name}:summary" if is_summary else name)
        if calls[-1] in hangs_on:
            await asyncio.Event().wait()

    async def answer(messages, _):
        await note(messages)
        return ModelResponse([TextPart("x" * 3_000)], usage=RequestUsage(input_tokens=tokens))

    async def stream(messages, _):
        await note(messages)
        yield "ok"

    return FunctionModel(answer, stream_function=stream, model_name=name)


async def drain(_, events):
    async for _ in events:
        pass


@pytest.mark.parametrize("handler", [None, drain])
@pytest.mark.parametrize("setting", ["request_timeout", "first_event_timeout"])
def test_a_lone_model_that_times_out_is_asked_once(handler, setting):
    calls = []
    agent = Agent(model("small", calls, hangs_on=["small"]), capabilities=[RouteFit(catalog=False)])
    with pytest.raises(ModelRequestTimeout):
        agent.run_sync("Hi.", model_settings={"request_timeout": 2, setting: 1}, event_stream_handler=handler)
    assert calls == ["small"]


@pytest.mark.parametrize("is_one_model", [False, True])
def test_a_model_that_was_put_off_is_asked_when_the_fallback_times_out(is_one_model):
    calls = []
    small, large = model("small", calls, tokens=990), model("large", calls, hangs_on=["large"])
    fit = RouteFit(capacity={route_of(small): Capacity(1_000)})
    agent = Agent(FallbackModel(small, large), capabilities=[fit])
    if not is_one_model:
        agent = Agent(small, capabilities=[ModelFallback(large), fit])
    history = agent.run_sync("Hi.").all_messages()
    agent.run_sync("Go on.", message_history=history, model_settings=DEADLINE)
    assert calls == ["small", "large", "small"]


def test_a_summary_that_times_out_costs_no_turn_and_the_next_one_waits():
    calls = []
    small = model("small", calls, hangs_on=["small:summary"], tokens=20_000)
    policy = CompactionPolicy(at_tokens=10_000, instruction="SUMMARISE")
    agent = Agent(small, capabilities=[RouteFit(compact=policy)])
    history = agent.run_sync("x" * 3_000).all_messages()
    for _ in range(8):
        history = agent.run_sync("x" * 3_000, message_history=history, model_settings=DEADLINE).all_messages()
        if "small:summary" in calls[:-2]:
            break
    assert calls[-4:] == ["small", "small:summary", "small", "small"]
