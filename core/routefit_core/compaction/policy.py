"""The settings of compaction."""

from attrs import field, frozen, validators

from routefit_core.capacity import Capacity
from routefit_core.checks import at_least, expect
from routefit_core.errors import BadInput

_INSTRUCTION = (
    "Summarise the conversation above, so that it can go on from your summary alone. Keep the user's goals and rules, "
    "what was decided and done, exact names, numbers and paths, and what is still open. Say which facts came from "
    "tools or documents. Call no tool. Reply with the summary only, in the conversation's language and at most "
    "{words} words."
)
_MOST_SUMMARY_TOKENS = 4_096
_UNKNOWN_WINDOW_SUMMARY_TOKENS = 1_024


@frozen(kw_only=True)
class CompactionPolicy:
    """How a conversation is summarised.

    `instruction` asks for the summary, and `{words}` in it becomes half of `summary_tokens`. That is the room kept for
    the summary: by default an eighth of the window, and at most 4,096. With `use_every_window`, a conversation moves on
    to each later route before it is summarised.
    """

    instruction: str = _INSTRUCTION
    summary_tokens: int | None = field(default=None, validator=validators.optional(at_least(1)))
    use_every_window: bool = False

    def __attrs_post_init__(self) -> None:
        expect("use_every_window", self.use_every_window, bool)
        if not expect("instruction", self.instruction, str).strip():
            raise BadInput("instruction must not be blank")

    def reserve_tokens(self, capacity: Capacity | None) -> int:
        if capacity is None:
            return self.summary_tokens or _UNKNOWN_WINDOW_SUMMARY_TOKENS
        return self.summary_tokens or min(capacity.limit_tokens // 8, _MOST_SUMMARY_TOKENS)

    def request_for(self, reserve_tokens: int) -> str:
        return self.instruction.replace("{words}", str(reserve_tokens // 2))


DEFAULT_COMPACTION = CompactionPolicy()
