"""The hooks through which pydantic-ai hands routefit each model step. ADR 0020 has the rules."""

import time
from collections.abc import Callable
from copy import copy
from typing import Any, Self

from pydantic_ai import RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ModelFallback
from pydantic_ai.exceptions import FallbackExceptionGroup, RetryModelRequest
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, ModelRequestContext

from routefit.pydantic_ai import translation
from routefit.pydantic_ai.models import Borrowed
from routefit.pydantic_ai.step import AgentStep, Handler
from routefit.runtime.adapting import TOOL_PARTS, Adapter, SessionsFor
from routefit.runtime.effects import arun
from routefit.services.capacity import CapacityOption, CatalogOption
from routefit.services.options import Setup
from routefit.services.sources import SessionSource
from routefit.services.store import Store
from routefit_core import BudgetPolicy, CompactionPolicy, RoutingPolicy, hosting
from routefit_core.routing import out_of_routes


class RouteFit(AbstractCapability[Any]):
    """Puts off a model on its own evidence, and falls back from a spoilt answer. The framework keeps its chain.

    `sessions` is one source for all runs, and `sessions_for` gives each `RunContext` its own. The other options are the
    `Router`'s.
    """

    def __init__(
        self,
        *,
        sessions: SessionSource | None = None,
        sessions_for: SessionsFor | None = None,
        capacity: CapacityOption = (),
        catalog: CatalogOption = True,
        budget: BudgetPolicy = BudgetPolicy(),  # noqa: B008
        policy: RoutingPolicy = RoutingPolicy(),  # noqa: B008
        clock: Callable[[], float] = time.time,
        compact: bool | CompactionPolicy = False,
        store: Store | None = None,
    ) -> None:
        setup = Setup(
            capacity=capacity, catalog=catalog, budget=budget, policy=policy, clock=clock, compact=compact, store=store
        )
        self._adapter = Adapter(setup, sessions, sessions_for)
        self._step: AgentStep | None = None
        self._has_prompt = self._has_stepped = False
        self._newest_compactions: frozenset[str] = frozenset()

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    @property
    def session_tool(self) -> Tool[Any]:
        """A tool that searches this conversation, and the sessions that its user cited. List it in `tools`."""

        async def call(ctx: RunContext[Any], /, **arguments: Any) -> str:
            answers = (translation.stored_on(one) for one in reversed(ctx.messages) if one.kind == "response")
            return await arun(self._adapter.search(next(answers, {}), ctx, arguments))

        return Tool.from_schema(call, *TOOL_PARTS, takes_ctx=True)

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy(self)
        # A run that is resumed without a prompt later takes its last user part for one, even if a tool wrote it.
        own._has_prompt = ctx.prompt is not None
        return own

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Handler
    ) -> ModelResponse:
        is_first = not self._has_stepped
        self._has_stepped = True
        self._step = step = AgentStep(self._adapter, ctx)
        step.may_end_early = any(map(_may_end_the_turn, ctx.capabilities.values()))
        if not is_first:
            # A compaction in the first step takes only earlier runs' messages. One since then takes this run's own tool
            # results, and shows as a change of the newest compaction from one later step to another.
            self._newest_compactions |= {translation.newest_compaction(ctx.messages)}
            step.has_lost_results = len(self._newest_compactions) > 1
        blocks: tuple[hosting.Placed, ...] = ()
        try:
            if is_first and self._adapter.cites:
                await arun(step.stage(request_context, is_vouched=self._has_prompt))
            response = await step.answer(request_context, handler)
            blocks = step.served_blocks
            return response
        finally:
            step.settle(blocks)
            self._step = None

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._step:
            await arun(self._step.prepare(request_context))
        return request_context

    def get_wrapper_model(self, model: Model) -> Model | None:
        wrapped = self._step.with_chain(model)[0] if self._step else None
        return Borrowed(wrapped) if wrapped else None

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """The outermost capability sees only an error that no fallback has taken, so the turn is about to fail."""
        step = self._step
        if step is None or step.driver is None or step.wanted:
            raise error
        step.first_error = step.first_error or error
        step.driver.move_to(out_of_routes(step.driver.state))
        await arun(step.driver.save())
        if step.wanted:
            raise RetryModelRequest(step.offered[step.wanted].attempt_model)
        if step.driver.state.served:
            return await step.deliver(step.driver.state.served)
        # The first error has every model of the chain in it. A lone model's own error is the latest.
        raise step.first_error if isinstance(step.first_error, FallbackExceptionGroup) else error


def _may_end_the_turn(capability: AbstractCapability[Any]) -> bool:
    """Another error hook runs before ours. It may answer in the model's place, or count a skip as a try."""
    # The framework's own test knows whether a `Hooks` holds one. It is private, so its loss must cost only skips.
    has_a_hook = getattr(capability, "_has_on_model_request_error", True)
    return has_a_hook and not isinstance(capability, RouteFit | ModelFallback)
