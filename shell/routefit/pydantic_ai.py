"""routefit for pydantic-ai: `Agent(small, capabilities=[ModelFallback(large), RouteFit()])`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy
from dataclasses import replace
from typing import Any, Self, Unpack

try:
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ModelAPIError
    from pydantic_ai.messages import (
        CachePoint,
        ModelMessage,
        ModelRequest,
        ModelResponse,
        TextContent,
        TextPart,
        UserPromptPart,
    )
    from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.wrapper import WrapperModel
    from pydantic_ai.settings import ModelSettings
except ImportError as error:
    raise ImportError("routefit.pydantic_ai needs its extra: pip install 'routefit[pydantic-ai]'") from error

from routefit.adapting import LEDGER_KEY, Adapter, AdapterOptions, Step
from routefit.driver import Run
from routefit.effects import Program, arun
from routefit_core import Mention, NoRoute, Route
from routefit_core.requests import Request, content_with_block, entering_mentions
from routefit_core.routing import Answered, Raised, Send

__all__ = ["RouteFit", "RouteSkipped", "route_of"]

_NOT_SENT = frozenset({"timestamp", "metadata", "record_id", "origin_run_id", "provider_details"})


class RouteSkipped(ModelAPIError):
    """A candidate was not called. It is no overflow error, which would start the framework's compaction."""


def route_of(model: Model) -> Route:
    """The route that `RouteFit` knows a model by. Use it as the key when declaring a capacity."""
    return Route(model.system, model.model_name, model.base_url)


class RouteFit(AbstractCapability[Any]):
    """Skips a candidate on its own evidence, and fits references to the model that is called."""

    def __init__(self, **options: Unpack[AdapterOptions]) -> None:
        self._adapter = Adapter(**options)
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
            response = await handler(request_context)
        finally:
            self._step = None
        step.store(response)
        return response

    def get_wrapper_model(self, model: Model) -> Model | None:
        return _Borrowed(_with_candidates(model, self._step)) if self._step else None


class _ModelStep(Step):
    """A step, with the way to its run's history."""

    def __init__(self, adapter: Adapter, ctx: RunContext[Any]) -> None:
        metadata = (message.metadata for message in reversed(ctx.messages))
        super().__init__(adapter, metadata, ctx.conversation_id, ctx)
        self._ctx = ctx
        self._has_source = adapter.sessions is not None
        self.block: str | None = None

    def mentions(self) -> list[Mention]:
        """Tools return content as user parts too, so beside a tool's result only the run's own prompt is typed."""
        last = self._ctx.messages[-1] if self._has_source and self._ctx.messages else None
        if not isinstance(last, ModelRequest):
            return []
        after_tools = any(hasattr(part, "tool_name") for part in last.parts)
        prompts = [part for part in last.parts if isinstance(part, UserPromptPart)]
        typed = [_item(part) for part in prompts if not after_tools or part.content == self._ctx.prompt]
        return entering_mentions({"messages": typed})

    def store(self, response: ModelResponse) -> None:
        if self.ledger.evidence:
            response.metadata = {**(response.metadata or {}), LEDGER_KEY: self.ledger.to_json()}
        if self.block:
            self._ctx.messages[:] = _with_block(self._ctx.messages, self.block)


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
        responses = []

        def call(sent: Send) -> Program[Answered]:
            responses.append(
                (yield self.wrapped.request(self._sending(messages, sent), model_settings, model_request_parameters))
            )
            return Answered(_usage(responses[-1]))

        await self._attempt(messages, model_settings, model_request_parameters, call)
        return responses[-1]  # type: ignore[no-any-return]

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

            def call(sent: Send) -> Program[None]:
                opening = self.wrapped.request_stream(
                    self._sending(messages, sent), model_settings, model_request_parameters, run_context
                )
                streams.append((yield stack.enter_async_context(opening)))

            routing = await self._attempt(messages, model_settings, model_request_parameters, call)
            try:
                yield streams[-1]
            except ModelAPIError as error:
                if not streams[-1].get().parts:  # A refusal can be the stream's first event.
                    routing.feed(Raised(error))
                raise
        routing.finish(_usage(streams[-1].get()))

    def _sending(self, messages: list[ModelMessage], sent: Send) -> list[ModelMessage]:
        self._step.block = sent.references.block if sent.references else None
        return _with_block(messages, self._step.block) if self._step.block else messages

    async def _attempt(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        call: Callable[[Send], Program[Answered | None]],
    ) -> Run:
        def skip(failure: NoRoute) -> Exception:
            return RouteSkipped(self.model_name, f"{failure.attempts[-1]}. {failure.attempts[-1].advice}")

        model = self.wrapped
        request = _request(messages, {**(model.settings or {}), **(settings or {})}, parameters)
        attempt = self._step.attempt(
            route_of(model), lambda: model.context_window, request, self._step.mentions(), call, skip
        )
        return await arun(attempt)


def _request(messages: Sequence[ModelMessage], settings: dict[str, Any], parameters: ModelRequestParameters) -> Request:
    """The request in the core's terms. A provider's setting, such as `openai_truncation`, loses its prefix."""
    tools = (*parameters.function_tools, *parameters.output_tools)
    return {
        **{
            name.partition("_")[2]: value
            for name, value in settings.items()
            if name.startswith(("openai_", "anthropic_", "google_"))
        },
        **settings,
        "instructions": [part.content for part in parameters.instruction_parts or ()],
        "tools": [(tool.name, tool.description, tool.parameters_json_schema, tool.defer_loading) for tool in tools],
        "mcp_servers": [tool.unique_id for tool in parameters.native_tools],
        "response_format": parameters.output_object and parameters.output_object.json_schema,
        # One item a part, since the framework merges neighbouring messages.
        "messages": [
            {"role": "assistant", "content": part.content} if type(part) is TextPart else _item(part)
            for message in messages
            for part in message.parts
        ],
    }


def _item(part: Any) -> dict[str, Any]:
    if isinstance(part, UserPromptPart):
        said = part.content
        return {
            "role": "user",
            "content": said
            if isinstance(said, str)
            else [_content(one) for one in said if not isinstance(one, CachePoint)],
        }
    sent = {name: value for name, value in vars(part).items() if value is not None and name not in _NOT_SENT}
    sent["type"] = part.part_kind
    if part.part_kind in ("system-prompt", "capability"):
        sent["role"] = "system"
    return sent


def _content(content: Any) -> object:
    if isinstance(content, str) or type(content) is TextContent:
        return content if isinstance(content, str) else content.content
    is_image = content.kind == "image-url" or getattr(content, "is_image", False)
    return {"type": "image" if is_image else content.kind, "source": content}


def _usage(response: ModelResponse) -> dict[str, Any]:
    """The response in the core's terms. The framework's count includes the cache."""
    finished = response.state == "complete"  # Some streams open with an estimate.
    usage = {"prompt_tokens": response.usage.input_tokens} if finished else None
    return {"usage": usage, "content": [{"type": part.part_kind} for part in response.parts]}


def _with_block(messages: list[ModelMessage], block: str) -> list[ModelMessage]:
    """Copy the messages, with the block at the start of the last user prompt."""
    for at, message in reversed(list(enumerate(messages))):
        if isinstance(message, ModelRequest) and (
            prompts := [part for part in message.parts if isinstance(part, UserPromptPart)]
        ):
            said = prompts[-1].content
            prompt = replace(
                prompts[-1], content=content_with_block(said, block) if isinstance(said, str) else [block, *said]
            )
            parts = [prompt if part is prompts[-1] else part for part in message.parts]
            return [*messages[:at], replace(message, parts=parts), *messages[at + 1 :]]
    return messages
