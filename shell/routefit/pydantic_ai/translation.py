"""pydantic-ai's models, requests, responses and errors, to and from the core's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from operator import is_
from typing import Any, cast

from pydantic_ai import CachePoint, ModelMessage, ModelRequest, ModelResponse, TextContent, TextPart, UserPromptPart
from pydantic_ai.exceptions import ModelAPIError, ModelContextWindowExceededError, ModelHTTPError
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP
from pydantic_ai.settings import ModelSettings

from routefit_core import Attempt, Failed, Request, Route, hosting
from routefit_core._internal import dig, entries, fields
from routefit_core.routing import Send, Summarise

type Arguments = tuple[list[ModelMessage], ModelSettings | None, ModelRequestParameters]
"""What a model's `request` takes."""

_OWN_COUNTS = ("context_input_tokens", "initial_input_tokens")
_USUAL_OUTPUT_TOOL = "final_result"  # An earlier run may have had structured output, although this one has none.
_INSTRUCTING = ("system-prompt", "capability", "-delta", "-baseline")
_SERVER_PARTS = {"builtin-tool-call": "server_tool_use", "builtin-tool-return": "server_tool_result"}


class RouteSkipped(ModelContextWindowExceededError):
    """The conversation is too long for a model, by that model's own earlier calls or by its spoilt answer."""


class RouteUnfit(ModelAPIError):
    """A model was passed over, for a reason that calls for no compaction."""


def route_of(model: Model | str) -> Route:
    """The route that `RouteFit` knows a model by. Use it as the key when declaring a capacity."""
    model = infer_model(model)
    return Route(model.system, model.model_name, model.base_url)


def client_to_probe(model: Any) -> Any | None:
    """System text that is sent in another role comes before the probe's mark, and Ollama would drop that unseen."""
    system_role = dig(model.profile, "openai_system_prompt_role") or "system"
    return model.client if hasattr(model, "_completions_create") and system_role == "system" else None


def stored_on(message: ModelMessage) -> Mapping[str, Any]:
    """Both places in which routefit stores things on a message."""
    return {**(message.metadata or {}), **(getattr(message, "provider_details", None) or {})}


def newest_compaction(messages: Sequence[ModelMessage]) -> str:
    """The framework's own latest compaction, as text that tells it from any other. It is empty if there is none."""
    parts = [part for message in messages for part in message.parts if part.part_kind == "compaction"]
    return str(parts[-1]) if parts else ""


def history_prompt(messages: Sequence[ModelMessage]) -> hosting.Prompt:
    return hosting.read_request({"messages": _forms(messages)}).unwrap()


def plain_request(arguments: Arguments, model: Model) -> Request:
    """The request that this model would get, as plain data under the names that the APIs use."""
    messages, settings, parameters = arguments
    tools = (*parameters.function_tools, *parameters.output_tools)
    own: dict[str, Any] = {**(model.settings or {}), **(settings or {})}
    has_budget = "claude" in model.model_name and not dig(model.profile, "anthropic_supports_adaptive_thinking")
    return {
        "thinking_budget": ANTHROPIC_THINKING_BUDGET_MAP.get(own.get("thinking", False)) if has_budget else None,
        **hosting.under_api_names(own),
        "instructions": [part.content for part in parameters.instruction_parts or ()],
        "tools": [(tool.name, tool.description, tool.parameters_json_schema, tool.defer_loading) for tool in tools],
        "mcp_servers": [tool.unique_id for tool in parameters.native_tools],
        "response_format": parameters.output_object and parameters.output_object.json_schema,
        "messages": _forms(messages),
        "model_settings": own,
        hosting.ANSWER_TOOLS: [_USUAL_OUTPUT_TOOL, *(tool.name for tool in parameters.output_tools)],
    }


def arguments_for(sent: Send | Summarise, given: Arguments, prompt: hosting.Prompt) -> Arguments:
    """Build pydantic-ai's request from the core's `prompt`, which is that of `sent` or of its probe."""
    messages, settings, parameters = given
    if isinstance(sent, Summarise):
        prompt = hosting.without_thinking(prompt) if parameters.native_tools or parameters.output_object else prompt
        settings, parameters = _for_summary(prompt.given["model_settings"], parameters, is_piece=bool(sent.piece))
    if prompt.output_tokens:
        settings = {**(settings or ModelSettings()), "max_tokens": prompt.output_tokens}
    return messages_of(prompt, messages), settings, parameters


