"""Small ONNX models for tests, written in ONNX's text syntax."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

# A stem, a block with a projection, a block without, a depthwise layer and a classifier.
RESIDUAL = """
net (float[1,3,16,16] x, float[8,3,3,3] w_stem, float[8] w_gain, float[8] w_shift, float[8] w_mean,
     float[8] w_variance, float[16,8,1,1] w_project, float[8,8,3,3] w_a, float[16,8,1,1] w_b,
     float[8,16,1,1] w_c, float[16,8,1,1] w_d, float[16,1,3,3] w_depth, float[16] w_bias,
     float[10,16] w_dense, float[10] w_offset) => (float[1,10] y)
     <float low = {0}, float high = {6}> {
    stem = Conv <pads = [1,1,1,1]> (x, w_stem)
    positive = Abs(w_variance)
    normal = BatchNormalization(stem, w_gain, w_shift, w_mean, positive)
    active = Relu(normal)
    pool = MaxPool <kernel_shape = [2,2], strides = [2,2]> (active)
    shortcut = Conv(pool, w_project)
    a = Conv <auto_pad = "SAME_UPPER"> (pool, w_a)
    b = Conv(a, w_b)
    first = Add(b, shortcut)
    c = Conv(first, w_c)
    d = Conv(c, w_d)
    second = Add(d, first)
    depth = Conv <group = 16, pads = [1,1,1,1]> (second, w_depth, w_bias)
    clipped = Clip(depth, low, high)
    mean = GlobalAveragePool(clipped)
    flat = Flatten(mean)
    y = Gemm <transB = 1> (flat, w_dense, w_offset)
}"""

# Embedding, attention, layer norm and GELU, spelled as exporters do, with shapes read at run time.
ENCODER = """
net (int64[batch,length] ids, float[50,16] w_table, float[16,16] w_q, float[16,16] w_k,
     float[16,16] w_v, float[16,16] w_o, float[16] w_gain, float[16,32] w_up)
    => (float[batch,length,32] y)
    <int64[2] heads = {2,8}, float root = {2.83}, float two = {2}, float one = {1}> {
    x = Gather(w_table, ids)
    size = Shape(ids)
    split = Concat <axis = 0> (size, heads)
    q = MatMul(x, w_q)
    k = MatMul(x, w_k)
    q4 = Reshape(q, split)
    k4 = Reshape(k, split)
    qt = Transpose <perm = [0,2,1,3]> (q4)
    kt = Transpose <perm = [0,2,3,1]> (k4)
    scores = MatMul(qt, kt)
    scaled = Div(scores, root)
    weights = Softmax(scaled)
    v = MatMul(x, w_v)
    v4 = Reshape(v, split)
    vt = Transpose <perm = [0,2,1,3]> (v4)
    mixed = MatMul(weights, vt)
    joined = Transpose <perm = [0,2,1,3]> (mixed)
    whole = Shape(x)
    context = Reshape(joined, whole)
    out = MatMul(context, w_o)
    sum = Add(out, x)
    mean = ReduceMean <axes = [-1]> (sum)
    centred = Sub(sum, mean)
    square = Pow(centred, two)
    variance = ReduceMean <axes = [-1]> (square)
    deviation = Sqrt(variance)
    unit = Div(centred, deviation)
    normal = Mul(unit, w_gain)
    up = MatMul(normal, w_up)
    erf = Erf(up)
    gate = Add(erf, one)
    y = Mul(up, gate)
}"""

DENSE = """
net (float[4,16] x, float[16,32] w, float[32] w_bias) => (float[4,32] y) {
    z = Gemm(x, w, w_bias)
    y = Relu(z)
}"""


def make(text: str, opset: int = 17) -> onnx.ModelProto:
    """The inputs named `w` or `w_...` become seeded weights."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "com.microsoft" : 1, "acme" : 1]>'
    model, rng = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    for value in list(model.graph.input):
        if value.name.partition("_")[0] == "w":
            shape = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            weights = rng.uniform(-0.5, 0.5, shape).astype("float32")
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, value.name))
            model.graph.input.remove(value)
    return model


def save(folder: Path, text: str, opset: int = 17) -> Path:
    onnx.save(make(text, opset), folder / "model.onnx")
    return folder / "model.onnx"


def random_inputs(model) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(1)
    return {
        name: np.asarray(
            rng.uniform(-1, 1, shape) if "float" in dtype else rng.integers(-2, 2, shape), dtype
        )
        for name, (shape, dtype) in model.inputs.items()
    }


def assert_agrees(model, path: Path) -> None:
    """The model computes what ONNX Runtime does."""
    inputs = random_inputs(model)
    expected = onnxruntime.InferenceSession(path).run(None, inputs)
    for ours, theirs in zip(model(inputs), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, strict=True)
