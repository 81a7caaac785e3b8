"""The range test gives the losses of a plain loop, and leaves nothing changed."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests.models import convnet, images, mlp, rows, snapshot, train
from workbench import Workbench, WorkbenchError
from workbench.training.rate_finder.curve import RateCurve, has_diverged

LABELS = torch.arange(4)
SHORT = {"start": 1e-4, "end": 0.3, "steps": 20}


def loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def data():
    return [(rows()[:4], LABELS), (rows()[2:] * 2, LABELS.flip(0))]


def rates_of(*optimizers):
    return [group["lr"] for each in optimizers for group in each.param_groups]


def built(wb, kind):
    if kind == "two":
        wb.set_rates(0.05, target="kind:hidden_matrix")
        hidden, rest = wb.param_groups("kind:hidden_matrix"), wb.param_groups(exclude="kind:hidden_matrix")
        return [torch.optim.Muon(hidden, momentum=0.5), torch.optim.RMSprop(rest)]
    if kind == "own":
        groups = [{"params": wb.model[:4].parameters(), "lr": 1e-3}, {"params": wb.model[4].parameters()}]
        return [torch.optim.SGD(groups, lr=0.01, momentum=0.8, nesterov=True)]
    wb.set_rates(0.01, layer_decay=0.5, weight_decay=0.1)
    wb.group("0.bias", name="typed", lr=0.03)
    return [torch.optim.AdamW(wb.param_groups())]


@pytest.mark.parametrize("kind", ["unattached", "own", "two"])
def test_the_losses_are_those_of_a_plain_loop_with_the_same_ratios(kind):
    wb, twin = Workbench(mlp()), Workbench(mlp())
    for each in (wb, twin):
        each.prune("2", amount=0.5)
        each.freeze("2.bias")
    optimizers, plain = built(wb, kind), built(twin, kind)
    if kind != "unattached":
        wb.attach(optimizers, scheduler=[torch.optim.lr_scheduler.LinearLR(each, 0.1) for each in optimizers])
    found = wb.find_rate(iter(data()), loss=loss, **SHORT)

    groups, expected = [group for each in plain for group in each.param_groups], []
    ratios = [rate / (1e-3 if kind == "two" else 0.01) for rate in rates_of(*plain)]
    for step, rate in enumerate(found.curve["lr"]):
        for group, ratio in zip(groups, ratios, strict=True):
            group["lr"] = rate * ratio
        twin.model.zero_grad()
        expected.append(loss(twin.model, data()[step % 2]))
        expected[-1].backward()
        for each in plain:
            each.step()
    assert len(expected) > 12
    assert found.curve["loss"].tolist() == pytest.approx([each.item() for each in expected], rel=1e-4)


def test_the_suggestion_for_a_parabola_is_stable_and_the_run_stops_past_the_limit():
    """Gradient descent on 50 w² is fastest at 0.01, and diverges above 0.02."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    wb = Workbench(model)
    wb.attach(torch.optim.SGD(model.parameters()))
    found = wb.find_rate([None], loss=lambda model, _: 50 * model.weight.square().sum() - 7)
    assert 1e-3 < found.suggestion < 0.02 < found.rates[-1] < 0.2
    assert "diverged" in repr(found)
    assert found.plot().axes[0].lines[-1].get_xdata() == [found.suggestion]


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ZeroDivisionError])
def test_everything_is_as_it_was_afterwards(failure):
    model, temperature = convnet(), nn.Parameter(torch.ones(()))
    wb = Workbench(model, images())
    wb.prune("blocks", amount=0.5)
    wb.freeze("stem")
    optimizer = torch.optim.AdamW([*wb.param_groups(), {"params": [temperature]}])
    scheduler, ema = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10), copy.deepcopy(model)
    wb.attach(optimizer, scheduler=scheduler, ema=ema)
    train(model, images(), optimizer)
    model.eval()
    watcher, generator = wb.watch(), torch.Generator().manual_seed(0)
    loader = DataLoader(TensorDataset(images(), LABELS), 2, shuffle=True, generator=generator)

    def state():
        tensors = optimizer.state_dict()["state"], [each.grad for each in model.parameters()], temperature.detach()
        plain = snapshot(model), snapshot(ema), scheduler.state_dict(), optimizer.state_dict()["param_groups"]
        states = random.getstate(), np.random.get_state()[1].tolist(), wb.code(), watcher.steps, temperature.grad
        modes = model.stem[1].train.asked_to_train
        return copy.deepcopy(((*tensors, torch.get_rng_state(), generator.get_state()), (*plain, *states, modes)))

    calls = []

    def noisy(model, batch):
        calls.append((model.drop.training, model.blocks[0].bn.training, model.stem[1].training))
        model.stem[0].weight.data.mul_(1 + random.random() * np.random.rand() / 100)  # as a codebook does
        if failure and len(calls) == 15:
            raise failure
        return loss(model, batch) * temperature

    before = state()
    if failure:
        with pytest.raises(failure):
            wb.find_rate(loader, loss=noisy, **SHORT)
    else:
        wb.find_rate(loader, loss=noisy, **SHORT)
    tensors, plain = state()
    assert set(calls) == {(True, True, False)}
    assert plain == before[1]
    for now, then in zip(tensors[1], before[0][1], strict=True):
        assert (now is None and then is None) or torch.equal(now, then)
    torch.testing.assert_close((tensors[0], tensors[2:]), (before[0][0], before[0][2:]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda model, batch: loss(model, batch) * math.nan}, "NaN on the first batch"),
        ({"batches": [*data(), (rows()[:4] * math.nan, LABELS)]}, "NaN on batch 3"),
        ({"loss": lambda model, batch: model(batch[0])}, r"one of shape \[4, 4\]"),
        ({"loss": lambda model, batch: loss(model, batch).detach()}, "no gradient"),
        ({"loss": "mse"}, "must be a function"),
        ({"batches": []}, "is empty"),
        ({"batches": rows()}, "list or a DataLoader"),
        ({"start": 1, "end": 0.1}, "must rise"),
    ],
)
def test_bad_input_is_named(options, message):
    wb = Workbench(mlp())
    before = snapshot(wb.model)
    with pytest.raises(WorkbenchError, match=message):
        wb.find_rate(**{"batches": data(), "loss": loss, **options})
    assert snapshot(wb.model) == before