def messages_of(prompt: hosting.Prompt, given: Sequence[ModelMessage]) -> list[ModelMessage]:
    """Turn a prompt that the core made from the `given` messages back into messages. Most stay the same objects."""
    forms = prompt.given["messages"]
    old_parts = [*message.parts for message in given]
    parts = [
        old_parts[at] if at is not None and form is forms[at] else _part(form, at, old_parts)
        for at, form in prompt.lines
    ]
    if prompt.origins is not None:
        return _regrouped(parts, prompt.origins, given)
    remaining = iter(parts)  # They are one for one with the old parts.
    return [_with_parts(message, list(islice(remaining, len(message.parts)))) for message in given]


def _regrouped(
    parts: Sequence[Any], origins: Sequence[int | None], given: Sequence[ModelMessage]
) -> list[ModelMessage]:
    """Neighbouring parts that come from one message make one again. A part of routefit's own gets a new message."""
    owners = [message for message in given for _ in message.parts]
    groups: list[tuple[ModelMessage, list[Any]]] = []
    for origin, part in zip(origins, parts, strict=True):
        if origin is None:
            groups.append((ModelResponse([]) if part.part_kind == "text" else ModelRequest([]), [part]))
        elif groups and groups[-1][0] is owners[origin]:
            groups[-1][1].append(part)
        else:
            groups.append((owners[origin], [part]))
    return [_with_parts(message, own_parts) for message, own_parts in groups]


def _for_summary(
    settings: Mapping[str, Any], parameters: ModelRequestParameters, *, is_piece: bool
) -> tuple[ModelSettings, ModelRequestParameters]:
    """Keep the same tools, for the cache, but force no call and offer none that the server would run."""
    plain = {name: _plain_value(name, value, is_piece=is_piece) for name, value in settings.items()}
    if plain.get("tool_choice") not in (None, "auto", "none"):
        plain["tool_choice"] = "none"
    if is_piece:
        return cast("ModelSettings", plain), ModelRequestParameters(instruction_parts=[], thinking=parameters.thinking)
    searches = [tool for tool in parameters.native_tools if tool.kind == "tool_search"]  # Deferred tools need it.
    as_text = replace(
        parameters, native_tools=searches, output_object=None, allow_text_output=True, allow_image_output=False
    )
    as_text.output_mode = "tool" if parameters.output_tools else "text"
    return cast("ModelSettings", plain), as_text


def _plain_value(name: str, value: object, *, is_piece: bool) -> object:
    """A setting that must go is emptied. If it were only left out, the model's own would take its place."""
    for key in (name, name.partition("_")[2]):  # It may have the provider's name in front.
        if key not in (kept := hosting.plain_settings({key: value}, is_piece=is_piece, can_ban=False)):
            return [] if entries(value) and key != "tool_choice" else None
        value = kept[key]
    return value


def _with_parts(message: Any, parts: list[Any]) -> Any:
    is_same = len(parts) == len(message.parts) and all(map(is_, parts, message.parts, strict=True))
    return message if is_same else replace(message, parts=parts)


def _forms(messages: Sequence[ModelMessage]) -> list[dict[str, Any]]:
    """The framework merges neighbouring messages, so each part counts as a message."""
    return [_form(part) for message in messages for part in message.parts]


def _form(part: Any) -> dict[str, Any]:
    kind = part.part_kind
    content = getattr(part, "content", None)
    if kind == "text":
        return _text_form(part)
    if kind == "user-prompt":
        return _user_form(part)
    if kind == "tool-call":
        call = {"name": part.tool_name, "args": part.args}
        return {"role": "assistant", "tool_calls": [call], "id": part.tool_call_id}
    if kind == "tool-return":
        text = content if isinstance(content, str) else part.model_response_str()
        return {"role": "tool", "content": text, "id": part.tool_call_id}
    if kind.startswith("retry"):
        return {"role": "tool", "content": str(content)}
    if kind.endswith(_INSTRUCTING):
        return {"role": "system", "content": content if kind == "system-prompt" else ""}
    if kind == "compaction" and not part.provider_name:  # A plain summary, and no provider's own state
        return {"role": "user", "content": content, "checkpoint": True}
    if kind == "thinking":
        signature = part.signature if part.provider_name in ("anthropic", "bedrock") else None
        return {"role": "assistant", "content": [{"type": kind, "thinking": content, "signature": signature}]}
    return {"role": "assistant", "content": [{"type": _SERVER_PARTS.get(kind, kind)}]}


