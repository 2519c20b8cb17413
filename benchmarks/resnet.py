"""`tune resnet50` from empty databases, in turns with release 0.1.

    python -m benchmarks.resnet [ROUNDS]

Each round tunes with both releases, and then re-times all its results in turns, task by task. A
figure is the median over the rounds. On a machine where release 0.1 makes fewer than 9 trials a
second, the short and the long run are stretched in proportion, and the plain 5 s is given too.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tuner
from benchmarks import timing
from benchmarks.timing import verdict

SHORT_S, MIDDLE_S, LONG_S = 5, 40, 60
QUIET_TRIALS_PER_S = 9


def latencies_s(tasks: Sequence[tuner.Task], databases: Mapping[str, Path]) -> dict[str, float]:
    """Task by task, so that a slow spell of the machine falls on every side."""
    total_s: dict[str, float] = defaultdict(float)
    for task in tasks:
        turns = {
            name: functools.partial(timing.median_s, timing.bound_call(task, db), 0.008)
            for name, db in databases.items()
        }
        for name, latency_s in timing.in_turns(turns).items():
            total_s[name] += task.count * latency_s
    return total_s


def one_round(seed: int) -> dict[str, float]:
    release, runs, databases = timing.release_checkout(), {}, {}
    with contextlib.ExitStack() as stack:

        def tune(name: str, time_s: float, checkout: Path | None = None) -> dict[str, Any]:
            db = stack.enter_context(timing.empty_database())
            options = f"--time={time_s:.2f}", f"--seed={seed}", f"--db={db}"
            run = runs[name] = timing.tune_command("resnet50", *options, checkout=checkout)
            run |= {"rate": run["trials"] / run["command_s"], "late_s": run["command_s"] - time_s}
            if run["latency_s"] is not None:
                databases[name] = db
            phases = ", ".join(f"{phase} {s:.1f}" for phase, s in run["phases_s"].items())
            print(f"  {name:16} {run['trials']:4} trials in {run['command_s']:4.1f} s: {phases}")
            return run

        stretch = max(1, QUIET_TRIALS_PER_S / tune("release, middle", MIDDLE_S, release)["rate"])
        tune("middle", MIDDLE_S)
        tune("plain short", SHORT_S)
        tune("short", SHORT_S * stretch)
        tune("release, long", LONG_S * stretch, release)
        tune("long", LONG_S * stretch)
        databases.pop("release, middle", None)
        tasks = tuner.load_tasks("resnet50")
        total_s = latencies_s(tasks, databases)
        share, _ = timing.against_peak(tasks, databases["long"])
    print("  " + ", ".join(f"{name} {s * 1e3:.1f} ms" for name, s in total_s.items()), flush=True)
    return {
        "stretch": stretch,
        "rate": runs["middle"]["rate"],
        "rate ratio": runs["middle"]["rate"] / runs["release, middle"]["rate"],
        "long": total_s["release, long"] / total_s["long"],
        "peak": share,
        **{
            name: total_s["middle"] / total_s.get(name, float("inf"))
            for name in runs
            if "short" in name
        },
        **{f"{name} late": run["late_s"] for name, run in runs.items() if "short" in name},
    }


def main(count: int) -> None:
    timing.heading(f"ResNet-50's layers, median of {count} rounds")
    rounds = [one_round(seed) for seed in range(count)]
    got = {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}
    what = f"trials per second ({got['rate']:.1f}), over the release's"
    verdict(what, f"{got['rate ratio']:.2f}x", "1.5x", got["rate ratio"] >= 1.5)
    for name, time_s in (("short", SHORT_S * got["stretch"]), ("plain short", SHORT_S)):
        speed, late_s = got[name], got[f"{name} late"]
        verdict(
            f"speed after {time_s:.1f} s, over that after 40",
            f"{speed:.3f}x",
            "0.93x",
            speed >= 0.93,
        )
        verdict("  and how late that run ends", f"{late_s:.2f} s", "1.5 s", late_s <= 1.5)
    what = f"speed after {LONG_S * got['stretch']:.0f} s, over the release's"
    verdict(what, f"{got['long']:.3f}x", "1x", got["long"] >= 1)
    print(f"  FLOPs as written, over the float32 peak: {got['peak']:.0%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
