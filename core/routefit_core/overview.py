"""Everything that `routefit plan` shows about one route."""

from collections.abc import Sequence

from attrs import frozen
from returns.result import Failure, Result, Success

from routefit_core.block import References, render_references
from routefit_core.budget import BudgetPolicy, reference_budget, sendable_bytes
from routefit_core.capacity import Capacity, Missing, with_stated_limit
from routefit_core.errors import BadInput, RoutefitError
from routefit_core.refusals import Refusal, read_refusal, refusal_in
from routefit_core.routes import Reading, Route
from routefit_core.sessions import Session
from routefit_core.shapes import entries, fields
from routefit_core.usage import UnknownUsage, read_usage
from routefit_core.verdicts import Verdict, judge
from routefit_core.wordings import RefusalKind

Observed = Reading | Refusal | UnknownUsage

_RESPONSE_FIELDS = ("usage", "usageMetadata", "choices", "candidates", "content", "output", "done", "type", "object")


@frozen
class Overview:
    """`send_bytes` is what each session would get in a routed request."""

    known: Capacity | Missing
    observed: Observed | None
    verdict: Verdict
    references: References
    send_bytes: int


def read_saved(route: Route, saved: object) -> Result[Observed, BadInput]:
    """Read a saved response, stream or error body, whose HTTP status is lost."""
    usage = read_usage(saved)
    if isinstance(usage, Success):
        reading = usage.unwrap().reading_on(route)
        return Success(reading or UnknownUsage("the server ran several passes, so its count is not the request's"))
    if refusal := refusal_in(saved):
        return Success(refusal)
    if (refusal := read_refusal(None, saved)).kind is not RefusalKind.OTHER:
        return Success(refusal)
    if any(name in fields(event) for event in entries(saved) or [saved] for name in _RESPONSE_FIELDS):
        return Success(usage.failure())
    return Failure(BadInput("it holds neither a model's response, as JSON, nor a refusal that routefit knows"))


def overview(
    route: Route,
    known: Capacity | Missing,
    observed: Observed | None,
    sessions: Sequence[Session],
    policy: BudgetPolicy,
) -> Result[Overview, RoutefitError]:
    overflow = observed if isinstance(observed, Refusal) and observed.is_overflow else None
    capacity = with_stated_limit(known, overflow.limit_tokens if overflow else None)
    verdict = judge(route, capacity, observed if isinstance(observed, Reading) else None, refused=overflow is not None)
    budget = reference_budget(capacity, policy)
    if isinstance(budget, Failure):
        return Failure(budget.failure())
    send_bytes = sendable_bytes(budget.unwrap(), max(1, len(sessions)))
    return render_references(sessions, budget.unwrap()).map(
        lambda block: Overview(capacity, observed, verdict, block, send_bytes)
    )
