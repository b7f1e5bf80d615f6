"""What the framework adapters share. The framework owns the chain, so each candidate is routed as a chain of one."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from returns.result import Failure

from routefit.runtime.driver import Caller, Driver, log
from routefit.runtime.effects import Program
from routefit.services.capacity import Service
from routefit.services.catalogs import built_in_catalog
from routefit.services.options import RoutingOptions, set_up
from routefit.services.sources import SessionSource, expect_source
from routefit_core import BadInput, Capacity, Failed, Ledger, Mention, NoRoute, Route, Session
from routefit_core.routing import Turn, begin
from routefit_core.wire.catalogs import profile_capacity
from routefit_core.wire.prompts import Prompt

LEDGER_KEY = "routefit_ledger"


class AdapterOptions(RoutingOptions, total=False):
    sessions: SessionSource | None
    """One session source for all runs."""
    sessions_for: Callable[[Any], SessionSource] | None
    """A function from a run's context to its own source."""


class Adapter:
    def __init__(self, options: AdapterOptions) -> None:
        self.setup = set_up(options, AdapterOptions)
        sessions, sessions_for = options.get("sessions"), options.get("sessions_for")
        expect_source(sessions)
        if sessions_for is not None and (sessions is not None or not callable(sessions_for)):
            raise BadInput("give sessions, or a function as sessions_for, but not both")
        self.sessions_for = sessions_for if sessions is None else lambda _: sessions


class ModelStep:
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
        request: Prompt,
        mentions: Sequence[Mention],
        call: Caller,
        skip: Callable[[NoRoute], Exception],
    ) -> Program[Driver]:
        """Route to one candidate. If it does not serve, raise its own error, or `skip`'s if it was never called."""
        setup = self._adapter.setup

        def profile(route: Route) -> Capacity | None:
            return profile_capacity(built_in_catalog(), route, profile_window())

        def keep(ledger: Ledger) -> None:
            self.ledger = ledger

        turn = Turn(
            (route,),
            request,
            int(setup.clock()),
            tuple(mentions),
            self._own_id,
            budget=setup.budget,
            policy=setup.policy,
        )
        services: tuple[Service, ...] = (*setup.services, profile, *setup.catalogs)
        routing = Driver(begin(turn, self.ledger), keep, services, self._source(mentions))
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
    stored = next((one[LEDGER_KEY] for one in metadata if one and LEDGER_KEY in one), None)
    if stored is None:
        return Ledger()
    if isinstance(opened := Ledger.from_json(stored), Failure):
        # Without evidence every route is tried, which is better than a conversation that can never go on.
        log.warning("starting a new ledger: %s", str(opened.failure()))
    return opened.value_or(Ledger())
