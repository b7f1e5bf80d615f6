"""How a user cites a session, as `@[label](session:ID)`, and which mentions lack their block. See ADR 0009."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from urllib.parse import quote, unquote

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from routefit_core.errors import BadInput, quoted
from routefit_core.references.budget import BudgetPolicy
from routefit_core.wire.frames import ids_in_blocks, without_blocks
from routefit_core.wire.messages import Entry, Speaker
from routefit_core.wire.prompts import Prompt

# No repeated class can run past the start of another match, so one scan is linear.
_TOKEN = re.compile(
    r"@\[(?P<label>[^\[\]\\\n]*(?:\\[\s\S][^\[\]\\\n]*)*)\]\(session:(?P<id>[^\s()]+)\)"
    r"|(?P<ticks>`+)"
    r"|\n[ \t]*(?P<fence>`{3,}(?=[^`\n]*$)|~{3,})"
    r"|\n(?P<gap>[ \t\r]*)(?=\n)",
    re.MULTILINE,
)
_ESCAPED = re.compile(r"\\([\[\]\\`\n])")
_WITHDRAWN = re.compile(r"\]\(withdrawn:([^\s()]+)\)")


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
    return [Mention(_decoded(token["id"]), _ESCAPED.sub(r"\1", token["label"]) or None) for token in found]


def withdraw_mentions(text: str, session_ids: Collection[str]) -> str:
    """Make these sessions' mentions cite nothing, and say so to the model.

    >>> withdraw_mentions("See @[it](session:a) and @[that](session:b).", {"a"})
    'See @[it](withdrawn:a) and @[that](session:b).'
    """

    def changed(token: re.Match[str]) -> str:
        is_withdrawn = token["id"] and _decoded(token["id"]) in session_ids
        return f"@[{token['label']}](withdrawn:{token['id']})" if is_withdrawn else token[0]

    return _TOKEN.sub(changed, text)


def _withdrawn_ids(text: str) -> list[str]:
    return list(map(_decoded, _WITHDRAWN.findall(without_blocks(text)))) if "](withdrawn:" in text else []


def _decoded(session_id: str) -> str:
    return unquote(session_id, errors="surrogateescape")


def as_cited(given: object) -> tuple[Mention, ...]:
    """Read what a host cites: one id, or several ids and mentions."""
    sources = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(one, str | Mention) for one in sources):
        raise BadInput(f"sessions are cited by their ids, not by {quoted(given)}")
    return tuple(one if isinstance(one, Mention) else Mention(str(one)) for one in sources)


def distinct_mentions(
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


@frozen
class Citation:
    """The mentions in one message that no block answers. A new one is from the turn that is entering now."""

    position: int
    mentions: tuple[Mention, ...]
    is_new: bool


def entering_positions(prompt: Prompt) -> list[int]:
    """The user's messages that no model has answered. A prefill may follow them."""
    positions = []
    last = len(prompt.messages) - 1
    for at in range(last, -1, -1):
        entry = prompt.entry(at)
        if _is_typed(entry):
            positions.append(at)
        elif entry.speaker is not Speaker.SYSTEM and not (at == last and entry.speaker is Speaker.ASSISTANT):
            break
    return positions


def newest_position(prompt: Prompt, *, is_vouched: bool) -> list[int]:
    """The last entering message alone. After a tool call it may be the tool's, unless the host knows better."""
    entering = entering_positions(prompt)[:1]
    return entering if is_vouched else [at for at in entering if at not in set(after_a_tool_call(prompt))]


def find_citations(prompt: Prompt, new: Collection[int], *, trusts_roles: bool = False) -> list[Citation]:
    """Each session is cited by the latest message that mentions it, unless that or a later one settles it.

    A message settles a session if it has its block, or a mention of it that was withdrawn. A framework's tools can
    write in the user's role, so an earlier message after a tool call cites only for a host that `trusts_roles`.
    """
    unvouched = () if trusts_roles else set(after_a_tool_call(prompt)).difference(new)
    settled: set[str] = set()
    citations = []
    for at, texts in _typed_newest_first(prompt):
        settled.update(one for text in texts for one in [*ids_in_blocks(text), *_withdrawn_ids(text)])
        mentions = tuple(one for text in texts for one in find_mentions(text) if one.session_id not in settled)
        if mentions and at not in unvouched:
            citations.append(Citation(at, mentions, at in new))
            settled.update(one.session_id for one in mentions)
    return citations[::-1]


def with_ids(citations: list[Citation], new: Sequence[int], cited: Iterable[Mention | str]) -> list[Citation]:
    """Add the host's own citations to the newest message."""
    mentions = as_cited(cited)
    if citations and citations[-1].is_new:
        *earlier, newest = citations
        return [*earlier, evolve(newest, mentions=newest.mentions + mentions)]
    return [*citations, Citation(position=max(new), mentions=mentions, is_new=True)]


def checked_citations(
    citations: Iterable[Citation], policy: BudgetPolicy, own_id: str | None
) -> Result[tuple[Citation, ...], BadInput]:
    """Merge repeats. A fault in the new citations is a failure. An earlier one with a fault was never served."""

    def select(mentions: Iterable[Mention]) -> Result[tuple[Mention, ...], BadInput]:
        return distinct_mentions(mentions, max_sources=policy.max_sources, own_id=own_id)

    given = list(citations)
    if isinstance(new := select(one for citation in given if citation.is_new for one in citation.mentions), Failure):
        return new
    merged = [Citation(one.position, select(one.mentions).value_or(()), one.is_new) for one in given]
    return Success(tuple(citation for citation in merged if citation.mentions))


def has_cited(prompt: Prompt, session_id: str, vouched: Collection[str], *, trusts_roles: bool = False) -> bool:
    """Say whether this session is cited in the messages, or `vouched` for by the host, and has not been withdrawn."""
    unvouched = () if trusts_roles else set(after_a_tool_call(prompt))
    for at, texts in _typed_newest_first(prompt):
        if any(session_id in _withdrawn_ids(text) for text in texts):
            return False
        mentioned = [one.session_id for text in texts for one in find_mentions(text)]
        if at not in unvouched and (
            session_id in mentioned or any(session_id in ids_in_blocks(text) for text in texts)
        ):
            return True
    return session_id in vouched


def after_a_tool_call(prompt: Prompt) -> Iterator[int]:
    """The positions between a tool call and the next answer, where a message in the user's role may be a tool's."""
    is_after = False
    for at, entry in enumerate(prompt.entries):
        if entry.speaker is Speaker.ASSISTANT:
            is_after = bool(entry.calls)
        elif is_after := is_after or bool(entry.results):
            yield at


def _typed_newest_first(prompt: Prompt) -> list[tuple[int, tuple[str, ...]]]:
    return [(at, entry.texts) for at, entry in enumerate(prompt.entries) if _is_typed(entry)][::-1]


def _is_typed(entry: Entry) -> bool:
    return entry.speaker is Speaker.USER and entry.is_typed and not entry.is_summary
