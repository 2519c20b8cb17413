"""What each earlier release stored still opens, whole, and gives the right answers."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tuner
from tests.fixtures.make_database import dense
from tests.fixtures.make_release import MODELS, WEIGHTS
from tests.fixtures.make_relowered import UPSAMPLING
from tests.tasks.graph import networks
from tuner.search.serving import Programs

RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("release_*"))
X = np.arange(8 * 32, dtype="float32").reshape(8, 32) % 5


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(params=["tuning.sqlite", "export.jsonl"])
def records(request, release, tmp_path):
    """A private database with the release's records, and the key of each cache's machine."""
    path = tmp_path / "tuning.db"
    if request.param == "tuning.sqlite":
        shutil.copy(release / request.param, path)
    with tuner.Database(path, create=True) as db:
        assert db.import_records(release / request.param).added in (0, 19)
        assert len(list(db.records())) == 19
        return path, {best.machine.rpartition("/")[2]: best.machine for best in db.best_records()}


def product(kernel, *constants):
    out = np.full((8, 16), np.nan, "float32")
    kernel(X, *constants, out)
    return out


def test_a_kernel_library_runs(release):
    kernel = tuner.load(release / "kernel.so")
    np.testing.assert_array_equal(product(kernel, WEIGHTS), X @ WEIGHTS.T)
    np.testing.assert_array_equal(product(kernel.bind(W=-WEIGHTS)), X @ -WEIGHTS.T)
    np.testing.assert_array_equal(product(tuner.load(release / "bound_kernel.so")), X @ WEIGHTS.T)
    assert isinstance(kernel, tuner.Kernel)
    assert "def main" in kernel.script()


def test_a_model_library_runs(release, tmp_path):
    model = tuner.load(release / "encoder.so")
    networks.assert_agrees(model, networks.save(tmp_path, networks.ENCODER))
    assert model.profile(repeats=1).layers[0].name == "x"
    with pytest.raises(tuner.InputError, match=r"'ids' holds 50, .* from 0 to 49"):
        model(ids=np.full((2, 6), 50))


def test_a_stored_kernel_compiles(records):
    db, machines = records
    kernel = tuner.compile(dense(), db, machine=machines["warm"])
    np.testing.assert_array_equal(product(kernel, WEIGHTS), X @ WEIGHTS.T)


@pytest.mark.parametrize("name", MODELS)
def test_a_tuned_model_compiles_with_no_warning_and_no_new_tuning(records, name, tmp_path, caplog):
    (db, machines), (text, shapes) = records, MODELS[name]
    path, before = networks.save(tmp_path, text), db.read_bytes()
    networks.assert_agrees(tuner.compile_model(path, db, shapes, machine=machines["cold"]), path)
    assert (caplog.messages, db.read_bytes()) == ([], before)


def test_kernels_that_are_lowered_differently_keep_their_configs(tmp_path, caplog, monkeypatch):
    db, path = tmp_path / "tuning.db", networks.save(tmp_path, UPSAMPLING)
    with tuner.Database(db, create=True) as records:
        records.import_records(RELEASES[0].with_name("relowered_0_1") / "export.jsonl")
        bests = records.best_records()
    tasks = {task.key: task for task in tuner.load_tasks(path)}
    assert not tasks.keys() & {best.workload for best in bests if best.flops}
    adapt, given, adapted = Programs.adapted, {}, {}

    def watched(self, configs):
        given.update({task.flops: config.to_dict() for task, config in configs.items()})
        adapted.update(adapt(self, configs))
        return adapted

    monkeypatch.setattr(Programs, "adapted", watched)
    before, machine = db.read_bytes(), bests[0].machine
    networks.assert_agrees(tuner.compile_model(path, db, machine=machine), path)
    assert (caplog.messages, db.read_bytes()) == ([], before)
    assert given == {best.flops: best.config for best in bests if best.flops}
    assert adapted.keys() == {key for key, task in tasks.items() if task.flops}

    tuner.compile_model(networks.save(tmp_path, networks.DENSE), db, machine=machine)
    assert "1 of 1 kernels have no record" in caplog.text
