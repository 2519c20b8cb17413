"""Whole ONNX models against ONNX Runtime and OpenVINO: batch 1, float32, NumPy in and out.

    python -m benchmarks.onnx_models [resnet50|mobilenet_v2|all-MiniLM-L6-v2|FILE.onnx]...

Each model is tuned from an empty database and compiled by the `tune` command, then loaded here and
timed in turns with the peers. The ONNX files are kept in .cache/models.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import onnxruntime
import psutil

import tuner
from benchmarks.onnx_graphs import CACHE, MODELS, model_file, sample_inputs
from benchmarks.timing import median_s, verdict
from space.cpu import detect
from tuner.runtime.model import Model
from tuner.runtime.profile import Profile

Inputs = dict[str, np.ndarray]
Run = Callable[[], list[np.ndarray]]

LEAST_RATIOS = {"resnet50": 1.10}  # against the faster peer; 1.0 for any other model
TURNS = 21
TURN_S = 0.2
MOST_ERROR = 1e-3  # over the largest of ONNX Runtime's outputs
IDLE_S = 0.3  # every runtime's threads spin for a while after a call, and would slow the next one


def onnx_runtime(path: Path, inputs: Inputs, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    # Like the others, it gets to optimise for the fixed shapes.
    for declared in onnxruntime.InferenceSession(path).get_inputs():
        for axis, extent in zip(declared.shape, inputs[declared.name].shape, strict=True):
            if isinstance(axis, str):
                options.add_free_dimension_override_by_name(axis, extent)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def openvino_model(path: Path, inputs: Inputs, threads: int, counters: bool = False) -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # no usage reports
    import openvino

    core = openvino.Core()
    network = core.read_model(path)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bfloat16 where the CPU has that
        "INFERENCE_NUM_THREADS": threads,
        "PERF_COUNT": counters,
    }
    return core.compile_model(network, "CPU", settings)


def openvino_runtime(path: Path, inputs: Inputs, threads: int) -> Run:
    request = openvino_model(path, inputs, threads).create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True).values())


def latencies_in_turns(runs: dict[str, Run]) -> dict[str, list[float]]:
    """The turns of each runtime. A turn is the median of its calls."""
    turns: dict[str, list[float]] = defaultdict(list)
    for _ in range(TURNS):
        for name, run in runs.items():
            time.sleep(IDLE_S)
            turns[name].append(median_s(run, TURN_S))
    return turns


def tune_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "tuner", *map(str, arguments)]


def seconds_and_memory(command: list[str]) -> tuple[float, int]:
    """The wall seconds of a command, and the peak bytes of all its processes together."""
    started_s, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        # Sampled, since the kernel's own peak for a child starts at its parent's size.
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(p.memory_info().rss for p in family))
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started_s, peak_bytes


def predictions_s(path: Path, inputs: Inputs, db: Path) -> dict[str, float]:
    """By task, its tuned latency times its count; NaN if it has no record."""
    tasks = tuner.load_tasks(path, shapes={name: array.shape for name, array in inputs.items()})
    with tuner.Database(db, create=True) as records:
        bests = [records.best(task) for task in tasks]
    return {
        task.name: task.count * best.latency_s if best else np.nan
        for task, best in zip(tasks, bests, strict=True)
    }


def best_profile(model: Model, inputs: Inputs) -> Profile:
    time.sleep(IDLE_S)
    return min((model.profile(inputs) for _ in range(TURNS)), key=lambda p: p.latency_s)


def tasks_by_node(path: Path, task_of: dict[str, str]) -> dict[str, str]:
    """For each node, the task of the nearest layer before it. OpenVINO may name only the last."""
    tasks, layers = {}, {}  # layers: by tensor, the depth and the task of the layer that makes it
    for node in onnx.load(path, load_external_data=False).graph.node:
        depth, task = max((layers[x] for x in node.input if x in layers), default=(0, ""))
        if node.name in task_of:
            depth, task = depth + 1, task_of[node.name]
        if task:
            tasks[node.name] = task
            layers.update(dict.fromkeys(node.output, (depth, task)))
    return tasks


def openvino_tasks_s(
    path: Path, inputs: Inputs, threads: int, task_of: dict[str, str]
) -> dict[str, float]:
    """OpenVINO's time for the nodes of each of our tasks, in its best turn."""
    near, turns = tasks_by_node(path, task_of), []
    for _ in range(3):
        peer = openvino_model(path, inputs, threads, counters=True)  # its counters never reset
        for _ in range(30):
            peer(inputs)
        turns.append(times_s := defaultdict(float))
        for node in peer.get_runtime_model().get_ordered_ops():
            info = {key: value.astype(str) for key, value in node.get_rt_info().items()}
            if info["execTimeMcs"].isdigit():
                names = info["originalLayersNames"].split(",")
                tasks = [known[n] for known in (task_of, near) for n in names if n in known]
                task = tasks[0] if tasks else f"(its {info['layerType']})"
                times_s[task] += int(info["execTimeMcs"]) * 1e-6
    return min(turns, key=lambda times_s: sum(times_s.values()))


