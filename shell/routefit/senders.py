"""Ready senders for the official SDKs. Each takes a sync or an async client, and uses the route's model."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, overload

from routefit.router import ReadySender, Sender
from routefit.runtime.driver import Prober
from routefit.services.live import running_models, send_probe
from routefit_core import BadInput, Route
from routefit_core.routing import Probe
from routefit_core.wire.ollama import as_chat
from routefit_core.wire.refusals import names_setting
from routefit_core.wire.replies import is_junk

if TYPE_CHECKING:
    from anthropic.resources import AsyncMessages, Messages
    from anthropic.types import Message
    from openai import AsyncOpenAI, OpenAI
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response


class AnthropicClient(Protocol):
    """Anthropic's own client, or its client for Bedrock or Vertex. They share no class."""

    @property
    def messages(self) -> Messages: ...


class AsyncAnthropicClient(Protocol):
    @property
    def messages(self) -> AsyncMessages: ...


@overload
def openai_chat(client: OpenAI) -> Sender[ChatCompletion]: ...
@overload
def openai_chat(client: AsyncOpenAI) -> Sender[Awaitable[ChatCompletion]]: ...
def openai_chat(client: object) -> Sender[Any]:
    """Send through Chat Completions. Streams are asked for their usage, unless the server refuses that setting."""
    send = _sender(client, "chat.completions.create")

    def send_asking_for_usage(route: Route, request: dict[str, Any]) -> Any:
        if not request.get("stream"):
            return send(route, request)
        asking = request | {"stream_options": {"include_usage": True, **(request.get("stream_options") or {})}}

        def send_as_given(error: Exception) -> Any:
            if not names_setting(error, "stream_options"):
                raise error
            return send(route, request)

        try:
            stream = send(route, asking)
        except Exception as error:
            return send_as_given(error)
        return _or_else(stream, send_as_given) if isawaitable(stream) else stream

    return ReadySender(send_asking_for_usage, _prober(client, attrgetter("request")))


@overload
def openai_responses(client: OpenAI) -> Sender[Response]: ...
@overload
def openai_responses(client: AsyncOpenAI) -> Sender[Awaitable[Response]]: ...
def openai_responses(client: object) -> Sender[Any]:
    """Send through the Responses API."""
    return ReadySender(_sender(client, "responses.create"), _prober(client, _in_chat_form))


@overload
def anthropic_messages(client: AnthropicClient) -> Sender[Message]: ...
@overload
def anthropic_messages(client: AsyncAnthropicClient) -> Sender[Awaitable[Message]]: ...
def anthropic_messages(client: object) -> Sender[Any]:
    """Send through the Messages API."""
    return ReadySender(_sender(client, "messages.create"), _prober(client, _in_chat_form))


def _sender(client: object, method: str) -> Sender[Any]:
    find: Callable[[object], Callable[..., Any]] = attrgetter(method)
    try:
        find(client)
    except AttributeError:
        raise BadInput(f"this sender needs a client that has {method}, not {type(client).__name__}") from None

    def send(route: Route, request: dict[str, Any]) -> Any:
        response = find(client)(**request | {"model": route.model})
        if request.get("stream"):
            return response
        return _checked_later(response) if isawaitable(response) else _checked(response)

    return send


def _in_chat_form(probe: Probe) -> dict[str, Any]:
    return as_chat(probe.prompt) | {name: probe.request.get(name) for name in ("extra_headers", "extra_query")}


def _prober(client: object, request_of: Callable[[Probe], dict[str, Any]]) -> Prober:
    return Prober(
        lambda probe: send_probe(client, request_of(probe) | {"model": probe.route.model}),
        partial(running_models, client),
    )


class NotAnAnswer(ConnectionError):
    """Something other than the API answered with HTTP 200."""


def _checked(response: object) -> object:
    if is_junk(response):
        raise NotAnAnswer
    return response


async def _checked_later(response: Awaitable[object]) -> object:
    return _checked(await response)


async def _or_else(response: Awaitable[object], recover: Callable[[Exception], Awaitable[object]]) -> object:
    try:
        return await response
    except Exception as error:
        return await recover(error)
