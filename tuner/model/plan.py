"""Where every tensor of a lowered network lives.

Activations share one arena, in which tensors that are never alive together overlap. Constants lie
one after another in a block of weights, in the order of their use, and only in the form that a
kernel reads: a weight that is packed is not kept as well.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from tvm import relax

from space.program import Program
from tasks.graph import expressions as ex
from tasks.graph.graph import Graph
from tasks.task import Task, numpy_dtype
from tuner.errors import InputError
from tuner.runtime.arrays import ALIGNMENT_BYTES


@dataclass(eq=False)
class Extent:
    """Bytes in one of the two blocks, in use from step `first` to step `last`."""

    block: str  # "arena" or "weights"
    size_bytes: int
    first: int = 0
    last: int = 0
    offset_bytes: int = 0


@dataclass(frozen=True)
class Slot:
    """A tensor. Reshapes of it are other slots on the same extent."""

    shape: ex.Shape
    dtype: str
    extent: Extent


@dataclass(frozen=True)
class Step:
    name: str
    task: Task
    program: Program
    arguments: list[Slot]


@dataclass(frozen=True)
class Packing:
    """One run of a program's packing function, at compile time."""

    program: Program
    constants: list[relax.Expr]
    packed: list[Slot]


class Plan:
    def __init__(
        self, graph: Graph, tasks: Mapping[relax.Var, Task], programs: Mapping[str, Program]
    ) -> None:
        self.steps: list[Step] = []
        self.constants: dict[relax.Expr, Slot] = {}  # those that are read as they are
        self.packings: dict[Hashable, Packing] = {}
        self.weights_bytes = 0
        self._activations: list[Extent] = []
        self._slots = {param: [self._activation(param.ty)] for param in graph.params}
        self.inputs = [self._slot(param) for param in graph.params]
        for var, value in graph.bindings.items():
            if var in tasks:
                self._slots[var] = self._call(var, value, tasks[var], programs[tasks[var].key])
            elif isinstance(value, relax.TupleGetItem):
                self._slots[var] = [self._slots[value.tuple_value][value.index]]
            elif ex.operator(value) == "reshape":
                extent = self._slot(value.args[0]).extent
                self._slots[var] = [Slot(ex.shape_of(var), ex.dtype_of(var), extent)]
            else:
                raise InputError(
                    f"{var.name!r} calls a function that is already scheduled or has unknown "
                    "extents; build this module with ApplyDatabase and relax.build instead."
                )
        self.outputs = [
            slot
            for output in ex.tensors_in(graph.result)
            for slot in self._slots.get(output) or [self._slot(output)]
        ]
        for slot in self.outputs:
            slot.extent.last = len(self.steps)
        self.arena_bytes = place(self._activations)

    def _call(self, var: relax.Var, call: relax.Call, task: Task, program: Program) -> list[Slot]:
        operands = list(call.args[1].fields)
        types = var.ty.fields if isinstance(var.ty, relax.TupleType) else [var.ty]
        results = [self._activation(ty) for ty in types]
        arguments = [
            self._slot(operands[i]) if i < len(operands) else results[i - len(operands)]
            for i in program.arguments
        ]
        if program.pack is not None:
            constants = [operands[i] for i in program.pack_arguments]
            key = (program, *constants)  # layers that share their weights share the packed form
            if key not in self.packings:
                packed = [self._weight(shape, dtype) for shape, dtype in program.packed]
                self.packings[key] = Packing(program, constants, packed)
            arguments += self.packings[key].packed
        for slot in arguments:
            slot.extent.last = len(self.steps)
        self.steps.append(Step(var.name, task, program, arguments))
        return results

    def _slot(self, tensor: relax.Expr) -> Slot:
        if not ex.is_constant(tensor):
            return self._slots[tensor][0]
        if tensor not in self.constants:
            self.constants[tensor] = self._weight(ex.shape_of(tensor), ex.dtype_of(tensor))
        return self.constants[tensor]

    def _activation(self, ty: relax.TensorType) -> Slot:
        shape, dtype, now = tuple(map(int, ty.shape.values)), str(ty.dtype), len(self.steps)
        self._activations.append(Extent("arena", _padded_bytes(shape, dtype), now, now))
        return Slot(shape, dtype, self._activations[-1])

    def _weight(self, shape: ex.Shape, dtype: str) -> Slot:
        extent = Extent("weights", _padded_bytes(shape, dtype), offset_bytes=self.weights_bytes)
        self.weights_bytes += extent.size_bytes
        return Slot(shape, dtype, extent)


def place(extents: Iterable[Extent]) -> int:
    """Gives each extent, largest first, the lowest free offset; returns the bytes needed."""
    placed: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: -extent.size_bytes):
        rivals = [e for e in placed if e.first <= extent.last and extent.first <= e.last]
        offset = 0
        for rival in sorted(rivals, key=lambda rival: rival.offset_bytes):
            if offset + extent.size_bytes <= rival.offset_bytes:
                break
            offset = max(offset, rival.offset_bytes + rival.size_bytes)
        extent.offset_bytes = offset
        placed.append(extent)
    return max((extent.offset_bytes + extent.size_bytes for extent in placed), default=0)


def _padded_bytes(shape: ex.Shape, dtype: str) -> int:
    size_bytes = max(1, math.prod(shape) * numpy_dtype(dtype).itemsize)
    return -(-size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
