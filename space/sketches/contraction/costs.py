"""A tiled contraction described as loop nests, for the cost model."""

from __future__ import annotations

import math

from space.analysis import expressions as ex
from space.cpu import Cpu
from space.nest import Access, Loop, Nest, Work
from space.sketches.contraction.orientation import Side
from space.sketches.contraction.tiling import Tiling


def registers(tiling: Tiling, rows: int, vectors: int) -> int:
    """The sums, the shorter side's operands, one of the other side's, and an intrinsic's own."""
    if tiling.view.depthwise:  # each sum's input stays in a register for the next tap
        return 2 * rows * vectors
    scratch = tiling.dot.intrinsic.instructions > 1 if tiling.dot else 0
    sums = rows * vectors * (2 if tiling.view.found.blocks else 1)
    return sums + min(rows, vectors) + 1 + scratch


def rolls_epilogue(tiling: Tiling) -> bool:
    """Unrolling a long or transposing epilogue costs more to compile than it saves."""
    return tiling.view.epilogue_operations > 8 or tiling.view.store_step != 1


def describe(tiling: Tiling, cpu: Cpu) -> list[Nest]:
    view, dot = tiling.view, tiling.dot
    left_bytes = right_bytes = view.sum_bytes
    if dot is not None:
        left_bytes, right_bytes = (ex.bytes_of(ex.buffer_dtype(b)) for b in (dot.left, dot.right))
    nests = [_tiles(tiling, cpu, left_bytes, right_bytes)]
    row_blocks = tiling.row_blocks * ex.points(view.outer_rows)
    if tiling.left in ("block", "shared") and not view.left.constant:
        repeats = 1.0
        if tiling.left == "block":
            halo = 2 / tiling.band if view.left.operand.windows and tiling.row_blocks > 1 else 0
            repeats = (1 + halo) * (1 if view.depthwise else tiling.column_blocks)
        gathers = view.left.column_step not in (0, 1)
        shared = tiling.left == "shared"
        nests.append(_copy(tiling, view.left, view.left.elements * repeats, gathers, shared))
    if tiling.right == "by_block":
        nests.append(_copy(tiling, view.right, view.right.elements * row_blocks, False, False))
    if tiling.right != "direct" and not view.right.constant:
        elements = ex.points([*view.batch, view.column, *view.found.reduce_axes])
        copied = {"shared": view.right.elements, "panels": elements, "block": elements * row_blocks}
        gathers = view.right.column_step != 1 or dot is not None
        gathers |= (
            tiling.right != "shared"
            and view.column.var in view.right.operand.windowed
            and not view.right.operand.is_stored
        )
        nests.append(
            _copy(tiling, view.right, copied[tiling.right], gathers, tiling.right != "block")
        )
    return nests


