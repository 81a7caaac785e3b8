"""data/changed-only-v1 is `edited().save(folder, changed_only=True)`. Every later release must read it."""

import copy
from pathlib import Path

import pytest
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


@pytest.mark.parametrize("sign", ["gradients", "many writes", "the optimizer"])
def test_training_from_before_the_workbench_is_saved(sign, tmp_path):
    torch.manual_seed(0)
    layers = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2)
    pretrained = nn.Sequential(*layers)
    model = copy.deepcopy(pretrained)
    optimizer = torch.optim.AdamW(model.parameters(), fused=sign != "many writes")
    for _ in range(20 if sign == "many writes" else 1):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().sum().backward()
        optimizer.step()
    if sign != "gradients":
        optimizer.zero_grad()
    if sign != "the optimizer":
        optimizer.state.clear()
    workbench.Workbench(model).save(tmp_path, changed_only=True)
    assert "0.weight" not in workbench.open_checkpoint(tmp_path / "model.safetensors")
    torch.testing.assert_close(workbench.restore(tmp_path, pretrained).state_dict(), model.state_dict(), rtol=0, atol=0)
