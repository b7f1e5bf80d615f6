"""One model step in pydantic-ai: what its attempts share, and what is stored on its answer. See ADR 0020."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import Instrumentation, ModelFallback
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, RetryModelRequest
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, StreamedResponse
from pydantic_ai.models.instrumented import InstrumentedModel

from routefit.pydantic_ai import translation
from routefit.pydantic_ai.models import Candidate, Windowed, with_candidates
from routefit.runtime.adapting import LEDGER_KEY, SEARCHES_KEY, SUMMARIES_KEY, Adapter, ModelStep
from routefit.runtime.driver import Driver
from routefit.runtime.effects import Program, arun
from routefit_core import SESSION_TOOL, Route, Served, hosting
from routefit_core.routing import Owner, Paused, offer, out_of_routes

type Handler = Callable[[ModelRequestContext], Awaitable[ModelResponse]]


class AgentStep(ModelStep):
    def __init__(self, adapter: Adapter, ctx: RunContext[Any]) -> None:
        super().__init__(adapter, list(map(translation.stored_on, ctx.messages)), ctx.conversation_id)
        self.ctx = ctx
        self.offered: dict[Route, Candidate] = {}
        self.served_blocks: tuple[hosting.Placed, ...] = ()
        self.attempt_model: Model | None = None
        self.first_error: Exception | None = None
        self.has_lost_results = False
        self.may_end_early = False
        self._chain_length = 0
        """The number of models that the agent can fall back through, its first included."""
        self._replaced: list[tuple[ModelMessage, ModelMessage]] = []

    @property
    def wanted(self) -> Route | None:
        """The route that was put off, and that the next attempt is for."""
        action = self.driver and self.driver.state.action
        return action.wanted if isinstance(action, Paused) else None

    def gives_way(self, route: Route) -> bool:
        if not self.has_lost_results:
            return False
        state = self.driver.state if self.driver else None
        return hosting.gives_way(route, state, offered=list(self.models), chain_length=self._chain_length)

    def stage(self, context: ModelRequestContext, *, is_vouched: bool) -> Program[None]:
        history = self.ctx.messages
        before = translation.history_prompt(history)
        prompt = yield from self.adapter.stage(before, self.ctx.conversation_id, self.ctx, is_vouched=is_vouched)
        self.is_staged = prompt is not before
        changed = {id(old): new for old, new in zip(history, translation.messages_of(prompt, history), strict=True)}
        context.messages = [changed.get(id(message), message) for message in context.messages]
        history[:] = [changed[id(message)] for message in history]

    async def answer(self, context: ModelRequestContext, handler: Handler) -> ModelResponse:
        history = self.ctx.messages
        try:
            return await handler(context)
        except BaseException as error:
            if self.is_staged and not self.offered and isinstance(error, Exception):  # A guard has answered, or raised.
                stopped = hosting.after_a_stopped_run(translation.history_prompt(history), reached_a_model=False)
                history[:] = translation.messages_of(stopped, history)
            # A fallback that rejects its last model's answer gives up without a word to `on_model_request_error`.
            is_rejection = isinstance(error, FallbackExceptionGroup) and not context.streaming
            if is_rejection and (response := await self._ask_the_rest(context)):
                return response
            # A run that only compacts gives no answer, and may have dropped every message that held the ledger.
            if self.ledger.limits and history and not any(LEDGER_KEY in (one.metadata or {}) for one in history):
                metadata = {**(history[0].metadata or {}), LEDGER_KEY: self.ledger.to_json()}
                history[0] = replace(history[0], metadata=metadata)
            raise

    async def _ask_the_rest(self, context: ModelRequestContext) -> ModelResponse | None:
        """Ask the models that were put off, outside the framework's attempts. Its hooks still judge each answer."""
        if self.driver is None or self.ctx.root_capability is None:
            return None
        judge = partial(self.ctx.root_capability.after_model_request, self.ctx, request_context=context)
        while True:
            self.driver.move_to(out_of_routes(self.driver.state))
            await arun(self.driver.save())
            wanted = self.wanted
            cut = self.driver.state.served
            with suppress(ModelAPIError, FallbackExceptionGroup, RetryModelRequest):
                if wanted:
                    return await judge(response=await self.offered[wanted].request(*self.offered[wanted].given))
                if cut:
                    return await judge(response=await self.deliver(cut))
            if not wanted:
                return None

    def prepare(self, context: ModelRequestContext) -> Program[None]:
        """Show the framework's compaction the truth: the window that was learned, and staged text at its real size."""
        setup = self.adapter.setup
        self.attempt_model = model = context.model.wrapped if isinstance(context.model, Windowed) else context.model
        knows_a_cutter = any(evidence.scale for evidence in self.ledger.evidence)
        if not (self.is_staged or self.ledger.limits or setup.services or knows_a_cutter):
            return
        _, routes = self.with_chain(model)
        lookups = {}
        for route in routes:
            lookups[route] = yield from self.look_up(route)
        windows = hosting.windows_of(lookups, self.ledger, int(setup.clock()), setup.policy)
        if self.is_staged:
            history = translation.history_prompt(context.messages)
            prompt, self.served_blocks = hosting.staged_for(history, windows, setup.budget)
            context.messages = translation.messages_of(prompt, context.messages)
        if not self.ctx.in_durable_context and (windowed := self._windowed(model, routes, windows)):
            context.model = windowed

    def _windowed(self, model: Model, routes: list[Route], windows: list[hosting.Window]) -> Windowed | None:
        staying = [window for route, window in zip(routes, windows, strict=True) if not self.gives_way(route)]
        window_tokens = hosting.window_to_share(staying)
        # With no other model to go on with, even a summary of part of the history is better than none.
        if self._chain_length > 1 and hosting.may_cut(routes, self.ledger):
            return Windowed(model, window_tokens, partial(AgentStep, self.adapter, self.ctx))
        return Windowed(model, window_tokens, None) if window_tokens else None

    def with_chain(self, model: Model) -> tuple[Model | None, list[Route]]:
        """An attempt's model with its candidates in place, and their routes. The first attempt shows the chain."""
        routes: list[Route] = []
        wrapped = with_candidates(model, self, routes)
        fallbacks = (one.models for one in self.ctx.capabilities.values() if isinstance(one, ModelFallback))
        self._chain_length = self._chain_length or len(routes) + sum(map(len, fallbacks))
        return wrapped, routes

    def offer(self, candidate: Candidate) -> Driver:
        """The framework is about to call this candidate."""
        route = candidate.route
        request = translation.plain_request(candidate.given, candidate.wrapped)
        self.offered[route] = candidate
        is_open = len(self.offered) < self._chain_length
        if self.driver is None:
            return self.begin({route: request}, Owner.FRAMEWORK, is_open=is_open, may_end_early=self.may_end_early)
        self.driver.move_to(offer(self.driver.state, route, request, is_open=is_open, can_probe=route in self.probers))
        return self.driver

    async def deliver(self, served: Served[ModelResponse]) -> ModelResponse:
        self.served_blocks = self.blocks[served.route]
        await self.search_for(served.route, served.response)
        self.stamp(served.response, served)
        return served.response

    async def search_for(self, route: Route, answer: ModelResponse) -> None:
        if calls := [call.args or {} for call in answer.tool_calls if call.tool_name == SESSION_TOOL["name"]]:
            await arun(self.search(translation.history_prompt(self.offered[route].given[0]), calls))

    def stamp(self, answer: ModelResponse | StreamedResponse, served: Served[Any] | None) -> None:
        """Front ends are sent an answer's `metadata`, so all that holds text goes in its `provider_details`."""
        metadata = self.metadata(served)
        with_text = {key: metadata.pop(key) for key in (SUMMARIES_KEY, SEARCHES_KEY) if key in metadata}
        answer.metadata = {**(answer.metadata or {}), **metadata} or None
        if with_text:
            answer.provider_details = {**(answer.provider_details or {}), **with_text}
        if self.driver and self.driver.state.dropped:
            self.ctx.messages[:] = map(self._without_voided_summaries, self.ctx.messages)

    def _without_voided_summaries(self, message: Any) -> Any:
        for place in ("metadata", "provider_details"):
            if (left := self.without_voided(getattr(message, place, None) or {})) is not None:
                message = replace(message, **{place: left})
        return message

    def traced(self, model: Model) -> Model:
        """The framework traces only the calls that it makes itself, and a summary is none of those."""
        for capability in self.ctx.capabilities.values():
            if isinstance(capability, Instrumentation):
                return InstrumentedModel(model, capability.settings)
        return model

    def settle(self, blocks: tuple[hosting.Placed, ...]) -> None:
        """Put these blocks in the run's history, in the place of the staged text or of an earlier attempt's blocks."""
        self.served_blocks = blocks
        history = self.ctx.messages
        if self.is_staged:
            staged = {id(new): old for old, new in self._replaced}
            before = [staged.get(id(message), message) for message in history]
            history[:] = translation.messages_of(
                hosting.with_served_blocks(translation.history_prompt(before), blocks), before
            )
            self._replaced = list(zip(before, history, strict=True))
