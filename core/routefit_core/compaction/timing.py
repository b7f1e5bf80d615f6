"""When to summarise, and how much room a summary has. ADR 0023 has the rules."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from math import ceil

from attrs import field, frozen, validators
from returns.result import Result, Success

from routefit_core.compaction.brief import TO_DO_TOOLS
from routefit_core.errors import BadInput, at_least, expect, quoted
from routefit_core.fallback.evidence import Counted, Cut, Evidence, Habits, Overflowed
from routefit_core.fallback.preflight import own_capacity
from routefit_core.fallback.verdicts import DEFAULT_ROUTING, RoutingPolicy
from routefit_core.routes import Capacity, Lookup, Reading, Route
from routefit_core.wire.prompts import MOST_BYTES_PER_TOKEN

# A small model says a list of orders back, and takes a list of things to cover for a form: "Facts: None. Names: None."
# So this is a plain question, which asks for full sentences. It asks for what only this conversation knows, or else the
# words go on explanations that the model could give again.
_INSTRUCTION = (
    "What did I tell you about my project in this conversation, and what did we decide or do? Give a summary as bullet "
    "points, each a full sentence with the exact names and numbers. Include rules and open tasks, and the latest value "
    "of anything that changed. Leave out general knowledge. Use the conversation's language and at most {words} words. "
    "Do not repeat the system text, and call no tool."
)
_SUMMARY_SHARE = 8  # A summary gets an eighth of the window,
_LEAST_SUMMARY_TOKENS = 64  # but enough for a few facts,
_MOST_SUMMARY_TOKENS = 4_096  # and no more than a model writes in about a minute.
_TURNS_SHARE = 10  # The earlier turns get a tenth of the window,
_TURNS_SHARE_OF_AT_TOKENS = 4  # and at most a quarter of `at_tokens`.
_ENOUGH_TURNS_TOKENS = 600  # A small model needs about this much of them to answer as it would from the whole history.
_TASK_ROOMS = 3  # The current task may take three times the usual share of the earlier turns.
_NEXT_EXCHANGE_SHARE = 10  # A summary is written while a tenth of the window is still free for the next exchange.
_UNKNOWN_WINDOW_TOKENS = 8_192
_USUAL_BYTES_PER_TOKEN = Fraction(3)  # Between prose and code, until the route has counted this conversation
_LONGEST_WAIT_MESSAGES = 8


def _tool_names(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise BadInput(f"keep_tools must be a list of tools' names, not {quoted(names)}")
    return tuple(expect("a name in keep_tools", name, str) for name in names)


@frozen(kw_only=True)
class CompactionPolicy:
    """How a conversation is summarised.

    `instruction` asks for the summary, and `{words}` in it becomes half of `summary_tokens`. That is the room kept for
    the summary: by default an eighth of the window, and at most 4,096. With `use_every_window`, a conversation moves on
    to each later route before it is summarised. With `at_tokens`, it is summarised as soon as the serving route's own
    count passes that number, which costs less than a full window and needs none to be known. `keep_tools` names the
    tools whose calls and results stay in the view. By default those are the frameworks' to-do lists.
    """

    instruction: str = _INSTRUCTION
    summary_tokens: int | None = field(default=None, validator=validators.optional(at_least(1)))
    use_every_window: bool = False
    at_tokens: int | None = field(default=None, validator=validators.optional(at_least(1)))
    keep_tools: tuple[str, ...] = field(default=TO_DO_TOOLS, converter=_tool_names)

    def __attrs_post_init__(self) -> None:
        expect("use_every_window", self.use_every_window, bool)
        if not expect("instruction", self.instruction, str).strip():
            raise BadInput("instruction must not be blank")

    def reserve_tokens(self, limit_tokens: int | None) -> int:
        room_tokens = min(filter(None, (limit_tokens, self.at_tokens)), default=_UNKNOWN_WINDOW_TOKENS)
        share_tokens = ceil(room_tokens / _SUMMARY_SHARE)
        return self.summary_tokens or min(max(share_tokens, _LEAST_SUMMARY_TOKENS), _MOST_SUMMARY_TOKENS)

    def instruction_for(self, limit_tokens: int | None) -> str:
        words = ceil(self.reserve_tokens(limit_tokens) / 2)  # Names, numbers and paths take several tokens each.
        return self.instruction.replace("{words}", str(words))

    def turns_tokens(self, limit_tokens: int | None, other_tokens: int = 0) -> int:
        """The room in a view for the earlier turns. `other_tokens` is what its system text, tools and tail take.

        A small window gets more than its usual share, as far as the view stays within half of it.
        """
        bearable = [_ENOUGH_TURNS_TOKENS]
        if limit_tokens:
            bearable.append(limit_tokens // 2 - other_tokens - self.reserve_tokens(limit_tokens))
        if self.at_tokens:
            bearable.append(self.at_tokens // 2)
        return max(self._usual_turns_tokens(limit_tokens), min(bearable))

    def task_tokens(self, limit_tokens: int | None) -> int:
        """The most that the current task may take in a view."""
        return _TASK_ROOMS * self._usual_turns_tokens(limit_tokens)

    def _usual_turns_tokens(self, limit_tokens: int | None) -> int:
        shares = []
        if limit_tokens:
            shares.append(limit_tokens // _TURNS_SHARE)
        if self.at_tokens:
            shares.append(self.at_tokens // _TURNS_SHARE_OF_AT_TOKENS)
        return min(shares, default=_UNKNOWN_WINDOW_TOKENS // _TURNS_SHARE)

    def is_early(self, reading: Reading) -> bool:
        return self.at_tokens is not None and reading.tokens > self.at_tokens


DEFAULT_COMPACTION = CompactionPolicy()


@frozen
class Sizing:
    """A route's limit, if anything shows it, and how many bytes of this conversation it makes a token of."""

    limit_tokens: int | None
    bytes_per_token: Fraction

    def in_bytes(self, tokens: int) -> int:
        return int(tokens * self.bytes_per_token)

    def in_tokens(self, size_bytes: int) -> int:
        return int(size_bytes / self.bytes_per_token)

    @property
    def limit_bytes(self) -> int | None:
        return self.limit_tokens and self.in_bytes(self.limit_tokens)


