"""One router, 1,000 conversations at once."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from itertools import count
from time import sleep

from routefit import Router
from routefit_core import Ledger, Route, routing
from routefit_core.fallback.evidence import Counted
from tests.support.provider import LARGE, SMALL, assistant, chunk, user
from tests.support.simulation import counted, too_long

CONVERSATIONS = 1_000


class Request(dict):
    """A request that can be seen to be collected."""


def events(route, request):
    """Odd conversations are too long for the small route. A count ends in the conversation's number."""
    number = request["number"]
    return (
        [chunk(), too_long()]
        if route == SMALL and number % 2
        else [chunk(assistant()), chunk(), counted(1_000 + number)]
    )


def assert_own(ledger, number):
    assert all(one.finding == Counted(1_000 + number) for one in ledger.evidence if isinstance(one.finding, Counted))
    assert number % 2 or all(isinstance(one.finding, Counted) for one in ledger.evidence)


def test_threads_share_a_router_and_no_evidence():
    def send(route, request):
        sleep(0)
        return iter(events(route, request)) if request.get("stream") else events(route, request)[-1]

    router = Router(dict.fromkeys([SMALL, LARGE], send))

    def converse(number):
        chat, request = router.conversation(), Request(messages=[user("the same text")], number=number)
        first = chat.send(request).unwrap()
        with chat.stream(request).unwrap() as stream:
            list(stream)
        assert_own(chat.ledger, number)
        assert first.route == stream.route == (LARGE if number % 2 else SMALL)
        assert [attempt.skip for attempt in stream.served.attempts] == [True] * (number % 2)
        return weakref.ref(request)

    with ThreadPoolExecutor(64) as pool:
        requests = list(pool.map(converse, range(1, CONVERSATIONS + 1)))
    gc.collect()
    assert not any(request() for request in requests)


def test_tasks_cancelled_at_every_await_leave_no_open_stream_and_nothing_retained():
    open_streams, alive, outcomes, cancelled_at = set(), weakref.WeakSet(), {}, set()
    countdowns = {}

    async def pause(number, place):
        """Each conversation is cancelled at a different one of its awaits, or at none."""
        task, awaits = countdowns[number]
        if next(awaits) == number // 2 % 20:
            cancelled_at.add(place)
            task.cancel()
        await asyncio.sleep(0)

    class Events:
        def __init__(self, route, request):
            self.number, self.unsent = request["number"], events(route, request)
            open_streams.add(self)
            alive.add(self)

        def __aiter__(self):
            return self

        async def __anext__(self):
            await pause(self.number, "event")
            if not self.unsent:
                raise StopAsyncIteration
            return self.unsent.pop(0)

        async def aclose(self):
            await pause(self.number, "close")
            open_streams.remove(self)

    async def send(route, request):
        await pause(request["number"], "send")
        return Events(route, request)

    own_number = ContextVar("number")

    async def capacity(route):
        await pause(own_number.get(), "lookup")

    async def sessions(session_id):
        await pause(int(session_id), "read")
        return [user("old")]

    router = Router(dict.fromkeys([SMALL, LARGE], send), capacity=capacity)

    async def converse(number):
        own_number.set(number)
        countdowns[number] = (asyncio.current_task(), count())
        alive.add(chat := router.conversation(sessions=sessions))
        try:
            result = await chat.astream({"messages": [user("the same text")], "number": number}, cite=[str(number)])
            async with result.unwrap() as stream:
                async for _ in stream:
                    await pause(number, "host")
        finally:
            outcomes[number] = chat.ledger

    async def together():
        tasks = [asyncio.create_task(converse(number)) for number in range(1, CONVERSATIONS + 1)]
        ends = {type(end) for end in await asyncio.gather(*tasks, return_exceptions=True)}
        await asyncio.sleep(0.01)
        assert len(asyncio.all_tasks()) == 1
        return ends

    assert asyncio.run(together()) == {asyncio.CancelledError, type(None)}
    assert (open_streams, cancelled_at) == (set(), {"lookup", "read", "send", "event", "host", "close"})
    for number, ledger in outcomes.items():
        assert_own(ledger, number)
    assert Ledger() in outcomes.values()
    countdowns.clear()
    gc.collect()
    assert len(alive) == 0


def test_the_steps_of_a_very_long_history_run_outside_the_event_loop(monkeypatch):
    threads, step = set(), routing.step
    monkeypatch.setattr(routing, "step", lambda *given: threads.add(threading.current_thread()) or step(*given))

    async def answer(_route, _request):
        return "ok"

    for length, is_in_the_loop in ((999, True), (1_001, False)):
        threads.clear()
        chat = Router({Route("local", "m"): answer}).conversation()
        asyncio.run(chat.asend({"messages": [{"role": "user", "content": "Hello."}] * length})).unwrap()
        assert (threading.main_thread() in threads) == is_in_the_loop
