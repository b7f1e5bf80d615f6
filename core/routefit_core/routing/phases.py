"""The state of the compaction machine. Its transitions are in `compacting`."""

from collections.abc import Mapping
from typing import TypeAlias

from attrs import evolve, field, frozen

from routefit_core.capacity import Capacity, Missing
from routefit_core.compaction.keeping import Split
from routefit_core.compaction.memos import Memo
from routefit_core.compaction.summaries import Fold
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import Attempt, Compaction
from routefit_core.routes import Route
from routefit_core.routing.actions import Action, Send
from routefit_core.routing.planning import SummaryPlan
from routefit_core.routing.state import State, Turn
from routefit_core.wire.prompts import Prompt


@frozen
class Answering:
    """The host's own request. Whether a summary is due is decided just before its first call."""

    may_summarise_first: bool = False


@frozen
class Summarising:
    """`failed` is the turn that no route served, if that is the reason for the summary."""

    split: Split
    plan: SummaryPlan
    failed: State | None


@frozen
class Folding:
    summarising: Summarising
    fold: Fold


Phase: TypeAlias = Answering | Summarising | Folding


@frozen
class Compacting:
    """`given` is the host's request, and `prompt` the same as compacted so far.

    A summary's turn is about another request, so `ledger` takes only the limits that it learns. `is_guessing` says that
    the prompt is being shortened for an error that may not be about its size.
    """

    turn: Turn
    given: Prompt
    prompt: Prompt
    ledger: Ledger
    memos: tuple[Memo, ...]
    phase: Phase
    routing: State
    lookups: Mapping[Route, Capacity | Missing] = field(factory=dict)
    report: Compaction = field(factory=Compaction)
    summaries: int = 0
    shortenings: int = 0
    logged: tuple[Attempt, ...] = ()
    is_guessing: bool = False

    @property
    def action(self) -> Action:
        action = self.routing.action
        if isinstance(action, Send) and not isinstance(self.phase, Answering):
            return evolve(action, is_summary=True)
        return action

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """Every attempt so far, those of summaries included."""
        return (*self.logged, *self.routing.attempts)
