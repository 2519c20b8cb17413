"""Each kind of fault that a conversion or a rewrite can have, against ONNX Runtime's values."""

import numpy as np
import pytest

from tests.tasks.graph.cases import Case
from tuner.errors import InputError

rng = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def ints(*values, dtype="int64"):
    return np.array(values, dtype)


def floats(*values):
    return np.array(values, "float32")


def halves(*shape):
    return (50 + normal(*shape)).astype("float16")


IMAGE, ROWS = {"x": normal(2, 3, 5, 6)}, {"x": normal(2, 3, 8)}
MULTIPLES = {"x": np.arange(1, 1001, dtype="float32") * 55}
UNUSUAL = {"x": floats(np.nan, np.inf, -np.inf, 0, 1), "z": floats(1, np.nan, -np.inf, np.nan, 2)}
NORM = {"g": normal(8), "b": normal(8), "c": normal(8)}
PROJECTION = {"w": normal(8, 24) / 3, "b": normal(24)}
QKV = {"q": normal(2, 3, 8), "k": normal(2, 5, 8), "v": normal(2, 5, 4)}
MS = "com.microsoft."

# fmt: off
ATTRIBUTES_AND_OPSETS = {
    "crop_and_resize": Case(
        13, 'y = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize", '
        'extrapolation_value = 9.0> (x, r, "", s)',
        IMAGE, {"r": floats(0, 0, -0.2, 0.3, 1, 1, 0.7, 1.4), "s": ints(2, 3, 4, 4)}),
    "resize_keeps_its_aspect": Case(
        18, 'y = Resize <axes = [3, 2], keep_aspect_ratio_policy = "not_larger"> (x, "", "", s)',
        IMAGE, {"s": ints(9, 20)}),
    "resize_in_opset_10": Case(10, "y = Resize(x, s)", IMAGE, {"s": floats(1, 1, 0.7, 1.7)}),
    "hardmax_in_opset_11": Case(11, "y = Hardmax <axis = 1> (x)", IMAGE),
    "pad_in_opset_7": Case(7, "y = Pad <pads = [0,1,0,0,0,2], value = 3.0> (x)", ROWS),
    "dropout_in_opset_10": Case(10, "y, y1 = Dropout <ratio = 0.3> (x)", ROWS),
    "group_norm_in_opset_18": Case(
        18, "y = GroupNormalization <num_groups = 2> (x, g, g)",
        {"x": normal(2, 4, 3)}, {"g": normal(2)}),
    "layer_norm_statistics": Case(
        17, "y, y1, y2 = LayerNormalization <axis = 1> (x, g)", ROWS, NORM),
    "constant_in_an_old_opset": Case(
        11, "k = LogSoftmax <axis = 0> (c) y = Mul(x, k)", ROWS, {"c": normal(3, 8)}),
    "function_body": Case(23, "y = Attention <q_num_heads = 2, kv_num_heads = 2> (q, k, v)", QKV),
    "function_body_with_branches": Case(
        20, "y = AffineGrid(x, s)", {"x": normal(2, 2, 3)}, {"s": ints(2, 3, 4, 5)}),
    "constant_branch": Case(
        13, "y = If(c) <then_branch = a () => (float[] p) {p = Neg(x)}, "
        "else_branch = b () => (float[] q) {q = Abs(x)}>", ROWS, {"c": np.array(False)}),
    "sequence": Case(
        13, "s = SplitToSequence <axis = 1, keepdims = 0> (x) t = SequenceErase(s, i) "
        "y = ConcatFromSequence <axis = -1, new_axis = 1> (t)", ROWS, {"i": np.int64(1)}),
}
STEPS = {
    "ceiling_of_a_quotient": Case(
        13, "q = Div(x, d) y = Ceil(q)", MULTIPLES, {"d": np.float32(55)}, 0),
    "quotient_cast_to_integers": Case(
        13, "q = Div(x, d) r = Neg(q) y = Cast <to = 6> (r)", MULTIPLES, {"d": floats(55)}),
    "quotient_compared": Case(
        13, "q = Div(x, d) y = Equal(q, n)",
        MULTIPLES, {"d": np.float32(55), "n": MULTIPLES["x"] / 55}),
    "scale_after_a_product": Case(
        13, "p = MatMul(x, w) s = Mul(p, k) y = Floor(s)",
        {"x": rng.integers(0, 99, (500, 8)).astype("float32")},
        {"w": rng.integers(0, 9, (8, 4)).astype("float32"), "k": np.float32(0.1)}, 0),
    "nan_compared": Case(
        13, "y = Equal(x, x) l = Less(x, z) y1 = Not(l) y2 = Cast <to = 9> (z)", UNUSUAL),
    "product_and_sum_round_apart": Case(
        13, "p = Mul(x, k) s = Sub(p, n) y = Sign(s)",
        MULTIPLES, {"k": np.float32(0.1), "n": MULTIPLES["x"] * np.float32(0.1)}, 0),
}
UNUSUAL_VALUES = {
    "nan_on_either_side": Case(13, "y = Max(x, z) y1 = Min(x, z)", UNUSUAL),
    "one_infinity": Case(13, "y = IsInf <detect_positive = 0> (x)", UNUSUAL),
    "maximum_of_minus_infinity": Case(
        13, "y = ReduceMax <axes = [1]> (x)", {"x": np.full((2, 3), -np.inf, "float32")}),
    "integer_division": Case(
        13, "y = Div(x, z) y1 = Mod(x, z)", {"x": ints(-7, 7, -7, 5), "z": ints(2, -2, -1, 9)}),
    "booleans_and_unsigned_integers": Case(
        13, "y = Equal(p, q) y1 = Sign(u) y2 = Mod(u, d)",
        {"p": normal(9) > 0, "q": normal(9) > 0, "u": np.arange(99, dtype="uint8")},
        {"d": np.arange(99, 0, -1, dtype="uint8")}),
    "integer_powers": Case(
        15, "y = Pow(x, e) y1 = Pow(n, e)",
        ROWS | {"n": ints(-3, 2, 0, 7)}, {"e": np.int32(5)}),
    "ties_in_top_k": Case(
        11, "y, y1 = TopK <axis = 0, largest = 0> (x, k)",
        {"x": rng.integers(0, 3, (9, 4))}, {"k": ints(5)}),
}
HALF_PRECISION = {
    "convolution": Case(
        13, "y = Conv(x, w)", {"x": halves(1, 400, 3, 3)}, {"w": halves(2, 400, 3, 3) / 5e3}, 1e-3),
    "gemm": Case(
        13, "y = Gemm <alpha = 0.001> (x, w)", {"x": halves(2, 999)}, {"w": halves(999, 2)}, 1e-3),
    "pool": Case(13, "y = GlobalAveragePool(x)", {"x": halves(1, 2, 50, 50)}, {}, 1e-3),
    "norm": Case(
        17, "y = LayerNormalization(x, g)", {"x": halves(2, 4096)}, {"g": halves(4096)}, 1e-3),
    "softmax": Case(13, "y = Softmax(x)", {"x": halves(2, 5000)}, {}, 2e-3),
}
EMPTY_AND_CROPPED = {
    "empty_result": Case(
        13, "s = Slice(x, i, i) y = Relu(s) y1 = Neg(x)", ROWS, {"i": ints(1)}),
    "sum_of_nothing": Case(
        13, "p = MatMul(e, w) y = Add(x, p)", ROWS | {"e": normal(3, 0)}, {"w": normal(0, 8)}),
    "no_indices": Case(
        13, "g = Gather(x, i) y = Concat <axis = 0> (g, x, x)", ROWS | {"i": ints()}),
    "crop_and_reflect": Case(
        13, 'y = Pad <mode = "reflect"> (x, p)', ROWS, {"p": ints(0, -1, 2, 0, 1, -3)}),
    "tiled": Case(13, "y = Tile(x, r)", {"x": normal(2, 3, 4, 5)}, {"r": ints(7, 6, 4, 2)}),
    "computed_fill": Case(
        18, "y = Pad(x, p, v, a)",
        ROWS | {"v": np.array(7, "float32")}, {"p": ints(2, -1), "a": ints(-1)}),
}
FUSED = {
    "attention_by_lengths": Case(
        13, f"y = {MS}Attention <num_heads = 2> (x, w, b, m)",
        ROWS | {"m": ints(3, 2, 1, 0, dtype="int32")}, PROJECTION),
    "causal_attention_with_a_past": Case(
        13, f"y, y1 = {MS}Attention <num_heads = 4, unidirectional = 1, scale = 0.3> "
        "(x, w, b, m, p)",
        ROWS | {"m": np.tri(2, 5, 3, "int32"), "p": normal(2, 2, 4, 2, 2)}, PROJECTION),
    "attention_with_narrow_values": Case(
        13, f"y = {MS}Attention <num_heads = 2, qkv_hidden_sizes = [10, 10, 4]> "
        '(x, w, b, "", "", a)', ROWS | {"a": normal(2, 2, 3, 3)}, PROJECTION),
    "cross_attention": Case(
        13, f"y = {MS}MultiHeadAttention <num_heads = 2> (q, k, v, b, m)",
        QKV | {"m": np.tri(2, 5, 2, "int32")}, {"b": normal(20)}),
    "attention_with_a_cache": Case(
        13, f"y, y1, y2 = {MS}MultiHeadAttention <num_heads = 2, unidirectional = 1> "
        '(x, x, x, "", "", "", k, v)', ROWS | {"k": normal(2, 2, 4, 4), "v": normal(2, 2, 4, 4)}),
    "skip_norms": Case(
        13, f'y, "", "", y1 = {MS}SkipLayerNormalization(x, x, g, b, c) '
        f"y2 = {MS}SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, y1, g, c) "
        "y3 = SimplifiedLayerNormalization(y2, g)", ROWS, NORM),
    "embedding": Case(
        13, f"y, y1, y2 = {MS}EmbedLayerNormalization(i, s, w, p, t, g, b, s)",
        {"i": ints(4, 0, 2, dtype="int32")[None], "s": ints(1, 1, 0, dtype="int32")[None]},
        NORM | {"w": normal(5, 8), "p": normal(4, 8), "t": normal(2, 8)}),
    "gelus": Case(
        13, f"y = {MS}Gelu(x) y1 = {MS}BiasGelu(x, b) y2 = {MS}FastGelu(x, b) "
        f"y3 = {MS}QuickGelu(x)", ROWS, NORM),
    "matmul": Case(
        13, f"y = {MS}FusedMatMul <alpha = 0.5, transB = 1, transBatchA = 1, transBatchB = 1> "
        "(x, x)", ROWS),
    "gemm": Case(
        13, f'y = {MS}FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3> (x, w, b)',
        {"x": normal(3, 8)}, PROJECTION),
    "convolution": Case(
        13, f'y = {MS}FusedConv <activation = "Clip", activation_params = [0.0, 1.5]> (x, w, b, x)',
        IMAGE, {"w": normal(3, 3, 1, 1), "b": normal(3)}),
}
# Each is right with the indices `i`, and reads or writes outside its tensor with `i + 1`.
INDEXING = {
    "gather": Case(13, "j = Mul(i, i) y = Gather <axis = 1> (x, j)", ROWS | {"i": ints(0, 1)}),
    "gather_elements": Case(
        13, "y = GatherElements <axis = 2> (x, i)", ROWS | {"i": ints(7, -8)[None, None]}),
    "gather_nd": Case(13, "y = GatherND(x, i)", ROWS | {"i": ints(0, 2, -8)}),
    "unpool": Case(
        11, "y = MaxUnpool <kernel_shape = [2], strides = [2]> (x, i)",
        ROWS | {"i": np.arange(1, 96, 2).reshape(2, 3, 8)}),
    "scatter_nd": Case(
        16, 'y = ScatterND <reduction = "mul"> (x, i, u)',
        ROWS | {"i": ints(1, -1, 1, -1).reshape(2, 2)}, {"u": normal(2, 8)}),
    "scatter_one_element": Case(
        13, "y = ScatterND(x, i, u)", ROWS | {"i": ints(1, 2, 3)}, {"u": np.float32(9)}),
    "scatter_elements": Case(
        13, "y = ScatterElements <axis = 1> (x, i, u)",
        ROWS | {"i": ints(2, -3, dtype="int32")[None, None]}, {"u": normal(1, 1, 2)}),
}
# fmt: on


def each(**kinds):
    cases = {f"{kind}-{name}": x for kind, group in kinds.items() for name, x in group.items()}
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


@pytest.mark.usefixtures("unscheduled")
@each(
    attributes=ATTRIBUTES_AND_OPSETS,
    values=UNUSUAL_VALUES,
    float16=HALF_PRECISION,
    extents=EMPTY_AND_CROPPED,
    fused=FUSED,
)
def test_it_gives_what_onnx_runtime_gives(case, tmp_path, capfd):
    case.assert_agrees(tmp_path)
    assert "Warning" not in capfd.readouterr().err


@each(steps=STEPS)
def test_a_value_that_feeds_a_step_is_exact_in_a_scheduled_kernel(case, tmp_path):
    case.assert_agrees(tmp_path)


@pytest.mark.usefixtures("unscheduled")
@each(indexing=INDEXING)
def test_an_index_out_of_range_is_an_error(case, tmp_path, capfd):
    case.assert_agrees(tmp_path)
    assert "Warning" not in capfd.readouterr().err
    model, indices = case.compile(tmp_path), case.inputs["i"]
    for wrong in (indices + 1, indices + 40_000):
        with pytest.raises(InputError):
            model(case.inputs | {"i": wrong})
