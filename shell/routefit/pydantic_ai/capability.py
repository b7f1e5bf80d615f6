"""Route each candidate that pydantic-ai calls, and keep what was learned in its messages."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, Self, Unpack

from pydantic_ai import RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ModelFallback
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, RetryModelRequest, SkipModelRequest
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, ModelRequestContext

from routefit.pydantic_ai.candidates import AgentStep, Borrowed, Windowed, ledger_in, routes_in, with_candidates
from routefit.pydantic_ai.translation import history_prompt
from routefit.runtime.adapting import Adapter, AdapterOptions
from routefit.runtime.effects import arun
from routefit.services.sources import run_session_tool
from routefit_core import SESSION_TOOL
from routefit_core.references.block import Placed
from routefit_core.routing.offers import may_cut, out_of_routes


class RouteFit(AbstractCapability[Any]):
    """Puts off a model on its own evidence, and falls back from a spoilt answer. The framework keeps its chain."""

    def __init__(self, **options: Unpack[AdapterOptions]) -> None:
        self._adapter = Adapter(options)
        self._step: AgentStep | None = None
        self._has_prompt = self._has_stepped = False
        self._fallbacks = 0
        self._compactions: set[str] = set()

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    @property
    def session_tool(self) -> Tool[Any]:
        """A tool that searches this conversation, and the sessions that its user cited. List it in `tools`."""

        async def call(ctx: RunContext[Any], **arguments: Any) -> str:
            source, history = self._adapter.source(ctx), ctx.messages
            return await arun(run_session_tool(source, history_prompt(history), ledger_in(history), arguments))

        name, description, schema = (SESSION_TOOL[key] for key in ("name", "description", "parameters"))
        return Tool.from_schema(call, name, description, schema, takes_ctx=True)

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy(self)
        own._compactions = set()
        # A run that is resumed without a prompt later takes its last user part for one, even if a tool wrote it.
        own._has_prompt = ctx.prompt is not None
        return own

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        is_first, self._has_stepped = not self._has_stepped, True
        self._step = step = AgentStep(self._adapter, ctx)
        self._fallbacks = sum(len(one.models) for one in ctx.capabilities.values() if isinstance(one, ModelFallback))
        if not is_first:  # From its second step on, a compaction takes away the run's own tool results.
            parts = [part for message in ctx.messages for part in message.parts if part.part_kind == "compaction"]
            self._compactions.add(str(parts[-1:]))
            step.has_lost_results = len(self._compactions) > 1
        blocks: tuple[Placed, ...] = ()
        try:
            if is_first and self._adapter.sessions_for:
                await arun(step.stage(request_context, is_typed=self._has_prompt))
            response = await _answer(step, ctx, request_context, handler)
            blocks = step.served_blocks
            return response
        finally:
            step.settle(blocks)
            self._step = None

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """The threshold and the summarisers read the model's window, so give them the one that was learned."""
        if (step := self._step) is None:
            return request_context
        model = request_context.model
        step.attempt_model = model = model.wrapped if isinstance(model, Windowed) else model
        knows_a_cutter = any(evidence.scale for evidence in step.ledger.evidence)
        if step.is_staged or step.ledger.limits or self._adapter.setup.services or knows_a_cutter:
            routes = routes_in(with_candidates(model, step))
            step.chain_length = step.chain_length or len(routes) + self._fallbacks
            window = await arun(step.prepare(request_context, routes))
            # With no other model to go on with, even a summary of part of the history is better than none.
            has_fallback = len(routes) > 1 or self._fallbacks
            new_step = partial(AgentStep, self._adapter, ctx) if has_fallback and may_cut(routes, step.ledger) else None
            if (window or new_step) and not ctx.in_durable_context:
                request_context.model = Windowed(model, window, new_step)
        return request_context

    def get_wrapper_model(self, model: Model) -> Model | None:
        wrapped = with_candidates(model, self._step) if self._step else None
        if self._step and not self._step.chain_length:
            self._step.chain_length = len(routes_in(wrapped)) + self._fallbacks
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
        if step.wanted:
            raise RetryModelRequest(step.attempt_models[step.wanted])
        if step.driver.served:
            return step.deliver(step.driver.served)
        # The first error has every model of the chain in it. A lone model's own error is the latest.
        raise step.first_error if isinstance(step.first_error, FallbackExceptionGroup) else error


async def _answer(
    step: AgentStep,
    ctx: RunContext[Any],
    context: ModelRequestContext,
    handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
) -> ModelResponse:
    try:
        return await handler(context)
    except SkipModelRequest as skip:
        step.withhold(skip.response)
        raise
    except BaseException as error:
        # A fallback that rejects its last model's answer gives up without a word to `on_model_request_error`.
        is_rejection = isinstance(error, FallbackExceptionGroup) and not context.streaming
        if is_rejection and (response := await _ask_the_rest(step, ctx, context)):
            return response
        step.keep_limits()
        raise


async def _ask_the_rest(step: AgentStep, ctx: RunContext[Any], context: ModelRequestContext) -> ModelResponse | None:
    """Ask the models that were put off, outside the framework's attempts. Its hooks still judge each answer."""
    if step.driver is None or ctx.root_capability is None:
        return None
    judge = partial(ctx.root_capability.after_model_request, ctx, request_context=context)
    while True:
        step.driver.move_to(out_of_routes(step.driver.state))
        wanted, cut = step.wanted, step.driver.served
        with suppress(ModelAPIError, FallbackExceptionGroup, RetryModelRequest):
            if wanted:
                return await judge(response=await step.requests[wanted]())
            if cut:
                return await judge(response=step.deliver(cut))
        if not wanted:
            return None
