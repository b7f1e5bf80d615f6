"""Read what a provider's error says, in the provider's own words.

An error's message can hold two kinds of foreign text. A gateway wraps the error of the server behind it, which must be
read. A server repeats the part of the request that it dislikes, which must not be: users can write about overflows too.
"""

import errno
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from attrs import frozen

from routefit_core.errors import as_number, is_count
from routefit_core.wire.shapes import dig, entries, fields, text_of
from routefit_core.wire.wordings import OUTPUT_CAPS, WORDINGS, RefusalKind

# A whole number, and not a piece of a longer one. The comma in a range such as [1,8192] does not group digits.
_NUMBER = r"(?<![\d.])(?:(?<!\d,)|(?<=\[[01],))(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\dkm]|[.,]\d)"
_SIZE_IS_NOT_THE_CAUSE = {429: RefusalKind.RATE_LIMIT} | dict.fromkeys((401, 402, 408, 504), RefusalKind.OTHER)
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTDOWN)
_PROVIDER_ERRORS = frozenset({
    "APIError", "ModelAPIError", "ModelError", "ConnectionError", "TimeoutError", "TransportError", "URLError",
    "RequestException", "ClientError", "HTTPClientError", "HTTPException", "ResponseError", "gaierror", "SSLError",
    "HTTPError",
})  # fmt: skip
MAX_BODY_CHARS = 65_536
_MAX_BODY_PARTS = 1_000
_MAX_WRAPPINGS = 8  # Each wrapping is scanned once more, so this bound keeps the time linear.
_LEAD_IN_CHARS = 48

# The fields in which providers speak. Any other field can echo the request.
_SPOKEN = (
    "message", "Message", "msg", "error", "Error", "errors", "detail", "details", "code", "Code", "type", "error_type",
    "status", "reason", "metadata", "raw", "response", "body", "errorMessage", "error_message", "error_msg", "title",
    "base_resp", "status_msg", "innererror", "validationException", "throttlingException", "modelStreamErrorException",
    "data", "cause", "err_msg", "errorMsg", "error_code", "errorCode", "originalMessage", "responseBody",
    "upstream_error",
)  # fmt: skip
_COUNTED = ("n_prompt_tokens", "n_ctx")
_REQUEST_FIELDS = frozenset({"role", "arguments", "tool_calls", "tool_call_id", "tool_use_id"})

