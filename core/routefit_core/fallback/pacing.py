"""Make a summary earn its price: after one is wasted, the next waits twice as long. ADR 0030 has the rules."""

from attrs import evolve, frozen

STEPS_TO_EARN = 8
"""A summary costs about as much as it saves in this many steps."""
_MOST_DOUBLINGS = 10  # One try in a thousand steps costs next to nothing.
_MOST_HANG_UPS = 2  # One may be chance. Two show that the host never waits for a summary.


@frozen
class Trial:
    """The newest summary, until it has earned its price. `since` is the step that wrote it."""

    digest: str
    since: int


@frozen(kw_only=True)
class Pacing:
    """`steps` counts a conversation's steps with compaction. No summary is begun up to step `waits_through`.

    `wasted` counts the summaries in a row that were cancelled, or voided while on trial. `hang_ups` counts those in a
    row that were cancelled although no route took the conversation without one.
    """

    steps: int = 0
    wasted: int = 0
    waits_through: int = 0
    hang_ups: int = 0
    trial: Trial | None = None

    def allows_summary(self, *, is_needed: bool) -> bool:
        """A summary `is_needed` if no route takes the conversation. That ends a wait, unless the host hangs up."""
        return self.steps > self.waits_through or (is_needed and self.hang_ups < _MOST_HANG_UPS)

    def at_next_step(self) -> Pacing:
        has_earned = self.trial is not None and self.steps - self.trial.since >= STEPS_TO_EARN
        if has_earned:
            return evolve(self, steps=self.steps + 1, wasted=0, trial=None)
        return evolve(self, steps=self.steps + 1)

    def after_waste(self) -> Pacing:
        """
        >>> [Pacing(steps=10, wasted=wasted).after_waste().waits_through for wasted in (0, 1, 2)]
        [12, 14, 18]
        """
        wasted = min(self.wasted + 1, _MOST_DOUBLINGS)
        return evolve(self, wasted=wasted, waits_through=self.steps + 2**wasted, trial=None)

    def if_cancelled(self, *, is_needed: bool) -> Pacing:
        """Nothing runs after a cancellation, so this is stored before a summary, and taken back when the step ends."""
        return evolve(self.after_waste(), hang_ups=self.hang_ups + 1 if is_needed else self.hang_ups)

    def after_writing(self, digest: str) -> Pacing:
        """A summary that lasted until the next one was written has done its job."""
        wasted = 0 if self.trial else self.wasted
        return evolve(self, wasted=wasted, hang_ups=0, trial=Trial(digest, since=self.steps))
