"""Layers that reach their residual stream through a fixed gain or a move of the channels."""

import copy

import pytest
import torch
from torch import nn

from tests.calibrated_models import Block, calibrated, correlated, error
from workbench.analysis.calibration import use_tracing

SCALINGS = {
    "by channel": lambda block, y: y * block.gamma,
    "factor first": lambda block, y: block.gamma * y,
    "in place": lambda block, y: y.mul_(block.gamma.view(1, -1)),
    "one parameter": lambda block, y: y * block.alpha,
    "a number": lambda block, y: 0.5 * y,
}


class Scaled(Block):
    def __init__(self, scaling):
        super().__init__(16, 64)
        self.scaling, self.alpha = scaling, nn.Parameter(torch.tensor(-0.7))
        self.gamma = nn.Parameter((torch.rand(16) + 0.2) * torch.randn(16).sign())

    def forward(self, x):
        return x + self.scaling(self, self.down(self.up(self.norm(x)).relu()))

    @torch.no_grad()
    def folded(self):
        """The same function with the factor inside the weights."""
        block, factors = copy.deepcopy(self), self.scaling(self, torch.ones(1, 16))[0]
        block.down.weight.mul_(factors[:, None])
        block.down.bias.mul_(factors)
        block.scaling = lambda _, y: y
        return block


def stack(scaling):
    return nn.Sequential(*(Scaled(scaling) for _ in range(4))).eval()


def slimmed(model, batches):
    wb = calibrated(model, batches)
    wb.slim(indices={f"{number}.up": list(range(40)) for number in range(4)})
    return wb.model


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_the_repair_is_that_with_the_factor_folded_in(scaling):
    model, batches = stack(scaling), list(correlated(2048, 16).split(512))
    ours = slimmed(model, batches)
    expected = slimmed(nn.Sequential(*(block.folded() for block in model)), batches)
    assert error(ours, expected, batches) < 0.02 * error(expected, model, batches)


class ChannelsFirst(Scaled):
    """As in ConvNeXt."""

    def forward(self, x):
        y = self.down(self.up(self.norm(x.movedim(1, -1))).relu())
        return x + self.scaling(self, y)


@pytest.mark.parametrize("shape", [(4, 2), (16,), (1, 1)], ids=["images", "as long as wide", "one pixel"])
@pytest.mark.parametrize(
    "scaling",
    [
        lambda block, y: (y * block.gamma).movedim(-1, 1),
        lambda block, y: y.movedim(-1, 1) * block.gamma.view(-1, *[1] * (y.ndim - 2)),
        lambda block, y: y.movedim(-1, 1).mul_(block.gamma.view(-1, *[1] * (y.ndim - 2))),
    ],
    ids=["gain first", "gain last", "in place"],
)
def test_the_repair_is_the_same_with_the_channels_first(scaling, shape):
    last, first = stack(SCALINGS["by channel"]), nn.Sequential(*(ChannelsFirst(scaling) for _ in range(4))).eval()
    first.load_state_dict(last.state_dict())
    batches = list(correlated(2048, 16).view(-1, *shape, 16).split(64))
    ours = copy.deepcopy(expected := slimmed(last, batches))
    ours.load_state_dict(slimmed(first, [each.movedim(-1, 1).contiguous() for each in batches]).state_dict())
    assert error(ours, expected, batches) < 0.15 * error(expected, last, batches)


def test_channels_that_are_switched_off_do_not_get_huge_weights():
    model, batches = stack(SCALINGS["by channel"]), list(correlated(2048, 16).split(512))
    model[2].gamma.data[:8], model[2].gamma.data[8:] = 0, 1e-6
    assert slimmed(model, batches)[2].down.weight.abs().max() < 5 * model[2].down.weight.abs().max()


@pytest.mark.parametrize(
    "scaling",
    [lambda _, y: y * y.sigmoid(), lambda block, y: y * block.gamma[:, None], lambda block, y: 2 * y * block.gamma],
    ids=["a gate", "by position", "twice"],
)
def test_other_products_are_not_taken_for_a_gain(scaling, monkeypatch):
    model, batches = stack(scaling), list(correlated(2048, 16).view(-1, 16, 16).split(32))
    ours = slimmed(model, batches)
    monkeypatch.setattr(use_tracing, "gain_of", lambda *_: None)
    assert error(ours, slimmed(model, batches), batches) == 0


def test_the_gain_follows_a_cut_of_the_width(monkeypatch):
    model = nn.Sequential(nn.Linear(16, 16), *stack(SCALINGS["by channel"]), nn.Linear(16, 5)).eval()
    batches, errors = list(correlated(2048, 16).split(512)), []
    for _ in range(2):
        wb = calibrated(model, batches)
        wb.slim(amount=0.25, inexact=True)
        assert wb.model[1].gamma.shape == (12,)
        errors.append(error(wb.model, model, batches))
        monkeypatch.setattr(use_tracing, "gain_of", lambda *_: None)
    assert errors[0] < errors[1]


class Folding(nn.Module):
    """Its last layer makes a whole image."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(x.flatten(1)).relu()).view_as(x)


def test_an_output_that_is_folded_into_the_shape_of_the_stream_is_repaired():
    model, batches = nn.Sequential(Folding(), Folding()).eval(), [correlated(512, 16).view(-1, 4, 2, 2)]
    repaired, plain = calibrated(model, batches), calibrated(model, batches)
    repaired.slim(amount=0.5)
    plain.slim(amount=0.5, repair=False)
    assert error(repaired.model, model, batches) < 0.7 * error(plain.model, model, batches)


@pytest.mark.parametrize("length", [6, 16])
def test_a_norm_over_the_positions_does_not_take_up_the_shift_of_the_channels(length):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16, bias=False), nn.BatchNorm1d(length)).eval()
    wb = calibrated(model, [correlated(64 * length, 16).view(64, length, 16)])
    wb.slim("0", amount=0.5)
    assert torch.equal(wb.model[3].running_mean, model[3].running_mean)
