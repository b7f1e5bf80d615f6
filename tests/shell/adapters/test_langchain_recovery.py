"""A LangChain thread goes on after a guard, an outage or an unusual error."""

import asyncio
import pickle
from contextlib import suppress

import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, PIIDetectionError, PIIMiddleware, before_model
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver

from routefit.langchain import RouteFitMiddleware, route_of
from routefit.langchain.translation import error_for
from routefit_core import Capacity, Failed, Remedy, read_refusal
from tests.support.frameworks import LangChain, thread
from tests.support.provider import SMALL, user

ADDRESS = "ann@example.com"
CITING = "see @[it](session:old)"
BLOCKING = PIIMiddleware("email", strategy="block")


@before_model(can_jump_to=["end"])
def answering(state, runtime):
    return {"messages": [AIMessage("blocked")], "jump_to": "end"} if ADDRESS in state["messages"][-1].text else None


def answers(provider, guards, texts, *, is_one_process):
    """What each turn gave, with `None` for an error."""
    saver, fit, given = InMemorySaver(), None, []
    for text in texts:
        fit = fit if fit and is_one_process else RouteFitMiddleware(sessions={"old": [user(ADDRESS)]})
        agent = create_agent(LangChain.model("large", provider.url), middleware=[fit, *guards], checkpointer=saver)
        given.append(None)
        with suppress(PIIDetectionError, openai.APIError):
            given[-1] = agent.invoke({"messages": [("user", text)]}, thread("a"))["messages"][-1].text
    return given


@pytest.mark.parametrize(
    ("guard", "is_one_process", "expected"),
    [
        (BLOCKING, True, [None, "ok", "ok", "ok"]),
        (BLOCKING, False, [None, None, "ok", "ok"]),
        (answering, False, ["blocked", "ok", "ok", "ok"]),
    ],
)
def test_a_citation_that_a_guard_stopped_is_withdrawn_and_the_thread_goes_on(provider, guard, is_one_process, expected):
    assert answers(provider, [guard], [CITING, "a", "b", "c"], is_one_process=is_one_process) == expected
    assert ADDRESS not in str(provider.requests)


@pytest.mark.parametrize(("is_one_process", "outages"), [(True, 3), (False, 1)])
def test_a_citation_outlives_an_outage(provider, is_one_process, outages):
    for _ in range(outages):
        provider.script("large", 503, {})
    assert answers(provider, [], [CITING, *["Again."] * outages], is_one_process=is_one_process)[-1] == "ok"
    assert str(provider.requests[-1]).count(ADDRESS) == 1


def test_a_model_that_was_put_off_answers_when_the_fallback_s_error_is_not_one_to_fall_back_on(provider):
    small, large = (LangChain.model(name, provider.url) for name in ("small", "large"))
    fit = RouteFitMiddleware(large, fallback_on=(ContextOverflowError,), capacity={route_of(small): Capacity(1_000)})
    agent = create_agent(small, middleware=[fit], checkpointer=InMemorySaver())
    provider.script("large", 503, {})
    for text in ("x" * 3_900, "Thanks."):
        agent.invoke({"messages": [("user", text)]}, thread("a"))
    assert provider.calls() == "small large:503 small"


def test_an_outer_middleware_may_call_the_model_twice_at_once(provider):
    class BestOfTwo(AgentMiddleware):
        async def awrap_model_call(self, request, handler):
            return (await asyncio.gather(handler(request), handler(request)))[0]

    agent = create_agent(LangChain.model("small", provider.url), middleware=[BestOfTwo(), RouteFitMiddleware()])
    asyncio.run(agent.ainvoke({"messages": [("user", "Q")]}))
    assert provider.calls() == "small small"


def test_an_overflow_keeps_its_own_class_through_pickling_even_if_that_is_an_os_error():
    failed = Failed(SMALL, read_refusal(400, "prompt is too long"), ConnectionError("too long"), Remedy.COMPACT)
    copied = pickle.loads(pickle.dumps(error_for(failed)))
    assert isinstance(copied, ConnectionError) and isinstance(copied, ContextOverflowError)
