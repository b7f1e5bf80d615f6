"""Which of a prompt's messages cite, and where a block goes. ADR 0009 has the rules."""

from collections.abc import Iterator

from routefit_core.references.mentions import Mention, find_mentions
from routefit_core.wire.frames import BLOCK_OPENING
from routefit_core.wire.prompts import Prompt, Speaker


def entering_mentions(prompt: Prompt) -> list[Mention]:
    """The mentions that the user typed in the entering turn."""
    return [mention for _, mentions in _typed(prompt) for mention in mentions]


def entering_position(prompt: Prompt) -> int | None:
    """Where a block goes: the last entering message that cites, or else the last. Hosts add reminders after it."""
    typed = _typed(prompt)
    return max([at for at, mentions in typed if mentions] or [at for at, _ in typed], default=None)


def _typed(prompt: Prompt) -> list[tuple[int, list[Mention]]]:
    """Each entering message, with its mentions, oldest first."""
    return [
        (at, [mention for text in prompt.entry(at).texts for mention in find_mentions(text)])
        for at in sorted(_entering(prompt))
    ]


def _entering(prompt: Prompt) -> Iterator[int]:
    """The user's messages that neither a model nor a block has answered, newest first. A prefill may follow them."""
    last = len(prompt.messages) - 1
    for at in range(last, -1, -1):
        entry = prompt.entry(at)
        is_prefill = at == last and entry.speaker is Speaker.ASSISTANT
        if entry.speaker is Speaker.USER and entry.is_typed and not entry.is_summary:
            if any(text.startswith(BLOCK_OPENING) for text in entry.texts):
                return
            yield at
        elif entry.speaker is not Speaker.SYSTEM and not is_prefill:
            return
