"""A worker's work on a job: build, check, time. It keeps what the next job may want again."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import tvm
import tvm_ffi
from tvm_ffi import serialization

from space.analysis.workload import Workload
from space.cpu import detect
from space.intrinsics.portable import portable
from space.knobs import Refused
from space.program import Program
from space.space import Space
from tuner.measure.fixture import Fixture, Guarded, StrayWrite, WrongResult
from tuner.measure.job import Job, Outcome, Speeds, Status, TaskSpec, Timing
from tuner.measure.native import Call, LoadedKernel, Native
from tuner.measure.probe import Probe

_SAMPLE_S = 100e-6  # calls shorter than this are timed in batches
_TURN_S = 0.006
_CLEAR_LOSER = 1.5
_KEPT_FIXTURE_BYTES = 256 << 20
_KEPT_PACKED_BYTES = 96 << 20
_KEPT_TASKS = 64
_STATUSES = {
    Refused: Status.REFUSED,
    WrongResult: Status.WRONG,
    StrayWrite: Status.CRASHED,
    MemoryError: Status.OUT_OF_MEMORY,
}


class Supervisor(Protocol):
    """The worker's connection to its pool."""

    def announce(self, phase: str, expected_s: float = 0, config_index: int | None = None) -> None:
        """Say what starts now, so that a crash or a hang can be put down to it."""

    def alone(self, expected_s: float) -> contextlib.AbstractContextManager[None]:
        """Wait until nothing else runs on the timing cores."""


class _Failure(Exception):
    def __init__(self, status: Status, reason: str, config_index: int | None) -> None:
        self.status, self.reason, self.config_index = status, reason, config_index


@dataclass
class _TaskCache:
    """What a worker keeps for one task."""

    spec: TaskSpec
    space: Space
    fixture: Fixture | None = None
    packers: dict[int, LoadedKernel] = field(default_factory=dict)


@dataclass
class _Checked:
    """A candidate that is right, and how to call it."""

    program: Program
    kernel: LoadedKernel
    call: Call
    constants: list[np.ndarray]
    first_call_s: float


