"""What one route showed about one request, and for how long that counts. ADRs 0012 and 0013 have the rules."""

from enum import IntEnum
from itertools import islice

from attrs import field, frozen

from routefit_core.fallback.verdicts import RoutingPolicy
from routefit_core.routes import Capacity, Missing, Source, with_stated_limit
from routefit_core.wire.digests import (
    Digests,
    Size,
    bytes_by_kind,
    message_digests,
    shows_whole_prompt,
    size_of,
    version_1_digest,
)
from routefit_core.wire.messages import Speaker, read_entry
from routefit_core.wire.prompts import Prompt, utf8_bytes

_RETRY_SECONDS = 300  # An unexplained failure is only a guess at an overflow, so it is soon tested again.
_MOST_SKIPS = 16
_ADVICE_LIFETIMES = 24  # An old limit bars no route, but still says when to summarise: for a day, by default.


@frozen
class Sketch:
    """Enough to recognise a conversation that has changed: a digest of its last message but one, and its size."""

    anchor: str
    size: Size


@frozen
class Fingerprint:
    """A request's digest and its number of messages.

    `may_shrink` says that it ended in a turn with text that a chat template drops once the user speaks again.
    `settled` is its digest without its last message and without the digits of its system text, which may be a clock.
    `last_bytes` is the size of that message, and `last_kinds` says how many of those bytes are of each kind.
    """

    digest: str
    length: int
    may_shrink: bool = False
    settled: str | None = None
    last_bytes: int = 0
    last_kinds: tuple[int, ...] = field(default=(), kw_only=True)
    sketch: Sketch | None = None
    is_version_1: bool = False


@frozen
class Draft:
    """The request that one route is about to get. Without `digests`, it neither uses nor leaves evidence."""

    prompt: Prompt
    digests: Digests | None = field(repr=False)

    @property
    def is_whole(self) -> bool:
        """Whether the model should get all of this request, and no more."""
        return self.digests is not None or shows_whole_prompt(self.prompt)

    def fingerprint(self, sketch: Sketch | None) -> Fingerprint | None:
        length = len(self.prompt.messages)
        if self.digests is None or (digest := self.digests.exact(length)) is None:
            return None
        last = self.prompt.entry(-1)
        # A host may take media out of a message that has been answered, and no byte count shows what that saves.
        settled = None if last.has_media else self.digests.settled(length)
        may_shrink = not last.opens_turn and self._turn_may_shrink()
        return Fingerprint(
            digest=digest,
            length=length,
            may_shrink=may_shrink,
            settled=settled,
            last_bytes=utf8_bytes(last.text),
            last_kinds=bytes_by_kind(last.text),
            sketch=sketch,
        )

    def sketch(self) -> Sketch | None:
        if self.digests is None:
            return None
        newest = list(islice(message_digests(self.prompt), 2))
        is_first_message = len(self.prompt.messages) - self.prompt.head_length < 2
        # Hosts often rewrite the last message once it has been answered, so the one before it is surer.
        return Sketch(anchor=newest[0 if is_first_message else 1], size=size_of(self.prompt))

    def extends(self, earlier: Fingerprint) -> bool:
        """The proof: this request equals the earlier one, or only adds messages to it."""
        if self.digests is None or earlier.length > len(self.prompt.messages):
            return False
        if earlier.is_version_1:
            return version_1_digest(self.prompt, earlier.length) == earlier.digest
        return self.digests.exact(earlier.length) == earlier.digest

    def nearly_extends(self, earlier: Fingerprint) -> bool:
        """It adds messages, and only the digits of the head or the earlier request's last message have changed."""
        if self.digests is None or earlier.settled is None or earlier.length >= len(self.prompt.messages):
            return False
        return self.digests.settled(earlier.length) == earlier.settled

    def resembles(self, earlier: Fingerprint, spare_bytes: int = 0) -> bool:
        """It still has the earlier request's last message but one, and is no smaller but for `spare_bytes`."""
        if self.digests is None or earlier.sketch is None:
            return False
        before = earlier.sketch.size
        now = size_of(self.prompt)
        return (
            now.text_bytes + spare_bytes >= before.text_bytes
            and now.non_ascii_bytes + spare_bytes >= before.non_ascii_bytes
            and now.opaque_messages >= before.opaque_messages
            and earlier.sketch.anchor in message_digests(self.prompt)
        )

    def may_have_shrunk(self, earlier: Fingerprint) -> bool:
        added = self.prompt.entries_from(earlier.length) if earlier.may_shrink else ()
        return any(entry.speaker is Speaker.USER for entry in added)

    def _turn_may_shrink(self) -> bool:
        for entry in map(read_entry, reversed(self.prompt.messages)):
            if entry.speaker is Speaker.ASSISTANT and (entry.has_reasoning or any(entry.texts)):
                return True
            if entry.opens_turn:
                break
        return False


