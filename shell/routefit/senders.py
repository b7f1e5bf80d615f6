"""Ready senders for the official SDKs. Each takes a sync or an async client, and uses the route's model."""

from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, overload

from routefit.router import ReadySender, Sender
from routefit.runtime.effects import Program, run_either_way
from routefit.services.probing import prober_through, send_probe
from routefit_core import BadInput, Route
from routefit_core._internal import is_junk, names_setting
from routefit_core.hosting import as_chat
from routefit_core.routing import Probe

if TYPE_CHECKING:
    from anthropic.resources import AsyncMessages, Messages
    from anthropic.types import Message
    from openai import AsyncOpenAI, OpenAI
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response


class NotAnAnswer(ConnectionError):
    """Something other than the API answered with HTTP 200."""


class AnthropicClient[MessagesT](Protocol):
    """Anthropic's own client, or its client for Bedrock or Vertex. They share no class."""

    @property
    def messages(self) -> MessagesT: ...


@overload
def openai_chat(client: OpenAI) -> Sender[ChatCompletion]: ...
@overload
def openai_chat(client: AsyncOpenAI) -> Sender[Awaitable[ChatCompletion]]: ...
def openai_chat(client: object) -> Sender[Any]:
    """Send through Chat Completions. Streams are asked for their usage, unless the server refuses that setting."""
    return _sender(client, "chat.completions.create", _create_asking_for_usage, attrgetter("request"))


@overload
def openai_responses(client: OpenAI) -> Sender[Response]: ...
@overload
def openai_responses(client: AsyncOpenAI) -> Sender[Awaitable[Response]]: ...
def openai_responses(client: object) -> Sender[Any]:
    """Send through the Responses API."""
    return _sender(client, "responses.create", _create, _in_chat_form)


@overload
def anthropic_messages(client: AnthropicClient[Messages]) -> Sender[Message]: ...
@overload
def anthropic_messages(client: AnthropicClient[AsyncMessages]) -> Sender[Awaitable[Message]]: ...
def anthropic_messages(client: object) -> Sender[Any]:
    """Send through the Messages API."""
    return _sender(client, "messages.create", _create, _in_chat_form)


def _sender(
    client: object, method: str, call: Callable[..., Program[object]], as_probe: Callable[[Probe], dict[str, Any]]
) -> ReadySender:
    find = attrgetter(method)
    try:
        find(client)
    except AttributeError:
        raise BadInput(f"this sender needs a client that has {method}, not {type(client).__name__}") from None

    def send(route: Route, request: dict[str, Any]) -> Any:
        return run_either_way(call(find(client), request | {"model": route.model}))

    def render(probe: Probe) -> Any:
        return send_probe(client, as_probe(probe) | {"model": probe.route.model})

    return ReadySender(send, prober_through(client, render, is_exact=as_probe is not _in_chat_form))


def _create(create: Callable[..., Any], request: dict[str, Any]) -> Program[object]:
    response = yield create(**request)
    if not request.get("stream") and is_junk(response):
        raise NotAnAnswer
    return response


def _create_asking_for_usage(create: Callable[..., Any], request: dict[str, Any]) -> Program[object]:
    if request.get("stream"):
        options = {"include_usage": True, **(request.get("stream_options") or {})}
        try:
            return (yield from _create(create, request | {"stream_options": options}))
        except Exception as error:
            if not names_setting(error, "stream_options"):
                raise
    return (yield from _create(create, request))


def _in_chat_form(probe: Probe) -> dict[str, Any]:
    return as_chat(probe.prompt) | {name: probe.request.get(name) for name in ("extra_headers", "extra_query")}
