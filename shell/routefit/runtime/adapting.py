"""What the framework adapters share: their sessions, one model step, and what is stored on its answer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from attrs import evolve
from returns.result import Failure

from routefit.runtime.driver import RIGHT_ORDER, Driver
from routefit.runtime.effects import Program, log
from routefit.services.capacity import built_in_catalog, look_up
from routefit.services.options import Setup
from routefit.services.probing import Prober
from routefit.services.searching import answer_from_history, answer_from_source
from routefit.services.sources import SessionSource, expect_source, read_and_log
from routefit_core import SESSION_TOOL, BadInput, Ledger, Lookup, Outcome, Request, Route, Served, Summaries, hosting
from routefit_core._internal import dig, fields, profile_capacity, value_of
from routefit_core.routing import LookUp, Mentions, Owner, Probed, Send, State, Summarise, begin, step

CITED_KEY = "routefit_cited"
LEDGER_KEY = "routefit_ledger"
OUTCOME_KEY = "routefit_outcome"
SEARCHES_KEY = "routefit_searches"
SUMMARIES_KEY = "routefit_summaries"
TOOL_PARTS: tuple[str, str, Any] = SESSION_TOOL["name"], SESSION_TOOL["description"], SESSION_TOOL["parameters"]
type Stored = Sequence[Mapping[str, Any]]
"""The metadata of a history's messages, oldest first."""
type SessionsFor = Callable[[Any], SessionSource]
_NOT_ASKED = "Error: this search was not made in time. Call the tool again."
_DECLINED = "Error: searching is turned off in this conversation."


def outcome_of(answer: object) -> Outcome | None:
    """What became of the step that gave a pydantic-ai `ModelResponse` or a LangChain `AIMessage`."""
    return hosting.read_outcome(dig(answer, "response_metadata", OUTCOME_KEY) or dig(answer, "metadata", OUTCOME_KEY))


class Adapter:
    """An adapter's options. A `context` is the framework's own record of a run, which `sessions_for` is given."""

    def __init__(self, setup: Setup, sessions: SessionSource | None, sessions_for: SessionsFor | None) -> None:
        expect_source(sessions)
        if sessions_for is not None and (sessions is not None or not callable(sessions_for)):
            raise BadInput("give sessions, or a function as sessions_for, but not both")
        self.setup = setup
        self.cites = sessions is not None or sessions_for is not None
        self._source: Callable[[Any], SessionSource | None] = sessions_for or (lambda _: sessions)

    def stage(
        self, history: hosting.Prompt, own_id: str | None, context: object, *, is_vouched: bool
    ) -> Program[hosting.Prompt]:
        """Put what a history cites where the agent's guards will see it. `is_vouched` vouches for its last message."""
        prompt = hosting.unstaged(history).prompt
        budget = self.setup.budget
        if not (citations := value_of(hosting.citations_to_stage(prompt, budget, own_id, is_vouched=is_vouched))):
            return prompt
        read = yield from read_and_log(self._source(context), hosting.mentions_of(citations))
        return value_of(hosting.with_sessions_staged(prompt, citations, read, budget))

    def search(self, answer: Mapping[str, Any], context: object, arguments: object) -> Program[str]:
        """Hand over what the model step found, from the metadata of the `answer` that called the session tool.

        The stored history is never searched, since it may hold what the host keeps from the model.
        """
        asked = hosting.read_arguments(arguments)
        if isinstance(asked, Failure):
            return hosting.as_told(asked)
        query = asked.unwrap()
        found = fields(answer.get(SEARCHES_KEY)).get(query.key, _NOT_ASKED)
        return str(found) if found else (yield from answer_from_source(self._source(context), query))


