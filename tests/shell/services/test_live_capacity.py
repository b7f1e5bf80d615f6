import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from routefit import Router, live_capacity
from routefit_core import Capacity, Missing, Route
from tests.support.provider import LARGE, SMALL, user


def test_pages_are_followed_and_the_answer_is_cached_until_it_expires(api, provider):
    now = [0]
    provider.pages = {
        "/v1/models": {"data": [{"id": "other"}], "has_more": True, "last_id": "other"},
        "/v1/models?after_id=other": {"data": [], "links": {"next": "https://elsewhere.invalid/models?offset=2"}},
        "/v1/models?offset=2": {"data": [{"id": "small", "max_input_tokens": 1_000}]},
    }
    service = live_capacity({SMALL: api.client(provider.root)}, clock=lambda: now[0])
    chat = Router({SMALL: api.sender(provider.root)}, capacity=service).conversation()
    gets = []
    for now[0] in (0, 59, 60):
        assert api.send(chat, [user("hi")]).unwrap().verdict.limit_tokens == 1_000
        gets.append(len(provider.gets))
    assert gets == [3, 3, 6]


def test_a_failed_lookup_costs_no_route_and_the_last_good_answer_is_kept(api, provider):
    service = live_capacity({SMALL: api.client(provider.root)}, cache_seconds=0)
    chat = Router(dict.fromkeys([SMALL, LARGE], api.sender(provider.root)), capacity=service).conversation()
    seen = []
    for provider.pages["/v1/models"] in (503, {"data": [{"id": "small", "max_model_len": 1_000}]}, 429):
        served = api.send(chat, [user("hi")]).unwrap()
        seen.append((served.route, served.verdict.limit_tokens))
    assert seen == [(SMALL, None), (SMALL, 1_000), (SMALL, 1_000)]


@pytest.mark.parametrize("is_async", [False, True])
def test_concurrent_turns_share_one_hanging_lookup_and_none_waits_for_its_end(monkeypatch, is_async):
    monkeypatch.setattr("routefit.services.capacity.WAIT_SECONDS", 0.05)
    asked, released = [], threading.Event()

    def hanging(route):
        asked.append(route)
        released.wait(60)

    router = Router({SMALL: lambda *_: "ok"}, capacity=hanging)

    async def together():
        return await asyncio.gather(*(router.conversation().asend({"input": "hi"}) for _ in range(8)))

    with ThreadPoolExecutor(8) as pool:
        in_threads = pool.map(lambda _: router.conversation().send({"input": "hi"}), range(0 if is_async else 8))
        results = [*in_threads, *(asyncio.run(together()) if is_async else ())]
    released.set()
    assert ([result.unwrap().route for result in results], asked) == ([SMALL] * 8, [SMALL])


@pytest.mark.parametrize(
    ("owner", "path", "native"),
    [
        ("llamacpp", "/props", {"default_generation_settings": {"n_ctx": 4_096}}),
        ("library", "/api/ps", {"models": [{"name": "m:1b", "context_length": 4_096}]}),
        (
            "organization_owner",
            "/api/v1/models",
            {"models": [{"key": "m:1b", "loaded_instances": [{"config": {"context_length": 4_096}}]}]},
        ),
    ],
)
def test_a_local_server_is_asked_where_it_keeps_its_window(provider, owner, path, native):
    route = Route("local", "m:1b")
    provider.pages = {"/v1/models": {"data": [{"id": "m:1b", "owned_by": owner}]}, path: native}
    service = live_capacity({route: provider.openai()})
    assert service(route) == Capacity(4_096, source="server")
    assert service(Route("another", "m:1b")) is Missing.ADAPTER


def test_endless_paging_ends(provider):
    provider.pages["/v1/models"] = provider.pages["/v1/models?after_id=a"] = {"has_more": True, "last_id": "a"}
    assert live_capacity({SMALL: provider.openai()})(SMALL) is Missing.CAPACITY
