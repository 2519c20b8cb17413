"""What a run reads from its database and writes to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

import tvm

import database
from space.analysis.workload import Workload
from space.cpu import Cpu
from space.knobs import Config
from tuner.measure.job import Outcome, Speeds, Timing
from tuner.search.lookup import stored_workload
from tuner.search.settings import Settings
from tuner.search.strategies import Proposal
from tuner.search.task_state import TaskState, Timed

_STORED_WINNERS = 64
_STORED_SETTINGS = ("time_s", "trials", "seed", "strategy", "exact")


class RunRecords:
    """Making one starts a run in the store."""

    def __init__(
        self, store: database.Store, settings: Settings, runs: Sequence[TaskState], cpu: Cpu
    ) -> None:
        self._store, self._exact = store, settings.exact
        chosen = {name: getattr(settings, name) for name in _STORED_SETTINGS}
        versions = version("tensor-tuner"), tvm.__version__
        tasks = [_described(run, cpu) for run in runs]
        self._run_id = store.start_run(database.RunInfo(settings.source, chosen, *versions, tasks))

    def incumbent(self, run: TaskState) -> Timed | None:
        best = self._store.best(run.task.key, run.machine, self._exact)
        return Timed.of(best) if best else None

    def history(self, run: TaskState) -> list[database.Record]:
        return self._store.history(run.task.key, run.machine)

    def winners(self) -> Iterator[tuple[Workload, Config]]:
        """Of the workloads tuned last, on any machine."""
        for stored, record in self._store.winners(_STORED_WINNERS):
            # A damaged workload costs a hint and nothing more.
            with contextlib.suppress(ValueError, KeyError, TypeError, RuntimeError):
                yield stored_workload(stored), Config.from_dict(record.config)

    def add_trial(
        self, run: TaskState, proposal: Proposal, outcome: Outcome, elapsed_s: float
    ) -> int:
        timing = next(iter(outcome.timings), None)
        trial = database.Trial(
            run_id=self._run_id,
            name=run.task.name,
            workload=run.task.key,
            machine=run.machine,
            config=proposal.config.to_dict(),
            exact=proposal.config.exact,
            status=outcome.status.value,
            reason=outcome.reason,
            latency_s=timing.latency_s if timing else None,
            timings_s=timing.samples_s if timing else [],
            reference_s=outcome.speeds.reference_s if outcome.speeds else None,
            predicted=proposal.score,
            elapsed_s=elapsed_s,
            program=timing.program if timing else None,
        )
        return self._store.add_trial(trial)

    def retime(self, finalists: Sequence[Timed], timings: Sequence[Timing]) -> None:
        retimings = [
            database.Retiming(
                record_id=timed.record_id,
                latency_s=timed.latency_s,
                timings_s=timing.samples_s,
                reference_s=timed.reference_s,
                confirmed=timed.confirmed,
                program=timing.program if timed.confirmed else None,
            )
            for timed, timing in zip(finalists, timings, strict=True)
        ]
        self._store.retime(retimings)

    def finish(self, wall_s: float, speeds: Speeds | None, phases_s: Mapping[str, float]) -> None:
        peak = speeds.peak_flops_per_s if speeds else None
        bandwidth = speeds.bandwidth_bytes_per_s if speeds else None
        self._store.finish_run(self._run_id, wall_s, peak, bandwidth, dict(phases_s))


def _described(run: TaskState, cpu: Cpu) -> database.RunTask:
    task, constants = run.task, list(run.spec.constants)
    workload = database.Workload(
        task.key, run.spec.func_json, constants, task.flops, task.bytes_moved
    )
    machine = database.Machine(run.machine, cpu.name, sorted(cpu.features), cpu.threads, task.cache)
    return database.RunTask(task.name, task.count, workload, machine)
