"""The requests of the SDKs' APIs: keyword arguments, without the model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput
from routefit_core.routes import Route
from routefit_core.wire.messages import message_like, message_with_prefix, message_with_results, read_entry
from routefit_core.wire.prompts import Prompt, Settings, Speaker
from routefit_core.wire.settings import for_plain_text, read_settings, with_output
from routefit_core.wire.shapes import fields

Request: TypeAlias = Mapping[str, Any]

_CONVERSATION_KEYS = ("messages", "input", "contents")


@frozen
class ApiDialect:
    """The dialect of one request. `key` is where it keeps `messages`."""

    given: Request = field(repr=False)
    key: str
    messages: tuple[Any, ...] = field(repr=False)

    entry = staticmethod(read_entry)

    def stable_forms(self, messages: Sequence[Any]) -> Sequence[Any]:
        return messages

    def settings_for(self, route: Route) -> Settings:
        return read_settings(self.given)

    def with_prefix(self, message: Any, text: str) -> Any:
        return message_with_prefix(message, text, "input_text" if self.key == "input" else "text")

    def new_message(self, speaker: Speaker, text: str) -> Any:
        example = next((one for one in self.messages if fields(one).get("role") == "user"), None)
        return message_like(example, speaker, text, has_parts=self.key == "contents")

    with_results = staticmethod(message_with_results)

    def for_summary(self, *, with_tools: bool) -> "ApiDialect":
        return evolve(self, given=for_plain_text(self.given, with_tools=with_tools))

    def request(self, prompt: Prompt, route: Route) -> Request:
        request = with_output(self.given, prompt.output_tokens) if prompt.output_tokens else self.given
        if prompt.messages is self.messages:
            return request
        is_bare = len(prompt.messages) == 1 and not isinstance(request.get(self.key), list | tuple)
        return {**request, self.key: prompt.messages[0] if is_bare else list(prompt.messages)}


def read_request(request: object, *, streaming: bool = True) -> Result[Prompt, BadInput]:
    """Find a request's messages. Responses and Gemini also take one message, or bare text, in place of a list."""
    if not isinstance(request, (dict, Mapping)):
        kind = type(request).__name__
        return Failure(BadInput(f"a request is a mapping such as {{'messages': [...]}}, not {kind}"))
    if request.get("stream") and not streaming:
        return Failure(BadInput("the request asks for a stream: use stream or astream"))
    for key in _CONVERSATION_KEYS:
        if (given := request.get(key)) is not None:
            if hasattr(given, "__next__"):
                return Failure(BadInput(f"{key!r} is an iterator, which the first route would use up: pass a list"))
            messages = tuple(given) if isinstance(given, (list, tuple)) else (given,)
            return Success(Prompt(ApiDialect(request, key, messages), messages))
    return Success(Prompt(ApiDialect(request, "messages", ()), ()))
