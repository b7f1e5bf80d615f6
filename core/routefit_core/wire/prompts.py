"""A request in any API's shape, read as one record, and the measures of its text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, is_count
from routefit_core.wire.content import Content, content_of
from routefit_core.wire.editing import with_text
from routefit_core.wire.frames import without_reasoning
from routefit_core.wire.messages import Entry, Speaker, read_entry, read_parts
from routefit_core.wire.shapes import Record, dig, entries, fields

type Request = Record
type Line = tuple[int | None, Any]
"""A message, after the position in the host's history that it comes from. A message of routefit's own has none."""

PROSE_BYTES_PER_TOKEN = 4
MOST_BYTES_PER_TOKEN = 6  # Over a whole prompt, no tokenizer makes longer tokens.
OUTPUT_KEYS = frozenset({
    "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict",
    "maxOutputTokens", "maxTokens",
})  # fmt: skip
OUTPUT_HOLDERS = frozenset({"config", "generation_config", "generationConfig", "inferenceConfig", "options"})
# Besides the messages, these settings put text in the prompt or change the room for it.
_PROMPTING = frozenset({
    "system", "instructions", "system_instruction", "systemInstruction", "tools", "functions", "tool_choice",
    "function_call", "tool_config", "toolConfig", "mcp_servers", "documents", "response_format", "text", "format",
    "output_config", "output_format", "thinking", "think", "reasoning", "reasoning_effort", "chat_template_kwargs",
    "config", "options", "extra_body", "betas", "num_ctx",
})  # fmt: skip
# With these the server adds to the prompt, or takes from it, out of our sight.
STATEFUL = frozenset({
    "previous_response_id", "previous_message_id", "conversation", "prompt", "context", "context_management",
    "cached_content", "cachedContent", "truncation", "truncate", "truncate_prompt_tokens", "transforms", "plugins",
    "conversation_id", "web_search_options", "search_parameters", "enable_search", "thread",
})  # fmt: skip
_COMMON_WORDS = ("prompt", "context", "config", "options", "text", "format", "tools")
_THINKING_BUDGETS = (
    ("thinking", "budget_tokens"),
    ("reasoning", "max_tokens"),
    ("extra_body", "thinking", "budget_tokens"),
    ("extra_body", "reasoning", "max_tokens"),
    ("thinking_budget",),
    ("thinking_config", "thinking_budget"),
    ("config", "thinking_config", "thinking_budget"),
    ("generationConfig", "thinkingConfig", "thinkingBudget"),
    ("additionalModelRequestFields", "thinking", "budget_tokens"),
    ("additional_model_request_fields", "thinking", "budget_tokens"),
    ("additional_model_requests_fields", "thinking", "budget_tokens"),
)
_RELEVANT = _PROMPTING | STATEFUL | OUTPUT_KEYS | OUTPUT_HOLDERS | {"extra_headers"}
_RELEVANT |= {path[0] for path in _THINKING_BUDGETS}
_CONVERSATION_KEYS = ("messages", "input", "contents")
_HAN = "\u3400-\u9fff"
_MARKS = r"!-/:-@\[-`{-~"
# A fragment is up to three Chinese characters, a word, or a run of punctuation that can't join the word after it.
_FRAGMENT = re.compile(rf"[{_HAN}]{{1,3}}|[^\s{_MARKS}{_HAN}]+(?:'[a-z]+)?|(?<![{_MARKS}])[{_MARKS}]++(?![^\s\d])")
_TOKENS_PER_FRAGMENT = Fraction(9, 10)  # The best tokenizers join a few fragments.
_SYSTEM_SETTINGS = ("system", "instructions")


@frozen
class Settings:
    """What a request asks for besides its messages.

    `prompting` holds the settings that put text in the prompt or change the room for it, such as tools.
    `leaves_evidence` is false when no count can be tied to the request, as when the server holds part of the prompt.
    `thinking_tokens` is a budget that is paid out of the output, which must be larger.
    `window_tokens` is the window that the request itself asks Ollama for.
    """

    prompting: Record = field(factory=dict, repr=False)
    output_tokens: int | None = None
    leaves_evidence: bool = True
    thinking_tokens: int = field(default=0, repr=False)
    window_tokens: int | None = field(default=None, repr=False)


_NONE_SET = Settings()


@frozen
class Prompt:
    """A request's messages, and its `given` keyword arguments, which keep them under `key`.

    Most steps ask only about the last few messages, so each is read on demand. If they are not the host's history one
    for one, `origins` has the position that each comes from. `output_tokens` replaces the output that was asked for.
    """

    given: Request = field(repr=False)
    key: str
    messages: tuple[Any, ...] = field(repr=False)
    settings: Settings
    origins: tuple[int | None, ...] | None = field(default=None, repr=False)
    output_tokens: int | None = None

    def entry(self, position: int) -> Entry:
        return read_entry(self.messages[position])

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return self.entries_from(0)

    def entries_from(self, position: int) -> tuple[Entry, ...]:
        return tuple(map(read_entry, self.messages[position:]))

    @property
    def has_images(self) -> bool:
        return any(entry.has_image for entry in self.entries)

    @cached_property
    def head_length(self) -> int:
        """The number of system messages at the start."""
        for position, message in enumerate(self.messages):
            if read_entry(message).speaker is not Speaker.SYSTEM:
                return position
        return len(self.messages)

    @cached_property
    def content(self) -> Content:
        """What the messages after the head say. A summary counts and digests these."""
        return content_of(self.messages, self.head_length)

    @cached_property
    def said(self) -> tuple[Entry, ...]:
        """The messages of `content`, read."""
        return tuple(self.entries[position] for position in self.content.positions)

    def position_after(self, length: int) -> int:
        """Where the history goes on after this many messages of `content`."""
        return self.content.positions[length - 1] + 1 if length else self.head_length

    @property
    def lines(self) -> list[Line]:
        return list(zip(self.origins or range(len(self.messages)), self.messages, strict=True))

    @property
    def request(self) -> dict[str, Any]:
        """The keyword arguments to send, in a new dict and with a new list of messages."""
        request = with_output(self.given, self.output_tokens) if self.output_tokens else dict(self.given)
        if (given := request.get(self.key)) is not None:
            is_bare = len(self.messages) == 1 and not isinstance(given, list | tuple)
            request[self.key] = self.messages[0] if is_bare else list(self.messages)
        return request

    @property
    def as_list(self) -> list[Any]:
        """The messages as a list to go on from. In a list, Responses takes no bare text."""
        is_bare = self.key == "input" and isinstance(self.given["input"], str)
        return [{"role": "user", "content": self.messages[0]}] if is_bare else list(self.messages)

    def with_lines(self, lines: Iterable[Line]) -> Prompt:
        origins, messages = zip(*lines, strict=True)
        return evolve(self, messages=messages, origins=origins)

    def with_output(self, tokens: int) -> Prompt:
        return evolve(self, settings=evolve(self.settings, output_tokens=tokens), output_tokens=tokens)

    def with_prefix(self, position: int, text: str) -> Prompt:
        """Put text at the start of one user message. Strict chat templates allow no extra message."""
        changed = with_text(self.messages[position], text, self.key)
        return evolve(self, messages=(*self.messages[:position], changed, *self.messages[position + 1 :]))


def read_request(request: object) -> Result[Prompt, BadInput]:
    """Find a request's messages. Responses and Gemini also take one message, or bare text, in place of a list."""
    if not isinstance(request, (dict, Mapping)):
        kind = type(request).__name__
        return Failure(BadInput(f"a request is a mapping such as {{'messages': [...]}}, not {kind}"))
    for key in _CONVERSATION_KEYS:
        if (given := request.get(key)) is not None:
            if hasattr(given, "__next__"):
                return Failure(BadInput(f"{key!r} is an iterator, which the first route would use up: pass a list"))
            messages = tuple(given) if isinstance(given, (list, tuple)) else (given,)
            return Success(Prompt(given=dict(request), key=key, messages=messages, settings=read_settings(request)))
    return Success(Prompt(given=dict(request), key="messages", messages=(), settings=read_settings(request)))


