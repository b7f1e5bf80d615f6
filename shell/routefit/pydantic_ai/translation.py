"""pydantic-ai's models, requests and responses in the core's terms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from operator import is_
from typing import Any

from attrs import field, frozen
from pydantic_ai.messages import CachePoint, ModelMessage, ModelResponse, TextContent, TextPart, UserPromptPart
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings

from routefit_core import Route
from routefit_core.wire.messages import describe_call
from routefit_core.wire.prompts import Entry, Prompt, Settings, Speaker
from routefit_core.wire.replies import Answer, joined, stop_in
from routefit_core.wire.settings import read_settings, under_api_names
from routefit_core.wire.shapes import dig, fields
from routefit_core.wire.usage import ran_on_server

_OWN_COUNTS = ("context_input_tokens", "initial_input_tokens")
_INSTRUCTING = ("system-prompt", "capability", "-delta", "-baseline")
_NOT_SENT = frozenset({"timestamp", "metadata", "record_id", "origin_run_id", "provider_details"})


def route_of(model: Model | str) -> Route:
    """The route that `RouteFit` knows a model by. Use it as the key when declaring a capacity."""
    model = infer_model(model)
    return Route(model.system, model.model_name, model.base_url)


@frozen
class PartsDialect:
    """The dialect of one request. The framework merges neighbouring messages, so each part counts as a message."""

    given: Sequence[ModelMessage]
    model_settings: ModelSettings | None = None
    settings: Settings = field(factory=Settings)

    def prompt(self) -> Prompt:
        return Prompt(self, tuple([part for message in self.given for part in message.parts]))

    def entry(self, message: Any) -> Entry:
        return read_part(message)

    def stable_forms(self, messages: Sequence[Any]) -> Sequence[Any]:
        return [_stable_form(part) for part in messages]

    def settings_for(self, route: Route) -> Settings:
        return self.settings

    def with_prefix(self, message: Any, text: str) -> Any:
        said = message.content
        return replace(message, content=f"{text}\n\n{said}" if isinstance(said, str) else [text, *said])

    def with_texts(self, message: Any, change: Callable[[str], str]) -> Any:
        said = message.content
        if isinstance(said, str):
            return replace(message, content=change(said))
        changed = (change(item) if isinstance(item, str) else item for item in said)
        return replace(message, content=[item for item in changed if item != ""])

    def request(self, prompt: Prompt, route: Route) -> tuple[list[ModelMessage], ModelSettings | None]:
        settings = self.model_settings
        if prompt.output_tokens:
            settings = {**(settings or ModelSettings()), "max_tokens": prompt.output_tokens}
        return self.messages(prompt), settings

    def messages(self, prompt: Prompt) -> list[ModelMessage]:
        """Put the parts back in their messages. A message whose parts are unchanged stays the same object."""
        parts, messages = iter(prompt.messages), []
        message: Any
        for message in self.given:
            own = list(islice(parts, len(message.parts)))
            messages.append(message if all(map(is_, own, message.parts)) else replace(message, parts=own))
        return messages


def edited(messages: Sequence[ModelMessage], prompt: Prompt) -> list[ModelMessage]:
    """The messages that `history_prompt` read, with the changes that were made to its prompt."""
    return PartsDialect(messages).messages(prompt)


def history_prompt(messages: Sequence[ModelMessage]) -> Prompt:
    return PartsDialect(messages).prompt()


def request_settings(settings: dict[str, Any], parameters: ModelRequestParameters) -> Settings:
    tools = (*parameters.function_tools, *parameters.output_tools)
    return read_settings({
        **under_api_names(settings),
        "instructions": [part.content for part in parameters.instruction_parts or ()],
        "tools": [(tool.name, tool.description, tool.parameters_json_schema, tool.defer_loading) for tool in tools],
        "mcp_servers": [tool.unique_id for tool in parameters.native_tools],
        "response_format": parameters.output_object and parameters.output_object.json_schema,
    })  # fmt: skip


def read_part(part: Any) -> Entry:
    kind, content = part.part_kind, getattr(part, "content", None)
    texts = (content,) if isinstance(content, str) else ()
    if kind == "user-prompt":
        items = texts or content or ()
        said = tuple(
            one if isinstance(one, str) else one.content for one in items if isinstance(one, str | TextContent)
        )
        has_media = not all(isinstance(one, str | TextContent | CachePoint) for one in items)
        # Capabilities add data in the user's role, and name its origin.
        is_typed = not any(dig(one, "metadata", "origin") for one in items if isinstance(one, TextContent))
        return Entry(Speaker.USER, said, has_image=any(map(_is_image, items)), has_media=has_media, is_typed=is_typed)
    if kind == "compaction":
        return Entry(Speaker.USER, texts, is_typed=False)
    if kind.endswith(_INSTRUCTING):
        return Entry(Speaker.SYSTEM, texts if kind == "system-prompt" else ())
    if kind.startswith("retry") or (kind.endswith("-return") and not kind.startswith("builtin")):
        return Entry(Speaker.TOOL, results=texts or (part.model_response_str() if kind == "tool-return" else "",))
    calls = (describe_call(part),) if kind.endswith("-call") else ()
    return Entry(
        Speaker.ASSISTANT,
        texts if kind == "text" else (),
        calls=calls,
        has_media=kind == "file",
        has_reasoning=kind == "thinking",
    )


def _is_image(content: Any) -> bool:
    return getattr(content, "kind", None) == "image-url" or getattr(content, "is_image", False)


def _stable_form(part: Any) -> dict[str, Any]:
    if type(part) is TextPart:
        return {"role": "assistant", "content": part.content}
    if part.part_kind == "compaction" and not part.provider_name:  # A plain summary, and no provider's own state
        return {"role": "user", "content": part.content}
    if isinstance(part, UserPromptPart):
        said = part.content
        return {
            "role": "user",
            "content": said
            if isinstance(said, str)
            else [_content(one) for one in said if not isinstance(one, CachePoint)],
        }
    sent = {name: value for name, value in vars(part).items() if value is not None and name not in _NOT_SENT}
    sent["type"] = part.part_kind
    if part.part_kind.endswith(_INSTRUCTING):
        sent["role"] = "system"
    return sent


def _content(content: Any) -> object:
    if isinstance(content, str) or type(content) is TextContent:
        return content if isinstance(content, str) else content.content
    return {"type": "image" if _is_image(content) else content.kind, "source": content}


def read_answer(response: ModelResponse, is_sum: bool = False) -> Answer:
    """The framework's count includes the cache. It marks a count that is not the request's own in its metadata."""
    usage, marks = response.usage, fields(dig(response.metadata, "__pydantic_ai__"))
    is_sum = is_sum or ran_on_server(response.parts) or bool(usage.details.get("tool_use_prompt_tokens"))
    is_sum = is_sum or any(marks.get(name, usage.input_tokens) != usage.input_tokens for name in _OWN_COUNTS)
    if response.state != "complete":  # Streams open with estimates.
        return Answer()
    stop = stop_in(
        {"finish_reason": response.finish_reason, "stop_reason": dig(response.provider_details, "finish_reason")}
    )
    said = joined([read_part(part) for part in response.parts])
    return Answer(None if is_sum else usage.input_tokens or None, usage.output_tokens, stop, said)
