"""The peer: TVM's MetaSchedule, tuned once for each CPU and cached."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from benchmarks import timing
from benchmarks.timing import CPU
from space.analysis import expressions as ex
from tasks.task import Task

TARGET = tvm.target.Target({"kind": "llvm", "mcpu": CPU.name, "num-cores": CPU.threads})
CACHE = Path(".cache/metaschedule", f"{CPU.name}-{CPU.threads}")

logging.getLogger(meta_schedule.__name__).setLevel(logging.ERROR)  # its own files keep the rest
tvm_ffi.register_error(TimeoutError)  # so that it is still one after it has passed through C++


def _start(name: str) -> str:
    shutil.rmtree(CACHE / name, ignore_errors=True)
    (CACHE / name).mkdir(parents=True)
    os.environ["TVM_NUM_THREADS"] = str(CPU.threads)  # its runners would use half the cores
    return str(CACHE / name)


def _marked(task: Task) -> tvm.tirx.PrimFunc:
    weights = [i for i in task.constant_positions if len(task.func.params[i].ty.shape) > 1]
    return task.func.with_attr("layout_free_buffers", weights) if weights else task.func


def tune(task: Task, trials: int) -> float:
    """Tune unless the cache has it. Returns the seconds that took, its imports left out."""
    receipt = CACHE / task.name / f"seconds-{trials}.json"
    if not receipt.exists():
        import tvm.s_tir.tensor_intrin  # noqa: F401 (17 s that are no tuning)

        folder = _start(task.name)
        builder = meta_schedule.builder.LocalBuilder(max_workers=CPU.threads, f_build=_builder())
        options = {"num_tuning_cores": CPU.threads, "seed": 0, "builder": builder}
        started_s = time.perf_counter()
        meta_schedule.tune_tir(_marked(task), TARGET, folder, trials, **options)
        receipt.write_text(json.dumps(time.perf_counter() - started_s))
    return json.loads(receipt.read_text())


def tune_model(name: str, tasks: Sequence[Task], time_s: float) -> list[tuple[float, float]]:
    """Seconds of tuning and the model's latency, from when every task has a kernel.

    By default it gives each task 64 trials before the next one gets any, so that ResNet-50 has no
    latency for the first 20 minutes. Rounds of 8 from a smaller population show it at its quickest,
    with a builder that leaves out the tensor intrinsics: importing them takes 17 s in every round.
    """
    receipt = CACHE / name / "curve.json"
    if receipt.exists():
        return json.loads(receipt.read_text())
    folder, started_s = _start(name), time.perf_counter()
    best_s: dict[int, float] = {}
    curve = []

    @derived_object
    class Watch(meta_schedule.measure_callback.PyMeasureCallback):
        def apply(self, scheduler, number, candidates, builds, runs):
            timed = [statistics.mean(map(float, run.run_secs)) for run in runs if run.run_secs]
            if timed:
                best_s[number] = min([*timed, best_s.get(number, timed[0])])
            elapsed_s = time.perf_counter() - started_s
            if len(best_s) == len(tasks):
                curve.append((elapsed_s, sum(t.count * best_s[i] for i, t in enumerate(tasks))))
                if elapsed_s > time_s:
                    raise TimeoutError  # it has no time limit of its own

    contexts = [
        meta_schedule.TuneContext(
            mod=_marked(task),
            target=TARGET,
            space_generator="post-order-apply",
            search_strategy=meta_schedule.search_strategy.EvolutionarySearch(
                population_size=128, init_min_unmeasured=16
            ),
            task_name=task.name,
            rand_state=number + 1,
            num_threads=CPU.threads,
        )
        for number, task in enumerate(tasks)
    ]
    with contextlib.suppress(TimeoutError):
        meta_schedule.tune_tasks(
            tasks=contexts,
            task_weights=[float(task.count) for task in tasks],
            work_dir=folder,
            max_trials_global=100_000,
            num_trials_per_iter=8,
            builder=meta_schedule.builder.LocalBuilder(max_workers=CPU.threads, f_build=_builder()),
            measure_callbacks=[*meta_schedule.MeasureCallback.create("default"), Watch()],
        )
    receipt.write_text(json.dumps(curve))
    return curve


def _builder() -> Callable[..., tvm.runtime.Module]:
    """A local function travels by value, so MetaSchedule's workers need not import this module."""

    def build(
        mod: tvm.IRModule, target: tvm.target.Target, params: object = None
    ) -> tvm.runtime.Module:
        unpack = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        return tvm.tirx.build(unpack(mod), target)

    return build


def winner_turn(name: str, task: Task) -> timing.Turn:
    """The best cached schedule, with the weights packed beforehand, as it times them."""
    records = meta_schedule.database.JSONDatabase(work_dir=str(CACHE / name))
    schedule = meta_schedule.tir_integration.compile_tir(records, _marked(task), TARGET)
    unpack = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
    packed = unpack(schedule.mod)
    tensors = [
        array if array.shape == ex.shape_of(param) else np.resize(array, ex.shape_of(param))
        for array, param in zip(timing.random_tensors(task), packed["main"].params, strict=True)
    ]
    return timing.tvm_turn(tvm.tirx.build(packed, TARGET), tensors)
