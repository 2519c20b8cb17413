"""From an ONNX file or a Relax module, and a database, to a Model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from space.cpu import Cpu, detect
from space.program import build, entry
from tasks.graph import expressions as ex
from tasks.graph.extraction import CallTasks, Shapes, index_extents, lower_onnx, read_onnx
from tasks.graph.graph import Graph
from tasks.graph.lowering import lower
from tasks.task import merge
from tuner.errors import InputError
from tuner.model.entry import network_module
from tuner.model.memory import new_block, view
from tuner.model.model import MANIFEST_FORMAT, Model
from tuner.model.plan import Plan, Slot
from tuner.model.programs import Location, choose_programs
from tuner.runtime.arrays import as_tensor
from tuner.runtime.threads import use_threads


def compile_model(
    source: str | os.PathLike[str] | tvm.IRModule,
    db: Location = "tuning.db",
    shapes: Shapes | None = None,
    threads: int | None = None,
    machine: str | None = None,
    exact: bool = False,
) -> Model:
    """Builds an ONNX file, or a Relax module's `main`, from the best records in `db`.

    `shapes` fixes the ONNX inputs that have dynamic axes, as it did for tuning. A kernel without a
    record gets the schedule that the cost model's prior likes best, and a warning names it.
    """
    graph, output_names, extents = _read(source, shapes)
    calls = CallTasks(graph.kernels)
    tasks = {var: task for var, call in graph.bindings.items() if (task := calls.of(call))}
    plan = Plan(graph, tasks, choose_programs(tasks.values(), db, threads, machine, exact))
    cpu = detect(threads)
    task_names = {task.key: task.name for task in merge(tasks.values())}
    output_names = output_names or [f"output{i}" for i in range(len(plan.outputs))]
    manifest = {
        "kind": "model",
        "model_format": MANIFEST_FORMAT,
        "threads": cpu.threads,
        "arena_bytes": plan.arena_bytes,
        "inputs": [
            _port(param.name, slot) | {"index_extent": extents.get(param)}
            for param, slot in zip(graph.params, plan.inputs, strict=True)
        ],
        "outputs": [_port(*port) for port in zip(output_names, plan.outputs, strict=True)],
        "layers": [[step.name, task_names[step.task.key], step.task.flops] for step in plan.steps],
    }
    # Model checks its inputs, and the plan supplies every other argument.
    library = build(network_module(plan), cpu, checks_arguments=False)
    return Model(library, manifest, _pack_weights(plan, cpu), cpu)


def _read(
    source: str | os.PathLike[str] | tvm.IRModule, shapes: Shapes | None
) -> tuple[Graph, Sequence[str], dict[relax.Var, int]]:
    """The lowered graph, its outputs' names if it has any, and the limits of its index inputs."""
    if isinstance(source, str | os.PathLike):
        graph, names = read_onnx(source, shapes)
        return lower_onnx(graph, source), names, index_extents(graph)
    if not isinstance(source, tvm.IRModule):
        raise InputError(
            f"source is a {type(source).__name__}; pass an ONNX file's path or a Relax IRModule."
        )
    if shapes:
        raise InputError("shapes is for ONNX files; use relax.transform.BindSymbolicVars instead.")
    if "main" not in source or not isinstance(source["main"], relax.Function):
        raise InputError("the module has no Relax function 'main'; give the network that name.")
    graph = Graph.from_function(source["main"], source)
    return lower(graph), (), index_extents(graph)


def _port(name: str, slot: Slot) -> dict[str, Any]:
    return {
        "name": name,
        "shape": list(slot.shape),
        "dtype": slot.dtype,
        "block": slot.extent.block,
        "offset_bytes": slot.extent.offset_bytes,
    }


def _pack_weights(plan: Plan, cpu: Cpu) -> np.ndarray:
    weights = new_block(plan.weights_bytes)
    weights.fill(0)  # the gaps are exported too

    def array(slot: Slot) -> np.ndarray:
        return view(weights, slot.extent.offset_bytes, slot.shape, slot.dtype)

    for constant, slot in plan.constants.items():
        array(slot)[...] = ex.array_of(constant)
    if plan.packings:
        programs = dict.fromkeys(packing.program for packing in plan.packings.values())
        symbols = {program: f"pack{i}" for i, program in enumerate(programs)}
        functions = {symbol: entry(program.pack, symbol) for program, symbol in symbols.items()}
        library = build(tvm.IRModule(functions), cpu)
        use_threads(cpu.threads)
        for packing in plan.packings.values():
            sources = [constant.value for constant in packing.constants]
            packed = [as_tensor(array(slot)) for slot in packing.packed]
            library[symbols[packing.program]](*sources, *packed)
    return weights
