"""Opening an ONNX file, and fixing the shapes of its inputs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from tuner.errors import InputError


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
    graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]], path: str | os.PathLike[str]
) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and dtype of each input that a caller has to give."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value.type for value in graph.input if value.name not in weights}
    for name in shapes:
        if name not in inputs:
            raise InputError(
                f"{path}: --shape names {name!r}, which is no input; use {', '.join(inputs)}."
            )
    types, open_inputs = {}, {}
    for name, declared in inputs.items():
        tensor = declared.tensor_type
        if not isinstance(name, str):  # Protobuf gives bytes for what is not UTF-8
            raise InputError(f"{path}: the input name {name!r} is damaged; export the model again.")
        if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
            raise InputError(f"{path}: input {name!r} is no tensor; export it as one.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind in "Oc":
            raise InputError(f"{path}: input {name!r} holds {dtype}; only real numbers compile.")
        axes = _declared_axes(tensor)
        if name in shapes:
            types[name] = (_checked(shapes[name], axes, f"{path}: input {name!r}"), str(dtype))
        elif axes is not None and all(isinstance(axis, int) for axis in axes):
            types[name] = (tuple(map(int, axes)), str(dtype))
        else:
            open_inputs[name] = axes or ["SHAPE"]
    if open_inputs:
        name, axes = next(iter(open_inputs.items()))
        dynamic = ", ".join(repr(axis) for axis in axes if isinstance(axis, str))
        flags = " ".join(f"--shape {name}={_spell(axes)}" for name, axes in open_inputs.items())
        raise InputError(
            f"{path}: input {name!r} has dynamic axes ({dynamic}); add {flags} with a number "
            "for each name, or pass shapes= in Python."
        )
    return types


def _declared_axes(tensor: onnx.TypeProto.Tensor) -> list[int | str] | None:
    """An extent for each fixed axis and a name for each dynamic one; None if the rank is open."""
    if not tensor.HasField("shape"):
        return None
    return [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or f"axis{i}"
        for i, axis in enumerate(tensor.shape.dim)
    ]


def _checked(shape: Sequence[int], axes: list[int | str] | None, place: str) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(
        isinstance(extent, int | np.integer) and extent >= 0 for extent in shape
    ):
        raise InputError(f"{place} is given the shape {shape!r}; use whole numbers of 0 or more.")
    if axes is not None and (
        len(axes) != len(shape)
        or any(isinstance(axis, int) and axis != n for axis, n in zip(axes, shape, strict=True))
    ):
        raise InputError(
            f"{place} is {_spell(axes)}, but --shape gives {_spell(shape)}; keep its fixed axes."
        )
    return tuple(map(int, shape))


def _spell(axes: Sequence[int | str]) -> str:
    return "x".join(str(axis) if not isinstance(axis, str) else f"<{axis}>" for axis in axes)
