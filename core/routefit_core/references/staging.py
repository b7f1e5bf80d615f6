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


@frozen(repr=False)
class _Field:
    """One part of staged text: a session's id, label or folder, or a message."""

    name: str
    notes: list[str]
    text: str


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
        return [*found, citing.Citation(position=self.position, mentions=others, is_new=False)] if others else found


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
    messages = list(prompt.messages)
    position = 0
    for at, entry in enumerate(prompt.entries):
        if entry.speaker is Speaker.USER and (stages := [stage for text in entry.texts for stage in stages_in(text)]):
            excerpts.update((one.session.id, one) for stage in stages for one in _excerpts(stage))
            messages[at] = with_changed_speech(messages[at], partial(without_blocks, only_staged=True))
            position = at
    is_same = messages == list(prompt.messages)
    return Unstaged(prompt if is_same else evolve(prompt, messages=tuple(messages)), excerpts, position)


def with_served_blocks(history: Prompt, served: Iterable[Placed]) -> Prompt:
    """A stored history, with the blocks that were served in the place of its staged text."""
    left = unstaged(history)
    blocks = {one.excerpts[0].session.id: one.references.block for one in served}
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
    messages = list(left.prompt.messages)
    withdraw = partial(citing.withdraw_mentions, session_ids=left.excerpts)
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
        notes = f" {number}"
        if number in cut:
            notes += " cut"
        if number in checkpoints:
            notes += " summary"
        yield field(said["role"], said["text"], notes)


def _excerpts(stage: str) -> Iterator[Excerpt]:
    """Read back what `_fields` wrote. Each session starts with a field of that name."""
    _, *pieces = _FIELD.split(stage)  # For each field, its name, its notes and its text
    sessions: list[list[_Field]] = []
    for name, notes, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if name == "session":
            sessions.append([])
        if sessions:
            sessions[-1].append(_Field(name=name, notes=notes.split(), text=text))
    return map(_excerpt_of, sessions)


def _excerpt_of(fields: Sequence[_Field]) -> Excerpt:
    opening, *rest = fields
    texts = {field.name: field.text for field in rest}
    said = [field for field in rest if field.name in _ROLES and field.text]
    numbers: list[int] = []
    for field in said:  # A guard may have changed the digits too, so the numbers are kept rising.
        least = numbers[-1] + 1 if numbers else 1
        numbers.append(max(_number(field.notes, 0) or 0, least))
    session = Session(
        opening.text,
        tuple(Message(_ROLES[field.name], field.text, checkpoint="summary" in field.notes) for field in said),
        label=texts.get("label"),
        cwd=texts.get("cwd"),
        captured_through=_number(opening.notes, 1),
    )
    return Excerpt(
        session=session,
        total_messages=max([_number(opening.notes, 0) or 0, *numbers]),
        numbers=tuple(numbers),
        cut=frozenset(number for number, field in zip(numbers, said, strict=True) if "cut" in field.notes),
    )


def _number(words: Sequence[str], at: int) -> int | None:
    return int(words[at]) if at < len(words) and words[at].isdecimal() and len(words[at]) < 10 else None
