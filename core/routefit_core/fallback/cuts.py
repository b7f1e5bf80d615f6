"""Tell an answer from a cut prompt, by a count's lower bound or by an estimate. ADRs 0022 and 0027 have the rules.

A route that refuses has the last word, and needs no guess. A cut can hide in a count that looks honest, so for a route
that cuts the text is measured in units, and its own counts say how many tokens a unit takes.
"""

import re

from attrs import frozen

from routefit_core.fallback.evidence import Counted, Cut, Draft, Evidence, Habits, Window, is_about
from routefit_core.routes import Capacity, Missing, Route, Source
from routefit_core.wire.digests import settings_text, size_of
from routefit_core.wire.messages import Entry
from routefit_core.wire.ollama import is_ollama
from routefit_core.wire.prompts import fewest_tokens, system_entries, text_bytes, utf8_bytes
from routefit_core.wire.replies import Answer, Stop

LEAST_WINDOW_TOKENS = 1_024
_TEMPLATE_TOKENS = 256
_MESSAGE_TOKENS = 32
_OPAQUE_TOKENS = 8_192
_HONEST_BYTES_PER_TOKEN = 4
_NEXT_TO_NO_OUTPUT_TOKENS = 16
FIRST_SCALE = 1_000
"""A scale is the tokens that a route makes of 1,000 units."""
_LEAST_SCALE, _MOST_SCALE = 500, 3_000
_PRIOR_UNITS = 256
_MESSAGE_UNITS = 4
_USUAL_WINDOW_TOKENS = 2_048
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
        if text_bytes(self.added) <= (unless_within - self.tokens) * _HONEST_BYTES_PER_TOKEN:
            return self.tokens
        return self.tokens + fewest_tokens(self.added)


def baseline_for(evidence: Evidence | None, draft: Draft) -> Baseline | None:
    """Build on the route's own last count, however old it is: a restart changes a window, but no tokenizer."""
    if evidence is None or not isinstance(finding := evidence.finding, Counted | Cut):
        return None
    tokens = finding.least_tokens if isinstance(finding, Cut) else finding.tokens + finding.missing_tokens
    earlier, prompt = evidence.fingerprint, draft.prompt
    if draft.may_have_shrunk(earlier):
        return None
    if draft.extends(earlier):
        return Baseline(tokens, prompt.entries_from(earlier.length))
    if draft.nearly_extends(earlier):
        removed_bytes = earlier.last_bytes - utf8_bytes(prompt.entry(earlier.length - 1).text)
        if -removed_bytes > earlier.last_bytes:  # Most of that message is new, so all of it counts as added.
            return Baseline(max(0, tokens - earlier.last_bytes), prompt.entries_from(earlier.length - 1))
        return Baseline(max(0, tokens - max(0, removed_bytes)), prompt.entries_from(earlier.length))
    return Baseline(tokens, ()) if isinstance(finding, Cut) and is_about(evidence, draft) else None


def from_nothing(draft: Draft) -> Baseline:
    """With no count to build on, the whole request counts as added."""
    return Baseline(0, (*system_entries(draft.prompt.settings), *draft.prompt.entries))


def most_tokens(draft: Draft, evidence: Evidence | None, habits: Habits) -> int:
    """The most that a request can take. No token is shorter than a byte."""
    prompt, count = draft.prompt, evidence.finding if evidence and not habits.has_rough_counts else None
    if evidence and isinstance(count, Counted) and not count.is_doubtful and draft.extends(evidence.fingerprint):
        added = prompt.entries_from(evidence.fingerprint.length)
        tokens = count.tokens + count.missing_tokens + text_bytes(added)
    else:
        added, tokens = prompt.entries, _TEMPLATE_TOKENS + size_of(prompt).text_bytes
    return tokens + sum(_MESSAGE_TOKENS + _OPAQUE_TOKENS * (one.has_media or one.has_reasoning) for one in added)


def no_window_explains(tokens: int, draft: Draft, earlier: Evidence | None) -> bool:
    """A server keeps the newest message, and drops no more than it must. So no cut leaves a count this small."""
    served_tokens = earlier.finding.tokens if earlier and isinstance(earlier.finding, Counted) else 0
    window_tokens, said = max(served_tokens, LEAST_WINDOW_TOKENS), draft.prompt.entries
    if tokens < min(LEAST_WINDOW_TOKENS // 4, fewest_tokens(said[-1:])):
        return True
    if any(entry.has_media or entry.has_reasoning for entry in said):  # Such a message may be of any size.
        return False
    return 2 * tokens < window_tokens and tokens + max(utf8_bytes(entry.text) for entry in said) < window_tokens


def judge_count(
    tokens: int, answer: Answer, draft: Draft, baseline: Baseline | None, capacity: Capacity | Missing
) -> Counted | Cut:
    """Hold a route's count against the least that the whole request can take."""
    if not draft.is_whole:  # The server may shorten this prompt as the host has asked it to.
        return Counted(tokens)
    least_tokens = (baseline or from_nothing(draft)).least_tokens(unless_within=tokens)
    # A clock, or a gateway's choice of upstream, moves an honest count a little.
    slack_tokens = 8 + min(tokens // 128, 120)
    # A prompt that takes the very last token of the window was cut to it.
    fills_window = isinstance(capacity, Capacity) and tokens == capacity.window_tokens
    if fills_window or tokens < least_tokens - slack_tokens:
        return Cut(max(least_tokens, tokens + slack_tokens + 1))
    return Counted(tokens, answer.output_tokens or 0, max(0, least_tokens - tokens))


def is_empty_from_a_full_window(answer: Answer, asked_tokens: int | None, is_nearly_full: bool, limit: int = 0) -> bool:
    """A reasoning model that spent the output it was given also ends with no text, and is not meant."""
    if answer.stop is Stop.WINDOW_FULL or (limit and (answer.prompt_tokens or 0) > limit * 11 // 10):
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
    texts = [entry.text for entry in added] + ([] if baseline else [settings_text(draft.prompt.settings)])
    units = sum(len(_UNIT.findall(text)) for text in texts) + _MESSAGE_UNITS * len(added)
    is_plain_text = not any(entry.has_media or entry.has_reasoning for entry in added)
    return Estimate(baseline.tokens if baseline else 0, units, scale, is_plain_text)


def cutting_limit(window: Window) -> int | None:
    """Where the route would cut. The most that it lately served is rounded up to a power of two, as windows are."""
    is_observed = window.recent and window.likely and window.likely.source is Source.OBSERVED
    return _power_of_two(window.likely_tokens) if is_observed else window.trusted_tokens


def is_doubtful(tokens: int, estimate: Estimate, limit_tokens: int | None, earlier: Evidence | None) -> bool:
    """Say whether a count may hide a cut: it is a window to the token, or stops under one that the estimate passed."""
    if tokens >= max(_USUAL_WINDOW_TOKENS, limit_tokens or 0) and tokens.bit_count() == 1:
        return True
    if limit_tokens is not None:
        return estimate.tokens > max(limit_tokens, tokens * 10 // 9)
    last = earlier.finding if earlier and isinstance(earlier.finding, Counted) else Counted(0)
    window_tokens = _power_of_two(max(last.tokens, _USUAL_WINDOW_TOKENS))
    if tokens > window_tokens and last.is_doubtful:
        return False  # The window that was feared is not there, so it is the estimate that was wrong.
    return estimate.tokens > max(window_tokens, _power_of_two(tokens), tokens * 33 // 32)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
