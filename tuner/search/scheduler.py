"""Which task gets the next trial."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner.search.strategies import NOISE

_NEAR_BOUND = 1.03
_PATIENCE = 60  # trials without a gain
_HOPELESS = 12  # failures before any kernel


@dataclass(eq=False)
class Progress:
    """What the scheduler knows about a task."""

    count: int
    size: float  # a guess at its latency, in any unit, for the time before it has one
    latency_s: float | None = None
    bound_s: float = 0.0  # of compute or of bandwidth
    trials: int = 0
    pending: int = 0
    since_gain: int = 0
    spent_s: float = 0.0
    is_closed: bool = False  # its space is exhausted, or it cannot run

    def add_trial(self, latency_s: float | None, spent_s: float) -> None:
        self.trials += 1
        self.spent_s += spent_s
        self.since_gain += 1
        if latency_s is not None and (self.latency_s is None or latency_s < self.latency_s):
            if self.latency_s is None or latency_s < self.latency_s * (1 - NOISE):
                self.since_gain = 0
            self.latency_s = latency_s

    @property
    def awaits_kernel(self) -> bool:
        """It has none, and its first few trials may still bring one."""
        return self.latency_s is None and self.trials < 3 and not self.is_closed

    @property
    def is_settled(self) -> bool:
        if self.latency_s is None:
            return self.trials >= _HOPELESS
        is_near_bound = self.trials >= 2 and self.latency_s <= self.bound_s * _NEAR_BOUND
        return is_near_bound or self.since_gain >= _PATIENCE

    @property
    def payoff(self) -> float:
        """The seconds of the model's latency that one more second of tuning should save."""
        assert self.latency_s is not None
        # Few kernels get near their bound, so a wide gap promises less than its width.
        gap_s = min(max(self.latency_s - self.bound_s, NOISE * self.latency_s), self.latency_s / 3)
        # The n-th draw is the best so far one time in n, and its margin shrinks too.
        tried = 1 + self.pending + (self.trials + self.since_gain) / 2
        trial_s = (self.spent_s + 0.2) / (self.trials + 2)
        return self.count * gap_s / tried**1.5 / trial_s


Scheduler = Callable[[Sequence[Progress], bool], Progress | None]


def by_payoff(tasks: Sequence[Progress], may_settle: bool) -> Progress | None:
    """A kernel for every task first, the largest first; then wherever a second saves most."""
    open_ = [progress for progress in tasks if not progress.is_closed]
    open_ = [s for s in open_ if not s.is_settled] or ([] if may_settle else open_)
    lacking = [progress for progress in open_ if progress.latency_s is None]
    tuned = [progress for progress in open_ if progress.latency_s is not None]
    if (unserved := [s for s in lacking if not s.pending]) or not tuned:
        return min(
            unserved or lacking,
            key=lambda s: (s.trials + s.pending, -s.count * s.size),
            default=None,
        )
    return max(tuned, key=lambda progress: progress.payoff)


def until_served(tasks: Sequence[Progress], may_settle: bool) -> Progress | None:
    """One trial at a time for each task that has no kernel yet, and nothing more."""
    lacking = (t for t in tasks if t.latency_s is None and not (t.is_closed or t.is_settled))
    return next((task for task in lacking if not task.pending), None)


def round_robin(tasks: Sequence[Progress], may_settle: bool) -> Progress | None:
    """The baseline that `by_payoff` has to beat."""
    open_ = [progress for progress in tasks if not progress.is_closed]
    return min(open_, key=lambda progress: progress.trials + progress.pending, default=None)
