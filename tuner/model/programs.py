"""The schedule that each layer of a network gets."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable

import database
from database import Store
from space.cpu import Cpu, detect
from space.program import Program
from tasks.task import Task, merge
from tuner.search import lookup
from tuner.search.serving import Programs

Location = str | os.PathLike[str]

log = logging.getLogger("tuner")


def choose_programs(
    tasks: Iterable[Task],
    db: Location,
    cpu: Cpu,
    threads: int | None,
    machine: str | None,
    exact: bool,
    warns: bool = True,
) -> dict[str, Program]:
    """By task key, the best record's program; where there is none, the search's first pick."""
    distinct, found = merge(tasks), {}
    is_native = cpu == detect(cpu.threads)

    def key_of(store: Store, task: Task) -> tuple[str, str]:
        if is_native or machine is not None:
            return lookup.locate(store, task, threads, machine)
        return task.key, lookup.machine_like(store, task, cpu) or cpu.machine_key(task.cache)

    with Programs(cpu, exact) as programs:
        with database.open_existing(db) or contextlib.nullcontext() as store:
            label = store.label if store else f"{db}, which does not exist"
            if store:
                found = programs.stored(store, {task: key_of(store, task) for task in distinct})
        untuned = [task for task in distinct if task.key not in found]
        if untuned and warns:
            place = "this machine" if is_native else f"the target {cpu.name}"
            log.warning(
                f"{len(untuned)} of {len(distinct)} kernels have no record for {place} in "
                f"{label}, so they run on untuned schedules: {', '.join(t.name for t in untuned)}. "
                f"Tune the model {'' if is_native else 'on such a CPU, '}with the same database "
                "and threads first."
            )
        return found | programs.first_picks(untuned)
