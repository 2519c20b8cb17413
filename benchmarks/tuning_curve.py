"""The README's picture: ResNet-50's latency against tuning seconds, ours and MetaSchedule's.

Each curve is its tuner's own timings. The two final results are then re-timed in turns.
"""

from __future__ import annotations

from pathlib import Path

import matplotlib.pyplot as plt

import tuner
from benchmarks import metaschedule, timing

PLOT = Path("docs/tuning-curve.png")
OUR_S, PEER_S = 60, 600

Curve = list[tuple[float, float]]  # seconds of tuning, and the latency


def our_curve(tasks: list[tuner.Task], db: Path) -> Curve:
    counts, best_s, curve = {task.key: task.count for task in tasks}, {}, []
    with tuner.Database(db) as database:
        for record in database.records(status="ok"):
            latency_s = record.first_latency_s
            best_s[record.workload] = min(latency_s, best_s.get(record.workload, latency_s))
            if len(best_s) == len(counts):
                curve.append((record.elapsed_s, sum(counts[key] * s for key, s in best_s.items())))
    return curve


def peer_turn(tasks: list[tuner.Task]) -> timing.Turn:
    turns = [(task.count, metaschedule.winner_turn("resnet50", task)) for task in tasks]
    return lambda: [count * turn() for count, turn in turns]


def plot(curves: dict[str, Curve]) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for (name, curve), colour in zip(curves.items(), ("#1667c5", "#8a8f98"), strict=True):
        seconds, latencies_ms = [s for s, _ in curve], [latency_s * 1e3 for _, latency_s in curve]
        axes.step(seconds, latencies_ms, where="post", color=colour, linewidth=2.5)
        label = f"{name}\n{latencies_ms[-1]:.1f} ms after {seconds[-1]:.0f} s"
        end = seconds[-1], latencies_ms[-1]
        axes.annotate(
            label, end, (0, -8), textcoords="offset points", color=colour, ha="center", va="top"
        )
    axes.set(xscale="log", xlabel="seconds of tuning", ylabel="ResNet-50, ms", xlim=(5, 1200))
    axes.set_ylim(bottom=0)
    axes.set_xticks(ticks := [10, 30, 60, 120, 300, 600], map(str, ticks))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    timing.heading("ResNet-50 against MetaSchedule")
    tasks = tuner.load_tasks("resnet50")
    theirs = metaschedule.tune_model("resnet50", tasks, PEER_S)
    with timing.empty_database() as db:
        timing.tune_command("resnet50", f"--time={OUR_S}", f"--db={db}")
        curves = {"tensor-tuner": our_curve(tasks, db), "MetaSchedule": theirs}
        turns = {"tensor-tuner": timing.model_turn(tasks, db), "MetaSchedule": peer_turn(tasks)}
    for name, latency_s in timing.in_turns(turns).items():
        first_s, last_s = curves[name][0][0], curves[name][-1][0]
        print(
            f"  {name}: whole after {first_s:.0f} s; {latency_s * 1e3:.1f} ms after {last_s:.0f} s"
        )
    plot(curves)


if __name__ == "__main__":
    main()
