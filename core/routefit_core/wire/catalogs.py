"""Exact matching in an offline catalog of windows.

A route's endpoint, or else its provider's name, says who serves it. That provider's listing is then searched for the
model's id, less any parts that only say where or how the model is reached. No id is matched by likeness.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import TypeAlias

from attrs import frozen
from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, Missing, Source
from routefit_core.errors import BadInput, is_count
from routefit_core.routes import Route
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


Catalog: TypeAlias = Mapping[str, Provider]
_Windows: TypeAlias = dict[str, int | None]


def listed(window: object, input_cap: object = None, vision: bool | None = None) -> Capacity | None:
    """Make a catalog's entry. Catalogs write an unknown window as zero or null."""
    cap = input_cap if is_count(input_cap) else None
    return Capacity(window, cap, vision, Source.CATALOG) if is_count(window) else None


def catalog_capacity(catalog: Catalog, route: Route) -> Capacity | Missing:
    """Find a route by its exact id, or an exact id plus a date, in the listing of the provider that serves it."""
    route = _unwrapped(route)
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


def _unwrapped(route: Route) -> Route:
    """A framework's LiteLLM model names the real provider in its id, as in `gemini/gemini-2.5-pro`."""
    provider, _, model = route.model.partition("/")
    return Route(provider, model, route.endpoint) if route.provider == "litellm" and provider and model else route


def _serving_provider(catalog: Catalog, route: Route) -> str | None:
    """An endpoint outranks a name, because one SDK reaches many providers: LangChain calls Azure `openai`."""
    names = (route.provider, _PROVIDER_IDS.get(route.provider.replace("_", "-")))
    named = next((name for name in names if name in catalog), None)
    if route.endpoint is None:
        return named
    if re.match(_RENTED_HOST, route.endpoint):
        return None
    if named is not None and _is_own(catalog[named], route.endpoint):
        return named
    if not route.endpoint.startswith("https://"):  # A local port does not say which program listens on it.
        return None
    return next((name for name, provider in catalog.items() if _is_own(provider, route.endpoint)), None)


def _is_own(provider: Provider, endpoint: str) -> bool:
    pattern = provider.endpoint_pattern
    if pattern is None:
        return False
    # The match must end at a boundary: api.openai.com.example.net is somebody else's. A pattern that stops at a dot
    # leaves open only the top-level domain.
    return re.match(rf"(?:{pattern})(?:(?<=[/:])|(?:(?<=\.)[a-z]+)?(?![\w.-]))", endpoint) is not None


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
    own = {name: _by_agreement(_named_windows(name, provider)) for name, provider in by_id.items()}
    completed = {name: _with_resold(name, windows, own.get("openrouter", {})) for name, windows in own.items()}
    entry = cache(listed)  # Thousands of models share a few dozen windows.
    catalog = {}
    for name, provider in by_id.items():
        windows = _undisputed(name, _with_makers(name, completed))
        models = {model: entry(window) for model, window in windows.items()}
        catalog[name] = Provider(_endpoint_pattern(name, provider), models)
    return catalog


def _endpoint_pattern(provider_id: str, provider: object) -> str | None:
    patterns = (text_of(dig(provider, "api_pattern")), _MORE_ENDPOINTS.get(provider_id))
    return "|".join(pattern for pattern in patterns if pattern) or None


def _named_windows(provider_id: str, provider: object) -> Iterator[tuple[str, int | None]]:
    """Each plain id and alias in a provider's listing, with its window."""
    for model in map(fields, entries(dig(provider, "models"))):
        model_id, window = text_of(model.get("id")).lower(), model.get("context_window")
        if not is_count(window):
            yield _plain_id(provider_id, model_id), None
            continue
        aliases = [name for name in _exact_names(model.get("match")) if name != model_id and _is_alias(name, model_id)]
        for name in (model_id, *aliases):
            yield _plain_id(provider_id, name), window


def _exact_names(clause: object) -> list[str]:
    """The names that a match clause spells out. Prefixes, substrings and patterns are left out."""
    parts = fields(clause)
    if name := text_of(parts.get("equals")):
        return [name.lower()]
    return [name for alternative in entries(parts.get("or_")) for name in _exact_names(alternative)]


def _is_alias(name: str, model_id: str) -> bool:
    added_words = set(re.findall("[a-z]+", name)) - set(re.findall("[a-z]+", model_id))
    return added_words <= _ALIAS_WORDS


def _by_agreement(named_windows: Iterable[tuple[str, int | None]]) -> _Windows:
    """A name that is listed twice has a window only if both entries give the same one."""
    windows: _Windows = {}
    for name, window in named_windows:
        windows[name] = window if windows.get(name, window) == window else None
    return windows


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


def _with_makers(provider_id: str, listings: Mapping[str, _Windows]) -> _Windows:
    """A host's own entry stands, even one with no window. Its makers' entries supply the models that it omits."""
    windows: _Windows = {}
    for source in (*_MAKERS.get(provider_id, ()), provider_id):
        windows |= listings.get(source, {})
    return windows


def _undisputed(provider_id: str, windows: _Windows) -> _Windows:
    if provider_id == _DISPUTED_PROVIDER:
        return {}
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
