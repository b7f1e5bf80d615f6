"""Guess a request's size on a route that would cut it without a word. ADR 0027 has the rules.

A route that refuses has the last word, and needs no guess. A cut can hide in a count that looks honest, so for these
routes alone the text is measured in units, and the route's own counts say how many tokens a unit takes.
"""

import re

from attrs import frozen

from routefit_core.capacity import Source
from routefit_core.fallback.evidence import Counted, Evidence, Habits, LearnedLimit, Window, is_fresh
from routefit_core.fallback.fingerprints import Draft
from routefit_core.fallback.policy import RoutingPolicy
from routefit_core.fallback.spoilage import Baseline
from routefit_core.routes import Route
from routefit_core.wire.digests import settings_text
from routefit_core.wire.ollama import is_ollama

FIRST_SCALE = 1_000
"""A scale is the tokens that a route makes of 1,000 units."""
_LEAST_SCALE, _MOST_SCALE = 500, 3_000
_PRIOR_UNITS = 256
_MESSAGE_UNITS = 4
_LEAST_WINDOW_TOKENS = 2_048
_WORD = r" ?(?:[A-Za-z][a-z]{0,10}|[\u0080-\u07ff]{1,3})"
_MARKS = r" ?(?:[-=_*#.]{4,32}|[!-/:-@\[-`{-~]{1,3})"
_UNIT = re.compile(rf"{_WORD}|{_MARKS}|\s{{1,16}}|.")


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


def cutting_limit(window: Window, limit: LearnedLimit | None, now: int, policy: RoutingPolicy) -> int | None:
    """Where the route would cut. The most that it lately served is rounded up to a power of two, as windows are."""
    is_recent = limit is not None and is_fresh(limit.taken_at, now, policy.evidence_seconds)
    if is_recent and window.likely and window.likely.source is Source.OBSERVED:
        return _power_of_two(window.likely.limit_tokens)
    return window.trusted_tokens


def is_doubtful(tokens: int, estimate: Estimate, limit_tokens: int | None, earlier: Evidence | None) -> bool:
    """Say whether a count may hide a cut: it is a window to the token, or stops under one that the estimate passed."""
    if tokens >= max(_LEAST_WINDOW_TOKENS, limit_tokens or 0) and tokens.bit_count() == 1:
        return True
    if limit_tokens is not None:
        return estimate.tokens > max(limit_tokens, tokens * 10 // 9)
    last = earlier.finding if earlier and isinstance(earlier.finding, Counted) else Counted(0)
    window_tokens = _power_of_two(max(last.tokens, _LEAST_WINDOW_TOKENS))
    if tokens > window_tokens and last.is_doubtful:
        return False  # The window that was feared is not there, so it is the estimate that was wrong.
    return estimate.tokens > max(window_tokens, _power_of_two(tokens), tokens * 33 // 32)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
