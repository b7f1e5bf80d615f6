"""Send each request to the first route that can take it."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypedDict, Unpack, cast

from returns.result import Failure, Result, Success

from routefit.driver import Run
from routefit.effects import Program, arun, run
from routefit.services import CapacityOption, CatalogOption, services_from
from routefit.sources import SessionSource
from routefit.streams import SenderStream, Stream
from routefit_core import BadInput, BudgetPolicy, Ledger, Route, RoutefitError, RoutingPolicy, Served
from routefit_core.budget import DEFAULT_BUDGET
from routefit_core.requests import Request, entering_mentions, request_problem
from routefit_core.routing import Answered, Send, Turn
from routefit_core.verdicts import DEFAULT_ROUTING

Sender: TypeAlias = Callable[[Route, dict[str, Any]], Any]


class SendOptions(TypedDict, total=False):
    cite: Iterable[str]
    """Session ids to reference, besides those that the user mentions."""
    pin: Route | None
    """The only route that may serve this request."""
    summary_tokens: int | None
    """With `pin`: this is a summary of that route's cached prefix, and needs this much room after it."""


class Router:
    """A fallback chain, in the order of `senders`. It holds no evidence, so threads and tasks can share it."""

    def __init__(
        self,
        senders: Mapping[Route, Sender],
        *,
        capacity: CapacityOption = (),
        catalog: CatalogOption = True,
        budget: BudgetPolicy = DEFAULT_BUDGET,
        policy: RoutingPolicy = DEFAULT_ROUTING,
        clock: Callable[[], float] = time.time,
    ) -> None:
        pairs = senders.items() if isinstance(senders, Mapping) else ()
        if not pairs or not all(isinstance(route, Route) and callable(sender) for route, sender in pairs):
            raise BadInput("senders must map at least one Route to a function of (route, request)")
        self._senders = dict(senders)
        self._services = services_from(capacity, catalog)
        self._budget = budget
        self._policy = policy
        self._clock = clock

    def conversation(
        self, *, ledger: Ledger | None = None, sessions: SessionSource | None = None, session_id: str | None = None
    ) -> Conversation:
        """Start a conversation, or resume one from its `ledger`. With `sessions`, its user can cite them."""
        if ledger is not None and not isinstance(ledger, Ledger):
            raise BadInput("ledger must be a Ledger: open stored text with Ledger.from_json(text).unwrap()")
        return Conversation(self, ledger or Ledger(), sessions, session_id)


class Conversation:
    """One conversation's evidence. Store `ledger.to_json()` beside its messages to resume it anywhere."""

    def __init__(self, router: Router, ledger: Ledger, sessions: SessionSource | None, session_id: str | None) -> None:
        self._router = router
        self._ledger = ledger
        self._sessions = sessions
        self._session_id = session_id

    @property
    def ledger(self) -> Ledger:
        return self._ledger

    def send(self, request: Request, **options: Unpack[SendOptions]) -> Result[Served, RoutefitError]:
        """Route a request: the keyword arguments of the senders' API, without the model."""
        return run(self._send(request, options))

    async def asend(self, request: Request, **options: Unpack[SendOptions]) -> Result[Served, RoutefitError]:
        return await arun(self._send(request, options))

    def stream(self, request: Request, **options: Unpack[SendOptions]) -> Result[Stream, RoutefitError]:
        """Route a request with `"stream": True` added, and return once some route has sent content."""
        return run(self._stream(request, options, is_async=False))

    async def astream(self, request: Request, **options: Unpack[SendOptions]) -> Result[Stream, RoutefitError]:
        return await arun(self._stream(request, options, is_async=True))

    def _keep(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def _begin(self, request: Request, options: SendOptions) -> Run:
        if options and (unknown := options.keys() - SendOptions.__annotations__):
            raise TypeError(f"unexpected option {min(unknown)!r}: a model's settings belong in the request")
        router, ids = self._router, options.get("cite", ())
        mentions = entering_mentions(request) if self._sessions is not None else ()
        turn = Turn(
            chain=tuple(router._senders),
            request=request,
            now=int(router._clock()),
            cited=(*mentions, *([ids] if isinstance(ids, str) else ids)),
            own_id=self._session_id,
            pin=options.get("pin"),
            summary_tokens=options.get("summary_tokens"),
            budget=router._budget,
            policy=router._policy,
        )
        return Run(turn, self._ledger, self._keep, router._services, self._sessions)

    def _send(self, request: Request, options: SendOptions) -> Program[Result[Served, RoutefitError]]:
        def call(sent: Send) -> Program[Answered]:
            return Answered((yield self._router._senders[sent.route](sent.route, dict(sent.request))))

        if problem := request_problem(request, streaming=False):
            return Failure(problem)
        return cast("Result[Served, RoutefitError]", (yield from self._begin(request, options).drive(call)))

    def _stream(
        self, request: Request, options: SendOptions, *, is_async: bool
    ) -> Program[Result[Stream, RoutefitError]]:
        sources: list[SenderStream] = []

        def call(sent: Send) -> Program[Answered | None]:
            stream = yield self._router._senders[sent.route](sent.route, {**sent.request, "stream": True})
            sources.append(SenderStream(sent, stream, is_async=is_async))
            return (yield from sources[-1].open())

        if problem := request_problem(request, streaming=True):
            return Failure(problem)
        routing = self._begin(request, options)
        outcome = yield from routing.drive(call)
        return Failure(outcome.failure()) if isinstance(outcome, Failure) else Success(Stream(routing, sources[-1]))
