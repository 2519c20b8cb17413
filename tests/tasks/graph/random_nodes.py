"""Seeded chains of ONNX operators, over opsets, shapes and attributes.

Each step proposes a node for the last value. ONNX Runtime says whether it is valid and what shape
it gives, so a step needs to know only how its operator is spelled in each opset.
"""

import contextlib
import json
import math
import random
from dataclasses import replace

import numpy as np

from tests.tasks.graph.cases import Case

OPSETS = (7, 9, 10, 11, 12, 13, 15, 17, 18, 19, 21, 22, 23)
MOST_ELEMENTS = 4000


class Chain:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset, self.pick = self.rng.choice(OPSETS), self.rng.choice
        shape = [self.rng.randint(1, 7) for _ in range(self.pick([2, 3, 3, 4, 4, 4, 5]))]
        self.case = Case(self.opset, "", {"x": self.normal(*shape)}, tolerance=2e-4)
        self.x, self.shape, self.values = "x", shape, {"x": shape}
        self._draft = ""

    @property
    def rank(self):
        return len(self.shape)

    def normal(self, *shape):
        return self.numbers.standard_normal(shape).astype("float32")

    def ints(self, low, high, count):
        return [self.rng.randint(low, high) for _ in range(count)]

    def axis(self):
        return self.rng.randrange(-self.rank if self.opset >= 11 else 0, self.rank)

    def axes(self):
        return self.rng.sample(range(self.rank), self.rng.randint(1, self.rank))

    def node(self, operator, *inputs, outputs=1, since=0, settings=None, **attributes):
        """`settings` are inputs from opset `since` on, and attributes before it."""
        if self.opset >= since:
            inputs += tuple((settings or {}).values())
        else:
            attributes |= settings
        name = f"v{len(self.case.nodes + self._draft)}"
        given = ", ".join(f"{k} = {json.dumps(v)}" for k, v in attributes.items() if v is not None)
        names = ", ".join([name, *(f"{name}_{i}" for i in range(1, outputs))])
        operands = ", ".join(self._name(operand) or '""' for operand in inputs)
        self._draft += f"{names} = {operator} {f'<{given}>' * bool(given)} ({operands})\n"
        return name

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array, name = np.asarray(operand), f"w{len(self.case.weights)}"
        self.case.weights[name] = array.astype("float32") if array.dtype.kind == "f" else array
        return name

    def attempt(self, step):
        self._draft, result = "", None
        with contextlib.suppress(Exception):  # the step or ONNX Runtime found it not to fit
            name = step(self)
            (result,) = self.ending_in(name, self._draft).expected()
        is_tame = result is not None and 0 < result.size <= MOST_ELEMENTS and result.ndim
        if is_tame and 1e-2 < np.abs(result).max() < 1e3:
            self.case.nodes += self._draft
            self.x, self.shape = name, list(result.shape)
            self.values[name] = self.shape

    def ending_in(self, name, draft=""):
        return replace(self.case, nodes=f"{self.case.nodes}{draft}y = Identity({name})")


def random_case(seed, steps=6):
    chain = Chain(seed)
    for _ in range(100 * steps):
        if len(chain.values) > steps:
            return chain.ending_in(chain.x)
        chain.attempt(chain.pick(STEPS))
    raise AssertionError("hardly any step fits; does the reference still run?")


def activation(c):
    names = "Relu Tanh Sigmoid Abs Neg Softplus Softsign Erf Sin HardSwish Mish Gelu Celu Shrink"
    if c.pick([True, False]):
        return c.node(c.pick(names.split()), c.x)
    return c.node(c.pick(["LeakyRelu", "Elu", "Selu", "HardSigmoid"]), c.x, alpha=c.rng.random())


def clip(c):
    return c.node("Clip", c.x, since=11, settings={"min": -0.5, "max": 0.75})


def with_constant(c):
    shape = [c.pick([1, n]) for n in c.shape][c.rng.randint(0, c.rank) :]
    operator = c.pick(["Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu", "Mean"])
    return c.node(operator, c.x, 0.5 + abs(c.normal(*shape)))


def with_earlier_value(c):
    other = c.pick([name for name, shape in c.values.items() if shape == c.shape])
    return c.node(c.pick(["Add", "Mul", "Max", "Sum"]), c.x, other)


def select(c):
    return c.node("Where", c.node("Greater", c.x, 0.123), c.x, c.normal(c.shape[-1]))


