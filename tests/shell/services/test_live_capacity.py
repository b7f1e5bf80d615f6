import pytest

from routefit import Router, live_capacity
from routefit_core import Capacity, LookupFailed, Missing, Route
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


def test_a_failure_is_that_route_s_attempt_and_is_not_cached(api, provider):
    provider.pages["/v1/models"] = 503
    service = live_capacity({SMALL: api.client(provider.root)})
    chat = Router(dict.fromkeys([SMALL, LARGE], api.sender(provider.root)), capacity=service).conversation()
    assert isinstance(api.send(chat, [user("hi")]).unwrap().attempts[0], LookupFailed)
    provider.pages["/v1/models"] = 404
    assert api.send(chat, [user("hi")]).unwrap().route == SMALL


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