def print_tasks(model: Model, path: Path, inputs: Inputs, tuned_s: dict[str, float]) -> None:
    """Our time for each task beside OpenVINO's for the same nodes, the largest loss first."""
    layers = best_profile(model, inputs).layers
    ours_s: dict[str, float] = defaultdict(float)
    flops: dict[str, int] = defaultdict(int)
    for layer in layers:
        ours_s[layer.task] += layer.latency_s
        flops[layer.task] += layer.flops
    task_of = {layer.name: layer.task for layer in layers}
    theirs_s = openvino_tasks_s(path, inputs, model.threads, task_of)
    print(f"  {'task, ms over all its layers':48} {'tuned':>8} in model OpenVINO   GFLOPS")
    for task in sorted({*ours_s, *theirs_s}, key=lambda task: theirs_s[task] - ours_s[task]):
        times_s = tuned_s.get(task, 0), ours_s[task], theirs_s[task]
        speed = f"{flops[task] / ours_s[task] / 1e9:8.0f}" if flops[task] else ""
        print(f"  {task:48}", *(f"{time_s * 1e3:8.3f}" for time_s in times_s), speed)


def measure(path: Path, seconds: int, db: Path, layers: bool, profile: bool) -> bool:
    """Prints one model's figures, and returns whether its outputs are right."""
    inputs = sample_inputs(path)
    options = [f"--shape={key}={'x'.join(map(str, x.shape))}" for key, x in inputs.items()]
    options.append(f"--db={db}")
    if seconds:
        command = tune_command(path, *options, f"--time={seconds}s")
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "model.so")
        command = tune_command("compile", path, *options, "-o", library)
        compile_s, compile_bytes = seconds_and_memory(command)
        model = tuner.load(library)
    tuned_s = predictions_s(path, inputs, db)
    runs = {
        "tensor-tuner": lambda: model(inputs),
        "ONNX Runtime": onnx_runtime(path, inputs, model.threads),
        "OpenVINO": openvino_runtime(path, inputs, model.threads),
    }
    turns_s = latencies_in_turns(runs)
    ours_s, *peers_s = map(np.array, turns_s.values())
    pairs = zip(model(inputs), runs["ONNX Runtime"](), strict=True)
    error = np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs])
    predicted_s = sum(tuned_s.values())

    print(f"{path.stem}, tuned for {seconds} s on {model.threads} threads of {detect(1).name}")
    for name, times_s in turns_s.items():
        print(f"  {name:58} {np.median(times_s) * 1e3:13.2f} ms   best {min(times_s) * 1e3:.2f}")
    # On a busy host a quiet spell is rare, and the best turn goes to whoever happens to meet one.
    ratio = min(np.median(peer_s / ours_s) for peer_s in peers_s)
    least = LEAST_RATIOS.get(path.stem, 1.0)
    verdict("against the faster peer", f"{ratio:.2f}x", f"{least:.2f}x", ratio >= least)
    verdict("error over the largest output", f"{error:.1e}", "1e-3", error <= MOST_ERROR)
    share = predicted_s / np.median(ours_s)
    figure = "no record" if np.isnan(share) else f"{predicted_s * 1e3:.2f} ms, {share:.0%}"
    verdict("sum of the tasks, against the model", figure, "85 to 115%", abs(share - 1) <= 0.15)
    verdict("tune compile: time", f"{compile_s:.1f} s", "60 s", compile_s < 60)
    verdict("tune compile: memory", f"{compile_bytes / 1e9:.2f} GB", "3 GB", compile_bytes < 3e9)
    if layers:
        print_tasks(model, path, inputs, tuned_s)
    if profile:
        print(best_profile(model, inputs))
    return bool(error <= MOST_ERROR)


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--seconds", default=180, show_default=True, help="To tune each; 0 only compiles.")
@click.option("--keep", is_flag=True, help=f"Keep the records in {CACHE}/MODEL.db, and resume.")
@click.option("--layers", is_flag=True, help="Compare with OpenVINO task by task.")
@click.option("--profile", is_flag=True, help="Print each layer's time, in order of execution.")
def main(models: tuple[str, ...], seconds: int, keep: bool, layers: bool, profile: bool) -> None:
    for name in models:
        if name not in MODELS and not Path(name).is_file():
            raise click.UsageError(f"{name!r}; give an ONNX file or one of {', '.join(MODELS)}.")
    CACHE.mkdir(parents=True, exist_ok=True)
    agreed = []
    for name in models or MODELS:
        path = model_file(name) if name in MODELS else Path(name)
        with tempfile.TemporaryDirectory() as folder:
            db = Path(CACHE if keep else folder, f"{path.stem}.db")
            agreed.append(measure(path, seconds, db, layers, profile))
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
