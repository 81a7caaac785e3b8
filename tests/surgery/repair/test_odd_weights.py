"""Repair and calibrated pruning where a layer does not just multiply by its stored weight, once."""

import copy

import pytest
import torch
from torch import nn

from workbench import Workbench

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
NORMS = [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm]


def convs(norm=None):
    """The same function with and without weight norm, where `v` is far from the weight."""
    torch.manual_seed(0)
    layers = [nn.Conv1d(3, 16, 3), nn.ConvTranspose1d(16, 12, 2, 2), nn.Conv1d(12, 3, 3)]
    with torch.no_grad():
        for layer in map(norm, layers) if norm else ():
            *_, direction = layer.parameters()
            direction *= torch.linspace(0.1, 9, len(direction))[:, None, None]
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).eval()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "edit", [lambda wb: wb.slim(amount=0.5), lambda wb: wb.shrink(keep_params=0.6, points=0, multiple_of=1)]
)
def test_weight_norm_is_repaired_like_the_plain_layers_that_it_equals(norm, edit):
    data, outputs = torch.randn(32, 3, 20), []
    for model in (convs(), convs(norm)):
        before, wb = copy.deepcopy(model.state_dict()), Workbench(model, data[:2])
        wb.calibrate(data.split(16))
        assert "backward" not in " ".join(edit(wb).notes)
        outputs.append(model(data))
        wb.undo()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=1e-3)


def test_a_gain_of_zero_does_not_become_nan():
    model, data = convs(NORMS[1]), torch.randn(32, 3, 20)
    model[4].parametrizations.weight.original0.data[0] = 0
    wb = Workbench(model, data[:2])
    wb.calibrate([data])
    wb.slim(amount=0.25)
    assert model(data).isfinite().all()


class TiedAutoencoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.encoder = nn.Linear(8, width)

    def forward(self, x):
        return nn.functional.linear(self.encoder(x).relu(), self.encoder.weight.T)


@pytest.mark.parametrize("width", [8, 12])
def test_a_weight_that_also_runs_transposed_is_ranked_by_its_first_inputs(width):
    torch.manual_seed(0)
    model, data = TiedAutoencoder(width), torch.randn(64, 8) * torch.logspace(-1, 1, 8)
    scores = model.encoder.weight.abs() * data.norm(dim=0)
    wb = Workbench(model, data[:2])
    wb.calibrate([data])
    wb.prune(amount=0.5, method="wanda")
    assert torch.equal(model.encoder.weight != 0, scores > scores.median(1, keepdim=True).values)
    wb.slim(amount=0.25)
    assert model.encoder.out_features == width * 3 // 4
