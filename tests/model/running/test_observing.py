import functools

import pytest
import torch
from torch import nn

from workbench import Workbench


class Table(nn.Module):
    """It fills a buffer at its first call and notes that in an attribute, as rotary embeddings do."""

    def __init__(self, how):
        super().__init__()
        self.how, self.is_filled, self.linear = how, False, nn.Linear(3, 3)
        if how != "added":
            self.register_buffer("table", torch.zeros(3))

    def forward(self, x):
        if not self.is_filled:
            self.is_filled = True
            self.table.fill_(2) if self.how == "in place" else self.register_buffer("table", torch.full((3,), 2.0))
        return self.linear(x) * self.table


@pytest.mark.parametrize("how", ["replaced", "in place", "added"])
def test_looking_leaves_a_cached_buffer_in_step_with_its_attributes(how):
    model, x = Table(how), torch.ones(1, 3)
    keys = list(model.state_dict())
    Workbench(model, x).layers()
    assert list(model.state_dict()) == keys
    assert torch.equal(model(x), 2 * model.linear(x))


def test_a_check_does_not_step_an_optimizer_that_runs_in_the_backward_pass():
    model, x = nn.Linear(3, 1, bias=False), torch.ones(1, 3)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.detach().clone()
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    assert Workbench(model, x).check() == []
    assert torch.equal(model.weight, before)
    model(x).sum().backward()
    assert torch.equal(model.weight, before - 1)


class Rescaling(nn.Linear):
    """It halves its weight at its first call in eval mode and notes that, as RWKV does."""

    is_rescaled = False

    def forward(self, x):
        if not self.training and not self.is_rescaled:
            self.weight.data /= 2
            self.is_rescaled = True
        return super().forward(x * (2 if self.is_rescaled else 1))


def test_a_model_that_rescales_its_own_weights_does_so_only_once():
    model, x = nn.Sequential(Rescaling(3, 3)), torch.ones(1, 3)
    expected, wb = model(x), Workbench(model, x)
    wb.layers()
    wb.calibrate([x])
    assert torch.equal(model.eval()(x), expected)


def test_a_metric_that_is_bound_to_the_model_runs_it_in_eval_mode_and_leaves_nothing_on_it():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(8, 3)
    seen = []

    def metric(_):
        seen.append(model.training)
        model.register_forward_hook(lambda *_: None)
        model.note = "set by the metric"
        return model.train()(x).sum()

    wb = Workbench(model.eval(), x)
    wb.set_metric(metric)
    wb.metric_history()
    assert seen
    assert not any(seen)
    assert not (model.training)
    assert not (model._forward_hooks)
    assert not (hasattr(model, "note"))
    assert not (model[1].running_mean.any())


class Tapped(nn.Module):
    """A hook hands a layer's output to the model through a dict that both hold."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.taps = nn.Linear(3, 4), nn.Linear(4, 2), {}
        self.first.register_forward_hook(functools.partial(self.note, self.taps))

    @staticmethod
    def note(taps, module, args, output):
        taps["first"] = output

    def forward(self, x):
        self.first(x)
        return self.second(self.taps.pop("first"))


def test_a_hook_still_reaches_a_container_that_it_shares_with_the_model():
    model, x = Tapped(), torch.ones(1, 3)
    Workbench(model, x).slim("first", 0.5)
    assert model.second.in_features == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_runs_in_eval_mode_and_keeps_its_mode_and_statistics():
    norm = torch.jit.script(nn.BatchNorm1d(3))
    model, x = nn.Sequential(nn.Linear(3, 3), norm, nn.Linear(3, 2)), torch.randn(8, 3) + 1
    wb = Workbench(model, x)
    wb.calibrate([x])
    wb.prune("2", 0.5, method="wanda")
    wb.check()
    assert norm.training
    assert not norm.running_mean.any()
