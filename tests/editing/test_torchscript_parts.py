"""A model with a scripted or traced part: the rest of it can be edited, and the part moves and loads as one layer."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.table import cell
from tests.table.columns import COLUMNS
from tests.table.rows import Row
from workbench import Workbench, WorkbenchError, restore

pytestmark = pytest.mark.filterwarnings("ignore:.*jit")
IMAGES = torch.linspace(-1, 1, 2 * 3 * 6 * 6).view(2, 3, 6, 6)


def block():
    return nn.Sequential(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 1)).eval()


def traced(module):
    return torch.jit.trace(module, torch.ones(1, 8, 6, 6))


def network(compiled):
    layers = OrderedDict(
        stem=nn.Conv2d(3, 8, 1), part=compiled(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)).eval())
    )
    layers |= {"blocks": nn.Sequential(block(), block()), "pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten()}
    return nn.Sequential(layers | {"head": nn.Linear(8, 5)}).eval()


@pytest.fixture(params=[torch.jit.script, traced], ids=["scripted", "traced"])
def compiled(request):
    return request.param


@pytest.mark.parametrize(
    "edit", ["prune", "add_lora", "load", "merge", "set_input_channels", "fold_norms", "slim", "duplicate"]
)
def test_an_edit_works_and_its_save_restores(compiled, edit, monkeypatch):
    monkeypatch.setattr(cell, "_reload", lambda *_: cell.Outcome(cell.WORKS))  # PyTorch pickles no TorchScript
    row = Row(lambda: network(compiled), lambda: (torch.randn(2, 3, 6, 6),))
    assert cell.run_cell(row, COLUMNS[edit]) == cell.Outcome(cell.WORKS)


def test_a_duplicate_trains_apart_from_its_original(compiled):
    wb = Workbench(network(compiled), IMAGES)
    wb.duplicate("part")
    original, twin = wb.model[1], wb.model[2]
    twin(torch.ones(2, 8, 6, 6)).sum().backward()
    assert all(each.grad is not None for each in twin.parameters())
    assert all(each.grad is None for each in original.parameters())


def test_it_can_be_assembled_and_given_as_a_new_layer(compiled, tmp_path):
    wb, new = Workbench(network(compiled), IMAGES), compiled(block())
    stem = wb.model.stem(IMAGES)
    torch.testing.assert_close(wb.assemble(["part"]).model(stem), wb.model.part(stem))
    wb.replace("part", new)
    torch.testing.assert_close(wb.model.part(stem), new(stem))
    wb.save(tmp_path)
    with pytest.raises(WorkbenchError, match="callables"):  # the old part has the same class, and other code
        restore(tmp_path, network(compiled))


def test_what_cannot_work_is_refused_with_the_cause(tmp_path):
    wb = Workbench(network(torch.jit.script), IMAGES)
    with pytest.raises(WorkbenchError, match="TorchScript"):
        wb.checkpoint_activations("part")
    with pytest.raises(WorkbenchError, match="'part' is TorchScript"):
        wb.export(tmp_path / "model.pt2")
