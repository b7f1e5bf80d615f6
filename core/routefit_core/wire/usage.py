"""Read how much of the window a request took."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from attrs import field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import MAX_COUNT, RoutefitError, as_number, is_count
from routefit_core.routes import Reading, Route
from routefit_core.wire.shapes import Record, dig, entries, fields, text_of

# The first name is an API's prompt count. Any others are cached tokens, which that count leaves out.
_COUNTS = (
    ("prompt_tokens",),  # OpenAI Chat and its look-alikes
    ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),  # Anthropic; Responses has no others
    ("initial_prompt_token_count",),  # Gemini's SDK, which sums the plain count over the requests of a long decode
    ("initialPromptTokenCount",),  # The same, as JSON
    ("promptTokenCount",),  # Gemini
    ("prompt_token_count",),  # Gemini's SDK
    ("total_input_tokens",),  # Gemini Interactions
    ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"),  # Bedrock
    ("inputTokenCount", "cacheReadInputTokenCount", "cacheWriteInputTokenCount"),  # Bedrock's InvokeModel
    ("prompt_eval_count",),  # Ollama
    ("tokens_evaluated",),  # llama.cpp
    ("prompt_n", "cache_n"),  # llama.cpp's timings
)
_COUNT_NAMES = frozenset(name for names in _COUNTS for name in names)
_ENVELOPES = frozenset({"message", "response", "metadata", "x_groq", "data", "interaction"})
_HOLDERS = frozenset(
    {"usage", "usageMetadata", "usage_metadata", "timings", "meta", "amazon-bedrock-invocationMetrics"}
)
_SERVER_COUNTERS = frozenset({
    "server_tool_use", "server_tool_use_details", "serverToolUsage", "num_server_side_tools_used",
    "toolUsePromptTokenCount", "tool_use_prompt_token_count", "total_tool_use_tokens",
})  # fmt: skip
_SERVER_STEPS = frozenset({
    "server_tool_use", "mcp_tool_use", "compaction", "web_search_call", "file_search_call", "code_interpreter_call",
    "image_generation_call", "mcp_call", "x_search_call", "server_tool_call", "builtin-tool-call",
    "google_search_call", "google_maps_call", "code_execution_call", "url_context_call", "mcp_server_tool_call",
})  # fmt: skip
_OUTPUT_NAMES = frozenset({
    "completion_tokens", "output_tokens", "candidatesTokenCount", "candidates_token_count", "outputTokens",
    "eval_count", "tokens_predicted", "total_output_tokens", "outputTokenCount", "generation_token_count",
})  # fmt: skip
_PART_NAMES = frozenset({"content", "output", "outputs", "steps", "content_block", "step"})
_USAGE_NAMES = _COUNT_NAMES | _OUTPUT_NAMES | _SERVER_COUNTERS | {"iterations"}
_TELLING_NAMES = _USAGE_NAMES | _HOLDERS | _PART_NAMES | {"usage_breakdown"}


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


@frozen
class UsageTally:
    """What a response, or a stream so far, has said about usage. Its size does not grow with the stream."""

    counts: Record = field(factory=dict)
    passes: Sequence[Record] = ()
    is_sum: bool = False
    output_tokens: int | None = None

    def after(self, event: object) -> UsageTally:
        bodies = _bodies(fields(event))
        if not bodies:
            return self
        counts = self.counts
        passes = self.passes
        output_tokens = self.output_tokens
        for holder in (holder for body in bodies for holder in _holders(body)):
            counts = _merged(counts, holder)
            passes = [fields(one) for one in entries(holder.get("iterations"))] or passes
            output_tokens = _output_tokens(holder, output_tokens)
        return UsageTally(
            counts=counts,
            passes=passes,
            is_sum=self.is_sum or any(map(_shows_passes, bodies)),
            output_tokens=output_tokens,
        )

    def usage(self) -> Result[Usage, UnknownUsage]:
        counts = self._counts_of_one_pass()
        if counts is None:
            return Failure(UnknownUsage("the server ran tools or several passes, so its count is a sum"))
        names = next((names for names in _COUNTS if counts.get(names[0]) is not None), None)
        if names is None:
            return Failure(UnknownUsage("the response reports no prompt count"))
        parts = [counts.get(name) or 0 for name in names]
        if all(type(part) is int and part >= 0 for part in parts) and is_count(sum(parts)):
            return Success(Usage(sum(parts), as_sent=len(self.passes) <= 1))
        return Failure(UnknownUsage("the reported prompt count is zero or invalid"))

    def _counts_of_one_pass(self) -> Record | None:
        """Those of the last pass that answered, if the server lists its passes. `None` if it gives only their sum."""
        served = [one for one in self.passes if one.get("type") in ("message", "fallback_message")]
        if served and (len(self.passes) > 1 or not self.is_sum):
            return served[-1]
        return None if self.is_sum or self.passes else self.counts

    @property
    def prompt_tokens(self) -> int | None:
        """The count of the request as it was sent, if there is one."""
        usage = self.usage().value_or(None)
        return usage.prompt_tokens if usage and usage.as_sent else None


NO_USAGE = UsageTally()


def read_usage(response: object) -> Result[Usage, UnknownUsage]:
    """Read a response, or a list of stream events, as JSON or SDK objects. Cached tokens count once.

    >>> read_usage({"usage": {"input_tokens": 3, "cache_read_input_tokens": 1_000}}).unwrap().prompt_tokens
    1003
    >>> print(read_usage({"usage": {"prompt_tokens": 0}}).failure())
    the reported prompt count is zero or invalid
    """
    return reduce(UsageTally.after, entries(response) or (response,), NO_USAGE).usage()


def _bodies(event: Record) -> list[Record]:
    """An event and the parts of it where some API keeps usage, without those that say nothing of it."""
    bodies = [event]
    bodies += [fields(event[name]) for name in event if name in _ENVELOPES]
    bodies += map(fields, entries(event.get("choices"))[:1])
    if event.get("type") == "message-end":  # Cohere. Other APIs' deltas are many, and hold no usage.
        bodies.append(fields(event.get("delta")))
    # An SDK's events all have the field, so only a value tells.
    return [body for body in bodies if any(body[name] is not None for name in _TELLING_NAMES.intersection(body))]


def _holders(body: Record) -> list[Record]:
    """The records that hold counts. Cohere keeps them under `tokens`, beside `billed_units` that are smaller."""
    inner = [fields(dig(body[name], "tokens")) or fields(body[name]) for name in body if name in _HOLDERS]
    return [holder for holder in (body, *inner) if not _USAGE_NAMES.isdisjoint(holder)]


def _shows_passes(body: Record) -> bool:
    parts = [part for name in _PART_NAMES.intersection(body) for part in entries(body[name]) or (body[name],)]
    counters = [holder[name] for holder in _holders(body) for name in _SERVER_COUNTERS.intersection(holder)]
    used_tools = any(is_count(counter) or any(map(is_count, fields(counter).values())) for counter in counters)
    return used_tools or ran_on_server(parts) or len(entries(dig(body, "usage_breakdown", "models"))) > 1


def _merged(counts: Record, holder: Record) -> Record:
    """Later counts replace earlier ones, but a placeholder of zeros replaces nothing."""
    found = {name: as_number(holder[name]) for name in _COUNT_NAMES.intersection(holder) if holder[name] is not None}
    if holder.get("input_tokens_details") is not None and "input_tokens" in found:
        found = {"input_tokens": found["input_tokens"]}  # Responses, through a gateway that repeats the cache
    for name, details in (("prompt_tokens", "prompt_tokens_details"), ("input_tokens", "input_tokens_details")):
        if name in found and details in holder:
            found[name] = with_cached(found[name], dig(holder[details], "cached_tokens"))
    return {**counts, **found} if any(found.values()) or not counts else counts


def with_cached(tokens: Any, cached_tokens: object) -> Any:
    """Cached tokens are part of a prompt's count. If there are more of them than that, they lie beside it."""
    lie_beside = type(tokens) is int and is_count(cached_tokens) and cached_tokens > tokens
    return tokens + cached_tokens if lie_beside else tokens


def _output_tokens(holder: Record, earlier: int | None) -> int | None:
    for name in _OUTPUT_NAMES.intersection(holder):
        if type(written := as_number(holder[name])) is int and 0 <= written <= MAX_COUNT:
            # Gemini counts thoughts apart.
            thought = holder.get("thoughtsTokenCount") or holder.get("thoughts_token_count")
            thought = thought or holder.get("total_thought_tokens")
            return max(earlier or 0, written + (thought if is_count(thought) else 0))
    return earlier


def is_repeated_count(final_tokens: int, first_tokens: int) -> bool:
    """Say whether a framework's total for a stream is one count, added up over the chunks that repeated it.

    Up to three chunks can come before the framework's first event, so `first_tokens` may itself be such a sum.
    """
    return final_tokens > first_tokens and any(final_tokens * chunks % first_tokens == 0 for chunks in (1, 2, 3))


def ran_on_server(parts: object) -> bool:
    """Say whether an answer's parts show a step that the server ran itself, which makes its count a sum."""
    for part in map(fields, entries(parts)):
        if text_of(part.get("type") or part.get("part_kind")) in _SERVER_STEPS or part.get("execution") == "server":
            return True
    return False
