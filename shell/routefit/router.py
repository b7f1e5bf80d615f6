"""Send each request to the first route that can take it."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, Unpack, cast, overload

from returns.result import Failure, Result, Success

from routefit.runtime.citing import run_session_tool
from routefit.runtime.driver import Driver, Machine, Suspended
from routefit.runtime.effects import Program, arun, run
from routefit.services.options import RouterOptions, reject_unknown, set_up
from routefit.services.sources import SessionSource, expect_source
from routefit.streams import SenderStream, Stream
from routefit_core import BadInput, Ledger, NoRoute, Request, Route, Served
from routefit_core.compaction.memos import Memo
from routefit_core.errors import value_of
from routefit_core.references.mentions import as_cited
from routefit_core.routing import Answered, Done, Replied, Send, Turn
from routefit_core.routing.compacting import begin_turn
from routefit_core.routing.phases import Compacting
from routefit_core.routing.state import Mentions
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.requests import read_request

ResponseT = TypeVar("ResponseT")
Sender: TypeAlias = Callable[[Route, dict[str, Any]], ResponseT]
"""A function that calls one route. An async one is a `Sender[Awaitable[Response]]`."""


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
        self._setup = set_up(options, RouterOptions)

    def conversation(
        self, *, ledger: Ledger | None = None, sessions: SessionSource | None = None, session_id: str | None = None
    ) -> Conversation[ResponseT]:
        """Start a conversation, or resume one from its `ledger`. With `sessions`, its user can cite them."""
        if ledger is not None and not isinstance(ledger, Ledger):
            raise BadInput("ledger must be a Ledger: open stored text with Ledger.from_json(text).unwrap()")
        expect_source(sessions)
        return Conversation(self, ledger or Ledger(), sessions, session_id)


class Conversation(Generic[ResponseT]):
    """One conversation's evidence. Store `ledger.to_json()` beside its messages to resume it anywhere."""

    def __init__(
        self, router: Router[ResponseT], ledger: Ledger, sessions: SessionSource | None, session_id: str | None
    ) -> None:
        self._senders = router._senders
        self._setup = router._setup
        self._ledger = ledger
        self._memos: tuple[Memo, ...] = ()
        self._lock = threading.Lock()
        self._sessions = sessions
        self._session_id = session_id

    @property
    def ledger(self) -> Ledger:
        return self._ledger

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
        """Answer the model's call of `SESSION_TOOL`. It reads only what the user has cited in this conversation."""
        return run(run_session_tool(self._sessions, value_of(read_request(request)), self._ledger, arguments))

    async def arun_session_tool(self, request: Request, arguments: str | Mapping[str, Any]) -> str:
        return await arun(run_session_tool(self._sessions, value_of(read_request(request)), self._ledger, arguments))

    def _keep(self, before: Machine, after: Machine) -> None:
        if after.ledger is not before.ledger:
            with self._lock:
                self._ledger = self._ledger.merged(before.ledger, after.ledger)
        if isinstance(after, Compacting) and isinstance(before, Compacting) and after.memos is not before.memos:
            self._memos = after.memos

    def _driver(self, prompt: Prompt, options: SendOptions, *, is_stream: bool = False) -> Driver:
        if options:
            reject_unknown(options, SendOptions)
        setup = self._setup
        turn = Turn(
            chain=tuple(self._senders),
            request=prompt,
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
        )
        return Driver(begin_turn(turn, prompt, self._ledger, self._memos), self._keep, setup.look_up, self._sessions)

    def _call(self, sent: Send) -> Program[Answered]:
        return Answered((yield self._senders[sent.route](sent.route, dict(sent.request))))

    def _send(self, request: Request, options: SendOptions) -> Program[Result[Served[ResponseT], NoRoute | BadInput]]:
        prompt = read_request(request, streaming=False)
        if isinstance(prompt, Failure):
            return prompt
        outcome = yield from self._driver(prompt.unwrap(), options).drive(self._call)
        return cast("Done", outcome).result

    def _stream(
        self, request: Request, options: SendOptions, *, is_async: bool
    ) -> Program[Result[Stream, NoRoute | BadInput]]:
        sources: list[SenderStream] = []

        def call(sent: Send) -> Program[Answered | Replied | Suspended]:
            if sent.is_summary:
                return (yield from self._call(sent))
            stream = yield self._senders[sent.route](sent.route, {**sent.request, "stream": True})
            sources.append(SenderStream(sent, stream, is_async=is_async))
            return (yield from sources[-1].open())

        prompt = read_request(request)
        if isinstance(prompt, Failure):
            return prompt
        driver = self._driver(prompt.unwrap(), options, is_stream=True)
        outcome = yield from driver.drive(call)
        if isinstance(outcome, Done) and isinstance(outcome.result, Failure):
            return outcome.result
        # An answer of last resort comes from an earlier call than the last.
        answering = [one for one in sources if driver.served is None or one.sent.route == driver.served.route]
        return Success(Stream(driver, answering[-1]))
