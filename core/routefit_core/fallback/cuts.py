"""Tell an answer from a cut prompt, by a count's lower bound or by an estimate. ADRs 0022 and 0027 have the rules.

A route that refuses has the last word, and needs no guess. A cut can hide in a count that looks honest, so for a route
that cuts the text is measured in units, and its own counts say how many tokens a unit takes.
"""

import re
from fractions import Fraction

from attrs import frozen

from routefit_core.fallback.evidence import (
    Counted,
    Cut,
    Draft,
    Evidence,
    Fingerprint,
    Habits,
    is_about,
    next_power_of_two,
)
from routefit_core.routes import Capacity, Missing, Route
from routefit_core.wire.digests import bytes_by_kind, settings_text, size_of
from routefit_core.wire.messages import Entry
from routefit_core.wire.ollama import is_ollama
from routefit_core.wire.prompts import (
    PROSE_BYTES_PER_TOKEN,
    Prompt,
    fewest_tokens,
    system_entries,
    text_bytes,
    utf8_bytes,
)
from routefit_core.wire.replies import Answer, Stop

LEAST_WINDOW_TOKENS = 1_024  # Hardly any model is run with less.
_USUAL_WINDOW_TOKENS = 2_048  # The least that Ollama has had as its default

# For the most that a request can take
_TEMPLATE_TOKENS = 256  # A chat template's own text
_MESSAGE_TOKENS = 32  # Its marks around one message
_OPAQUE_TOKENS = 8_192  # An image, a file or a model's reasoning, whose size no text shows

# For judging a count. A clock, or a gateway's choice of upstream, moves an honest one a little.
_LEAST_SLACK_TOKENS = 8
_SLACK_SHARE = 128
_MOST_SLACK_TOKENS = 128
_NEXT_TO_NO_OUTPUT_TOKENS = 16  # An answer that ran out of room this soon had none.
_WELL_PAST = Fraction(11, 10)  # A count this far past a limit is no matter of rounding.
_LEAST_SHARE_KEPT = Fraction(9, 10)  # A message that is over a tenth new may be another text altogether.

# For estimates
FIRST_SCALE = 1_000
"""A scale is the tokens that a route makes of 1,000 units."""
_LEAST_SCALE = 500  # No tokenizer is outside these two, so a wrong count can't teach much.
_MOST_SCALE = 3_000
_PRIOR_UNITS = 256  # The old scale weighs as much as a text of this size.
_MESSAGE_UNITS = 4
_DOUBT_AT_A_KNOWN_LIMIT = Fraction(10, 9)  # The count is a tenth short of the estimate.
_DOUBT_AT_A_GUESSED_LIMIT = Fraction(33, 32)  # Nothing else would show a cut there, so 3% is enough.
_WORD = r" ?(?:[A-Za-z][a-z]{0,10}|[\u0080-\u07ff]{1,3})"
_MARKS = r" ?(?:[-=_*#.]{4,32}|[!-/:-@\[-`{-~]{1,3})"
_UNIT = re.compile(rf"{_WORD}|{_MARKS}|\s{{1,16}}|.")


@frozen
class Baseline:
    """What a request is known to take on one route: at least `tokens`, and the least for what was `added`."""

    tokens: int
    added: tuple[Entry, ...]

    def least_tokens(self, unless_within: int) -> int:
        """The lower bound. It leaves out the added text, and saves a scan, if that is too short to pass this number."""
        if text_bytes(self.added) <= (unless_within - self.tokens) * PROSE_BYTES_PER_TOKEN:
            return self.tokens
        return self.tokens + fewest_tokens(self.added)


