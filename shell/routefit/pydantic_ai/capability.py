"""Route each candidate that pydantic-ai calls, and keep what was learned in its messages."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, Self, Unpack

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, RetryModelRequest
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, ModelRequestContext

from routefit.pydantic_ai.candidates import Borrowed, Windowed, routes_in, with_candidates
from routefit.pydantic_ai.step import AgentStep
from routefit.runtime.adapting import Adapter, AdapterOptions
from routefit.runtime.effects import arun
from routefit_core.routing.offers import out_of_routes


class RouteFit(AbstractCapability[Any]):
    """Puts off a model on its own evidence, and falls back from a spoilt answer. The framework keeps its chain."""

    def __init__(self, **options: Unpack[AdapterOptions]) -> None:
        self._adapter = Adapter(options)
        self._step: AgentStep | None = None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy(self)

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        self._step = step = AgentStep(self._adapter, ctx)
        try:
            return await handler(request_context)
        except BaseException as error:
            step.keep_in_history(None)
            step.keep_limits()
            # A fallback that rejects its last model's answer gives up without a word to `on_model_request_error`.
            is_rejection = isinstance(error, FallbackExceptionGroup) and not request_context.streaming
            if is_rejection and (response := await _ask_the_rest(step, ctx, request_context)):
                return response
            raise
        finally:
            self._step = None

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """The threshold and the summarisers read the model's window, so give them the one that was learned."""
        if (step := self._step) is None:
            return request_context
        model = request_context.model
        step.attempt_model = model = model.wrapped if isinstance(model, Windowed) else model
        if step.can_know_a_window and not ctx.in_durable_context:
            windows = [await arun(step.window_of(route)) for route in routes_in(with_candidates(model, step))]
            if known := [window for window in windows if window]:
                request_context.model = Windowed(model, min(known))
        return request_context

    def get_wrapper_model(self, model: Model) -> Model | None:
        wrapped = self._step and with_candidates(model, self._step)
        return Borrowed(wrapped) if wrapped else None

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """The outermost capability sees only an error that no fallback has taken, so the turn is about to fail."""
        step = self._step
        if step is None or step.driver is None or step.wanted:
            raise error
        step.first_error = step.first_error or error
        step.driver.move_to(out_of_routes(step.driver.routing))
        if step.wanted:
            raise RetryModelRequest(step.attempt_models[step.wanted])
        if step.driver.served:
            return step.deliver(step.driver.served)
        # The first error has every model of the chain in it. A lone model's own error is the latest.
        raise step.first_error if isinstance(step.first_error, FallbackExceptionGroup) else error


async def _ask_the_rest(step: AgentStep, ctx: RunContext[Any], context: ModelRequestContext) -> ModelResponse | None:
    """Ask the models that were put off, outside the framework's attempts. Its hooks still judge each answer."""
    if step.driver is None or ctx.root_capability is None:
        return None
    judge = partial(ctx.root_capability.after_model_request, ctx, request_context=context)
    while True:
        step.driver.move_to(out_of_routes(step.driver.routing))
        wanted, cut = step.wanted, step.driver.served
        with suppress(ModelAPIError, FallbackExceptionGroup, RetryModelRequest):
            if wanted:
                return await judge(response=await step.requests[wanted]())
            if cut:
                return await judge(response=step.deliver(cut))
        if not wanted:
            return None
