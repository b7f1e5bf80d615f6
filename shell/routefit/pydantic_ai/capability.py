"""Put routefit directly in front of each model that pydantic-ai can really call. ADR 0020 has the rules."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self, TypeAlias, cast

from pydantic_ai import RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, Instrumentation, ModelFallback
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, RetryModelRequest
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.instrumented import InstrumentedModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from routefit.pydantic_ai import translation
from routefit.runtime.adapting import (
    LEDGER_KEY,
    SEARCHES_KEY,
    SUMMARIES_KEY,
    TOOL_PARTS,
    Adapter,
    ModelStep,
    SessionsFor,
)
from routefit.runtime.driver import Driver, Suspended
from routefit.runtime.effects import Program, arun
from routefit.services.capacity import CapacityOption, CatalogOption
from routefit.services.options import Setup
from routefit.services.probing import prober_through
from routefit.services.sources import SessionSource
from routefit.services.store import Store
from routefit_core import SESSION_TOOL, BadInput, BudgetPolicy, CompactionPolicy, Route, RoutingPolicy, Served, hosting
from routefit_core.routing import Owner, Paused, Probe, Replied, Send, Summarise, offer, out_of_routes

Handler: TypeAlias = Callable[[ModelRequestContext], Awaitable[ModelResponse]]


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
        self._compactions: frozenset[str] = frozenset()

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
        is_first, self._has_stepped = not self._has_stepped, True
        self._step = step = AgentStep(self._adapter, ctx)
        if not is_first:  # From its second step on, a compaction takes away the run's own tool results.
            parts = [part for message in ctx.messages for part in message.parts if part.part_kind == "compaction"]
            self._compactions |= {str(parts[-1:])}
            step.has_lost_results = len(self._compactions) > 1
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


class AgentStep(ModelStep):
    def __init__(self, adapter: Adapter, ctx: RunContext[Any]) -> None:
        super().__init__(adapter, list(map(translation.stored_on, ctx.messages)), ctx.conversation_id)
        self.ctx = ctx
        self.offered: dict[Route, Candidate] = {}
        self.served_blocks: tuple[hosting.Placed, ...] = ()
        self.attempt_model: Model | None = None
        self.first_error: Exception | None = None
        self.has_lost_results = False
        self._chain_length = 0
        """The number of models that the agent can fall back through, its first included."""
        self._replaced: list[tuple[ModelMessage, ModelMessage]] = []

    @property
    def wanted(self) -> Route | None:
        """The route that was put off, and that the next attempt is for."""
        action = self.driver and self.driver.state.action
        return action.wanted if isinstance(action, Paused) else None

    def moves_on_from(self, route: Route) -> bool:
        """Once the framework's compaction has taken the run's own results, a full model gives way to a later one."""
        is_last = list(self.models).index(route) + 1 >= self._chain_length
        return self.has_lost_results and not is_last and not (self.driver and self.driver.state.progress.all_offered)

    def stage(self, context: ModelRequestContext, *, is_vouched: bool) -> Program[None]:
        history, before = self.ctx.messages, translation.history_prompt(self.ctx.messages)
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
            wanted, cut = self.wanted, self.driver.state.served
            with suppress(ModelAPIError, FallbackExceptionGroup, RetryModelRequest):
                if wanted:
                    return await judge(response=await self.offered[wanted].request(*self.offered[wanted].given))
                if cut:
                    return await judge(response=await self.deliver(cut))
            if not wanted:
                return None

    def prepare(self, context: ModelRequestContext) -> Program[None]:
        """Show the framework's compaction the truth: the window that was learned, and staged text at its real size."""
        setup, ledger, lookups = self.adapter.setup, self.ledger, {}
        self.attempt_model = model = context.model.wrapped if isinstance(context.model, Windowed) else context.model
        knows_a_cutter = any(evidence.scale for evidence in ledger.evidence)
        if not (self.is_staged or ledger.limits or setup.services or knows_a_cutter):
            return
        _, routes = self.with_chain(model)
        for route in routes:
            lookups[route] = yield from self.look_up(route)
        windows = hosting.windows_of(lookups, ledger, int(setup.clock()), setup.policy)
        if self.is_staged:
            prompt, self.served_blocks = hosting.staged_for(
                translation.history_prompt(context.messages), windows, setup.budget
            )
            context.messages = translation.messages_of(prompt, context.messages)
        staying = [one for route, one in zip(routes, windows, strict=True) if not self.moves_on_from(route)]
        window = hosting.window_to_share(staying)
        # With no other model to go on with, even a summary of part of the history is better than none.
        is_judged = self._chain_length > 1 and hosting.may_cut(routes, ledger)
        if (window or is_judged) and not self.ctx.in_durable_context:
            context.model = Windowed(model, window, partial(AgentStep, self.adapter, self.ctx) if is_judged else None)

    def with_chain(self, model: Model) -> tuple[Model | None, list[Route]]:
        """An attempt's model with its candidates in place, and their routes. The first attempt shows the chain."""
        routes: list[Route] = []
        wrapped = _with_candidates(model, self, routes)
        fallbacks = (one.models for one in self.ctx.capabilities.values() if isinstance(one, ModelFallback))
        self._chain_length = self._chain_length or len(routes) + sum(map(len, fallbacks))
        return wrapped, routes

    def offer(self, candidate: Candidate) -> Driver:
        """The framework is about to call this candidate."""
        route, request = candidate.route, translation.plain_request(candidate.given, candidate.wrapped)
        self.offered[route] = candidate
        is_open = len(self.offered) < self._chain_length
        if self.driver is None:
            return self.begin({route: request}, Owner.FRAMEWORK, is_open=is_open)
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
        self.served_blocks, history = blocks, self.ctx.messages
        if self.is_staged:
            staged = {id(new): old for old, new in self._replaced}
            before = [staged.get(id(message), message) for message in history]
            history[:] = translation.messages_of(
                hosting.with_served_blocks(translation.history_prompt(before), blocks), before
            )
            self._replaced = list(zip(before, history, strict=True))