class ModelStep:
    """One model step of one run: what its candidates share."""

    def __init__(self, adapter: Adapter, stored: Stored, conversation_id: object) -> None:
        self._conversation_id = conversation_id
        self._stored = stored
        self._searches: dict[str, str | None] = {}
        self.adapter = adapter
        self.ledger = _latest_ledger(stored)
        self.driver: Driver | None = None
        self.is_stream = self.is_staged = False
        self.models: dict[Route, Any] = {}
        self.probers: dict[Route, Prober] = {}
        self.blocks: dict[Route, tuple[hosting.Placed, ...]] = {}
        """What each route was last sent."""
        self._stored_summaries = _summaries_in(stored if adapter.setup.compaction else ())
        self._ask_for_window: dict[Route, Callable[[], Program[Lookup]]] = {}
        self._lookups: dict[Route, Lookup] = {}

    def enrol(self, model: object, route: Route, profile_window: Callable[[], object]) -> Route:
        """Give a model its route in this step. Two models may share a name and a URL, so the second is `#2`."""
        for number in count(1):
            own = route if number == 1 else evolve(route, provider=f"{route.provider}#{number}")
            if self.models.setdefault(own, model) is model:
                break
        setup = self.adapter.setup
        services = (*setup.services, lambda one: profile_capacity(built_in_catalog, one, profile_window()))
        self._ask_for_window.setdefault(own, partial(look_up, (*services, *setup.catalogs), route))
        return own

    def look_up(self, route: Route) -> Program[Lookup]:
        """Each route is looked up once a step."""
        if route not in self._lookups:
            self._lookups[route] = yield from self._ask_for_window[route]()
        return self._lookups[route]

    def begin(
        self,
        requests: Mapping[Route, Request],
        owner: Owner,
        *,
        is_open: bool,
        has_later_middleware: bool = False,
        may_end_early: bool = False,
    ) -> Driver:
        turn = self.adapter.setup.turn(
            tuple(requests),
            {},
            owner=owner,
            mentions=Mentions.STAGED if self.adapter.cites else Mentions.TEXT,
            is_stream=self.is_stream,
            requests=requests,
            is_open=is_open,
            can_probe=frozenset(self.probers),
            has_later_middleware=has_later_middleware,
            may_end_early=may_end_early,
        )
        state = begin(turn, self.ledger, self._stored_summaries)
        self.driver = Driver(
            state=state,
            keep=self._keep,
            look_up=self.look_up,
            sessions=None,
            probers=self.probers,
            remembering=self.adapter.setup.remembering(self._conversation_id),
        )
        return self.driver

    def goes_on_with(self, waiting: Send | Summarise, probed: Probed) -> bool:
        """Say whether the call that a probe is about comes next. The step function is pure, so it can look ahead."""
        if self.driver is None:
            return False
        state = step(self.driver.state, probed)
        while isinstance(state.action, LookUp) and state.action.route in self._lookups:
            state = step(state, self._lookups[state.action.route])
        action = state.action
        return isinstance(action, type(waiting)) and (action.route, action.request) == (waiting.route, waiting.request)

    def search(self, history: hosting.Prompt, calls: Iterable[object]) -> Program[None]:
        """Answer the session tool's `calls`, given by their arguments, from what routefit was given for the model."""
        vouched = [*(one for stored in self._stored for one in stored.get(CITED_KEY, ())), *self._cited_now()]
        for query in (one for arguments in calls if (one := hosting.read_arguments(arguments).value_or(None))):
            if self.ledger.withheld:
                log.warning("the session tool declines, since later middleware changes the messages. %s", RIGHT_ORDER)
                self._searches[query.key] = _DECLINED
                continue
            is_cited = bool(query.session_id) and hosting.has_cited(history, query.session_id, vouched=vouched)
            self._searches[query.key] = yield from answer_from_history(history, query, is_cited=is_cited)

    def _cited_now(self) -> list[str]:
        served = self.driver.state.served if self.driver else None
        if not (served and served.references and self.is_staged):
            return []
        return [one.session_id for one in served.references.snapshots]

    def metadata(self, served: Served[Any] | None) -> dict[str, Any]:
        """What to store on the step's answer."""
        metadata: dict[str, Any] = {LEDGER_KEY: self.ledger.to_json()} if self.ledger != Ledger() else {}
        if self.driver and (written := self.driver.state.summaries.since(self._stored_summaries)):
            metadata[SUMMARIES_KEY] = Summaries(written).to_json()
        if served:
            metadata[OUTCOME_KEY] = hosting.outcome_fields(served)
        if served and (cited := self._cited_now()):
            metadata[CITED_KEY] = cited
        if self._searches:
            metadata[SEARCHES_KEY] = self._searches
        return metadata

    def without_voided(self, metadata: Mapping[str, Any]) -> dict[str, Any] | None:
        """An earlier answer's metadata without the summaries that this step dropped. `None` if it has none of them."""
        if not (self.driver and self.driver.state.dropped and SUMMARIES_KEY in metadata):
            return None
        stored = Summaries.from_json(metadata[SUMMARIES_KEY]).value_or(Summaries())
        # One that was replaced long ago was written from the same messages, so it goes too.
        if not (gone := stored.since(self.driver.state.summaries)):
            return None
        others = {name: value for name, value in metadata.items() if name != SUMMARIES_KEY}
        left = stored.without(gone)
        return others | {SUMMARIES_KEY: left.to_json()} if left.written else others

    def _keep(self, before: State, after: State) -> None:
        self.ledger = after.ledger
        if isinstance(after.action, Send):
            self.blocks[after.action.route] = after.action.shaped.placed


def _latest_ledger(stored: Stored) -> Ledger:
    # An answer with an outcome and no ledger says that there is nothing to know.
    latest = next((one for one in reversed(stored) if LEDGER_KEY in one or OUTCOME_KEY in one), {})
    if LEDGER_KEY not in latest:
        return Ledger()
    if isinstance(opened := Ledger.from_json(latest[LEDGER_KEY]), Failure):
        # Without evidence every route is tried, which is better than a conversation that can never go on.
        log.warning("starting a new ledger: %s", str(opened.failure()))
    return opened.value_or(Ledger())


def _summaries_in(stored: Stored) -> Summaries:
    """Each summary is stored once, where it was written."""
    summaries = Summaries()
    for text in (one[SUMMARIES_KEY] for one in stored if SUMMARIES_KEY in one):
        if isinstance(opened := Summaries.from_json(text), Failure):
            log.warning("passing over a stored summary: %s", str(opened.failure()))
        summaries = summaries.adding(opened.value_or(Summaries()).written)
    return summaries
