"""routefit for LangChain: `middleware=[RouteFitMiddleware(large)]`."""

from importlib.util import find_spec

if find_spec("langchain") is None:
    raise ImportError("routefit.langchain needs its extra: pip install 'routefit[langchain]'")

from routefit.langchain.middleware import RouteFitMiddleware
from routefit.langchain.translation import RouteSkipped, RouteUnfit, route_of

__all__ = ["RouteFitMiddleware", "RouteSkipped", "RouteUnfit", "route_of"]
