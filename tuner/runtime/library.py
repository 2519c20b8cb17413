"""One file for compiled code: a shared library, followed by a zip of its manifest and arrays.

The dynamic loader ignores what follows the library, and zip readers what precedes the archive.
So the manifest can be checked before any of the code is loaded.
"""

from __future__ import annotations

import json
import os
import platform
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from space.cpu import Cpu, detect
from tuner.errors import InputError
from tuner.runtime import arrays as aligned

_FORMAT = 1
# The features that LLVM generates instructions for. The rest are for systems code or are hints.
_INSTRUCTION_SETS = (
    *("avx", "sse", "ssse", "fma", "f16c", "bmi", "lzcnt", "popcnt", "movbe", "gfni"),
    *("neon", "dotprod", "i8mm", "sve", "bf16", "fullfp16"),
)


def missing_instructions(features: Iterable[str]) -> list[str]:
    lacking = set(features) - detect().features
    return sorted(feature for feature in lacking if feature.startswith(_INSTRUCTION_SETS))


def export(
    module: tvm.runtime.Module,
    path: str | os.PathLike[str],
    manifest: dict[str, Any],
    cpu: Cpu,
    arrays: Sequence[np.ndarray] = (),
) -> None:
    """Write the library in one step: an older file at `path` survives a failure."""
    path = Path(path)
    header = {
        "format": _FORMAT,
        "cpu": cpu.name,
        "architecture": cpu.triple.partition("-")[0],
        "features": sorted(cpu.features),
        "arrays": [(array.shape, array.dtype.name) for array in arrays],
        "manifest": manifest,
    }
    if tvm.support.cc.get_cc() is None:
        raise InputError(f"{path}: exporting needs a C linker; install gcc or clang.")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tuner-") as folder:
            draft = Path(folder, "library.so")
            module.export_library(str(draft))
            with zipfile.ZipFile(draft, "a") as archive:
                archive.writestr("header.json", json.dumps(header))
                for number, array in enumerate(arrays):
                    archive.writestr(f"arrays/{number}", array.tobytes())
            draft.replace(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a file in a writable folder.") from None


def read(
    path: str | os.PathLike[str],
) -> tuple[tvm.runtime.Module, dict[str, Any], list[np.ndarray]]:
    """The code, the manifest and the arrays of an exported file that this CPU can run."""
    path = Path(path)
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read("header.json"))
            _check(path, header)
            arrays = [aligned.empty(shape, dtype) for shape, dtype in header["arrays"]]
            for number, array in enumerate(arrays):
                stored = np.frombuffer(archive.read(f"arrays/{number}"), array.dtype)
                array[...] = stored.reshape(array.shape)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a file that export wrote.") from None
    except (zipfile.BadZipFile, KeyError):
        raise InputError(
            f"{path} is not a library of tensor-tuner's, or was stripped or cut short; "
            "export it again."
        ) from None
    # The loader remembers libraries by name, and would return an older file of the same path.
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "library.so")
        link.symlink_to(path.resolve())
        return tvm.get_global_func("ffi.ModuleLoadFromFile")(str(link)), header["manifest"], arrays


def _check(path: Path, header: dict[str, Any]) -> None:
    if header["format"] > _FORMAT:
        raise InputError(f"{path} is from a newer release; upgrade tensor-tuner.")
    missing = missing_instructions(header["features"])
    if header["architecture"] != platform.machine():
        missing = [header["architecture"]]
    if missing:
        raise InputError(
            f"{path} was compiled for {header['cpu']}, and this CPU lacks {', '.join(missing)}; "
            "tune and export on this machine."
        )
