"""Notice that middleware after routefit keeps words from the model, so that no view or search shows them.

Such middleware can only be seen at work, by holding what was sent against what the model got. See ADR 0026.
"""

from attrs import evolve

from routefit_core.fallback.evidence import Withheld
from routefit_core.routing.actions import Send
from routefit_core.routing.events import Replied
from routefit_core.routing.state import Progress
from routefit_core.wire.messages import Entry, Speaker
from routefit_core.wire.prompts import Prompt, Request, read_request
from routefit_core.wire.replies import Answer

_TRACE_CHARS = 3  # A mask seldom covers both ends of a message.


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


def _withheld(sent: Prompt, received: Prompt) -> Withheld:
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
    """Tool results are left out, since what the search gives is one too, and gets the same treatment."""
    return [entry for entry in prompt.entries if entry.speaker in (Speaker.USER, Speaker.ASSISTANT)]
