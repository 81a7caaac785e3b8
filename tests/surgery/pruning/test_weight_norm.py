"""Pruning a normalized layer against pruning a plain layer with the same weight."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from workbench import Workbench, surgery


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "options", [{"amount": 0.4, "scope": "global"}, {"pattern": "2:4"}, {"amount": 0.3, "method": "sparsegpt"}]
)
@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize("source", [nn.utils, parametrizations], ids=["hook", "parametrization"])
def test_weight_norm_changes_nothing_about_what_is_pruned(source, dim, options):
    model, plain = (nn.Sequential(nn.Conv1d(8, 8, 3), nn.ConvTranspose1d(8, 4, 3)) for _ in range(2))
    plain.load_state_dict(model.state_dict())
    for layer in model:
        source.weight_norm(layer, dim=dim)
        gain, direction = (each for name, each in layer.named_parameters() if name != "bias")
        direction.data *= 0.1 + 10 * torch.rand_like(gain)  # the weight stays
    inputs = torch.randn(8, 8, 20)
    for each in (model, plain):
        surgery.prune(each, **options, batches=[inputs] if "method" in options else None)
    torch.testing.assert_close(model(inputs), plain(inputs), atol=1e-4, rtol=0)
    model(inputs).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model(inputs)
    assert torch.equal(model[0].weight == 0, plain[0].weight == 0)


def test_zeros_hold_behind_spectral_norm_and_other_parametrizations_are_left():
    model = nn.Sequential(parametrizations.spectral_norm(nn.Linear(8, 8)), parametrizations.orthogonal(nn.Linear(8, 8)))
    assert "Left out '1'" in str(surgery.prune(model, amount=0.5))
    assert [int((layer.weight == 0).sum()) for layer in model] == [32, 0]


def test_a_sensitivity_scan_measures_the_weight_that_the_layer_computes():
    model, plain = (nn.Sequential(nn.Linear(4, 16)) for _ in range(2))
    plain.load_state_dict(model.state_dict())
    parametrizations.weight_norm(model[0]).parametrizations.weight.original1.data *= 0.1 + torch.rand(16, 1)
    inputs = torch.randn(8, 4)
    ours, theirs = (Workbench(each, inputs).sensitivity(by="layer")[[0.25, 0.75]].values for each in (model, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