@frozen
class Counted:
    """The route served the request and counted its prompt.

    `missing_tokens` is how far the count was below its lower bound: too little to show a cut, but it adds up.
    `is_doubtful` says that an estimate suggested a cut. The count is then only a lower bound.
    `is_rough` says that it was below that bound although nothing was cut.
    """

    tokens: int
    answer_tokens: int = field(default=0, eq=False, repr=False)
    missing_tokens: int = field(default=0, eq=False, repr=False)
    is_doubtful: bool = field(default=False, repr=False)
    is_rough: bool = field(default=False, eq=False, repr=False)


@frozen
class Overflowed:
    """The route refused the request as too long: for its prompt alone, or perhaps with the output that it asked for."""

    prompt_alone: bool
    output_tokens: int | None = None
    excess_tokens: int = 0


@frozen
class Cut:
    """The route answered from part of the prompt. The whole would have taken at least `least_tokens`."""

    least_tokens: int


@frozen
class Failing:
    """The route gave an unexplained 4xx this many times in a row, and is passed over for `skips_left` more steps."""

    times: int = 1
    skips_left: int = 0

    def again(self) -> Failing:
        """The route is passed over for 4 steps, then 8, and then 16 at a time."""
        times = self.times + 1
        return Failing(times=times, skips_left=min(2 ** min(times, _MOST_SKIPS), _MOST_SKIPS))


Finding = Counted | Overflowed | Cut | Failing


@frozen
class Evidence:
    """A route's latest finding. Times are seconds since the epoch.

    `reported_tokens` is the limit that a capacity service gave at the time. `passed_over` says that a later route of
    the chain then served. Only a route that is known to cut has a `scale`, which is for estimates of size.
    """

    route_key: str
    fingerprint: Fingerprint
    finding: Finding
    taken_at: int
    reported_tokens: int | None = None
    passed_over: bool = False
    scale: int | None = None


@frozen
class LearnedLimit:
    """A limit that a refusal stated, or else the most that was served just before an overflow.

    It describes the route, so it outlives the request.
    """

    route_key: str
    tokens: int
    taken_at: int
    is_stated: bool = True
    reported_tokens: int | None = None


@frozen
class ViewStart:
    """The view that last answered, and the number of messages that the history had when it first did."""

    digest: str
    history_length: int


class Withheld(IntEnum):
    """What middleware after routefit has been seen to keep from the model. The values are stored."""

    NOTHING = 0
    WORDS = 1
    MESSAGES = 2


@frozen
class OutputCap:
    """The most output that a refusal said that a route allows, and when."""

    tokens: int
    stated_at: int


@frozen
class LastSize:
    """The tokens of a route's last request, for `at_tokens`, and the bytes that the request had when it was sent."""

    tokens: int
    text_bytes: int


@frozen
class Habits:
    """What a route has shown of itself that is about neither one request nor its window.

    `summary_failed_at` is the number of messages that the conversation had when the route last failed to summarise it,
    and `summary_failures` how many times in a row it has. `has_rough_counts` says that a count of its has shown that
    they can't be judged. It has a `last_size` only if its last answer left no evidence about the request as routefit
    sent it: it reported no count, or later middleware trimmed the request.
    """

    route_key: str
    taken_at: int = 0
    summary_failed_at: int = 0
    summary_failures: int = 0
    output_cap: OutputCap | None = None
    is_ollama: bool = False
    probe_failed_at: int | None = None
    has_rough_counts: bool = False
    last_size: LastSize | None = None

    def output_cap_tokens(self, now: int, policy: RoutingPolicy) -> int | None:
        cap = self.output_cap
        return cap.tokens if cap and is_fresh(cap.stated_at, now, policy.evidence_seconds) else None


