"""A Task for each call of a PrimFunc in a lowered network."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence

import tvm
import tvm_ffi
from tvm import relax, tirx

from tasks.graph import expressions as ex
from tasks.graph.graph import Graph, kernels_of
from tasks.graph.lowering import lower, lower_module
from tasks.graph.sampling import input_sampler
from tasks.task import Task, merge
from tuner.errors import InputError

Shapes = Mapping[str, Sequence[int]]


def onnx_tasks(path: str | os.PathLike[str], shapes: Shapes | None = None) -> list[Task]:
    """The distinct kernels of an ONNX model. `shapes` fixes the inputs that have dynamic axes."""
    graph = lower_onnx(read_onnx(path, shapes)[0], path)
    tasks = merge(CallTasks(graph.kernels).of_each(list(graph.bindings.values())))
    if not tasks:
        raise InputError(f"{path}: the model computes nothing from its inputs; check the export.")
    return tasks


def relax_tasks(mod: tvm.IRModule) -> list[Task]:
    """The distinct kernels of a Relax module. PrimFuncs that it calls are taken as they are."""
    mod = lower_module(mod)
    tasks = merge(CallTasks(kernels_of(mod)).of_each(calls_in(mod)))
    if not tasks:
        for function in mod.functions.values():
            if isinstance(function, relax.Function):
                lower(Graph.from_function(function, mod))  # raises the reason, if there is one
        raise InputError("the module calls no kernel of fixed shape; there is nothing to tune.")
    return tasks


def read_onnx(path: str | os.PathLike[str], shapes: Shapes | None) -> tuple[Graph, list[str]]:
    """An ONNX file's graph, and the names of its outputs."""
    try:
        from tasks.graph.onnx_file import input_types, load_model
        from tasks.graph.onnx_import import import_onnx
    except ImportError as error:
        raise InputError(
            f"{path}: reading ONNX needs onnx and onnxruntime; install tensor-tuner with its extra "
            "`onnx`, as in pip install '.[onnx]'."
        ) from error
    model = load_model(path)
    types = input_types(model.graph, shapes or {}, path)
    try:
        return import_onnx(model, types), [output.name for output in model.graph.output]
    except InputError as error:
        raise InputError(f"{path}, {error}") from error


def lower_onnx(graph: Graph, path: str | os.PathLike[str]) -> Graph:
    try:
        return lower(graph)
    except InputError as error:
        raise InputError(f"{path}, {error}") from error


def calls_in(mod: tvm.IRModule) -> list[relax.Call]:
    """Every call_tir in the module's Relax functions."""
    calls: list[relax.Call] = []
    for function in mod.functions.values():
        if isinstance(function, relax.Function):
            tvm_ffi.structural_walk(function.body, (relax.Call, calls.append))
    return [call for call in calls if ex.operator(call) == "call_tir"]


class CallTasks:
    """Finds the task of a call_tir. Calls of one PrimFunc with the same constants share a Task."""

    def __init__(self, kernels: Mapping[relax.GlobalVar, tirx.PrimFunc]) -> None:
        self._kernels = kernels
        self._task = functools.cache(self._make)

    def of(self, call: relax.Expr) -> Task | None:
        """None for anything but a call of an unscheduled PrimFunc on tensors of fixed shape."""
        if ex.operator(call) != "call_tir" or call.args[0] not in self._kernels:
            return None
        operands = call.args[1].fields
        if not all(ex.is_static(tensor.ty) for tensor in (call, *operands)):
            return None
        constants = tuple(i for i, operand in enumerate(operands) if ex.is_constant(operand))
        return self._task(call.args[0], constants, len(operands))

    def of_each(self, calls: Sequence[relax.Expr]) -> list[Task]:
        return [task for call in calls if (task := self.of(call)) is not None]

    def _make(self, symbol: relax.GlobalVar, constants: tuple[int, ...], reads: int) -> Task | None:
        func = self._kernels[symbol]
        fixed = all(
            tirx.is_buffer_var(param) and all(isinstance(n, tirx.IntImm) for n in param.shape)
            for param in func.params
        )
        if not fixed or func.attrs.get("tirx.is_scheduled", False):
            return None
        inputs = input_sampler(func, reads)
        return Task(func, symbol.name_hint, constants=constants, inputs=inputs, cache="cold")


def index_extents(graph: Graph) -> dict[relax.Var, int]:
    """For each input that indexes a table, such as token ids, the length of the shortest one."""
    longest_first = sorted(graph.index_checks, key=lambda check: -check.extent)
    return {c.indices: c.extent for c in longest_first if c.indices not in graph.bindings}
