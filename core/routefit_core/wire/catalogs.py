"""Exact matching in an offline catalog of windows.

A route's endpoint, or else its provider's name, says who serves it. That provider's listing is then searched for the
model's id, less any parts that only say where or how the model is reached. No id is matched by likeness.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache

from attrs import frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, is_count
from routefit_core.routes import Capacity, Missing, Route, Source
from routefit_core.wire.shapes import dig, entries, fields, text_of

# What pydantic-ai, LangChain and LiteLLM call a provider, by its id in genai-prices. Hyphens stand for underscores too.
_PROVIDER_NAMES = {
    "aws": ("bedrock", "bedrock-converse", "bedrock-mantle", "amazon-bedrock"),
    "azure": ("azure-ai", "azure-openai"),
    "cohere": ("cohere-chat",),
    "fireworks": ("fireworks-ai",),
    "google": (
        "gemini", "google-gla", "google-genai", "google-cloud", "google-vertex", "google-vertexai", "vertex-ai",
        "vertex-ai-beta",
    ),
    "mistral": ("mistralai",),
    "moonshotai": ("moonshot",),
    "openai": ("openai-chat", "openai-responses"),
    "together": ("together-ai",),
    "x-ai": ("xai",),
    "zhipuai": ("bigmodel",),
}  # fmt: skip
_PROVIDER_IDS = {name: provider for provider, names in _PROVIDER_NAMES.items() for name in names}

# The parts of an id that say where or how a model is reached, and not which model it is.
_WRAPPING = {
    "anthropic": r"-latest$",
    "aws": (
        r"^(?:arn:aws[\w-]*:bedrock:[\w-]*:\d*:(?:inference-profile|foundation-model)/)?"
        r"(?:(?:converse|invoke|mantle|[a-z]{2}(?:-[a-z]+)+-\d)/)*"
        r"(?:(?:us|us-gov|eu|apac|jp|au|ca|in|global|regional)\.)?"
        r"|-v1(?::0)?$|-1:0$"
    ),
    "azure": r"^(?:(?:us|eu|apac|global|global-standard|responses)/)+",
    "fireworks": r"^accounts/fireworks/(?:models|routers)/",
    "google": r"^(?:(?:projects/[^/]+/locations/[^/]+/)?publishers/[^/]+/models|models|google|meta)/|@default$",
    "openai": r"^responses/",
}
_WORD = re.compile("[a-z]+")
_DATE = r"(?:[-@]20\d{6}|-20\d\d-\d\d-\d\d|-\d\d-20\d\d)$"

# Hosts that a provider rents out. What answers there is the customer's own gateway or server.
_RENTED_HOST = r"(?:https?://)?[^/]*\.(?:azure-api\.net|modal\.run|modal\.direct)(?:[:/]|$)"

# The rest corrects and completes genai-prices, which is a table of prices first.
_MORE_ENDPOINTS = {"aws": r"https://bedrock-mantle\.[a-z0-9-]+\.api\.aws"}
# A host that runs a maker's own service has the maker's windows. A host of open weights chooses its own.
_MAKERS = {"azure": ("openai", "anthropic"), "google": ("anthropic",), "zai": ("zhipuai",)}
# OpenRouter passes these families on to their makers, so its listing is a second source for them.
_RESOLD = {"cohere": "cohere/command-", "google": "google/gemini-", "openai": "openai/"}
# Names that share a price are one model only if they differ by no other words. A `-chat` variant has a smaller window.
_ALIAS_WORDS = frozenset({"latest", "preview", "beta", "non", "reasoning", "codex", "max"})
# Windows that another source contradicts. Each is withheld only for as long as genai-prices gives this figure.
_DISPUTED_WINDOWS = {
    "aws": {"qwen.qwen3-coder-480b-a35b": 128_000},
    "azure": {"gpt-3.5-turbo": 16_385, "gpt-35-turbo": 16_385, "gpt-chat-latest": 400_000},
    "cerebras": {"llama3.1-8b": 32_768},
    "deepseek": {"deepseek-chat": 64_000, "deepseek-reasoner": 64_000, "deepseek-v3.2": 128_000},
    "fireworks": {"llama4-maverick-instruct-basic": 1_000_000},
    "groq": {"moonshotai/kimi-k2-instruct-0905": 131_072},
    "minimax": {"minimax-m2.1": 204_800, "minimax-m2.5": 204_800},
    "mistral": {"ministral-3b-2512": 131_072},
    "ovhcloud": {"mistral-7b-instruct-v0.3": 65_536, "mistral-nemo-instruct-2407": 65_536},
}
# LiteLLM's table contradicts most of this provider's windows.
_DISPUTED_PROVIDER = "github-copilot"


@frozen
class Provider:
    """A pattern for the start of a provider's own endpoints, and its models. `None` is an unknown window."""

    endpoint_pattern: str | None
    models: Mapping[str, Capacity | None]

    def owns(self, endpoint: str) -> bool:
        # The match must end at a boundary: api.openai.com.example.net is somebody else's. A pattern that stops at a dot
        # leaves open only the top-level domain.
        bounded = rf"(?:{self.endpoint_pattern})(?:(?<=[/:])|(?:(?<=\.)[a-z]+)?(?![\w.-]))"
        return self.endpoint_pattern is not None and re.match(bounded, endpoint) is not None


