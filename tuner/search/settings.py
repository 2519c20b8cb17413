"""What a run was asked to do."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tuner.errors import InputError

STRATEGIES = ("model", "random")
_DEFAULT_TIME_S = 60.0
LATE_S = 1.1  # how far a run may overrun its time, to give every task a first kernel


@dataclass(kw_only=True)
class Settings:
    time_s: float | None = None
    trials: int | None = None
    seed: int = 0
    strategy: str = "model"
    exact: bool = False
    source: str = "Python"
    notes: Mapping[str, Any] = field(default_factory=dict)  # stored among the run's settings
    started_s: float = field(default_factory=time.monotonic)  # the budget counts from here

    def __post_init__(self) -> None:
        time_s, trials = self.time_s, self.trials
        if time_s is not None and not (isinstance(time_s, numbers.Real) and 0 < time_s < math.inf):
            raise InputError(f"time_s is {time_s!r}; use a number of seconds above 0.")
        if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 1):
            raise InputError(f"trials is {trials!r}; use a whole number of 1 or more.")
        if not isinstance(self.seed, numbers.Integral):
            raise InputError(f"seed is {self.seed!r}; use a whole number.")
        if self.strategy not in STRATEGIES:
            raise InputError(f"strategy is {self.strategy!r}; use 'model' or 'random'.")
        self.seed, self.exact = int(self.seed), bool(self.exact)
        self.trials = None if trials is None else int(trials)
        self.time_s = float(time_s) if time_s else _DEFAULT_TIME_S if trials is None else None
