"""One XGBoost ranking model for all tasks.

A score is a sum of three terms, each of which corrects the ones before it: the analytical prior,
the trees that ship with the package, and the trees that this run grows on its own records.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cost_model.features import VERSION, Features

if TYPE_CHECKING:  # Its import can take as long as twenty trials, so it waits for `use_trees`.
    import xgboost

SHIPPED = Path(__file__).with_name("shipped.ubj")
# A score is a log-odds of winning. This makes a 10% lower estimate win seven times in ten.
SCORE_PER_LOG = 8.0

_LOG_CYCLES = Features._fields.index("log_cycles")
_SETTINGS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "lambdarank_normalization": False,
    "lambdarank_score_normalization": False,
    "base_score": 0.0,
    "max_depth": 4,
    "eta": 0.25,
    "lambda": 10,
    "max_bin": 64,
    "nthread": 1,  # the other cores are building
}

Group = tuple[np.ndarray, np.ndarray]  # one task's features, and their costs


class Ranker:
    """It ranks by the prior alone until `use_trees` is called."""

    def __init__(self, shipped: Path | None = SHIPPED) -> None:
        self._shipped_path, self.has_trees = shipped, False
        self._shipped: xgboost.Booster | None = None
        self._own: xgboost.Booster | None = None
        self._records: dict[Hashable, list[tuple[Features, float]]] = {}
        self._count = self._trained_on = 0

    def use_trees(self) -> Ranker:
        if not self.has_trees and self._shipped_path is not None:
            self._shipped = load(self._shipped_path)
        self.has_trees = True
        return self

    def add(self, task: Hashable, features: Features, cost: float) -> None:
        """Costs are compared within one task only, so any unit will do."""
        self._records.setdefault(task, []).append((features, cost))
        self._count += 1

    def refresh(self) -> int:
        """Retrain if the records have grown by a fifth. Returns which training is current."""
        if not self.has_trees:
            return -1
        if self._count >= max(self._trained_on + 6, self._trained_on * 1.2):
            self._retrain()
        return self._trained_on

    def score(self, features: np.ndarray) -> np.ndarray:
        """Higher is faster."""
        self.refresh()
        return self._cold_score(features) + _predict(self._own, features)

    def _cold_score(self, features: np.ndarray) -> np.ndarray:
        return prior_score(features) + _predict(self._shipped, features)

    def _retrain(self) -> None:
        self._trained_on = self._count
        groups = [
            (
                np.array([row for row, _ in records], np.float32),
                np.array([cost for _, cost in records]),
            )
            for records in self._records.values()
            if len(records) > 1
        ]
        if groups:
            margins = self._cold_score(np.concatenate([features for features, _ in groups]))
            self._own = train(groups, margins, rounds=20)


def prior_score(features: np.ndarray) -> np.ndarray:
    return -SCORE_PER_LOG * features[:, _LOG_CYCLES]


def train(groups: Sequence[Group], margins: np.ndarray, rounds: int) -> xgboost.Booster:
    """Trees that correct `margins` towards each group's order."""
    import xgboost

    # Grades 2% apart, so that the trees do not learn the order within the noise.
    grades = [
        np.maximum(0, 100 - np.round(50 * np.log(costs / costs.min()))) for _, costs in groups
    ]
    data = xgboost.DMatrix(
        np.concatenate([features for features, _ in groups]),
        np.concatenate(grades),
        base_margin=margins,
        group=[len(costs) for _, costs in groups],
        nthread=1,
    )
    booster = xgboost.train(_SETTINGS, data, rounds)
    booster.set_attr(feature_version=str(VERSION))
    return booster


def load(path: Path) -> xgboost.Booster:
    import xgboost

    booster = xgboost.Booster({"nthread": 1}, model_file=path)
    if (version := booster.attr("feature_version")) != str(VERSION):
        raise ValueError(
            f"{path} was trained on features of version {version}, and these are version "
            f"{VERSION}; retrain it with `make ranker`."
        )
    return booster


def _predict(booster: xgboost.Booster | None, features: np.ndarray) -> np.ndarray:
    if booster is None:
        return np.zeros(len(features), np.float32)
    return np.asarray(booster.inplace_predict(features, predict_type="margin"))
