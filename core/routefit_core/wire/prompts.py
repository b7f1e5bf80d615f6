"""A request as routing sees it, whichever API or framework it belongs to."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, Protocol, cast

from attrs import evolve, field, frozen

from routefit_core.routes import Route
from routefit_core.wire.frames import SUMMARY_OPENING


class Speaker(Enum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


@frozen
class Entry:
    """The facts about one message.

    `texts` is what the speaker says, part by part. `results` has the text of each tool result, and `calls` describes
    each tool call. Some APIs send results in the user's role: the speaker is then `USER` only if there is more.
    `has_media` covers every part that is none of those, images included.
    `is_typed` is false for a message in the user's role that no person wrote, such as a summary.
    """

    speaker: Speaker
    texts: tuple[str, ...] = field(default=(), repr=False)
    results: tuple[str, ...] = field(default=(), repr=False)
    calls: tuple[str, ...] = field(default=(), repr=False)
    has_image: bool = False
    has_media: bool = False
    has_reasoning: bool = False
    is_typed: bool = True

    @property
    def is_summary(self) -> bool:
        """Whether this is a summary that routefit put in the history."""
        return self.speaker is Speaker.USER and bool(self.texts) and self.texts[0].startswith(SUMMARY_OPENING)

    @property
    def opens_turn(self) -> bool:
        """Whether this is in the user's role, and carries no tool's result."""
        return self.speaker is Speaker.USER and not self.results

    @property
    def text(self) -> str:
        """All the text that the message holds."""
        return "".join(self.texts + self.results + self.calls)


@frozen
class Settings:
    """What a request asks for besides its messages.

    `prompting` holds the settings that put text in the prompt or change the room for it, such as tools.
    `leaves_evidence` is false when no count can be tied to the request, as when the server holds part of the prompt.
    """

    prompting: Mapping[str, Any] = field(factory=dict, repr=False)
    output_tokens: int | None = None
    leaves_evidence: bool = True


class Dialect(Protocol):
    """How to read and write the messages of one request. The SDKs' APIs share a dialect, and each framework has one."""

    def entry(self, message: Any) -> Entry: ...

    def stable_forms(self, messages: Sequence[Any]) -> Sequence[Any]:
        """The messages as plain data, for digests."""

    def settings_for(self, route: Route) -> Settings:
        """The settings of the request that this route would get. A framework's model adds its own."""

    def with_prefix(self, message: Any, text: str) -> Any:
        """Copy a user's message, with text before what it says."""

    def request(self, prompt: "Prompt", route: Route) -> Any:
        """The request to send to this route."""


class Editor(Dialect, Protocol):
    """A dialect that can also write what compaction needs."""

    def new_message(self, speaker: Speaker, text: str) -> Any: ...

    def with_results(self, message: Any, change: Callable[[str], str]) -> Any:
        """Copy a message, with the text of each tool result changed."""

    def for_summary(self, *, with_tools: bool) -> Dialect:
        """The same request's dialect, less the settings that would keep the answer from being plain text."""


@frozen
class Prompt:
    """A request's messages, and the dialect that can read them.

    The messages are the host's own objects. Most steps ask only about the last few, so each is read on demand.
    `output_tokens` replaces the output that the request asked for.
    """

    dialect: Dialect = field(repr=False)
    messages: tuple[Any, ...] = field(repr=False)
    output_tokens: int | None = None

    def entry(self, position: int) -> Entry:
        return self.dialect.entry(self.messages[position])

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(map(self.dialect.entry, self.messages))

    @property
    def has_images(self) -> bool:
        return any(entry.has_image for entry in self.entries)

    @property
    def head_length(self) -> int:
        """The number of system messages at the start."""
        for position, message in enumerate(self.messages):
            if self.dialect.entry(message).speaker is not Speaker.SYSTEM:
                return position
        return len(self.messages)

    def entries_from(self, position: int) -> tuple[Entry, ...]:
        return tuple(map(self.dialect.entry, self.messages[position:]))

    def settings_for(self, route: Route) -> Settings:
        settings = self.dialect.settings_for(route)
        return evolve(settings, output_tokens=self.output_tokens) if self.output_tokens else settings

    def with_prefix(self, position: int, text: str) -> "Prompt":
        """Put text at the start of one user message. Strict chat templates allow no extra message."""
        changed = self.dialect.with_prefix(self.messages[position], text)
        return evolve(self, messages=(*self.messages[:position], changed, *self.messages[position + 1 :]))


def editor_of(prompt: Prompt) -> Editor:
    """Only a host whose dialect is an `Editor` offers compaction."""
    return cast("Editor", prompt.dialect)
