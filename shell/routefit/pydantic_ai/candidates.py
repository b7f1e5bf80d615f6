"""Put routefit directly in front of each model that can really be called."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from copy import copy
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from routefit.pydantic_ai.errors import RouteUnfit, error_for
from routefit.pydantic_ai.translation import Arguments, arguments_for, plain_request, read_answer, route_of
from routefit.runtime.driver import Driver, Prober, Suspended
from routefit.runtime.effects import Program, arun
from routefit.services.live import running_models
from routefit_core import BadInput, Route
from routefit_core.fallback.outcomes import explain
from routefit_core.routing import Probe, Replied, Send, Summarise
from routefit_core.wire.ollama import PROBE_FLAG
from routefit_core.wire.replies import read_failure
from routefit_core.wire.shapes import dig
from routefit_core.wire.usage import is_repeated_count

if TYPE_CHECKING:
    from routefit.pydantic_ai.step import AgentStep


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
