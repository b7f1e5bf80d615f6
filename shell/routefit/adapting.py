"""What the framework adapters share. The framework owns the chain, so each candidate is routed as a chain of one."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from returns.result import Failure

from routefit.catalogs import built_in_catalog
from routefit.driver import Run, log
from routefit.effects import Program
from routefit.services import CapacityOption, CatalogOption, Service, services_from
from routefit.sources import SessionSource
from routefit_core import (
    BadInput,
    BudgetPolicy,
    Capacity,
    Failed,
    Ledger,
    Mention,
    NoRoute,
    Route,
    RoutingPolicy,
    Session,
)
from routefit_core.budget import DEFAULT_BUDGET
from routefit_core.catalog import profile_capacity
from routefit_core.requests import Request
from routefit_core.routing import Answered, Send, Turn
from routefit_core.verdicts import DEFAULT_ROUTING

LEDGER_KEY = "routefit_ledger"


class AdapterOptions(TypedDict, total=False):
    """The router's options, with one session source for all runs, or a function from a run's context to its own."""

    sessions: SessionSource | None
    sessions_for: Callable[[Any], SessionSource] | None
    capacity: CapacityOption
    catalog: CatalogOption
    budget: BudgetPolicy
    policy: RoutingPolicy
    clock: Callable[[], float]


class Adapter:
    def __init__(
        self,
        *,
        sessions: SessionSource | None = None,
        sessions_for: Callable[[Any], SessionSource] | None = None,
        capacity: CapacityOption = (),
        catalog: CatalogOption = True,
        budget: BudgetPolicy = DEFAULT_BUDGET,
        policy: RoutingPolicy = DEFAULT_ROUTING,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if sessions is not None and sessions_for is not None:
            raise BadInput("give sessions or sessions_for, not both")
        self.sessions_for = sessions_for if sessions is None else lambda _: sessions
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
        mentions: Sequence[Mention],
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
        routing = Run(turn, self.ledger, keep, services, self._source(mentions))
        outcome = yield from routing.drive(call)
        self._sessions.update((session.id, session) for session in routing.state.progress.sessions)
        if not isinstance(outcome, Failure):
            return routing
        if not isinstance(failure := outcome.failure(), NoRoute):
            raise failure
        errors = [one.error for one in failure.attempts if isinstance(one, Failed) and isinstance(one.error, Exception)]
        raise errors[-1] if errors else skip(failure)

    def _source(self, cited: Sequence[Mention]) -> SessionSource | None:
        if all(mention.session_id in self._sessions for mention in cited):  # An earlier candidate has read them.
            return self._sessions
        return self._adapter.sessions_for(self._context) if self._adapter.sessions_for else None


def _latest_ledger(metadata: Iterable[Mapping[str, Any] | None]) -> Ledger:
    stored = next((held[LEDGER_KEY] for held in metadata if held and LEDGER_KEY in held), None)
    if stored is None:
        return Ledger()
    if isinstance(opened := Ledger.from_json(stored), Failure):
        # Without evidence every route is tried, which is better than a conversation that can never go on.
        log.warning("starting a new ledger: %s", str(opened.failure()))
    return opened.value_or(Ledger())
