"""The Python front door: `tune`, `compile` and `load`."""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import numbers
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import psutil
import tvm

from database import Store
from space.analysis import stages
from space.analysis.workload import buffer_bytes
from space.cpu import detect
from tasks.sources import load_tasks
from tasks.task import Task, as_task, merge
from tuner.errors import InputError
from tuner.measure.job import Runner
from tuner.measure.pool import LocalPool
from tuner.runtime import library
from tuner.runtime.kernel import Kernel
from tuner.search import lookup
from tuner.search.result import Result
from tuner.search.settings import Settings

if TYPE_CHECKING:
    from tuner.search.loop import Loop

log = logging.getLogger("tuner")

Location = str | os.PathLike[str]


def tune(
    work: Any,
    time_s: float | None = None,
    trials: int | None = None,
    db: Location = "tuning.db",
    threads: int | None = None,
    seed: int = 0,
    strategy: str = "model",
    exact: bool = False,
    scheduler: Any = None,
    cpu: str | None = None,
) -> Result:
    """Search for fast schedules, and keep every trial in `db`.

    `work` is a PrimFunc, an IRModule or a Task, a list of them, or what `load_tasks` takes. The
    run stops after `time_s` or `trials` new trials, whichever comes first; with neither, after
    60 s. `exact` allows only reorderings of the arithmetic. `scheduler` is the address or the
    `Client` of a Dask cluster, and `cpu` picks one kind of its workers.
    """
    source = os.fspath(work) if isinstance(work, str | os.PathLike) else "Python"
    settings = Settings(time_s, trials, seed, strategy, exact, source)
    result = run(lambda: tasks_of(work), settings, db, threads, scheduler, cpu)
    if result.ended_by == "interrupt":
        raise KeyboardInterrupt
    return result


def run(
    load: Callable[[], Sequence[Task]],
    settings: Settings,
    db: Location,
    threads: int | None = None,
    scheduler: Any = None,
    cpu: str | None = None,
    on_change: Callable[[Loop], None] = lambda loop: None,
) -> Result:
    """One run, for the API and the command alike. Ctrl-C ends it with the result so far."""
    with contextlib.closing(_runner(threads, scheduler, cpu)) as runner:
        tasks = merge(load())  # while the workers start
        if not tasks:
            raise InputError("there is nothing to tune; give at least one task.")
        for task in tasks:
            _check_size(task)
        from tuner.search.loop import Loop  # imports XGBoost, also while the workers start

        with Store(db, create=True) as store:
            loop = Loop(tasks, settings, store, runner, on_change)
            with _interrupting(loop), _young_garbage_only():
                result = loop.run()
    for task_result in result.tasks:
        if task_result.failure and result.ended_by != "interrupt":
            log.warning("%s has no kernel: %s", task_result.name, task_result.failure)
    return result


@contextlib.contextmanager
def _young_garbage_only() -> Iterator[None]:
    """The search sets off full collections, and each would walk all of TVM and scikit-learn."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def tasks_of(work: Any) -> list[Task]:
    if isinstance(work, str | os.PathLike):
        return load_tasks(work)
    if isinstance(work, list | tuple):
        return [task for part in work for task in tasks_of(part)]
    if not isinstance(work, tvm.IRModule):
        return [as_task(work)]
    functions = {str(name.name_hint): func for name, func in work.functions_items()}
    if all(isinstance(func, tvm.tirx.PrimFunc) for func in functions.values()):
        return [Task(func, None if name == "main" else name) for name, func in functions.items()]
    from tasks.graph import relax_tasks

    return relax_tasks(work)


def _runner(threads: int | None, scheduler: Any, cpu: str | None) -> Runner:
    if threads is not None and (not isinstance(threads, numbers.Integral) or threads < 1):
        raise InputError(f"threads is {threads!r}; use a whole number of 1 or more.")
    if scheduler is None:
        if cpu is not None:
            raise InputError(
                f"cpu is {cpu!r}, which picks among a cluster's workers; give a scheduler too."
            )
        return LocalPool(threads)
    from tuner.measure.cluster import ClusterRunner

    return ClusterRunner(scheduler, threads, cpu)


def _check_size(task: Task) -> None:
    """Each worker holds the arguments, the right answers and packed copies at once."""
    between = stages.statements(task.workload.sized)[1]
    size_bytes = task.bytes_moved
    with contextlib.suppress(TypeError):  # an intermediate's extent may be known only at run time
        size_bytes += sum(map(buffer_bytes, between))
    limit_bytes = psutil.virtual_memory().total // 4
    if size_bytes > limit_bytes:
        raise task.error(
            f"its tensors take {math.ceil(size_bytes / 2**20):,} MiB, and the limit is "
            f"{limit_bytes >> 20:,} MiB, a quarter of this machine's memory; use a smaller batch "
            "or leave it out with --only."
        )


@contextlib.contextmanager
def _interrupting(loop: Loop) -> Iterator[None]:
    """Let Ctrl-C end the loop between two steps. A second one ends it at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        loop.interrupt.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def compile(
    task_or_func: Any,
    db: Location = "tuning.db",
    threads: int | None = None,
    machine: str | None = None,
    exact: bool = False,
) -> Kernel:
    """The best kernel that `db` has for this workload, on this machine unless one is named."""
    task = as_task(task_or_func)
    with Store(db) as store:
        program = lookup.find_program(store, task, threads, machine, exact)
        key = lookup.locate(store, task, threads, machine)[1]
        if program is None:
            raise InputError(
                f"{store.label} has no {'exact ' * exact}record of {task.name} for {key}; tune it "
                "first, with the same constants, threads and cache."
            )
        known = store.machine(key)
    return Kernel.of(task, program, detect(known.threads if known else threads))


def load(path: Location) -> Any:
    """The `Kernel` or the model that `export` wrote to `path`."""
    module, manifest, arrays = library.read(path)
    if manifest["kind"] == "kernel":
        return Kernel.restore(module, manifest, arrays)
    from tuner.model import load_model

    return load_model(module, manifest, arrays)
