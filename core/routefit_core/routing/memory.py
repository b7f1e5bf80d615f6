"""What a store holds for a conversation, under which keys, and whose it is. ADR 0030 has the rules.

The shell has `find` look for the record of a `Visit`, and gives that to `recalled`. Whenever the state changes,
it makes the `changes_for` it.
"""

from collections.abc import Callable, Iterator, Mapping
from hashlib import sha256
from itertools import islice

import msgspec
from attrs import evolve, field, frozen

from routefit_core.compaction.summaries import Summaries, Summary
from routefit_core.fallback.ledger import Ledger
from routefit_core.routing.actions import State
from routefit_core.routing.keeping import without_summary
from routefit_core.routing.state import Progress
from routefit_core.wire.digests import head_bytes
from routefit_core.wire.encoding import encoded
from routefit_core.wire.messages import Speaker
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.shapes import text_of

_MISSES_BEFORE_WARNING = 3  # One miss may be an edit. This many show a host whose requests can't be recognised.
_VERSION = 1
_STEPS_LOOKED_BACK = 2  # The step before the last is there if the last was never stored.
_RECORDS_KEPT = 2  # Of turns, for a regeneration, and as many of the steps within one, for a retry


class Memory(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The stored record of one step. Its `ledger` and `summaries` are their own JSON.

    `opening` and `last_answer` are digests of those two messages, and `last_result` the mark of a recent tool
    result. `turn_keys` and `step_keys` have the conversation's records, oldest first, so that old ones can be deleted.
    `misses` counts the steps that found only a look-alike.
    """

    version: int
    ledger: str
    summaries: str
    opening: str
    last_answer: str | None = None
    last_result: str | None = None
    turn_keys: tuple[str, ...] = ()
    step_keys: tuple[str, ...] = ()
    misses: int = 0

    @property
    def keys(self) -> tuple[str, ...]:
        return self.turn_keys + self.step_keys

    def __repr__(self) -> str:
        return "Memory()"


@frozen(kw_only=True)
class Visit:
    """Where one step looks for its conversation, and where it stores it.

    `own_key` is a digest of all that the request holds, up to the user's newest words. So a retry, a regeneration and
    the turn after a cancelled one have the same. `earlier_keys` are those of the steps before.
    `carried_key` is the one in the host's ledger. Under `id_key` the store has the key of the latest record for the
    host's id, and under `opening_key` that of the latest conversation with the same first two messages.
    """

    history: Prompt = field(repr=False)
    length: int
    answers: tuple[int, ...]
    own_key: str
    earlier_keys: tuple[str, ...]
    id_key: str | None
    opening_key: str | None
    carried_key: str | None

    def contains_request_of(self, key: str) -> bool:
        """Say whether this request holds all that the request of that record held."""
        return key == self.own_key or key in self.earlier_keys


@frozen(kw_only=True)
class Found:
    """A record, opened. Of one that `is_look_alike`, and may be another user's, only the pacing is kept."""

    key: str
    memory: Memory
    ledger: Ledger
    summaries: Summaries
    is_look_alike: bool = False

    @property
    def misses(self) -> int:
        return self.memory.misses + 1 if self.is_look_alike else self.memory.misses

    @property
    def needs_an_id(self) -> bool:
        return self.misses >= _MISSES_BEFORE_WARNING


@frozen
class Changes:
    """Write these in their order, and then delete those."""

    writes: Mapping[str, str] = field(repr=False)
    deletions: tuple[str, ...]


def visit_of(state: State, conversation_id: object) -> Visit | None:
    """There is no visit without compaction, or with nothing to remember."""
    if not state.turn.compaction or not state.progress.queue:
        return None
    history = state.progress.first_history
    if not len(history.content):
        return None
    head = sha256(head_bytes(history)).hexdigest()
    answers = tuple(islice(_starts_of_answers(history), _STEPS_LOOKED_BACK))
    length = _without_newest_words(history, len(history.content))
    earlier = [_without_newest_words(history, start) for start in answers]
    return Visit(
        history=history,
        length=length,
        answers=answers,
        own_key=_digest(head, history.content.whole_digest(length)),
        earlier_keys=tuple(_digest(head, history.content.whole_digest(one)) for one in earlier),
        id_key=None if conversation_id is None else _digest("id", str(conversation_id)),
        opening_key=_digest("opening", history.content.words_digest(2)) if length >= 2 else None,
        carried_key=state.ledger.memory_key,
    )


def find(visit: Visit, carried: Summaries, stored: Callable[[str], object]) -> Found | None:
    """The conversation's latest record. `stored` gives what the store has under a key."""
    keys = [_key_under(visit.id_key, stored), visit.own_key, visit.carried_key, *visit.earlier_keys]
    for key in dict.fromkeys(filter(None, keys)):
        memory = _memory_in(stored(key))
        is_ours = memory and (visit.contains_request_of(key) or _resembles(memory, visit))
        if memory and is_ours and (found := _opened(key, memory, carried)):
            return found
    return _look_alike(visit, stored)


def _look_alike(visit: Visit, stored: Callable[[str], object]) -> Found | None:
    """A host that changes its old messages and has no id must still learn that its summaries go to waste."""
    key = _key_under(visit.opening_key, stored)
    memory = _memory_in(stored(key)) if key else None
    if key is None or memory is None or not _holds_last_answer(memory, visit):
        return None
    pacing = Ledger.from_json(memory.ledger).value_or(Ledger()).pacing
    ledger = Ledger(pacing=pacing.after_waste() if pacing.trial else pacing)
    return Found(key=key, memory=memory, ledger=ledger, summaries=Summaries(), is_look_alike=True)


def _key_under(name: str | None, stored: Callable[[str], object]) -> str | None:
    key = stored(name) if name else None
    return key.decode(errors="replace") if isinstance(key, bytes) else text_of(key) or None


def _memory_in(text: object) -> Memory | None:
    """A record that is damaged, or of another version, counts as missing."""
    try:
        memory = msgspec.json.decode(text, type=Memory) if isinstance(text, str | bytes) else None
    except ValueError, RecursionError:
        return None
    return memory if memory and memory.version == _VERSION else None


def _opened(key: str, memory: Memory, carried: Summaries) -> Found | None:
    ledger = Ledger.from_json(memory.ledger).value_or(None)
    is_carried = memory.summaries == carried.to_json()
    summaries = carried if is_carried else Summaries.from_json(memory.summaries).value_or(None)
    if ledger is None or summaries is None:
        return None
    return Found(key=key, memory=memory, ledger=ledger, summaries=summaries)


def recalled(state: State, visit: Visit, found: Found | None) -> State:
    """Join what the host carried and what the store had. The ledger that has seen more steps is the newer."""
    progress = state.progress
    if found:
        stored = evolve(found.ledger, pacing=found.ledger.pacing.at_next_step())
        if stored.pacing.steps >= progress.ledger.pacing.steps:
            progress = progress.with_pacing(stored.pacing) if found.is_look_alike else evolve(progress, ledger=stored)
        if found.summaries is not progress.summaries:
            progress = _with_stored_summaries(progress, visit, found)
    return evolve(state, progress=evolve(progress, ledger=evolve(progress.ledger, memory_key=visit.own_key)))


def _with_stored_summaries(progress: Progress, visit: Visit, found: Found) -> Progress:
    """The host can read a state's summaries, so none enters it unless this request holds what it was written from."""
    is_proven = visit.contains_request_of(found.key)
    may_have_cleared = is_proven or _holds_last_result(found.memory, visit)
    summaries = list(progress.summaries.written)
    for summary in found.summaries.since(progress.summaries):
        why_void = summary.why_void(visit.history)
        if summary.has_own_history:  # Only its own route's history can show whether it stands.
            summaries += [summary] if is_proven else []
        elif why_void and visit.answers:
            progress = without_summary(progress, summary, why_void)
        elif not why_void and (may_have_cleared or _has_its_results(summary, visit.history)):
            summaries.append(summary)
    joined = Summaries(tuple(sorted(summaries, key=lambda one: one.length)))
    return evolve(progress, summaries=joined, first_summaries=joined)


def changes_for(state: State, visit: Visit, found: Found | None) -> Changes:
    """Store the state under the step's own key, and delete the records that no retry will ask for."""
    earlier = found.memory if found and not found.is_look_alike else None
    # Once a summary is void, no earlier record is kept, since those hold it too.
    memory = _memory_of(state, visit, None if state.dropped else earlier, misses=found.misses if found else 0)
    writes = {visit.own_key: _json(memory)}
    writes |= dict.fromkeys(filter(None, [visit.id_key, visit.opening_key]), visit.own_key)
    if found is None or earlier is None:
        return Changes(writes=writes, deletions=())
    has_wasted_a_summary = state.ledger.pacing.wasted > found.ledger.pacing.wasted
    if has_wasted_a_summary and found.key != visit.own_key and found.key in memory.keys:
        # Summaries now pause for a while. If this turn is cancelled, the host's ledger still names the last record, so
        # that must say so too.
        writes[found.key] = _json(msgspec.structs.replace(earlier, ledger=memory.ledger))
    return Changes(writes=writes, deletions=tuple(key for key in earlier.keys if key not in memory.keys))


def _memory_of(state: State, visit: Visit, earlier: Memory | None, misses: int) -> Memory:
    content = visit.history.content
    turn_keys = earlier.turn_keys if earlier else ()
    step_keys = earlier.step_keys if earlier else ()
    opens_a_turn = visit.length < len(content) or not visit.answers
    # Many conversations open with the same words, so that record never holds the summaries of a longer one.
    summaries = state.summaries if visit.answers else Summaries(tuple(state.summaries.of(visit.history)))
    return Memory(
        version=_VERSION,
        ledger=state.ledger.to_json(),
        summaries=summaries.to_json(),
        opening=content.message_digest(0),
        last_answer=content.message_digest(visit.answers[0]) if visit.answers else None,
        last_result=content.telling_result(visit.length),
        turn_keys=_with_newest(turn_keys, visit.own_key) if opens_a_turn else turn_keys,
        step_keys=step_keys if opens_a_turn else _with_newest(step_keys, visit.own_key),
        misses=misses,
    )


def _resembles(memory: Memory, visit: Visit) -> bool:
    """An id can be guessed, or shared with a subagent. No edit changes both a conversation's start and its end."""
    return memory.opening == visit.history.content.message_digest(0) or _holds_last_answer(memory, visit)


def _holds_last_answer(memory: Memory, visit: Visit) -> bool:
    return any(memory.last_answer == visit.history.content.message_digest(start) for start in visit.answers)


def _holds_last_result(memory: Memory, visit: Visit) -> bool:
    """Only someone who was sent that result can have it. So older results that they have cleared were theirs too."""
    return memory.last_result is None or memory.last_result in visit.history.content.result_marks(visit.length)


def _has_its_results(summary: Summary, history: Prompt) -> bool:
    return summary.result_marks == history.content.result_marks(summary.digest_length)


def _starts_of_answers(history: Prompt) -> Iterator[int]:
    """Newest first. The messages before each were an earlier step's request."""
    is_in_answer = False
    for number in reversed(range(len(history.content))):
        is_answer = history.entry(history.content.positions[number]).speaker is Speaker.ASSISTANT
        if is_in_answer and not is_answer:
            yield number + 1
        is_in_answer = is_answer


def _without_newest_words(history: Prompt, length: int) -> int:
    """Leave off the user's unanswered messages, unless there is nothing else."""
    for end in range(length, 0, -1):
        entry = history.entry(history.content.positions[end - 1])
        if not (entry.opens_turn or entry.speaker is Speaker.SYSTEM):
            return end
    return length


def _with_newest(keys: tuple[str, ...], newest: str) -> tuple[str, ...]:
    return (*(key for key in keys if key != newest), newest)[-_RECORDS_KEPT:]


def _digest(*parts: str) -> str:
    return sha256(encoded(parts)).hexdigest()


def _json(memory: Memory) -> str:
    return msgspec.json.encode(memory).decode()
