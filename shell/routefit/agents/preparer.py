"""Prepare references for a host that calls its models itself."""

from collections.abc import Iterable
from typing import TypeAlias, Unpack

from returns.result import Failure, Result

from routefit.agents.observer import RouteObserver
from routefit.runtime.effects import Program, arun, run
from routefit.services.options import BudgetOptions, set_up
from routefit.services.sources import SessionSource, expect_source, read_each
from routefit_core import BadInput, LookupFailed, Mention, Missing, References, Route
from routefit_core.errors import collect, expect
from routefit_core.references.block import references_for
from routefit_core.references.citing import select_sources

Prepared: TypeAlias = Result[References | None, BadInput | LookupFailed]


class ReferencePreparer:
    """Turns one conversation's citations into a block, sized for the selected route."""

    def __init__(
        self,
        sessions: SessionSource,
        *,
        session_id: str | None = None,
        observer: RouteObserver | None = None,
        **options: Unpack[BudgetOptions],
    ) -> None:
        expect_source(sessions)
        self._sessions = sessions
        self._session_id = session_id
        self._observer = observer and expect("observer", observer, RouteObserver)
        self._setup = set_up(options, BudgetOptions)

    def prepare(self, route: Route | None, cited: Iterable[Mention | str], *, agent: object = None) -> Prepared:
        """Resolve the budget once, then read and fit each source. With nothing cited, the result holds `None`.

        With an `agent`, the route is the one that the observer saw in its latest prompt assembly. `route` is then the
        one in the agent's options, which counts until its first assembly.
        """
        return run(self._prepare(route, cited, agent))

    async def aprepare(self, route: Route | None, cited: Iterable[Mention | str], *, agent: object = None) -> Prepared:
        """As `prepare`, reading the sources concurrently."""
        return await arun(self._prepare(route, cited, agent))

    def _prepare(self, route: Route | None, cited: Iterable[Mention | str], agent: object) -> Program[Prepared]:
        setup, route = self._setup, self._selected(route, agent)
        selected = select_sources(cited, max_sources=setup.budget.max_sources, own_id=self._session_id)
        if not (mentions := selected.value_or(())):
            return selected.map(lambda _: None)
        lookup = (yield from setup.look_up(route)) if setup.budget.needs_capacity else Missing.SERVICE
        if isinstance(lookup, LookupFailed):
            return Failure(lookup)
        sessions = collect((yield from read_each(self._sessions, mentions)))
        return sessions.bind(lambda read: references_for(read, lookup, setup.budget))

    def _selected(self, route: Route | None, agent: object) -> Route | None:
        if route is not None:
            expect("route", route, Route)
        if agent is None:
            return route
        if self._observer is None:
            raise BadInput("to prepare for an agent, give the preparer the observer of its assemblies")
        return self._observer.route_for(agent, route)
