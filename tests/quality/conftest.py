import pytest
import torch

import workbench
from workbench.measure import latency
from workbench.surgery.pruning.methods import METHODS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(latency, "_SECONDS", 0)


@pytest.fixture
def statistics():
    """Registers the method "spy", which notes the layers that it is given, by name."""
    seen = {}

    def spy(layer):
        seen.setdefault(layer.name, []).append((layer.weight, layer.gram, layer.input_norms))
        return layer.weight.abs()

    workbench.register_pruning_method("spy", spy, calibrated=True)
    return seen


@pytest.fixture(autouse=True)
def _own_methods_are_forgotten():
    before = set(METHODS)
    yield
    for name in set(METHODS) - before:
        del METHODS[name]
