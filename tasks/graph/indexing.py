"""Operators that read or write where a tensor of indices points.

TVM's kernels trust their indices. Here each index is wrapped into its axis, which is memory-safe
and right for negative ones, and the graph notes the tensor, so that a call can refuse it.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from tvm import relax
from tvm.relax import op

from tasks.graph import expressions as ex
from tuner.errors import InputError

if TYPE_CHECKING:
    from tasks.graph.graph import Graph

_VIEWS = ("reshape", "expand_dims", "squeeze", "flatten", "permute_dims", "broadcast_to", "astype")


class IndexCheck(NamedTuple):
    """Every element of `indices` must lie in [-extent, extent)."""

    indices: relax.Var
    extent: int
    node: str


def guarded(graph: Graph, call: relax.Expr, node: str) -> relax.Expr:
    """`call` in a form that is safe with any indices. Its operands must be in `graph` already."""
    name = ex.operator(call)
    if name == "take" and call.attrs.mode == "fast":
        shape, axis = ex.shape_of(call.args[0]), call.attrs.axis
        require_within(graph, call.args[1], math.prod(shape) if axis is None else shape[axis], node)
        return ex.recall(call, *call.args, mode="wrap")
    if name not in ("gather_elements", "scatter_elements", "gather_nd", "scatter_nd"):
        return call
    data, indices, *updates = call.args
    if name in ("gather_elements", "scatter_elements"):
        limits = ex.constant(ex.shape_of(data)[call.attrs.axis], "int64")
        require_within(graph, indices, int(ex.array_of(limits)), node)
    else:
        extents = ex.shape_of(data)[getattr(call.attrs, "batch_dims", 0) :]
        extents = extents[: ex.shape_of(indices)[-1]]
        for i, extent in enumerate(extents):
            column = ex.sliced(indices, indices.ty.ndim - 1, i, i + 1)
            require_within(graph, graph.emit(column, node), extent, node)
        limits = ex.constant(extents, "int64")
    return ex.recall(call, data, op.floor_mod(ex.cast(indices, "int64"), limits), *updates)


def require_within(graph: Graph, indices: relax.Expr, extent: int, node: str) -> None:
    """Checks constant indices now, and notes any others in `graph.index_checks`."""
    # Checking the tensor behind a view leaves the view free to fuse with its reader.
    while (view := graph.producer(indices, *_VIEWS)) is not None and _keeps_values(view):
        indices = view.args[0]
    if ex.is_constant(indices):
        values = ex.array_of(indices)
        for index in (int(values.min()), int(values.max())) if values.size else ():
            if not -extent <= index < extent:
                raise InputError(
                    f"node {node!r}: the index {index} is outside an axis of {extent}; check the "
                    "export and the shapes of the inputs."
                )
    elif extent == 0:
        raise InputError(f"node {node!r}: it indexes an empty axis; give the model a larger input.")
    elif not any(c.indices.same_as(indices) and c.extent <= extent for c in graph.index_checks):
        graph.index_checks.append(IndexCheck(indices, extent, node))


def _keeps_values(view: relax.Call) -> bool:
    return "int" in ex.dtype_of(view.args[0]) and ex.dtype_of(view) in ("int32", "int64")