def baseline_for(evidence: Evidence | None, draft: Draft) -> Baseline | None:
    """Build on the route's own last count, however old it is: a restart changes a window, but no tokenizer."""
    if evidence is None or not isinstance(finding := evidence.finding, Counted | Cut):
        return None
    tokens = finding.least_tokens if isinstance(finding, Cut) else finding.tokens + finding.missing_tokens
    earlier = evidence.fingerprint
    prompt = draft.prompt
    if draft.may_have_shrunk(earlier):
        return None
    if draft.extends(earlier):
        return Baseline(tokens, prompt.entries_from(earlier.length))
    if draft.nearly_extends(earlier):
        return _after_an_edit(tokens, earlier, prompt)
    return Baseline(tokens, ()) if isinstance(finding, Cut) and is_about(evidence, draft) else None


def _after_an_edit(tokens: int, earlier: Fingerprint, prompt: Prompt) -> Baseline:
    """The earlier request's last message may have changed. Each byte that it lost may have been a token.

    Its size alone would not show that: digits that give way to as many letters take far fewer tokens.
    """
    kinds_now = bytes_by_kind(prompt.entry(earlier.length - 1).text)
    kept_bytes = sum(map(min, earlier.last_kinds, kinds_now, strict=False))  # An older ledger has no kinds.
    is_rewritten = kept_bytes < sum(kinds_now) * _LEAST_SHARE_KEPT
    if is_rewritten:  # It counts as removed, and added anew.
        return Baseline(max(0, tokens - earlier.last_bytes), prompt.entries_from(earlier.length - 1))
    lost_bytes = earlier.last_bytes - kept_bytes
    return Baseline(max(0, tokens - lost_bytes), prompt.entries_from(earlier.length))


def from_nothing(draft: Draft) -> Baseline:
    """With no count to build on, the whole request counts as added."""
    return Baseline(0, (*system_entries(draft.prompt.settings), *draft.prompt.entries))


def most_tokens(draft: Draft, evidence: Evidence | None, habits: Habits) -> int:
    """The most that a request can take. No token is shorter than a byte."""
    prompt = draft.prompt
    count = evidence.finding if evidence and not habits.has_rough_counts else None
    if evidence and isinstance(count, Counted) and not count.is_doubtful and draft.extends(evidence.fingerprint):
        added = prompt.entries_from(evidence.fingerprint.length)
        text_tokens = count.tokens + count.missing_tokens + text_bytes(added)
    else:
        added = prompt.entries
        text_tokens = _TEMPLATE_TOKENS + size_of(prompt).text_bytes
    opaque = [entry for entry in added if entry.has_media or entry.has_reasoning]
    return text_tokens + _MESSAGE_TOKENS * len(added) + _OPAQUE_TOKENS * len(opaque)


def no_window_explains(tokens: int, draft: Draft, earlier: Evidence | None) -> bool:
    """Say whether a count is too small to come from a cut. A server that cuts still fills most of its window."""
    said = draft.prompt.entries
    is_tiny = tokens < LEAST_WINDOW_TOKENS // 4
    if is_tiny and tokens < fewest_tokens(said[-1:]):  # Every server keeps the newest message.
        return True
    if any(entry.has_media or entry.has_reasoning for entry in said):  # Such a message may be of any size.
        return False
    served_tokens = earlier.finding.tokens if earlier and isinstance(earlier.finding, Counted) else 0
    window_tokens = max(served_tokens, LEAST_WINDOW_TOKENS)
    had_room_for_any_message = tokens + max(utf8_bytes(entry.text) for entry in said) < window_tokens
    return tokens < window_tokens / 2 and had_room_for_any_message


