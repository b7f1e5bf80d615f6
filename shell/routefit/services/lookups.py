"""Keep a slow or failing capacity service from holding up turns. ADR 0018 has the rules."""

import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from attrs import frozen

from routefit.runtime.effects import Blocking, Misuse, Program, Start, Wait, is_cancellation
from routefit.services.logs import log
from routefit_core import Capacity, LookupFailed, Route

if TYPE_CHECKING:
    from routefit.services.capacity import Answer, Service

WAIT_SECONDS = 3.0
GIVE_UP_SECONDS = 60.0


@frozen
class _Pending:
    answer: "Future[Any]"
    started_at: float


class SharedLookups:
    """A user's capacity service. Concurrent turns share each lookup, and none waits long for it."""

    def __init__(self, service: "Service") -> None:
        self.service = service
        self._lock = threading.Lock()
        self._pending: dict[Route, _Pending] = {}
        self._last_good: dict[Route, Capacity] = {}

    def ask(self, route: Route) -> "Program[Answer]":
        now = time.monotonic()
        with self._lock:
            pending = earlier = self._pending.get(route)
            if pending is None or pending.answer.done() or now - pending.started_at > GIVE_UP_SECONDS:
                pending = self._pending[route] = _Pending(Future(), now)
        if pending is not earlier:
            yield Start(self._look_up(route), pending.answer)
        try:
            answer: Answer = yield Wait(pending.answer, pending.started_at + WAIT_SECONDS - now)
        except Exception as error:
            if is_cancellation(error) or isinstance(error, Misuse):
                raise
            log.warning("%s", str(LookupFailed(error, route)))
            if route not in self._last_good:
                raise
            return self._last_good[route]
        return answer

    def _look_up(self, route: Route) -> "Program[Answer]":
        answer: Answer = yield Blocking(self.service, route)
        if isinstance(answer, Capacity):
            self._last_good[route] = answer
        return answer
