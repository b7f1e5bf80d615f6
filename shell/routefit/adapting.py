"""What the framework adapters share. The framework owns the chain, so each candidate is routed as a chain of one."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import time
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, TypeAlias, TypedDict

from returns.result import Failure

from routefit.catalogs import built_in_catalog
from routefit.driver import Run, log
from routefit.effects import Program
from routefit.services import CapacityOption, CatalogOption, Service, services_from
from routefit.sources import SessionSource
from routefit_core import BudgetPolicy, Capacity, Failed, Ledger, Mention, NoRoute, Route, RoutingPolicy, Session
from routefit_core.budget import DEFAULT_BUDGET
from routefit_core.catalog import profile_capacity
from routefit_core.requests import Request
from routefit_core.routing import Answered, Send, Turn
from routefit_core.verdicts import DEFAULT_ROUTING

LEDGER_KEY = "routefit_ledger"
FrameworkSource: TypeAlias = Mapping[str, Any] | str | PathLike[str] | Callable[[str, Any], Any]


class AdapterOptions(TypedDict, total=False):
    """The router's options, and a session source. A `sessions` function gets an id and the framework's context."""

    sessions: FrameworkSource | None
    capacity: CapacityOption
    catalog: CatalogOption
    budget: BudgetPolicy
    policy: RoutingPolicy
    clock: Callable[[], float]


class Adapter:
    def __init__(
        self,
        *,
        sessions: FrameworkSource | None = None,
        capacity: CapacityOption = (),
        catalog: CatalogOption = True,
        budget: BudgetPolicy = DEFAULT_BUDGET,
        policy: RoutingPolicy = DEFAULT_ROUTING,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.sessions = sessions
        self.services = services_from(capacity, False)
        self.catalogs = services_from((), catalog)
        self.budget = budget
        self.policy = policy
        self.clock = clock


class Step:
    """One model step of one run: what its candidates share."""

    def __init__(
        self, adapter: Adapter, metadata: Iterable[Mapping[str, Any] | None], own_id: str | None, context: object
    ) -> None:
        """`metadata` is that of the history's responses, newest first."""
        self.ledger = _latest_ledger(metadata)
        self._adapter = adapter
        self._own_id = own_id
        self._context = context
        self._sessions: dict[str, Session] = {}

    def attempt(
        self,
        route: Route,
        profile_window: Callable[[], object],
        request: Request,
        mentions: Iterable[Mention],
        call: Callable[[Send], Program[Answered | None]],
        skip: Callable[[NoRoute], Exception],
    ) -> Program[Run]:
        """Route to one candidate. If it does not serve, raise its own error, or `skip`'s if it was never called."""
        adapter = self._adapter

        def profile(route: Route) -> Capacity | None:
            return profile_capacity(built_in_catalog(), route, profile_window())

        def keep(ledger: Ledger) -> None:
            self.ledger = ledger

        turn = Turn(
            (route,),
            request,
            int(adapter.clock()),
            tuple(mentions),
            self._own_id,
            budget=adapter.budget,
            policy=adapter.policy,
        )
        services: tuple[Service, ...] = (*adapter.services, profile, *adapter.catalogs)
        routing = Run(turn, self.ledger, keep, services, self._source())
        outcome = yield from routing.drive(call)
        self._sessions.update((session.id, session) for session in routing.state.progress.sessions)
        if not isinstance(outcome, Failure):
            return routing
        if not isinstance(failure := outcome.failure(), NoRoute):
            raise failure
        errors = [one.error for one in failure.attempts if isinstance(one, Failed) and isinstance(one.error, Exception)]
        raise errors[-1] if errors else skip(failure)

    def _source(self) -> SessionSource | None:
        sessions = self._adapter.sessions
        if self._sessions:  # An earlier candidate has read them.
            return self._sessions
        return (lambda session_id: sessions(session_id, self._context)) if callable(sessions) else sessions


def _latest_ledger(metadata: Iterable[Mapping[str, Any] | None]) -> Ledger:
    stored = next((held[LEDGER_KEY] for held in metadata if held and LEDGER_KEY in held), None)
    if stored is None:
        return Ledger()
    if isinstance(opened := Ledger.from_json(stored), Failure):
        # Without evidence every route is tried, which is better than a conversation that can never go on.
        log.warning("starting a new ledger: %s", str(opened.failure()))
    return opened.value_or(Ledger())
