"""A request as routing sees it: the keyword arguments of some API, without the model."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput
from routefit_core.wire.editing import with_text
from routefit_core.wire.messages import Entry, Speaker, read_entry
from routefit_core.wire.settings import Settings, read_settings, with_output

Request: TypeAlias = Mapping[str, Any]
Line: TypeAlias = tuple[int | None, Any]
"""A message, after the position in the host's history that it comes from. A message of routefit's own has none."""

_CONVERSATION_KEYS = ("messages", "input", "contents")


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

    def with_lines(self, lines: Iterable[Line]) -> "Prompt":
        origins, messages = zip(*lines, strict=True)
        return evolve(self, messages=messages, origins=origins)

    def with_output(self, tokens: int) -> "Prompt":
        return evolve(self, settings=evolve(self.settings, output_tokens=tokens), output_tokens=tokens)

    def with_prefix(self, position: int, text: str) -> "Prompt":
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
            return Success(Prompt(dict(request), key, messages, read_settings(request)))
    return Success(Prompt(dict(request), "messages", (), read_settings(request)))
