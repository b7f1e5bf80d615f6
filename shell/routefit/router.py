"""Send each request to the first route that can take it."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar, cast

from attrs import define, evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit.runtime.driver import Driver, Suspended
from routefit.runtime.effects import Program, arun, run
from routefit.services.capacity import CapacityOption, CatalogOption
from routefit.services.options import Setup
from routefit.services.probing import Prober
from routefit.services.searching import answer_from_history, answer_from_source
from routefit.services.sources import SessionSource, expect_source
from routefit.services.store import Store
from routefit.streams import SenderStream, Stream
from routefit_core import (
    BadInput,
    BudgetPolicy,
    Compaction,
    CompactionPolicy,
    Ledger,
    NoRoute,
    Request,
    Route,
    RoutingPolicy,
    Served,
    Summaries,
)
from routefit_core._internal import as_cited, value_of
from routefit_core.hosting import as_told, has_cited, read_arguments, read_request
from routefit_core.routing import Answered, Done, Mentions, Replied, Send, State, Summarise, Summarised, Turn, begin

# In the `class Router[T]` form, mypy infers that these are invariant, and then refuses `asend` on a coroutine's router.
ResponseT = TypeVar("ResponseT", covariant=True)
type Sender[T] = Callable[[Route, dict[str, Any]], T]
"""A function that calls one route. An async one is a `Sender[Awaitable[Response]]`."""


@frozen
class ReadySender:
    """A sender that has the user's client, and so can also ask its server whether a request fits."""

    send: Sender[Any]
    prober: Prober | None

    def __call__(self, route: Route, request: dict[str, Any]) -> Any:
        return self.send(route, request)


class Router(Generic[ResponseT]):  # noqa: UP046
    """A fallback chain, in the order of `senders`. Threads and tasks can share it.

    `capacity` maps a `Route` to a `Capacity`, as a mapping or a function that may give `None`, or is a list of those.
    `catalog` is `True` for the built-in one, the path of a models.dev `api.json` to ask first, or `False` for none.
    `clock` gives seconds since the epoch, for the expiry of evidence.
    `compact` summarises a conversation before it outgrows its routes. It spends tokens.
    `store` is where `compact` remembers each conversation: a mutable mapping of text to text, or else this process.
    """

    def __init__(
        self,
        senders: Mapping[Route, Sender[ResponseT]],
        *,
        capacity: CapacityOption = (),
        catalog: CatalogOption = True,
        budget: BudgetPolicy = BudgetPolicy(),  # noqa: B008 (it is frozen)
        policy: RoutingPolicy = RoutingPolicy(),  # noqa: B008
        clock: Callable[[], float] = time.time,
        compact: bool | CompactionPolicy = False,
        store: Store | None = None,
    ) -> None:
        pairs = senders.items() if isinstance(senders, Mapping) else ()
        if not pairs or not all(isinstance(route, Route) and callable(sender) for route, sender in pairs):
            raise BadInput("senders must map at least one Route to a function of (route, request)")
        self._senders = dict(senders)
        self._probers = {route: one.prober for route, one in pairs if isinstance(one, ReadySender) and one.prober}
        self._setup = Setup(
            capacity=capacity, catalog=catalog, budget=budget, policy=policy, clock=clock, compact=compact, store=store
        )

    def conversation(
        self,
        *,
        ledger: Ledger | None = None,
        summaries: Summaries | None = None,
        sessions: SessionSource | None = None,
        session_id: str | None = None,
    ) -> Conversation[ResponseT]:
        """Start a conversation, or resume one from its `ledger` and `summaries`. Its user can cite `sessions`.

        With `compact`, the store knows the conversation by its `session_id`, or else by its messages.
        """
        if ledger is not None and not isinstance(ledger, Ledger):
            raise BadInput("ledger must be a Ledger: open stored text with Ledger.from_json(text).unwrap()")
        if summaries is not None and not isinstance(summaries, Summaries):
            raise BadInput("summaries must be a Summaries: open stored text with Summaries.from_json(text).unwrap()")
        expect_source(sessions)
        return Conversation(
            router=self,
            ledger=ledger or Ledger(),
            summaries=summaries or Summaries(),
            sessions=sessions,
            session_id=session_id,
        )


