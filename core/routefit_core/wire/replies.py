"""What came back from a call: an answer, a refusal, or a bug in the sender."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import reduce

from attrs import evolve, field, frozen

from routefit_core.wire.messages import Entry, Speaker, read_entry, read_parts
from routefit_core.wire.ollama import shows_ollama
from routefit_core.wire.refusals import Refusal, read_error, refusal_in
from routefit_core.wire.shapes import Record, dig, entries, fields, text_of
from routefit_core.wire.usage import NO_USAGE, UsageTally
from routefit_core.wire.wordings import RefusalKind


class Stop(Enum):
    """Why an answer ended. `LENGTH` can mean the output limit or the window."""

    FINISHED = auto()
    OTHER = auto()
    """Any reason that is not known to be good: a filter, a refusal, a pause or an error."""
    LENGTH = auto()
    WINDOW_FULL = auto()


_GOOD_ENDS = ("stop", "end_turn", "completed", "complete", "stop_sequence", "eos", "eos_token", "end")
_STOPS = {
    **dict.fromkeys(_GOOD_ENDS, Stop.FINISHED),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), Stop.LENGTH),
    **dict.fromkeys(("model_context_window_exceeded", "model_length", "context_length_exceeded"), Stop.WINDOW_FULL),
}
_STOP_FIELDS = frozenset({"finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason"})
_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")
_QUIET_EVENTS = frozenset({
    "message_start", "ping", "keepalive", "content_block_stop", "message_delta", "message_stop", *_OPENING_EVENTS,
    "response.output_item.added", "response.content_part.added", "response.content_part.done",
})  # fmt: skip
_RESPONSE_FIELDS = ("usage", "usageMetadata", "choices", "candidates", "content", "output", "done", "type", "object")
JUNK = Refusal(RefusalKind.OTHER, 200)
UNEXPLAINED = Refusal(RefusalKind.OTHER)


@frozen
class Answer:
    """The facts about a response. `prompt_tokens` is the route's count of the request as it was sent.

    `said` is the answer's message. It is `None` for a stream with content, and for a shape that we don't know.
    """

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    stop: Stop | None = None
    said: Entry | None = None
    is_from_ollama: bool = False

    @property
    def is_empty(self) -> bool:
        return self.said is not None and not self.said.has_media and not self.said.text.strip()


@frozen
class Bug:
    """The sender raised something that is no provider's or connection's error."""

    error: Exception = field(repr=False)


Reply = Answer | Refusal | Bug


def read_response(response: object) -> Answer | Refusal:
    """Read a response, or a list of stream events."""
    if isinstance(response, list):
        return reduce(StreamSoFar.after, response, StreamSoFar()).reply()
    if refusal := refusal_in(response):
        return refusal
    usage = NO_USAGE.after(response)
    record = fields(response)
    said = read_entry(response) if isinstance(response, str) else _said(record)
    return Answer(
        prompt_tokens=usage.prompt_tokens,
        output_tokens=usage.output_tokens,
        stop=stop_in(record),
        said=said,
        is_from_ollama=shows_ollama(record),
    )


def read_failure(error: Exception) -> Refusal:
    """Read an exception that a framework will get back, and will itself tell from a bug."""
    return read_error(error) or UNEXPLAINED


def is_response(saved: object) -> bool:
    """Say whether this has the shape of some API's response or stream."""
    return any(name in fields(event) for event in entries(saved) or [saved] for name in _RESPONSE_FIELDS)


def is_junk(response: object) -> bool:
    """Say whether an SDK's response holds neither an answer nor an error, as when a proxy sends a login page."""
    return _said(fields(response)) is None and refusal_in(response) is None and not fields(response).get("status")


def stop_in(record: Record) -> Stop | None:
    """Find why an answer ended, in a response, an event or a framework's metadata."""
    inner = record.get("choices") or record.get("candidates") or record.get("delta") or record.get("messageStop")
    holder = fields(next(iter(entries(inner)), inner)) if inner else record
    reasons = [holder[name] for name in _STOP_FIELDS.intersection(holder) if holder[name]]
    whole = fields(record.get("response")) or record
    if whole.get("status") in ("completed", "incomplete") or whole.get("object") == "response":
        reasons.append(dig(whole, "incomplete_details", "reason") or whole.get("status") or "completed")
    stops = [_STOPS.get(text_of(reason).lower(), Stop.OTHER) for reason in reasons]
    return max(stops, key=lambda stop: stop.value, default=None)


