"""What would let a route serve. Decisions are made on these values, and the sentences only describe them."""

from enum import Enum, auto
from typing import TYPE_CHECKING


class Remedy(Enum):
    COMPACT = auto()
    COMPACT_OR_LESS_OUTPUT = auto()
    LESS_OUTPUT = auto()
    SHORTER_SUMMARY = auto()
    FEWER_SESSIONS = auto()
    SMALLER_ATTACHMENTS = auto()
    DROP_PIN = auto()
    DROP_IMAGES = auto()
    WAIT = auto()
    CHECK_SERVER = auto()
    CHECK_LOOKUP = auto()
    DECLARE_WINDOW = auto()

    @property
    def is_compaction(self) -> bool:
        return self in (Remedy.COMPACT, Remedy.COMPACT_OR_LESS_OUTPUT)


_COMPACT = "Compact the conversation or roll over to a new one."
_ADVICE = {
    Remedy.COMPACT: _COMPACT,
    Remedy.COMPACT_OR_LESS_OUTPUT: f"{_COMPACT} Or ask for fewer output tokens.",
    Remedy.LESS_OUTPUT: "Ask for fewer output tokens.",
    Remedy.SHORTER_SUMMARY: "Ask for a shorter summary, or summarise on another route.",
    Remedy.FEWER_SESSIONS: "Cite fewer sessions.",
    Remedy.SMALLER_ATTACHMENTS: "Send smaller attachments.",
    Remedy.DROP_PIN: "Drop the pin to use it.",
    Remedy.DROP_IMAGES: "Remove the images to use it.",
    Remedy.WAIT: "Wait, or raise the quota.",
    Remedy.CHECK_SERVER: "Check the server, the key and the request; this attempt's `error` has the details.",
    Remedy.CHECK_LOOKUP: "Check its capacity service, or declare its window.",
    Remedy.DECLARE_WINDOW: "Declare its window, or shorten the conversation.",
}


class Advises:
    """The base of each record of a route that did not serve."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def remedy(self) -> Remedy | None: ...

    @property
    def needs_compaction(self) -> bool:
        return self.remedy is not None and self.remedy.is_compaction

    @property
    def advice(self) -> str:
        """The remedy as a sentence."""
        return _ADVICE[self.remedy] if self.remedy else ""
