"""routefit for LangChain: `middleware=[RouteFitMiddleware(large)]`."""

from importlib.util import find_spec

if find_spec("langchain") is None:
    raise ImportError("routefit.langchain needs its extra: pip install 'routefit[langchain]'")

from routefit.langchain.middleware import MiddlewareOptions, RouteFitMiddleware
from routefit.langchain.step import RouteSkipped, RouteUnfit
from routefit.langchain.translation import route_of

__all__ = ["MiddlewareOptions", "RouteFitMiddleware", "RouteSkipped", "RouteUnfit", "route_of"]
