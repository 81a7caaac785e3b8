from collections import OrderedDict

import pytest
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.norm(self.up(x)).relu())


@pytest.fixture
def make_net():
    def make():
        torch.manual_seed(0)
        stem = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))
        return nn.Sequential(OrderedDict(stem=stem, blocks=nn.Sequential(Block(), Block()), head=nn.Linear(8, 3)))

    return make


@pytest.fixture
def loss_of():
    def loss(model, step=0):
        generator = torch.Generator().manual_seed(step)
        inputs = torch.randn(16, 6, generator=generator)
        return nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1))

    return loss


@pytest.fixture
def train(loss_of):
    def run(model, optimizer, steps=1, *schedules, first=0):
        for step in range(first, first + steps):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
            for schedule in schedules:
                schedule.step()

    return run
