"""A workbench and its schedules as attributes of a module, as in Lightning."""

import copy

import pytest
import torch
from torch import nn

from workbench import Workbench
from workbench.training import GradualPruning

INPUTS = torch.linspace(-1, 1, 32).view(4, 8).sin()


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


@pytest.mark.parametrize("of_itself", [False, True])
def test_a_deep_copy_gets_a_workbench_on_its_own_layers(of_itself):
    module = nn.Sequential(network(0))
    module.wb = Workbench(module if of_itself else module[0], INPUTS)
    module.wb.set_rates(lr=0.25)
    twin = copy.deepcopy(copy.deepcopy(module))
    assert twin.wb.model is (twin if of_itself else twin[0])
    assert {group["lr"] for group in twin.wb.param_groups()} == {0.25}
    twin.wb.prune(amount=0.5)
    assert (twin[0][0].weight == 0).sum() == 64
    assert module[0][0].weight.all()


@pytest.mark.parametrize("weights_first", [False, True])
@pytest.mark.parametrize("initial", [0.0, 0.2])
def test_gradual_pruning_resumes_in_any_order_of_loading(weights_first, initial):
    def start(seed):
        model = network(seed)
        return model, GradualPruning(Workbench(model), amount=0.8, end=6, every=2, initial=initial)

    def train(model, schedule):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            (model(INPUTS) - 1).square().mean().backward()
            optimizer.step()
            schedule.step()

    unbroken, resumed = start(0), start(1)
    train(*unbroken)
    saved = [copy.deepcopy(part.state_dict()) for part in unbroken]
    for part, state in list(zip(resumed, saved, strict=True))[:: 1 if weights_first else -1]:
        part.load_state_dict(state)
    train(*unbroken)
    train(*resumed)
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)
