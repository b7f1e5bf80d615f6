"""Put routefit directly in front of each model that one of pydantic-ai's steps can really call."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self, cast

from attrs import evolve
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError, ModelContextWindowExceededError, ModelHTTPError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from routefit.pydantic_ai.translation import (
    Arguments,
    arguments_for,
    history_prompt,
    messages_of,
    plain_request,
    read_answer,
    route_of,
)
from routefit.runtime.adapting import LEDGER_KEY, Adapter, ModelStep, latest_ledger, metadata_of
from routefit.runtime.driver import Driver, Prober, Suspended
from routefit.runtime.effects import Program, arun
from routefit.services.live import running_models
from routefit_core import Attempt, BadInput, Failed, Ledger, Request, Route, Served
from routefit_core.fallback.outcomes import explain
from routefit_core.references.block import Placed
from routefit_core.references.staging import with_served_blocks, withheld
from routefit_core.routing import Paused, Probe, Replied, Send, Summarise
from routefit_core.routing.offers import offer, staged_for, window_to_share, windows_of
from routefit_core.routing.state import Owner
from routefit_core.wire.ollama import PROBE_FLAG
from routefit_core.wire.replies import read_failure
from routefit_core.wire.shapes import dig
from routefit_core.wire.usage import is_repeated_count


class RouteSkipped(ModelContextWindowExceededError):
    """The conversation is too long for a model, by that model's own earlier calls or by its spoilt answer."""


class RouteUnfit(ModelAPIError):
    """A model was passed over, for a reason that calls for no compaction."""


def error_for(attempt: Attempt, model_name: str) -> Exception:
    """A model's own error where it has one. Whatever compaction can cure is the framework's overflow error."""
    if not (isinstance(attempt, Failed) and isinstance(error := attempt.error, Exception)):
        return (RouteSkipped if attempt.needs_compaction else RouteUnfit)(model_name, explain(attempt))
    if (
        not attempt.needs_compaction
        or not isinstance(error, ModelAPIError)
        or isinstance(error, ModelContextWindowExceededError)
    ):
        return error
    overflow: Exception = ModelContextWindowExceededError(model_name, error.message, body=error.body)
    if isinstance(error, ModelHTTPError):
        overflow = ModelHTTPError.for_category(
            ModelContextWindowExceededError,
            status_code=error.status_code,
            model_name=model_name,
            body=error.body,
            headers=error.headers,
        )
    overflow.__cause__ = error
    return overflow


def ledger_in(messages: Sequence[ModelMessage]) -> Ledger:
    return latest_ledger(message.metadata for message in reversed(messages))


