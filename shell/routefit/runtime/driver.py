"""Perform what the step function says. The router and both framework adapters run on this."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import assert_never

from attrs import define, field, frozen

from routefit.runtime.computing import computed
from routefit.runtime.effects import STOP_IF_CANCELLED, Program, caught, log
from routefit.services.probing import Prober
from routefit.services.sources import SessionSource, read_and_log
from routefit.services.store import Remembering
from routefit_core import Lookup, Route, Served, routing
from routefit_core.hosting import outcome_fields
from routefit_core.routing import (
    Answered,
    Done,
    Event,
    LookUp,
    Paused,
    Probe,
    Propagate,
    Read,
    Replied,
    Send,
    State,
    Summarise,
    Summarised,
)

RIGHT_ORDER = "List RouteFitMiddleware after any middleware that redacts or hides messages."


@frozen
class Suspended:
    """A stream has begun to answer. Its driver waits to be fed how it ended."""


type Caller = Callable[[Send | Summarise], Program[Answered | Replied | Suspended]]


@define(eq=False, repr=False, kw_only=True)
class Driver:
    """One turn in progress.

    `keep` gets the state before and after each event, so a cancelled turn loses no evidence.
    """

    state: State
    _keep: Callable[[State, State], None]
    _look_up: Callable[[Route], Program[Lookup]]
    _sessions: SessionSource | None
    _probers: Mapping[Route, Prober]
    _remembering: Remembering | None
    _logged_attempts: int = field(default=0, init=False)

    def drive(self, call: Caller) -> Program[Done | Summarised | Paused | Suspended]:
        """Run to the end, to a framework's move, or until `call` says that the answer is still to come."""
        if self._remembering:
            self.move_to((yield from self._remembering.recall(self.state)))
        while not isinstance(action := self.state.action, (Done, Summarised, Paused, Propagate)):
            event = yield from self._perform(action, call)
            if isinstance(event, Suspended):
                yield from self.save()
                return event
            yield from self._step(event)
            if isinstance(event, (routing.Raised, routing.Loaded, routing.Probed)):
                yield STOP_IF_CANCELLED
        yield from self.save()
        if isinstance(action, Propagate):
            raise action.error
        return action

    def feed(self, event: Event) -> Program[None]:
        """Report how a stream ended."""
        yield from self._step(event)
        yield from self.save()

    def _step(self, event: Event) -> Program[None]:
        state = yield from computed(self.state, partial(routing.step, self.state), event)
        self.move_to(state)

    def save(self, *, may_be_last: bool = True) -> Program[None]:
        if self._remembering:
            yield from self._remembering.save(self.state, may_be_last=may_be_last)

    def move_to(self, state: State) -> None:
        before = self.state
        self.state = state
        self._keep(before, state)
        if before.turn.compaction and state.ledger.withheld > before.ledger.withheld:
            loss = "views will show less" if state.turn.compaction else "nothing is summarised"
            _say(logging.WARNING, f"{loss}, since later middleware changes the messages. {RIGHT_ORDER}")
        for why in state.dropped[len(before.dropped) :]:
            _say(logging.INFO, f"a summary is dropped, since {why}")
        for failed in state.summary_failures[len(before.summary_failures) :]:
            _say(logging.INFO, f"no summary from {failed}")
        for attempt in state.attempts[self._logged_attempts :]:
            _say(logging.INFO, attempt)
        self._logged_attempts = len(state.attempts)
        if served := state.served:
            is_amiss = served.truncated or (served.compaction and served.compaction.has_failed)
            _say(logging.WARNING if is_amiss else logging.INFO, served)

    def _perform(self, action: LookUp | Read | Send | Summarise | Probe, call: Caller) -> Program[Event | Suspended]:
        match action:
            case LookUp():
                return (yield from self._look_up(action.route))
            case Send() | Summarise():
                yield from self.save(may_be_last=False)  # The host may hang up during the call.
                _say(logging.INFO, action.verdict if isinstance(action, Send) else f"{action.route}: summarising")
                result = yield from caught(call(action))
                return routing.Raised(result) if isinstance(result, Exception) else result
            case Probe():
                yield from self.save(may_be_last=False)  # In LangChain, the call itself follows at once.
                return (yield from self._probers[action.route](action))
            case Read():
                return routing.Loaded((yield from read_and_log(self._sessions, action.mentions)))
            case _:
                assert_never(action)


def _say(level: int, decision: object) -> None:
    # Only plain values go into the record. Handlers ship a record's arguments too, and `Served` holds the request.
    if log.isEnabledFor(level):
        log.log(level, "%s", str(decision), extra=outcome_fields(decision) if isinstance(decision, Served) else None)
