"""Read what a provider's error says."""

import errno
import re
from collections.abc import Iterable, Mapping
from functools import cache

from attrs import frozen

from routefit_core.checks import is_count
from routefit_core.wire.error_text import own_words
from routefit_core.wire.shapes import dig, entries, fields, text_of
from routefit_core.wire.wordings import OUTPUT_CAPS, WORDINGS, RefusalKind, Table

# A whole number, and not a piece of a longer one. The comma in a range such as [1,8192] does not group digits.
_NUMBER = r"(?<![\d.])(?:(?<!\d,)|(?<=\[[01],))(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\dkm]|[.,]\d)"
_SIZE_IS_NOT_THE_CAUSE = {429: RefusalKind.RATE_LIMIT} | dict.fromkeys((401, 402, 408, 504), RefusalKind.OTHER)
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTDOWN)
_PROVIDER_ERRORS = frozenset({
    "APIError", "ModelAPIError", "ModelError", "ConnectionError", "TimeoutError", "TransportError", "URLError",
    "RequestException", "ClientError", "HTTPClientError", "HTTPException", "ResponseError", "gaierror", "SSLError",
    "HTTPError",
})  # fmt: skip


@frozen
class Refusal:
    """The kind of an error. It holds no text, only the numbers that the error states beyond doubt.

    An overflow can state the prompt's size, perhaps only as a lower bound, and the limit. An output limit can state the
    most output that the route allows.
    """

    kind: RefusalKind
    status: int | None = None
    prompt_tokens: int | None = None
    limit_tokens: int | None = None
    prompt_is_lower_bound: bool = False
    output_cap_tokens: int | None = None

    @property
    def is_overflow(self) -> bool:
        return self.kind is RefusalKind.CONTEXT_OVERFLOW

    @property
    def is_unexplained(self) -> bool:
        """Whether the server turned down the request itself, and may have done so for its size."""
        is_4xx = self.status in range(400, 500) and self.status not in _SIZE_IS_NOT_THE_CAUSE
        return is_4xx and self.kind in (RefusalKind.OTHER, RefusalKind.PAYLOAD_TOO_LARGE)

    @property
    def may_be_overflow(self) -> bool:
        """Whether it is unexplained, and has a status that servers give to a request that is too long."""
        return self.is_unexplained and self.status in (400, 413, 422)

    @property
    def excess_tokens(self) -> int | None:
        """How far the prompt alone is past the limit. Negative when only the requested output made it too long."""
        return self.prompt_tokens - self.limit_tokens if self.prompt_tokens and self.limit_tokens else None


def read_refusal(status: int | None, body: object) -> Refusal:
    """Classify an error from its HTTP status and its body: JSON, text, bytes or an SDK's object.

    >>> refusal = read_refusal(400, {"error": {"message": "prompt is too long: 9,000 tokens > 8,192 maximum"}})
    >>> refusal.kind.value, refusal.prompt_tokens, refusal.limit_tokens
    ('context_overflow', 9000, 8192)
    """
    status = status if isinstance(status, int) else None
    text = own_words(body)
    kind = next((kind for kind, pattern in _rows(WORDINGS) if kind and pattern.search(text)), None)
    # Some plans allow a smaller window, and refuse more as a lack of permission.
    if status in _SIZE_IS_NOT_THE_CAUSE and not (status == 401 and kind is RefusalKind.CONTEXT_OVERFLOW):
        return Refusal(_SIZE_IS_NOT_THE_CAUSE[status], status)
    if kind is RefusalKind.CONTEXT_OVERFLOW:
        return _overflow(status, text)
    if kind is RefusalKind.OUTPUT_LIMIT:
        return Refusal(kind, status, output_cap_tokens=_output_cap_tokens(text))
    return Refusal(kind or (RefusalKind.PAYLOAD_TOO_LARGE if status == 413 else RefusalKind.OTHER), status)


