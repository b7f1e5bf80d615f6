"""Put routefit directly in front of each model that pydantic-ai can really call. See ADR 0020."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from copy import copy
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from routefit.pydantic_ai import translation
from routefit.runtime.driver import Driver, Suspended
from routefit.runtime.effects import Program, arun
from routefit.services.probing import prober_through
from routefit_core import BadInput, Route, hosting
from routefit_core._internal import dig
from routefit_core.routing import Probe, Replied, Send, Summarise

if TYPE_CHECKING:
    from routefit.pydantic_ai.step import AgentStep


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
            counts: list[int] = []

            def is_reported() -> bool:
                return driver.state.action is not sent

            async def at_end() -> None:
                if not stream.get().parts and stream.state == "complete" and not stream.cancelled:
                    # The framework is still waiting for a first event, so it can fall back from an empty answer.
                    await self._report(driver, replace(stream.get(), state="complete"), counts)
                    if driver.state.had_no_room_to_answer:
                        raise self._failure(driver)
                self._step.stamp(stream, None)  # Some models write their `provider_details` anew while they stream.

            _watch(stream, counts, at_end)
            self._step.settle(self._step.blocks[sent.route])  # Now: `run_stream` copies the history before the end.
            self._step.stamp(stream, None)
            try:
                yield stream
            except ModelAPIError as error:
                if is_reported():  # The error came from `at_end`.
                    raise
                # A refusal can be the stream's first event.
                await arun(driver.feed(Replied(hosting.read_failure(error), error, committed=bool(stream.get().parts))))
                if (failure := self._failure(driver)) is error:
                    raise
                raise failure from error
        response = stream.get()
        if not is_reported():
            await self._report(driver, response, counts)
        await self._step.search_for(self.route, response)
        self._step.stamp(stream, driver.state.served)

    async def _report(self, driver: Driver, response: ModelResponse, counts: list[int]) -> None:
        """Tell the step how a stream ended. The framework adds up a count that a server repeats on every chunk."""
        is_sum = bool(counts) and hosting.is_repeated_count(response.usage.input_tokens, counts[0])
        answer = translation.read_answer(response, is_sum)
        await arun(driver.feed(Replied(answer, response, committed=not answer.is_empty)))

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
        extra_body = {**(dig(settings, "extra_body") or {}), **hosting.PROBE_FLAG, "max_tokens": 1}
        as_a_probe = {**(settings or {}), "extra_body": extra_body, "max_retries": 0}
        return await model._completions_create(messages, False, as_a_probe, parameters)

    def _failure(self, driver: Driver) -> Exception:
        if isinstance(driver.state.failure, BadInput):
            return driver.state.failure
        if self._step.gives_way(self.route) and (attempt := driver.state.attempts[-1]).needs_compaction:
            return translation.RouteUnfit(self.model_name, hosting.explain(attempt))
        return translation.error_for(driver.state.attempts[-1], self.model_name)


def _watch(stream: StreamedResponse, counts: list[int], at_end: Callable[[], Awaitable[None]]) -> None:
    """Add to `counts` the first prompt count that the stream shows."""
    events = stream._get_event_iterator  # The method that each model's stream class implements.

    async def watched() -> AsyncIterator[Any]:
        async with aclosing(events()) as source:  # type: ignore[type-var]
            async for event in source:
                if not counts and stream.usage.input_tokens:
                    counts.append(stream.usage.input_tokens)
                yield event
        await at_end()

    stream._get_event_iterator = watched  # type: ignore[method-assign]


def with_candidates(model: Model, step: AgentStep, routes: list[Route], named: Model | None = None) -> Model | None:
    """Wrap each innermost model, so that it is judged on what it really gets. A shared agent's models stay as they are.

    `named` is the outermost wrapper of one model, which names its route. If a route is wanted, only that one is kept.
    Those that are kept are added to `routes`.
    """
    if isinstance(model, Windowed):
        return with_candidates(model.wrapped, step, routes, named)
    if isinstance(model, FallbackModel):
        chain = copy(model)
        chain.models = [wrapped for one in model.models if (wrapped := with_candidates(one, step, routes))]
        return chain if chain.models else None
    if isinstance(model, WrapperModel):
        inner = with_candidates(model.wrapped, step, routes, named or model)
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
        judged = self._new_step and with_candidates(self.wrapped, self._new_step(), [])
        return await (judged or self.wrapped).request(*arguments, **keywords)

    @property
    def context_window(self) -> int | None:
        return self._window_tokens or self.wrapped.context_window
