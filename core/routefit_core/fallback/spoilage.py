"""Tell an answer from a cut prompt, or an empty one from a full window. ADR 0022 has the rules."""

from attrs import frozen

from routefit_core.capacity import Capacity, Missing
from routefit_core.fallback.evidence import Counted, Cut, Evidence, Habits, is_about
from routefit_core.fallback.fingerprints import Draft
from routefit_core.wire.messages import Entry
from routefit_core.wire.replies import Answer, Stop
from routefit_core.wire.sizes import floor_tokens, size_of, system_entries, text_bytes, utf8_bytes

LEAST_WINDOW_TOKENS = 1_024
_TEMPLATE_TOKENS = 256
_MESSAGE_TOKENS = 32
_OPAQUE_TOKENS = 8_192
_HONEST_BYTES_PER_TOKEN = 4
_NEXT_TO_NO_OUTPUT_TOKENS = 16


@frozen
class Baseline:
    """What a request is known to take on one route: at least `tokens`, and the floor of what was `added`."""

    tokens: int
    added: tuple[Entry, ...]

    def least_tokens(self, unless_within: int) -> int:
        """The lower bound. It leaves out the added text, and saves a scan, if that is too short to pass this number."""
        if text_bytes(self.added) <= (unless_within - self.tokens) * _HONEST_BYTES_PER_TOKEN:
            return self.tokens
        return self.tokens + floor_tokens(self.added)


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
    if tokens < min(LEAST_WINDOW_TOKENS // 4, floor_tokens(said[-1:])):
        return True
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


def is_empty_from_a_full_window(
    answer: Answer, asked_tokens: int | None, is_nearly_full: bool, limit_tokens: int | None = None
) -> bool:
    """A reasoning model that spent the output it was given also ends with no text, and is not meant."""
    if not answer.is_empty:
        return False
    if answer.stop is Stop.WINDOW_FULL or (limit_tokens and (answer.prompt_tokens or 0) > limit_tokens * 11 // 10):
        return True
    written = answer.output_tokens
    if answer.stop is not Stop.LENGTH or (asked_tokens is not None and (written or 0) >= asked_tokens):
        return False
    return is_nearly_full or (written is not None and written <= _NEXT_TO_NO_OUTPUT_TOKENS)
