"""Each layer's update, against copies of the model from before and after a step."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from workbench import Workbench, WorkbenchError
from workbench.training import decouple_weight_decay, updates


def ratios(before, after):
    def joined(module):
        return torch.cat([each.detach().flatten() for each in module.parameters(recurse=False)]).double()

    pairs = zip(before.named_modules(), after.modules(), strict=True)
    layers = {path: (joined(old), joined(new)) for (path, old), new in pairs if old._parameters}
    return {path: ((new - old).norm() / old.norm()).item() for path, (old, new) in layers.items()}


def decoupled(parameters):
    decouple_weight_decay(optimizer := optim.SGD(parameters, 0.1, weight_decay=1.0))
    return [optimizer]


def split(parameters):
    matrices = [each for each in parameters if each.ndim == 2]
    return [optim.Muon(matrices, 0.02), optim.AdamW([each for each in parameters if each.ndim < 2], 0.01)]


@pytest.mark.parametrize("make", [lambda p: [optim.AdamW(p, 0.01, fused=True)], decoupled, split])
def test_the_ratio_is_of_the_real_update_with_decay_and_masks(make, make_net, loss_of):
    wb = Workbench(model := make_net())
    optimizers = make(list(model.parameters()))
    watcher = wb.watch(optimizers, every=1)
    wb.prune("blocks", amount=0.75)
    for step in range(1, 4):
        model.zero_grad()
        loss_of(model, step).backward()
        before, norm = copy.deepcopy(model), nn.utils.get_total_norm([each.grad for each in model.parameters()])
        for optimizer in optimizers:
            optimizer.step()
        assert watcher.steps == len(watcher.samples) == step
        assert watcher.samples[-1].update_ratios == pytest.approx(ratios(before, model), rel=1e-4)
        assert watcher.samples[-1].gradient_norm == pytest.approx(norm.item())
    assert list(wb.layer_updates().index) == list(ratios(model, model))
    if make is split:
        assert watcher.samples[0].rates == {"Muon: group 0": 0.02, "AdamW: group 0": 0.01}


def test_past_the_budget_a_sample_of_the_elements_comes_close(monkeypatch):
    monkeypatch.setattr(updates, "COPY_BUDGET", 1 << 16)
    model = nn.Embedding(2048, 128)  # few rows move, and a stride of 16 would see only some columns
    before, optimizer = copy.deepcopy(model), optim.SGD(model.parameters())
    watcher = Workbench(model).watch(optimizer)
    (model(torch.arange(0, 2048, 32)) * torch.arange(128) % 16).square().sum().backward()
    optimizer.step()
    assert watcher.samples[0].update_ratios == pytest.approx(ratios(before, model), rel=0.1)


def statuses(wb, optimizer, train):
    with wb.watch(optimizer, every=1):
        train(wb.model, optimizer, 4)
    table = wb.layer_updates()
    return table[table.status != ""]


def test_healthy_training_has_no_status_even_for_adapters_that_start_at_zero(make_net, train):
    wb = Workbench(make_net())
    assert statuses(wb, optim.AdamW(wb.model.parameters(), 1e-5), train).empty
    wb.add_lora("blocks", rank=2)
    assert statuses(wb, optim.AdamW(wb.param_groups(), 1e-3), train).empty


def test_stalled_and_exploding_layers_are_named_with_the_reason(make_net, train):
    wb = Workbench(model := make_net())
    model.head.unused = nn.Linear(2, 2)
    rates = {"stem.1": 1e-10, "blocks.0.down": 0.5}
    layers = {path: [*layer.parameters(recurse=False)] for path, layer in model.named_modules() if path != "stem.0"}
    optimizer = optim.AdamW([{"params": each, "lr": rates.get(path, 1e-3)} for path, each in layers.items() if each])
    for parameter in model.blocks[1].norm.parameters():
        parameter.register_hook(lambda gradient: gradient * 1e-14)
    model.blocks[1].up.weight.register_hook(lambda gradient: gradient * 1e8)
    assert statuses(wb, optimizer, train)[["status", "reason"]].T.to_dict("list") == {
        "stem.0": ["stalled", "no watched optimizer has it"],
        "stem.1": ["stalled", "a step changes it by under a millionth"],
        "blocks.0.down": ["exploding", "a step changes it by over a tenth"],
        "blocks.1.up": ["exploding", "its gradient is over 1,000 times its weights"],
        "blocks.1.norm": ["stalled", "its gradient has vanished"],
        "head.unused": ["stalled", "it gets no gradient"],
    }
    assert math.isnan(wb.layer_updates().update_ratio["stem.0"])
    wb.remove("blocks.0")  # the next block takes its name
    with pytest.raises(WorkbenchError, match="No step of this model"):
        wb.layer_updates()


def test_a_trial_gives_the_figures_of_real_steps_and_changes_nothing(make_net, loss_of, train):
    wb = Workbench(model := make_net())
    wb.attach(optimizer := optim.AdamW(model.parameters(), 0.01))
    train(model, optimizer, 2)
    watcher = wb.watch(every=1)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()))
    tried = wb.layer_updates(range(3), loss=loss_of, steps=3)
    assert_close((model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()), saved, rtol=0, atol=0)
    assert watcher.steps == 0
    train(model, optimizer, 3)
    assert tried.equals(wb.layer_updates())


def test_a_trial_names_the_layer_that_blows_up_and_refuses_a_loss_that_starts_as_nan(make_net, loss_of):
    wb = Workbench(model := make_net())
    wb.group("head", name="head", lr=1e37)
    saved = copy.deepcopy(model.state_dict())
    assert list(wb.layer_updates(range(2), loss=loss_of).query("status == 'exploding'").index) == ["head"]
    with pytest.raises(WorkbenchError, match="NaN on the first batch"):
        wb.layer_updates(range(2), loss=lambda model, batch: loss_of(model) * math.nan)
    assert_close(model.state_dict(), saved, rtol=0, atol=0)


def test_a_first_step_at_a_rate_of_zero_does_not_hide_the_next_ones_update(make_net, loss_of):
    wb = Workbench(model := make_net())
    wb.watch(optimizer := optim.SGD(model.parameters()), every=1)
    for step, lr in enumerate([0.0, 0.1]):
        optimizer.param_groups[0]["lr"] = lr
        model.zero_grad()
        loss_of(model, step).backward()
        before = copy.deepcopy(model)
        optimizer.step()
    assert wb.layer_updates()["update_ratio"].to_dict() == pytest.approx(ratios(before, model), rel=1e-4)