@frozen
class Window:
    """All that is known now of one route's window.

    `lookup` is what the services say. `current` adds a limit that the server stated, and is what judges the route and
    sizes its references. `likely` says when to summarise. That bars no route, so weaker and older knowledge counts.
    `recent` is a learned limit that is still fresh.
    """

    lookup: Capacity | Missing
    current: Capacity | Missing
    likely: Capacity | None
    recent: LearnedLimit | None = None

    @property
    def trusted_tokens(self) -> int | None:
        """The limit, if it is sure enough to put the route off."""
        return _trusted_tokens(self.current)

    @property
    def reported_tokens(self) -> int | None:
        return _trusted_tokens(self.lookup)

    @property
    def likely_tokens(self) -> int:
        return self.likely.limit_tokens if self.likely else 0

    @property
    def cutting_tokens(self) -> int | None:
        """Where the route would cut. The most that it lately served is rounded up to a power of two, as windows are."""
        is_observed = self.recent and self.likely and self.likely.source is Source.OBSERVED
        return next_power_of_two(self.likely_tokens) if is_observed else self.trusted_tokens

    @property
    def is_stated(self) -> bool:
        """Whether the server itself has lately told its window."""
        return self.recent is not None and self.recent.is_stated


def window_of(lookup: Capacity | Missing, limit: LearnedLimit | None, now: int, policy: RoutingPolicy) -> Window:
    reported = lookup if isinstance(lookup, Capacity) else None
    is_usable = limit and is_fresh(limit.taken_at, now, policy.evidence_seconds * _ADVICE_LIFETIMES)
    if not limit or not is_usable or has_more_room(lookup, limit.reported_tokens, limit):
        return Window(lookup, lookup, reported)
    recent = limit if is_fresh(limit.taken_at, now, policy.evidence_seconds) else None
    if limit.is_stated:
        stated = with_stated_limit(lookup, limit.tokens)
        return Window(lookup=lookup, current=stated if recent else lookup, likely=stated, recent=recent)
    is_confirmed = reported and reported.may_skip and confirms(limit.tokens, reported.limit_tokens)
    likely = reported if is_confirmed else Capacity(limit.tokens, source=Source.OBSERVED)
    return Window(lookup=lookup, current=lookup, likely=likely, recent=recent)


def confirms(served_tokens: int, limit_tokens: int) -> bool:
    """The last count before an overflow is a little under the window, so it agrees with any limit up to twice that."""
    return limit_tokens < 2 * served_tokens


def next_power_of_two(least: int) -> int:
    """
    >>> next_power_of_two(2_048), next_power_of_two(2_049)
    (2048, 4096)
    """
    return 1 << (least - 1).bit_length()


def has_more_room(lookup: Capacity | Missing, then_reported: int | None, limit: LearnedLimit | None) -> bool:
    """Say whether a service now reports more than it did then, or the server more than its refusal stated."""
    is_live = isinstance(lookup, Capacity) and lookup.source is Source.SERVER
    earlier_tokens = then_reported or (limit.tokens if limit and limit.is_stated and is_live else None)
    return earlier_tokens is not None and (_trusted_tokens(lookup) or 0) > earlier_tokens


def _trusted_tokens(capacity: Capacity | Missing) -> int | None:
    return capacity.limit_tokens if isinstance(capacity, Capacity) and capacity.may_skip else None


def finding_for(evidence: Evidence | None, draft: Draft, now: int, policy: RoutingPolicy) -> Finding | None:
    """The route's finding, if it is fresh and still says something about this request."""
    if evidence is None or not is_fresh(evidence.taken_at, now, policy.evidence_seconds):
        return None
    finding = evidence.finding
    if isinstance(finding, Failing):
        is_recent = is_fresh(evidence.taken_at, now, _RETRY_SECONDS)
        if not (finding.skips_left and evidence.passed_over and is_recent):
            return None
    if isinstance(finding, Overflowed) and not finding.prompt_alone:
        before = finding.output_tokens
        asked = draft.prompt.settings.output_tokens
        # A request that names no output gets the server's default, which can't be compared with a number.
        if asked != before and (asked is None or before is None or asked < before):
            return None
    return finding if is_about(evidence, draft) else None


def is_about(evidence: Evidence, draft: Draft) -> bool:
    """Say whether a request is the same conversation as the evidence's, and no smaller."""
    fingerprint = evidence.fingerprint
    finding = evidence.finding
    # No token is shorter than a byte, so losing fewer bytes than the excess can't have made room.
    spare_bytes = finding.excess_tokens if isinstance(finding, Overflowed) else 0
    is_same = draft.extends(fingerprint) or draft.resembles(fingerprint, spare_bytes)
    return is_same and not draft.may_have_shrunk(fingerprint)


def is_fresh(taken_at: int, now: int, seconds: int) -> bool:
    # Workers' clocks differ, so a time a little ahead of ours counts too.
    return abs(now - taken_at) < seconds
