import asyncio
import concurrent.futures
import contextlib
import json
import threading

import pytest

from routefit import ReferencePreparer, RouteObserver, Waterfall
from routefit_core import (
    BadInput,
    BudgetPolicy,
    Capacity,
    Explicit,
    Floor,
    Missing,
    Route,
    Source,
    SourceFailed,
    find_mentions,
)
from tests.support.provider import user

ROUTE = Route("p", "m")
TALK = [user("hello")]


class Spy:
    def __init__(self, answer):
        self.answer, self.asked = answer, []

    def __call__(self, argument):
        self.asked.append(argument)
        if isinstance(self.answer, BaseException):
            raise self.answer
        return self.answer


@pytest.fixture(params=["sync", "async"])
def prepare(request):
    def call(sessions=None, route=ROUTE, cited=("a",), **options):
        preparer = ReferencePreparer(sessions or {"a": TALK}, **options)
        return (
            preparer.prepare(route, cited) if request.param == "sync" else asyncio.run(preparer.aprepare(route, cited))
        )

    return call


def test_the_budget_is_resolved_once_and_each_source_is_read_once(prepare):
    service, source = Spy(Capacity(200_000)), Spy(TALK)
    cited = [*find_mentions("@[my label](session:b)"), "a", "b"]
    references = prepare(source, cited=cited, capacity=service).unwrap()
    assert (service.asked, sorted(source.asked), references.max_bytes) == ([ROUTE], ["a", "b"], 160_000)
    assert [json.loads(snapshot.text)["label"] for snapshot in references.snapshots] == ["my label", "a"]


def test_an_explicit_budget_or_nothing_cited_makes_no_lookup(prepare):
    service = Spy(OSError())
    assert prepare(capacity=service, budget=BudgetPolicy(max_bytes=360)).unwrap().budget == Explicit(360)
    assert prepare(capacity=service, cited=[]).unwrap() is None
    assert service.asked == []


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ({"route": None}, Missing.ROUTE),
        ({"catalog": False}, Missing.SERVICE),
        ({}, Missing.ADAPTER),
        ({"route": Route("openai", "gpt-4o", "http://127.0.0.1:8080/v1")}, Missing.ADAPTER),
        ({"route": Route("openai", "gpt-5.2-chat-latest")}, Missing.CAPACITY),
        ({"route": Route("deepseek", "deepseek-r1:1.5b")}, Missing.CAPACITY),
        ({"capacity": lambda route: None}, Missing.CAPACITY),
    ],
)
def test_absent_metadata_gives_the_floor(prepare, options, missing):
    assert prepare(**options).unwrap().budget == Floor(65_536, missing)


@pytest.mark.parametrize("answer", [OSError("down"), Capacity(0)])
def test_a_failed_lookup_reads_nothing(prepare, answer):
    source = Spy(TALK)
    failure = prepare(source, capacity=Spy(answer)).failure()
    assert (failure.route, source.asked) == (ROUTE, [])
    assert failure.cause is answer or "not 0" in str(failure)


@pytest.mark.parametrize("cancellation", [asyncio.CancelledError, concurrent.futures.CancelledError])
def test_cancellation_propagates_as_itself(prepare, cancellation):
    source = Spy(TALK)
    with pytest.raises(cancellation):
        prepare(source, capacity=Spy(cancellation()))
    assert source.asked == []
    with pytest.raises((cancellation, asyncio.CancelledError)):
        prepare(Spy(cancellation()))


@pytest.mark.parametrize("swallows", [True, False])
def test_cancellation_wins_when_it_coincides_with_a_missing_adapter(swallows):
    source = Spy(TALK)

    async def service(route):
        asyncio.current_task().cancel()
        if swallows:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(30)
        return Missing.ADAPTER

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(ReferencePreparer(source, capacity=service).aprepare(ROUTE, ["a"]))
    assert source.asked == []


def test_services_compose_in_order_of_strength(prepare, tmp_path):
    gpt = Route("openai", "gpt-4o-2024-11-20")
    file = tmp_path / "api.json"
    file.write_text(json.dumps({"openai": {"models": {"gpt-4o": {"limit": {"context": 300_000}}}}}))
    live = Spy(Capacity(400_000, source=Source.SERVER))

    def window(**options):
        return prepare(route=gpt, **options).unwrap().budget.capacity.window_tokens

    assert (window(capacity=[live, {gpt: Capacity(500_000)}], catalog=file), live.asked) == (500_000, [])
    assert window(capacity=[{ROUTE: Capacity(9)}, live], catalog=file) == 400_000
    assert window(catalog=file) == 300_000
    assert window(capacity={}) == 128_000


def test_a_bad_option_is_refused_when_it_is_given(tmp_path):
    for options in (
        {"capacity": {"p/m": Capacity(9)}},
        {"capacity": 8_192},
        {"capacity": {ROUTE: 8_192}},
        {"capacity": {ROUTE: Capacity(0)}},
        {"catalog": tmp_path / "none.json"},
    ):
        with pytest.raises(BadInput, match=r"capacity must be|positive whole number|No such file"):
            ReferencePreparer({}, **options)


def test_sources_are_read_concurrently_under_async():
    async def scenario():
        tasks, threads = asyncio.Barrier(3), threading.Barrier(3)

        async def awaiting(_):
            await asyncio.wait_for(tasks.wait(), 30)
            return TALK

        def blocking(_):
            threads.wait(30)
            return TALK

        return [await ReferencePreparer(source).aprepare(None, list("abc")) for source in (awaiting, blocking)]

    assert [len(result.unwrap().snapshots) for result in asyncio.run(scenario())] == [3, 3]


def test_an_async_function_under_a_sync_call_is_a_clear_error():
    async def source(_):
        return TALK

    with pytest.raises(TypeError, match="aprepare"):
        ReferencePreparer(source).prepare(None, ["a"])


def test_a_source_s_error_is_a_failure_that_keeps_its_cause(prepare):
    failure = prepare(Spy(cause := OSError("password=secret"))).failure()
    assert (str(failure), failure.__cause__) == ("session 'a' could not be read (OSError)", cause)
    assert (type(failure), type(prepare(Spy(None)).failure())) == (SourceFailed, BadInput)
    assert str(prepare(session_id="a").failure()) == "session 'a' cites itself"


def test_a_live_switch_changes_the_budget_from_the_next_assembly():
    small, large = Route("local", "small"), Route("hosted", "large")
    agent, waterfall = Spy(small), Waterfall()
    waterfall.listen(lambda agent, assembly, proceed: proceed(assembly) | {"route": agent.answer})
    with RouteObserver(waterfall) as observer:
        windows = {ROUTE: Capacity(100_000), small: Capacity(200_000), large: Capacity(1_000_000)}
        preparer = ReferencePreparer({"a": [user("x" * 999_999)]}, observer=observer, capacity=windows)

        def size_bytes():
            return preparer.prepare(ROUTE, ["a"], agent=agent).unwrap().snapshots[0].size_bytes

        sizes = [size_bytes()]
        for agent.answer in (small, large, None):
            sizes.append(size_bytes())
            waterfall.assemble(agent, {})
        assert [*sizes, size_bytes()] == [80_000, 80_000, 160_000, 800_000, 65_536]
    with pytest.raises(BadInput, match="give the preparer the observer"):
        ReferencePreparer({}).prepare(ROUTE, ["a"], agent=agent)
