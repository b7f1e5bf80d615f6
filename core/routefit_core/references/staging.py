"""Show cited text to an agent's own input guards, before it is fitted for any model. ADR 0025 has the rules.

The sessions are put in the user's newest message as plain text. The guards may change that text, and what they leave is
taken out again and rendered.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Literal

from attrs import evolve, frozen
from returns.result import Result

from routefit_core.errors import BadInput
from routefit_core.references import citing
from routefit_core.references.block import Placed, excerpts_of, mentions_of, render_citations
from routefit_core.references.budget import BudgetPolicy
from routefit_core.references.fitting import Excerpt, Snapshot
from routefit_core.routes import Capacity
from routefit_core.sessions.session import Message, Session
from routefit_core.wire.editing import with_changed_speech
from routefit_core.wire.frames import BLOCK_WARNING, STAGE_CLOSING, STAGE_MARK, STAGE_OPENING, stages_in, without_blocks
from routefit_core.wire.messages import Speaker
from routefit_core.wire.prompts import Prompt

LARGEST_WINDOW = Capacity(2**21)
"""What is staged is fitted to this, since it is not yet known which model will get it."""
_FIELD = re.compile(rf"\s?{STAGE_MARK}(\w+)([^{STAGE_MARK}]*){STAGE_MARK}\s?")
_ROLES: dict[str, Literal["user", "assistant"]] = {"user": "user", "assistant": "assistant"}


@frozen
class Unstaged:
    """A prompt without its staged text, that text as the guards left it, and the position of its message."""

    prompt: Prompt
    excerpts: dict[str, Excerpt]
    position: int = 0

    def citations(self) -> list[citing.Citation]:
        """Who may cite was settled before staging, so a session whose mention a guard has rewritten is still cited."""
        found = citing.find_citations(self.prompt, citing.entering_positions(self.prompt)) if self.excerpts else []
        mentioned = {one.session_id for one in mentions_of(found)}
        others = tuple(citing.Mention(name) for name in self.excerpts if name not in mentioned)
        return [*found, citing.Citation(self.position, others, False)] if others else found


def citations_to_stage(
    prompt: Prompt, policy: BudgetPolicy, own_id: str | None, *, is_vouched: bool
) -> Result[tuple[citing.Citation, ...], BadInput]:
    """What a run's history cites. `is_vouched` vouches that the user wrote its last message."""
    return citing.checked_citations(
        citing.find_citations(prompt, citing.newest_position(prompt, is_vouched=is_vouched)), policy, own_id
    )


def with_sessions_staged(
    prompt: Prompt,
    citations: Sequence[citing.Citation],
    read: Sequence[Result[Session, BadInput]],
    policy: BudgetPolicy,
) -> Result[Prompt, BadInput]:
    placed = excerpts_of(citations, read).bind(lambda found: render_citations(citations, found, LARGEST_WINDOW, policy))
    return placed.map(partial(staged, prompt))


def staged(prompt: Prompt, placed: Sequence[Placed]) -> Prompt:
    """Many guards look only at the newest message in the user's role, so everything goes there."""
    if not placed:
        return prompt
    carrier = max(
        at for at, entry in enumerate(prompt.entries) if entry.speaker is Speaker.USER and not entry.is_summary
    )
    pairs = (pair for one in placed for pair in zip(one.excerpts, one.references.snapshots, strict=True))
    text = "".join(field for excerpt, snapshot in pairs for field in _fields(excerpt, snapshot))
    return prompt.with_prefix(carrier, f"{STAGE_OPENING}\n{BLOCK_WARNING}{text}\n{STAGE_CLOSING}")


def unstaged(prompt: Prompt) -> Unstaged:
    excerpts: dict[str, Excerpt] = {}
    messages, position = list(prompt.messages), 0
    for at, entry in enumerate(prompt.entries):
        if entry.speaker is Speaker.USER and (stages := [stage for text in entry.texts for stage in stages_in(text)]):
            excerpts.update((one.session.id, one) for stage in stages for one in _excerpts(stage))
            messages[at], position = with_changed_speech(messages[at], partial(without_blocks, only_staged=True)), at
    is_same = messages == list(prompt.messages)
    return Unstaged(prompt if is_same else evolve(prompt, messages=tuple(messages)), excerpts, position)