def _text_form(part: TextPart) -> dict[str, Any]:
    if part.provider_details and part.provider_details.get("citations"):
        return {"role": "assistant", "content": [{"type": "text", "text": part.content, "citations": True}]}
    return {"role": "assistant", "content": part.content}


def _user_form(part: UserPromptPart) -> dict[str, Any]:
    if isinstance(part.content, str):
        return {"role": "user", "content": part.content}
    form = {"role": "user", "content": list(map(_block, part.content))}
    # Capabilities add data in the user's role, and name its origin.
    is_data = any(isinstance(one, TextContent) and dig(one.metadata, "origin") for one in part.content)
    return form | {"checkpoint": True} if is_data else form


def _block(item: Any) -> object:
    """One item of a user's content. The core passes over an `id` and a `cachePoint`, which bring the item back."""
    if isinstance(item, TextContent):
        return {"type": "text", "text": item.content, "id": item}
    if isinstance(item, str | CachePoint):
        return item if isinstance(item, str) else {"cachePoint": item}
    is_image = item.kind == "image-url" or getattr(item, "is_image", False)
    return {"type": "image" if is_image else item.kind, "source": item}


def _user_content(form: Mapping[str, Any]) -> Any:
    def item(block: Any) -> Any:
        if isinstance(block, str):
            return block
        if "id" in block:
            return replace(block["id"], content=block["text"])
        return block.get("source") or block.get("cachePoint") or block["text"]

    return form["content"] if isinstance(form["content"], str) else list(map(item, form["content"]))


def _part(form: Mapping[str, Any], origin: int | None, parts: Sequence[Any]) -> Any:
    if form["role"] == "assistant":
        return TextPart(form["content"]) if origin is None else _without_citations(parts[origin])
    if origin is None:
        return UserPromptPart(_user_content(form))
    part = parts[origin]
    files = getattr(part, "files", None)
    return replace(part, content=[form["content"], *files] if files else _user_content(form))


def _without_citations(part: Any) -> Any:
    """That is the only change that the core makes to a part of an answer."""
    details = {name: held for name, held in (part.provider_details or {}).items() if name != "citations"}
    return replace(part, provider_details=details or None)


def read_answer(response: ModelResponse, is_sum: bool = False) -> hosting.Answer:
    """The framework's count includes the cache. It marks a count that is not the request's own in its metadata."""
    usage = response.usage
    marks = fields(dig(response.metadata, "__pydantic_ai__"))
    is_sum = is_sum or hosting.ran_on_server(response.parts) or bool(usage.details.get("tool_use_prompt_tokens"))
    is_sum = is_sum or any(marks.get(name, usage.input_tokens) != usage.input_tokens for name in _OWN_COUNTS)
    if response.state != "complete":  # Streams open with estimates.
        return hosting.Answer()
    reasons = {
        "finish_reason": response.finish_reason,
        "stop_reason": dig(response.provider_details, "finish_reason"),
    }
    prompt_tokens = None if is_sum else hosting.with_cached(usage.input_tokens, usage.cache_read_tokens) or None
    said = hosting.joined([hosting.read_entry(_form(part)) for part in response.parts])
    return hosting.Answer(
        prompt_tokens=prompt_tokens, output_tokens=usage.output_tokens, stop=hosting.stop_in(reasons), said=said
    )


def error_for(attempt: Attempt, model_name: str) -> Exception:
    """A model's own error where it has one. Whatever compaction can cure is the framework's overflow error."""
    if not (isinstance(attempt, Failed) and isinstance(error := attempt.error, Exception)):
        return (RouteSkipped if attempt.needs_compaction else RouteUnfit)(model_name, hosting.explain(attempt))
    if not attempt.needs_compaction or isinstance(error, ModelContextWindowExceededError):
        return error
    overflow: Exception
    if isinstance(error, ModelHTTPError):
        same: dict[str, Any] = {"status_code": error.status_code, "body": error.body, "headers": error.headers}
        overflow = ModelHTTPError.for_category(ModelContextWindowExceededError, model_name=model_name, **same)
    elif isinstance(error, ModelAPIError):
        overflow = ModelContextWindowExceededError(model_name, error.message, body=error.body)
    else:
        return error
    overflow.__cause__ = error
    return overflow
