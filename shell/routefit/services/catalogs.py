"""Load the offline catalogs."""

import builtins
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

from returns.result import Result

from routefit.services.files import problem, read_json
from routefit_core import BadInput
from routefit_core.wire.catalogs import Catalog, read_genai_prices, read_models_dev


@cache
def built_in_catalog() -> Catalog:
    """genai-prices' bundled data."""
    return read_genai_prices(_as_plain_data(_module_code("genai_prices", "data"))["providers"])


def _module_code(package: str, module: str) -> CodeType:
    """Get a module's code as an import would, but without running its package's `__init__`."""
    name = f"{package}.{module}"
    parent = find_spec(package)
    spec = parent and PathFinder.find_spec(name, parent.submodule_search_locations or [])
    get_code = spec and getattr(spec.loader, "get_code", None)
    code = get_code(name) if get_code else None
    if not isinstance(code, CodeType):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return code


def _as_plain_data(code: CodeType) -> dict[str, Any]:
    """Run a generated data module in a private namespace, where its package's classes build dicts.

    The real classes would bring in pydantic and an HTTP client, and validate every price. Nothing is added to
    `sys.modules` under the package's name, so the host program's own import of it is unaffected.
    """
    classes = SimpleNamespace(**{name: _keywords for name in code.co_names if name[0].isupper()})

    def import_module(name: str, scope: Any, local_scope: Any, names: Any, level: int) -> object:
        is_relative = level > 0
        return classes if is_relative else builtins.__import__(name, scope, local_scope, names)

    namespace: dict[str, Any] = {"__builtins__": {**vars(builtins), "__import__": import_module}}
    exec(code, namespace)
    return namespace


def _keywords(*_: object, **keywords: object) -> dict[str, object]:
    return keywords


def models_dev_catalog(path: Path) -> Result[Catalog, BadInput]:
    return read_json(path).bind(lambda document: read_models_dev(document).alt(lambda error: problem(path, error)))
