"""The geometry of a tiled contraction.

No tile has to divide its axis. A block or tile that would overhang is shifted back inside and
computes a few elements twice, or the row tiles come in two heights. Neither needs a mask or a
branch in the reduction.
"""

from __future__ import annotations

from dataclasses import dataclass

from space.analysis import expressions as ex
from space.analysis.expressions import Axis, Expr
from space.sketches.contraction.orientation import Dot, Orientation
from space.sketches.sketch import ceil_div

_SMALL_BYTES = 64 << 10


@dataclass
class Tiling:
    view: Orientation
    dot: Dot | None
    threads: int
    lanes: int
    vectors: int
    column_blocks: int = 1
    row_blocks: int = 1
    wraps: bool = True  # a tile may continue on the next line
    rows: int = 1
    two_heights: bool = False
    outer: str = "columns"  # which blocks the threads split first
    inner: str = "rows"  # which tiles change fastest
    depth_blocks: int = 1
    unroll: int = 1
    # Or in place, "skipping" its padding; or a copy: "shared" by the threads, or for each "block".
    left: str = "direct"
    # Or "shared" as a box, or as panels: all "panels" at once, or those of each "block". A weight
    # that stays narrow is widened "in_registers", or "by_block".
    right: str = "direct"
    prefetch: bool = False

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def live_lanes(self) -> int:
        """An intrinsic has a fixed width, which may be more than there are columns."""
        return min(self.lanes, self.view.column.extent)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.view.column.extent, self.width)

    @property
    def tiles_per_block(self) -> int:
        return ceil_div(self.column_tiles, self.column_blocks)

    @property
    def band(self) -> int:
        return ceil_div(self.view.band.extent, self.row_blocks)

    @property
    def runs(self) -> int:
        """How many separate runs of rows a block has."""
        return 1 if self.wraps else self.band

    @property
    def run(self) -> int:
        return self.band * self.view.line.extent // self.runs

    @property
    def crosses_lines(self) -> bool:
        return self.wraps and self.band > 1 and self.view.line.extent > 1

    @property
    def row_tiles(self) -> int:
        """In one run."""
        return ceil_div(self.run, self.rows)

    @property
    def tall_tiles(self) -> int:
        """With two heights, these come first. The others have one row less."""
        return self.run - (self.rows - 1) * self.row_tiles if self.two_heights else self.row_tiles

    @property
    def depth(self) -> int:
        return self.dot.depth if self.dot else 1

    @property
    def keeps_weights_narrow(self) -> bool:
        """Whether panels of the right operand would be much larger than what it is stored as."""
        view, dot = self.view, self.dot
        element_bytes = ex.bytes_of(ex.buffer_dtype(dot.right)) if dot else view.sum_bytes
        wide_bytes = element_bytes * ex.points([*view.batch, view.column, *view.found.reduce_axes])
        if not view.stored_values or wide_bytes < max(_SMALL_BYTES, 1.5 * view.stored_bytes):
            return False
        if dot is None:
            return True
        # All elements of one instruction's operand must come from their values in the same way.
        as_values = ex.variables_outside_loads(view.right.operand.formula)
        return dot.axis.extent % dot.depth == 0 and not as_values & {dot.axis.var, view.column.var}

    @property
    def steps(self) -> list[Axis]:
        """The reduction's loops. The intrinsic's axis comes last and counts whole instructions."""
        axes = list(self.view.found.reduce_axes)
        if self.dot is None:
            return axes
        axes.remove(self.dot.axis)
        return [*axes, Axis(self.dot.axis.var, ceil_div(self.dot.axis.extent, self.depth))]

    def band_start(self, block: Expr) -> Expr:
        return _inside(block, self.band, self.view.band.extent)

    def row_start(self, tile: Expr) -> Expr:
        """Of a tall tile, within its run."""
        return tile * self.rows if self.two_heights else _inside(tile, self.rows, self.run)

    def column_start(self, tile: Expr, vector: Expr) -> Expr:
        extent = self.view.column.extent
        if extent < self.width:
            return _inside(vector, self.live_lanes, extent)
        return _inside(tile, self.width, extent) + vector * self.lanes

    def block_columns(self, block: Expr) -> tuple[Expr, int]:
        """The first column of a block, and how many it has."""
        count = min(self.tiles_per_block * self.width, self.view.column.extent)
        return _inside(block, count, self.view.column.extent), count


def _inside(piece: Expr, size: int, extent: int) -> Expr:
    return piece * size if extent % size == 0 else ex.least(piece * size, extent - size)
