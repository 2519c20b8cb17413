"""What a library does in one call, as plain data. The runtime's `plan` is the same in C."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tvm import tirx

from space.analysis.expressions import Buffer, Expr, buffer_dtype
from tuner.runtime.arrays import ALIGNMENT_BYTES, numpy_dtype

ARENA, WEIGHTS, FIRST_PORT = range(3)


@dataclass(frozen=True)
class BoundTensor:
    """An array among the weights that fills a port. It fixes the symbols in the port's shape."""

    shape: Sequence[int]
    offset_bytes: int


@dataclass(frozen=True)
class Port:
    """A tensor that the caller gives, unless it is bound. An extent may depend on symbols."""

    name: str
    shape: Sequence[int | Expr]
    dtype: str
    is_output: bool
    bound: BoundTensor | None = None

    @classmethod
    def of(cls, buffer: Buffer, is_output: bool) -> Port:
        shape = [n.value if isinstance(n, tirx.IntImm) else n for n in buffer.ty.shape]
        return cls(str(buffer.name), shape, buffer_dtype(buffer), is_output)


@dataclass(eq=False)
class Region:
    """Bytes in a block, in use from step `first` to step `last`."""

    block: int  # ARENA, WEIGHTS, or FIRST_PORT plus a port's index
    size_bytes: int = 0
    first: int = 0
    last: int = 0
    offset_bytes: int = 0


@dataclass(frozen=True)
class Step:
    label: str  # the subject of its error messages
    kernel: tirx.PrimFunc | str  # or the name of one of the runtime's own
    arguments: Sequence[Region]
    sizes: Sequence[int] | None = None  # by default, the values of the plan's symbols
    runs_once: bool = False


@dataclass
class Plan:
    ports: Sequence[Port]
    steps: list[Step] = field(default_factory=list)
    arena_bytes: int = 0

    @classmethod
    def of_one(
        cls, func: tirx.PrimFunc, outputs: Iterable[int], label: str, runs_once: bool = False
    ) -> Plan:
        """The plan whose ports are a function's parameters."""
        written = {position % len(func.params) for position in outputs}
        ports = [Port.of(param, i in written) for i, param in enumerate(func.params)]
        regions = [Region(FIRST_PORT + index) for index in range(len(ports))]
        return cls(ports, [Step(label, func, regions, runs_once=runs_once)])


def size_bytes(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * numpy_dtype(dtype).itemsize


def aligned(offset_bytes: int) -> int:
    return -(-offset_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def place(regions: Iterable[Region]) -> int:
    """Gives each region, largest first, the lowest free offset; returns the bytes needed."""
    placed: list[Region] = []
    for region in sorted(regions, key=lambda region: -region.size_bytes):
        rivals = [r for r in placed if r.first <= region.last and region.first <= r.last]
        offset = 0
        for rival in sorted(rivals, key=lambda rival: rival.offset_bytes):
            if offset + region.size_bytes <= rival.offset_bytes:
                break
            offset = max(offset, aligned(rival.offset_bytes + rival.size_bytes))
        region.offset_bytes = offset
        placed.append(region)
    return max((region.offset_bytes + region.size_bytes for region in placed), default=0)
