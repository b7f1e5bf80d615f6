"""Sends that overlap on one conversation (ADR 0014)."""

import pytest

from routefit_core import Ledger
from routefit_core.fallback.evidence import Counted, Evidence, Fingerprint, Habits, LearnedLimit


def noted(at, length=1, tokens=9):
    return Ledger((Evidence("route", Fingerprint("digest", length), Counted(tokens), at),))


@pytest.mark.parametrize(
    ("before", "ours", "theirs", "merged"),
    [
        (noted(5), noted(5), noted(1), noted(1)),
        (noted(5), noted(5), Ledger(), Ledger()),
        (noted(5), noted(1), noted(5), noted(1)),
        (noted(5), noted(6), Ledger(), noted(6)),
        (noted(5), Ledger(), noted(6), noted(6)),
        (noted(5), noted(7), noted(6, 9), noted(7)),
        (noted(5), noted(6, 9), noted(7), noted(7)),
        (noted(5), noted(6, 2), noted(6, 3), noted(6, 3)),
        (noted(5), noted(6, tokens=1), noted(6, tokens=2), noted(6, tokens=1)),
    ],
)
def test_a_send_changes_only_what_it_learned_and_the_later_then_the_longer_wins(before, ours, theirs, merged):
    assert theirs.merged(before, ours) == merged


def test_limits_are_merged_like_findings():
    old, new, other = LearnedLimit("a", 1, 5), LearnedLimit("a", 2, 6), LearnedLimit("b", 3, 5)
    assert Ledger(limits=(new, other)).merged(Ledger(), Ledger(limits=(old,))).limits == (new, other)
    assert Ledger(limits=(old, other)).merged(Ledger(), Ledger(limits=(new,))).limits == (new, other)


def test_a_send_keeps_another_s_note_of_a_failed_summary_unless_it_changed_that_itself():
    theirs, later = (Ledger(habits=(Habits("route", 5, length, 1),)) for length in (7, 9))
    assert [theirs.merged(Ledger(), ours).habits for ours in (noted(5), later)] == [theirs.habits, later.habits]


def test_a_send_keeps_another_s_note_of_the_view_unless_it_changed_that_itself():
    theirs, later = Ledger(view=("a", 7)), Ledger(view=("b", 9))
    assert [theirs.merged(Ledger(), ours).view for ours in (noted(5), later)] == [theirs.view, later.view]
