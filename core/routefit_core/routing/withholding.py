"""Notice that middleware after routefit keeps words from the model, so that no view or search shows them.

Such middleware can only be seen at work, by holding what was sent against what the model got. See ADR 0026.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher

from attrs import evolve

from routefit_core.fallback.evidence import Withheld
from routefit_core.references.ranking import words_in
from routefit_core.routing.events import CLEARED, Replied
from routefit_core.routing.state import Progress
from routefit_core.wire.messages import Entry, Speaker
from routefit_core.wire.prompts import Prompt, Request, read_request
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.replies import Answer, Reply
from routefit_core.wire.tool_calls import tool_name

_TRACE_CHARS = 3  # A mask seldom covers both ends of a message.


def after_a_reply(progress: Progress, sent: Prompt, event: Replied, *, is_whole: bool) -> Progress:
    """A whole history that reaches the model with all its words shows that nothing is withheld any more."""
    if progress.ledger.withheld and is_whole and reached_the_model(progress, event.reply):
        # A result that was cleared may be the one that had the secret.
        arrived = sent if event.received is None else _read(event.received)
        if not any(map(_was_cleared, set(_tool_texts(arrived)) - set(_tool_texts(sent)))):
            progress = evolve(progress, ledger=evolve(progress.ledger, withheld=Withheld.NOTHING))
    return noted(progress, sent, event.received)


def reached_the_model(progress: Progress, reply: Reply) -> bool:
    """Later middleware may answer or fail in the model's place, but then with no count and no overflow."""
    if isinstance(reply, Refusal):
        return reply.is_overflow or (reply.may_be_overflow and not progress.turn.has_later_middleware)
    return isinstance(reply, Answer) and bool(reply.prompt_tokens)


def noted(progress: Progress, sent: Prompt, received: Request | None) -> Progress:
    if received is None:
        return progress
    withheld = max(progress.ledger.withheld, _withheld(sent, _read(received)))
    return heeded(evolve(progress, ledger=evolve(progress.ledger, withheld=withheld)))


def heeded(progress: Progress) -> Progress:
    """A mask works on a view's whole messages. But middleware that hides a message can't find it inside a view."""
    if progress.ledger.withheld is Withheld.MESSAGES and progress.turn.compaction:
        return evolve(progress, turn=evolve(progress.turn, compaction=None))
    return progress


def messages_received(history: Prompt, sent: Prompt, received: Request | None) -> tuple[Entry, ...]:
    """Each message of the history as the model got it. `sent` is a view, so those behind its summary are empty."""
    said = sent.said if received is None else _read(received).said
    if len(said) != len(sent.said):
        said = _in_the_places_of(sent.said, said)
    summarised = history.said[: max(0, len(history.said) - len(said))]
    return (*(Entry(entry.speaker) for entry in summarised), *said[-len(history.said) :])


def _in_the_places_of(sent: Sequence[Entry], received: Sequence[Entry]) -> tuple[Entry, ...]:
    """Middleware has added or merged messages. An extra one joins the one before it, so that none is lost."""
    texts: list[list[str]] = [[] for _ in sent]
    for _, start, end, received_start, received_end in SequenceMatcher(a=sent, b=received).get_opcodes():
        last_place = max(0, end - 1)
        for place, entry in enumerate(received[received_start:received_end], start):
            texts[min(place, last_place)].append(entry.transcript)
    return tuple(Entry(entry.speaker, tuple(own)) for entry, own in zip(sent, texts, strict=True))


def _read(received: Request) -> Prompt:
    return read_request(received).unwrap()


def _withheld(sent: Prompt, received: Prompt) -> Withheld:
    in_tools = Withheld.WORDS if _lost_tool_text(_tool_texts(sent), _tool_texts(received)) else Withheld.NOTHING
    return max(in_tools, _withheld_in_speech(sent, received))


def _tool_texts(prompt: Prompt) -> list[str]:
    return [text for entry in prompt.entries for text in (*entry.calls, *entry.results)]


def _lost_tool_text(sent: list[str], received: list[str]) -> bool:
    """A tool's call or result loses nothing if it is cleared to save room, or if it still has all its words."""
    if len(sent) != len(received):
        return not set(sent) <= set(received)
    changed = [(old, new) for old, new in zip(sent, received, strict=True) if old not in new and not _was_cleared(new)]
    return any(set(words_in(old)) - set(words_in(new)) for old, new in changed)


def _was_cleared(text: str) -> bool:
    return text in (CLEARED, f"{tool_name(text)}({CLEARED})")


def _withheld_in_speech(sent: Prompt, received: Prompt) -> Withheld:
    """A text was masked if a new one starts or ends as it did. If none takes its place so, it was hidden."""
    before = _speech(sent)
    after = _speech(received)
    rewritten = after - before
    all_rewritten = f" {' '.join(sorted(rewritten))} "
    changed = [text for text in before - after if f" {text} " not in all_rewritten]
    if not changed:
        return Withheld.NOTHING
    starts = {text[:_TRACE_CHARS] for text in rewritten}
    ends = {text[-_TRACE_CHARS:] for text in rewritten}
    have_traces = all(text[:_TRACE_CHARS] in starts or text[-_TRACE_CHARS:] in ends for text in changed)
    has_lost_a_message = len(_spoken(received)) < len(_spoken(sent))
    return Withheld.WORDS if have_traces and not has_lost_a_message else Withheld.MESSAGES


def _speech(prompt: Prompt) -> set[str]:
    """Each text, with single spaces."""
    return {" ".join(text.split()) for entry in _spoken(prompt) for text in entry.texts} - {""}


def _spoken(prompt: Prompt) -> list[Entry]:
    return [entry for entry in prompt.entries if entry.speaker in (Speaker.USER, Speaker.ASSISTANT)]
