"""Load the offline catalogs."""

from functools import cache
from pathlib import Path

from returns.result import Result

from routefit.services.files import problem, read_json
from routefit_core import BadInput
from routefit_core.wire.catalogs import Catalog, Provider, listed, read_models_dev


@cache
def built_in_catalog() -> Catalog:
    """genai-prices' bundled data. Its own matcher is fuzzy, so only its ids are used."""
    from genai_prices.data import providers  # Slow to import.

    return {
        provider.id: Provider(
            provider.api_pattern, {model.id: listed(model.context_window) for model in provider.models}
        )
        for provider in providers
    }


def models_dev_catalog(path: Path) -> Result[Catalog, BadInput]:
    return read_json(path).bind(lambda document: read_models_dev(document).alt(lambda error: problem(path, error)))
