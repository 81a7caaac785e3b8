import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from workbench import Workbench, WorkbenchError
from workbench.training import MixedPrecision, WarmupCosine, gradient_norm, layer_gradient_norms, watching


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 40, math.inf])
def test_norms_equal_those_of_the_joined_gradients(p, make_net, loss_of):
    model = make_net()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    model.stem.requires_grad_(False)
    loss_of(model).backward()

    def joined(module):
        return torch.cat([each.grad.flatten() for each in module.parameters() if each.grad is not None]).double()

    assert gradient_norm(model, p) == pytest.approx(joined(model).norm(p).item(), rel=1e-5)
    by_layer = layer_gradient_norms(model, p)
    assert by_layer["head"] == pytest.approx(joined(model.head).norm(p).item(), rel=1e-5)
    assert "stem.0" not in by_layer


def test_norms_of_sparse_half_and_missing_gradients():
    table, half = nn.Embedding(5, 4, sparse=True), nn.Parameter(torch.ones(4, dtype=torch.float16))
    assert gradient_norm(table) == 0
    table(torch.tensor([1, 1])).sum().backward()
    half.grad = torch.full_like(half, 60000)
    assert (gradient_norm(table), gradient_norm(half)) == (4, 120000)
    half.grad[0] = math.nan
    assert math.isnan(gradient_norm([table.weight, half], math.inf))
    with pytest.raises(WorkbenchError, match="above 0"):
        gradient_norm(table, 0)


@pytest.mark.parametrize("with_closure", [False, True])
def test_samples_hold_what_each_step_used(with_closure, make_net, loss_of):
    model = make_net()
    wb = Workbench(model)
    wb.prune(amount=0.5)
    optimizer = optim.SGD(wb.param_groups(), momentum=0.9, nesterov=not with_closure, foreach=True)
    scheduler, expected = WarmupCosine(optimizer, 10), []

    def backward():
        optimizer.zero_grad()
        loss_of(model).backward()
        norm = nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()
        expected.append((0.5, optimizer.param_groups[0]["lr"], pytest.approx(norm)))

    with wb.watch(optimizer, every=2) as watcher:
        for _ in range(5):
            optimizer.step(backward) if with_closure else (backward(), optimizer.step())
            scheduler.step()
    optimizer.step()
    assert [sample.step for sample in watcher.samples] == [1, 3, 5]
    assert [(s.sparsity, s.rates["decay"], s.gradient_norm) for s in watcher.samples] == expected[::2]
    for quantity in ("gradient_norm", "rates", "sparsity"):
        assert list(wb.plot_watch(quantity).axes[0].lines[0].get_xdata()) == [1, 3, 5]
    assert len(wb.plot_watch("layer_norms").axes[0].patches) == 9


def test_watching_changes_nothing_and_ends_with_the_next_watch_or_on_closing(make_net, train):
    model, twin = make_net(), make_net()
    wb, optimizer = Workbench(model), optim.AdamW(model.parameters())
    with pytest.raises(WorkbenchError, match="attach"):
        wb.watch()
    wb.attach(optimizer)
    first, second = wb.watch(), wb.watch()
    train(model, optimizer, 3)
    train(twin, optim.AdamW(twin.parameters()), 3)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert (first.steps, second.steps, second.samples[0].step) == (0, 3, 1)
    wb.close()
    assert not optimizer._optimizer_step_pre_hooks


def test_a_long_run_is_thinned_out_evenly(monkeypatch):
    monkeypatch.setattr(watching, "MAX_SAMPLES", 20)
    layer = nn.Linear(1, 1)
    optimizer = optim.SGD(layer.parameters())
    watcher = Workbench(layer).watch(optimizer, every=1)
    for _ in range(500):
        optimizer.step()
    steps = torch.tensor([sample.step for sample in watcher.samples])
    assert (steps[0], steps[-1]) == (1, 500)
    assert len(steps) <= 20
    assert steps.diff().max() <= 100


def test_under_mixed_precision_it_sees_unscaled_gradients(make_net, loss_of):
    model = make_net()
    twin, optimizer = copy.deepcopy(model), optim.SGD(model.parameters())
    precision = MixedPrecision(model, optimizer, scaler=torch.amp.GradScaler("cpu", init_scale=512.0))
    watcher = Workbench(model).watch(optimizer)
    precision.backward(loss_of(model))
    assert precision.step()
    loss_of(twin).backward()
    assert watcher.samples[0].gradient_norm == pytest.approx(gradient_norm(twin), rel=0.01)
