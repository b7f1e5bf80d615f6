"""How a user cites a session: `@[label](session:ID)`."""

import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

from attrs import field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.wire.frames import without_blocks

# No repeated class can run past the start of another match, so one scan is linear.
_TOKEN = re.compile(
    r"@\[(?P<label>[^\[\]\\\n]*(?:\\[\s\S][^\[\]\\\n]*)*)\]\(session:(?P<id>[^\s()]+)\)"
    r"|(?P<ticks>`+)"
    r"|\n[ \t]*(?P<fence>`{3,}(?=[^`\n]*$)|~{3,})"
    r"|\n(?P<gap>[ \t\r]*)(?=\n)",
    re.MULTILINE,
)
_ESCAPED = re.compile(r"\\([\[\]\\`\n])")


@frozen
class Mention:
    """A cited session. Its `str` is the text that cites it.

    >>> print(Mention("2027/plan b", "the [old] plan"))
    @[the \\[old\\] plan](session:2027%2Fplan%20b)
    """

    session_id: str
    label: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        label = re.sub(r"[\[\]\\`\n]", r"\\\g<0>", self.label or "")
        return f"@[{label}](session:{quote(self.session_id, safe='', errors='surrogateescape')})"


def find_mentions(text: str) -> list[Mention]:
    """Find the mentions in typed text, outside code spans, code fences and reference blocks."""
    if "](session:" not in text:
        return []
    found: list[re.Match[str]] = []
    open_spans: dict[int, int] = {}  # The length of an opening run of backticks, and the mentions before it.
    fence = ""
    for token in _TOKEN.finditer("\n" + without_blocks(text)):
        if fence:
            fence = "" if (token["fence"] or "").startswith(fence) else fence
        elif token["id"]:
            found.append(token)
        elif not token["ticks"]:
            fence = token["fence"] or ""
            open_spans.clear()
        elif (length := len(token["ticks"])) in open_spans:
            del found[open_spans[length] :]
            while open_spans.popitem()[0] != length:
                pass
        else:
            open_spans[length] = len(found)
    return [
        Mention(unquote(token["id"], errors="surrogateescape"), _ESCAPED.sub(r"\1", token["label"]) or None)
        for token in found
    ]


def as_cited(given: object) -> tuple[Mention, ...]:
    """Read what a host cites: one id, or several ids and mentions."""
    sources = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(one, str | Mention) for one in sources):
        raise BadInput(f"sessions are cited by their ids, not by {quoted(given)}")
    return tuple(one if isinstance(one, Mention) else Mention(str(one)) for one in sources)


def select_sources(
    cited: Iterable[Mention | str], *, max_sources: int, own_id: str | None = None
) -> Result[tuple[Mention, ...], BadInput]:
    """Merge repeated mentions and ids, keeping the first. Citing oneself or too many sessions is an error."""
    distinct: dict[str, Mention] = {}
    for mention in as_cited(cited):
        distinct.setdefault(mention.session_id, mention)
    if own_id in distinct:
        return Failure(BadInput(f"session {quoted(own_id)} cites itself"))
    if len(distinct) > max_sources:
        return Failure(BadInput(f"{len(distinct)} sessions are cited, and max_sources is {max_sources}"))
    return Success(tuple(distinct.values()))
