"""Route each candidate that pydantic-ai calls, and keep what was learned in its messages."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy
from dataclasses import replace
from itertools import takewhile
from typing import Any, Self, Unpack, cast

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from routefit.pydantic_ai.translation import PartsDialect, read_answer, request_settings, route_of
from routefit.runtime.adapting import LEDGER_KEY, Adapter, AdapterOptions, ModelStep
from routefit.runtime.driver import Caller, Driver, Suspended
from routefit.runtime.effects import Program, arun
from routefit_core import Mention, NoRoute, References
from routefit_core.references.citing import entering_mentions, entering_position
from routefit_core.routing import Raised, Replied, Send
from routefit_core.wire.prompts import Prompt, Settings


class RouteSkipped(ModelAPIError):
    """A candidate was not called. It is no overflow error, which would start the framework's compaction."""


class RouteFit(AbstractCapability[Any]):
    """Skips a candidate on its own evidence, and fits references to the model that is called."""

    def __init__(self, **options: Unpack[AdapterOptions]) -> None:
        self._adapter = Adapter(options)
        self._step: _ModelStep | None = None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy(self)

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        self._step = step = _ModelStep(self._adapter, ctx)
        try:
            return await handler(request_context)
        except BaseException:
            step.keep_in_history(None)
            raise
        finally:
            self._step = None

    def get_wrapper_model(self, model: Model) -> Model | None:
        return _Borrowed(_with_candidates(model, self._step)) if self._step else None


class _ModelStep(ModelStep):
    """A step, with the way to its run's history."""

    def __init__(self, adapter: Adapter, ctx: RunContext[Any]) -> None:
        metadata = (message.metadata for message in reversed(ctx.messages))
        super().__init__(adapter, metadata, ctx.conversation_id, ctx)
        self._ctx = ctx
        self._has_source = adapter.sessions_for is not None
        self._replaced: tuple[ModelMessage, ModelMessage] | None = None

    def mentions(self) -> list[Mention]:
        return entering_mentions(self._typed(self._ctx.messages)[1]) if self._has_source else []

    def _typed(self, messages: Sequence[ModelMessage]) -> tuple[list[tuple[int, Any]], Prompt]:
        """The parts that no response follows, with their messages' positions, and the same in the core's terms."""
        waiting = takewhile(lambda at: isinstance(messages[at], ModelRequest), range(len(messages) - 1, -1, -1))
        parts = [(at, part) for at in reversed(list(waiting)) for part in messages[at].parts]
        # Tools return content as user parts too, so beside a tool's result only the run's own prompt is typed.
        if any(hasattr(part, "tool_name") for _, part in parts):
            parts = [
                (at, part)
                for at, part in parts
                if isinstance(part, UserPromptPart) and part.content == self._ctx.prompt
            ]
        return parts, Prompt(PartsDialect((), Settings()), tuple(part for _, part in parts))

    def with_block(self, messages: list[ModelMessage], references: References | None) -> list[ModelMessage]:
        """Copy the messages, with the block at the start of the entering prompt."""
        if references is None:
            return messages
        parts, typed = self._typed(messages)
        if (entering := entering_position(typed)) is None:
            return messages
        at, prompt = parts[entering]
        cited = typed.dialect.with_prefix(prompt, references.block)
        holder = cast("ModelRequest", messages[at])
        changed = replace(holder, parts=[cited if part is prompt else part for part in holder.parts])
        return [*messages[:at], changed, *messages[at + 1 :]]

    def stamp(self, answer: ModelResponse | StreamedResponse) -> None:
        if self.ledger.evidence:
            answer.metadata = {**(answer.metadata or {}), LEDGER_KEY: self.ledger.to_json()}

    def keep_in_history(self, references: References | None) -> None:
        """Put this block in the run's history, in the place of any that an earlier candidate put there."""
        history = self._ctx.messages
        if self._replaced:
            (typed, rendered), self._replaced = self._replaced, None
            history[:] = [typed if message is rendered else message for message in history]
        if references:
            changed = self.with_block(history, references)
            self._replaced = next((pair for pair in zip(history, changed, strict=True) if pair[0] is not pair[1]), None)
            history[:] = changed


def _with_candidates(model: Model, step: _ModelStep) -> Model:
    """Wrap each model that can really be called. Copies keep a shared agent's own models as they are."""
    if isinstance(model, FallbackModel):
        chain = copy(model)
        chain.models = [_with_candidates(candidate, step) for candidate in model.models]
        return chain
    if isinstance(model, WrapperModel) and _holds_a_chain(model):
        wrapper = copy(model)
        wrapper.wrapped = _with_candidates(model.wrapped, step)
        return wrapper
    return _Candidate(model, step)


def _holds_a_chain(model: Model) -> bool:
    return isinstance(model, FallbackModel) or (isinstance(model, WrapperModel) and _holds_a_chain(model.wrapped))


class _Borrowed(WrapperModel):
    """A wrapper is entered around each request. Passing that on would close the HTTP clients of the models inside."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None


class _Candidate(WrapperModel):
    def __init__(self, wrapped: Model, step: _ModelStep) -> None:
        super().__init__(wrapped)
        self._step = step

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        answers: list[ModelResponse] = []

        def call(sent: Send) -> Program[Replied]:
            sending = self._step.with_block(messages, sent.references)
            answers.append((yield self.wrapped.request(sending, model_settings, model_request_parameters)))
            self._step.keep_in_history(sent.references)
            return Replied(read_answer(answers[-1]), answers[-1])

        await self._attempt(messages, model_settings, model_request_parameters, call)
        self._step.stamp(answers[-1])
        return answers[-1]

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        streams: list[StreamedResponse] = []
        async with AsyncExitStack() as stack:

            def call(sent: Send) -> Program[Suspended]:
                sending = self._step.with_block(messages, sent.references)
                opening = self.wrapped.request_stream(sending, model_settings, model_request_parameters, run_context)
                streams.append((yield stack.enter_async_context(opening)))
                self._step.keep_in_history(sent.references)  # Now: `run_stream` copies the history before the end.
                return Suspended()

            routing = await self._attempt(messages, model_settings, model_request_parameters, call)
            self._step.stamp(stream := streams[-1])
            try:
                yield stream
            except ModelAPIError as error:
                if not stream.get().parts:  # A refusal can be the stream's first event.
                    routing.feed(Raised(error))
                raise
        routing.feed(Replied(read_answer(stream.get()), None, committed=True))
        self._step.stamp(stream)

    async def _attempt(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        call: Caller,
    ) -> Driver:
        def skip(failure: NoRoute) -> Exception:
            return RouteSkipped(self.model_name, f"{failure.attempts[-1]}. {failure.attempts[-1].advice}")

        model = self.wrapped
        self._step.keep_in_history(None)
        request = PartsDialect(
            messages, request_settings({**(model.settings or {}), **(settings or {})}, parameters)
        ).prompt()
        attempt = self._step.attempt(
            route_of(model), lambda: model.context_window, request, self._step.mentions(), call, skip
        )
        return await arun(attempt)
