"""Perform what the step function says. The router and both framework adapters run on this."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, assert_never

from attrs import frozen
from returns.result import Result, Success

from routefit.runtime.effects import STOP_IF_CANCELLED, Program
from routefit.services.capacity import Service, look_up
from routefit.services.sources import SessionSource, read_sessions
from routefit_core import BadInput, Ledger, NoRoute, Served
from routefit_core.routing import (
    Answered,
    Done,
    Event,
    Loaded,
    LookUp,
    Propagate,
    Raised,
    Read,
    Replied,
    Send,
    State,
    step,
)

log = logging.getLogger("routefit")


@frozen
class Suspended:
    """A stream has begun to answer. Its driver waits to be fed how it ended."""


Caller: TypeAlias = Callable[[Send], Program[Answered | Replied | Suspended]]


def _say(level: int, decision: object) -> None:
    # Only the line goes into the record. Handlers ship a record's arguments too, and `Served` holds the request.
    if log.isEnabledFor(level):
        log.log(level, "%s", str(decision))


class Driver:
    """One turn in progress. `keep` gets each new ledger at once, so a cancelled turn loses no evidence."""

    def __init__(
        self, state: State, keep: Callable[[Ledger], None], services: Sequence[Service], sessions: SessionSource | None
    ) -> None:
        self.state = state
        self._keep = keep
        self._services = services
        self._sessions = sessions
        self._logged = 0

    def drive(self, call: Caller) -> Program[Result[Served[Any], NoRoute | BadInput] | Suspended]:
        """Run to the end, or until `call` says that the answer is still to come."""
        while True:
            action = self.state.action
            event: Event | Suspended
            if isinstance(action, Done):
                return action.result
            if isinstance(action, LookUp):
                event = yield from look_up(self._services, action.route)
            elif isinstance(action, Send):
                _say(logging.INFO, action.verdict)
                try:
                    event = yield from call(action)
                except Exception as error:
                    event = Raised(error)
            elif isinstance(action, Read):
                event = Loaded((yield from read_sessions(self._sessions, action.mentions)))
            elif isinstance(action, Propagate):
                raise action.error
            else:
                assert_never(action)
            if isinstance(event, Suspended):
                return event
            self.feed(event)
            if isinstance(event, (Raised, Loaded)):
                yield STOP_IF_CANCELLED

    def feed(self, event: Event) -> None:
        before = self.state.progress.ledger
        self.state = step(self.state, event)
        if self.state.progress.ledger is not before:
            self._keep(self.state.progress.ledger)
        attempts = self.state.progress.attempts
        for attempt in attempts[self._logged :]:
            _say(logging.INFO, attempt)
        self._logged = len(attempts)
        if served := self.served:
            _say(logging.WARNING if served.truncated else logging.INFO, served)

    @property
    def served(self) -> Served[Any] | None:
        action = self.state.action
        return action.result.unwrap() if isinstance(action, Done) and isinstance(action.result, Success) else None