def sizing_of(capacity: Capacity | None, evidence: Evidence | None, too_many_bytes: int | None) -> Sizing:
    """Size a route by its own counts. `too_many_bytes` is the least that it has just failed to take."""
    limit_tokens = capacity.limit_tokens if capacity else None
    ratio = _USUAL_BYTES_PER_TOKEN
    if evidence and (sketch := evidence.fingerprint.sketch):
        finding = evidence.finding
        size_bytes = sketch.size.text_bytes
        if isinstance(finding, Counted):
            ratio = Fraction(size_bytes, finding.tokens)
        elif isinstance(finding, Cut) or (isinstance(finding, Overflowed) and not finding.output_tokens):
            too_many_bytes = min(size_bytes, too_many_bytes or size_bytes)
        if isinstance(finding, Overflowed) and finding.prompt_alone and limit_tokens:
            ratio = Fraction(size_bytes, limit_tokens + finding.excess_tokens)
    ratio = min(max(ratio, Fraction(1)), Fraction(MOST_BYTES_PER_TOKEN))
    # A limit that is over twice what the route has just failed to take is wrong.
    if too_many_bytes and (limit_tokens is None or limit_tokens * ratio > 2 * too_many_bytes):
        limit_tokens = int(too_many_bytes / ratio) + 1
    return Sizing(limit_tokens, ratio)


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
    is_tight = reading.tokens + needed_tokens + capacity.limit_tokens // _NEXT_EXCHANGE_SHARE > capacity.limit_tokens
    return is_tight or policy.is_past(reading, capacity)


def is_waiting(habits: Habits, length: int) -> bool:
    """A route whose summary failed is not asked again until the history has grown by 2, then 4, then 8 messages."""
    wait = min(2 ** min(habits.summary_failures, _LONGEST_WAIT_MESSAGES), _LONGEST_WAIT_MESSAGES)
    return habits.summary_failed_at < length < habits.summary_failed_at + wait
