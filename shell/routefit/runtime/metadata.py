"""What an adapter stores on a framework's answer: the ledger, any new summary, and the step's outcome."""

from collections.abc import Iterable, Mapping
from typing import Any

from returns.result import Failure

from routefit.services.logs import log
from routefit_core import Ledger, Outcome, Served, Summaries
from routefit_core.fallback.step_outcome import outcome_fields, read_outcome
from routefit_core.wire.shapes import dig

LEDGER_KEY = "routefit_ledger"
OUTCOME_KEY = "routefit_outcome"
SUMMARIES_KEY = "routefit_summaries"
_EMPTY = Ledger()


def metadata_of(ledger: Ledger, served: Served[Any] | None = None) -> dict[str, Any]:
    stored = {LEDGER_KEY: ledger.to_json()} if ledger != _EMPTY else {}
    return {**stored, OUTCOME_KEY: outcome_fields(served)} if served else stored


def outcome_of(answer: object) -> Outcome | None:
    """What became of the step that gave a pydantic-ai `ModelResponse` or a LangChain `AIMessage`."""
    return read_outcome(dig(answer, "response_metadata", OUTCOME_KEY) or dig(answer, "metadata", OUTCOME_KEY))


def latest_ledger(metadata: Iterable[Mapping[str, Any] | None]) -> Ledger:
    """`metadata` is that of a history's messages, newest first."""
    # An answer with an outcome and no ledger says that there is nothing to know.
    latest = next((one for one in metadata if one and (LEDGER_KEY in one or OUTCOME_KEY in one)), {})
    if LEDGER_KEY not in latest:
        return Ledger()
    if isinstance(opened := Ledger.from_json(latest[LEDGER_KEY]), Failure):
        # Without evidence every route is tried, which is better than a conversation that can never go on.
        log.warning("starting a new ledger: %s", str(opened.failure()))
    return opened.value_or(Ledger())


def summaries_in(metadata: Iterable[Mapping[str, Any] | None]) -> Summaries:
    """`metadata` is that of a history's messages, oldest first. Each summary is stored once, where it was written."""
    summaries = Summaries()
    for stored in (one[SUMMARIES_KEY] for one in metadata if one and SUMMARIES_KEY in one):
        if isinstance(opened := Summaries.from_json(stored), Failure):
            log.warning("passing over a stored summary: %s", str(opened.failure()))
        summaries = summaries.adding(opened.value_or(Summaries()).written)
    return summaries