# After one of these phrases, the rest of a message is the request's, because the request's own quotes can't be trusted.
_OPENS = r"""\\{0,8}(?:\{|\[(?!\d)|["'`“‘](?!-?\d{1,12}\\{0,8}["'`”’]))"""
_NO_ERROR_FOLLOWS = r"""(?![\[{\s\\"']{1,16}(?:error|object|type)\b)"""
_ECHO = "|".join((
    r"(?:(?:failed|unable) to|could not|cannot) (?:parse|deserialize)\b(?![^:]{0,40}(?:response|upstream|error))",
    r"error parsing\b(?![^:]{0,40}(?:response|upstream|error))|(?:parse|syntax) error|invalid json|last read:",
    r"(?:invalid|unknown|unexpected|unsupported) (?:message )?(?:role|tool|function|variant)(?: name| call)?:",
    r"input_value=|failed_generation|original (?:request|prompt|input):|(?:request|prompt|input) was:",
    rf"(?:value|variant|string|arguments|args|content|messages|prompt|input|schema|near)(?: was)?[:= ]{{1,3}}{_OPENS}",
    rf"(?:tool[ _](?:call|use|result)|(?:invalid|malformed|unexpected) message)[\w ]{{0,24}}[:=] ?{_OPENS}",
    rf"request(?<!bad request)(?<!invalid request)(?: body| payload| data)?[:=] ?{_NO_ERROR_FOLLOWS}{_OPENS}",
    rf"(?:got|received)[:= ]{{1,3}}{_NO_ERROR_FOLLOWS}{_OPENS}",
))  # fmt: skip
_LANDMARK = re.compile(
    rf"\b(?P<echo>{_ECHO})"
    r"""|(?P<record>\{(?=\s{0,80}["'])|\A\s{0,80}\[(?=[\s\[]{0,80}["'{]))"""
    r"""|(?P<escaped>\{(?=(?:\s|\\{1,8}n){0,80}\\{1,8}["']))"""
    r"""|(?<![\w\\])b?(?P<quote>["'`“‘])""",
    re.IGNORECASE | re.ASCII,
)
_CLOSERS = {
    opener: re.compile(rf"\\.|(?P<end>{closer}(?!\w)|\Z)", re.DOTALL | re.ASCII)
    for opener, closer in ('""', "''", "``", "“”", "‘’")
}
_INTRODUCES_AN_ERROR = re.compile(
    r"(?:error|exception|message|msg|details?|reason|body|response|returned|upstream|said|failed|\b[45]\d\d)\W{0,4}\Z",
    re.IGNORECASE,
)
_INTRODUCES_A_NAME = re.compile(r"\b(?:model|tool|function|name|role|key|id)\W{0,2}\Z", re.IGNORECASE)
_ONE_WORD = re.compile(r"[\w.,\[\]/:<>=+-]{0,80}", re.ASCII)
_TOKEN = re.compile(
    r"""(?P<mark>[\[\]{}:,])|"(?P<double>(?:[^"\\]|\\.)*+)"?|'(?P<single>(?:[^'\\]|\\.)*+)'?|(?P<bare>[\w.-]+)""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:u(?P<code>[0-9a-fA-F]{4})|(?P<space>[nrt])|(?P<plain>.))", re.DOTALL)
_NOISE = re.compile(r"[`'\"’‘“”]|(?P<escape>\\+[nrt]?)")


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
    kind = next((kind for kind, template in WORDINGS if kind and _compile(template).search(text)), None)
    # Some plans allow a smaller window, and refuse more as a lack of permission.
    if status in _SIZE_IS_NOT_THE_CAUSE and not (status == 401 and kind is RefusalKind.CONTEXT_OVERFLOW):
        return Refusal(_SIZE_IS_NOT_THE_CAUSE[status], status)
    if kind is RefusalKind.CONTEXT_OVERFLOW:
        return _overflow(status, text)
    if kind is RefusalKind.OUTPUT_LIMIT:
        caps = [found["below"] - 1 if "below" in found else found.get("cap") for found in _stated(OUTPUT_CAPS, text)]
        return Refusal(kind, status, output_cap_tokens=_agreed(caps))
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


def names_output_setting(refusal: Refusal, error: object) -> bool:
    """Say whether an error is about a setting such as `max_tokens` itself, and not about its value or the window."""
    return not refusal.is_overflow and not refusal.output_cap_tokens and "max_" in str(error)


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
    stated = list(_stated((template for _, template in WORDINGS), text))
    prompt_tokens = _agreed(
        found["total"] - found["output"] if "total" in found else found.get("prompt", found.get("least"))
        for found in stated
    )
    limit_tokens = _agreed(found.get("limit") for found in stated)
    is_lower_bound = prompt_tokens is not None and any("least" in found for found in stated)
    return Refusal(
        kind=RefusalKind.CONTEXT_OVERFLOW,
        status=status,
        prompt_tokens=prompt_tokens,
        limit_tokens=limit_tokens,
        prompt_is_lower_bound=is_lower_bound,
    )


def _stated(templates: Iterable[str], text: str) -> Iterator[dict[str, int]]:
    """The numbers in each match, by the names of their placeholders."""
    for pattern in map(_compile, templates):
        for match in pattern.finditer(text) if pattern.groupindex else ():
            yield {name.partition("_")[0]: int(n.replace(",", "")) for name, n in match.groupdict().items() if n}


@cache
def _compile(template: str) -> re.Pattern[str]:
    template = template.replace("~", r"(?:[^.|]|\.(?! )){0,60}?").replace("{n}", _NUMBER)
    placeholder = r"\{(prompt|least|limit|output|total|cap|below)\}"
    return re.compile(re.sub(placeholder, lambda name: f"(?P<{name[1]}_{name.start()}>{_NUMBER})", template), re.ASCII)


def _agreed(numbers: Iterable[int | None]) -> int | None:
    """A wrong number is worse than none, so numbers that disagree give none."""
    distinct = set(filter(is_count, numbers))
    return distinct.pop() if len(distinct) == 1 else None


def own_words(body: object) -> str:
    """The provider's words in lower case, without quotes and with single spaces. A body past the limits has none.

    >>> own_words({"error": 'Upstream: {"message": "Too LONG", "input": "Hello"}'})
    'upstream: | too long'
    """
    texts = []
    size = 0
    pending: list[tuple[object, int]] = [(body, 0)]
    for part, wrappings in pending:
        if not isinstance(part, str | bytes):
            pending += [(inner, wrappings) for inner in _spoken_parts(part)]
        elif wrappings <= _MAX_WRAPPINGS:
            size += 0 if wrappings else len(part)
            if size > MAX_BODY_CHARS:
                return ""
            prose, wrapped = _split(part if isinstance(part, str) else part.decode(errors="replace"))
            texts.append(prose)
            pending += [(inner, wrappings + 1) for inner in wrapped]
        if len(pending) > _MAX_BODY_PARTS:
            return ""
    joined = " | ".join(filter(str.strip, texts)).lower()
    return " ".join(_NOISE.sub(lambda noise: " " if noise["escape"] else "", joined).split())


def _spoken_parts(part: object) -> Iterator[object]:
    yield from entries(part)[: _MAX_BODY_PARTS + 1]
    record = fields(part)
    if "error" not in record and not _REQUEST_FIELDS.isdisjoint(record):
        return
    yield from (record[name] for name in _SPOKEN if name in record)
    # Some servers say the rest through the record's structure, so it is put into words.
    yield from (f"{name}: {record[name]}" for name in _COUNTED if is_count(record.get(name)))
    location = entries(record.get("loc"))
    if location and text_of(location[-1]).startswith("max"):  # FastAPI names the setting apart from its complaint.
        yield f"{location[-1]} {text_of(record.get('msg'))}"
    if " " in text_of(record.get("param")):  # Some gateways put the upstream message here.
        yield record["param"]


def _split(text: str) -> tuple[str, list[object]]:
    """Separate a message's own prose from the records and quotations in it that may be another server's error."""
    prose: list[str] = []
    wrapped: list[object] = []
    position = 0
    while found := _LANDMARK.search(text, position):
        prose.append(text[position : found.start()])
        if found["echo"]:
            return "".join(prose) + found["echo"], wrapped
        if found["escaped"]:
            return "".join(prose), [*wrapped, _unescaped(text[found.start() :])]
        if found["record"]:
            record, position = _record_at(text, found.start())
            wrapped.append(record)
            prose.append(" | " if text[position : position + 1] else "")
            continue
        closer = next(match for match in _CLOSERS[found["quote"]].finditer(text, found.end()) if match.lastgroup)
        quotation = text[found.end() : closer.start()]
        position = closer.end()
        lead_in = text[max(0, found.start() - _LEAD_IN_CHARS) : found.start()]
        is_whole_text = not lead_in.strip() and not text[position : position + _LEAD_IN_CHARS].strip()
        if _ONE_WORD.fullmatch(quotation):
            prose.append("_" if _INTRODUCES_A_NAME.search(lead_in) else quotation)
        elif is_whole_text or quotation.startswith(("{", "[{")) or _INTRODUCES_AN_ERROR.search(lead_in):
            wrapped.append(_unescaped(quotation))
    return "".join(prose) + text[position:], wrapped


def _record_at(text: str, start: int) -> tuple[object, int]:
    """Read JSON or Python's `repr` from its opening bracket, and say where it ends. It may have been cut short."""
    outermost: list[object] = []
    unclosed: list[list[object] | dict[str, object]] = [outermost]
    key = ""
    expects_value = False
    for token in _TOKEN.finditer(text, start):
        mark = token["mark"]
        parent = unclosed[-1]
        if mark in (":", ","):
            expects_value = mark == ":"
        elif mark in ("]", "}"):
            unclosed.pop()
            if len(unclosed) == 1:
                return outermost[0], token.end()
        else:
            scalar = as_number(token["bare"]) if token["bare"] else _unescaped(token["double"] or token["single"] or "")
            value: Any = {} if mark == "{" else [] if mark == "[" else scalar
            if isinstance(parent, list):
                parent.append(value)
            elif expects_value:
                parent[key] = value
            else:
                key = text_of(value)
            if mark:
                unclosed.append(value)
            expects_value = False
    return outermost[0], len(text)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape["code"], 16)) if escape["code"] else escape["plain"] or " ", text)
