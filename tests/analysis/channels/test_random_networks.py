"""Random networks of convolutions, concatenations, splits, reshapes and residuals."""

import copy
import random

import pytest
import torch
from torch import nn

from tests.analysis.channels import oracle
from tests.analysis.channels.networks import Net, conv, images, norm
from workbench import Workbench


def regrouped(net, x):
    return x.reshape(len(x), net.groups, -1, *x.shape[2:]).transpose(1, 2).flatten(1, 2)


def as_tokens(net, x):
    return net.fc(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(len(x), -1, *x.shape[2:])


def overwritten(net, x):
    y = x.clone()
    y[:, : net.part] = net.c(x[:, : net.part])
    return y


def block(rng, width, depth):
    """A random block that takes `width` channels, and the number that it gives."""
    new = rng.choice([8, 12, 16, 24])
    kinds = ["conv", "norm", "depthwise", "tokens", "gate"]
    kinds += ["grouped", "halves", "shuffle", "pixels", "slice", "overwrite", "interleave"] * (width % 4 == 0)
    kinds += ["residual", "concatenate", "dense", "split", "chain"] * 2 * (depth > 0 and width >= 4)
    kind = rng.choice(kinds)
    if kind in ("residual", "concatenate", "dense", "chain"):
        first, made = block(rng, width, depth - 1)
        if kind == "residual":
            back = nn.Identity() if made == width else conv(made, width, 1)
            return Net(lambda net, x: x + net.back(net.first(x)), first=first, back=back), width
        if kind == "dense":
            return Net(lambda net, x: torch.cat([x, net.first(x), x], 1), first=first), 2 * width + made
        second, more = block(rng, made if kind == "chain" else width, depth - 1)
        if kind == "chain":
            return nn.Sequential(first, second), more
        return Net(lambda net, x: torch.cat([net.a(x), net.b(x)], 1), a=first, b=second), made + more
    if kind == "split":
        sizes = [cut := rng.randrange(2, width - 1), width - cut]
        parts, made = zip(*(block(rng, size, depth - 1) for size in sizes), strict=True)
        return Net(
            lambda net, x: torch.cat([f(part) for f, part in zip(net.parts, x.split(net.sizes, 1), strict=True)], 1),
            parts=nn.ModuleList(parts),
            sizes=sizes,
        ), sum(made)
    half = width // 2
    return {
        "conv": lambda: (nn.Sequential(conv(width, new), nn.Tanh()), new),
        "norm": lambda: (nn.Sequential(norm(width), nn.SiLU()), width),
        "depthwise": lambda: (conv(width, width, groups=width), width),
        "grouped": lambda: (conv(width, new, groups=2), new),
        "tokens": lambda: (Net(as_tokens, fc=nn.Linear(width, new)), new),
        "gate": lambda: (Net(lambda n, x: x * n.c(x.mean((2, 3), True)).sigmoid(), c=conv(width, width, 1)), width),
        "halves": lambda: (Net(lambda _, x: torch.mul(*x.chunk(2, 1))), half),
        "shuffle": lambda: (Net(regrouped, groups=rng.choice([2, 4])), width),
        "pixels": lambda: (nn.Sequential(nn.PixelShuffle(2), nn.AvgPool2d(2)), width // 4),
        "slice": lambda: (Net(lambda _, x: torch.cat([x[:, x.shape[1] // 2 :], x], 1)), width + half),
        "overwrite": lambda: (Net(overwritten, part=half, c=conv(half, half)), width),
        "interleave": lambda: (Net(lambda _, x: x[:, ::2] - x[:, 1::2]), half),
    }[kind]()


def network(rng):
    layers, width = [conv(3, 16), nn.Tanh(), conv(16, 16)], 16
    for _ in range(rng.randint(2, 4)):
        layer, width = block(rng, width, 2)
        layers.append(layer)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * 16, 5)).eval()


def check(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, inputs = network(rng), images(side=4)
    original, wb = copy.deepcopy(model), Workbench(model, inputs)
    for _ in range(2):
        before = copy.deepcopy(model)
        report = wb.slim(amount=rng.choice([0.25, 0.4, 0.5]), scope=rng.choice(["group", "global"]))
        assert report.parameters == (oracle.size(before), oracle.size(model))
        assert oracle.distance(model, oracle.zeroed(before, report.kept), oracle.other_inputs(inputs)) < 1e-4
    oracle.train_one_step(model, inputs)
    lost = 1 - oracle.size(model) / oracle.size(original)
    while oracle.size(model) < oracle.size(original):
        wb.undo()
    assert oracle.state(model) == oracle.state(original)
    return lost


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_a_random_network_equals_its_zeroed_twin_and_comes_back(first):
    lost = [check(seed) for seed in range(first, first + 10)]
    assert sum(share > 0.2 for share in lost) >= 7, "locking everything would be right, but of no use"
