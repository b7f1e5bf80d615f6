"""Send each request to the first route that can take it."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, Unpack, cast, overload

from attrs import frozen
from returns.result import Failure, Result, Success

from routefit.runtime.driver import Driver, Prober, Suspended
from routefit.runtime.effects import Program, arun, run
from routefit.services.options import RouterOptions, reject_unknown, set_up
from routefit.services.sources import SessionSource, expect_source, run_session_tool
from routefit.streams import SenderStream, Stream
from routefit_core import BadInput, Ledger, NoRoute, Request, Route, Served, Summaries
from routefit_core.errors import value_of
from routefit_core.references.citing import as_cited
from routefit_core.routing import Answered, Done, Replied, Send, State, Summarise, Turn, begin
from routefit_core.routing.state import Mentions
from routefit_core.wire.prompts import read_request

ResponseT = TypeVar("ResponseT")
Sender: TypeAlias = Callable[[Route, dict[str, Any]], ResponseT]
"""A function that calls one route. An async one is a `Sender[Awaitable[Response]]`."""


@frozen
class ReadySender:
    """A sender that has the user's client, and so can also ask its server whether a request fits."""

    send: Sender[Any]
    prober: Prober

    def __call__(self, route: Route, request: dict[str, Any]) -> Any:
        return self.send(route, request)


class SendOptions(TypedDict, total=False):
    cite: Iterable[str]
    """Session ids to reference, besides those that the user mentions."""
    pin: Route | None
    """The only route that may serve this request."""
    summary_tokens: int | None
    """With `pin`: this is a summary of that route's cached prefix, and needs this much room after it."""


class Router(Generic[ResponseT]):
    """A fallback chain, in the order of `senders`. It holds no evidence, so threads and tasks can share it."""

    @overload
    def __init__(
        self, senders: Mapping[Route, Sender[Awaitable[ResponseT]]], **options: Unpack[RouterOptions]
    ) -> None: ...
    @overload
    def __init__(self, senders: Mapping[Route, Sender[ResponseT]], **options: Unpack[RouterOptions]) -> None: ...
    def __init__(self, senders: Mapping[Route, Sender[Any]], **options: Unpack[RouterOptions]) -> None:
        pairs = senders.items() if isinstance(senders, Mapping) else ()
        if not pairs or not all(isinstance(route, Route) and callable(sender) for route, sender in pairs):
            raise BadInput("senders must map at least one Route to a function of (route, request)")
        self._senders = dict(senders)
        self._probers = {route: sender.prober for route, sender in pairs if isinstance(sender, ReadySender)}
        self._setup = set_up(options, RouterOptions)

    def conversation(
        self,
        *,
        ledger: Ledger | None = None,
        summaries: Summaries | None = None,
        sessions: SessionSource | None = None,
        session_id: str | None = None,
    ) -> Conversation[ResponseT]:
        """Start a conversation, or resume one from its `ledger` and `summaries`. Its user can cite `sessions`."""
        if ledger is not None and not isinstance(ledger, Ledger):
            raise BadInput("ledger must be a Ledger: open stored text with Ledger.from_json(text).unwrap()")
        if summaries is not None and not isinstance(summaries, Summaries):
            raise BadInput("summaries must be a Summaries: open stored text with Summaries.from_json(text).unwrap()")
        expect_source(sessions)
        return Conversation(self, ledger or Ledger(), summaries or Summaries(), sessions, session_id)


