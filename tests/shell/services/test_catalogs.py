import subprocess
import sys

import pytest

from routefit.services.capacity import built_in_catalog
from routefit_core import Missing, Route
from routefit_core.wire.catalogs import catalog_capacity


def test_genai_prices_is_imported_only_when_the_catalog_is_needed_and_stays_usable():
    program = """
import sys
from routefit.services.capacity import built_in_catalog

assert not [name for name in sys.modules if name.startswith(("genai_prices", "pydantic"))]
assert built_in_catalog()
import genai_prices

assert genai_prices.calc_price(genai_prices.Usage(input_tokens=1_000), "gpt-4o").total_price > 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_missing_package_is_reported_as_an_import_would(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    with pytest.raises(ModuleNotFoundError, match="genai_prices"):
        built_in_catalog.__wrapped__()


@pytest.mark.parametrize(
    ("route", "window"),
    [
        (Route("google", "gemini-2.5-pro", "https://generativelanguage.googleapis.com/"), 1_048_576),
        (Route("google_genai", "models/gemini-2.5-pro"), 1_048_576),
        (Route("google-cloud", "gemini-2.5-pro", "https://europe-west4-aiplatform.googleapis.com/"), 1_048_576),
        (Route("anthropic", "claude-opus-4-1@20250805", "https://us-east5-aiplatform.googleapis.com/v1"), 200_000),
        (Route("anthropic", "claude-sonnet-4-20250514"), 200_000),
        (Route("openai", "gpt-4o-mini", "https://mine.openai.azure.com/openai/deployments/gpt-4o-mini"), 128_000),
        (Route("azure_ai", "claude-opus-4-5", "https://mine.services.ai.azure.com/anthropic"), 200_000),
        (Route("aws", "eu.anthropic.claude-opus-4-5-20251101-v1:0"), 200_000),
        (Route("bedrock", "apac.amazon.nova-lite-v1:0", "https://bedrock-runtime.ap-south-1.amazonaws.com"), 300_000),
        (Route("fireworks_ai", "accounts/fireworks/models/gpt-oss-120b"), 131_072),
        (Route("cohere", "command-a-03-2025", "https://api.cohere.com"), 256_000),
        (Route("xai", "grok-4", "https://api.x.ai/v1"), 256_000),
    ],
    ids=str,
)
def test_common_models_have_their_windows_as_the_frameworks_name_them(route, window):
    assert catalog_capacity(built_in_catalog(), route).window_tokens == window


@pytest.mark.parametrize(
    "route",
    [
        Route("openai", "gpt-5.2-chat-latest"),
        Route("deepseek", "deepseek-r1:1.5b"),
        Route("ollama", "gpt-oss-20b"),
        Route("openai", "gpt-4o", "https://api.groq.com/openai/v1"),
        Route("gemini", "gemini-2.5-pro", "https://gateway.example.net"),
    ],
    ids=str,
)
def test_a_similar_name_or_another_endpoint_gets_no_window(route):
    assert isinstance(catalog_capacity(built_in_catalog(), route), Missing)
