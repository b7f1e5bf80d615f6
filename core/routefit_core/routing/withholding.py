"""Notice that middleware after routefit keeps words from the model, so that no view or search shows them.

Such middleware can only be seen at work, by holding what was sent against what the model got. See ADR 0026.
"""

import re

from attrs import evolve

from routefit_core.fallback.evidence import Withheld
from routefit_core.fallback.outcomes import Failed
from routefit_core.routing.actions import Send
from routefit_core.routing.events import Replied
from routefit_core.routing.state import Call, Progress
from routefit_core.wire.messages import Entry, Speaker
from routefit_core.wire.prompts import Prompt, Request, read_request
from routefit_core.wire.replies import Answer

_TRACE_CHARS = 3  # A mask seldom covers both ends of a message.
# What LangChain's context editing leaves of a result and of a call. Any other placeholder may stand for a secret.
_CLEARED = re.compile(r"\[[^\]]*cleared[^\]]*\]", re.IGNORECASE)
_NO_ARGUMENTS = re.compile(r"[^(]*\(\{\}\)")


def after_a_reply(progress: Progress, sent: Send, event: Replied) -> Progress:
    """A whole history that reaches the model with all its words shows that nothing is withheld any more."""
    reached_the_model = isinstance(event.reply, Answer) and bool(event.reply.prompt_tokens)
    if progress.ledger.withheld and reached_the_model and sent.shaped.view.summary is None:
        progress = evolve(progress, ledger=evolve(progress.ledger, withheld=Withheld.NOTHING))
    return noted(progress, sent.prompt, event.received)


def noted(progress: Progress, sent: Prompt, received: Request | None) -> Progress:
    if received is None:
        return progress
    withheld = max(progress.ledger.withheld, _withheld(sent, read_request(received).unwrap()))
    return heeded(evolve(progress, ledger=evolve(progress.ledger, withheld=withheld)))


def heeded(progress: Progress) -> Progress:
    """A mask works on a view's whole messages. But middleware that hides a message can't find it inside a view."""
    if progress.ledger.withheld is Withheld.MESSAGES and progress.turn.compaction:
        return evolve(progress, turn=evolve(progress.turn, compaction=None))
    return progress


def may_be_unseen(progress: Progress, call: Call) -> bool:
    """Say whether the history has earlier turns that later middleware never had, so that no mask could show itself."""
    has_called = any(isinstance(one, Failed) for one in progress.attempts)
    if has_called or not progress.turn.has_later_middleware:
        return False
    if call.baseline is None:
        return not progress.ledger.evidence
    new_answers = [entry for entry in call.baseline.added if entry.speaker is Speaker.ASSISTANT]
    return len(new_answers) > 1  # One is the answer to the last request. Others were written somewhere else.


def _withheld(sent: Prompt, received: Prompt) -> Withheld:
    in_speech = _withheld_in_speech(sent, received)
    if in_speech:
        return in_speech
    calls = [[call for entry in prompt.entries for call in entry.calls] for prompt in (sent, received)]
    results = [[result for entry in prompt.entries for result in entry.results] for prompt in (sent, received)]
    is_masked = _lost_text(*calls, was_cleared=_NO_ARGUMENTS) or _lost_text(*results, was_cleared=_CLEARED)
    return Withheld.WORDS if is_masked else Withheld.NOTHING


def _lost_text(sent: list[str], received: list[str], *, was_cleared: re.Pattern[str]) -> bool:
    """A tool's call or result loses nothing if it is added to, or if it is cleared to save room."""
    if len(sent) != len(received):
        return not set(sent) <= set(received)
    return any(old not in new and not was_cleared.fullmatch(new) for old, new in zip(sent, received, strict=True))


def _withheld_in_speech(sent: Prompt, received: Prompt) -> Withheld:
    """A text was masked if a new one starts or ends as it did. If none takes its place so, it was hidden."""
    before = _speech(_spoken(sent))
    after = _speech(_spoken(received))
    rewritten = after - before
    all_rewritten = f" {' '.join(sorted(rewritten))} "
    changed = [text for text in before - after if f" {text} " not in all_rewritten]
    if not changed:
        return Withheld.NOTHING
    starts = {text[:_TRACE_CHARS] for text in rewritten}
    ends = {text[-_TRACE_CHARS:] for text in rewritten}
    have_traces = all(text[:_TRACE_CHARS] in starts or text[-_TRACE_CHARS:] in ends for text in changed)
    has_lost_a_message = len(_spoken(received)) < len(_spoken(sent))
    if has_lost_a_message or not have_traces:
        return Withheld.MESSAGES
    answers = _speech([entry for entry in sent.entries if entry.speaker is Speaker.ASSISTANT])
    return Withheld.WORDS if answers.isdisjoint(changed) else Withheld.ANSWERS


def _speech(entries: list[Entry]) -> set[str]:
    """Each text, with single spaces."""
    return {" ".join(text.split()) for entry in entries for text in entry.texts} - {""}


def _spoken(prompt: Prompt) -> list[Entry]:
    return [entry for entry in prompt.entries if entry.speaker in (Speaker.USER, Speaker.ASSISTANT)]
