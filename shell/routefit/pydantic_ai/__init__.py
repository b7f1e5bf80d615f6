"""routefit for pydantic-ai: `Agent(small, capabilities=[ModelFallback(large), RouteFit()])`."""

from importlib.util import find_spec

if find_spec("pydantic_ai") is None:
    raise ImportError("routefit.pydantic_ai needs its extra: pip install 'routefit[pydantic-ai]'")

from routefit.pydantic_ai.capability import RouteFit
from routefit.pydantic_ai.translation import RouteSkipped, RouteUnfit, route_of

__all__ = ["RouteFit", "RouteSkipped", "RouteUnfit", "route_of"]
