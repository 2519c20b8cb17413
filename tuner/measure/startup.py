"""Starting TVM without PyTorch."""

from __future__ import annotations

import os
import sys


def import_tvm_alone() -> None:
    """Call this first, as TVM imports PyTorch wherever that is installed.

    That takes seconds, and it then compiles an extension for PyTorch, which can take a minute. We
    hand TVM none of PyTorch's tensors.
    """
    os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import tvm  # noqa: F401
    finally:
        del sys.modules["torch"]
