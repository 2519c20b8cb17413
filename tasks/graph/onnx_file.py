"""Opening an ONNX file, and fixing the shapes of its inputs."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from tuner.errors import InputError

Size = int | Sequence[int]  # a number, (low, high) or (low, typical, high)
Axes = list[int | str | None]  # each one's extent, else its name, if it has one

_MOST_EXTENT = 2**31 - 1


def load_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The model with its external data read in and its local functions inlined."""
    try:
        model = onnx.load(os.fspath(path), format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of an ONNX file.") from error
    except DecodeError:
        model = onnx.ModelProto()
    # A file cut between two fields still parses, but the operator sets come after the graph.
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path}: truncated, or not an ONNX model; export or download it again.")
    _load_external_data(model, path)
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    return model


def _load_external_data(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    folder = Path(path).parent
    for tensor in model.graph.initializer:
        if external_data_helper.uses_external_data(tensor):
            data = folder / external_data_helper.ExternalDataInfo(tensor).location
            if not data.is_file():
                raise InputError(
                    f"{path}: the external data of {tensor.name!r} is missing; put it at {data}."
                )
    try:
        external_data_helper.load_external_data_for_model(model, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise InputError(
            f"{path}: cannot read its external data ({reason}); copy the data file again."
        ) from error


def input_types(
    graph: onnx.GraphProto,
    shapes: Mapping[str, Sequence[Size]],
    axes: Mapping[str, Size],
    path: str | os.PathLike[str],
) -> dict[str, onnx.TypeProto]:
    """The type of each input that a caller has to give, with every axis fixed."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {x.name: x.type.tensor_type for x in graph.input if x.name not in weights}
    for name, tensor in inputs.items():
        _check_input(name, tensor, path)
    declared = {name: _declared_axes(tensor) for name, tensor in inputs.items()}
    named = dict.fromkeys(x for each in declared.values() for x in each or () if isinstance(x, str))
    _check_names(shapes, inputs, "--shape", "input", path)
    _check_names(axes, named, "--axis", "named axis of an input", path)
    sizes = {name: _size(size, f"{path}: the axis {name!r}") for name, size in axes.items()}
    fixed = {}
    for name, each in declared.items():
        each = each and [sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in each]
        if name in shapes:
            each = list(_checked(shapes[name], each, f"{path}: input {name!r}"))
        fixed[name] = each
    _refuse_open_axes(fixed, path)
    return {x: onnx.helper.make_tensor_type_proto(inputs[x].elem_type, fixed[x]) for x in inputs}


def _check_input(name: str, tensor: onnx.TypeProto.Tensor, path: str | os.PathLike[str]) -> None:
    if not isinstance(name, str):  # Protobuf gives bytes for what is not UTF-8
        raise InputError(f"{path}: the input name {name!r} is damaged; export the model again.")
    if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"{path}: input {name!r} is no tensor; export it as one.")
    if (dtype := onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)).kind == "c":
        raise InputError(f"{path}: input {name!r} holds {dtype}; only real numbers compile.")


def _check_names(
    given: object, known: Collection[str], flag: str, noun: str, path: str | os.PathLike[str]
) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"{path}: {flag} is given as {given!r}; pass a mapping by name.")
    for name in given:
        if name not in known:
            advice = f"use {', '.join(known)}" if known else "leave it out"
            raise InputError(f"{path}: {flag} names {name!r}, which is no {noun}; {advice}.")


def _declared_axes(tensor: onnx.TypeProto.Tensor) -> Axes | None:
    """None if even the rank is open."""
    if not tensor.HasField("shape"):
        return None
    return [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else (axis.dim_param if isinstance(axis.dim_param, str) else "") or None
        for axis in tensor.shape.dim
    ]


def _size(size: Size, place: str) -> int:
    """A number, or a range that holds only one."""
    is_range = isinstance(size, Sequence) and len(size) in (2, 3)
    ends = list(size) if is_range else [size]  # type: ignore[arg-type]
    if not all(
        isinstance(n, int | np.integer) and not isinstance(n, bool) and 0 <= n <= _MOST_EXTENT
        for n in ends
    ):
        raise InputError(
            f"{place} is given the size {size!r}; use whole numbers of 0 or more, up to "
            f"{_MOST_EXTENT:,}."
        )
    if len(set(ends)) > 1:
        raise InputError(
            f"{place} is given the range {ends[0]}..{ends[-1]}, and a model is compiled for one "
            "size of each axis; give that size."
        )
    return int(ends[0])  # type: ignore[arg-type]


def _checked(shape: Sequence[Size], axes: Axes | None, place: str) -> list[int]:
    if not isinstance(shape, Sequence):
        raise InputError(f"{place} is given the shape {shape!r}; use whole numbers of 0 or more.")
    sizes = [_size(size, place) for size in shape]
    if axes is not None and (
        len(axes) != len(sizes)
        or any(isinstance(axis, int) and axis != n for axis, n in zip(axes, sizes, strict=True))
    ):
        raise InputError(
            f"{place} is {_spell(axes)}, but --shape gives {_spell(sizes)}; keep its fixed axes."
        )
    return sizes


def _refuse_open_axes(inputs: Mapping[str, Axes | None], path: str | os.PathLike[str]) -> None:
    flags: dict[str, None] = {}
    first = None
    for name, axes in inputs.items():
        if axes is None or None in axes:
            flags[f"--shape {shlex.quote(name)}={_spell(axes or ['SHAPE'])}"] = None
        else:
            flags |= {f"--axis {shlex.quote(x)}=N": None for x in axes if isinstance(x, str)}
        first = name if flags and first is None else first
    if first is not None:
        raise InputError(
            f"{path}: input {first!r} has dynamic axes ({_spell(inputs[first] or ['SHAPE'])}); add "
            f"{' '.join(flags)} with your sizes, or pass axes= or shapes= in Python."
        )


def _spell(axes: Sequence[int | str | None]) -> str:
    return "x".join(str(axis) if isinstance(axis, int) else f"<{axis or 'N'}>" for axis in axes)
