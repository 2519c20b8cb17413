"""The quantized files of the benchmarks, as ONNX Runtime's quantizer writes them."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from benchmarks.onnx_graphs import CACHE, IMAGE_SHAPE, model_file

BLOCK_SIZE = 32


class _Images(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        images = np.random.default_rng(2).standard_normal((4, *IMAGE_SHAPE), np.float32)
        self._inputs = iter({"image": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def static_file(name: str) -> Path:
    """QDQ pairs, with unsigned activations and a scale for each channel: the advice for x86."""
    if not (path := CACHE / f"{name}-int8.onnx").exists():
        with tempfile.TemporaryDirectory() as folder:
            prepared = Path(folder, "prepared.onnx")  # with batch norm folded
            quantization.quant_pre_process(model_file(name), prepared, skip_symbolic_shape=True)
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                prepared, path, _Images(), per_channel=True, activation_type=unsigned
            )
    return path


def minilm_file() -> Path:
    """Dynamically quantized, as its publisher ships it."""
    from huggingface_hub import hf_hub_download

    if not (path := CACHE / "all-MiniLM-L6-v2-int8.onnx").exists():
        shutil.copyfile(
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path
        )
    return path


def four_bit_files(size: int, accuracy_level: int) -> tuple[Path, Path]:
    """One square MatMulNBits, and the float MatMul that it stands for."""
    weights = np.random.default_rng(0).normal(0, size**-0.5, (size, size)).astype(np.float32)
    blocks = weights.T.reshape(size, -1, BLOCK_SIZE)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / 7
    values = (np.rint(blocks / scales) + 8).astype(np.uint8)
    settings = {"K": size, "N": size, "bits": 4, "block_size": BLOCK_SIZE}
    narrow = helper.make_node(
        "MatMulNBits",
        ["x", "w", "scales"],
        ["y"],
        domain="com.microsoft",
        accuracy_level=accuracy_level,
        **settings,
    )
    stored = {"w": values[..., 0::2] | values[..., 1::2] << 4, "scales": scales.ravel()}
    wide = helper.make_node("MatMul", ["x", "w"], ["y"])
    return (
        _save(f"matmul-{size}-int4-level{accuracy_level}", narrow, stored, size),
        _save(f"matmul-{size}", wide, {"w": weights}, size),
    )


def _save(name: str, node: onnx.NodeProto, weights: dict[str, np.ndarray], size: int) -> Path:
    x, y = (helper.make_tensor_value_info(key, TensorProto.FLOAT, ["rows", size]) for key in "xy")
    tensors = [numpy_helper.from_array(array, key) for key, array in weights.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], name, [x], [y], tensors)
    CACHE.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), CACHE / f"{name}.onnx")
    return CACHE / f"{name}.onnx"
