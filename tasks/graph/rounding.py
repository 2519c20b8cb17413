"""The values whose last bit matters, because a rounding or a comparison can make a step of it."""

from __future__ import annotations

from tvm import relax

from tasks.graph import expressions as ex
from tasks.graph.graph import Graph
from tasks.graph.operators import STEPS, Kind, kind_of


def feeding_steps(graph: Graph) -> set[relax.Var]:
    """As far back as the last contraction, whose sum has no fixed order to begin with."""
    found: set[relax.Var] = set()
    for var, value in reversed(graph.bindings.items()):
        if _is_step(value) or (var in found and kind_of(value) is not Kind.CONTRACTION):
            found.update(x for x in ex.tensors_in(value) if x in graph.bindings)
    return found


def _is_step(value: relax.Expr) -> bool:
    if ex.operator(value) == "astype":
        return ex.is_float(value.args[0]) and not ex.is_float(value)
    return ex.operator(value) in STEPS
