"""What routing needs to know about a request's shape, and the one change that it makes to one."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, TypeAlias

from routefit_core.block import OPENING
from routefit_core.counts import is_count
from routefit_core.errors import BadInput
from routefit_core.mentions import Mention, find_mentions
from routefit_core.shapes import entries, fields, text_of

Request: TypeAlias = Mapping[str, Any]

OUTPUT_KEYS = frozenset({
    "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict",
    "maxOutputTokens", "maxTokens",
})  # fmt: skip
_OUTPUT_HOLDERS = ("config", "generation_config", "generationConfig", "inferenceConfig", "options")
_CONVERSATION_KEYS = ("messages", "input", "contents")
_INSTRUCTING = ("system", "developer")
_TOOL_RESULTS = ("toolResult", "functionResponse", "function_response")
_INLINE_MEDIA = ("inline_data", "inlineData", "file_data", "fileData")


def request_problem(request: object, *, streaming: bool) -> BadInput | None:
    """Say why this can't be routed, if so."""
    if not isinstance(request, (dict, Mapping)):
        return BadInput(f"a request is a mapping such as {{'messages': [...]}}, not {type(request).__name__}")
    if request.get("stream") and not streaming:
        return BadInput("the request asks for a stream: use stream or astream")
    if (key := conversation_key(request)) and hasattr(request[key], "__next__"):
        return BadInput(f"{key!r} is an iterator, which the first route would use up: pass a list")
    return None


def conversation_key(request: Request) -> str | None:
    for key in _CONVERSATION_KEYS:
        if request.get(key) is not None:
            return key
    return None


def items_of(request: Request) -> Sequence[Any]:
    """The request's messages. Responses and Gemini also take one message, or bare text, in place of a list."""
    key = conversation_key(request)
    if key is None:
        return ()
    return held if isinstance(held := request[key], (list, tuple)) else [held]


def output_tokens(request: Request) -> int | None:
    """The output room that a request asks for, if it names any."""
    holders = [request, *(fields(request.get(name)) for name in _OUTPUT_HOLDERS)]
    asked = [holder[key] for holder in holders for key in OUTPUT_KEYS.intersection(holder)]
    return min(filter(is_count, asked), default=None)


def role_of(item: object) -> str:
    if isinstance(item, str):
        return "user"
    record = fields(item)
    return text_of(record.get("role")) or ("user" if "parts" in record else "")


def _parts(item: object) -> Sequence[Any]:
    held = item if isinstance(item, str) else fields(item).get("content") or fields(item).get("parts")
    return [held] if isinstance(held, str) else entries(held)


def _is_tool_result(part: object) -> bool:
    record = fields(part)
    return bool(record) and (record.get("type") == "tool_result" or any(map(record.get, _TOOL_RESULTS)))


def is_user_turn(item: object) -> bool:
    """Say whether the user speaks in this item. Anthropic, Gemini and Bedrock send tool results in the user's role."""
    return role_of(item) == "user" and not all(map(_is_tool_result, _parts(item)))


def is_mid_turn(items: Sequence[Any]) -> bool:
    """Say whether the assistant has spoken since the user's last turn."""
    for item in reversed(items):
        if (role := role_of(item)) not in _INSTRUCTING:
            return role != "user" or any(map(_is_tool_result, _parts(item)))
    return False


def has_images(request: Request) -> bool:
    """Look only where APIs put images. A tool's own data may use the same words."""
    for item in items_of(request):
        parts = list(_parts(item) if role_of(item) else entries(fields(item).get("output")))
        parts += [inner for part in parts if _is_tool_result(part) for inner in _parts(part)]
        if fields(item).get("images") or any(map(_is_image, parts)):
            return True
    return False


def _is_image(part: object) -> bool:
    record = fields(part)
    media = [fields(record.get(name)) for name in _INLINE_MEDIA]
    return (
        record.get("type") in ("image", "image_url", "input_image")
        or "source" in fields(record.get("image"))
        or any(text_of(one.get("mime_type") or one.get("mimeType")).startswith("image/") for one in media)
    )


def _texts(item: object) -> list[str]:
    return [part if isinstance(part, str) else text_of(fields(part).get("text")) for part in _parts(item)]


def _has_block(item: object) -> bool:
    return any(text.startswith(OPENING) for text in _texts(item))


def _entering(items: Sequence[Any]) -> Iterator[int]:
    """The positions of the user's messages that no model has answered, newest first. A prefill may follow them."""
    last = len(items) - 1
    for index in range(last, -1, -1):
        role = role_of(items[index])
        if is_user_turn(items[index]) and not fields(items[index]).get("checkpoint"):
            yield index
        elif role not in _INSTRUCTING and not (index == last and role in ("assistant", "model")):
            return


def _typed(items: Sequence[Any]) -> list[tuple[int, list[Mention]]]:
    """Each entering message that no block answers yet, with its mentions, oldest first."""
    unanswered = sorted(takewhile(lambda index: not _has_block(items[index]), _entering(items)))
    return [(index, [one for text in _texts(items[index]) for one in find_mentions(text)]) for index in unanswered]


def entering_mentions(request: Request) -> list[Mention]:
    """The mentions that the user typed in the entering turn."""
    return [mention for _, mentions in _typed(items_of(request)) for mention in mentions]


def entering_index(request: Request) -> int | None:
    """Where a block goes: the last entering message that cites, or else the last. Hosts add reminders after it."""
    typed = _typed(items_of(request))
    return max([index for index, mentions in typed if mentions] or [index for index, _ in typed], default=None)


def with_block(request: Request, index: int, block: str) -> Request:
    """Copy a request, with a block at the start of one user message. Strict templates allow no extra message."""
    key, items = conversation_key(request) or "messages", list(items_of(request))
    if isinstance(items[index], str):
        items[index] = content_with_block(items[index], block)
    else:
        record = {name: value for name, value in fields(items[index]).items() if value is not None}
        name = "content" if record.get("content") else "parts"
        items[index] = record | {
            name: content_with_block(record[name], block, "input_text" if key == "input" else "text")
        }
    return {**request, key: items if isinstance(request[key], list | tuple) else items[0]}


def content_with_block(content: str | Sequence[Any], block: str, text_type: str = "text") -> str | list[Any]:
    """Put a block before what the user said, in the form of its neighbour. Tool results must stay first."""
    if isinstance(content, str):
        return f"{block}\n\n{content}"
    at = next(at for at, part in enumerate(content) if not _is_tool_result(part))
    typed = {"type": text_type} if fields(content[at]).get("type") else {}
    return [*content[:at], block if isinstance(content[at], str) else typed | {"text": block}, *content[at:]]