def read_error(error: BaseException) -> Refusal | None:
    """Classify a provider's or a connection's exception. `None` means that it is neither, and so is a bug."""
    class_names = {base.__name__ for base in type(error).__mro__}
    if "JSONDecodeError" in class_names:
        return Refusal(RefusalKind.OTHER)  # The server sent broken JSON. The text could be anything, so it is not read.
    response = getattr(error, "response", None)
    statuses = (
        getattr(error, "status_code", None),
        getattr(response, "status_code", None),
        dig(response, "ResponseMetadata", "HTTPStatusCode"),
        getattr(error, "code", None),
    )
    status = next(filter(_is_status, statuses), None)
    known = not _PROVIDER_ERRORS.isdisjoint(class_names)
    known = known or (isinstance(error, OSError) and error.errno in _UNREACHABLE)
    if not known and (status is None or statuses[:2] == (None, None)):
        return None
    # httpx and requests keep the body on the response, and give it only once it is read.
    is_read = getattr(response, "is_stream_consumed", True)
    body = getattr(error, "body", None) or (is_read and text_of(getattr(response, "text", None)))
    return read_refusal(status, body or str(error))


def names_setting(error: BaseException, name: str) -> bool:
    """Say whether a server turned down a request with a message that names this setting."""
    refusal = read_error(error)
    return refusal is not None and refusal.is_unexplained and name in str(error)


def refusal_in(response: object) -> Refusal | None:
    """Find an error that arrived under HTTP 200, in a response or in the last of a stream's events."""
    last = fields(events[-1] if (events := entries(response)) else response)
    if (choices := entries(last.get("choices"))) and (first := fields(choices[0])).get("error"):
        last = first  # OpenRouter
    failed = (
        last.get("error")
        or last.get("type") in ("error", "response.failed")
        or last.get("object") == "error"
        or dig(last.get("base_resp"), "status_code")  # MiniMax
        or (len(last) == 1 and str(next(iter(last))).endswith("Exception"))  # Bedrock
    )
    if not failed:
        return None
    code = dig(last.get("error"), "code")
    return read_refusal(code if _is_status(code) else 200, last)


def _is_status(value: object) -> bool:
    return isinstance(value, int) and value in range(100, 600)


def _overflow(status: int | None, text: str) -> Refusal:
    stated = _stated_numbers(WORDINGS, text)
    prompt_tokens = _agreed(map(_prompt_tokens, stated))
    return Refusal(
        RefusalKind.CONTEXT_OVERFLOW,
        status,
        prompt_tokens,
        limit_tokens=_agreed(found.get("limit") for found in stated),
        prompt_is_lower_bound=prompt_tokens is not None and any("least" in found for found in stated),
    )


def _prompt_tokens(found: Mapping[str, int]) -> int | None:
    return found["total"] - found["output"] if "total" in found else found.get("prompt", found.get("least"))


def _output_cap_tokens(text: str) -> int | None:
    stated = _stated_numbers(OUTPUT_CAPS, text)
    return _agreed(found["below"] - 1 if "below" in found else found.get("cap") for found in stated)


def _stated_numbers(table: Table, text: str) -> list[dict[str, int]]:
    return [_numbers(match) for _, pattern in _rows(table) if pattern.groupindex for match in pattern.finditer(text)]


@cache
def _rows(table: Table) -> tuple[tuple[RefusalKind | None, re.Pattern[str]], ...]:
    return tuple((kind, _compile(template)) for kind, template in table)


def _compile(template: str) -> re.Pattern[str]:
    template = template.replace("~", r"(?:[^.|]|\.(?! )){0,60}?").replace("{n}", _NUMBER)
    placeholder = r"\{(prompt|least|limit|output|total|cap|below)\}"
    return re.compile(re.sub(placeholder, lambda name: f"(?P<{name[1]}_{name.start()}>{_NUMBER})", template), re.ASCII)


def _numbers(match: re.Match[str]) -> dict[str, int]:
    return {name.partition("_")[0]: int(text.replace(",", "")) for name, text in match.groupdict().items() if text}


def _agreed(numbers: Iterable[int | None]) -> int | None:
    """A wrong number is worse than none, so numbers that disagree give none."""
    distinct = set(filter(is_count, numbers))
    return distinct.pop() if len(distinct) == 1 else None