type Catalog = Mapping[str, Provider]
type _Windows = dict[str, int | None]


def listed(window: object, input_cap: object = None, vision: bool | None = None) -> Capacity | None:
    """Make a catalog's entry. Catalogs write an unknown window as zero or null."""
    if not is_count(window):
        return None
    cap = input_cap if is_count(input_cap) else None
    return Capacity(window_tokens=window, input_tokens=cap, vision=vision, source=Source.CATALOG)


def catalog_capacity(catalog: Catalog, route: Route) -> Capacity | Missing:
    """Find a route by its exact id, or an exact id plus a date, in the listing of the provider that serves it."""
    provider, _, model = route.model.partition("/")
    if route.provider == "litellm" and provider and model:  # Its ids name the real provider: `gemini/gemini-2.5-pro`.
        route = Route(provider, model, route.endpoint)
    provider_id = _serving_provider(catalog, route)
    if provider_id is None:
        return Missing.ADAPTER
    models = catalog[provider_id].models
    plain = _plain_id(provider_id, route.model)
    for name in (route.model, plain, re.sub(_DATE, "", plain)):
        if name in models:
            return models[name] or Missing.CAPACITY
    return Missing.CAPACITY


def profile_capacity(catalog: Callable[[], Catalog], route: Route, window: object) -> Capacity | None:
    """Read a framework's profile, unless it merely repeats a well-known name's window at another endpoint."""
    if is_count(window) and route.endpoint is not None:
        at_home = Route(route.provider, route.model)
        is_away = _serving_provider(catalog(), route) != _serving_provider(catalog(), at_home)
        if is_away and isinstance(catalog_capacity(catalog(), at_home), Capacity):
            return None
    return listed(window)


def _serving_provider(catalog: Catalog, route: Route) -> str | None:
    """An endpoint outranks a name, because one SDK reaches many providers: LangChain calls Azure `openai`."""
    names = (route.provider, _PROVIDER_IDS.get(route.provider.replace("_", "-")))
    named = next((name for name in names if name in catalog), None)
    if route.endpoint is None:
        return named
    if re.match(_RENTED_HOST, route.endpoint):
        return None
    if named is not None and catalog[named].owns(route.endpoint):
        return named
    if not route.endpoint.startswith("https://"):  # A local port does not say which program listens on it.
        return None
    return next((name for name, provider in catalog.items() if provider.owns(route.endpoint)), None)


def _plain_id(provider_id: str, model: str) -> str:
    """An id in lower case, without the parts that only say where or how the model is reached.

    >>> _plain_id("aws", "eu.amazon.nova-pro-v1:0")
    'amazon.nova-pro'
    """
    wrapping = _WRAPPING.get(provider_id)
    return re.sub(wrapping, "", model.lower()) if wrapping else model.lower()


