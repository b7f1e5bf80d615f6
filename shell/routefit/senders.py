"""Ready senders for the official SDKs. Each takes a sync or an async client, and uses the route's model."""

from typing import Any

from routefit.router import Sender
from routefit_core import Route


def openai_chat(client: Any) -> Sender:
    """Send through Chat Completions. Streams are asked for their usage."""

    def send(route: Route, request: dict[str, Any]) -> Any:
        if request.get("stream"):
            request = request | {"stream_options": {"include_usage": True, **(request.get("stream_options") or {})}}
        return client.chat.completions.create(**request | {"model": route.model})

    return send


def openai_responses(client: Any) -> Sender:
    """Send through the Responses API."""
    return lambda route, request: client.responses.create(**request | {"model": route.model})


def anthropic_messages(client: Any) -> Sender:
    """Send through the Messages API."""
    return lambda route, request: client.messages.create(**request | {"model": route.model})
