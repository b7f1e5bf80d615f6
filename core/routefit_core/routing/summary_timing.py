"""Decide, before a call, whether a summary goes first, and for which route. ADR 0023 has the rules."""

from enum import Enum, auto
from fractions import Fraction

from routefit_core.compaction.boundaries import boundaries_of, holds_current_results
from routefit_core.compaction.summaries import Summary
from routefit_core.compaction.timing import is_due
from routefit_core.compaction.views import view_of
from routefit_core.fallback.evidence import Counted, is_about
from routefit_core.fallback.verdicts import Verdict
from routefit_core.routes import Reading, Route
from routefit_core.routing.actions import LookUp
from routefit_core.routing.before_call import shape
from routefit_core.routing.overtaking import has_one_given_way
from routefit_core.routing.state import Call, Progress, Try, Writing
from routefit_core.routing.summarising import start_summary
from routefit_core.wire.digests import size_of
from routefit_core.wire.prompts import Prompt, text_bytes
from routefit_core.wire.view_frames import USER_LABELS

_WORTHWHILE = Fraction(3, 4)
"""A new view must be at most this much of the present one, and of the window of a route that it wins back."""


class _Need(Enum):
    """How much the route in hand needs a summary."""

    NONE = auto()
    DUE = auto()
    """Its window is nearly full, but the summary can wait for a better moment."""
    FORCED = auto()
    """It is full and no better route is left, or its count is past the host's `at_tokens`."""


def summary_to_write(progress: Progress, call: Call, *, is_full: bool) -> Writing | LookUp | None:
    """One for an earlier route that it would win back, or else for the route in hand if that needs one.

    A `LookUp` means that the answer depends on a later route's window. `is_full` says that the route in hand is being
    asked only as a last resort.
    """
    if not progress.pacing.allows_summary(is_needed=False):
        return None
    need = _need_of(progress, call, is_full=is_full)
    for target in _targets(progress, call.route, need):
        wins_back = target != call.route
        may_wait = wins_back or need is not _Need.FORCED
        writing = _if_worth_it(progress, target, wins_back=wins_back, may_wait=may_wait)
        if writing is None:
            continue
        # A summary already covers some of this turn's tool results. A model that loses more may only fetch them again,
        # so a larger route is preferred to another summary.
        if may_wait and _has_lost_current_results(progress, target):
            later = _routes_after(progress, target)
            if unknown := [route for route in later if route not in progress.lookups]:
                return LookUp(unknown[0])
            has_larger = any(progress.room_tokens(route) > progress.room_tokens(target) for route in later)
            if has_larger or progress.turn.is_open:
                continue
        return writing if writing.writers else None
    return None


def asked_summary(progress: Progress, in_hand: Route) -> Writing | None:
    """The host wants a summary now. It is for the first route that it would win back, or else for the one in hand."""
    for lost in _targets(progress, in_hand, _Need.NONE):
        if writing := _if_worth_it(progress, lost, wins_back=True, may_wait=False):
            return writing
    return start_summary(progress, in_hand, boundaries_of(progress.history(in_hand)).before_last_answer)


def _need_of(progress: Progress, call: Call, *, is_full: bool) -> _Need:
    turn = progress.turn
    compaction = progress.compaction
    count = _last_count(progress, call)
    is_last_hope = is_full and not has_one_given_way(progress)
    if is_last_hope or _is_past_at_tokens(progress, call, count):
        return _Need.FORCED
    has_later_route = turn.is_open or call.route != (turn.pin or turn.chain[-1])
    if compaction.use_every_window and has_later_route:
        return _Need.NONE
    if is_full:
        return _Need.DUE
    if count is None:
        return _Need.NONE
    answer_tokens = count.answer_tokens + call.prompt.settings.thinking_tokens
    is_tight = is_due(Reading(call.route, count.tokens), answer_tokens, call.window.likely, turn.policy, compaction)
    return _Need.DUE if is_tight else _Need.NONE


def _is_past_at_tokens(progress: Progress, call: Call, count: Counted | None) -> bool:
    last_size = progress.ledger.habits_of(call.route).last_size
    if last_size and size_of(call.prompt).text_bytes >= last_size.text_bytes:
        return progress.compaction.is_early(Reading(call.route, last_size.tokens))
    return count is not None and progress.compaction.is_early(Reading(call.route, count.tokens))


def _last_count(progress: Progress, call: Call) -> Counted | None:
    """The route's own latest count, if it is of this conversation as it still is."""
    evidence = progress.ledger.get(call.route)
    if evidence is None or not isinstance(evidence.finding, Counted):
        return None
    return evidence.finding if call.baseline or is_about(evidence, call.draft) else None


def _targets(progress: Progress, in_hand: Route, need: _Need) -> list[Route]:
    """Earlier routes that were skipped for size, and then the one in hand."""
    chain = progress.turn.chain
    skipped = [one.route for one in progress.attempts if isinstance(one, Verdict) and one.needs_compaction]
    lost = [route for route in skipped if chain.index(route) < chain.index(in_hand)]
    if need is not _Need.NONE:
        return [*lost, in_hand]
    return [] if progress.compaction.use_every_window else lost


def _if_worth_it(progress: Progress, route: Route, *, wins_back: bool, may_wait: bool) -> Writing | None:
    """Begin a summary if it would make the route's view a quarter shorter. The view that it would give shows that."""
    history = progress.history(route)
    shaped = shape(progress, Try(route)).value_or(None)
    if shaped is None:
        return None
    length = boundaries_of(history).before_last_answer
    summarised_length = shaped.view.summary.length if shaped.view.summary else 0
    if length <= summarised_length:
        return None
    sizing = progress.sizing(route)
    history_bytes = size_of(history).text_bytes
    window_bytes = sizing.limit_bytes or history_bytes
    most_bytes = window_bytes * _WORTHWHILE
    # A route that is too small for the system text and the tail is asked about at every step, so that is settled first.
    replaced = history.entries[history.head_length : history.position_after(length)]
    if wins_back and history_bytes - text_bytes(replaced) > most_bytes:
        return None

    writing = start_summary(progress, route, length)
    if writing is None:
        return None
    trial = writing.summary.with_parts(("",))
    if may_wait and _drops_the_newest_words(history, trial):
        return None
    new_size = size_of(view_of(shaped.history, trial, None, None).prompt)
    if wins_back and new_size.text_bytes > most_bytes:
        return None
    likely_summary_bytes = sizing.in_bytes(progress.reserve_tokens(route)) // 2
    new_bytes = new_size.weight_bytes + likely_summary_bytes
    return writing if new_bytes <= _WORTHWHILE * size_of(shaped.view.prompt).weight_bytes else None


def _drops_the_newest_words(history: Prompt, summary: Summary) -> bool:
    """Say whether the message that the model is working on would be left to the summary, as too long to show."""
    typed = [number for number, entry in enumerate(history.said) if entry.opens_turn and entry.is_typed and entry.text]
    if not typed or typed[-1] >= summary.length:
        return False
    shown_whole = [line.number for line in summary.shown if line.label in USER_LABELS and not line.end]
    return typed[-1] not in shown_whole


def _has_lost_current_results(progress: Progress, route: Route) -> bool:
    length = max((one.length for one in progress.summaries_of(route) if one.is_complete), default=0)
    return holds_current_results(progress.history(route), length)


def _routes_after(progress: Progress, route: Route) -> tuple[Route, ...]:
    chain = progress.turn.chain
    return () if progress.turn.pin else chain[chain.index(route) + 1 :]
