"""data/changed-only-v1 is `edited().save(folder, changed_only=True)`. Every later release must read it."""

from pathlib import Path

import torch
from torch import nn

import workbench

TOKENS = torch.tensor([[0, 3, 4]])


def original():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 2), nn.Linear(2, 4, bias=False))
    model[2].weight = model[0].weight
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter))
    return model


def edited():
    wb = workbench.Workbench(original())
    wb.add_lora("1", rank=1, alpha=2, seed=0)
    wb.resize_embedding(5, train_new=True, seed=0)
    for values in (wb.model[0].weight.data[4], *(factor.data for factor in wb.model[1].lora.parameters())):
        values.fill_(1)
    return wb


def test_version_1_of_a_save_of_what_changed_is_read():
    model = workbench.restore(Path(__file__).parent / "data" / "changed-only-v1", original())
    assert model(TOKENS)[0, 2].tolist() == [10, 40, 70, 100, 15]
    assert torch.equal(model(TOKENS), edited().model(TOKENS))
    model(TOKENS).sum().backward()
    assert model[0].weight.grad.any(1).tolist() == [False] * 4 + [True]
