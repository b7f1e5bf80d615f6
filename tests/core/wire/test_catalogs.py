import pytest

from routefit_core import Capacity, Missing, Route, Source
from routefit_core.wire.catalogs import (
    Provider,
    catalog_capacity,
    listed,
    profile_capacity,
    read_genai_prices,
    read_models_dev,
)

KNOWN = {
    "acme": Provider(r"https://api\.acme\.ai", {"big": listed(100), "big-20260101": None, "big-mini": listed(50)}),
    "aws": Provider(r"https://aws\.", {"m": listed(7)}),
}


def model(name, window, *aliases):
    clauses = [{"starts_with": name}, *({"equals": alias} for alias in aliases)]
    return {"id": name, "context_window": window, "match": {"or_": clauses}}


def provider(name, pattern, *models):
    return {"id": name, "api_pattern": pattern, "models": list(models)}


PRICES = read_genai_prices([
    provider(
        "openai", r"https://api\.openai\.com",
        model("g-1", 100, "g-1-latest", "g-1-0613", "g-1-chat"), model("g-2", 200), model("g-3", 300),
    ),
    provider("anthropic", r"https://api\.anthropic\.com", model("c-1", 110), model("c-2-latest", 120)),
    provider("azure", r"https://\w+\.(?:openai\.azure\.com|azure-api\.net)", model("g-2", 150), model("g-3", None)),
    provider(
        "aws", r"https://bedrock-runtime\.[a-z0-9-]+\.amazonaws\.com(/|$)",
        model("regional.maker.a-v1:0", 130), model("global.maker.a-v1:0", 130),
        model("regional.maker.b", 140), model("global.maker.b", 900),
    ),
    provider(
        "google", r"https://[\w-]+\.googleapis\.com",
        model("gemini-pro", None), model("gemini-flash", 1_000), model("gemini-image", 1_000),
    ),
    provider(
        "openrouter", r"https://openrouter\.ai",
        model("google/gemini-pro", 1_048), model("google/gemini-flash", 1_048), model("google/gemini-image", 32),
        model("google/gemma", 64), model("google/gemini-pro:free", 8),
    ),
    provider("moonshotai", r"https://api\.moonshot\.", model("Kimi", 160)),
    provider("github-copilot", r"https://api\.githubcopilot\.com", model("g-1", 64)),
])  # fmt: skip


def window_of(*route):
    found = catalog_capacity(PRICES, Route(*route))
    return found.window_tokens if isinstance(found, Capacity) else found


@pytest.mark.parametrize(
    ("route", "found"),
    [
        (Route("acme", "big"), listed(100)),
        (Route("acme", "big-2026-03-01"), listed(100)),
        (Route("acme", "big-mini@20260301"), listed(50)),
        (Route("acme", "big-20260101"), Missing.CAPACITY),
        (Route("acme", "big-chat-latest"), Missing.CAPACITY),
        (Route("acme", "big:1.5b"), Missing.CAPACITY),
        (Route("acme", "big", "https://api.acme.ai/v1"), listed(100)),
        (Route("acme", "big", "https://api.acme.ai.example.net"), Missing.ADAPTER),
        (Route("acme", "big", "http://127.0.0.1:8080"), Missing.ADAPTER),
        (Route("bedrock", "m", "https://aws.example"), listed(7)),
        (Route("other", "big"), Missing.ADAPTER),
    ],
)
def test_a_catalog_matches_exactly_and_only_at_the_provider_s_own_endpoint(route, found):
    assert catalog_capacity(KNOWN, route) == found


def test_a_profile_is_a_catalog_s_word_and_does_not_follow_a_name_to_another_server():
    for trusted in (
        Route("acme", "big"),
        Route("acme", "big", "https://api.acme.ai"),
        Route("acme", "mine", "http://h"),
    ):
        assert profile_capacity(lambda: KNOWN, trusted, 9) == Capacity(9, source=Source.CATALOG)
    assert profile_capacity(lambda: KNOWN, Route("acme", "big", "http://h"), 100) is None


def test_a_models_dev_file_gives_input_caps_and_takes_zero_for_unknown():
    models = {
        "m": {"limit": {"context": 400, "input": 272}, "modalities": {"input": ["text", "image"]}},
        "text": {"limit": {"context": 9, "input": 0}, "modalities": {"input": ["text"]}},
        "bare": {"limit": {"context": 9}},
        "zero": {"limit": {"context": 0}},
    }
    catalog = read_models_dev({"p": {"api": "https://p.ai/X/", "models": models}, "q": {"models": models}}).unwrap()
    assert [catalog_capacity(catalog, Route("p", name, "https://p.ai/X")) for name in models] == [
        Capacity(400, 272, True, Source.CATALOG), listed(9, vision=False), listed(9), Missing.CAPACITY,
    ]  # fmt: skip
    assert catalog_capacity(catalog, Route("q", "m", "/anywhere")) is Missing.ADAPTER
    assert "not a models.dev catalog" in str(read_models_dev({"p": {}}).failure())


