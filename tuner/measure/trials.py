"""A worker's work on a job: build, check, time. It keeps what the next job may want again."""

from __future__ import annotations

import contextlib
import functools
import pickle
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import tvm
import tvm_ffi

from space.analysis.workload import Workload
from space.cpu import Cpu
from space.knobs import Config, Refused
from space.program import Program, build
from space.space import Space
from tuner.measure.fixture import Fixture, Guarded
from tuner.measure.job import Job, Outcome, Status, TaskSpec, Timing
from tuner.measure.probe import Probe
from tuner.measure.reference import reference_program

_SAMPLE_S = 100e-6  # calls shorter than this are timed in batches
_TURN_S = 0.008
_CLEAR_LOSER = 1.5
_KEPT_BUILDS = 4  # of each task, for re-timing its finalists
_KEPT_FIXTURE_BYTES = 256 << 20
_KEPT_PACKED_BYTES = 96 << 20
_KEPT_TASKS = 64


class Supervisor(Protocol):
    """The worker's line to its pool."""

    def announce(self, phase: str, expected_s: float = 0) -> None:
        """Say what starts now, so that a crash or a hang can be put down to it."""

    def alone(self, expected_s: float) -> contextlib.AbstractContextManager[None]:
        """Wait until nothing else runs on the timing cores."""