def read_genai_prices(providers: object) -> Catalog:
    """Read genai-prices' list of providers, as objects or as plain data. Its matcher is fuzzy, so it is not used."""
    by_id = {text_of(dig(provider, "id")): provider for provider in entries(providers)}
    own = {name: _own_windows(name, provider) for name, provider in by_id.items()}
    completed = {name: _with_resold(name, windows, own.get("openrouter", {})) for name, windows in own.items()}
    entry = cache(listed)  # Thousands of models share a few dozen windows.
    catalog = {}
    for name, provider in by_id.items():
        patterns = filter(None, (text_of(dig(provider, "api_pattern")), _MORE_ENDPOINTS.get(name)))
        models = {model: entry(window) for model, window in _served_windows(name, completed).items()}
        catalog[name] = Provider("|".join(patterns) or None, models)
    return catalog


def _own_windows(provider_id: str, provider: object) -> _Windows:
    """Each plain id and alias in a provider's listing. One that is listed twice has a window only if both agree."""
    windows: _Windows = {}
    for model in map(fields, entries(dig(provider, "models"))):
        model_id = text_of(model.get("id")).lower()
        window = model["context_window"] if is_count(model.get("context_window")) else None
        words = _ALIAS_WORDS.union(_WORD.findall(model_id))
        aliases = [name for name in _exact_names(model.get("match")) if words.issuperset(_WORD.findall(name))]
        for name in (model_id, *aliases) if window else (model_id,):
            plain = _plain_id(provider_id, name)
            windows[plain] = window if windows.get(plain, window) == window else None
    return windows


def _exact_names(clause: object) -> list[str]:
    """The names that a match clause spells out. Prefixes, substrings and patterns are left out."""
    parts = fields(clause)
    if name := text_of(parts.get("equals")):
        return [name.lower()]
    return [name for alternative in entries(parts.get("or_")) for name in _exact_names(alternative)]


def _with_resold(provider_id: str, own: _Windows, reseller: _Windows) -> _Windows:
    """Fill a maker's gaps from the reseller's listing, and drop the windows that it contradicts."""
    family = _RESOLD.get(provider_id)
    if family is None:
        return own
    windows = dict(own)
    for resold_id, theirs in reseller.items():
        if theirs is not None and resold_id.startswith(family) and ":" not in resold_id:  # A colon marks a price plan.
            name = resold_id.partition("/")[2]
            ours = own.get(name) or theirs
            is_only_rounding = 10 * abs(ours - theirs) <= theirs  # As between 1,000,000 and 1,048,576.
            windows[name] = ours if is_only_rounding else None
    return windows


def _served_windows(provider_id: str, listings: Mapping[str, _Windows]) -> _Windows:
    """A host's own entry stands, even one with no window. Its makers' entries supply the models that it omits."""
    if provider_id == _DISPUTED_PROVIDER:
        return {}
    sources = (*_MAKERS.get(provider_id, ()), provider_id)
    windows = {name: window for source in sources for name, window in listings.get(source, {}).items()}
    disputed = _DISPUTED_WINDOWS.get(provider_id, {})
    return windows | {name: None for name, window in disputed.items() if windows.get(name) == window}


def read_models_dev(document: object) -> Result[Catalog, BadInput]:
    """Read a parsed models.dev `api.json`."""
    catalog = {
        name: Provider(
            re.escape(text_of(dig(provider, "api")).rstrip("/")) or None,
            {model: _models_dev_entry(entry) for model, entry in fields(dig(provider, "models")).items()},
        )
        for name, provider in fields(document).items()
    }
    if not any(provider.models for provider in catalog.values()):
        return Failure(BadInput("it is not a models.dev catalog: no provider has 'models'"))
    return Success(catalog)


def _models_dev_entry(entry: object) -> Capacity | None:
    inputs = entries(dig(entry, "modalities", "input"))
    return listed(dig(entry, "limit", "context"), dig(entry, "limit", "input"), "image" in inputs if inputs else None)