def _tiles(tiling: Tiling, cpu: Cpu, left_bytes: int, right_bytes: int) -> Nest:
    view, found, parallel = tiling.view, tiling.view.found, tiling.threads > 1
    row_blocks = Loop("row_block", tiling.row_blocks * ex.points(view.outer_rows), parallel)
    column_blocks = Loop("column_block", tiling.column_blocks, parallel)
    row_tiles = Loop("row_tile", tiling.runs * tiling.row_tiles)
    column_tiles = Loop("column_tile", tiling.tiles_per_block)
    loops = (
        Loop("batch", ex.points(view.batch), parallel),
        *(
            (column_blocks, row_blocks)
            if tiling.outer == "columns"
            else (row_blocks, column_blocks)
        ),
        Loop("depth_block", tiling.depth_blocks),
        *((column_tiles, row_tiles) if tiling.inner == "rows" else (row_tiles, column_tiles)),
        Loop("step", ex.points(tiling.steps) / tiling.depth_blocks),
    )
    extents = {loop.name: loop.extent for loop in loops}
    rows, columns = ("row_block", "row_tile"), ("column_block", "column_tile")

    def access(total_bytes: float, moves_with: tuple[str, ...], constant: bool = False) -> Access:
        moves_with = ("batch", "step", *moves_with)
        return Access(
            total_bytes / math.prod(map(extents.__getitem__, moves_with)), moves_with, constant
        )

    outputs = ex.points(found.axes)
    left_moves = ("depth_block", *rows, *(columns if view.depthwise else ()))
    weight_bytes = (
        view.stored_bytes if tiling.keeps_weights_narrow else view.right.elements * right_bytes
    )
    accesses = (
        access(view.left.elements * left_bytes, left_moves, view.left.constant),
        access(weight_bytes, ("depth_block", *columns), view.right.constant),
        access(outputs * view.output_bytes, rows + columns),
    )
    height = tiling.run / tiling.row_tiles if tiling.two_heights else tiling.rows
    sums = height * tiling.vectors
    is_integer = "int" in ex.dtype_of(view.left.operand.value)
    # Integers have no fused multiply-add, and their multiplication is slow.
    each = tiling.dot.intrinsic.instructions if tiling.dot else 3 if is_integer else 1
    left_loads = sums if view.depthwise else height
    in_place = tiling.left in ("direct", "skipping")
    widening = left_loads * (in_place and view.left.source_bytes != left_bytes)
    widening += tiling.vectors * (
        tiling.right == "direct" and view.right.source_bytes != right_bytes
    )
    if tiling.right == "in_registers":  # about half of a formula's operations are free casts
        widening += tiling.vectors * math.ceil(view.right.operations / 2)
    if found.blocks is not None:
        steps_in_block = ex.points(tiling.steps) / ex.points(found.blocks.axes)
        each += ex.operations(found.blocks.term) / steps_in_block
    wraps = tiling.crosses_lines
    step = Work(
        sums * each + widening, left_loads + tiling.vectors + tiling.prefetch, 0, 2 / tiling.unroll
    )
    spills = sums * (rolls_epilogue(tiling) + (tiling.depth_blocks > 1))
    inner_loops = (
        ex.points(tiling.steps[:-1]) / tiling.depth_blocks
        if tiling.unroll < tiling.steps[-1].extent
        else 1
    )
    scalar = 10 + height * (6 * wraps + 1) + inner_loops * (6 + height * wraps)
    scalar += sums * tiling.lanes * 2 * (view.store_step != 1) / tiling.depth_blocks
    finishing = Work(
        sums * (1 + view.epilogue_operations / tiling.depth_blocks),
        sums * view.epilogue_loads / tiling.depth_blocks + spills,
        sums + spills,
        scalar,
    )
    lanes_computed = (
        math.prod(extents.values()) * sums * tiling.depth * cpu.vector_bytes / view.sum_bytes
    )
    row_step = view.left.operand.address.step(view.along)
    aliased = in_place and (row_step or 1) * view.left.source_bytes % 4096 == 0
    gap = view.right.operand.address.step(tiling.steps[-1]) if tiling.right == "direct" else 0
    return Nest(
        loops,
        accesses,
        step,
        finishing,
        tile=(tiling.rows, tiling.vectors),
        chains=round(sums),
        registers=registers(tiling, tiling.rows, tiling.vectors),
        unroll=tiling.unroll,
        useful=outputs * ex.points(found.reduce_axes) / lanes_computed,
        prefetches=tiling.prefetch,
        aliased_rows=tiling.rows * aliased,
        gap_bytes=abs(gap or 0) * view.right.source_bytes,
    )


def _copy(tiling: Tiling, side: Side, elements: float, gathers: bool, shared: bool) -> Nest:
    lanes = min(tiling.lanes, side.dims[-1].extent if side.dims else 1)
    loops = (
        Loop("task", tiling.threads, tiling.threads > 1),
        Loop("step", elements / lanes / tiling.threads),
    )
    # A block's copy is written to cache and read from there; a shared one makes the round trip.
    moved = Access(lanes * side.source_bytes * (3 if shared else 0.5), ("task", "step"))
    return Nest(loops, (moved,), Work(side.operations, 1, 1, 2 * lanes if gathers else 1))