class _Failure(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason


@dataclass
class _Build:
    program: Program
    main: Any
    latency_s: float = float("inf")


@dataclass
class _Bench:
    """What a worker keeps for one task."""

    spec: TaskSpec
    space: Space
    reference: Any = None
    fixture: Fixture | None = None
    builds: dict[Config, _Build] = field(default_factory=dict)
    packers: dict[int, Any] = field(default_factory=dict)


@dataclass
class _Ready:
    """A checked candidate, and how to call it."""

    build: _Build
    call: Callable[[], None]
    constants: list[Any]
    first_call_s: float


class Trials:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._benches: dict[str, _Bench] = {}  # the most recently used last
        self._packed: dict[tuple[object, ...], list[Guarded]] = {}  # likewise
        self._probe = functools.cache(Probe)
        self._phases_s: Counter[str] = Counter()

    def run(self, job: Job) -> Outcome:
        self._phases_s = Counter()
        try:
            bench = self._bench(job.spec)
            ready = [self._prepare(bench, config) for config in job.configs]
            return self._time(job, bench, ready)
        except _Failure as failure:
            return Outcome(failure.status, failure.reason, phases_s=dict(self._phases_s))

    @contextlib.contextmanager
    def _phase(self, name: str, failing_as: Status, expected_s: float = 0) -> Iterator[None]:
        """CPU time, since a worker stands still while another one times."""
        self._supervisor.announce(name, expected_s)
        started = time.thread_time()
        try:
            yield
        except _Failure:
            raise
        except Exception as error:  # from TVM, LLVM or a user's sketch: a status, whatever it is
            lines = str(error).strip().splitlines() or [""]
            status = Status.REFUSED if isinstance(error, Refused) else failing_as
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                status = Status.OUT_OF_MEMORY
            raise _Failure(status, f"{type(error).__name__}: {lines[-1][:500]}") from error
        finally:
            self._phases_s["check" if name == "reference" else name] += time.thread_time() - started  # type: ignore[assignment]

    def _bench(self, spec: TaskSpec) -> _Bench:
        bench = self._benches.pop(spec.key, None)
        if bench is None or bench.fixture is None:
            with self._phase("reference", Status.NO_REFERENCE):
                if bench is None:
                    func = tvm.ir.load_json(spec.func_json)
                    workload = Workload(func, spec.constants, spec.sizes)
                    extensions = pickle.loads(spec.extensions)
                    bench = _Bench(spec, Space(workload, spec.cpu, extensions=extensions))
                    bench.reference = _compile(reference_program(workload.sized), spec.cpu)
                self._make_room(2 * spec.bytes_moved)
                bench.fixture = Fixture(bench.space.workload, spec.inputs, bench.reference)
        self._benches[spec.key] = bench
        return bench

    def _make_room(self, size_bytes: int) -> None:
        for key in list(self._benches)[:-_KEPT_TASKS]:
            del self._benches[key]
        for bench in reversed(self._benches.values()):
            size_bytes += bench.fixture.size_bytes if bench.fixture else 0
            if size_bytes > _KEPT_FIXTURE_BYTES:
                bench.fixture = None

    def _prepare(self, bench: _Bench, config: Config) -> _Ready:
        fixture = bench.fixture
        assert fixture is not None
        with self._phase("build", Status.BUILD_FAILED):
            if (built := bench.builds.get(config)) is None:
                program = bench.space.replay(config).program()
                built = bench.builds[config] = _Build(
                    program, _compile(program.main, bench.spec.cpu)
                )
            program = built.program
            recipe = 0 if program.pack is None else tvm_ffi.structural_hash(program.pack)
            if recipe and recipe not in bench.packers:
                bench.packers[recipe] = _compile(program.pack, bench.spec.cpu)
        with self._phase("check", Status.CRASHED, fixture.reference_s):
            packed = self._pack(bench, program, recipe) if recipe else []
            own = [fixture.arguments[i].tensor for i in program.arguments]
            call = functools.partial(built.main, *own, *(guarded.tensor for guarded in packed))
            fixture.spoil_outputs()
            started = time.perf_counter()
            call()
            first_call_s = time.perf_counter() - started
            if damage := fixture.damage(packed):
                raise _Failure(Status.CRASHED, damage)
            if difference := fixture.difference(config.exact):
                raise _Failure(Status.WRONG, difference)
        constants = [fixture.arguments[i] for i in program.arguments if i in bench.spec.constants]
        return _Ready(built, call, [guarded.tensor for guarded in constants + packed], first_call_s)

    def _pack(self, bench: _Bench, program: Program, recipe: int) -> list[Guarded]:
        """Most candidates of a task pack its constants in one of a few ways."""
        assert bench.fixture is not None
        key = bench.spec.key, recipe, *program.pack_arguments
        if (packed := self._packed.pop(key, None)) is None:
            packed = [Guarded(shape, dtype) for shape, dtype in program.packed]
            constants = [bench.fixture.arguments[i] for i in program.pack_arguments]
            bench.packers[recipe](*(guarded.tensor for guarded in constants + packed))
        self._packed[key] = packed
        while (
            sum(g.bytes.size for kept in self._packed.values() for g in kept) > _KEPT_PACKED_BYTES
        ):
            del self._packed[next(iter(self._packed))]
        return packed

    def _time(self, job: Job, bench: _Bench, ready: Sequence[_Ready]) -> Outcome:
        with self._phase("build", Status.BUILD_FAILED):
            probe = self._probe(job.spec.cpu)
        turns: list[list[list[float]]] = [[] for _ in ready]
        with self._supervisor.alone(4 * job.turns * sum(r.first_call_s for r in ready)):
            started = time.perf_counter()
            peak = probe.peak_flops_per_s()
            for _ in range(job.turns):
                for candidate, samples in zip(ready, turns, strict=True):
                    samples.append(_turn(candidate, job, probe))
                peak = max(peak, probe.peak_flops_per_s())
            speeds = probe.speeds(peak)
            self._phases_s["timing"] += time.perf_counter() - started  # type: ignore[assignment]
        timings = []
        with self._phase("storage", Status.BUILD_FAILED):
            for candidate, samples in zip(ready, turns, strict=True):
                # Noise only ever slows a turn down, and it comes in spells.
                candidate.build.latency_s = latency_s = min(map(statistics.median, samples))
                program = (
                    candidate.build.program.to_json() if latency_s < job.keep_below_s else None
                )
                timings.append(Timing(latency_s, [s for turn in samples for s in turn], program))
        fastest = sorted(bench.builds.items(), key=lambda item: item[1].latency_s)
        bench.builds = dict(fastest[:_KEPT_BUILDS])
        return Outcome(Status.OK, None, tuple(timings), speeds, dict(self._phases_s))


def _compile(func: tvm.tirx.PrimFunc, cpu: Cpu) -> Any:
    return build(func, cpu, checks_arguments=False)[str(func.attrs["global_symbol"])]


def _turn(candidate: _Ready, job: Job, probe: Probe) -> list[float]:
    """Seconds for each call, from a few milliseconds of them."""
    call, cold = candidate.call, job.spec.cold and candidate.constants

    def sample(calls: int) -> float:
        if cold:
            tvm.get_global_func("cache_flush_cpu_non_first_arg")(0, *candidate.constants)
            probe.wake()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - started) / calls

    warming_s = sample(1)
    if warming_s > 0.05 and warming_s > _CLEAR_LOSER * job.best_s:
        return [warming_s]  # too long for a cold cache to be the cause
    ends = time.perf_counter() + _TURN_S
    samples = [sample(1)]
    calls = 1 if cold else max(1, int(_SAMPLE_S / samples[0]))
    samples = [sample(calls)] if calls > 1 else samples
    while min(samples) < _CLEAR_LOSER * job.best_s and len(samples) < 15:
        if time.perf_counter() > ends and len(samples) >= (3 if samples[0] < 0.05 else 1):
            break
        samples.append(sample(calls))
    return samples