class Candidate(WrapperModel):
    """One model, which is called only when the step says so. `given` is what the framework last asked of it."""

    def __init__(self, wrapped: Model, named: Model, step: AgentStep) -> None:
        super().__init__(wrapped)
        self._step = step
        self.attempt_model = step.attempt_model
        self.route = step.enrol(wrapped, translation.route_of(named), lambda: named.context_window)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async def send(arguments: translation.Arguments) -> Replied:
            response = await self.wrapped.request(*arguments)
            return Replied(translation.read_answer(response), response)

        driver = await self._offer((messages, model_settings, model_request_parameters), send)
        if driver.state.served is None:
            raise self._failure(driver)
        return await self._step.deliver(driver.state.served)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        streams: list[StreamedResponse] = []
        self._step.is_stream = True
        async with AsyncExitStack() as stack:

            async def send(arguments: translation.Arguments) -> Suspended:
                streams.append(await stack.enter_async_context(self.wrapped.request_stream(*arguments, run_context)))
                return Suspended()

            driver = await self._offer((messages, model_settings, model_request_parameters), send)
            if not isinstance(sent := driver.state.action, Send):
                raise self._failure(driver)
            stream = streams[0]
            # Some models write their `provider_details` anew while they stream.
            counts = _watch_counts(stream, at_end=partial(self._step.stamp, stream, None))
            self._step.settle(self._step.blocks[sent.route])  # Now: `run_stream` copies the history before the end.
            self._step.stamp(stream, None)
            try:
                yield stream
            except ModelAPIError as error:
                # A refusal can be the stream's first event.
                await arun(driver.feed(Replied(hosting.read_failure(error), error, committed=bool(stream.get().parts))))
                if (failure := self._failure(driver)) is error:
                    raise
                raise failure from error
        response = stream.get()
        # The framework adds up a count that a server repeats on every chunk.
        is_sum = bool(counts) and hosting.is_repeated_count(response.usage.input_tokens, counts[0])
        answer = translation.read_answer(response, is_sum)
        await arun(driver.feed(Replied(answer, response, committed=not answer.is_empty)))
        await self._step.search_for(self.route, response)
        self._step.stamp(stream, driver.state.served)

    async def _offer(self, given: translation.Arguments, send: Callable[[translation.Arguments], Any]) -> Driver:
        def call(sent: Send | Summarise) -> Program[Replied | Suspended]:
            try:
                if isinstance(sent, Summarise):  # Any model that has been offered may be asked for it.
                    return cast("Replied", (yield self._step.offered[sent.route]._summarise(sent)))
                return cast("Replied | Suspended", (yield send(translation.arguments_for(sent, given, sent.prompt))))
            except Exception as error:
                return Replied(hosting.read_failure(error), error)

        self.given = given
        client = translation.client_to_probe(self.wrapped)
        if client and (prober := prober_through(client, self._probe)):
            self._step.probers[self.route] = prober
        driver = self._step.offer(self)
        await arun(driver.drive(call))
        return driver

    async def _summarise(self, sent: Summarise) -> Replied:
        arguments = translation.arguments_for(sent, self.given, sent.prompt)
        model = self._step.traced(self.wrapped)
        if self._step.is_stream:
            async with model.request_stream(*arguments) as stream:
                async for _ in stream:
                    pass
            response = stream.get()
        else:
            response = await model.request(*arguments)
        self._step.ctx.usage.incr(response.usage)
        return Replied(translation.read_answer(response), response)

    async def _probe(self, probe: Probe) -> object:
        """The public `request` would build the same call, but fail on a response that has no answer."""
        model: Any = self.wrapped
        messages, settings, parameters = translation.arguments_for(probe.waiting, self.given, probe.prompt)
        settings, parameters = model.prepare_request(settings, parameters)
        extra_body = {**(hosting.dig(settings, "extra_body") or {}), **hosting.PROBE_FLAG, "max_tokens": 1}
        as_a_probe = {**(settings or {}), "extra_body": extra_body, "max_retries": 0}
        return await model._completions_create(messages, False, as_a_probe, parameters)

    def _failure(self, driver: Driver) -> Exception:
        if isinstance(driver.state.failure, BadInput):
            return driver.state.failure
        if self._step.moves_on_from(self.route) and (attempt := driver.state.attempts[-1]).needs_compaction:
            return translation.RouteUnfit(self.model_name, hosting.explain(attempt))
        return translation.error_for(driver.state.attempts[-1], self.model_name)


