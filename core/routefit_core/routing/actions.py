"""What the step function asks a driver to do, and what the driver reports."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from attrs import field, frozen
from returns.result import Result

from routefit_core.capacity import Lookup
from routefit_core.errors import BadInput
from routefit_core.fallback.outcomes import NoRoute, Served
from routefit_core.fallback.verdicts import Verdict
from routefit_core.references.block import References
from routefit_core.references.mentions import Mention
from routefit_core.routes import Route
from routefit_core.sessions.session import Session
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.replies import Reply


@frozen
class LookUp:
    """Find a route's capacity."""

    route: Route


@frozen
class Read:
    """Read the cited sessions."""

    mentions: tuple[Mention, ...]


@frozen
class Send:
    """Call a route. `request` has the form of the turn's own, and `verdict` says why this route is tried."""

    route: Route
    request: Any = field(repr=False)
    references: References | None
    verdict: Verdict
    is_summary: bool = False
    """The call is for a summary, which is never streamed or shown to the user."""


@frozen
class Done:
    result: Result[Served[Any], NoRoute | BadInput]


@frozen
class Propagate:
    """The sender raised something that is no provider's error. Raise it."""

    error: Exception = field(repr=False)


@frozen
class Paused:
    """A framework walks the chain, and it is its move. `wanted` is a route that it should offer again."""

    wanted: Route | None = None


@frozen
class Loaded:
    """What came of reading each mention, in order."""

    sessions: Sequence[Result[Session, BadInput]]


@frozen
class Answered:
    """A response, or a stream's events. Once the user has seen content it is `committed`, and can't fall back."""

    response: object = field(repr=False)
    committed: bool = False


@frozen
class Raised:
    error: Exception = field(repr=False)


@frozen
class Replied:
    """What `Answered` and `Raised` are read into. A driver that has read the response or error itself reports this.

    `received` is what the model really got, if something changed the request after it was sent.
    """

    reply: Reply
    response: object = field(repr=False)
    committed: bool = False
    received: Prompt | None = None


Action: TypeAlias = LookUp | Read | Send | Done | Propagate | Paused
Event: TypeAlias = Lookup | Loaded | Answered | Raised | Replied
