"""Time candidates of random shapes, and train the ranker that ships: `make ranker`.

    python -m benchmarks.train_ranker [--tasks N]

The timings are kept in `.cache/ranker.db`, so a second call only retrains.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from pathlib import Path

import click
import numpy as np

from benchmarks.shapes import random_tasks
from benchmarks.timing import CPU
from cost_model import features, ranker
from database import Store
from space.knobs import Config, Refused
from space.space import Space
from tasks.task import Task, merge
from tuner.measure.pool import LocalPool
from tuner.search.loop import Loop, Parts
from tuner.search.scheduler import round_robin
from tuner.search.settings import Settings

DATABASE = Path(".cache/ranker.db")
# Uniform draws show what is slow. The search's own show what separates the fast from the fastest.
TRIALS = {"random": 6, "model": 18}
_BATCH = 12  # tasks whose arrays the workers can keep at once
_ROUNDS = 120


def collect(tasks: list[Task], store: Store) -> None:
    for start in range(0, len(tasks), _BATCH):
        batch = tasks[start : start + _BATCH]
        if all(store.history(task.key, CPU.machine_key(task.cache)) for task in batch):
            continue
        # What the earlier batches taught leads the search of this one to better candidates.
        known = [g for task in tasks[:start] if (g := group_of(task, store)) is not None]
        if known:
            fit(known, DATABASE.with_suffix(".ubj"))
        shipped = DATABASE.with_suffix(".ubj") if known else None
        parts = Parts(scheduler=round_robin, ranker=ranker.Ranker(shipped), confirms=False)
        with contextlib.closing(LocalPool()) as pool:
            for strategy, trials in TRIALS.items():
                settings = Settings(trials=trials * len(batch), strategy=strategy)
                Loop(batch, settings, store, pool, parts=parts).run()
        print(f"{start + len(batch)} of {len(tasks)} tasks", flush=True)


def group_of(task: Task, store: Store) -> ranker.Group | None:
    space, rows, costs = Space(task.workload, CPU), [], []
    for record in store.history(task.key, CPU.machine_key(task.cache)):
        with contextlib.suppress(Refused):
            if record.latency_s and record.config["groups"]:
                nests = space.replay(Config.from_dict(record.config)).nests
                rows.append(features.extract(nests, CPU, task.cache == "cold"))
                costs.append(record.latency_s / record.reference_s)
    return (np.array(rows, np.float32), np.array(costs)) if len(rows) > 1 else None


def fit(groups: list[ranker.Group], path: Path) -> None:
    margins = ranker.prior_score(np.concatenate([rows for rows, _ in groups]))
    ranker.train(groups, margins, _ROUNDS).save_model(path)


@click.command(help=__doc__)
@click.option("--tasks", "count", default=180, show_default=True, help="How many shapes.")
def main(count: int) -> None:
    tasks = merge(itertools.islice(random_tasks(random.Random(0)), count))
    DATABASE.parent.mkdir(exist_ok=True)
    with Store(DATABASE, create=True) as store:
        collect(tasks, store)
        groups = [group for task in tasks if (group := group_of(task, store)) is not None]
    fit(groups, ranker.SHIPPED)
    print(f"Trained on {sum(len(costs) for _, costs in groups)} timings of {len(groups)} shapes.")


if __name__ == "__main__":
    main()
