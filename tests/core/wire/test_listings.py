import pytest

from routefit_core import Capacity, Missing, Source, read_listing
from routefit_core.wire.listings import has_no_listing, native_listing, next_page


def data(**entry):
    return {"data": [{"id": "m-2", "max_model_len": 7, "aliases": []}, {"id": "m", **entry}]}


def loaded(*instances):
    held = [{"id": name, "config": {"context_length": size}} for name, size in instances]
    return {"models": [{"key": "m", "max_context_length": 262_144, "loaded_instances": held}]}


CONFIGURED = {
    "llama.cpp": {
        "models": [{"name": "x"}],
        "data": [{"id": "x.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 4096, "n_ctx_train": 9}}],
    },
    "llama.cpp props": {"default_generation_settings": {"n_ctx": 4096}, "total_slots": 4},
    "vllm": data(max_model_len=4096),
    "vllm lora": {
        "data": [{"id": "m", "parent": "base", "max_model_len": None}, {"id": "base", "max_model_len": 4096}]
    },
    "ollama": {"models": [{"name": "m:latest", "context_length": 4096}]},
    "ollama by model": {"models": [{"model": "m", "context_length": 4096}]},
    "lm studio": loaded(("x", 4096)),
    "lm studio, two instances": loaded(("m:2", 9), ("m", 4096)),
    "lm studio, by instance": {"models": [loaded(("m", 4096))["models"][0] | {"key": "other"}]},
    "lm studio v0": data(state="loaded", max_context_length=262_144, loaded_context_length=4096),
    "openrouter": data(context_length=4096, top_provider={"context_length": 9}),
    "groq": data(context_window=4096),
    "mistral": {"data": [{"id": "m-2512", "aliases": ["m"], "max_context_length": 4096}]},
    "anthropic": data(max_input_tokens=4096, max_tokens=9),
    "gemini": {"models": [{"name": "models/m", "inputTokenLimit": 4096, "outputTokenLimit": 9}]},
    "one model": {"name": "m", "max_input_tokens": 4096},
    "a bare list": [{"id": "m", "context_length": 4096}],
}


@pytest.mark.parametrize("server", CONFIGURED)
def test_the_configured_window_is_read(server):
    assert read_listing(CONFIGURED[server], "m") == Capacity(4096, source=Source.SERVER)


@pytest.mark.parametrize(
    "listing",
    [
        data(meta={"n_ctx_train": 8192}),
        data(meta=None),
        data(state="not-loaded", max_context_length=262_144),
        data(max_input_tokens=None, max_tokens=64_000),
        data(context_length=0),
        data(context_length=-1),
        loaded(),
        loaded(("a", 1), ("b", 2)),
        {"model_info": {"llama.context_length": 40_960}},
        {"data": [{"id": "other", "max_model_len": 4096}]},
        {"data": [{"id": name, "owned_by": "llamacpp", "meta": {"n_ctx": 9}} for name in "ab"]},
    ],
)
def test_a_trained_window_or_another_model_s_is_never_taken(listing):
    assert read_listing(listing, "m") is Missing.CAPACITY


def test_input_caps_and_vision_are_read_where_stated():
    limits = {"max_context_window_tokens": 264, "max_prompt_tokens": 128}
    assert read_listing(data(capabilities={"limits": limits, "vision": False}), "m") == Capacity(
        264, 128, False, "server"
    )
    assert (
        read_listing(data(context_length="9", capabilities={"limits": {"max_prompt_tokens": 0}}), "m").input_tokens
        is None
    )
    for inputs, vision in ((["text"], False), (["text", "image"], True)):
        assert read_listing(data(context_length=9, architecture={"input_modalities": inputs}), "m").vision is vision


def test_paging_gives_a_query_and_never_a_host():
    assert next_page({"has_more": True, "last_id": "a/b\ud800"}) == "after_id=a%2Fb%3F"
    assert next_page({"nextPageToken": "t=\ud800"}) == "pageToken=t%3D%3F"
    assert next_page({"links": {"next": "https://elsewhere.example/models?offset=5?"}}) == "offset=5?"
    assert next_page({"has_more": False, "last_id": "a", "links": {"next": None}}) is None


@pytest.mark.parametrize(
    ("entries", "path"),
    [
        ([{"owned_by": "llamacpp"}], "props"),
        ([{"owned_by": "llamacpp"}] * 2, None),
        ([{"owned_by": "organization_owner"}], "api/v1/models"),
        ([{"id": "qwen3:8b"}], "api/ps"),
        ([{"id": "gpt-5"}, {"id": "ft:gpt-5:mine"}], None),
    ],
)
def test_only_a_recognised_local_server_is_asked_for_its_native_listing(entries, path):
    assert native_listing({"data": entries}) == path


def test_a_listing_that_is_not_offered_is_an_absence_and_an_outage_is_not():
    def absent(status):
        return has_no_listing(type("APIError", (Exception,), {"status_code": status})())

    assert [status for status in range(400, 600) if absent(status)] == [400, 401, 403, 404, 405, 501]
    assert not has_no_listing(KeyError())
