"""A model's ranges at run time: the sizes of a call, and the extents that follow from them.

A manifest writes an extent as a number, as an axis's name, or as `[operator, left, right]`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tuner.errors import InputError

Formula = Any
Sizes = Mapping[str, int]

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
}


def evaluate(formula: Formula, sizes: Sizes) -> int:
    if isinstance(formula, list):
        name, left, right = formula
        return OPERATORS[name](evaluate(left, sizes), evaluate(right, sizes))
    return sizes[formula] if isinstance(formula, str) else formula


def spelled(formula: Formula, is_operand: bool = False) -> int | str | None:
    if not isinstance(formula, list):
        return formula
    name, left, right = formula
    if name.isalpha():
        return f"{name}({spelled(left)}, {spelled(right)})"
    text = f"{spelled(left, name != '+')} {name} {spelled(right, name != '+')}"
    return f"({text})" if is_operand else text


class Axes:
    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self.ranges = {name: tuple(ends) for name, ends in manifest.get("axes", {}).items()}
        self.typical = {name: typical for name, (_, typical, _) in self.ranges.items()}
        self._inputs, self._limits = manifest["inputs"], manifest.get("limits", ())

    def sizes_of(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """From the inputs' shapes, whose ranks and fixed extents are right."""
        extents = [
            (port["name"], formula, size)
            for port, shape in zip(self._inputs, shapes, strict=True)
            for formula, size in zip(port["shape"], shape, strict=True)
        ]
        sizes: dict[str, int] = {}
        for name, axis, size in extents:
            if isinstance(axis, str) and axis not in sizes:
                low, _, high = self.ranges[axis]
                if not low <= size <= high:
                    raise InputError(
                        f"input {name!r} has {size} along the axis {axis!r}; the model takes "
                        f"{low} to {high}."
                    )
                sizes[axis] = size
        for name, formula, size in extents:
            if size != (wanted := evaluate(formula, sizes)):
                raise InputError(
                    f"input {name!r} has {size} along the axis {spelled(formula)!r}, which is "
                    f"{wanted} in the rest of the call; make them agree."
                )
        for text, formula, most in self._limits:
            if (size := evaluate(formula, sizes)) > evaluate(most, sizes):
                raise InputError(f"{text}, and it is {size}; pass smaller inputs.")
        return sizes