@define(eq=False, repr=False, slots=False)
class Conversation(Generic[ResponseT]):  # noqa: UP046
    """One conversation's evidence. To resume it anywhere, store its `ledger` and `summaries` beside its messages."""

    _router: Router[ResponseT]
    ledger: Ledger
    summaries: Summaries
    _sessions: SessionSource | None
    _session_id: str | None
    _given_ids: set[str] = field(factory=set, init=False)
    _lock: threading.Lock = field(factory=threading.Lock, init=False)

    def send(
        self, request: Request, *, cite: Iterable[str] = (), pin: Route | None = None, summary_tokens: int | None = None
    ) -> Result[Served[ResponseT], NoRoute | BadInput]:
        """Route a request: the keyword arguments of the senders' API, without the model.

        `cite` has session ids to reference, besides those that the user mentions. `pin` is the only route that may
        serve. With `summary_tokens`, this is a summary of that route's cached prefix, and needs so much room after it.
        """
        return run(self._send(self._turn(request, cite, pin, summary_tokens)))

    async def asend[AwaitedT](
        self: Conversation[Awaitable[AwaitedT]],
        request: Request,
        *,
        cite: Iterable[str] = (),
        pin: Route | None = None,
        summary_tokens: int | None = None,
    ) -> Result[Served[AwaitedT], NoRoute | BadInput]:
        return await arun(self._send(self._turn(request, cite, pin, summary_tokens)))

    def stream(
        self, request: Request, *, cite: Iterable[str] = (), pin: Route | None = None, summary_tokens: int | None = None
    ) -> Result[Stream, NoRoute | BadInput]:
        """Route a request with `"stream": True` added, and return once some route has sent content."""
        return run(self._stream(self._turn(request, cite, pin, summary_tokens), is_async=False))

    async def astream(
        self, request: Request, *, cite: Iterable[str] = (), pin: Route | None = None, summary_tokens: int | None = None
    ) -> Result[Stream, NoRoute | BadInput]:
        return await arun(self._stream(self._turn(request, cite, pin, summary_tokens), is_async=True))

    def summarise(self, request: Request) -> Result[Compaction, NoRoute | BadInput]:
        """Write a summary now, so that no later turn waits for it. The router needs `compact`.

        Give the last request with its answer added. Nearly all of that is in the route's cache.
        """
        return run(self._summarise(request))

    async def asummarise(
        self: Conversation[Awaitable[object]], request: Request
    ) -> Result[Compaction, NoRoute | BadInput]:
        return await arun(self._summarise(request))

    def run_session_tool(self, request: Request, arguments: str | Mapping[str, Any]) -> str:
        """Answer the model's call of `SESSION_TOOL`, from this request's history or a session that its user cited."""
        return run(self._search(request, arguments))

    async def arun_session_tool(self, request: Request, arguments: str | Mapping[str, Any]) -> str:
        return await arun(self._search(request, arguments))

    def _search(self, request: Request, arguments: object) -> Program[str]:
        history = value_of(read_request(request))
        asked = read_arguments(arguments)
        if isinstance(asked, Failure):
            return as_told(asked)
        query = asked.unwrap()
        if query.session_id == self._session_id:
            query = evolve(query, session_id="")
        session_id = query.session_id
        is_cited = bool(session_id) and has_cited(history, session_id, vouched=self._given_ids, trusts_roles=True)
        answer = yield from answer_from_history(history, query, is_cited=is_cited)
        return answer or (yield from answer_from_source(self._sessions, query))

    def _turn(self, request: Request, cite: Iterable[str], pin: Route | None, summary_tokens: int | None) -> Turn:
        cited = as_cited(cite)
        self._given_ids.update(one.session_id for one in cited)
        return self._router._setup.turn(
            tuple(self._router._senders),
            request,
            cited=cited,
            own_id=self._session_id,
            pin=pin,
            summary_tokens=summary_tokens,
            mentions=Mentions.TEXT if self._sessions is None else Mentions.READ,
            can_probe=frozenset(self._router._probers),
        )

    def _driver(self, turn: Turn) -> Driver:
        setup = self._router._setup
        with self._lock:
            state = begin(turn, self.ledger, self.summaries)
            self.ledger = state.ledger  # It has counted this step.
        return Driver(
            state=state,
            keep=self._keep,
            look_up=setup.look_up,
            sessions=self._sessions,
            probers=self._router._probers,
            remembering=setup.remembering(self._session_id),
        )

    def _keep(self, before: State, after: State) -> None:
        if after.ledger is not before.ledger or after.summaries is not before.summaries:
            with self._lock:
                self.ledger = self.ledger.merged(before.ledger, after.ledger)
                self.summaries = self.summaries.merged(before.summaries, after.summaries)

    def _send(self, turn: Turn) -> Program[Result[Any, NoRoute | BadInput]]:
        def call(sent: Send | Summarise) -> Program[Answered]:
            return Answered((yield self._router._senders[sent.route](sent.route, sent.request)))

        if isinstance(turn.request, Mapping) and turn.request.get("stream"):
            return Failure(BadInput("the request asks for a stream: use stream or astream"))
        outcome = yield from self._driver(turn).drive(call)
        return cast("Done | Summarised", outcome).result

    def _summarise(self, request: Request) -> Program[Result[Compaction, NoRoute | BadInput]]:
        turn = self._turn(request, cite=(), pin=None, summary_tokens=None)
        return self._send(evolve(turn, only_summarises=True))

    def _stream(self, turn: Turn, *, is_async: bool) -> Program[Result[Stream, NoRoute | BadInput]]:
        upstreams: list[tuple[Send, SenderStream]] = []

        def call(sent: Send | Summarise) -> Program[Answered | Replied | Suspended]:
            stream = yield self._router._senders[sent.route](sent.route, {**sent.request, "stream": True})
            upstream = SenderStream(stream, is_async=is_async)
            if isinstance(sent, Summarise):
                return Answered((yield from upstream.read_all()))
            upstreams.append((sent, upstream))
            return (yield from upstream.open())

        driver = self._driver(evolve(turn, is_stream=True))
        outcome = yield from driver.drive(call)
        if isinstance(outcome, Done) and isinstance(outcome.result, Failure):
            return outcome.result
        # An answer of last resort comes from an earlier call than the last.
        served = driver.state.served
        answering = [
            (sent, upstream) for sent, upstream in upstreams if served is None or upstream.last is served.response
        ]
        return Success(Stream(driver, *answering[-1]))
