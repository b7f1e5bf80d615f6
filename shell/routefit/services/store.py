"""Read and write what routefit remembers of each conversation. No fault of a store costs a turn. See ADR 0030."""

import sys
import threading
import time
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from cachetools import LRUCache

from routefit.runtime.computing import computed
from routefit.runtime.effects import Blocking, Program, Start, Wait, calling, caught, log
from routefit_core import BadInput, Summaries
from routefit_core.hosting import memory
from routefit_core.routing import State

type Store = MutableMapping[str, str]

DEFAULT_BYTES = 64 << 20
WAIT_SECONDS = 1.0
PAUSE_SECONDS = 30.0
"""After a store has kept a step waiting in vain, it is left alone for this long."""
_PREFIX = "routefit:"
_ENTRY_BYTES = 400  # A key, and the cache's own bookkeeping for it
_UNRECOGNISED = (
    "a conversation can't be recognised from one request to the next, so it may be summarised again and again. Its "
    "system text, tools or earlier messages keep changing. Give it an id: session_id for a Router, conversation_id in "
    "pydantic-ai, or thread_id in LangGraph"
)


class Memories:
    """The host's store if it gave one. Otherwise, and while that fails, a bounded one in this process."""

    def __init__(self, store: Store | None) -> None:
        methods = ("get", "__setitem__", "__delitem__")
        if store is not None and not all(hasattr(store, name) for name in methods):
            raise BadInput(f"store must be a mutable mapping of text to text, not {type(store).__name__}")
        self._given = store
        self._paused_until = 0.0
        self._is_failing = False
        self._lock = threading.Lock()
        self._own: Store = LRUCache(DEFAULT_BYTES, getsizeof=lambda text: sys.getsizeof(text) + _ENTRY_BYTES)
        self._has_warned = False

    def find(self, visit: memory.Visit, carried: Summaries) -> Program[memory.Found | None]:
        found = yield from self._use(partial(_read, visit, carried))
        if found and found.needs_an_id and not self._has_warned:
            self._has_warned = True
            log.warning(_UNRECOGNISED)
        return found

    def write(self, changes: memory.Changes) -> Program[None]:
        return self._use(partial(_write, changes))

    def _use[T](self, work: Callable[[Store], T]) -> Program[T]:
        """The host's store is used in a thread, so that it blocks no event loop and can be given up on."""
        if self._given is not None and time.monotonic() >= self._paused_until:
            done: Future[T] = Future()
            yield Start(calling(Blocking, work, self._given), done)
            result: T | Exception = yield from caught(calling(Wait, done, WAIT_SECONDS))
            if not isinstance(result, Exception):
                self._is_failing = False
                return result
            self._note_a_failure(result)
        with self._lock:
            return work(self._own)

    def _note_a_failure(self, error: Exception) -> None:
        if isinstance(error, TimeoutError):
            self._paused_until = time.monotonic() + PAUSE_SECONDS
        if not self._is_failing:  # Its message can hold a password, so only its class is logged.
            log.warning("the store failed (%s), so this process remembers by itself for now", type(error).__name__)
        self._is_failing = True


class Remembering:
    """One step's use of the store."""

    def __init__(self, memories: Memories, conversation_id: object) -> None:
        self._memories = memories
        self._conversation_id = conversation_id
        self._visit: memory.Visit | None = None
        self._found: memory.Found | None = None
        self._last: State | None = None
        self._has_written = False

    def recall(self, state: State) -> Program[State]:
        """Add what the store has to a turn that has just begun. It is read only once."""
        if self._last is None:
            self._visit = yield from computed(state, partial(memory.visit_of, state), self._conversation_id)
            if self._visit:
                self._found = yield from self._memories.find(self._visit, state.summaries)
                state = yield from computed(state, partial(memory.recalled, state, self._visit), self._found)
            self._last = state
        return state

    def save(self, state: State, *, may_be_last: bool) -> Program[None]:
        """Write what has changed. If this `may_be_last`, the step's own record must be there for the next to find."""
        if self._visit is None or self._last is None:
            return
        has_changed = state.ledger is not self._last.ledger or state.summaries is not self._last.summaries
        if has_changed or (may_be_last and not self._has_written):
            self._last = state
            self._has_written = True
            yield from self._memories.write(memory.changes_for(state, self._visit, self._found))


def _read(visit: memory.Visit, carried: Summaries, store: Store) -> memory.Found | None:
    return memory.find(visit, carried, lambda key: store.get(_PREFIX + key))


def _write(changes: memory.Changes, store: Store) -> None:
    for key, text in changes.writes.items():
        store[_PREFIX + key] = text
    for key in changes.deletions:
        with suppress(KeyError):
            del store[_PREFIX + key]
