"""The schedule that each layer of a network gets."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable

from database import Store
from space.program import Program
from tasks.task import Task, merge
from tuner.search import lookup

Location = str | os.PathLike[str]

log = logging.getLogger(__name__)


def choose_programs(
    tasks: Iterable[Task], db: Location, threads: int | None, machine: str | None, exact: bool
) -> dict[str, Program]:
    """By task key, the best record's program; where there is none, the prior's best, checked."""
    distinct = merge(tasks)
    programs: dict[str, Program] = {}
    label = f"{db}, which does not exist"
    if "://" in str(db) or os.path.exists(db):
        with Store(db) as store:
            label = store.label
            for task in distinct:
                if program := lookup.find_program(store, task, threads, machine, exact):
                    programs[task.key] = program
    if untuned := [task for task in distinct if task.key not in programs]:
        log.warning(
            f"{len(untuned)} of {len(distinct)} kernels have no record for this machine in "
            f"{label}, so they run on untuned schedules: {', '.join(t.name for t in untuned)}. "
            "Tune the model with the same database and threads first."
        )
        defaults = lookup.default_programs(untuned, threads, exact)
        programs.update(zip((task.key for task in untuned), defaults, strict=True))
    return programs
