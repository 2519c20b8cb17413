"""`tune run`, which `tune SOURCE` is short for."""

from __future__ import annotations

import json
import math
import os
import re
import sys
import time
from typing import TYPE_CHECKING, Any

import click
import psutil

from tuner.cli import FAILED, INTERRUPTED
from tuner.cli.source import Shapes, load_source, source_options
from tuner.measure.workers import QUICK_START
from tuner.search.result import Result
from tuner.search.settings import STRATEGIES, Settings

if TYPE_CHECKING:
    from tasks.task import Task

_UNITS_S = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _seconds(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS_S or not 0 < float(match[1]) < math.inf:
        raise click.BadParameter(f"{text!r}; use a time above 0, such as 45s, 2m or 1.5h.")
    return float(match[1]) * _UNITS_S[match[2]]


@click.command()
@source_options
@click.option(
    "--time",
    "time_s",
    callback=_seconds,
    metavar="60s",
    help="Stop after this long. 60s unless --trials is given.",
)
@click.option(
    "--trials", type=click.IntRange(min=1), metavar="N", help="Stop after this many new trials."
)
@click.option(
    "--db",
    default="tuning.db",
    metavar="PATH_OR_URL",
    show_default=True,
    help="Where the records are kept.",
)
@click.option(
    "--threads",
    type=click.IntRange(min=1),
    metavar="N",
    help="The kernels' threads. One for each physical core by default.",
)
@click.option("--seed", type=int, default=0, metavar="N", help="Seeds the search.")
@click.option(
    "--strategy",
    type=click.Choice(STRATEGIES),
    default="model",
    show_default=True,
    help="How candidates are picked.",
)
@click.option(
    "--exact", is_flag=True, help="Only reorder the arithmetic: no Winograd, no approximate exp."
)
@click.option("--scheduler", metavar="ADDRESS", help="Run the trials on this Dask cluster.")
@click.option("--cpu", metavar="KIND", help="On a cluster of mixed CPUs, the kind to tune for.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def run(
    source: str,
    only: str | None,
    batch: int | None,
    dtype: str | None,
    layout: str | None,
    shapes: Shapes | None,
    time_s: float | None,
    trials: int | None,
    db: str,
    threads: int | None,
    seed: int,
    strategy: str,
    exact: bool,
    scheduler: str | None,
    cpu: str | None,
    as_json: bool,
) -> None:
    """Tune a built-in model, a layer list, a .py file or an ONNX file."""
    settings = Settings(
        time_s=time_s,
        trials=trials,
        seed=seed,
        strategy=strategy,
        exact=exact,
        source=source,
        started_s=_process_started_s(),
    )
    os.environ.update(QUICK_START | dict(os.environ))
    from tuner.api import tuning
    from tuner.cli import display

    def load() -> list[Task]:
        tasks = load_source(source, only, batch, dtype, layout, shapes)
        # XGBoost would import scikit-learn, which takes ten times as long as it does itself.
        sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]
        return tasks

    with display.progress() as on_change:
        result = tuning.run(
            load,
            settings,
            db,
            threads,
            scheduler,
            cpu,
            on_change,
        )
    if as_json:
        click.echo(json.dumps(_document(result), indent=2))
    options = {"batch": batch, "dtype": dtype, "layout": layout, "shapes": shapes}
    lookup = {"threads": threads, "exact": exact}
    display.summary(result, source, options, db, lookup, to_stderr=as_json)
    if result.ended_by == "interrupt":
        raise click.exceptions.Exit(INTERRUPTED)
    if all(task.latency_s is None for task in result.tasks):
        raise click.exceptions.Exit(FAILED)


def _process_started_s() -> float:
    """On the monotonic clock. The budget covers Python's start, but not what ran before an exec."""
    return time.monotonic() - sum(psutil.Process().cpu_times()[:2])


def _document(result: Result) -> dict[str, Any]:
    run_keys = (
        "wall_s",
        "trials",
        "latency_s",
        "flops",
        "ended_by",
        "peak_flops_per_s",
        "phases_s",
    )
    task_keys = ("name", "count", "flops", "trials", "latency_s", "failure")
    tasks = [{key: getattr(task, key) for key in task_keys} for task in result.tasks]
    return {key: getattr(result, key) for key in run_keys} | {"tasks": tasks}
