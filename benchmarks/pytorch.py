"""`torch.compile` with our backend against eager PyTorch and Inductor: batch 1, float32.

    python -m benchmarks.pytorch [MODEL]...

It needs torch and transformers. Each peer is timed on contiguous and on channels-last images, and
Inductor freezes the weights. A first call is timed in a new process: ours with records in the
database, and Inductor's with its cache empty and then filled.
"""

from __future__ import annotations

import copy
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers

MODELS = {
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModel"),
    "dinov2-small": ("facebook/dinov2-small", "AutoModel"),
}


def loaded(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    repository, kind = MODELS[name]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module = getattr(transformers, kind).from_pretrained(repository).eval()
    torch.manual_seed(0)
    if module.main_input_name == "pixel_values":
        return module, {"pixel_values": torch.randn(1, 3, 224, 224)}
    ids = torch.randint(1000, 20000, (1, 128))
    return module, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def frozen(module: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> torch.nn.Module:
    """Dynamo has to know of the freezing too, so an option for Inductor alone is not enough."""
    with importlib.import_module("torch._inductor.config").patch(freezing=True):
        (compiled := torch.compile(module))(**inputs)
    return compiled


def ours(db: Path, seconds: int) -> dict[str, Any]:
    return {"backend": "tensor_tuner", "options": {"db": db, "time_s": seconds}}


def first_call_s(name: str, folder: Path, backend: str) -> float:
    command = [sys.executable, "-m", "benchmarks.pytorch", name, "--first-call", backend, folder]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    return float(subprocess.check_output(command, env=environment))


def calls_of(name: str, db: Path, seconds: int) -> dict[str, Callable[[], Any]]:
    module, inputs = loaded(name)
    layouts = {"": (module, inputs)}
    if "pixel_values" in inputs:
        last = {"memory_format": torch.channels_last}
        images = {"pixel_values": inputs["pixel_values"].contiguous(**last)}
        layouts[", channels last"] = copy.deepcopy(module).to(**last), images
    fast = torch.compile(copy.deepcopy(module), **ours(db, seconds))
    calls = {"tensor-tuner": lambda: fast(**inputs)[0]}
    for layout, (plain, given) in layouts.items():
        compiled = frozen(copy.deepcopy(plain), given)
        calls[f"eager{layout}"] = lambda f=plain, given=given: f(**given)[0]
        calls[f"Inductor{layout}"] = lambda f=compiled, given=given: f(**given)[0]
    return calls


def compared(name: str, seconds: int, folder: Path) -> float:
    from benchmarks.onnx_models import latencies_in_turns
    from benchmarks.timing import heading, verdict

    heading(f"{name}, tuned for {seconds} s")
    cold_s, warm_s = (first_call_s(name, folder, "inductor") for _ in range(2))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    calls = calls_of(name, folder / "tuning.db", seconds)
    for call in [*calls.values()] * 3:
        call()
    expected = calls["eager"]()
    error = float((calls["tensor-tuner"]() - expected).norm() / expected.norm())
    verdict("error against eager", f"{error:.1e}", "1e-4", error < 1e-4)
    turns_s = latencies_in_turns(calls)
    ratios = {key: np.median(np.divide(x, turns_s["tensor-tuner"])) for key, x in turns_s.items()}
    for key, times_s in turns_s.items():
        print(f"  {key:58} {np.median(times_s) * 1e3:13.3f} ms   {ratios[key]:.2f}x")
    ratio = float(min(x for key, x in ratios.items() if key != "tensor-tuner"))
    verdict("against the fastest peer", f"{ratio:.2f}x", "1.0x", ratio >= 1)
    ours_s = first_call_s(name, folder, "tensor_tuner")
    what = f"first call; Inductor's is {cold_s:.1f} s, and {warm_s:.1f} s from its cache"
    verdict(what, f"{ours_s:.1f} s", "Inductor's", ours_s <= cold_s)
    return ratio


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--seconds", default=30, help="To tune each.")
@click.option("--first-call", type=(str, Path), hidden=True)
@torch.no_grad()
def main(names: tuple[str, ...], seconds: int, first_call: tuple[str, Path] | None) -> None:
    if first_call:
        (backend, folder), (module, inputs) = first_call, loaded(names[0])
        started_s = time.perf_counter()
        if backend == "inductor":
            frozen(module, inputs)
        else:
            torch.compile(module, **ours(folder / "tuning.db", seconds))(**inputs)
        print(time.perf_counter() - started_s)
        return
    from tuner.measure.startup import import_tvm_alone

    import_tvm_alone()
    from benchmarks.timing import verdict

    ratios = []
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            ratios.append(compared(name, seconds, Path(folder)))
    mean = statistics.geometric_mean(ratios)
    verdict("geometric mean", f"{mean:.2f}x", "1.2x", mean >= 1.2)


if __name__ == "__main__":
    main()
