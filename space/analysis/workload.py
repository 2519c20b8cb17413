"""A workload: a PrimFunc at known sizes, with its constants marked."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from space.analysis import expressions as ex
from space.analysis import stages
from space.analysis.expressions import Buffer, Expr, Var
from space.analysis.stages import Compute, Routine, Stage


@dataclass(frozen=True, eq=False)
class Workload:
    """`sizes` has a value for each of `symbols(func)`; `constants` are parameter positions."""

    func: tirx.PrimFunc
    constants: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    @functools.cached_property
    def key(self) -> str:
        sizes = "@" + ",".join(map(str, self.sizes)) if self.sizes else ""
        return structure_key(self.func, self.constants) + sizes

    @functools.cached_property
    def sized(self) -> tirx.PrimFunc:
        """The function with numbers for its symbolic extents."""
        if not self.sizes:
            return self.func
        pairs = zip(symbols(self.func), self.sizes, strict=True)
        numbers = {symbol: tirx.IntImm(ex.dtype_of(symbol), size) for symbol, size in pairs}
        sized = ex.substitute(self.func, numbers)
        folding = ex.analyzer(())

        def fold(node: Expr) -> Expr:
            is_number = isinstance(node.a, tirx.IntImm) and isinstance(node.b, tirx.IntImm)
            return folding.simplify(node) if is_number else node

        arithmetic = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *ex.DIVISIONS)
        return ex.rewrite(sized, arithmetic, fold)

    @functools.cached_property
    def _written(self) -> list[Routine]:
        return stages.as_written(self.sized)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return [routine.lifted for routine in self._written]

    @functools.cached_property
    def _reductions(self) -> list[Compute]:
        lifted = (routine.lifted for routine in self._written if routine.reduces)
        return [stage for stage in lifted if isinstance(stage, Compute)]

    @functools.cached_property
    def params(self) -> list[Buffer]:
        return list(self.sized.params)

    @functools.cached_property
    def outputs(self) -> tuple[int, ...]:
        """The positions of the parameters that the function writes."""
        written = {buffer for routine in self._written for buffer in routine.writes}
        return tuple(i for i, param in enumerate(self.params) if param in written)

    @functools.cached_property
    def constant_buffers(self) -> set[Buffer]:
        """The constants that may be packed. One with a symbolic extent has no one packed form."""
        sized = [(self.params[i], self.func.params[i]) for i in self.constants]
        return {param for param, original in sized if param.same_as(original)}

    @functools.cached_property
    def bytes_moved(self) -> int:
        """The size of all arguments: the least that a call reads and writes."""
        return sum(map(buffer_bytes, self.params))

    @functools.cached_property
    def tensor_bytes(self) -> int:
        """That, and the size of the tensors between its stages."""
        with contextlib.suppress(TypeError):  # an extent of those may be known only at run time
            return self.bytes_moved + sum(map(buffer_bytes, stages.statements(self.sized)[1]))
        return self.bytes_moved

    @functools.cached_property
    def func_json(self) -> str:
        return str(tvm.ir.save_json(self.func))

    @functools.cached_property
    def flops(self) -> int:
        """Twice the multiply-adds as written."""
        return sum(2 * ex.points(stage.all_axes) for stage in filter(multiplies, self._reductions))

    @functools.cached_property
    def longest_reduction(self) -> int:
        return max((ex.points(stage.reduce_axes) for stage in self._reductions), default=1)


def buffer_bytes(buffer: Buffer) -> int:
    return math.prod(ex.shape_of(buffer)) * ex.bytes_of(ex.buffer_dtype(buffer))


def multiplies(stage: Compute) -> bool:
    """Whether the stage sums products of two different reads. A sum of squares does not."""
    if stage.reduction is None or stage.reduction.combine is not tirx.Add:
        return False
    term = ex.uncast(stage.reduction.term)
    if not isinstance(term, tirx.Mul) or tvm_ffi.structural_equal(term.a, term.b):
        return False
    return bool(ex.loads(term.a) and ex.loads(term.b))


def rounds_to_integers(func: tirx.PrimFunc) -> bool:
    """Whether it quantizes. The last bit of a float can then change a result by a whole step."""
    calls = ex.find(func.body, tvm.ir.Call)
    casts = (cast for cast in ex.find(func.body, tirx.Cast) if "int" in ex.dtype_of(cast))
    rounds = any(ex.called(call) in ("round", "nearbyint") for call in calls)
    return rounds and any("float" in ex.dtype_of(cast.value) for cast in casts)


def structure_key(func: tirx.PrimFunc, constants: Sequence[int]) -> str:
    """A digest of structure, shapes, dtypes and constants. Names and attributes do not count."""
    structure = tvm_ffi.structural_hash(tirx.PrimFunc(func.params, func.body)) % 2**64
    return hashlib.sha256(f"{structure} {sorted(constants)}".encode()).hexdigest()[:16]


def symbols(func: tirx.PrimFunc) -> list[Var]:
    """The symbolic extents of the parameters, in order of appearance."""
    extents = [extent for param in func.params for extent in param.ty.shape]
    return list(dict.fromkeys(ex.find(extents, tirx.Var)))


def solve_sizes(func: tirx.PrimFunc, shapes: Mapping[int, Sequence[int]]) -> dict[Var, int]:
    """The symbolic extents that the shapes of some parameters, by position, give away."""
    sizes: dict[Var, int] = {}
    for position, shape in shapes.items():
        for extent, size in zip(func.params[position].ty.shape, shape, strict=False):
            if isinstance(extent, tirx.Var):
                sizes.setdefault(extent, size)
    return sizes
