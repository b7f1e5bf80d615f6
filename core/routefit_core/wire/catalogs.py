"""Exact matching in an offline catalog of windows."""

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from attrs import frozen
from returns.result import Failure, Result, Success

from routefit_core.capacity import Capacity, Missing, Source
from routefit_core.checks import is_count
from routefit_core.errors import BadInput
from routefit_core.routes import Route
from routefit_core.wire.shapes import dig, entries, fields, text_of

_DATE = re.compile(r"(?:[-@]20\d{6}|-20\d\d-\d\d-\d\d)\Z")
_OTHER_NAMES = {
    "gemini": "google", "google-gla": "google", "google_genai": "google", "bedrock": "aws", "xai": "x-ai",
    "mistralai": "mistral",
}  # fmt: skip


@frozen
class Provider:
    """A pattern for the start of a provider's own endpoints, and its models. `None` is an unknown window."""

    endpoint_pattern: str | None
    models: Mapping[str, Capacity | None]


Catalog: TypeAlias = Mapping[str, Provider]


def listed(window: object, input_cap: object = None, vision: bool | None = None) -> Capacity | None:
    """Make a catalog's entry. Catalogs write an unknown window as zero or null."""
    cap = input_cap if is_count(input_cap) else None
    return Capacity(window, cap, vision, Source.CATALOG) if is_count(window) else None


def catalog_capacity(catalog: Catalog, route: Route) -> Capacity | Missing:
    """Find a route by its exact id, or an exact id plus a date, and only at its provider's own endpoint."""
    provider = catalog.get(route.provider) or catalog.get(_OTHER_NAMES.get(route.provider, ""))
    if provider is None or not (route.endpoint is None or _is_own(provider, route.endpoint)):
        return Missing.ADAPTER
    name = route.model if route.model in provider.models else _DATE.sub("", route.model)
    return provider.models.get(name) or Missing.CAPACITY


def _is_own(provider: Provider, endpoint: str) -> bool:
    pattern = provider.endpoint_pattern
    # The match must end at a boundary: api.openai.com.example.net is somebody else's.
    return pattern is not None and re.match(rf"(?:{pattern})(?:(?<=[./:])|(?![\w.-]))", endpoint) is not None


def profile_capacity(catalog: Callable[[], Catalog], route: Route, window: object) -> Capacity | None:
    """Read a framework's profile, unless it merely repeats a well-known name's window at another endpoint."""
    if is_count(window) and route.endpoint is not None and catalog_capacity(catalog(), route) is Missing.ADAPTER:
        at_home = catalog_capacity(catalog(), Route(route.provider, route.model))
        if isinstance(at_home, Capacity):
            return None
    return listed(window)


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
