"""Read how much of the window a request took."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen
from returns.result import Failure, Result, Success

from routefit_core.counts import as_number, is_count
from routefit_core.errors import RoutefitError
from routefit_core.routes import Reading, Route
from routefit_core.shapes import dig, entries, fields, text_of

# The first name is an API's prompt count. Any others are cached tokens, which that count leaves out.
_COUNTS = (
    ("prompt_tokens",),  # OpenAI Chat and its look-alikes
    ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),  # Anthropic; Responses has no others
    ("promptTokenCount",),  # Gemini
    ("prompt_token_count",),  # Gemini's SDK
    ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"),  # Bedrock
    ("prompt_eval_count",),  # Ollama
    ("tokens_evaluated",),  # llama.cpp
    ("prompt_n", "cache_n"),  # llama.cpp's timings
)
_COUNT_NAMES = frozenset(name for names in _COUNTS for name in names)
_ENVELOPES = frozenset({"message", "response", "metadata", "x_groq", "data"})
_HOLDERS = frozenset({"usage", "usageMetadata", "usage_metadata", "timings"})
_SERVER_COUNTERS = frozenset({
    "server_tool_use", "server_tool_use_details", "serverToolUsage", "num_server_side_tools_used",
    "toolUsePromptTokenCount", "tool_use_prompt_token_count",
})  # fmt: skip
_SERVER_STEPS = frozenset({
    "server_tool_use", "mcp_tool_use", "compaction", "web_search_call", "file_search_call", "code_interpreter_call",
    "image_generation_call", "mcp_call", "x_search_call", "server_tool_call", "builtin-tool-call",
})  # fmt: skip


@frozen
class Usage:
    """The prompt's size. If the server ran several passes, this is the last, and not the request `as_sent`."""

    prompt_tokens: int
    as_sent: bool = True

    def reading_on(self, route: Route) -> Reading | None:
        """The route's count of the request that it was sent, if this is one."""
        return Reading(route, self.prompt_tokens) if self.as_sent else None


class UnknownUsage(RoutefitError):
    """A response doesn't show the prompt's size. The message says why."""


def read_usage(response: object) -> Result[Usage, UnknownUsage]:
    """Read a response, or a list of stream events, as JSON or SDK objects. Cached tokens count once.

    >>> read_usage({"usage": {"input_tokens": 3, "cache_read_input_tokens": 1_000}}).unwrap().prompt_tokens
    1003
    >>> print(read_usage({"usage": {"prompt_tokens": 0}}).failure())
    the reported prompt count is zero or invalid
    """
    counts: dict[str, object] = {}
    passes: list[Mapping[str, Any]] = []
    summed = False
    for event in entries(response) or (response,):
        for body in _bodies(fields(event)):
            summed = summed or _ran_on_server(body)
            for holder in (body, *[fields(body[name]) for name in body if name in _HOLDERS]):
                _merge(counts, holder)
                passes = [fields(one) for one in entries(holder.get("iterations"))] or passes
                summed = summed or any(_is_used(holder[name]) for name in _SERVER_COUNTERS.intersection(holder))
    served = [one for one in passes if one.get("type") in ("message", "fallback_message")]
    if served and (len(passes) > 1 or not summed):
        return _total(served[-1], as_sent=len(passes) == 1)
    if summed or passes:
        return Failure(UnknownUsage("the server ran tools or several passes, so its count is a sum"))
    return _total(counts, as_sent=True)


def _bodies(event: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """An event and the parts of it where some API keeps usage."""
    bodies = [event]
    bodies += [fields(event[name]) for name in event if name in _ENVELOPES]
    bodies += map(fields, entries(event.get("choices"))[:1])
    return bodies


def _merge(counts: dict[str, object], holder: Mapping[str, Any]) -> None:
    """Later counts replace earlier ones, but a placeholder of zeros replaces nothing."""
    if not _COUNT_NAMES.isdisjoint(holder):
        found = {
            name: as_number(holder[name]) for name in _COUNT_NAMES.intersection(holder) if holder[name] is not None
        }
        if holder.get("input_tokens_details") is not None and "input_tokens" in found:
            found = {"input_tokens": found["input_tokens"]}  # Responses, through a gateway that repeats the cache
        if any(found.values()) or not counts:
            counts.update(found)


def _ran_on_server(body: Mapping[str, Any]) -> bool:
    for step in (*entries(body.get("content")), *entries(body.get("output")), body.get("content_block")):
        if step is not None:
            record = fields(step)
            if text_of(record.get("type")) in _SERVER_STEPS or record.get("execution") == "server":
                return True
    return len(entries(dig(body.get("usage_breakdown"), "models"))) > 1


def _is_used(counter: object) -> bool:
    return is_count(counter) or any(map(is_count, fields(counter).values()))


def _total(counts: Mapping[str, Any], *, as_sent: bool) -> Result[Usage, UnknownUsage]:
    for names in _COUNTS:
        if counts.get(names[0]) is not None:
            parts = [counts.get(name) or 0 for name in names]
            if all(type(part) is int and part >= 0 for part in parts) and is_count(total := sum(parts)):
                return Success(Usage(total, as_sent))
            return Failure(UnknownUsage("the reported prompt count is zero or invalid"))
    return Failure(UnknownUsage("the response reports no prompt count"))