def _window(c, dilates=True):
    assert c.rank <= 5, "windows of more than three axes do not compile"
    spatial, mode = c.rank - 2, c.pick(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    taps = c.ints(1, 3, spatial)
    window = {"kernel_shape": taps, "strides": c.ints(1, 3, spatial), "auto_pad": mode}
    if mode == "NOTSET":
        window["pads"] = [c.rng.randrange(n) for n in taps * 2]
        window["dilations"] = c.ints(1, 2, spatial) if dilates else None
    else:  # a stride beyond the window asks for negative padding, which ONNX leaves open
        window["strides"] = list(map(min, window["strides"], taps))
    return window


def _fits(c, window):
    """ONNX Runtime rounds a negative number of steps up to none, where ONNX has no result."""
    pads, rank = window.get("pads", [0] * 6), c.rank - 2
    spans = zip(window["kernel_shape"], window.get("dilations") or [1] * rank, strict=True)
    for i, (taps, dilation) in enumerate(spans):
        assert c.shape[2 + i] + pads[i] + pads[rank + i] > (taps - 1) * dilation
    return window


def convolution(c):
    window, group = _fits(c, _window(c)), c.pick([1, 1, c.shape[1]])
    filters = group * c.rng.randint(1, 3)
    weights = c.normal(filters, c.shape[1] // group, *window["kernel_shape"]) / 2
    return c.node("Conv", c.x, weights, c.pick(["", c.normal(filters)]), group=group, **window)


def transposed_convolution(c):
    window, group = _window(c), c.pick([1, 1, c.shape[1]])
    window["output_padding"] = [c.rng.randrange(stride) for stride in window["strides"]]
    if "pads" in window and c.pick([True, False]):
        window["output_shape"] = [
            n * s for n, s in zip(c.shape[2:], window["strides"], strict=True)
        ]
        del window["pads"]
    weights = c.normal(c.shape[1], c.rng.randint(1, 2), *window["kernel_shape"]) / 2
    return c.node("ConvTranspose", c.x, weights, group=group, **window)


def pool(c):
    kind = c.pick(["MaxPool", "AveragePool", "LpPool"])
    window = _fits(c, _window(c, c.opset >= {"MaxPool": 10}.get(kind, 19)))
    window["ceil_mode"] = c.pick([None, 1]) if "pads" in window else None
    if kind == "AveragePool":
        window["count_include_pad"] = c.pick([0, 1])
    return c.node(kind, c.x, **window)


def global_pool(c):
    return c.node(c.pick(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]), c.x)


def product(c):
    weights = c.normal(c.shape[-1], c.rng.randint(1, 6)) / 2
    if c.rank != 2:
        return c.node("MatMul", c.x, weights)
    return c.node("Gemm", c.x, weights.T, c.normal(1), transB=1, alpha=0.5, beta=c.pick([1.0, 2.0]))


def softmax(c):
    return c.node(c.pick(["Softmax", "LogSoftmax"]), c.x, axis=c.pick([None, c.axis()]))


def reduction(c):
    kind = c.pick(["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"])
    settings, since = {"axes": c.axes()[:2]}, 13 if kind == "Sum" else 18
    return c.node(f"Reduce{kind}", c.x, since=since, settings=settings, keepdims=c.pick([0, 1]))


def norm(c):
    kind = c.pick(["Layer", "RMS", "Instance", "Batch", "Lp"])
    vectors = [
        0.5 + abs(c.normal(c.shape[-1 if kind in ("Layer", "RMS") else 1])) for _ in range(4)
    ]
    count = {"Layer": c.pick([1, 2]), "RMS": 1, "Instance": 2, "Batch": 4, "Lp": 0}[kind]
    axis = c.axis() if kind in ("Layer", "RMS", "Lp") else None
    epsilon = None if kind == "Lp" else 0.1
    return c.node(f"{kind}Normalization", c.x, *vectors[:count], axis=axis, epsilon=epsilon)


def transpose(c):
    return c.node("Transpose", c.x, perm=c.rng.sample(range(c.rank), c.rank))


def reshape(c):
    axis = c.rng.randrange(c.rank)
    merged = [*[0] * axis, math.prod(c.shape[axis : axis + 2]), *c.shape[axis + 2 :]]
    halved = [*c.shape[:axis], 2, -1, *c.shape[axis + 1 :]]
    return c.node("Reshape", c.x, c.pick([merged, halved]))


def squeeze(c):
    return c.node(c.pick(["Squeeze", "Unsqueeze"]), c.x, since=13, settings={"axes": [c.axis()]})


def slice_(c):
    axes = c.axes()[:2]
    settings = {"starts": c.ints(-8, 3, len(axes)), "ends": c.ints(-8, 9, len(axes)), "axes": axes}
    if c.opset >= 10:
        settings["steps"] = [c.pick([1, 1, 2, -1, -2]) for _ in axes]
    return c.node("Slice", c.x, since=10, settings=settings)


def split_and_join(c):
    axis = c.axis()
    settings = {"split": [1, c.shape[axis] - 1]}
    first = c.node("Split", c.x, outputs=2, since=13, settings=settings, axis=axis)
    return c.node("Concat", f"{first}_1", c.x, first, axis=axis)


def pad(c):
    mode = c.pick(["constant", "constant", "edge", "reflect", "wrap"])
    settings = {"pads": [c.pick([0, 0, 0, 1, 2, -1]) for _ in range(2 * c.rank)]}
    settings |= {"value": c.pick([0.0, 1.5])} if mode == "constant" else {}
    return c.node("Pad", c.x, since=11, settings=settings, mode=mode)


def resize(c):
    first, mode = c.pick([c.rank - 2, c.rank - 2, 1]), c.pick(["nearest", "linear", "cubic"])
    scales = [1.0] * c.rank
    scales[first : first + 2] = [c.pick([0.4, 0.5, 0.75, 1.5, 2.0, 2.6]) for _ in range(2)]
    if c.opset < 11:
        operator = "Upsample" if c.opset < 10 else "Resize"
        return c.node(operator, c.x, since=9, settings={"scales": scales}, mode=mode)
    mappings = "half_pixel pytorch_half_pixel align_corners asymmetric half_pixel_symmetric"
    roundings = ["floor", "ceil", "round_prefer_ceil", "round_prefer_floor"]
    sizes = [max(1, int(n * scale)) for n, scale in zip(c.shape, scales, strict=True)]
    return c.node(
        "Resize",
        c.x,
        np.zeros(0),
        *c.pick([[scales], [np.zeros(0), sizes]]),
        mode=mode,
        nearest_mode=c.pick(roundings),
        coordinate_transformation_mode=c.pick(mappings.split()),
        exclude_outside=c.pick([None, 1]) if mode == "cubic" else None,
        antialias=c.pick([None, 1]) if mode != "nearest" else None,
    )


def gather(c):
    axis, kind = c.axis(), c.pick(["Gather", "GatherElements", "ScatterElements"])
    shape = (
        c.ints(1, 3, c.pick([0, 1, 2])) if kind == "Gather" else [max(1, n - 1) for n in c.shape]
    )
    indices = c.numbers.integers(-c.shape[axis], c.shape[axis], shape)
    if kind != "ScatterElements":
        return c.node(kind, c.x, indices, axis=axis)
    return c.node(kind, c.x, indices, c.normal(*shape), axis=axis, reduction=c.pick(["add", "max"]))


def top_k(c):
    largest = c.pick([None, 0])
    return c.node(
        "TopK",
        c.x,
        outputs=2,
        since=10,
        settings={"k": 2 if c.opset < 10 else [2]},
        axis=c.axis(),
        largest=largest,
    )


def scan(c):
    return c.node("CumSum", c.x, c.axis(), exclusive=c.pick([0, 1]), reverse=c.pick([0, 1]))


def repeat(c):
    return c.node("Tile", c.x, c.ints(1, 2, c.rank))


def triangle(c):
    return c.node("Trilu", c.x, c.rng.randint(-2, 2), upper=c.pick([0, 1]))


def blocks(c):
    return c.node(c.pick(["DepthToSpace", "SpaceToDepth"]), c.x, blocksize=2)


def grid_sample(c):
    mode = c.pick(["nearest", "linear" if c.opset >= 20 else "bilinear"])
    grid = c.normal(c.shape[0], *c.ints(1, 4, c.rank - 2), c.rank - 2)
    padding = c.pick(["zeros", "border", "reflection"])
    return c.node(
        "GridSample", c.x, grid, mode=mode, padding_mode=padding, align_corners=c.pick([0, 1])
    )


STEPS = [
    *[activation, with_constant, with_earlier_value, convolution, transpose, pool, resize] * 2,
    *[clip, select, transposed_convolution, global_pool, product, softmax, reduction, norm],
    *[reshape, squeeze, slice_, split_and_join, pad, gather, top_k, scan, repeat, triangle],
    *[blocks, grid_sample],
]
