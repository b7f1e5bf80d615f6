"""routefit for LangChain: `middleware=[ModelFallbackMiddleware(large), RouteFitMiddleware()]`."""

from importlib.util import find_spec

if find_spec("langchain") is None:
    raise ImportError("routefit.langchain needs its extra: pip install 'routefit[langchain]'")

from routefit.langchain.middleware import RouteFitMiddleware, RouteSkipped
from routefit.langchain.translation import route_of

__all__ = ["RouteFitMiddleware", "RouteSkipped", "route_of"]
