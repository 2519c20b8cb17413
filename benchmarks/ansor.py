"""Operators of the Ansor suite against MetaSchedule, whose cost model needs 100 trials to start.

    python -m benchmarks.ansor [OPERATOR ...]

It gets 256 trials, and we get a twentieth of its time. Both sides pack the weights beforehand.
Its records are cached for each CPU, since they take minutes for each operator.
"""

from __future__ import annotations

import functools
import statistics
import sys

from tvm.s_tir.meta_schedule.testing.te_workload import create_te_workload

import tuner
from benchmarks import metaschedule, timing
from benchmarks.timing import verdict

DEFAULT_OPERATORS = ("GMM", "C2D", "GRP", "DEP")
WITHOUT_WEIGHTS = ("NRM", "SFM", "TBG")
PEER_TRIALS = 256


def speed_up(name: str) -> float:
    constants = [] if name in WITHOUT_WEIGHTS else [1]
    task = tuner.Task(create_te_workload(name, 0), name, constants=constants)
    peer_s = metaschedule.tune(task, PEER_TRIALS)
    with timing.empty_database() as db:
        result = tuner.tune(task, time_s=peer_s / 20, db=db)
        ours = functools.partial(timing.median_s, timing.bound_call(task, db), 0.07)
    best_s = timing.in_turns({"ours": ours, "theirs": metaschedule.winner_turn(name, task)})
    ratio = best_s["theirs"] / best_s["ours"]
    print(
        f"  {name}  MetaSchedule {best_s['theirs'] * 1e6:9.1f} us after {peer_s:3.0f} s   "
        f"ours {best_s['ours'] * 1e6:9.1f} us after {result.wall_s:2.0f} s   {ratio:.2f}x",
        flush=True,
    )
    return ratio


if __name__ == "__main__":
    timing.heading("The Ansor suite")
    ratios = [speed_up(name) for name in sys.argv[1:] or DEFAULT_OPERATORS]
    mean = statistics.geometric_mean(ratios)
    verdict("geometric mean", f"{mean:.2f}x", "1.25x", mean >= 1.25)
    verdict("least", f"{min(ratios):.2f}x", "1.0x", min(ratios) >= 1)
