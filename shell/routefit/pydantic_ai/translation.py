"""pydantic-ai's models, requests and responses in the core's terms."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai.messages import (
    CachePoint,
    ModelMessage,
    ModelResponse,
    TextContent,
    TextPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, infer_model

from routefit_core import Route
from routefit_core.digests import telling_settings
from routefit_core.requests import Request

_NOT_SENT = frozenset({"timestamp", "metadata", "record_id", "origin_run_id", "provider_details"})


def route_of(model: Model | str) -> Route:
    """The route that `RouteFit` knows a model by. Use it as the key when declaring a capacity."""
    model = infer_model(model)
    return Route(model.system, model.model_name, model.base_url)


def core_request(
    messages: Sequence[ModelMessage], settings: dict[str, Any], parameters: ModelRequestParameters
) -> Request:
    """The request in the core's terms."""
    tools = (*parameters.function_tools, *parameters.output_tools)
    return {
        **telling_settings(settings),
        "instructions": [part.content for part in parameters.instruction_parts or ()],
        "tools": [(tool.name, tool.description, tool.parameters_json_schema, tool.defer_loading) for tool in tools],
        "mcp_servers": [tool.unique_id for tool in parameters.native_tools],
        "response_format": parameters.output_object and parameters.output_object.json_schema,
        # One item a part, since the framework merges neighbouring messages.
        "messages": [
            {"role": "assistant", "content": part.content} if type(part) is TextPart else core_item(part)
            for message in messages
            for part in message.parts
        ],
    }


def core_item(part: Any) -> dict[str, Any]:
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
    if part.part_kind.endswith(("system-prompt", "capability", "-delta", "-baseline")):
        sent["role"] = "system"
    return sent


def _content(content: Any) -> object:
    if isinstance(content, str) or type(content) is TextContent:
        return content if isinstance(content, str) else content.content
    is_image = content.kind == "image-url" or getattr(content, "is_image", False)
    return {"type": "image" if is_image else content.kind, "source": content}


def core_response(response: ModelResponse) -> dict[str, Any]:
    """The response in the core's terms. The framework's count includes the cache."""
    finished = response.state == "complete"  # Some streams open with an estimate.
    usage = {"prompt_tokens": response.usage.input_tokens} if finished else None
    return {"usage": usage, "content": [{"type": part.part_kind} for part in response.parts]}
