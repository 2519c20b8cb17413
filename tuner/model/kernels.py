"""`tuner.compile`: one program as a `Kernel`."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from tvm import tirx

from database import Store
from space.analysis import expressions as ex
from space.analysis.workload import symbols
from space.cpu import Cpu, detect
from space.program import Program
from tasks.task import Task, as_task
from tuner.errors import InputError
from tuner.model.linking import Contents, Objects
from tuner.model.plan import (
    ARENA,
    FIRST_PORT,
    BoundTensor,
    Plan,
    Port,
    Region,
    Step,
    place,
    size_bytes,
)
from tuner.model.weights import Weights
from tuner.runtime import host
from tuner.runtime.kernel import Constants, Kernel, KernelCode, Parameter, Signature
from tuner.search import lookup
from tuner.search.serving import Programs


def compile(
    task_or_func: Any,
    db: str | os.PathLike[str] = "tuning.db",
    threads: int | None = None,
    machine: str | None = None,
    exact: bool = False,
) -> Kernel:
    """The best kernel that `db` has for this workload, on this machine unless one is named."""
    task = as_task(task_or_func)
    with Store(db) as store:
        key = lookup.locate(store, task, threads, machine)
        known = store.machine(key[1])
        cpu = detect(known.threads if known else host.tuning_threads(threads))
        with Programs(cpu, exact) as programs:
            program = programs.stored(store, {task: key}).get(task.key)
        if program is None:
            raise InputError(
                f"{store.label} has no {'exact ' * exact}record of {task.name} for {key[1]} that "
                "can be used; tune it first, with the same constants, threads and cache."
            )
    return kernel_of(task, program, cpu)


def kernel_of(task: Task, program: Program, cpu: Cpu) -> Kernel:
    ports = [Port.of(param, i in task.outputs) for i, param in enumerate(task.func.params)]
    text_of = _extent_printer(task)
    parameters = [
        Parameter(
            name=port.name,
            shape=[n if isinstance(n, int) else text_of(n) for n in port.shape],
            dtype=port.dtype,
            is_output=port.is_output,
            is_constant=position in task.constant_positions,
        )
        for position, port in enumerate(ports)
    ]
    signature = Signature(
        parameters=parameters,
        arguments=program.arguments,
        pack_arguments=program.pack_arguments,
        packed=program.packed,
        threads=cpu.threads,
        script=program.script(),
    )
    contents = functools.partial(_contents, ports, program, signature, cpu, Objects())
    code = KernelCode.of(contents(Constants({}, None)).load(), signature)
    return Kernel(dataclasses.replace(code, export=lambda path, held: contents(held).export(path)))


def _extent_printer(task: Task) -> Callable[[ex.Expr], str]:
    """A signature knows a symbol by its text, and two of them may have been given one name."""
    renamed: dict[ex.Var, ex.Var] = {}
    for number, symbol in enumerate(found := symbols(task.func)):
        if any(other.name == symbol.name for other in found[:number]):
            renamed[symbol] = tirx.Var(f"{symbol.name}_{number}", ex.dtype_of(symbol))
    return lambda extent: str(ex.substitute(extent, renamed))


def _contents(
    ports: list[Port],
    program: Program,
    signature: Signature,
    cpu: Cpu,
    objects: Objects,
    constants: Constants,
) -> Contents:
    weights = Weights()
    kept = {i: array for i, array in constants.bound.items() if array is not None}
    stored = [(weights.add(array), array) for array in (*kept.values(), *(constants.packed or ()))]
    used = {i: port for i, port in enumerate(ports) if i in kept or i not in constants.bound}
    for position, (region, array) in zip(kept, stored, strict=False):
        bound = BoundTensor(array.shape, region.offset_bytes)
        used[position] = dataclasses.replace(ports[position], bound=bound)
    regions = {position: Region(FIRST_PORT + index) for index, position in enumerate(used)}

    whole_call = Plan(list(used.values()))
    packed = [region for region, _ in stored[len(kept) :]]
    if program.pack is not None and constants.packed is None:
        packed = [Region(ARENA, size_bytes(*form)) for form in program.packed]
        whole_call.arena_bytes = place(packed)
        sources = [regions[position] for position in program.pack_arguments]
        whole_call.steps.append(Step("the packing", program.pack, sources + packed))
    arguments = [regions[position] for position in program.arguments]
    whole_call.steps.append(Step("the kernel", program.main, arguments + packed))

    written = [i for i, position in enumerate(program.arguments) if ports[position].is_output]
    plans = [whole_call, Plan.of_one(program.main, written, "the kernel")]
    if program.pack is not None:
        plans.append(Plan.of_one(program.pack, range(-len(program.packed), 0), "the packing"))
    manifest = {
        "kind": "kernel",
        "signature": dataclasses.asdict(signature),
        "bound": list(constants.bound),
        "kept": list(kept),
        "is_packed": constants.packed is not None,
        "arrays": [(r.offset_bytes, r.size_bytes, a.shape, a.dtype.name) for r, a in stored],
    }
    return Contents(targets={cpu: plans}, manifest=manifest, weights=weights, objects=objects)