def read_settings(request: Record) -> Settings:
    """Read a request's keyword arguments.

    >>> read_settings({"max_tokens": 9, "previous_response_id": "r", "temperature": 1})
    Settings(output_tokens=9, leaves_evidence=False)
    """
    if _RELEVANT.isdisjoint(request):
        return _NONE_SET
    prompting = {key: request[key] for key in _PROMPTING.intersection(request) if request[key]}
    if beta := dig(request.get("extra_headers"), "anthropic-beta"):  # It can widen the window.
        prompting["beta"] = beta
    holders = [request, *(fields(request[name]) for name in OUTPUT_HOLDERS.intersection(request))]
    asked = [holder[key] for holder in holders for key in OUTPUT_KEYS.intersection(holder)]
    # No output at all only warms a cache.
    amounts = [tokens for tokens in asked if is_count(tokens) or (type(tokens) is int and not tokens)]
    budgets = [tokens for path in _THINKING_BUDGETS if path[0] in request and is_count(tokens := dig(request, *path))]
    window_tokens = next(filter(is_count, (dig(request, "options", "num_ctx"), request.get("num_ctx"))), None)
    return Settings(
        prompting=prompting,
        output_tokens=min(amounts, default=None),
        leaves_evidence=not _is_stateful(request),
        thinking_tokens=max(budgets, default=0),
        window_tokens=window_tokens,
    )