def message_in(response: Record) -> object:
    """The message of a response, in the APIs that answer with just one."""
    if choices := entries(response.get("choices") or response.get("candidates")):
        return dig(choices[0], "message") or dig(choices[0], "content")
    return fields(dig(response, "output", "message") or response.get("message"))  # Bedrock and Ollama


def _said(response: Record) -> Entry | None:
    if message := message_in(response):
        return read_entry(message)
    if isinstance(response.get("output"), list):
        return joined([read_entry(item) for item in response["output"]])
    if isinstance(response.get("content"), list):
        return read_parts(Speaker.ASSISTANT, response["content"])
    return None


def joined(said: Sequence[Entry]) -> Entry:
    """One answer from its items or parts."""
    if len(said) == 1:
        return said[0]
    texts = [*one.texts for one in said]
    calls = [*one.calls for one in said]
    return Entry(Speaker.ASSISTANT, tuple(texts), calls=tuple(calls), has_media=any(one.has_media for one in said))


@frozen
class StreamSoFar:
    """What a stream's events have shown. Its size does not grow with the stream.

    Until the stream `has_content` it can still fall back. An unknown event is taken for content.
    """

    has_content: bool = False
    refusal: Refusal | None = None
    stop: Stop | None = None
    usage: UsageTally = NO_USAGE
    is_from_ollama: bool = False

    def after(self, event: object) -> StreamSoFar:
        refusal = self.refusal or refusal_in(event)
        usage = self.usage.after(event)
        if self.has_content:
            return StreamSoFar(
                has_content=True, refusal=refusal, stop=None, usage=usage, is_from_ollama=self.is_from_ollama
            )
        record = fields(event)
        has_content = not (refusal or _is_quiet(record))
        is_opening = record.get("type") in _OPENING_EVENTS
        stop = self.stop if is_opening else stop_in(record) or self.stop
        return StreamSoFar(
            has_content=has_content, refusal=refusal, stop=stop, usage=usage, is_from_ollama=shows_ollama(record)
        )

    def reply(self) -> Answer | Refusal:
        if self.refusal or not (self.has_content or self.stop):
            return self.refusal or JUNK
        said = None if self.has_content else Entry(Speaker.ASSISTANT)
        return Answer(
            prompt_tokens=self.usage.prompt_tokens,
            output_tokens=self.usage.output_tokens,
            stop=self.stop,
            said=said,
            is_from_ollama=self.is_from_ollama,
        )


def read_whole_stream(events: Sequence[object]) -> Answer | Refusal:
    """Read a stream with all that it said. One that gives no reason for its end may have broken off."""
    reply = read_response(list(events))
    if isinstance(reply, Refusal):
        return reply
    records = list(map(fields, events))
    stop = next(filter(None, map(stop_in, reversed(records))), Stop.OTHER)
    return evolve(reply, stop=stop, said=joined(list(map(_said_in_event, records))))


def _is_quiet(event: Record) -> bool:
    if event.get("choices") is not None:
        deltas = [fields(dig(choice, "delta") or {"text": dig(choice, "text")}) for choice in entries(event["choices"])]
        return not any(value for delta in deltas for name, value in delta.items() if name != "role")
    kind = text_of(event.get("type"))
    if kind == "content_block_start":
        return dig(event, "content_block", "type") in ("text", "thinking") and not dig(event, "content_block", "text")
    if kind in ("response.completed", "response.incomplete"):
        return not dig(event, "response", "output")
    is_blank = "choices" in event and not any(event.values())  # An SDK's event, made from `{}`
    return is_blank or kind in _QUIET_EVENTS or "messageStart" in event


def _said_in_event(event: Record) -> Entry:
    if choices := entries(event.get("choices")):
        return read_entry({**fields(dig(choices[0], "delta")), "role": "assistant"})
    if event.get("type") == "response.output_text.delta":
        return Entry(Speaker.ASSISTANT, (text_of(event.get("delta")),))
    if event.get("type") == "response.output_item.done":
        return Entry(Speaker.ASSISTANT, calls=read_entry(event.get("item")).calls)
    part = event.get("content_block") or event.get("delta") or dig(event, "contentBlockDelta", "delta")
    return _said(event) or read_parts(Speaker.ASSISTANT, [part] if fields(part) else [])
