"""What the framework adapters share: their options, one model step, and what is stored on its answer."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from attrs import evolve, frozen
from returns.result import Failure

from routefit.runtime.driver import Driver, Prober
from routefit.runtime.effects import Program, log
from routefit.services.capacity import built_in_catalog, look_up
from routefit.services.options import RouterOptions, set_up
from routefit.services.sources import SessionSource, expect_source, read_and_log
from routefit_core import BadInput, Capacity, Ledger, Lookup, Outcome, Request, Route, Served, Summaries
from routefit_core.errors import value_of
from routefit_core.fallback.outcomes import outcome_fields, read_outcome
from routefit_core.references.block import Placed, excerpts_of, mentions_of, render_citations
from routefit_core.references.citing import checked_citations, find_citations, newest_position
from routefit_core.references.staging import LARGEST_WINDOW, staged, unstaged
from routefit_core.routing import Send, State, Turn, begin
from routefit_core.routing.state import Mentions, Owner
from routefit_core.wire.catalogs import profile_capacity
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.shapes import dig

LEDGER_KEY = "routefit_ledger"
OUTCOME_KEY = "routefit_outcome"
SUMMARIES_KEY = "routefit_summaries"
_EMPTY = Ledger()


def metadata_of(ledger: Ledger, served: Served[Any] | None = None) -> dict[str, Any]:
    stored = {LEDGER_KEY: ledger.to_json()} if ledger != _EMPTY else {}
    return {**stored, OUTCOME_KEY: outcome_fields(served)} if served else stored


def outcome_of(answer: object) -> Outcome | None:
    """What became of the step that gave a pydantic-ai `ModelResponse` or a LangChain `AIMessage`."""
    return read_outcome(dig(answer, "response_metadata", OUTCOME_KEY) or dig(answer, "metadata", OUTCOME_KEY))


def latest_ledger(metadata: Iterable[Mapping[str, Any] | None]) -> Ledger:
    """`metadata` is that of a history's messages, newest first."""
    # An answer with an outcome and no ledger says that there is nothing to know.
    latest = next((one for one in metadata if one and (LEDGER_KEY in one or OUTCOME_KEY in one)), {})
    if LEDGER_KEY not in latest:
        return Ledger()
    if isinstance(opened := Ledger.from_json(latest[LEDGER_KEY]), Failure):
        # Without evidence every route is tried, which is better than a conversation that can never go on.
        log.warning("starting a new ledger: %s", str(opened.failure()))
    return opened.value_or(Ledger())


def summaries_in(metadata: Iterable[Mapping[str, Any] | None]) -> Summaries:
    """`metadata` is that of a history's messages, oldest first. Each summary is stored once, where it was written."""
    summaries = Summaries()
    for stored in (one[SUMMARIES_KEY] for one in metadata if one and SUMMARIES_KEY in one):
        if isinstance(opened := Summaries.from_json(stored), Failure):
            log.warning("passing over a stored summary: %s", str(opened.failure()))
        summaries = summaries.adding(opened.value_or(Summaries()).written)
    return summaries


class AdapterOptions(RouterOptions, total=False):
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

    def __init__(self, adapter: Adapter, metadata: Sequence[Mapping[str, Any] | None]) -> None:
        """`metadata` is that of the history's messages, oldest first."""
        self.ledger = latest_ledger(reversed(metadata))
        self._stored_summaries = summaries_in(metadata if adapter.setup.compaction else ())
        self.driver: Driver | None = None
        self.adapter = adapter
        self.is_stream = False
        self.blocks: dict[Route, tuple[Placed, ...]] = {}
        """What each route was last sent."""
        self.probers: dict[Route, Prober] = {}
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

    def begin(self, requests: Mapping[Route, Request], owner: Owner, *, is_open: bool) -> Driver:
        setup = self.adapter.setup
        turn = Turn(
            tuple(requests),
            {},
            int(setup.clock()),
            budget=setup.budget,
            policy=setup.policy,
            owner=owner,
            compaction=setup.compaction,
            mentions=Mentions.STAGED if self.adapter.sessions_for else Mentions.TEXT,
            is_stream=self.is_stream,
            requests=requests,
            is_open=is_open,
            can_probe=frozenset(self.probers),
        )
        self.driver = Driver(
            begin(turn, self.ledger, self._stored_summaries), self._keep, self.look_up, None, self.probers
        )
        return self.driver

    def metadata(self, served: Served[Any] | None) -> dict[str, Any]:
        """What to store on the step's answer."""
        written = self.driver.state.summaries.since(self._stored_summaries) if self.driver else ()
        new = {SUMMARIES_KEY: Summaries(written).to_json()} if written else {}
        return metadata_of(self.ledger, served) | new

    def look_up(self, route: Route) -> Program[Lookup]:
        """Each route is looked up once a step."""
        member, setup = self._members[route], self.adapter.setup

        def profile(route: Route) -> Capacity | None:
            return profile_capacity(built_in_catalog, route, member.profile_window())

        if route not in self._lookups:
            self._lookups[route] = yield from look_up((*setup.services, profile, *setup.catalogs), member.route)
        return self._lookups[route]

    def _keep(self, before: State, after: State) -> None:
        self.ledger = after.ledger
        if isinstance(after.action, Send):
            self.blocks[after.action.route] = after.action.shaped.placed