class Trials:
    def __init__(self, supervisor: Supervisor, native: Native) -> None:
        self._supervisor, self._native = supervisor, native
        self._tasks: dict[str, _TaskCache] = {}  # the most recently used last
        self._packed: dict[tuple[object, ...], list[Guarded]] = {}  # likewise
        self._probe = functools.cache(functools.partial(Probe, native))
        self._phases_s: dict[str, float] = defaultdict(float)

    def run(self, job: Job) -> Outcome:
        self._phases_s.clear()
        try:
            task = self._task(job.spec)
            checked = [self._checked(task, job, index) for index in range(len(job.configs))]
            turns, speeds = [[[candidate.first_call_s]] for candidate in checked], None
            if job.turns:
                turns, speeds = self._time(job, checked)
            with self._phase("storage", Status.BUILD_FAILED):
                timings = tuple(_timing(job, *pair) for pair in zip(checked, turns, strict=True))
        except _Failure as failure:
            return Outcome(
                failure.status,
                failure.reason,
                phases_s=dict(self._phases_s),
                failed_config=failure.config_index,
            )
        return Outcome(Status.OK, timings=timings, speeds=speeds, phases_s=dict(self._phases_s))

    @contextlib.contextmanager
    def _phase(
        self, name: str, failing_as: Status, expected_s: float = 0, index: int | None = None
    ) -> Iterator[None]:
        """CPU time, the linker's too, since a worker stands still while another one times."""

        def used_s() -> float:
            return time.thread_time() + sum(os.times()[2:4])

        self._supervisor.announce(name, expected_s, index)
        started_s = used_s()
        try:
            yield
        except Exception as error:  # from TVM, LLVM or a user's sketch: a status, whatever it is
            kind = MemoryError if "bad_alloc" in str(error) else type(error)
            status = next((s for k, s in _STATUSES.items() if issubclass(kind, k)), failing_as)
            reason = (str(error).strip().splitlines() or [""])[-1][:500]
            if kind not in (WrongResult, StrayWrite):
                reason = f"{type(error).__name__}: {reason}"
            raise _Failure(status, reason, index) from error
        finally:
            self._phases_s["check" if name == "reference" else name] += used_s() - started_s

    def _task(self, spec: TaskSpec) -> _TaskCache:
        task = self._tasks.pop(spec.key, None)
        if task is None or task.fixture is None:
            with self._phase("reference", Status.NO_REFERENCE):
                if task is None:
                    func = serialization.from_json_graph_str(spec.func_json)  # no upgrades
                    workload = Workload(func, spec.constants, spec.sizes)
                    extensions = pickle.loads(spec.extensions)
                    task = _TaskCache(spec, Space(workload, spec.cpu, extensions=extensions))
                self._make_room(2 * spec.tensor_bytes)
                build = functools.partial(self._build, spec, runs_once=True)
                task.fixture = Fixture(task.space.workload, spec.inputs, build)
        self._tasks[spec.key] = task
        return task

    def _make_room(self, size_bytes: int) -> None:
        for key in list(self._tasks)[:-_KEPT_TASKS]:
            del self._tasks[key]
        for task in reversed(self._tasks.values()):
            size_bytes += task.fixture.size_bytes if task.fixture else 0
            if size_bytes > _KEPT_FIXTURE_BYTES:
                task.fixture = None

    def _build(
        self,
        spec: TaskSpec,
        name: object,
        make: Callable[[], tvm.tirx.PrimFunc],
        runs_once: bool = False,
    ) -> LoadedKernel:
        if (host := detect(spec.cpu.threads)).runs_code_for(spec.cpu):
            return self._native.kernel((spec.key, name), make, spec.cpu, runs_once)
        return self._native.kernel((spec.key, name), lambda: portable(make()), host, runs_once)

    def _checked(self, task: _TaskCache, job: Job, index: int) -> _Checked:
        config, spec, fixture = job.configs[index], task.spec, task.fixture
        assert fixture is not None
        with self._phase("build", Status.BUILD_FAILED, index=index):
            stored = job.programs.get(config)
            program = Program.from_json(stored) if stored else task.space.replay(config).program()
            program.check_signature(task.space.workload)
            kernel = self._build(spec, stored or config, lambda: program.main)
            recipe = 0 if program.pack is None else tvm_ffi.structural_hash(program.pack)
            if recipe and recipe not in task.packers:
                task.packers[recipe] = self._build(spec, recipe, lambda: program.pack, True)

        own = [fixture.arguments[i].array for i in program.arguments]
        constants = [fixture.arguments[i].array for i in program.arguments if i in spec.constants]
        checked: list[_Checked] = []

        def run(on_usual_inputs: bool) -> list[Guarded]:
            packed = self._pack(task, program, recipe, on_usual_inputs) if recipe else []
            arrays = [guarded.array for guarded in packed]
            call = kernel.on(own + arrays, spec.sizes)
            checked[:] = [_Checked(program, kernel, call, constants + arrays, call(1))]
            return packed

        with self._phase("check", Status.CRASHED, fixture.reference_s, index):
            fixture.check(run, config.exact)
        return checked[0]

    def _pack(self, task: _TaskCache, program: Program, recipe: int, keep: bool) -> list[Guarded]:
        """Most candidates of a task pack its constants in one of a few ways."""
        assert task.fixture is not None
        key, kept = (task.spec.key, recipe, *program.pack_arguments), self._packed if keep else {}
        if (packed := kept.pop(key, None)) is None:
            packed = [Guarded(shape, dtype) for shape, dtype in program.packed]
            constants = [task.fixture.arguments[i] for i in program.pack_arguments]
            task.packers[recipe].on([guarded.array for guarded in constants + packed])(1)
        kept[key] = packed
        while sum(g.bytes.size for some in kept.values() for g in some) > _KEPT_PACKED_BYTES:
            del kept[next(iter(kept))]
        return packed

    def _time(
        self, job: Job, checked: Sequence[_Checked]
    ) -> tuple[list[list[list[float]]], Speeds]:
        """For each candidate, the samples of each of its turns."""
        with self._phase("build", Status.BUILD_FAILED):
            probe = self._probe(job.spec.cpu)
        turns: list[list[list[float]]] = [[] for _ in checked]
        with self._supervisor.alone(4 * job.turns * sum(c.first_call_s for c in checked)):
            started_s = time.perf_counter()
            peak = probe.peak_flops_per_s()
            for _ in range(job.turns):
                for candidate, samples in zip(checked, turns, strict=True):
                    samples.append(self._turn(candidate, job, probe))
                peak = max(peak, probe.peak_flops_per_s(bursts=1))
            speeds = probe.speeds(peak)
            self._phases_s["timing"] += time.perf_counter() - started_s
        return turns, speeds

    def _turn(self, candidate: _Checked, job: Job, probe: Probe) -> list[float]:
        """Seconds for each call, from a few milliseconds of them."""
        evicted = candidate.constants if job.spec.cold else []

        def sample(calls: int) -> float:
            for array in evicted:
                self._native.evict(array)
            if evicted:
                probe.wake()
            return max(candidate.call(calls), 1e-9)

        warming_s = sample(1)
        if warming_s > 0.05 and warming_s > _CLEAR_LOSER * job.best_s:
            return [warming_s]  # too long for a cold cache to be the cause
        ends_s = time.perf_counter() + _TURN_S
        samples = [sample(1)]
        calls = 1 if evicted else max(1, int(_SAMPLE_S / samples[0]))
        samples = [sample(calls)] if calls > 1 else samples
        while min(samples) < _CLEAR_LOSER * job.best_s and len(samples) < 15:
            if time.perf_counter() > ends_s and len(samples) >= (3 if samples[0] < 0.05 else 1):
                break
            samples.append(sample(calls))
        return samples


def _timing(job: Job, candidate: _Checked, turns: list[list[float]]) -> Timing:
    # Noise only ever slows a turn down, and it comes in spells.
    latency_s = min(map(statistics.median, turns))
    if latency_s > 1.1 * job.best_s:  # no final is likely to want it again
        candidate.kernel.discard()
    program = candidate.program.to_json() if latency_s < job.keep_below_s else None
    return Timing(latency_s, [sample for turn in turns for sample in turn], program)
