"""An ONNX file as tuning and compiling both see it. Importing this needs no `onnx` package."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tasks.graph.errors import UnsupportedNode
from tasks.graph.samples import Samples
from tasks.task import Task, merge
from tuner.errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

    from tasks.graph.onnx_parts import Part
    from tasks.graph.pieces import Cut

Shapes = Mapping[str, Sequence[Any]]
Axes = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class OnnxSource:
    path: str | os.PathLike[str]
    cut: Cut
    samples: Samples | None
    fallback: bool  # whether nodes may run in ONNX Runtime
    tolerance: float | None = None  # the error that narrower number formats may cause

    @property
    def has_kernels(self) -> bool:
        return any(piece.tasks for piece in self.cut.pieces)

    def tasks(self) -> list[Task]:
        """The distinct kernels of all its native pieces."""
        if tasks := merge(task for piece in self.cut.pieces for task in piece.tasks.values()):
            for task in tasks if self.tolerance else ():
                task.tolerant_model = self
            return tasks
        if self.cut.fallback_nodes:
            raise InputError(
                f"{self.path}: ONNX Runtime runs all of it, so there is nothing to tune "
                f"({self.reasons()}); `tune compile` builds it as it is."
            )
        raise InputError(
            f"{self.path}: the model computes nothing from its inputs; check the export."
        )

    def check_exact(self, exact: bool) -> None:
        if exact and self.tolerance is not None:
            raise InputError("exact keeps the arithmetic, and a tolerance changes it; give one.")

    def reasons(self) -> str:
        """Why anything falls back."""
        from tasks.graph.pieces import listed

        return listed(self.cut.refusals.values())

    def without(self, refusals: Iterable[UnsupportedNode]) -> OnnxSource:
        """The same model, with these nodes left to ONNX Runtime too."""
        refused = [*self.cut.refusals.values(), *refusals]
        source = _source(self.path, self.cut.whole, refused, self.samples, self.fallback)
        return dataclasses.replace(source, tolerance=self.tolerance)

    def rewritten(self, whole: Part | None) -> OnnxSource:
        """With its tolerance spent on these other nodes, or else on none."""
        if whole is None:
            return dataclasses.replace(self, tolerance=None)
        return _source(self.path, whole, self.cut.refusals.values(), self.samples, self.fallback)


def read_onnx(
    path: str | os.PathLike[str],
    shapes: Shapes | None = None,
    *,
    axes: Axes | None = None,
    samples: Any = None,
    fallback: bool = True,
    tolerance: float | None = None,
    model: ModelProto | None = None,
) -> OnnxSource:
    """For a `model` that is in memory already, `path` is only what messages call it."""
    tolerance = checked_tolerance(tolerance)
    try:
        from tasks.graph.onnx_file import input_shapes, load_model
        from tasks.graph.onnx_import import Importer  # noqa: F401 (it needs onnxruntime)
        from tasks.graph.onnx_parts import whole_of
    except ImportError as error:
        raise InputError(
            f"{path}: reading ONNX needs onnx and onnxruntime; install tensor-tuner with its extra "
            "`onnx`, as in pip install '.[onnx]'."
        ) from error
    model = load_model(path) if model is None else model
    given = input_shapes(model.graph, shapes or {}, axes or {}, path)
    with _located(path):
        whole = whole_of(model, given)
    if samples is not None:
        samples = Samples(samples, {x: whole.described(ty) for x, ty in whole.inputs.items()})
    return dataclasses.replace(_source(path, whole, (), samples, fallback), tolerance=tolerance)


def onnx_tasks(
    path: str | os.PathLike[str], shapes: Shapes | None = None, **options: Any
) -> list[Task]:
    """The distinct kernels of an ONNX model. The arguments are those of `read_onnx`."""
    return read_onnx(path, shapes, **options).tasks()


def checked_tolerance(tolerance: Any) -> float | None:
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 < tolerance < math.inf):
        raise InputError(f"tolerance is {tolerance!r}; use a relative error above 0, such as 0.01.")
    return tolerance and float(tolerance)


def _source(
    path: str | os.PathLike[str],
    whole: Part,
    refused: Iterable[UnsupportedNode],
    samples: Samples | None,
    fallback: bool,
) -> OnnxSource:
    from tasks.graph.pieces import cut

    with _located(path):
        source = OnnxSource(path, cut(whole, refused), samples, fallback)
    if source.cut.fallback_nodes and not fallback:
        raise InputError(
            f"{path}, {source.reasons()}; replace these, or let ONNX Runtime run them by leaving "
            "out --no-fallback (fallback=False)."
        )
    return source


@contextlib.contextmanager
def _located(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}, {error}") from error
