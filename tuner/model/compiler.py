"""From an ONNX file or a Relax module, and a database, to a Model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import relax

from space.cpu import detect
from tasks.graph.extraction import CallTasks, Shapes, lower_onnx, read_onnx
from tasks.graph.graph import Graph
from tasks.graph.lowering import lower
from tasks.task import merge
from tuner.errors import InputError
from tuner.measure import toolchain
from tuner.model.linking import Contents
from tuner.model.network import Network, Packer
from tuner.model.programs import Location, choose_programs
from tuner.model.targets import NATIVE, target_cpus
from tuner.model.weights import Weights
from tuner.runtime import host
from tuner.runtime.model import Model


def compile_model(
    source: str | os.PathLike[str] | tvm.IRModule,
    db: Location = "tuning.db",
    shapes: Shapes | None = None,
    threads: int | None = None,
    machine: str | None = None,
    exact: bool = False,
    *,
    targets: Iterable[str] = (NATIVE,),
) -> Model:
    """Builds an ONNX file, or a Relax module's `main`, from the best records in `db`.

    `shapes` fixes the ONNX inputs that have dynamic axes, as it did for tuning. A kernel without a
    record gets the search's first pick, and a warning names it. The library has code for each of
    `targets`, and picks one when it is loaded.
    """
    cpus = target_cpus(targets, host.tuning_threads(threads))
    if machine is not None and len(cpus) > 1:
        raise InputError("machine names the records of one CPU; give it with one target.")
    toolchain.compiler(cpus[0].architecture)  # to say at once if there is none
    graph, output_names = _read(source, shapes)
    calls = CallTasks(graph.kernels)
    tasks = {var: task for var, call in graph.bindings.items() if (task := calls.of(call))}

    weights, networks = Weights(), {}
    for cpu in cpus:
        programs = choose_programs(tasks.values(), db, cpu, threads, machine, exact)
        packer = Packer(list(programs.values()), weights)
        networks[cpu] = Network(graph, output_names, tasks, programs, packer)
    task_names = {task.key: task.name for task in merge(tasks.values())}
    manifest = _manifest(graph, networks[cpus[0]], task_names)
    plans = {cpu: [network.plan] for cpu, network in networks.items()}
    contents = Contents(targets=plans, manifest=manifest, weights=weights)

    if any(map(detect(1).runs_code_for, cpus)):
        return Model.from_library(contents.load(), manifest, contents.export)
    names = ", ".join(cpu.name for cpu in cpus)
    reason = f"the model is compiled for {names}, which this CPU cannot run; export it."
    return Model(manifest, reason, cpus[0].threads, contents.export)


def _read(
    source: str | os.PathLike[str] | tvm.IRModule, shapes: Shapes | None
) -> tuple[Graph, Sequence[str]]:
    """The lowered graph, and its outputs' names if it has any."""
    if isinstance(source, str | os.PathLike):
        graph, names = read_onnx(source, shapes)
        return lower_onnx(graph, source), names
    if not isinstance(source, tvm.IRModule):
        raise InputError(
            f"source is a {type(source).__name__}; pass an ONNX file's path or a Relax IRModule."
        )
    if shapes:
        raise InputError("shapes is for ONNX files; use relax.transform.BindSymbolicVars instead.")
    if "main" not in source or not isinstance(source["main"], relax.Function):
        raise InputError("the module has no Relax function 'main'; give the network that name.")
    graph = Graph.from_function(source["main"], source)
    return lower(graph), ()


def _manifest(graph: Graph, network: Network, task_names: dict[str, str]) -> dict[str, Any]:
    ports: list[dict[str, Any]] = [
        {"name": port.name, "shape": list(port.shape), "dtype": port.dtype}
        for port in network.plan.ports
    ]
    for port, param in zip(ports, graph.params, strict=False):
        extents = (check.extent for check in graph.index_checks if check.indices == param)
        port["index_extent"] = min(extents, default=None)
    return {
        "kind": "model",
        "inputs": ports[: len(graph.params)],
        "outputs": ports[len(graph.params) :],
        "steps": len(network.plan.steps),
        "layers": [layer | {"task": task_names[layer["task"]]} for layer in network.layers],
    }