def with_output(request: Record, tokens: int) -> dict[str, Any]:
    """Copy a request, with this much output wherever it asks for some.

    >>> with_output({"max_tokens": 900, "options": {"num_predict": 900}}, 50)
    {'max_tokens': 50, 'options': {'num_predict': 50}}
    """

    def changes(holder: Record) -> dict[str, Any]:
        return {key: tokens for key in OUTPUT_KEYS.intersection(holder) if is_count(holder[key])}

    holders = {name: fields(request[name]) for name in OUTPUT_HOLDERS.intersection(request)}
    inner = {name: {**holder, **changes(holder)} for name, holder in holders.items() if changes(holder)}
    return {**request, **changes(request), **inner}


def under_api_names(settings: Record) -> dict[str, Any]:
    """Pick from a framework's settings those that `read_settings` knows, and drop the provider's prefix from each.

    >>> under_api_names({"openai_truncation": "auto", "seed": 1})
    {'truncation': 'auto'}
    """
    picked = {}
    for name, value in settings.items():
        if value is not None:
            key = name if name in _RELEVANT else name.partition("_")[2]
            if key in _RELEVANT and (key == name or key not in _COMMON_WORDS):
                picked[key] = value
    return picked


def _is_stateful(request: Record) -> bool:
    for settings in (request, fields(request.get("extra_body")), fields(request.get("config"))):
        for key in STATEFUL.intersection(settings):
            value = settings[key]
            if key == "plugins":
                value = any(dig(plugin, "id") in ("context-compression", "web") for plugin in entries(value))
            if (value and value != "disabled") or (key == "web_search_options" and value == {}):
                return True
    return False


def utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def text_bytes(said: Sequence[Entry]) -> int:
    return sum([utf8_bytes(entry.text) for entry in said])


def system_entries(settings: Settings) -> list[Entry]:
    """The system text that some APIs take as a setting."""
    given = [settings.prompting[name] for name in _SYSTEM_SETTINGS if name in settings.prompting]
    return [read_parts(Speaker.SYSTEM, entries(text) or [text]) for text in given]


def fewest_tokens(said: Sequence[Entry]) -> int:
    """Nine tokens for every ten fragments of the text that no server may drop.

    >>> fewest_tokens([Entry(Speaker.USER, ("One, two, three, four, five! " + "-" * 999,))])
    9
    """
    fragments = 0
    user_speaks_next = False
    for entry in reversed(said):
        texts = entry.texts + entry.results
        if entry.speaker is Speaker.ASSISTANT:
            # Templates drop reasoning, and some drop what was said beside a tool call.
            texts = tuple(without_reasoning(text) for text in texts) if user_speaks_next else ()
        elif entry.speaker is not Speaker.SYSTEM:
            user_speaks_next = not entry.results
        fragments += sum(len(_FRAGMENT.findall(text)) for text in texts)
    return int(fragments * _TOKENS_PER_FRAGMENT)