class Conversation(Generic[ResponseT]):
    """One conversation's evidence. To resume it anywhere, store its `ledger` and `summaries` beside its messages."""

    def __init__(
        self,
        router: Router[ResponseT],
        ledger: Ledger,
        summaries: Summaries,
        sessions: SessionSource | None,
        session_id: str | None,
    ) -> None:
        self._senders = router._senders
        self._probers = router._probers
        self._setup = router._setup
        self._ledger = ledger
        self._summaries = summaries
        self._lock = threading.Lock()
        self._sessions = sessions
        self._session_id = session_id

    @property
    def ledger(self) -> Ledger:
        return self._ledger

    @property
    def summaries(self) -> Summaries:
        return self._summaries

    def send(self, request: Request, **options: Unpack[SendOptions]) -> Result[Served[ResponseT], NoRoute | BadInput]:
        """Route a request: the keyword arguments of the senders' API, without the model."""
        return run(self._send(request, options))

    async def asend(
        self, request: Request, **options: Unpack[SendOptions]
    ) -> Result[Served[ResponseT], NoRoute | BadInput]:
        return await arun(self._send(request, options))

    def stream(self, request: Request, **options: Unpack[SendOptions]) -> Result[Stream, NoRoute | BadInput]:
        """Route a request with `"stream": True` added, and return once some route has sent content."""
        return run(self._stream(request, options, is_async=False))

    async def astream(self, request: Request, **options: Unpack[SendOptions]) -> Result[Stream, NoRoute | BadInput]:
        return await arun(self._stream(request, options, is_async=True))

    def run_session_tool(self, request: Request, arguments: str | Mapping[str, Any]) -> str:
        """Answer the model's call of `SESSION_TOOL`, from this request's history or a session that its user cited."""
        return run(self._search(request, arguments))

    async def arun_session_tool(self, request: Request, arguments: str | Mapping[str, Any]) -> str:
        return await arun(self._search(request, arguments))

    def _search(self, request: Request, arguments: object) -> Program[str]:
        return run_session_tool(
            self._sessions, value_of(read_request(request)), self._ledger, arguments, self._session_id
        )

    def _keep(self, before: State, after: State) -> None:
        if after.ledger is not before.ledger or after.summaries is not before.summaries:
            with self._lock:
                self._ledger = self._ledger.merged(before.ledger, after.ledger)
                self._summaries = self._summaries.merged(before.summaries, after.summaries)

    def _driver(self, request: Request, options: SendOptions, *, is_stream: bool = False) -> Driver:
        if options:
            reject_unknown(options, SendOptions)
        setup = self._setup
        turn = Turn(
            chain=tuple(self._senders),
            request=request,
            now=int(setup.clock()),
            cited=as_cited(options["cite"]) if "cite" in options else (),
            own_id=self._session_id,
            pin=options.get("pin"),
            summary_tokens=options.get("summary_tokens"),
            budget=setup.budget,
            policy=setup.policy,
            compaction=setup.compaction,
            mentions=Mentions.TEXT if self._sessions is None else Mentions.READ,
            is_stream=is_stream,
            can_probe=frozenset(self._probers),
        )
        return Driver(
            begin(turn, self._ledger, self._summaries), self._keep, setup.look_up, self._sessions, self._probers
        )

    def _call(self, sent: Send | Summarise) -> Program[Answered]:
        return Answered((yield self._senders[sent.route](sent.route, sent.request)))

    def _send(self, request: Request, options: SendOptions) -> Program[Result[Served[ResponseT], NoRoute | BadInput]]:
        if isinstance(request, Mapping) and request.get("stream"):
            return Failure(BadInput("the request asks for a stream: use stream or astream"))
        outcome = yield from self._driver(request, options).drive(self._call)
        return cast("Done", outcome).result

    def _stream(
        self, request: Request, options: SendOptions, *, is_async: bool
    ) -> Program[Result[Stream, NoRoute | BadInput]]:
        sources: list[tuple[Send, SenderStream]] = []

        def call(sent: Send | Summarise) -> Program[Answered | Replied | Suspended]:
            stream = yield self._senders[sent.route](sent.route, {**sent.request, "stream": True})
            source = SenderStream(stream, is_async=is_async)
            if isinstance(sent, Summarise):
                return Answered((yield from source.read_all()))
            sources.append((sent, source))
            return (yield from source.open())

        driver = self._driver(request, options, is_stream=True)
        outcome = yield from driver.drive(call)
        if isinstance(outcome, Done) and isinstance(outcome.result, Failure):
            return outcome.result
        # An answer of last resort comes from an earlier call than the last.
        served = driver.served
        answering = [(sent, source) for sent, source in sources if served is None or source.last is served.response]
        return Success(Stream(driver, *answering[-1]))
