"""The subject of every number, and a token count that keeps it."""

import re
from functools import cached_property

import xxhash
from attrs import field, frozen

from routefit_core.errors import BadInput, at_least, quoted

UNNAMED = "unnamed"
"""The model of a framework's route that has no name. Nothing tells two apart, so they leave no evidence."""

# The second form of credentials is a password with a bare "/", "?" or "#": what follows its colon is no port.
_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*://)?(?:[^/?#]*@|[^/:@\[]*:(?!\d+(?:[/?#]|$)).*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*).*",
    re.DOTALL,
)


def _without_secrets(endpoint: object) -> str | None:
    """Routes are logged and stored, so a URL loses its credentials and query."""
    if endpoint is None:
        return None
    return _URL.sub(lambda url: f"{url['scheme'] or ''}{url['host']}".lower() + url["path"], str(endpoint)).rstrip("/")


@frozen(cache_hash=True)
class Route:
    """One model at one place. Two routes share nothing unless they are equal.

    >>> print(Route("local", "qwen3:8b", endpoint="http://me:secret@127.0.0.1:8080/v1/"))
    local/qwen3:8b at http://127.0.0.1:8080/v1
    >>> Route("openai", "gpt-5", endpoint="https://api.openai.com/v1/") == Route("openai", "gpt-5")
    True
    """

    provider: str
    model: str
    endpoint: str | None = field(default=None, converter=_without_secrets)

    def __attrs_post_init__(self) -> None:
        home = f"https://api.{self.provider}.com"
        if self.endpoint in ("", home, f"{home}/v1"):
            object.__setattr__(self, "endpoint", None)
        for name in (self.provider, self.model, self.endpoint or home):
            if not isinstance(name, str) or not name or not name.isprintable():
                raise BadInput(f"a route's provider, model and endpoint must be printable text, not {quoted(name)}")

    @cached_property
    def key(self) -> str:
        """What a ledger knows the route by. It shows none of the route's names."""
        return xxhash.xxh3_64_hexdigest(f"{self.provider}\n{self.model}\n{self.endpoint or ''}".encode())

    def __str__(self) -> str:
        return f"{self.provider}/{self.model}" + (f" at {self.endpoint}" if self.endpoint else "")


@frozen
class Reading:
    """The prompt tokens that a route counted. It says nothing about any other route."""

    route: Route
    tokens: int = field(validator=at_least(0))

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.route, Route):
            raise BadInput(f"a reading needs the Route that it was taken on, not {quoted(self.route)}")


@frozen
class Assembled:
    """A completed prompt assembly, with the route that it captured, if any."""

    route: Route | None


def choose_route(assembled: Assembled | None, options: Route | None) -> Route | None:
    """The latest completed assembly decides, even when it has no route. Before the first, the agent's options do."""
    return options if assembled is None else assembled.route
