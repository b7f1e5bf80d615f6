"""Everything that `routefit plan` shows about one route."""

from collections.abc import Sequence

from attrs import frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput
from routefit_core.fallback.verdicts import Reason, Verdict, judge
from routefit_core.references.block import References, references_for
from routefit_core.references.budget import BudgetPolicy, sendable_bytes
from routefit_core.routes import Capacity, Lookup, LookupFailed, Missing, Reading, Route, with_stated_limit
from routefit_core.sessions.session import Session
from routefit_core.wire.refusals import Refusal, read_refusal, refusal_in
from routefit_core.wire.replies import is_response
from routefit_core.wire.usage import UnknownUsage, read_usage
from routefit_core.wire.wordings import RefusalKind

Observed = Reading | Refusal | UnknownUsage


@frozen
class Overview:
    """`send_bytes` is what each session would get in a routed request."""

    capacity: Capacity | Missing
    observed: Observed | None
    verdict: Verdict
    references: References
    send_bytes: int

    @property
    def prompt_tokens(self) -> int | None:
        if isinstance(self.observed, Reading):
            return self.observed.tokens
        return self.observed.prompt_tokens if isinstance(self.observed, Refusal) else None

    @property
    def why_no_count(self) -> str | None:
        """Why what was observed gives no `prompt_tokens`."""
        if isinstance(self.observed, Refusal) and self.prompt_tokens is None:
            return f"the file is an error ({self.observed.kind}) with no count"
        return str(self.observed) if isinstance(self.observed, UnknownUsage) else None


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
    if is_response(saved):
        return Success(usage.failure())
    return Failure(BadInput("it holds neither a model's response, as JSON, nor a refusal that routefit knows"))


def overview(
    route: Route,
    lookup: Lookup,
    observed: Observed | None,
    sessions: Sequence[Session],
    policy: BudgetPolicy,
    *,
    capped: bool = False,
) -> Result[Overview, BadInput | LookupFailed]:
    if isinstance(lookup, LookupFailed):
        return Failure(lookup)
    overflow = observed if isinstance(observed, Refusal) and observed.is_overflow else None
    capacity = with_stated_limit(lookup, overflow.limit_tokens) if overflow and overflow.limit_tokens else lookup
    reading = observed if isinstance(observed, Reading) else None
    verdict = judge(route, capacity, reading, barred=Reason.REFUSED_BEFORE if overflow else None)
    return references_for(sessions, capacity, policy, capped=capped).map(
        lambda block: Overview(
            capacity=capacity,
            observed=observed,
            verdict=verdict,
            references=block,
            send_bytes=sendable_bytes(block.budget, max(1, len(sessions))),
        )
    )
