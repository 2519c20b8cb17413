"""One task within a run: its space, its search, and the trials so far."""

from __future__ import annotations

import functools
import math
from collections import Counter

from space.cpu import Cpu
from space.knobs import Config, Refused
from space.space import Space
from tasks.task import Task
from tuner.measure.job import Job, Outcome, Speeds, TaskSpec
from tuner.search.finals import Timed
from tuner.search.result import TaskResult
from tuner.search.scheduler import Progress
from tuner.search.strategies import RandomSearch


class TaskState:
    def __init__(self, task: Task, cpu: Cpu, exact: bool) -> None:
        self.task, self._cpu, self._exact = task, cpu, exact
        self.machine = cpu.machine_key(task.cache)
        self.progress = Progress(count=task.count, size=task.flops + 10 * task.bytes_moved)
        self.search: RandomSearch | None = None  # made for its first trial
        self.fresh: list[Timed] = []  # this run's good records
        self.failures: Counter[str] = Counter()

    @functools.cached_property
    def spec(self) -> TaskSpec:
        return TaskSpec.of(self.task, self._cpu)

    @functools.cached_property
    def space(self) -> Space:
        return Space(self.task.workload, self._cpu, self._exact, self.task.extensions)

    def can_replay(self, config: Config) -> bool:
        try:
            self.space.replay(config)
        except Refused:  # other sketches made it
            return False
        return True

    def trial(self, config: Config, turns: int) -> Job:
        # An exact record can be a best too, for the look-ups that ask for one.
        rivals = [t.latency_s for t in self.fresh if t.config.exact or not config.exact]
        return Job(
            spec=self.spec,
            configs=(config,),
            turns=turns,
            best_s=self.progress.latency_s or math.inf,
            keep_below_s=min(rivals, default=math.inf),
        )

    def add_trial(self, record_id: int, config: Config, outcome: Outcome) -> None:
        assert self.search is not None
        # The first trial also pays for the task's reference, which no later one does.
        spent_s = sum(s for phase, s in outcome.phases_s.items() if phase != "check" or self.fresh)
        if not outcome.timings:
            self.failures[f"{outcome.status}: {outcome.reason}"] += 1
            self.progress.add_trial(None, spent_s)
            self.search.tell(config, None)
            return
        reference_s = outcome.speeds.reference_s if outcome.speeds else 1
        self.fresh.append(Timed(record_id, config, outcome.timings[0].latency_s, reference_s))
        self.progress.add_trial(self.fresh[-1].latency_s, spent_s)
        self.search.tell(config, self.fresh[-1].cost)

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

    def result(self, latency_s: float | None) -> TaskResult:
        task, failure = self.task, None
        if latency_s is None:
            commonest = self.failures.most_common(1)
            failure = commonest[0][0] if commonest else "the run ended before its first trial did"
        return TaskResult(
            task=task,
            name=task.name,
            count=task.count,
            flops=task.flops,
            trials=self.progress.trials,
            latency_s=latency_s,
            failure=failure,
        )