@pytest.mark.parametrize("name", ["google", "gemini", "google-cloud", "google_genai", "google_vertexai", "vertex_ai"])
def test_each_framework_s_name_for_a_provider_finds_it(name):
    assert window_of(name, "gemini-flash") == window_of("litellm", f"{name}/gemini-flash") == 1_000


@pytest.mark.parametrize(
    ("route", "found"),
    [
        (("bedrock", "maker.a"), 130),
        (("bedrock", "eu.maker.a-v1"), 130),
        (("bedrock", "converse/us-gov-west-1/us-gov.maker.a-20260101-v1:0"), 130),
        (("aws", "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.maker.a-v1:0"), 130),
        (("aws", "arn:aws:bedrock:us-east-1:123456789012:provisioned-model/maker.a"), Missing.CAPACITY),
        (("bedrock", "maker.a-v2:0"), Missing.CAPACITY),
        (("bedrock", "maker.a-v1:0:24k"), Missing.CAPACITY),
        (("bedrock", "mine.maker.a"), Missing.CAPACITY),
        (("gemini", "models/gemini-flash"), 1_000),
        (("vertex_ai", "c-1@default"), 110),
        (("azure", "eu/g-1-2026-01-01"), 100),
        (("azure", "us-gov/g-1"), Missing.CAPACITY),
        (("anthropic", "c-2-20260101"), 120),
        (("moonshot", "kimi"), 160),
        (("openai", "eu.g-1"), Missing.CAPACITY),
    ],
)
def test_an_id_loses_only_the_parts_that_say_where_the_model_is_reached(route, found):
    assert window_of(*route) == found


@pytest.mark.parametrize(
    ("route", "found"),
    [
        (("openai", "g-2", "https://mine.openai.azure.com/openai/deployments/g-2"), 150),
        (("anthropic", "us.maker.a", "https://bedrock-runtime.us-east-1.amazonaws.com"), 130),
        (("bedrock-mantle", "maker.a", "https://bedrock-mantle.us-east-1.api.aws/v1"), 130),
        (("openai", "kimi", "https://api.moonshot.cn/v1"), 160),
        (("openai", "g-1", "https://api.moonshot.cn/v1"), Missing.CAPACITY),
        (("moonshot", "kimi", "https://api.moonshot.example.net"), Missing.ADAPTER),
        (("azure", "g-1", "https://mine.openai.azure.com.example.net"), Missing.ADAPTER),
        (("azure", "g-1", "https://mine.azure-api.net"), Missing.ADAPTER),
        (("litellm", "openai/g-1", "http://127.0.0.1:4000"), Missing.ADAPTER),
    ],
)
def test_an_endpoint_says_whose_listing_applies(route, found):
    assert window_of(*route) == found


def test_a_profile_does_not_follow_a_name_to_another_provider():
    assert profile_capacity(lambda: PRICES, Route("openai", "g-1", "https://api.moonshot.cn/v1"), 100) is None


def test_a_host_has_its_maker_s_window_only_for_a_model_that_it_does_not_list():
    assert [window_of("azure", name) for name in ("g-1", "g-2", "g-3")] == [100, 150, Missing.CAPACITY]


def test_an_alias_counts_unless_it_names_another_variant():
    assert window_of("openai", "g-1-latest") == window_of("openai", "g-1-0613") == 100
    assert window_of("openai", "g-1-chat") is window_of("openai", "g-1-mini") is Missing.CAPACITY


def test_a_reseller_fills_gaps_only_in_a_family_that_it_passes_on():
    assert window_of("gemini", "gemini-pro") == 1_048
    assert window_of("gemini", "gemma") is window_of("gemini", "gemini-pro:free") is Missing.CAPACITY


def test_a_window_that_sources_disagree_on_is_unknown():
    for route in (("gemini", "gemini-image"), ("bedrock", "us.maker.b"), ("github-copilot", "g-1")):
        assert window_of(*route) is Missing.CAPACITY


@pytest.mark.parametrize(("window", "found"), [(64_000, Missing.CAPACITY), (128_000, listed(128_000))])
def test_a_disputed_window_is_withheld_until_it_is_corrected(window, found):
    catalog = read_genai_prices([provider("deepseek", None, model("deepseek-chat", window))])
    assert catalog_capacity(catalog, Route("deepseek", "deepseek-chat")) == found
