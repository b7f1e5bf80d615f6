"""What a driver reports to the step function."""

from collections.abc import Sequence

from attrs import field, frozen
from returns.result import Result

from routefit_core.errors import BadInput
from routefit_core.routes import Lookup
from routefit_core.sessions.session import Session
from routefit_core.wire.prompts import Request
from routefit_core.wire.replies import Reply

CLEARED = "[cleared]"
"""What a driver puts in `received` for a tool's result or arguments that were cleared only to save room."""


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
    received: Request | None = field(default=None, repr=False)


@frozen
class Probed:
    """The responses to a probe and to `/api/ps`. One that failed, or was not asked for, is `None`.

    A probe that was put in another API's form is not exact. `received` is as for `Replied`.
    """

    rendered: object = field(repr=False)
    running: object = field(repr=False)
    is_exact: bool = True
    received: Request | None = field(default=None, repr=False)


Event = Lookup | Loaded | Answered | Raised | Replied | Probed
