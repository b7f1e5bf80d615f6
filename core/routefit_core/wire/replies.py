"""What came back from a call: an answer, a refusal, or a bug in the sender."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeAlias

from attrs import field, frozen

from routefit_core.wire.refusals import Refusal, read_error, refusal_in
from routefit_core.wire.shapes import dig, entries, fields
from routefit_core.wire.usage import NO_USAGE, UsageTally

_PREAMBLES = (
    "message_start", "ping", "keepalive", "response.created", "response.queued", "response.in_progress",
    "response.output_item.added", "response.content_part.added",
)  # fmt: skip
_RESPONSE_FIELDS = ("usage", "usageMetadata", "choices", "candidates", "content", "output", "done", "type", "object")


@frozen
class Answer:
    """The facts about a response. `prompt_tokens` is the route's count of the request as it was sent."""

    prompt_tokens: int | None = None


@frozen
class Bug:
    """The sender raised something that is no provider's or connection's error."""

    error: Exception = field(repr=False)


Reply: TypeAlias = Answer | Refusal | Bug


def read_response(response: object) -> Answer | Refusal:
    """Read a response, or a list of stream events."""
    return reduce(StreamSoFar.after, entries(response) or (response,), StreamSoFar()).reply()


def is_response(saved: object) -> bool:
    """Say whether this has the shape of some API's response or stream."""
    return any(name in fields(event) for event in entries(saved) or [saved] for name in _RESPONSE_FIELDS)


def read_exception(error: Exception) -> Refusal | Bug:
    return read_error(error) or Bug(error)


@frozen
class StreamSoFar:
    """What a stream's events have shown. Its size does not grow with the stream.

    Until the stream `has_content` it can still fall back. An unknown event is taken for content.
    """

    has_content: bool = False
    refusal: Refusal | None = None
    usage: UsageTally = NO_USAGE

    def after(self, event: object) -> "StreamSoFar":
        refusal = refusal_in(event)
        has_content = self.has_content or not (refusal or _is_preamble(fields(event)))
        return StreamSoFar(has_content, refusal, self.usage.after(event))

    def reply(self) -> Answer | Refusal:
        return self.refusal or Answer(self.usage.prompt_tokens)


def _is_preamble(event: Mapping[str, Any]) -> bool:
    if event.get("choices") is not None:
        deltas = [fields(dig(choice, "delta") or {"text": dig(choice, "text")}) for choice in entries(event["choices"])]
        return not any(value for delta in deltas for name, value in delta.items() if name != "role")
    if event.get("type") == "content_block_start":
        return dig(event, "content_block", "type") in ("text", "thinking") and not dig(event, "content_block", "text")
    return event.get("type") in _PREAMBLES or "messageStart" in event