def _watch_counts(stream: StreamedResponse, at_end: Callable[[], None]) -> list[int]:
    """The list will hold the first prompt count that the stream shows."""
    counts: list[int] = []
    events = stream._get_event_iterator  # The method that each model's stream class implements.

    async def watched() -> AsyncIterator[Any]:
        async with aclosing(events()) as source:  # type: ignore[type-var]
            async for event in source:
                if not counts and stream.usage.input_tokens:
                    counts.append(stream.usage.input_tokens)
                yield event
        at_end()

    stream._get_event_iterator = watched  # type: ignore[method-assign]
    return counts


def _with_candidates(model: Model, step: AgentStep, routes: list[Route], named: Model | None = None) -> Model | None:
    """Wrap each innermost model, so that it is judged on what it really gets. A shared agent's models stay as they are.

    `named` is the outermost wrapper of one model, which names its route. If a route is wanted, only that one is kept.
    Those that are kept are added to `routes`.
    """
    if isinstance(model, Windowed):
        return _with_candidates(model.wrapped, step, routes, named)
    if isinstance(model, FallbackModel):
        chain = copy(model)
        chain.models = [wrapped for one in model.models if (wrapped := _with_candidates(one, step, routes))]
        return chain if chain.models else None
    if isinstance(model, WrapperModel):
        inner = _with_candidates(model.wrapped, step, routes, named or model)
        return inner and _rewrapped(model, inner)
    candidate = Candidate(model, named or model, step)
    if step.wanted not in (None, candidate.route):
        return None
    routes.append(candidate.route)
    return candidate


def _rewrapped(wrapper: WrapperModel, inner: Model) -> Model:
    """The same wrapper around another model. The two share every other attribute, so the wrapper's state is kept."""
    twin: WrapperModel = object.__new__(_with_own_model(type(wrapper)))
    twin.__dict__ = wrapper.__dict__
    twin.wrapped = inner
    return twin


@cache
def _with_own_model(kind: type[WrapperModel]) -> type[WrapperModel]:
    return type(kind.__name__, (kind,), {"__slots__": ("wrapped",)})


class Borrowed(WrapperModel):
    """A wrapper is entered around each request. Passing that on would close the HTTP clients of the models inside."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None


class Windowed(Borrowed):
    """A model with the window that routefit knows, for the framework's compaction to measure against.

    The agent's own requests go round it. A summariser's go through it, and each is judged in a `new_step` if there is
    one, so that no summary is written from a cut prompt.
    """

    def __init__(self, wrapped: Model, window_tokens: int | None, new_step: Callable[[], AgentStep] | None) -> None:
        super().__init__(wrapped)
        self._window_tokens = window_tokens
        self._new_step = new_step

    async def request(self, *arguments: Any, **keywords: Any) -> ModelResponse:
        judged = self._new_step and _with_candidates(self.wrapped, self._new_step(), [])
        return await (judged or self.wrapped).request(*arguments, **keywords)

    @property
    def context_window(self) -> int | None:
        return self._window_tokens or self.wrapped.context_window
