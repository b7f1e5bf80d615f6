"""What the step function asks a driver to do."""

from typing import Any

from attrs import field, frozen
from returns.result import Result

from routefit_core.compaction.asking import Piece
from routefit_core.compaction.summaries import Summaries, Void
from routefit_core.errors import BadInput
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Compaction, Failed, NoRoute, Served, Spoilt
from routefit_core.fallback.verdicts import Verdict
from routefit_core.references.block import References
from routefit_core.references.citing import Mention
from routefit_core.routes import Route
from routefit_core.routing.events import Replied
from routefit_core.routing.state import Call, Progress, Shaped, Turn, Writing
from routefit_core.wire.ollama import mark_for, with_mark
from routefit_core.wire.prompts import Prompt

_MANY_MESSAGES = 1_000  # With fewer, a step is over sooner than a thread could take it.


@frozen
class LookUp:
    """Find a route's capacity."""

    route: Route


@frozen
class Read:
    """Read the cited sessions."""

    mentions: tuple[Mention, ...]


@frozen
class Calling:
    """An action that calls a route. Send `request`, or build a framework's own request from `prompt`."""

    call: Call = field(repr=False)

    @property
    def route(self) -> Route:
        return self.call.route

    @property
    def prompt(self) -> Prompt:
        return self.call.prompt

    @property
    def request(self) -> dict[str, Any]:
        return self.prompt.request


@frozen
class Send(Calling):
    """Ask a route for the turn's answer. `verdict` says why it is tried."""

    verdict: Verdict
    shaped: Shaped = field(repr=False)

    @property
    def references(self) -> References | None:
        return self.shaped.placed[-1].references if self.shaped.placed else None


@frozen
class Summarise(Calling):
    """Ask a route for a summary of its cached view, or of a `piece` of transcript. The user never sees the answer.

    If the turn is a stream, stream this too, and report the list of all its events. If it `is_rehearsal`, it only shows
    what later middleware does to the history, and its answer is not used.
    """

    piece: Piece | None
    writing: Writing
    is_rehearsal: bool = False


@frozen
class Probe(Calling):
    """Ask Ollama whether a request fits, with `PROBE_FLAG` in the body. If it `wants_window`, get `/api/ps` too.

    `waiting` is the call that it is about, and `reply` what came of that if it has been made already.
    """

    wants_window: bool
    waiting: Send | Summarise = field(repr=False)
    reply: Replied | None = field(repr=False)

    def marked(self, prompt: Prompt) -> Prompt:
        """The probe for another form of the same call, such as the one that later middleware makes of it."""
        return with_mark(prompt, mark_for(self.waiting.prompt))


@frozen
class Done:
    result: Result[Served[Any], NoRoute | BadInput]


@frozen
class Summarised:
    """The end of a turn that `only_summarises`."""

    result: Result[Compaction, NoRoute]


@frozen
class Propagate:
    """The sender raised something that is no provider's error. Raise it."""

    error: Exception = field(repr=False)


@frozen
class Paused:
    """A framework walks the chain, and it is its move. `wanted` is a route that it should offer again."""

    wanted: Route | None = None


Action = LookUp | Read | Send | Summarise | Probe | Done | Summarised | Propagate | Paused


@frozen
class State:
    """Keep the last state's `ledger` and `summaries` for the conversation's next turn."""

    progress: Progress
    action: Action

    @property
    def turn(self) -> Turn:
        return self.progress.turn

    @property
    def ledger(self) -> Ledger:
        return self.progress.ledger

    @property
    def summaries(self) -> Summaries:
        return self.progress.summaries

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return self.progress.attempts

    @property
    def had_no_room_to_answer(self) -> bool:
        """Whether it is a framework's move because the route that it offered gave an empty answer, for want of room."""
        last = self.attempts[-1] if self.attempts else None
        return isinstance(self.action, Paused) and isinstance(last, Failed) and last.spoilt is Spoilt.EMPTY

    @property
    def is_slow(self) -> bool:
        """Whether the history is so long that a step may take more than a few milliseconds."""
        return any(len(one.prompt.messages) > _MANY_MESSAGES for one in self.progress.histories.values())

    @property
    def summary_failures(self) -> tuple[Failed, ...]:
        return self.progress.report.failures

    @property
    def dropped(self) -> tuple[Void, ...]:
        """For each summary that this turn has dropped, why."""
        return self.progress.dropped

    @property
    def served(self) -> Served[Any] | None:
        """The answer, if the turn ended with one."""
        return self.action.result.value_or(None) if isinstance(self.action, Done) else None

    @property
    def failure(self) -> NoRoute | BadInput | None:
        return self.action.result.swap().value_or(None) if isinstance(self.action, Done) else None
