"""How every benchmark times. The machine's speed drifts, so all figures are ratios within turns."""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tvm

import tuner
from database import Store
from space.analysis import expressions as ex
from space.cpu import detect
from space.program import build
from tasks.task import Task, numpy_dtype
from tuner.measure.fixture import random_array
from tuner.measure.probe import Probe
from tuner.runtime import arrays
from tuner.runtime.threads import use_threads
from tuner.search.lookup import find_program

CPU = detect()
TURNS = 5
_BURST_STEPS = 5_000_000  # 10 ms or more, on any CPU that exists

Turn = Callable[[], float | list[float]]  # gives the seconds of a kernel, or of each of a model's


def heading(title: str) -> None:
    print(f"{title}, on {CPU.threads} threads of {CPU.name}", flush=True)


def verdict(what: str, figure: str, target: str, is_met: bool) -> None:
    print(f"  {what:58} {figure:>16}   {'meets' if is_met else 'MISSES'} {target}", flush=True)


@contextlib.contextmanager
def empty_database() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "tuning.db")


def in_turns(turns: Mapping[str, Turn]) -> dict[str, float]:
    """The best turn of each kernel. A model takes the sum over its kernels."""
    rounds = [{name: turn() for name, turn in turns.items()} for _ in range(TURNS)]
    return {name: np.min([timings[name] for timings in rounds], axis=0).sum() for name in turns}


def peak_turn() -> Turn:
    """Seconds for one FLOP at the float32 FMA peak: the best of five bursts."""
    use_threads(CPU.threads)
    probe = Probe(CPU)
    return lambda: 1 / probe.peak_flops_per_s(_BURST_STEPS, bursts=5)


def random_tensors(task: Task) -> list[tvm.runtime.Tensor]:
    rng = np.random.default_rng(0)
    types = [(ex.shape_of(p), numpy_dtype(ex.buffer_dtype(p))) for p in task.workload.params]
    return [arrays.as_tensor(arrays.aligned_copy(random_array(rng, *type_))) for type_ in types]


def bound_call(task: Task, db: Path) -> Callable[[], None]:
    tensors, constants = random_tensors(task), task.constant_positions
    kernel = tuner.compile(task, db).bind(*(tensors[i] for i in constants))
    free = [tensor for i, tensor in enumerate(tensors) if i not in constants]
    return lambda: kernel(*free)


def median_s(call: Callable[[], object], for_s: float = 0.02) -> float:
    call()
    stamps_s = [time.perf_counter()]
    while len(stamps_s) <= 5 or stamps_s[-1] - stamps_s[0] < for_s:
        call()
        stamps_s.append(time.perf_counter())
    return float(np.median(np.diff(stamps_s)))


def model_turn(tasks: Sequence[Task], db: Path) -> Turn:
    """For each task, its count times the median call, through `Kernel.bind`."""
    calls = [(task.count, bound_call(task, db)) for task in tasks]
    for_s = max(0.01, 0.1 / len(calls))
    return lambda: [count * median_s(call, for_s) for count, call in calls]


def tuned_module(task: Task, db: Path) -> tvm.runtime.Module:
    with Store(db) as store:
        return build(find_program(store, task).main, CPU)


def native_turn(module: tvm.runtime.Module, tensors: Sequence[Any]) -> Turn:
    """The median call of `main` by TVM's own timer, which leaves Python out."""
    use_threads(CPU.threads)
    timer = module.time_evaluator("main", tvm.cpu(), number=1, repeat=9, min_repeat_ms=8)
    return lambda: statistics.median(timer(*tensors).results)


def against_peak(tasks: Sequence[Task], db: Path) -> tuple[float, float]:
    """FLOPs as written per second over the peak, and the latency."""
    best_s = in_turns({"model": model_turn(tasks, db), "flop": peak_turn()})
    flops = sum(task.count * task.flops for task in tasks)
    return flops * best_s["flop"] / best_s["model"], best_s["model"]


def tune_command(*arguments: object) -> dict[str, Any]:
    """The JSON of `tune`, with its seconds from outside and the peak memory of its processes."""
    started_s, memory_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "tuner", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=output, stderr=log)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.Error):
                process.wait(1)
                break
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                memory_bytes = max(memory_bytes, sum(p.memory_info().rss for p in family))
        command_s = time.perf_counter() - started_s
        output.seek(0), log.seek(0)
        if process.returncode:
            raise SystemExit(log.read())
        return json.load(output) | {"command_s": command_s, "memory_bytes": memory_bytes}
