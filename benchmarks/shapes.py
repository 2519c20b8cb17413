"""Workloads for studying the search: random ones to train on, and a dozen that are held out."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from dataclasses import replace

from tvm import te

from tasks.layers import Axis, Conv, Epilogue, Layer, Matmul, Operator, Pool, RowNorm, square
from tasks.operators import layer_task
from tasks.task import Task
from tuner.errors import InputError

_RELU = Epilogue(bias=True, activation="relu")
_HELD_OUT = {
    "dense": Matmul(200, 600, 360),
    "dense_primes": Matmul(131, 397, 263, epilogue=_RELU),
    "dense_deep": Matmul(40, 280, 2600, epilogue=Epilogue(True, True)),
    "dense_int8": Matmul(100, 1100, 520, dtype="int8", epilogue=_RELU),
    "dense_bfloat16": Matmul(150, 440, 600, dtype="bfloat16"),
    "batched": Matmul(100, 100, 72, False, (10,), (10,), transpose_b=True),
    "pointwise": Conv(square(42, 1), 72, 296, epilogue=Epilogue(True, True, "relu")),
    "conv3x3": Conv(square(22, 3, 1, 1), 104, 136, epilogue=_RELU),
    "conv_strided": Conv(square(46, 3, 2, 1), 72, 104, epilogue=_RELU),
    "conv_nchw": Conv(square(30, 5, 1, 2), 20, 56, layout="nchw"),
    "depthwise": Conv(square(38, 3, 1, 1), 200, 200, 200, epilogue=_RELU),
    "softmax": RowNorm("softmax", 900, 200),
}

# No built-in model, benchmark or held-out task has any of these widths, so none is trained on.
_WIDTHS = (27, 48, 80, 112, 176, 208, 240, 304, 352, 448, 480, 640, 896, 1152, 1792, 2560)
_MOST_FLOPS, _LEAST_FLOPS, _MOST_BYTES = 5e8, 2e6, 14 << 20


def held_out() -> list[Task]:
    return [layer_task(Layer(name, op)) for name, op in _HELD_OUT.items()]


def random_tasks(rng: random.Random) -> Iterator[Task]:
    """Shapes of every sketch, small enough for quick trials."""
    number = 0
    while True:
        with contextlib.suppress(InputError):
            is_plain = rng.random() < 0.04
            task = _transpose(rng) if is_plain else layer_task(Layer("", _operator(rng)))
            is_quick = task.flops == 0 or _LEAST_FLOPS < task.flops < _MOST_FLOPS
            if is_quick and task.bytes_moved < _MOST_BYTES:
                number += 1
                cache = "cold" if task.constants and rng.random() < 0.5 else "warm"
                yield Task(task.func, f"random_{number}", 1, task.constants, cache=cache)


def _operator(rng: random.Random) -> Operator:
    wide, deep = rng.choice(_WIDTHS), rng.choice(_WIDTHS)
    size = rng.choice((5, 6, 8, 9, 12, 13, 15, 18, 26, 27, 36, 52, 60, 104))
    activation = rng.choice(("none", "relu", "relu", "relu6"))
    epilogue = Epilogue(True, rng.random() < 0.3, activation)
    dtype = rng.choices(("float32", "int8", "bfloat16"), (8, 2, 1))[0]
    layout = rng.choices(("nhwc", "nchw"), (9, 1))[0]
    stride, rows = rng.choice((1, 1, 2)), rng.choice((1, 24, 50, 96, 144, 250, 420))
    options = {"epilogue": epilogue, "dtype": dtype, "layout": layout}
    heads = (rng.choice((4, 6, 10)),)
    dense_epilogue = replace(epilogue, activation=rng.choice(("none", "gelu")))
    weighted: list[tuple[int, Operator]] = [
        (20, Conv(square(size, 1, stride), deep, wide, **options)),
        (30, Conv(square(size, 3, 1, 1), deep, wide, **options)),
        (16, Conv(square(size, 3, 2, 1), deep, wide, **options)),
        (5, Conv(square(2 * size, 5, 2, 2), rng.choice((3, 4, 12)), min(wide, 80), **options)),
        (8, Conv(square(size, 3, stride, 1), wide, wide, wide, **options)),
        (2, Conv((Axis(size, 4, 2, 1, 1),) * 2, deep, wide, transposed=True, **options)),
        (12, Matmul(rows, wide, deep, epilogue=dense_epilogue, dtype=dtype)),
        (3, Matmul(rows, wide, deep, False, transpose_b=rng.random() < 0.5)),
        (6, Matmul(rows, min(wide, 176), min(deep, 112), False, heads, heads, False, stride == 1)),
        (2, Pool(rng.choice(("max", "avg")), square(size, 3, stride, 1), wide, layout=layout)),
        (2, RowNorm(rng.choice(("softmax", "layer_norm")), rows, wide)),
    ]
    return rng.choices([op for _, op in weighted], [weight for weight, _ in weighted])[0]


def _transpose(rng: random.Random) -> Task:
    x = te.placeholder((rng.choice(_WIDTHS), rng.choice(_WIDTHS)))
    return Task(te.create_prim_func([x, te.compute(x.shape[::-1], lambda i, j: x[j, i] + 1)]))
