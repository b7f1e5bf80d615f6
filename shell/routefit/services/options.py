"""The options that the router and the adapters share."""

from collections.abc import Callable
from typing import Any

from routefit.runtime.effects import Program
from routefit.services.capacity import CapacityOption, CatalogOption, catalogs_from, look_up, services_from
from routefit.services.store import Memories, Remembering, Store
from routefit_core import BadInput, BudgetPolicy, CompactionPolicy, Lookup, Request, Route, RoutingPolicy
from routefit_core._internal import expect
from routefit_core.routing import Turn


class Setup:
    """The options, checked. `Router` says what each means."""

    def __init__(
        self,
        *,
        capacity: CapacityOption,
        catalog: CatalogOption,
        budget: BudgetPolicy,
        policy: RoutingPolicy,
        clock: Callable[[], float],
        compact: bool | CompactionPolicy,
        store: Store | None,
    ) -> None:
        if not callable(clock):
            raise BadInput(f"clock must be a function, not {type(clock).__name__}")
        compact = CompactionPolicy() if compact is True else compact
        self.services = services_from(capacity, shared=True)
        self.catalogs = catalogs_from(catalog)
        self.budget = expect("budget", budget, BudgetPolicy)
        self.policy = expect("policy", policy, RoutingPolicy)
        self.clock = clock
        self.compaction = expect("compact", compact, CompactionPolicy) if compact is not False else None
        self._memories = Memories(store)

    def remembering(self, conversation_id: object) -> Remembering | None:
        return Remembering(self._memories, conversation_id) if self.compaction else None

    def look_up(self, route: Route | None) -> Program[Lookup]:
        return look_up((*self.services, *self.catalogs), route)

    def turn(self, chain: tuple[Route, ...], request: Request, **more: Any) -> Turn:
        now = int(self.clock())
        return Turn(chain, request, now, budget=self.budget, policy=self.policy, compaction=self.compaction, **more)
