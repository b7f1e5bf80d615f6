"""Perform what the step function says. The router and both framework adapters run on this."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, assert_never

from attrs import frozen

from routefit.runtime.effects import STOP_IF_CANCELLED, Misuse, Program, is_cancellation, log
from routefit.services.sources import SessionSource, read_and_log
from routefit_core import Lookup, Route, Served
from routefit_core.fallback.outcomes import outcome_fields
from routefit_core.routing import (
    Answered,
    Done,
    Event,
    Loaded,
    LookUp,
    Paused,
    Probe,
    Probed,
    Propagate,
    Raised,
    Read,
    Replied,
    Send,
    State,
    Summarise,
    step,
)


@frozen
class Suspended:
    """A stream has begun to answer. Its driver waits to be fed how it ended."""


@frozen
class Prober:
    """Reaches a route's own server through the user's client. Each function may return an awaitable."""

    render: Callable[[Probe], Any]
    running: Callable[[], Any]


Caller: TypeAlias = Callable[[Send | Summarise], Program[Answered | Replied | Suspended]]


def _say(level: int, decision: object, fields: dict[str, Any] | None = None) -> None:
    # Only plain values go into the record. Handlers ship a record's arguments too, and `Served` holds the request.
    log.log(level, "%s", str(decision), extra=fields)


def _or_none(ask: Callable[[], Any]) -> Program[object]:
    """A probe that fails costs nothing but itself."""
    try:
        return (yield ask())
    except Exception as error:
        if is_cancellation(error) or isinstance(error, Misuse):
            raise
        return None


class Driver:
    """One turn in progress.

    `keep` gets the state before and after each event, so a cancelled turn loses no evidence.
    """

    def __init__(
        self,
        state: State,
        keep: Callable[[State, State], None],
        look_up: Callable[[Route], Program[Lookup]],
        sessions: SessionSource | None,
        probers: Mapping[Route, Prober],
    ) -> None:
        self.state = state
        self._keep = keep
        self._look_up = look_up
        self._sessions = sessions
        self._probers = probers
        self._logged = 0

    def drive(self, call: Caller) -> Program[Done | Paused | Suspended]:
        """Run to the end, to a framework's move, or until `call` says that the answer is still to come."""
        while True:
            action = self.state.action
            event: Event | Suspended
            if isinstance(action, LookUp):
                event = yield from self._look_up(action.route)
            elif isinstance(action, (Send, Summarise)):
                if log.isEnabledFor(logging.INFO):
                    _say(logging.INFO, action.verdict if isinstance(action, Send) else f"{action.route}: summarising")
                try:
                    event = yield from call(action)
                except Exception as error:
                    if is_cancellation(error) or isinstance(error, Misuse):
                        raise
                    event = Raised(error)
            elif isinstance(action, (Done, Paused)):
                return action
            elif isinstance(action, Probe):
                prober = self._probers[action.route]
                rendered = yield from _or_none(partial(prober.render, action))
                event = Probed(rendered, (yield from _or_none(prober.running)) if action.wants_window else None)
            elif isinstance(action, Read):
                event = Loaded((yield from read_and_log(self._sessions, action.mentions)))
            elif isinstance(action, Propagate):
                raise action.error
            else:
                assert_never(action)
            if isinstance(event, Suspended):
                return event
            self.feed(event)
            if isinstance(event, (Raised, Loaded, Probed)):
                yield STOP_IF_CANCELLED

    def feed(self, event: Event) -> None:
        self.move_to(step(self.state, event))

    def move_to(self, state: State) -> None:
        before, self.state = self.state, state
        self._keep(before, state)
        if state.progress.compacting is not before.progress.compacting:
            failures = state.progress.compacting.report.failures
            for failed in failures[len(before.progress.compacting.report.failures) :]:
                _say(logging.INFO, f"no summary from {failed}")
        if log.isEnabledFor(logging.INFO):
            for attempt in state.attempts[self._logged :]:
                _say(logging.INFO, attempt)
            self._logged = len(state.attempts)
        if served := state.served:
            is_amiss = served.truncated or (served.compaction and served.compaction.has_failed)
            if log.isEnabledFor(level := logging.WARNING if is_amiss else logging.INFO):
                _say(level, served, outcome_fields(served))

    @property
    def served(self) -> Served[Any] | None:
        return self.state.served
