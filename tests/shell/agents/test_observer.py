import asyncio
import gc
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from pydantic_ai import Agent as PydanticAgent

from routefit import RouteObserver, Waterfall
from routefit_core import BadInput, Route

OPTIONS, A, B = (Route("p", name) for name in ("options", "a", "b"))


@dataclass
class Agent:
    """Unhashable, and equal to every other."""

    name: str = "same"


@pytest.fixture
def waterfall():
    return Waterfall()


def test_the_route_is_the_one_that_the_completed_assembly_captured(waterfall):
    selected, runs, agent = [A], [], Agent()

    def select(agent, assembly, proceed):
        runs.append(agent)
        return proceed(assembly) | {"route": selected[0]}

    waterfall.listen(select, outermost=True)
    with RouteObserver(waterfall) as observer:
        waterfall.listen(lambda agent, assembly, proceed: proceed(assembly | {"route": OPTIONS, "late": True}))
        assert observer.route_for(agent, OPTIONS) == OPTIONS
        assert waterfall.assemble(agent, {}) == {"route": A, "late": True}
        selected[0] = B
        assert observer.route_for(agent, OPTIONS) == A
        waterfall.assemble(agent, {})
        assert observer.route_for(agent, OPTIONS) == B
    assert len(runs) == 2


def test_an_async_assembly_is_noted_when_it_completes(waterfall):
    agent, during = Agent(), []

    async def select(agent, assembly, proceed):
        await proceed(assembly)
        during.append(observer.route_for(agent, OPTIONS))
        return SimpleNamespace(provider="p", model="a")

    waterfall.listen(select)
    with RouteObserver(waterfall, lambda assembly: Route(assembly.provider, assembly.model)) as observer:
        asyncio.run(waterfall.aassemble(agent, None))
        assert (during, observer.route_for(agent)) == ([OPTIONS], A)


def test_an_assembly_with_no_route_hides_the_options_and_one_with_no_agent_or_an_error_notes_nothing(waterfall):
    agent = Agent()
    with RouteObserver(waterfall) as observer:
        waterfall.assemble(None, {"route": A})
        assert observer.route_for(None, OPTIONS) == OPTIONS
        remove = waterfall.listen(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            waterfall.assemble(agent, {"route": A})
        assert observer.route_for(agent, OPTIONS) == OPTIONS
        remove()
        waterfall.assemble(agent, {})
        assert observer.route_for(agent, OPTIONS) is None


def test_closing_removes_the_listener(waterfall):
    agent, seen = Agent(), []
    with RouteObserver(waterfall, lambda assembly: seen.append(assembly) or A) as observer:
        waterfall.assemble(agent, "first")
        waterfall.listen(lambda agent, assembly, proceed: observer.close())
        waterfall.assemble(agent, "closed on the way")
    waterfall.assemble(agent, "later")
    assert (seen, observer.route_for(agent, OPTIONS)) == (["first"], OPTIONS)
    gone = weakref.ref(observer)
    observer = None
    assert gone() is None


@pytest.mark.parametrize("make", [Agent, PydanticAgent])
def test_unhashable_and_equal_agents_stay_apart_and_are_collected(waterfall, make):
    with RouteObserver(waterfall) as observer:
        one, other = make(), make()
        waterfall.assemble(one, {"route": A})
        waterfall.assemble(other, {"route": B})
        assert (observer.route_for(one), observer.route_for(other)) == (A, B)
        gone = weakref.ref(one)
        del one
        gc.collect()
        assert gone() is None
        assert {observer.route_for(make()) for _ in range(20)} == {None}


def test_what_cannot_be_noted_is_a_clear_error(waterfall):
    with RouteObserver(waterfall):
        with pytest.raises(BadInput, match="weak references"):
            waterfall.assemble({"an": "agent"}, {})
        with pytest.raises(BadInput, match="pass route_of"):
            waterfall.assemble(Agent(), {"route": "p/a"})
