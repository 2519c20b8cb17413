"""Strategies replayed against recorded timings: free of noise, and over many seeds.

    python -m benchmarks.replay

Every Config of a reduced space of twelve held-out tasks is timed once for each CPU, into
`.cache/replay/`. The strategies then search those spaces and look their timings up.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import random
import statistics
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import shapes, timing
from benchmarks.timing import CPU
from cost_model import features, ranker
from space.knobs import Config, Knob, Policy
from space.space import Candidate, Space
from tasks.task import Task
from tuner.measure.job import Job, TaskSpec
from tuner.measure.pool import LocalPool
from tuner.search.strategies import Heuristics, ModelSearch, RandomSearch
from tuner.search.transfer import Winners

CACHE = Path(".cache/replay", f"{CPU.name}-{CPU.threads}")
PLOT = Path("docs/replay.png")
MOST_CONFIGS, TRIALS, SEEDS = 240, 24, 8

Costs = dict[Config, float]

VARIANTS = {
    "model": Heuristics(),
    "no shipped trees": Heuristics(),
    "no learning": Heuristics(learn=False),
    "no transfer": Heuristics(transfer=False),
    "no variety": Heuristics(vary=False),
    "no descent": Heuristics(descend=False),
    "random": None,
}


class ReducedSpace(Space):
    """Each knob keeps a few values, evenly spaced. The knobs asked last lose theirs first."""

    def __init__(self, task: Task) -> None:
        super().__init__(task.workload, CPU)
        self._kept: dict[str, int] = {}
        while len(found := list(itertools.islice(self.candidates(), 20_000))) > MOST_CONFIGS:
            widths: dict[str, int] = {}
            for knob in itertools.chain(*(candidate.knobs for candidate in found)):
                widths[knob.name] = max(widths.get(knob.name, 1), len(knob.values))
            widest = max(reversed(widths), key=widths.__getitem__)
            self._kept[widest] = min(widths[widest] - 1, 3)
        self.all = found

    @property
    def has_baseline(self) -> bool:
        return False

    def _reduced(self, knob: Knob) -> Knob:
        count = min(self._kept.get(knob.name, len(knob.values)), len(knob.values))
        places = [place * len(knob.values) // count for place in range(count)]
        return knob._replace(values=tuple(knob.values[place] for place in places))

    def decide(self, policy: Policy) -> Candidate:
        candidate = super().decide(lambda knob: policy(self._reduced(knob)))
        return replace(candidate, knobs=tuple(map(self._reduced, candidate.knobs)))


def recorded(task: Task, space: ReducedSpace, pool: LocalPool) -> Costs:
    """Each Config's latency over the best one's."""
    path, configs = CACHE / f"{task.name}.json", [candidate.config for candidate in space.all]
    stored = json.loads(path.read_text()) if path.exists() else []
    costs = {Config.from_dict(config): cost for config, cost in stored}
    if set(costs) != set(configs):
        # Shuffled, so that a slow spell does not fall on one corner of the space.
        costs = timed(task, random.Random(0).sample(configs, len(configs)), pool, turns=2)
        costs |= timed(
            task, sorted(costs, key=costs.__getitem__)[:12], pool, turns=5, together=True
        )
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([(config.to_dict(), cost) for config, cost in costs.items()]))
    return {config: cost / min(costs.values()) for config, cost in costs.items()}


def timed(
    task: Task, configs: list[Config], pool: LocalPool, turns: int, together: bool = False
) -> Costs:
    spec, costs = TaskSpec.of(task, pool.cpu), {}
    for batch in [tuple(configs)] if together else zip(configs):
        pool.submit(Job(spec=spec, configs=batch, turns=turns, keep_below_s=0))
    while len(costs) < len(configs):
        for job, outcome in pool.collect(1):
            if outcome.speeds is None:
                raise SystemExit(f"{task.name}: {outcome.reason} in {job.configs}")
            for config, result in zip(job.configs, outcome.timings, strict=True):
                costs[config] = result.latency_s / outcome.speeds.reference_s
    return costs


def replay(variant: str, seed: int, records: dict[ReducedSpace, Costs]) -> np.ndarray:
    """The best so far over the true best, after each trial; the geometric mean over tasks."""
    model = (
        ranker.Ranker(None).use_trees()
        if variant == "no shipped trees"
        else ranker.Ranker().use_trees()
    )
    winners, searches = Winners(), []
    for number, space in enumerate(records):
        rng, heuristics = random.Random(f"{seed} {number}"), VARIANTS[variant]
        transferred = functools.partial(winners.nearest, space.workload)
        searches.append(
            ModelSearch(space, rng, model, False, transferred, heuristics)
            if heuristics
            else RandomSearch(space, rng)
        )
    trials = TRIALS if VARIANTS[variant] else 3 * TRIALS
    best = np.full((trials + 1, len(searches)), np.inf)
    for trial in range(1, trials + 1):
        best[trial] = best[trial - 1]
        for number, (search, costs) in enumerate(zip(searches, records.values(), strict=True)):
            if proposal := search.ask(finishing=trial > 0.75 * trials):
                search.tell(proposal.config, cost := costs[proposal.config])
                if cost < best[trial, number]:
                    best[trial, number] = cost
                    winners.add(search.space.workload, proposal.config)
    return np.exp(np.log(best[1:]).mean(axis=1))


def ranking_quality(records: dict[ReducedSpace, Costs]) -> None:
    for name, model in (
        ("prior", ranker.Ranker(None).use_trees()),
        ("shipped ranker", ranker.Ranker().use_trees()),
    ):
        tops = []
        for space, costs in records.items():
            rows = np.array([features.extract(c.nests, CPU, False) for c in space.all], np.float32)
            ranked = [costs[space.all[i].config] for i in np.argsort(-model.score(rows))]
            tops.append((ranked[0], min(ranked[:10])))
        first, ten = map(statistics.geometric_mean, zip(*tops, strict=True))
        print(f"  {name}: top 1 is {first:.3f}x the true best, and top 10 {ten:.3f}x")


def plot(curves: dict[str, np.ndarray]) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, curve in curves.items():
        width = 2.5 if name in ("model", "random") else 1
        axes.plot(range(1, len(curve) + 1), curve, label=name, linewidth=width)
    axes.set(xscale="log", ylim=(1, 1.3), xlabel="trials", ylabel="best latency / true best")
    axes.set_xticks(ticks := [1, 2, 4, 8, 16, 32, 64], map(str, ticks))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    timing.heading("Replay")
    with contextlib.closing(LocalPool()) as pool:
        spaces = {task: ReducedSpace(task) for task in shapes.held_out()}
        records = {space: recorded(task, space, pool) for task, space in spaces.items()}
    print(f"  {sum(map(len, records.values()))} Configs of {len(records)} tasks, {SEEDS} seeds")
    ranking_quality(records)
    curves, marks = {}, [1, 3, 8, TRIALS, 3 * TRIALS]
    print(f"  {'best / true best after trials':30}" + "".join(f"{mark:8}" for mark in marks))
    for variant in VARIANTS:
        curve = curves[variant] = np.mean([replay(variant, s, records) for s in range(SEEDS)], 0)
        cells = "".join(f"{curve[mark - 1]:8.3f}" for mark in marks if mark <= len(curve))
        print(f"  {variant:30}{cells}", flush=True)
    plot(curves)


if __name__ == "__main__":
    main()
