"""Perform what the step function says. The router and both framework adapters run on this."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, assert_never

from returns.result import Result, Success

from routefit.effects import STOP_IF_CANCELLED, Program
from routefit.services import Service, look_up
from routefit.sources import SessionSource, read_sessions
from routefit_core import Ledger, RoutefitError, Served
from routefit_core.routing import (
    Answered,
    Done,
    Event,
    Loaded,
    LookUp,
    Propagate,
    Raised,
    Read,
    Send,
    Turn,
    begin,
    step,
)

log = logging.getLogger("routefit")


def _say(level: int, decision: object) -> None:
    # Only the line goes into the record. Handlers ship a record's arguments too, and `Served` holds the request.
    if log.isEnabledFor(level):
        log.log(level, "%s", str(decision))


class Run:
    """One turn in progress. `keep` gets each new ledger at once, so a cancelled turn loses no evidence."""

    def __init__(
        self,
        turn: Turn,
        ledger: Ledger,
        keep: Callable[[Ledger], None],
        services: Sequence[Service],
        sessions: SessionSource | None,
    ) -> None:
        self.state = begin(turn, ledger)
        self._keep = keep
        self._services = services
        self._sessions = sessions
        self._logged = 0

    def drive(self, call: Callable[[Send], Program[Answered | None]]) -> Program[Result[Served, RoutefitError] | Send]:
        """Run to the end. If `call` returns `None`, the answer is still to come: stop, and `finish` later."""
        while True:
            action = self.state.action
            event: Event | None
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
                if event is None:
                    return action
            elif isinstance(action, Read):
                event = Loaded((yield from read_sessions(self._sessions, action.mentions)))
            elif isinstance(action, Propagate):
                raise action.error
            else:
                assert_never(action)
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

    def finish(self, response: Any) -> None:
        """End a stream that the user has read."""
        self.feed(Answered(response, committed=True))

    @property
    def served(self) -> Served | None:
        action = self.state.action
        return action.result.unwrap() if isinstance(action, Done) and isinstance(action.result, Success) else None
