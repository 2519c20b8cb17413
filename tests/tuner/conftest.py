import pytest

import tuner
from space.program import Program
from tests.tasks.graph import networks
from tuner.search import lookup


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Compiles an ONNX graph from its text, on unscheduled kernels."""

    def unscheduled(tasks, *_):
        return [Program.unscheduled(task.func) for task in tasks]

    def build(text, shapes=None):
        path = networks.save(tmp_path, text)
        return tuner.compile_model(path, tmp_path / "absent.db", shapes), path

    monkeypatch.setattr(lookup, "default_programs", unscheduled)
    return build