def with_served_blocks(history: Prompt, served: Iterable[Placed]) -> Prompt:
    """A stored history, with the blocks that were served in the place of its staged text."""
    left, blocks = unstaged(history), {one.excerpts[0].session.id: one.references.block for one in served}
    prompt = left.prompt
    for citation in left.citations():
        if block := next((blocks[one.session_id] for one in citation.mentions if one.session_id in blocks), None):
            prompt = prompt.with_prefix(citation.position, block)
    return prompt


def stage_position(history: Prompt) -> int | None:
    """Where the newest staged text is."""
    staging = (at for at, entry in enumerate(history.entries) if any(map(stages_in, entry.texts)))
    return max(staging, default=None)


def after_a_stopped_run(history: Prompt, *, reached_a_model: bool | None) -> Prompt:
    """Take out the staged text of a run that no model answered. If a guard stopped it, withdraw its mentions too.

    Or they would be staged again, and stop every later turn. Where the host can't say whether it was a guard or an
    outage, the signs of a guard are an answer, or a second try that also failed.
    """
    if (position := stage_position(history)) is None:
        return history
    if reached_a_model is None:
        is_answered = any(entry.speaker is Speaker.ASSISTANT for entry in history.entries[position:])
        is_first_try = any(map(citing.find_mentions, history.entries[position].texts))
        reached_a_model = is_first_try and not is_answered
    left = unstaged(history)
    if reached_a_model:
        return left.prompt
    messages, withdraw = list(left.prompt.messages), partial(citing.withdraw_mentions, session_ids=left.excerpts)
    stopped_run = evolve(left.prompt, messages=left.prompt.messages[: position + 1])
    for citation in citing.find_citations(stopped_run, [position]):
        messages[citation.position] = with_changed_speech(messages[citation.position], withdraw)
    return evolve(history, messages=tuple(messages))


def _fields(excerpt: Excerpt, snapshot: Snapshot) -> Iterator[str]:
    def field(name: str, text: str, notes: str = "") -> str:
        return f"\n{STAGE_MARK}{name}{notes}{STAGE_MARK}\n" + text.replace(STAGE_MARK, "\ufffd")

    session = excerpt.session
    yield field("session", session.id, f" {snapshot.total_messages} {session.captured_through}")
    yield from (
        field(name, text) for name, text in (("label", session.label), ("cwd", session.cwd)) if text is not None
    )
    checkpoints = {number for number, one in zip(excerpt.numbers, session.messages, strict=True) if one.checkpoint}
    cut = set(snapshot.cut)
    for number, said in zip(snapshot.kept, json.loads(snapshot.text)["conversation"], strict=True):
        yield field(
            said["role"], said["text"], f" {number}" + " cut" * (number in cut) + " summary" * (number in checkpoints)
        )


def _excerpts(stage: str) -> Iterator[Excerpt]:
    pieces = _FIELD.split(stage)[1:]
    fields = list(zip(pieces[::3], map(str.split, pieces[1::3]), pieces[2::3], strict=True))
    starts = [at for at, (name, _, _) in enumerate(fields) if name == "session"]
    for start, end in zip(starts, [*starts[1:], len(fields)], strict=False):
        (_, counts, session_id), *rest = fields[start:end]
        named = {name: text for name, _, text in rest}
        said = [(name, notes, text) for name, notes, text in rest if name in _ROLES and text]
        numbers: list[int] = []
        for _, notes, _ in said:  # A guard may have changed the digits too.
            numbers.append(max(_number(notes, 0) or 0, numbers[-1] + 1 if numbers else 1))
        messages = tuple(Message(_ROLES[name], text, "summary" in notes) for name, notes, text in said)
        cut = frozenset(number for number, (_, notes, _) in zip(numbers, said, strict=True) if "cut" in notes)
        session = Session(session_id, messages, named.get("label"), named.get("cwd"), _number(counts, 1))
        yield Excerpt(session, max([_number(counts, 0) or 0, *numbers]), tuple(numbers), cut)


def _number(words: Sequence[str], at: int) -> int | None:
    return int(words[at]) if at < len(words) and words[at].isdecimal() and len(words[at]) < 10 else None