class AgentStep(ModelStep):
    def __init__(self, adapter: Adapter, ctx: RunContext[Any]) -> None:
        super().__init__(adapter, [message.metadata for message in ctx.messages])
        self._ctx = ctx
        self._replaced: list[tuple[ModelMessage, ModelMessage]] = []
        self.is_staged = False
        self.served_blocks: tuple[Placed, ...] = ()
        self.attempt_model: Model | None = None
        self.attempt_models: dict[Route, Model | None] = {}
        self.requests: dict[Route, Callable[[], Awaitable[ModelResponse]]] = {}
        self.summarisers: dict[Route, Callable[[Summarise], Awaitable[Replied]]] = {}
        self.chain_length = 0
        """The number of models that the agent can fall back through, its first included."""
        self.has_lost_results = False
        self.usage = ctx.usage
        self.first_error: Exception | None = None

    @property
    def wanted(self) -> Route | None:
        """The route that was put off, and that the next attempt is for."""
        action = self.driver and self.driver.state.action
        return action.wanted if isinstance(action, Paused) else None

    def moves_on_from(self, route: Route) -> bool:
        """Once the framework's compaction has taken the run's own results, a full model gives way to a later one."""
        is_last = list(self._members).index(route) + 1 >= self.chain_length
        return self.has_lost_results and not is_last and not (self.driver and self.driver.state.progress.all_offered)

    def stage(self, context: ModelRequestContext, *, is_typed: bool) -> Program[None]:
        ctx, history = self._ctx, self._ctx.messages
        before = history_prompt(history)
        prompt = yield from self.adapter.stage(before, self.ledger, ctx.conversation_id, ctx, is_typed=is_typed)
        self.is_staged = prompt is not before
        changed = {id(old): new for old, new in zip(history, messages_of(prompt, history), strict=True)}
        context.messages = [changed.get(id(message), message) for message in context.messages]
        history[:] = [changed[id(message)] for message in history]

    def prepare(self, context: ModelRequestContext, routes: Sequence[Route]) -> Program[int | None]:
        """Shrink staged text to what this attempt's models can take, and give the window that routefit knows."""
        setup, lookups = self.adapter.setup, {}
        for route in routes:
            lookups[route] = yield from self.look_up(route)
        windows = windows_of(lookups, self.ledger, int(setup.clock()), setup.policy)
        if self.is_staged:
            prompt = history_prompt(context.messages)
            prompt, self.served_blocks = staged_for(prompt, windows, self.ledger, setup.budget)
            context.messages = messages_of(prompt, context.messages)
        return window_to_share(one for route, one in zip(routes, windows, strict=True) if not self.moves_on_from(route))

    def offer_candidate(self, route: Route, request: Request) -> Driver:
        """The framework is about to call this route."""
        self.attempt_models[route] = self.attempt_model
        is_open = len(self.attempt_models) < self.chain_length
        if self.driver is None:
            return self.begin({route: request}, Owner.FRAMEWORK, is_open=is_open)
        self.driver.move_to(offer(self.driver.state, route, request, is_open=is_open, can_probe=route in self.probers))
        return self.driver

    def deliver(self, served: Served[ModelResponse]) -> ModelResponse:
        self.served_blocks = self.blocks[served.route]
        self.stamp(served.response, served)
        return served.response

    def stamp(self, answer: ModelResponse | StreamedResponse, served: Served[Any] | None) -> None:
        answer.metadata = {**(answer.metadata or {}), **self.metadata(served)} or None

    def settle(self, blocks: tuple[Placed, ...]) -> None:
        """Put these blocks in the run's history, in the place of the staged text or of an earlier attempt's blocks."""
        self.served_blocks, history = blocks, self._ctx.messages
        if self.is_staged:
            staged = {id(new): old for old, new in self._replaced}
            before = [staged.get(id(message), message) for message in history]
            history[:] = messages_of(with_served_blocks(history_prompt(before), blocks, self.ledger.renderings), before)
            self._replaced = list(zip(before, history, strict=True))

    def withhold(self, answer: ModelResponse) -> None:
        """A guard gave this answer in the model's place."""
        if self.is_staged and self.attempt_model is None:
            renderings = withheld(history_prompt(self._ctx.messages), self.ledger.renderings)
            self.ledger = evolve(self.ledger, renderings=renderings)
            self.stamp(answer, None)

    def keep_limits(self) -> None:
        """A run that only compacts gives no answer, and may have dropped every message that held the ledger."""
        history = self._ctx.messages
        if self.ledger.limits and history and not any(LEDGER_KEY in (one.metadata or {}) for one in history):
            history[0] = replace(history[0], metadata={**(history[0].metadata or {}), **metadata_of(self.ledger)})


if TYPE_CHECKING:
    from routefit.pydantic_ai.candidates import AgentStep


def with_candidates(model: Model, step: AgentStep, named: Model | None = None) -> Model | None:
    """Wrap each innermost model, so that it is judged on what it really gets. A shared agent's models stay as they are.

    `named` is the outermost wrapper of one model, which names its route. If a route is wanted, only that one is kept.
    """
    if isinstance(model, Windowed):
        return with_candidates(model.wrapped, step, named)
    if isinstance(model, FallbackModel):
        chain = copy(model)
        chain.models = [wrapped for one in model.models if (wrapped := with_candidates(one, step))]
        return chain if chain.models else None
    if isinstance(model, WrapperModel):
        inner = with_candidates(model.wrapped, step, named or model)
        return inner and _rewrapped(model, inner)
    candidate = Candidate(model, named or model, step)
    return candidate if step.wanted in (None, candidate.route) else None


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
        judged = self._new_step and with_candidates(self.wrapped, self._new_step())
        return await (judged or self.wrapped).request(*arguments, **keywords)

    @property
    def context_window(self) -> int | None:
        return self._window_tokens or self.wrapped.context_window


def routes_in(model: Model | None) -> list[Route]:
    if isinstance(model, Candidate):
        return [model.route]
    if isinstance(model, FallbackModel):
        return [route for member in model.models for route in routes_in(member)]
    return routes_in(model.wrapped) if isinstance(model, WrapperModel) else []


