"""When to summarise, and how much room a summary has. ADR 0023 has the rules."""

from collections.abc import Mapping
from fractions import Fraction

from attrs import field, frozen, validators
from returns.result import Result, Success

from routefit_core.errors import BadInput, at_least, expect, quoted
from routefit_core.fallback.evidence import Counted, Cut, Evidence, Habits, Overflowed
from routefit_core.fallback.preflight import own_capacity
from routefit_core.fallback.verdicts import DEFAULT_ROUTING, RoutingPolicy
from routefit_core.routes import Capacity, Lookup, Reading, Route

_INSTRUCTION = (
    "Summarise the conversation above, so that it can go on from your summary alone. Keep the user's goals and rules, "
    "what was decided and done, exact names, numbers and paths, and what is still open. Say which facts came from "
    "tools or documents. Call no tool. Reply with the summary only, in the conversation's language and at most "
    "{words} words."
)
_MOST_SUMMARY_TOKENS = 4_096
_UNKNOWN_WINDOW_TOKENS = 8_192
_USUAL_BYTES_PER_TOKEN = Fraction(3)
_MOST_BYTES_PER_TOKEN = Fraction(6)
_LONGEST_WAIT_MESSAGES = 8


@frozen(kw_only=True)
class CompactionPolicy:
    """How a conversation is summarised.

    `instruction` asks for the summary, and `{words}` in it becomes half of `summary_tokens`. That is the room kept for
    the summary: by default an eighth of the window, and at most 4,096. With `use_every_window`, a conversation moves on
    to each later route before it is summarised. With `at_tokens`, it is summarised as soon as the serving route's own
    count passes that number, which costs less than a full window and needs none to be known.
    """

    instruction: str = _INSTRUCTION
    summary_tokens: int | None = field(default=None, validator=validators.optional(at_least(1)))
    use_every_window: bool = False
    at_tokens: int | None = field(default=None, validator=validators.optional(at_least(1)))

    def __attrs_post_init__(self) -> None:
        expect("use_every_window", self.use_every_window, bool)
        if not expect("instruction", self.instruction, str).strip():
            raise BadInput("instruction must not be blank")

    def reserve_tokens(self, limit_tokens: int | None) -> int:
        room_tokens = min(filter(None, (limit_tokens, self.at_tokens)), default=_UNKNOWN_WINDOW_TOKENS)
        return self.summary_tokens or min(-(-room_tokens // 8), _MOST_SUMMARY_TOKENS)

    def is_early(self, reading: Reading) -> bool:
        return self.at_tokens is not None and reading.tokens > self.at_tokens


DEFAULT_COMPACTION = CompactionPolicy()


@frozen
class Room:
    """A route's limit, if anything shows it, and how many bytes of this conversation it makes a token of."""

    limit_tokens: int | None
    bytes_per_token: Fraction

    def in_bytes(self, tokens: int) -> int:
        return int(tokens * self.bytes_per_token)

    @property
    def limit_bytes(self) -> int | None:
        return self.limit_tokens and self.in_bytes(self.limit_tokens)

    def quote_bytes(self, compaction: CompactionPolicy) -> int:
        """The room for the user's own words: a tenth of the window, and at most a quarter of `at_tokens`."""
        shares = [tokens // share for tokens, share in ((self.limit_tokens, 10), (compaction.at_tokens, 4)) if tokens]
        return self.in_bytes(min(shares, default=_UNKNOWN_WINDOW_TOKENS // 10))


def room_of(capacity: Capacity | None, evidence: Evidence | None, too_many_bytes: int | None) -> Room:
    """Size a route by its own counts. `too_many_bytes` is the least that it has just failed to take."""
    limit_tokens, ratio = capacity.limit_tokens if capacity else None, _USUAL_BYTES_PER_TOKEN
    if evidence and (sketch := evidence.fingerprint.sketch):
        finding, size_bytes = evidence.finding, sketch.size.text_bytes
        if isinstance(finding, Counted):
            ratio = Fraction(size_bytes, finding.tokens)
        elif isinstance(finding, Cut) or (isinstance(finding, Overflowed) and not finding.output_tokens):
            too_many_bytes = min(size_bytes, too_many_bytes or size_bytes)
        if isinstance(finding, Overflowed) and finding.prompt_alone and limit_tokens:
            ratio = Fraction(size_bytes, limit_tokens + finding.excess_tokens)
    ratio = min(max(ratio, Fraction(1)), _MOST_BYTES_PER_TOKEN)
    if too_many_bytes and (limit_tokens is None or limit_tokens * ratio > 2 * too_many_bytes):
        limit_tokens = int(too_many_bytes / ratio) + 1
    return Room(limit_tokens, ratio)


def summary_due(
    reading: Reading,
    capacities: Mapping[Route, Lookup],
    *,
    answer_tokens: int = 0,
    policy: RoutingPolicy = DEFAULT_ROUTING,
    compaction: CompactionPolicy = DEFAULT_COMPACTION,
) -> Result[bool, BadInput]:
    """Say whether to summarise now, while the route that took the reading still has room to write the summary.

    >>> route = Route("local", "small")
    >>> [summary_due(Reading(route, tokens), {route: Capacity(4_096)}).unwrap() for tokens in (2_919, 2_920)]
    [False, True]
    """
    expect("compaction", compaction, CompactionPolicy)
    if type(answer_tokens) is not int or answer_tokens < 0:
        raise BadInput(f"answer_tokens must be a whole number of at least 0, not {quoted(answer_tokens)}")
    capacity = own_capacity(reading, capacities, policy)
    if compaction.at_tokens is not None and capacity.value_or(None) is None:
        return Success(compaction.is_early(reading))
    return capacity.map(lambda known: is_due(reading, answer_tokens, known, policy, compaction))


def is_due(
    reading: Reading, answer_tokens: int, capacity: Capacity | None, policy: RoutingPolicy, compaction: CompactionPolicy
) -> bool:
    """A tenth of the window is allowed for the next exchange, after which there must still be room."""
    if capacity is None or compaction.is_early(reading):
        return compaction.is_early(reading)
    needed_tokens = answer_tokens + compaction.reserve_tokens(capacity.limit_tokens) + policy.summary_margin_tokens
    is_tight = reading.tokens + needed_tokens + capacity.limit_tokens // 10 > capacity.limit_tokens
    return is_tight or policy.is_past(reading, capacity)


def is_waiting(habits: Habits, length: int) -> bool:
    """A route whose summary failed is not asked again until the history has grown by 2, then 4, then 8 messages."""
    wait = min(1 << min(habits.summary_failures, 8), _LONGEST_WAIT_MESSAGES)
    return habits.summary_failed_at < length < habits.summary_failed_at + wait
