"""Gather the provider's own words from an error, and leave out whatever it quotes from the request.

An error's message can hold two kinds of foreign text. A gateway wraps the error of the server behind it, which must be
read. A server repeats the part of the request that it dislikes, which must not be: users can write about overflows too.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from routefit_core.checks import as_number, is_count
from routefit_core.wire.shapes import entries, fields, text_of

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


def own_words(body: object) -> str:
    """The provider's words in lower case, without quotes and with single spaces. A body past the limits has none.

    >>> own_words({"error": 'Upstream: {"message": "Too LONG", "input": "Hello"}'})
    'upstream: | too long'
    """
    texts, size = [], 0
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
    if "error" in record or _REQUEST_FIELDS.isdisjoint(record):
        yield from (record[name] for name in _SPOKEN if name in record)
        yield from _derived_sentences(record)


def _derived_sentences(record: Mapping[str, Any]) -> Iterator[str]:
    """Put into words what some servers say through the record's structure."""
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
        quotation, position = text[found.end() : closer.start()], closer.end()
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
    key, expects_value = "", False
    for token in _TOKEN.finditer(text, start):
        mark, parent = token["mark"], unclosed[-1]
        if mark in (":", ","):
            expects_value = mark == ":"
        elif mark in ("]", "}"):
            unclosed.pop()
            if len(unclosed) == 1:
                return outermost[0], token.end()
        else:
            value: Any = {} if mark == "{" else [] if mark == "[" else _scalar(token)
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


def _scalar(token: re.Match[str]) -> object:
    return as_number(token["bare"]) if token["bare"] else _unescaped(token["double"] or token["single"] or "")


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape["code"], 16)) if escape["code"] else escape["plain"] or " ", text)
