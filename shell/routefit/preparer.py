"""Prepare references for a host that calls its models itself."""

from collections.abc import Iterable

from returns.result import Failure, Result, Success

from routefit.effects import Program, arun, run
from routefit.services import CapacityOption, CatalogOption, look_up, services_from
from routefit.sources import SessionSource, read_sessions
from routefit_core import (
    BudgetPolicy,
    Mention,
    Missing,
    References,
    Route,
    RoutefitError,
    reference_budget,
    render_references,
)
from routefit_core.budget import DEFAULT_BUDGET
from routefit_core.mentions import select_sources


class ReferencePreparer:
    """Turns one conversation's citations into a block, sized for the selected route."""

    def __init__(
        self,
        sessions: SessionSource,
        *,
        session_id: str | None = None,
        capacity: CapacityOption = (),
        catalog: CatalogOption = True,
        budget: BudgetPolicy = DEFAULT_BUDGET,
    ) -> None:
        self._sessions = sessions
        self._session_id = session_id
        self._services = services_from(capacity, catalog)
        self._budget = budget

    def prepare(self, route: Route | None, cited: Iterable[Mention | str]) -> Result[References | None, RoutefitError]:
        """Resolve the budget once, then read and fit each source. With nothing cited, the result holds `None`."""
        return run(self._prepare(route, cited))

    async def aprepare(
        self, route: Route | None, cited: Iterable[Mention | str]
    ) -> Result[References | None, RoutefitError]:
        """As `prepare`, reading the sources concurrently."""
        return await arun(self._prepare(route, cited))

    def _prepare(
        self, route: Route | None, cited: Iterable[Mention | str]
    ) -> Program[Result[References | None, RoutefitError]]:
        selected = select_sources(cited, max_sources=self._budget.max_sources, own_id=self._session_id)
        if isinstance(selected, Failure):
            return Failure(selected.failure())
        if not (mentions := selected.unwrap()):
            return Success(None)
        lookup = (yield from look_up(self._services, route)) if self._budget.needs_capacity else Missing.SERVICE
        budget = reference_budget(lookup, self._budget)
        if isinstance(budget, Failure):
            return Failure(budget.failure())
        sessions = yield from read_sessions(self._sessions, mentions)
        return sessions.bind(lambda read: render_references(read, budget.unwrap()))
