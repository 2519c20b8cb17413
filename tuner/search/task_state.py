"""One task within a run: its search, its records, and its finalists."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from database import Record
from space.cpu import Cpu
from space.knobs import Config, Refused
from tasks.task import Task
from tuner.measure.job import Job, Outcome, Speeds, TaskSpec, Timing
from tuner.search.result import TaskResult
from tuner.search.scheduler import Progress
from tuner.search.strategies import NOISE, RandomSearch

FINALISTS, FINAL_TURNS = 3, 3
_SLOW_FINAL, _MOST_FINALS = 1.06, 3
_LUCKIEST = 2  # no timing is too short by more than this factor
_CONTENDING = 1.4  # a drift of 30% can hide the best this far behind the leader


@dataclass
class Timed:
    """A good record."""

    record_id: int
    config: Config
    latency_s: float
    reference_s: float
    confirmed: bool = False

    @property
    def cost(self) -> float:
        """The latency in probes, which a drift of the machine's speed leaves as it is."""
        return self.latency_s / self.reference_s

    @classmethod
    def of(cls, record: Record) -> Timed:
        assert record.latency_s is not None
        config = Config.from_dict(record.config)
        return cls(record.id, config, record.latency_s, record.reference_s or 1, record.confirmed)


class TaskState:
    def __init__(self, task: Task, cpu: Cpu, exact: bool) -> None:
        self.task, self._cpu, self._exact = task, cpu, exact
        self.machine = cpu.machine_key(task.cache)
        self.progress = Progress(task.count, task.flops + 10 * task.bytes_moved)
        self.search: RandomSearch | None = None  # made for its first trial
        self.incumbent: Timed | None = None  # the database's best when the run began
        self.fresh: list[Timed] = []
        self.failures: Counter[str] = Counter()
        self._finals_s: list[float] = []  # the winning time of each

    @functools.cached_property
    def spec(self) -> TaskSpec:
        return TaskSpec.of(self.task, self._cpu)

    @property
    def best(self) -> Timed | None:
        """As the database ranks them."""
        timed = [*self.fresh, *filter(None, [self.incumbent])]
        return min(timed, key=lambda t: (not t.confirmed, t.latency_s), default=None)

    def trial(self, config: Config) -> Job:
        best_s = self.progress.latency_s or float("inf")
        # An exact record can be a best too, for the look-ups that ask for one.
        rivals = [t.latency_s for t in self.fresh if t.config.exact or not config.exact]
        return Job(self.spec, (config,), 1, best_s, min(rivals, default=float("inf")))

    def add_trial(self, record_id: int, config: Config, outcome: Outcome) -> None:
        assert self.search is not None
        # The first trial also pays for the task's reference, which no later one does.
        spent_s = sum(s for phase, s in outcome.phases_s.items() if phase != "check" or self.fresh)
        if outcome.speeds is None:
            self.failures[f"{outcome.status}: {outcome.reason}"] += 1
            self.progress.add_trial(None, spent_s)
            self.search.tell(config, None)
            return
        timed = Timed(record_id, config, outcome.timings[0].latency_s, outcome.speeds.reference_s)
        self.fresh.append(timed)
        self.progress.add_trial(timed.latency_s, spent_s)
        self.search.tell(config, timed.cost)

    def update_bound(self, speeds: Speeds) -> None:
        """Not from one trial's `speeds`: a slow probe would settle the task for good."""
        assert self.search is not None
        cpu, size_bytes = self._cpu, self.task.bytes_moved
        flops_per_cycle = cpu.threads * cpu.vector_units * 2 * cpu.vector_bytes / 4
        computing_s = self.search.least_cycles * flops_per_cycle / speeds.peak_flops_per_s
        # The probe's copy misses the L2, so what fits the L2 may go faster.
        fits = size_bytes < cpu.l2_bytes * cpu.threads
        moving_s = size_bytes / speeds.bandwidth_bytes_per_s / (4 if fits else 1)
        self.progress.bound_s = max(computing_s, moving_s)

    @functools.cached_property
    def finalists(self) -> list[Timed]:
        """The incumbent, and the leaders by plain time and by time relative to the probe.

        A disturbance can hit the kernel and miss the probe, or the other way round, so neither
        order can be trusted alone.
        """
        if not self.fresh:
            return []
        orders = [_contenders(self.fresh, attrgetter(name)) for name in ("cost", "latency_s")]
        in_turn = filter(None, itertools.chain(*itertools.zip_longest(*orders)))
        chosen = list({timed.record_id: timed for timed in in_turn}.values())[:FINALISTS]
        return [*filter(self._can_replay, filter(None, [self.incumbent])), *chosen]

    def _can_replay(self, timed: Timed) -> bool:
        """Not if other sketches made it. It then stays the best until a new record is faster."""
        assert self.search is not None
        try:
            self.search.space.replay(timed.config)
        except Refused:
            return False
        return True

    def final(self) -> Job:
        return Job(self.spec, tuple(timed.config for timed in self.finalists), FINAL_TURNS)

    @property
    def wants_rematch(self) -> bool:
        """A slow spell can last through all the turns of a final, and then decides it by luck."""
        assert self.progress.latency_s is not None
        is_slow = min(self._finals_s) > _SLOW_FINAL * self.progress.latency_s
        return is_slow and len(self._finals_s) < _MOST_FINALS

    def crown(self, timings: Sequence[Timing], speeds: Speeds) -> bool:
        """Take a final's result, unless an earlier one ran faster. Returns whether it was taken.

        The incumbent stays unless it lost by more than the noise.
        """
        self._finals_s.append(min(timing.latency_s for timing in timings))
        if self._finals_s[-1] > min(self._finals_s):
            return False
        finalists = self.finalists
        for timed, timing in zip(finalists, timings, strict=True):
            timed.latency_s, timed.reference_s = timing.latency_s, speeds.reference_s
        winner = min(finalists, key=lambda t: t.latency_s * (1 - NOISE * (t is self.incumbent)))
        for timed in finalists:
            timed.confirmed = timed is winner
        return True

    def result(self) -> TaskResult:
        task, best = self.task, self.best
        failure = None
        if best is None:
            commonest = self.failures.most_common(1)
            failure = commonest[0][0] if commonest else "the run ended before its first trial did"
        latency_s = best.latency_s if best else None
        return TaskResult(
            task, task.name, task.count, task.flops, self.progress.trials, latency_s, failure
        )


def _contenders(records: Sequence[Timed], measure: Callable[[Timed], float]) -> list[Timed]:
    """The first few, if they are near the runner-up: the leader may be a lucky outlier."""
    leaders = heapq.nsmallest(FINALISTS, records, key=measure)
    leader, runner_up = measure(leaders[0]), measure(leaders[:2][-1])
    limit = _CONTENDING * min(runner_up, _LUCKIEST * leader)
    return [timed for timed in leaders if measure(timed) <= limit]
