"""What a routed request comes to."""

from typing import Any

from attrs import field, frozen

from routefit_core.block import References
from routefit_core.refusals import Refusal
from routefit_core.requests import Request
from routefit_core.routes import Reading, Route
from routefit_core.verdicts import COMPACT, Attempt, Verdict
from routefit_core.wordings import RefusalKind

_WORDS = {
    RefusalKind.CONTEXT_OVERFLOW: ("refused as too long", COMPACT),
    RefusalKind.RATE_LIMIT: ("rate limited", "Wait, or raise the quota."),
    RefusalKind.OUTPUT_LIMIT: ("refused the requested output size", "Ask for fewer output tokens."),
    RefusalKind.PAYLOAD_TOO_LARGE: ("refused the request's size in bytes", "Send smaller attachments."),
    RefusalKind.OTHER: ("failed", "Check the server, the key and the request; this attempt's `error` has the details."),
}


@frozen
class Failed:
    """A route was called and did not serve. `error` is the exception, or the response that held the error."""

    route: Route
    refusal: Refusal
    error: object = field(repr=False, eq=False)  # A provider's message can quote the request or a key.

    @property
    def advice(self) -> str:
        if (self.refusal.excess_tokens or 0) < 0:
            return f"{COMPACT} Or ask for fewer output tokens."
        return _WORDS[self.refusal.kind][1]

    def __str__(self) -> str:
        refusal = self.refusal
        facts = [
            refusal.status and f"HTTP {refusal.status}",
            isinstance(self.error, Exception) and type(self.error).__name__,
            refusal.prompt_tokens and f"{refusal.prompt_tokens:,} prompt tokens",
            refusal.limit_tokens and f"limit {refusal.limit_tokens:,}",
        ]
        return f"{self.route}: {_WORDS[refusal.kind][0]} ({', '.join(str(fact) for fact in facts if fact)})"


@frozen
class Served:
    """An answer. `request` is what was sent, references included: continue the conversation from it."""

    route: Route
    response: Any = field(repr=False)
    request: Request = field(repr=False)
    verdict: Verdict
    attempts: tuple[Attempt, ...]
    references: References | None
    reading: Reading | None
    rollover_due: bool
    truncated: bool

    def __str__(self) -> str:
        notes = [
            f"{self.reading.tokens:,} prompt tokens" if self.reading else "prompt size unknown",
            self.references and f"references fitted to {self.references.max_bytes:,} bytes each",
            self.truncated and "the server seems to have cut the prompt",
            self.rollover_due and "rollover is due",
        ]
        return f"{self.route}: served, {', '.join(str(note) for note in notes if note)}"