def judge_count(
    tokens: int, answer: Answer, draft: Draft, baseline: Baseline | None, capacity: Capacity | Missing
) -> Counted | Cut:
    """Hold a route's count against the least that the whole request can take."""
    if not draft.is_whole:  # The server may shorten this prompt as the host has asked it to.
        return Counted(tokens)
    least_tokens = (baseline or from_nothing(draft)).least_tokens(unless_within=tokens)
    slack_tokens = min(_LEAST_SLACK_TOKENS + tokens // _SLACK_SHARE, _MOST_SLACK_TOKENS)
    # A prompt that takes the very last token of the window was cut to it.
    fills_window = isinstance(capacity, Capacity) and tokens == capacity.window_tokens
    if fills_window or tokens < least_tokens - slack_tokens:
        return Cut(max(least_tokens, tokens + slack_tokens + 1))
    return Counted(tokens, answer_tokens=answer.output_tokens or 0, missing_tokens=max(0, least_tokens - tokens))


def is_empty_from_a_full_window(answer: Answer, asked_tokens: int | None, is_nearly_full: bool, limit: int = 0) -> bool:
    """A reasoning model that spent the output it was given also ends with no text, and is not meant."""
    if answer.stop is Stop.WINDOW_FULL or (limit and (answer.prompt_tokens or 0) > limit * _WELL_PAST):
        return True
    written = answer.output_tokens
    if answer.stop is not Stop.LENGTH or (asked_tokens is not None and (written or 0) >= asked_tokens):
        return False
    return is_nearly_full or (written is not None and written <= _NEXT_TO_NO_OUTPUT_TOKENS)


@frozen
class Estimate:
    """A request as `counted_tokens` that its route has counted before, and `units` that it has not."""

    counted_tokens: int
    units: int
    scale: int
    is_plain_text: bool

    @property
    def tokens(self) -> int:
        return self.counted_tokens + self.units * self.scale // 1_000

    def scale_after(self, tokens: int) -> int:
        """Learn from the route's count of the whole request. A short text moves the scale only a little."""
        if not self.is_plain_text:
            return self.scale
        scale = (1_000 * (tokens - self.counted_tokens) + _PRIOR_UNITS * self.scale) // (self.units + _PRIOR_UNITS)
        return min(max(scale, _LEAST_SCALE), _MOST_SCALE)


def scale_of(route: Route, evidence: Evidence | None, habits: Habits) -> int | None:
    """A route has a scale only if it is known to cut: by its earlier answers, or as Ollama."""
    if evidence and evidence.scale:
        return evidence.scale
    return FIRST_SCALE if habits.is_ollama or is_ollama(route) else None


def estimate_of(draft: Draft, baseline: Baseline | None, scale: int) -> Estimate:
    added = baseline.added if baseline else draft.prompt.entries
    texts = [entry.text for entry in added]
    if baseline is None:
        texts.append(settings_text(draft.prompt.settings))
    units = sum(len(_UNIT.findall(text)) for text in texts) + _MESSAGE_UNITS * len(added)
    is_plain_text = not any(entry.has_media or entry.has_reasoning for entry in added)
    return Estimate(
        counted_tokens=baseline.tokens if baseline else 0, units=units, scale=scale, is_plain_text=is_plain_text
    )


def is_exactly_a_window(tokens: int) -> bool:
    """Windows are nearly always powers of two, and a message that is cut fills one to the last token."""
    return tokens >= _USUAL_WINDOW_TOKENS and tokens == next_power_of_two(tokens)


def is_doubtful(tokens: int, estimate: Estimate, limit_tokens: int | None, earlier: Evidence | None) -> bool:
    """Say whether a count may hide a cut, on a route that is known to cut at `limit_tokens`, or somewhere."""
    if is_exactly_a_window(tokens) and tokens >= (limit_tokens or 0):
        return True
    if limit_tokens is not None:
        return estimate.tokens > limit_tokens and estimate.tokens > tokens * _DOUBT_AT_A_KNOWN_LIMIT

    # With no limit known, the window is guessed to be the least power of two that holds every count so far.
    last = earlier.finding if earlier and isinstance(earlier.finding, Counted) else Counted(0)
    last_guess_tokens = next_power_of_two(max(last.tokens, _USUAL_WINDOW_TOKENS))
    if last.is_doubtful and tokens > last_guess_tokens:
        return False  # The route has passed the window that was feared, so it is the estimate that is wrong.
    guess_tokens = max(last_guess_tokens, next_power_of_two(tokens))
    return estimate.tokens > guess_tokens and estimate.tokens > tokens * _DOUBT_AT_A_GUESSED_LIMIT
