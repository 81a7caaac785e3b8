"""Small models with data whose features are correlated, as real ones are: otherwise there is nothing to refit."""

import copy
import itertools

import torch
from torch import nn

import workbench


def correlated(rows, width):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(width)) * 0.8 ** torch.arange(width)
    return torch.randn(rows, width) @ mixing.T + 0.1 * torch.randn(rows, width) + 0.3


def mlp():
    model = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 32), nn.GELU(), nn.Linear(32, 8))
    return model.eval(), list(correlated(512, 16).split(128))


def cnn():
    def stage(inputs, outputs, **options):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, **options), nn.BatchNorm2d(outputs), nn.ReLU()

    model = nn.Sequential(*stage(4, 16), *stage(16, 24, stride=2), nn.Conv2d(24, 6, 1), nn.AvgPool2d(2), nn.Flatten())
    batches = list(correlated(96 * 64, 4).view(96, 8, 8, 4).movedim(3, 1).contiguous().split(32))
    torch.optim.swa_utils.update_bn(batches, model)
    return model.eval(), batches


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Residual(nn.Module):
    def __init__(self, depth=4, width=16, hidden=64):
        super().__init__()
        self.blocks, self.head = nn.Sequential(*(Block(width, hidden) for _ in range(depth))), nn.Linear(width, 5)

    def forward(self, x):
        return self.head(self.blocks(x))


def residual(**sizes):
    return Residual(**sizes).eval(), list(correlated(768, 16).split(256))


def transformer():
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True, norm_first=True)
    model = nn.Sequential(nn.Linear(16, 16), layer, copy.deepcopy(layer), nn.Linear(16, 5))
    return model.eval(), list(correlated(192 * 6, 16).view(192, 6, 16).split(64))


def calibrated(model, batches, **options):
    """A workbench on a copy of the model."""
    wb = workbench.Workbench(copy.deepcopy(model), batches[0])
    wb.calibrate(batches, **options)
    return wb


@torch.no_grad()
def error(model, original, batches):
    x = torch.cat(batches)
    return float((model(x) - original(x)).norm() / original(x).norm())


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_state(model, before):
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0, equal_nan=True)


def inputs_of(model, layer, batches):
    """The rows that reach a linear layer, by an ordinary hook."""
    rows = []
    with layer.register_forward_pre_hook(lambda _, args: rows.append(args[0].flatten(0, -2))), torch.no_grad():
        for batch in batches:
            model(batch)
    return torch.cat(rows)


def interrupt_at(model, call):
    """Raises KeyboardInterrupt in the model's run of that number. Returns the hook's handle."""
    calls = itertools.count(1)

    def hook(*_):
        if next(calls) == call:
            raise KeyboardInterrupt

    return model.register_forward_hook(hook)
