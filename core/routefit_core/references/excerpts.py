"""A cited session, or a part of one that remembers its place in the whole."""

from collections.abc import Sequence

from attrs import evolve, field, frozen
from returns.result import Result

from routefit_core.errors import BadInput
from routefit_core.references.fitting import Snapshot, fit_session
from routefit_core.sessions.session import Session

_MOST_LABEL_CHARS = 200
_MOST_CWD_CHARS = 400


@frozen
class Excerpt:
    """`numbers` gives each message's number in the whole session, from 1. Those in `cut` have lost their middle."""

    session: Session
    total_messages: int
    numbers: Sequence[int] = field(repr=False)
    cut: frozenset[int] = frozenset()

    def fitted(self, max_bytes: int) -> Result[Snapshot, BadInput]:
        return fit_session(self.session, max_bytes).map(self._renumbered)

    def _renumbered(self, snapshot: Snapshot) -> Snapshot:
        if len(self.numbers) == self.total_messages and not self.cut:
            return snapshot
        kept = tuple(self.numbers[number - 1] for number in snapshot.kept)
        cut = self.cut.intersection(kept).union(self.numbers[number - 1] for number in snapshot.cut)
        return evolve(snapshot, total_messages=self.total_messages, kept=kept, cut=tuple(sorted(cut)))


def whole(session: Session) -> Excerpt:
    """A title can be a whole pasted prompt, and must not take the conversation's room."""
    label, cwd = _at_most(session.label, _MOST_LABEL_CHARS), _at_most(session.cwd, _MOST_CWD_CHARS)
    said = [message for message in session.messages if message.text]
    return Excerpt(evolve(session, messages=said, label=label, cwd=cwd), len(said), range(1, len(said) + 1))


def _at_most(text: str | None, chars: int) -> str | None:
    return text if text is None or len(text) <= chars else text[: chars - 1] + "…"
