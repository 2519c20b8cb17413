import random

import numpy as np
import pytest
import scipy.stats
import xgboost

from cost_model import features, ranker
from space import knobs
from space.cpu import Cpu
from tasks.task import Task
from tests.kernels import matmul, space_of, with_knobs

CPU = Cpu.named("znver4", threads=2)
SPACE = space_of(Task(matmul(384, 512, 256), constants=["W"]), CPU)


def features_of(cold=False, **wanted):
    return features.extract(with_knobs(SPACE, **wanted).nests, CPU, cold)


def test_features_can_be_checked_by_hand():
    found = features_of(vectors=4, rows=6, row_blocks=2, column_blocks=1)
    assert (found.tile_rows, found.tile_vectors, found.chains) == (6, 4, 24)
    assert found.register_use == (24 + 4 + 1) / 32
    assert (found.useful_lanes, found.balance) == (1, 1)
    assert np.exp(found.log_arithmetic_cycles) == pytest.approx(384 * 512 * 256 / 16 / 2, 1e-3)


def test_the_prior_knows_idle_cores_and_cold_weights():
    shared = features_of(row_blocks=2, column_blocks=1)
    alone = features_of(row_blocks=1, column_blocks=1)
    assert np.exp(alone.log_cycles - shared.log_cycles) == pytest.approx(2, 0.1)
    assert features_of(True, row_blocks=2, column_blocks=1).log_cycles > shared.log_cycles


def test_records_correct_the_ranking():
    rng, model = random.Random(0), ranker.Ranker().use_trees()
    drawn = [SPACE.decide(knobs.at_random(rng)) for _ in range(400)]
    found = [features.extract(candidate.nests, CPU, False) for candidate in drawn]
    # A machine unlike any that the shipped trees have seen: it hates wide tiles.
    costs = np.array([np.exp(row.log_cycles) * row.tile_vectors for row in found])
    rows = np.array(found, np.float32)

    def agreement():
        return scipy.stats.spearmanr(model.score(rows[200:]), -costs[200:]).statistic

    before = agreement()
    for row, cost in zip(found[:200], costs[:200], strict=True):
        model.add("task", row, cost)
    assert agreement() > max(0.85, before + 0.1)


def test_the_shipped_trees_fit_these_features_and_refuse_others(tmp_path):
    booster = ranker.load(ranker.SHIPPED)
    assert isinstance(booster, xgboost.Booster)
    assert booster.num_features() == len(features.Features._fields)
    booster.set_attr(feature_version="0")
    booster.save_model(tmp_path / "old.ubj")
    with pytest.raises(ValueError, match=r"features of version 0.*make ranker"):
        ranker.Ranker(tmp_path / "old.ubj").use_trees()
