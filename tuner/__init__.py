"""tensor-tuner finds the fastest correct schedule for a tensor program, and remembers it.

    result = tuner.tune(func, time_s=10)
    kernel = tuner.compile(func)

Importing this package is free: TVM and XGBoost load when a name is first used.
"""

from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from database import DatabaseError
    from tasks.sources import load_tasks
    from tasks.task import Task
    from tuner.api.compiling import compile_model
    from tuner.api.records import Database, Record
    from tuner.api.tuning import tune
    from tuner.errors import InputError
    from tuner.model.apply import ApplyDatabase
    from tuner.model.kernels import compile
    from tuner.runtime.kernel import Kernel
    from tuner.runtime.loading import load

__all__ = [
    "ApplyDatabase",
    "Database",
    "DatabaseError",
    "InputError",
    "Kernel",
    "Record",
    "Task",
    "compile",
    "compile_model",
    "load",
    "load_tasks",
    "tune",
]

_HOMES = {
    "database": ("DatabaseError",),
    "tuner.errors": ("InputError",),
    "tasks.sources": ("load_tasks",),
    "tasks.task": ("Task",),
    "tuner.api.tuning": ("tune",),
    "tuner.model.apply": ("ApplyDatabase",),
    "tuner.api.compiling": ("compile_model",),
    "tuner.model.kernels": ("compile",),
    "tuner.runtime.loading": ("load",),
    "tuner.api.records": ("Database", "Record"),
    "tuner.runtime.kernel": ("Kernel",),
}


def __getattr__(name: str) -> Any:
    if name == "experimental":
        return importlib.import_module("tuner.experimental")
    for module, names in _HOMES.items():
        if name in names:
            if not module.startswith(("tuner.errors", "tuner.runtime")):  # these need no sibling
                _refuse_shadows()
            if module.startswith(
                ("tasks", "tuner.model", "tuner.api.compiling")
            ):  # these import TVM
                importlib.import_module("tuner.measure.startup").import_tvm_alone()
            globals()[name] = getattr(importlib.import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'tuner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "experimental"]


def _refuse_shadows() -> None:
    """The sibling packages have everyday names, which a user's own file may have too."""
    root = Path(__file__).resolve().parents[1]
    for package in ("tasks", "space", "cost_model", "database"):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and Path(spec.origin).resolve().parent != root / package:
            raise ImportError(
                f"{spec.origin} hides tensor-tuner's own package {package!r}; rename that file."
            )