def test_a_loss_that_only_wavers_gives_no_suggestion():
    losses = [2 + 0.1 * (-1) ** step for step in range(100)]
    assert not any(has_diverged(losses[:count]) for count in range(1, 101))
    assert RateCurve(np.geomspace(1e-7, 10, 100).tolist(), losses, False, "SGD").suggestion is None


@pytest.mark.parametrize("kind", ["planned", "own", "two"])
def test_scaling_keeps_every_ratio_under_a_scheduler_and_can_be_undone(kind):
    wb = Workbench(mlp())
    optimizers = built(wb, kind)
    optimizers[0].param_groups[0]["lr"] *= 0.7
    wb.attach(optimizers, scheduler=[torch.optim.lr_scheduler.LinearLR(each, 0.5) for each in optimizers])
    before = rates_of(*optimizers)
    wb.scale_rates(3e-3 if kind == "two" else 0.03)
    wb.replace_head(3)
    assert rates_of(*optimizers) == pytest.approx([3 * rate for rate in before])
    wb.undo(), wb.undo()
    assert rates_of(*optimizers) == pytest.approx(before, rel=1e-12)


def test_a_scaled_optimizer_with_groups_of_its_own_stays_scaled_after_resuming():
    wb, again = Workbench(mlp()), Workbench(mlp())
    [first], [second] = built(wb, "own"), built(again, "own")
    wb.attach(first), again.attach(second)
    wb.scale_rates(0.05)
    second.load_state_dict(first.state_dict())
    again.freeze("0.bias")
    assert rates_of(second) == pytest.approx([5e-3, 0.05])


@pytest.mark.parametrize("criterion", [nn.MSELoss(), nn.functional.mse_loss])
def test_a_criterion_in_the_place_of_the_loss_is_explained(criterion):
    with pytest.raises(WorkbenchError, match="not outputs and labels"):
        Workbench(nn.Linear(2, 2)).find_rate([(torch.ones(2), torch.ones(2))], loss=criterion)
