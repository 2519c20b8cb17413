"""The winners of the nearest tuned workloads, as first guesses for another."""

from __future__ import annotations

import math

import numpy as np
from sklearn.neighbors import KDTree

from space.analysis import expressions as ex
from space.analysis.stages import Compute
from space.analysis.workload import Workload, multiplies
from space.knobs import Config

_NEIGHBOURS = 3
_FARTHEST = 8.0  # in doublings, summed over the description


def describe(workload: Workload) -> list[float]:
    """The shape of the costliest stage. What would change the kind of schedule weighs most."""
    computes = [stage for stage in workload.stages if isinstance(stage, Compute)]
    if not computes:
        return [0.0] * 8
    stage = max(computes, key=lambda stage: ex.points(stage.all_axes))
    columns = ex.points(stage.axes[-1:])
    depth = max((axis.extent for axis in stage.reduce_axes), default=1)
    sizes = ex.points(stage.axes) // columns, columns, depth, ex.points(stage.reduce_axes) // depth
    element_bytes = min((ex.bytes_of(ex.dtype_of(access)) for access in stage.loads), default=4)
    kinds = (
        multiplies(stage),
        bool(stage.reduction),
        bool(workload.constants),
        math.log2(element_bytes),
    )
    return [*map(math.log2, sizes), *(_FARTHEST / 2 * kind for kind in kinds)]


class Winners:
    def __init__(self) -> None:
        self._winners: dict[str, tuple[list[float], Config]] = {}
        self._tree: KDTree | None = None

    def add(self, workload: Workload, config: Config) -> None:
        if config.groups:
            known = self._winners.get(workload.key)
            self._winners[workload.key] = (known[0] if known else describe(workload)), config
            self._tree = self._tree if known else None

    def nearest(self, workload: Workload) -> list[Config]:
        if not self._winners:
            return []
        winners = list(self._winners.values())
        if self._tree is None:
            self._tree = KDTree(np.array([place for place, _ in winners]), metric="manhattan")
        # One more, as the workload may be among the winners itself.
        gaps, found = self._tree.query([describe(workload)], min(_NEIGHBOURS + 1, len(winners)))
        return [winners[i][1] for gap, i in zip(gaps[0], found[0], strict=True) if gap <= _FARTHEST]
