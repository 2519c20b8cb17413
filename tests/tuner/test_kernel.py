"""A Kernel is safe with any array, and survives export and load."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te

import tuner
from tests.kernels import elementwise, junk, matmul, space_of, with_knobs
from tests.runtime.libraries import as_written
from tuner.model import kernels
from tuner.runtime import arrays
from tuner.runtime.host import usable_cpus

RNG = np.random.default_rng(0)
A, W = (RNG.integers(-4, 5, shape).astype(np.float32) for shape in ((33, 20), (20, 70)))


def kernel_of(task):
    space = space_of(task)
    return kernels.kernel_of(task, with_knobs(space).program(), space.cpu)


@pytest.fixture(scope="module")
def kernel():
    return kernel_of(tuner.Task(matmul(33, 70, 20), constants=["W"]))


def unaligned(array):
    shifted = arrays.empty([array.size + 1], array.dtype)[1:].reshape(array.shape)
    shifted[...] = array
    return shifted


LAYOUTS = {
    "aligned": arrays.aligned_copy,
    "unaligned": unaligned,
    "column-major": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "tvm": tvm.runtime.tensor,
    "unaligned tvm": lambda array: tvm_ffi.from_dlpack(unaligned(array)),
    "strided tvm": lambda array: tvm_ffi.from_dlpack(arrays.aligned_copy(array.T).T),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_right_result(kernel, layout):
    a, w, out, bound_out = map(LAYOUTS[layout], (A, W, *np.full((2, 33, 70), np.nan, "float32")))
    kernel(a, w, out)
    kernel.bind(W=w)(a, bound_out)
    np.testing.assert_array_equal(arrays.as_numpy(out), A @ W)
    np.testing.assert_array_equal(arrays.as_numpy(bound_out), A @ W)


@pytest.mark.parametrize("wrap", [np.asarray, tvm.runtime.tensor], ids=["numpy", "tvm"])
def test_a_wrong_argument_is_named(kernel, wrap):
    fast, out = kernel.bind(W), wrap(junk((33, 70), "float32"))
    with pytest.raises(tuner.InputError, match=r"argument A has shape \(32, 20\); pass \(33, 20\)"):
        fast(wrap(A[1:]), out)
    with pytest.raises(tuner.InputError, match="argument A has dtype int32; pass float32"):
        fast(wrap(A.astype("int32")), out)
    with pytest.raises(tuner.InputError, match="got 3 arguments; pass A, C"):
        fast(wrap(A), wrap(W), out)
    with pytest.raises(tuner.InputError, match="argument A is a list"):
        fast(A.tolist(), out)


def test_read_only_arrays_may_be_inputs_but_not_outputs(kernel):
    frozen_a, out = arrays.aligned_copy(A), junk((33, 70), "float32")
    frozen_a.flags.writeable = False
    kernel(frozen_a, W, out)
    np.testing.assert_array_equal(out, A @ W)
    out.flags.writeable = False
    with pytest.raises(tuner.InputError, match="argument C is read-only"):
        kernel(A, W, out)


def test_an_output_may_overlap_an_input():
    square = W[:, :20].copy()
    tensor = tvm.runtime.tensor(square)
    kernel_of(tuner.Task(matmul(20, 20, 20)))(tensor, tensor, tensor)
    np.testing.assert_array_equal(tensor.numpy(), square @ square)


def test_bind_copies_and_says_what_it_can_bind(kernel):
    weights, out = W.copy(), junk((33, 70), "float32")
    fast = kernel.bind().bind(weights)
    weights[...] = 0
    fast(A, out)
    np.testing.assert_array_equal(out, A @ W)
    with pytest.raises(tuner.InputError, match="cannot bind A; the unbound constants are W"):
        kernel.bind(A=A)


def test_bfloat16_arrays():
    x = RNG.integers(-9, 9, (5, 37)).astype(ml_dtypes.bfloat16)
    out = np.empty_like(x)
    kernel_of(tuner.Task(elementwise(x.shape, lambda a: a + a, dtype="bfloat16")))(x, out)
    np.testing.assert_array_equal(out, x + x)


def test_an_export_runs_in_a_new_process_with_its_weights(kernel, tmp_path):
    kernel.bind(W=W).export(tmp_path / "fc.so")
    np.save(tmp_path / "a.npy", A)
    script = (
        "import numpy as np, tuner; out = np.empty((33, 70), 'float32'); "
        "tuner.load('fc.so')(np.load('a.npy'), out); np.save('out.npy', out)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), A @ W)


def test_a_program_ends_although_the_kernels_cores_are_busy(kernel, tmp_path):
    kernel.bind(W=W).export(tmp_path / "fc.so")
    script = (
        "import numpy as np, tuner; out = np.empty((33, 70), 'float32'); "
        f"tuner.load('fc.so')(np.ones({A.shape}, 'float32'), out)"
    )
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            os.sched_setaffinity(hog.pid, usable_cpus()[:2][-1:])
            ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=120)
        finally:
            hog.kill()
    assert ended.returncode == 0


def test_an_unbound_export_can_be_bound_and_replaces_an_older_file(kernel, tmp_path):
    path, out = tmp_path / "fc.so", junk((33, 70), "float32")
    kernel_of(tuner.Task(elementwise((3,), lambda a: a + 1))).export(path)
    older = tuner.load(path)
    kernel.export(path)
    loaded = tuner.load(path)
    loaded.bind(W=W)(A, out)
    np.testing.assert_array_equal(out, A @ W)
    assert loaded.script() == kernel.script() != older.script()


def test_load_refuses_other_files(tmp_path):
    (tmp_path / "notes.so").write_text("no library")
    for name, message in (("notes.so", "not a library of"), ("absent.so", "No such file")):
        with pytest.raises(tuner.InputError, match=message):
            tuner.load(tmp_path / name)


def test_symbols_with_one_name_stay_apart_and_bound_constants_must_agree():
    rows, columns = te.var("n", "int64"), te.var("n", "int64")
    x, gain, shift = te.placeholder((rows, columns)), *(te.placeholder((columns,)) for _ in "gs")
    y = te.compute(x.shape, lambda i, j: x[i, j] * gain[j] + shift[j])
    kernel, out = as_written([x, gain, shift, y], constants=[1, 2]), junk(A.shape, "float32")
    kernel.bind(A[0], A[1])(np.asfortranarray(A), out)
    np.testing.assert_array_equal(out, A * A[0] + A[1])
    with pytest.raises(tuner.InputError, match=r"has shape \(70,\); pass \(20,\)"):
        kernel.bind(A[0]).bind(W[0])
