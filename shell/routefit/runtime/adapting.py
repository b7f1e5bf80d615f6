"""What the framework adapters share: their options, and the state of one model step."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from attrs import evolve, frozen

from routefit.runtime.citing import read_and_log
from routefit.runtime.driver import Driver, Machine, routing_of
from routefit.runtime.effects import Program
from routefit.services.capacity import look_up
from routefit.services.catalogs import built_in_catalog
from routefit.services.options import RoutingOptions, set_up
from routefit.services.sources import SessionSource, expect_source
from routefit_core import BadInput, Capacity, Ledger, Lookup, Route
from routefit_core.errors import value_of
from routefit_core.references.citing import checked_citations, find_citations, newest_position
from routefit_core.references.placing import Placed, excerpts_of, mentions_of, render_citations
from routefit_core.references.staging import LARGEST_WINDOW, staged, unstaged
from routefit_core.routing import Send, Turn
from routefit_core.routing.compacting import begin_turn
from routefit_core.routing.offers import offer
from routefit_core.routing.state import Call, Mentions, Owner
from routefit_core.wire.catalogs import profile_capacity
from routefit_core.wire.prompts import Prompt


class AdapterOptions(RoutingOptions, total=False):
    sessions: SessionSource | None
    """One session source for all runs."""
    sessions_for: Callable[[Any], SessionSource] | None
    """A function from a run's context to its own source."""


class Adapter:
    def __init__(self, options: AdapterOptions, allowed: type = AdapterOptions) -> None:
        self.setup = set_up(options, allowed)
        sessions, sessions_for = options.get("sessions"), options.get("sessions_for")
        expect_source(sessions)
        if sessions_for is not None and (sessions is not None or not callable(sessions_for)):
            raise BadInput("give sessions, or a function as sessions_for, but not both")
        self.sessions_for = sessions_for if sessions is None else lambda _: sessions

    def stage(
        self, history: Prompt, ledger: Ledger, own_id: str | None, context: object, *, is_typed: bool
    ) -> Program[Prompt]:
        """Put what a history cites where the agent's guards will see it. `is_typed` vouches for its last message."""
        prompt, budget, renderings = unstaged(history).prompt, self.setup.budget, ledger.renderings
        found = find_citations(prompt, newest_position(prompt, is_from_the_user=is_typed), renderings)
        if not (citations := value_of(checked_citations(found, budget, own_id))):
            return prompt
        read = yield from read_and_log(self.source(context), mentions_of(citations))
        excerpts = value_of(excerpts_of(citations, read, renderings))
        return staged(prompt, value_of(render_citations(citations, excerpts, LARGEST_WINDOW, budget, renderings)))

    def source(self, context: object) -> SessionSource | None:
        return self.sessions_for(context) if self.sessions_for else None


@frozen
class _Member:
    model: object
    route: Route
    profile_window: Callable[[], object]


class ModelStep:
    """One model step of one run: what its candidates share."""

    def __init__(self, adapter: Adapter, ledger: Ledger) -> None:
        self.ledger = ledger
        self.driver: Driver | None = None
        self.adapter = adapter
        self.is_stream = False
        self.blocks: dict[Route, tuple[Placed, ...]] = {}
        """What each route was last sent."""
        self._members: dict[Route, _Member] = {}
        self._lookups: dict[Route, Lookup] = {}

    def enrol(self, model: object, route: Route, profile_window: Callable[[], object]) -> Route:
        """Give a model its route in this step. Two models may share a name and a URL, so the second is `#2`."""
        member = _Member(model, route, profile_window)
        for number in count(1):
            own = route if number == 1 else evolve(route, provider=f"{route.provider}#{number}")
            if self._members.setdefault(own, member).model is model:
                break
        return own

    def begin(self, chain: Sequence[Route], prompt: Prompt, owner: Owner) -> Driver:
        setup = self.adapter.setup
        turn = Turn(
            tuple(chain),
            prompt,
            int(setup.clock()),
            budget=setup.budget,
            policy=setup.policy,
            owner=owner,
            compaction=setup.compaction,
            mentions=Mentions.STAGED if self.adapter.sessions_for else Mentions.TEXT,
            is_stream=self.is_stream,
        )
        self.driver = Driver(begin_turn(turn, prompt, self.ledger), self._keep, self.look_up, None)
        return self.driver

    def offer(self, route: Route, prompt: Prompt, owner: Owner) -> Driver:
        """The framework is about to call this route."""
        if self.driver is None:
            return self.begin([route], prompt, owner)
        self.driver.move_to(offer(self.driver.routing, route, prompt))
        return self.driver

    def look_up(self, route: Route) -> Program[Lookup]:
        """Each route is looked up once a step."""
        member, setup = self._members[route], self.adapter.setup

        def profile(route: Route) -> Capacity | None:
            return profile_capacity(built_in_catalog, route, member.profile_window())

        if route not in self._lookups:
            self._lookups[route] = yield from look_up((*setup.services, profile, *setup.catalogs), member.route)
        return self._lookups[route]

    def _keep(self, before: Machine, after: Machine) -> None:
        self.ledger, routing = after.ledger, routing_of(after)
        if isinstance(after.action, Send) and isinstance(routing.pending, Call):
            self.blocks[after.action.route] = routing.pending.placed
