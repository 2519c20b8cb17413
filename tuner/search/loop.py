"""The tuning loop.

    scheduler picks a task -> its search proposes a Config -> the runner builds, checks and times
          ^                                                                  |
          +------- the search and the ranker learn <- the record is committed

Several trials are under way at once. The run ends by re-timing each task's finalists in turns.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from cost_model.ranker import Ranker
from database import Store
from space.knobs import Config
from space.space import Space
from tasks.task import Task
from tuner.measure.job import Job, Outcome, Runner, Speeds, Status
from tuner.search.result import Result
from tuner.search.run_records import RunRecords
from tuner.search.scheduler import Scheduler, by_payoff
from tuner.search.settings import Settings
from tuner.search.strategies import Heuristics, ModelSearch, Proposal, RandomSearch
from tuner.search.task_state import FINAL_TURNS, FINALISTS, TaskState, Timed
from tuner.search.transfer import Winners

log = logging.getLogger("tuner")

PHASES = ("search", "build", "check", "timing", "storage")
_FINISHING = 0.75  # the share of the budget after which the searches descend
_GRACE = 0.04  # the share of the budget by which the last re-timing may overrun it
_CALM_VACANCIES = 8  # with more places than this to fill, the search is what holds the run back
_POLL_S = 0.25


@dataclass(frozen=True)
class Parts:
    """What benchmarks and tests swap, to weigh one part against its baseline."""

    scheduler: Scheduler = by_payoff
    ranker: Ranker = field(default_factory=Ranker)
    heuristics: Heuristics = field(default_factory=Heuristics)
    confirms: bool = True
    clock: Callable[[], float] = time.monotonic


class Loop:
    """`on_change` is called between trials, when drawing a table disturbs no timing."""

    def __init__(
        self,
        tasks: Sequence[Task],
        settings: Settings,
        store: Store,
        runner: Runner,
        on_change: Callable[[Loop], None] = lambda loop: None,
        parts: Parts | None = None,
    ) -> None:
        self.settings, self._runner, self._on_change = settings, runner, on_change
        self._parts = parts or Parts()
        self.tasks = [TaskState(task, runner.cpu, settings.exact) for task in tasks]
        self.interrupt = threading.Event()
        self.trials = 0
        self._speeds: deque[Speeds] = deque(maxlen=max(9, len(tasks)))
        self._phases_s = dict.fromkeys(PHASES, 0.0)
        self._under_way: dict[Job, Callable[[Outcome], None]] = {}
        self._winners = Winners()
        self._good_trials_s: Counter[str] = Counter()  # by phase
        with self._phase("storage"):
            self._records = RunRecords(store, settings, self.tasks, runner.cpu)

    @property
    def elapsed_s(self) -> float:
        return self._parts.clock() - self.settings.started_s

    @property
    def speeds(self) -> Speeds | None:
        """The machine at its best beside the last few timings, as latencies are best turns too."""
        return max(self._speeds, key=lambda speeds: speeds.peak_flops_per_s, default=None)

    @property
    def peak_flops_per_s(self) -> float | None:
        return speeds.peak_flops_per_s if (speeds := self.speeds) else None

    @property
    def progress(self) -> float:
        time_s, trials = self.settings.time_s or math.inf, self.settings.trials or math.inf
        return min(1.0, max(self.elapsed_s / time_s, self.trials / trials))

    def run(self) -> Result:
        self._resume()
        ended_by = self._explore()
        self._retime_finalists()
        with self._phase("storage"):
            self._records.finish(self.elapsed_s, self.speeds, self._phases_s)
        ended_by = "interrupt" if self.interrupt.is_set() else ended_by
        results = [task.result() for task in self.tasks]
        return Result(results, self.elapsed_s, ended_by, self.peak_flops_per_s, self._phases_s)

    def _resume(self) -> None:
        with self._phase("storage"):
            for run in self.tasks:
                if best := self._records.incumbent(run):
                    run.incumbent, run.progress.latency_s = best, best.latency_s
                    self._winners.add(run.task.workload, best.config)
        if self.settings.strategy == "model" and any(run.incumbent is None for run in self.tasks):
            with self._phase("search"):
                for workload, config in self._records.winners():
                    self._winners.add(workload, config)

    # Trials

    def _explore(self) -> str:
        while not self.interrupt.is_set():
            ended_by = self._submit_trials()
            if ended_by == "time" or (ended_by and not self._under_way):
                return ended_by
            self._collect()
        return "interrupt"

    def _submit_trials(self) -> str | None:
        """Fill the runner. Returns the reason if no more trials are to start."""
        time_s, trials = self.settings.time_s, self.settings.trials
        by_progress = {run.progress: run for run in self.tasks}
        hurried = self._runner.capacity - len(self._under_way) > _CALM_VACANCIES
        while not self.interrupt.is_set():
            if time_s is not None and self.elapsed_s + min(self._reserve_s(), time_s / 3) >= time_s:
                return "time"
            if len(self._under_way) >= self._runner.capacity:
                break
            if trials is not None and self.trials + len(self._under_way) >= trials:
                return "trials"
            with self._phase("search"):
                progress = self._parts.scheduler(list(by_progress), trials is None)
                if progress is None:
                    return "exhausted" if all(s.is_closed for s in by_progress) else "settled"
                run = by_progress[progress]
                run.search = run.search or self._start_search(run)
                proposal = run.search.ask(self.progress > _FINISHING, hurried)
            if proposal is None:
                progress.is_closed = True
                continue
            progress.pending += 1
            self._submit(run.trial(proposal.config), functools.partial(self._record, run, proposal))
        return None

    def _reserve_s(self) -> float:
        """The time to keep for the trials under way and for the finalists."""
        if any(run.progress.awaits_kernel for run in self.tasks):
            return 0
        good = max(1, sum(len(run.fresh) for run in self.tasks))
        build_s, check_s, timing_s = (self._good_trials_s[p] / good for p in PHASES[1:4])
        finalists = sum(min(FINALISTS, len(run.fresh)) for run in self.tasks)
        # Most finalists are still built, in the worker that first timed them.
        final_s = FINAL_TURNS * timing_s + check_s + build_s / 3
        return len(self._under_way) * (build_s + timing_s) + finalists * final_s

    def _start_search(self, run: TaskState) -> RandomSearch:
        task, settings, parts = run.task, self.settings, self._parts
        space = Space(task.workload, self._runner.cpu, settings.exact, task.extensions)
        rng = random.Random(f"{settings.seed} {task.key}")
        search = RandomSearch(space, rng)
        if settings.strategy == "model":
            transferred, cold = (
                functools.partial(self._winners.nearest, task.workload),
                run.spec.cold,
            )
            search = ModelSearch(space, rng, parts.ranker, cold, transferred, parts.heuristics)
        history = self._records.history(run)
        costs = [Timed.of(record).cost if record.latency_s else None for record in history]
        configs = [Config.from_dict(record.config) for record in history]
        search.resume(list(zip(configs, costs, strict=True)))
        run.failures.update(f"{r.status}: {r.reason}" for r in history if r.status != Status.OK)
        log.info("%s: set up, x%d, %d stored trials", task.name, task.count, len(history))
        return search

    def _record(self, run: TaskState, proposal: Proposal, outcome: Outcome) -> None:
        run.progress.pending -= 1
        if outcome.status is Status.NO_REFERENCE:
            run.progress.is_closed = True
            hint = "if it reads indices from data, give the Task inputs="
            run.failures[f"the unscheduled program cannot run ({outcome.reason}); {hint}"] += 1
            return
        with self._phase("storage"):
            record_id = self._records.add_trial(run, proposal, outcome, self.elapsed_s)
        self.trials += 1
        with self._phase("search"):
            run.add_trial(record_id, proposal.config, outcome)
            if outcome.timings and (speeds := self.speeds):
                run.update_bound(speeds)
                self._good_trials_s.update(outcome.phases_s)
                if outcome.timings[0].latency_s == run.progress.latency_s:
                    self._winners.add(run.task.workload, proposal.config)

    # Finals

    def _retime_finalists(self) -> None:
        """The heaviest tasks first, in case the time runs out."""
        deadline_s = (self.settings.time_s or math.inf) * (1 + _GRACE)
        by_weight = sorted(self.tasks, key=lambda r: -r.task.count * (r.progress.latency_s or 0))
        waiting = by_weight if self._parts.confirms else []
        while waiting or self._under_way:
            if self.interrupt.is_set() or self.elapsed_s >= deadline_s:
                return
            ready = next((run for run in waiting if not run.progress.pending), None)
            if ready is None or len(self._under_way) >= self._runner.capacity:
                self._collect()
                continue
            waiting.remove(ready)
            if ready.finalists:
                self._submit(ready.final(), functools.partial(self._confirm, ready, waiting))

    def _confirm(self, run: TaskState, waiting: list[TaskState], outcome: Outcome) -> None:
        if outcome.speeds is None:
            log.warning("%s: its finalists were not re-timed: %s", run.task.name, outcome.reason)
            return
        if run.crown(outcome.timings, outcome.speeds):
            with self._phase("storage"):
                self._records.retime(run.finalists, outcome.timings)
        if run.wants_rematch:
            waiting.append(run)

    # The runner

    def _submit(self, job: Job, on_outcome: Callable[[Outcome], None]) -> None:
        self._under_way[job] = on_outcome
        self._runner.submit(job)

    def _collect(self) -> None:
        for job, outcome in self._runner.collect(_POLL_S):
            for phase, seconds in outcome.phases_s.items():
                self._phases_s[phase] += seconds
            if outcome.speeds is not None:
                self._speeds.append(outcome.speeds)
            self._under_way.pop(job)(outcome)
        self._on_change(self)

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        started_s = self._parts.clock()
        yield
        self._phases_s[name] += self._parts.clock() - started_s