class Candidate(WrapperModel):
    def __init__(self, wrapped: Model, named: Model, step: AgentStep) -> None:
        super().__init__(wrapped)
        self._step = step
        self.route = step.enrol(wrapped, route_of(named), lambda: named.context_window)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async def send(arguments: Arguments) -> Replied:
            response = await self.wrapped.request(*arguments)
            return Replied(read_answer(response), response)

        self._step.requests[self.route] = partial(self.request, messages, model_settings, model_request_parameters)
        driver = await self._offer((messages, model_settings, model_request_parameters), send)
        if driver.served is None:
            raise self._failure(driver)
        return self._step.deliver(driver.served)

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

            async def send(arguments: Arguments) -> Suspended:
                streams.append(await stack.enter_async_context(self.wrapped.request_stream(*arguments, run_context)))
                return Suspended()

            driver = await self._offer((messages, model_settings, model_request_parameters), send)
            if not isinstance(sent := driver.state.action, Send):
                raise self._failure(driver)
            stream, counts = streams[0], _watch_counts(streams[0])
            self._step.settle(self._step.blocks[sent.route])  # Now: `run_stream` copies the history before the end.
            self._step.stamp(stream, None)
            try:
                yield stream
            except ModelAPIError as error:
                # A refusal can be the stream's first event.
                driver.feed(Replied(read_failure(error), error, committed=bool(stream.get().parts)))
                if (failure := self._failure(driver)) is error:
                    raise
                raise failure from error
        response = stream.get()
        # The framework adds up a count that a server repeats on every chunk.
        is_sum = bool(counts) and is_repeated_count(response.usage.input_tokens, counts[0])
        answer = read_answer(response, is_sum)
        driver.feed(Replied(answer, response, committed=not answer.is_empty))
        self._step.stamp(stream, driver.served)

    async def _offer(self, given: Arguments, send: Callable[[Arguments], Any]) -> Driver:
        def call(sent: Send | Summarise) -> Program[Replied | Suspended]:
            try:
                if isinstance(sent, Summarise):  # Any model that has been offered may be asked for it.
                    return cast("Replied", (yield self._step.summarisers[sent.route](sent)))
                return cast("Replied | Suspended", (yield send(arguments_for(sent, given, sent.prompt))))
            except Exception as error:
                return Replied(read_failure(error), error)

        self._step.summarisers[self.route] = partial(self._summarise, given)
        if hasattr(self.wrapped, "_completions_create"):
            client = self.wrapped.client  # type: ignore[attr-defined]
            self._step.probers[self.route] = Prober(partial(self._probe, given), partial(running_models, client))
        driver = self._step.offer_candidate(self.route, plain_request(given, self.wrapped))
        await arun(driver.drive(call))
        return driver

    async def _summarise(self, given: Arguments, sent: Summarise) -> Replied:
        arguments = arguments_for(sent, given, sent.prompt)
        if self._step.is_stream:
            async with self.wrapped.request_stream(*arguments) as stream:
                async for _ in stream:
                    pass
            response = stream.get()
        else:
            response = await self.wrapped.request(*arguments)
        self._step.usage.incr(response.usage)
        return Replied(read_answer(response), response)

    async def _probe(self, given: Arguments, probe: Probe) -> object:
        """The public `request` would build the same call, but fail on a response that has no answer."""
        model: Any = self.wrapped
        messages, settings, parameters = arguments_for(probe.waiting, given, probe.prompt)
        settings, parameters = model.prepare_request(settings, parameters)
        extra_body = {**(dig(settings, "extra_body") or {}), **PROBE_FLAG, "max_tokens": 1}
        return await model._completions_create(
            messages, False, {**(settings or {}), "extra_body": extra_body}, parameters
        )

    def _failure(self, driver: Driver) -> Exception:
        if isinstance(driver.state.failure, BadInput):
            return driver.state.failure
        if self._step.moves_on_from(self.route) and (attempt := driver.state.attempts[-1]).needs_compaction:
            return RouteUnfit(self.model_name, explain(attempt))
        return error_for(driver.state.attempts[-1], self.model_name)


def _watch_counts(stream: StreamedResponse) -> list[int]:
    """The list will hold the first prompt count that the stream shows."""
    counts: list[int] = []
    events = stream._get_event_iterator  # The method that each model's stream class implements.

    async def watched() -> AsyncIterator[Any]:
        async with aclosing(events()) as source:  # type: ignore[type-var]
            async for event in source:
                if not counts and stream.usage.input_tokens:
                    counts.append(stream.usage.input_tokens)
                yield event

    stream._get_event_iterator = watched  # type: ignore[method-assign]
    return counts
