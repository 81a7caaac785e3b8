"""Small networks, each written as a function of its layers."""

import copy

import torch
from torch import nn

from tests.analysis.channels import oracle
from workbench.surgery.slimming.edit import slim


class Net(nn.Module):
    """`Net(lambda net, x: net.b(net.a(x)), a=..., b=...)`. Other keywords become plain attributes."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def norm(channels):
    """A BatchNorm in which every channel differs."""
    layer = nn.BatchNorm2d(channels)
    with torch.no_grad():
        for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            tensor.uniform_(0.5, 1.5)
    return layer


def images(channels=3, side=8):
    return (torch.randn(2, channels, side, side),)


def slim_and_compare(model, inputs, *target, **options):
    """Slim in place, and hold the result to the zeroed model on inputs that the cut has not seen."""
    original = copy.deepcopy(model.eval())
    report = slim(model, inputs, *target, **options)
    fresh = oracle.other_inputs(inputs)
    assert oracle.distance(model, oracle.zeroed(original, report.kept), fresh) < 1e-4
    if any(parameter.requires_grad for parameter in model.parameters()):
        oracle.train_one_step(model, fresh)
    return report
