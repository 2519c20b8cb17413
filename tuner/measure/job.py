"""What goes to a runner, and what comes back."""

from __future__ import annotations

import enum
import sys
import zlib
from dataclasses import dataclass, field
from typing import Protocol

import cloudpickle
import numpy as np
import tvm

from space.cpu import Cpu
from space.extensions import Extensions
from space.knobs import Config
from tasks.task import Task


class Status(enum.StrEnum):
    OK = "ok"
    REFUSED = "refused"
    BUILD_FAILED = "build_failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    WRONG = "wrong"
    OUT_OF_MEMORY = "out_of_memory"
    # The unscheduled program failed, so no Config is to blame and nothing is recorded.
    NO_REFERENCE = "no_reference"


@dataclass(frozen=True, eq=False)
class TaskSpec:
    """A task as a worker needs it."""

    key: str
    func_json: str
    constants: tuple[int, ...]
    sizes: tuple[int, ...]
    inputs: list[np.ndarray] | None  # None for random ones
    bytes_moved: int
    cold: bool
    extensions: bytes
    cpu: Cpu

    @classmethod
    def of(cls, task: Task, cpu: Cpu) -> TaskSpec:
        workload, extensions = task.workload, _by_value(task.extensions)
        return cls(
            f"{workload.key} {task.cache} {cpu.threads} {zlib.crc32(extensions)}",
            tvm.ir.save_json(task.func),
            workload.constants,
            workload.sizes,
            task.draw_inputs(np.random.default_rng(0)),
            workload.bytes_moved,
            task.cache == "cold",
            extensions,
            cpu,
        )


def _by_value(extensions: Extensions) -> bytes:
    """Users' functions travel as code: a worker cannot import their script or notebook."""
    functions: list[object] = [sketch.apply for sketch in extensions.sketches]
    functions += [intrinsic.implementation for intrinsic in extensions.intrinsics]
    modules = {sys.modules.get(getattr(function, "__module__", "")) for function in functions}
    for module in filter(None, modules):
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(extensions))
    finally:
        for module in filter(None, modules):
            cloudpickle.unregister_pickle_by_value(module)


@dataclass(frozen=True, eq=False)
class Job:
    """Build and check each Config, then time them in turns. A trial is one Config, for one turn."""

    spec: TaskSpec
    configs: tuple[Config, ...]
    turns: int = 1
    best_s: float = float("inf")  # a candidate far slower than this is dropped after one run
    keep_below_s: float = float("inf")  # a candidate faster than this comes back with its program


@dataclass(frozen=True)
class Speeds:
    """What the machine could do while a job was timed."""

    reference_s: float  # the time of the fixed FMA probe
    peak_flops_per_s: float
    bandwidth_bytes_per_s: float


@dataclass(frozen=True)
class Timing:
    latency_s: float
    samples_s: list[float]
    program: str | None = None


@dataclass(frozen=True)
class Outcome:
    status: Status
    reason: str | None = None
    timings: tuple[Timing, ...] = ()  # one for each Config, if the status is OK
    speeds: Speeds | None = None
    phases_s: dict[str, float] = field(default_factory=dict)


class Runner(Protocol):
    """Runs jobs somewhere. Each job that is submitted comes back from `collect` once."""

    @property
    def cpu(self) -> Cpu:
        """The CPU that times."""

    @property
    def capacity(self) -> int:
        """How many jobs to keep submitted so that no worker waits."""

    def submit(self, job: Job) -> None: ...

    def collect(self, timeout_s: float) -> list[tuple[Job, Outcome]]:
        """Wait for jobs to end. Nothing is timed on the caller's cores outside this call."""

    def close(self) -> None:
        """Abandon the jobs that are left."""
