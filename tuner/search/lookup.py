"""From a task to its stored program."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Sequence
from typing import Any

import tvm

from database import Record, Store
from space.analysis import expressions as ex
from space.analysis.workload import Workload
from space.cpu import detect
from space.knobs import Config, Refused
from space.program import Program
from space.space import Space
from tasks.task import Task, as_task
from tuner.errors import InputError, RunnerError
from tuner.measure.job import Job, Status, TaskSpec
from tuner.runtime.library import missing_instructions

_DEFAULT_ATTEMPTS = 4


def locate(
    store: Store, work: Any, threads: int | None = None, machine: str | None = None
) -> tuple[str, str]:
    """The keys of a task's workload and machine. The machine is this one unless it is named."""
    task = as_task(work)
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads is {threads!r}; use a whole number of 1 or more.")
    if machine is None:
        machine = detect(threads).machine_key(task.cache)
    elif (known := store.machine(machine)) is None:
        raise InputError(
            f"machine {machine!r} is not in {store.label}; `tune db best` lists those that are."
        )
    elif threads not in (None, known.threads):
        raise InputError(
            f"threads is {threads}, but machine {machine} has {known.threads}; give one of the two."
        )
    if task.is_sized:
        return task.key, machine
    # A kernel is right at every size, so without sizes the most recently tuned one serves.
    tuned = (key for key in store.workload_keys(task.key) if store.best(key, machine))
    return next(tuned, task.key), machine


def program_of(store: Store, record: Record) -> Program:
    """The record's stored program, or else the one that today's sketches make of its Config."""
    if (text := store.program(record.id)) is not None:
        try:
            return Program.from_json(text)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise InputError(
                f"record {record.id} cannot be read ({error}); tune it again."
            ) from None
    stored, machine = store.workload(record.workload), store.machine(record.machine)
    if (
        stored is None
        or machine is None
        or record.machine != detect(machine.threads).machine_key(machine.cache)
    ):
        raise InputError(
            f"record {record.id} was never a best, so only its own machine can rebuild it."
        )
    try:
        space = Space(stored_workload(stored), detect(machine.threads))
        return space.replay(Config.from_dict(record.config)).program()
    except Refused as error:
        raise InputError(
            f"record {record.id} was never a best, and cannot be rebuilt: {error}"
        ) from None


def stored_workload(stored: Any) -> Workload:
    sizes = tuple(int(size) for size in stored.key.partition("@")[2].split(",") if size)
    return Workload(tvm.ir.load_json(stored.func_json), tuple(stored.constants), sizes)


def find_program(
    store: Store,
    task: Task,
    threads: int | None = None,
    machine: str | None = None,
    exact: bool = False,
) -> Program | None:
    record = store.best(*locate(store, task, threads, machine), exact)
    if record is None:
        return None
    program = program_of(store, record)
    origin = store.machine(record.machine)
    # Plain loops compile for any CPU. LLVM aborts the process on an instruction that it lacks.
    calls = {ex.called(call) for call in ex.find(program.main, tvm.ir.Call)}
    if origin and calls & {"call_llvm_pure_intrin", "call_llvm_intrin", "call_pure_extern"}:  # noqa: SIM102
        if missing := missing_instructions(origin.features):
            raise InputError(
                f"{task.name}: the record of {record.machine} uses intrinsics, and this CPU lacks "
                f"{', '.join(missing)}; tune on this machine."
            )
    return program


def default_programs(
    tasks: Sequence[Task], threads: int | None = None, exact: bool = False
) -> list[Program]:
    """For tasks with no record: the candidate that the ranker likes best, built and checked."""
    from cost_model.ranker import Ranker  # a second of imports that most look-ups never need
    from tuner.measure.pool import LocalPool
    from tuner.search.strategies import ModelSearch

    if not tasks:
        return []
    programs: dict[int, Program] = {}
    with contextlib.closing(LocalPool(threads)) as pool:
        ranker, under_way = Ranker(), {}
        spaces = [Space(task.workload, pool.cpu, exact) for task in tasks]
        searches = [
            ModelSearch(s, random.Random(0), ranker, t.cache == "cold")
            for s, t in zip(spaces, tasks, strict=True)
        ]

        def attempt(number: int, attempts: int) -> None:
            proposal = searches[number].ask() if attempts < _DEFAULT_ATTEMPTS else None
            job = Job(
                TaskSpec.of(tasks[number], pool.cpu),
                (proposal.config if proposal else Config(),),
                1,
                0,
                math.inf,
            )
            under_way[job] = number, attempts
            pool.submit(job)

        for number in range(len(tasks)):
            attempt(number, 0)
        while under_way:
            for job, outcome in pool.collect(1):
                number, attempts = under_way.pop(job)
                if outcome.status is Status.OK:
                    programs[number] = Program.from_json(outcome.timings[0].program or "")
                elif job.configs[0].groups:
                    attempt(number, attempts + 1)
                else:
                    raise RunnerError(
                        f"{tasks[number].name} cannot run even unscheduled: {outcome.reason}"
                    )
    return [programs[number] for number in range(len(tasks))]
