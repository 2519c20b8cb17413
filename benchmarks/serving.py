"""A library in a server, against release 0.1 on TVM's thread pool and against ONNX Runtime.

    python -m benchmarks.serving [load|latency|call|callers|workers|busy|flat]...

Both releases compile the same database, .cache/models/NAME.db. A missing one is tuned by the
earlier release, since today's reads its records and the reverse need not hold.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

import tuner
from benchmarks import timing
from benchmarks.onnx_graphs import CACHE, MODELS, model_file, sample_inputs
from benchmarks.onnx_models import IDLE_S, Run, onnx_runtime
from benchmarks.timing import verdict
from tuner.runtime import host

TODAY = Path(__file__).parents[1]
PROCESS = TODAY / "benchmarks" / "serving_process.py"
NOISE = 0.02  # two releases this close count as equal
MOST_GROWTH_BYTES = 2 << 20

_LOAD = """
import sys, time
started_s = time.perf_counter()
import tuner
tuner.load(sys.argv[1])
print(time.perf_counter() - started_s)
"""


class Setting:
    """The files that the rows share, each made when it is first needed."""

    def __init__(self, models: list[Path], folder: Path, tuning_s: int, scale: float) -> None:
        self.models, self.encoder = models, models[-1]
        self._folder, self._tuning_s, self._scale = folder, tuning_s, scale

    def scaled(self, count: int) -> int:
        return max(1, round(count * self._scale))

    def inputs_file(self, model: Path) -> Path:
        np.savez(path := self._folder / f"{model.stem}.npz", **sample_inputs(model))
        return path

    def library(self, model: Path, checkout: Path = TODAY) -> Path:
        if (path := self._folder / f"{model.stem}-{checkout.name}.so").exists():
            return path
        db, inputs = (CACHE / f"{model.stem}.db").absolute(), sample_inputs(model)
        options = [f"--shape={name}={'x'.join(map(str, x.shape))}" for name, x in inputs.items()]
        options.append(f"--db={db}")
        if not db.exists():
            release = timing.release_checkout()
            timing.tune_command(model, *options, f"--time={self._tuning_s}s", checkout=release)
        command = python(checkout, "-m", "tuner", "compile", model, *options, "-o", path)
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode or "no record" in done.stderr:
            raise SystemExit(f"{done.stderr}{checkout} cannot use {db}; delete it to tune anew.")
        return path

    def tiny_kernel(self, checkout: Path = TODAY) -> Path:
        if not (path := self._folder / f"kernel.{checkout.name}.so").exists():
            db = self._folder / "tiny.db"
            subprocess.run(python(checkout, PROCESS, "export_tiny_kernel", db, path), check=True)
        return path


def python(checkout: Path, *arguments: object) -> list[str]:
    return ["env", f"PYTHONPATH={checkout}", sys.executable, "-P", *map(str, arguments)]


def figure_of(*arguments: object) -> Any:
    return json.loads(subprocess.check_output(python(TODAY, *arguments)))


def in_turns(turns: list[Callable[[], Any]], rounds: int) -> list[list[Any]]:
    """The figures of each turn, by round."""
    figures: list[list[Any]] = [[] for _ in turns]
    for _ in range(rounds):
        for turn, own in zip(turns, figures, strict=True):
            time.sleep(IDLE_S)
            own.append(turn())
    return figures


@contextlib.contextmanager
def timing_process(checkout: Path, *arguments: object) -> Iterator[Callable[[], float]]:
    command, pipe = python(checkout, PROCESS, *arguments), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as process:

        def turn() -> float:
            process.stdin.write(b"\n")
            return json.loads(process.stdout.readline())

        turn()  # so that it has started before the other one is timed
        yield turn


def against_release(
    what: str, function: str, library: Callable[[Path], Path], argument: object, rounds: int
) -> None:
    libraries = {checkout: library(checkout) for checkout in (timing.release_checkout(), TODAY)}
    with contextlib.ExitStack() as stack:
        turns = [
            stack.enter_context(timing_process(checkout, function, path, argument))
            for checkout, path in libraries.items()
        ]
        theirs_s, ours_s = np.array(in_turns(turns, rounds))
    ratio = np.median(ours_s / theirs_s)
    what = f"{what}: {duration(np.median(ours_s))}, over 0.1's"
    verdict(what, f"{ratio:.2f}x", f"1.00x, within {NOISE:.0%}", ratio <= 1 + NOISE)


def duration(time_s: float) -> str:
    return f"{time_s * 1e3:.2f} ms" if time_s >= 1e-3 else f"{time_s * 1e6:.2f} us"


def latencies_s(run: Run, for_s: float) -> np.ndarray:
    run()
    stamps_s = [time.perf_counter()]
    while stamps_s[-1] - stamps_s[0] < for_s:
        run()
        stamps_s.append(time.perf_counter())
    return np.diff(stamps_s)


def load(setting: Setting) -> None:
    library = setting.library(setting.encoder)
    load_s = statistics.median(figure_of("-c", _LOAD, library) for _ in range(setting.scaled(9)))
    what = f"import tuner, and load {setting.encoder.stem}"
    verdict(what, f"{load_s:.3f} s", "0.25 s", load_s <= 0.25)


def latency(setting: Setting) -> None:
    for model in setting.models:
        library, inputs = functools.partial(setting.library, model), setting.inputs_file(model)
        against_release(model.stem, "time_model", library, inputs, setting.scaled(13))


def call(setting: Setting) -> None:
    for kind in ("NumPy", "TVM"):
        what = f"a tiny kernel on {kind} arrays"
        against_release(what, "time_tiny_kernel", setting.tiny_kernel, kind, setting.scaled(3))


def callers(setting: Setting) -> None:
    def calls_per_s(run: Run, count: int) -> float:
        with ThreadPoolExecutor(count) as pool:
            return sum(
                1 / own.mean() for own in pool.map(latencies_s, [run] * count, [0.6] * count)
            )

    inputs = sample_inputs(setting.encoder)
    with tuner.load(setting.library(setting.encoder), threads=1) as model:
        ours, peer = functools.partial(model, inputs), onnx_runtime(setting.encoder, inputs, 1)
        set_ups = (ours, 1), (ours, 2), (peer, 2)
        turns = [functools.partial(calls_per_s, *set_up) for set_up in set_ups]
        one, two, peers = np.array(in_turns(turns, setting.scaled(7)))
    for name, other, least in (("one", one, 1.8), ("ONNX Runtime's two", peers, 1.0)):
        ratio, what = np.median(two / other), f"two callers: {np.median(two):.0f} calls/s"
        verdict(f"{what}, over {name}", f"{ratio:.2f}x", f"{least:.2f}x", ratio >= least)


def workers(setting: Setting) -> None:
    library, inputs = setting.library(setting.encoder), setting.inputs_file(setting.encoder)
    pss_bytes = figure_of(PROCESS, "fork_workers", library, inputs, 4)
    copies = pss_bytes / library.stat().st_size
    what = f"four workers, arenas included: {pss_bytes / 1e6:.0f} MB, over the file"
    verdict(what, f"{copies:.2f}x", "one copy, under 1.5x", copies < 1.5)


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, host.cores()[-1:])
            yield
        finally:
            process.kill()


def busy(setting: Setting) -> None:
    inputs = sample_inputs(setting.encoder)
    with tuner.load(setting.library(setting.encoder)) as model, busy_core():
        runs = (
            functools.partial(model, inputs),
            onnx_runtime(setting.encoder, inputs, model.threads),
        )
        turns = [functools.partial(latencies_s, run, 1.5) for run in runs]
        rounds = in_turns(turns, setting.scaled(8))
    ours_s, peer_s = (np.percentile(np.concatenate(own), 99) for own in rounds)
    what = f"p99 beside a busy core: {duration(ours_s)}, over ONNX Runtime's"
    verdict(what, f"{ours_s / peer_s:.2f}x", "1.00x", ours_s <= peer_s)


def flat(setting: Setting) -> None:
    encoder = setting.library(setting.encoder), setting.inputs_file(setting.encoder)
    for what, count, arguments in (
        ("calls", setting.scaled(100_000), ("repeat_calls", setting.tiny_kernel())),
        ("loads, calls and closes", setting.scaled(1000), ("repeat_loads", *encoder)),
    ):
        grown_bytes, threads, files = figure_of(PROCESS, *arguments, count)
        is_flat = grown_bytes < MOST_GROWTH_BYTES and threads <= 0 and files <= 0
        what = f"{count:,} {what}: {threads:+} threads, {files:+} files"
        verdict(what, f"{grown_bytes / 1e6:+.2f} MB", "flat, within 2 MB", is_flat)


ROWS = {row.__name__: row for row in (load, latency, call, callers, workers, busy, flat)}


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option(
    "--model",
    "names",
    multiple=True,
    default=["resnet50", "all-MiniLM-L6-v2"],
    show_default=True,
    help="A name or an ONNX file. All but the row 'latency' use only the last.",
)
@click.option("--seconds", default=120, show_default=True, help="To tune a model with no database.")
@click.option("--scale", default=1.0, show_default=True, help="Multiplies every count of repeats.")
def main(rows: tuple[str, ...], names: tuple[str, ...], seconds: int, scale: float) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    models = [(model_file(name) if name in MODELS else Path(name)).absolute() for name in names]
    timing.heading("Serving")
    with tempfile.TemporaryDirectory() as folder:
        setting = Setting(models, Path(folder), seconds, scale)
        for name, row in ROWS.items():
            if name in rows or not rows:
                row(setting)


if __name__ == "__main__":
    main()
