"""An optimizer that the user grouped: the workbench shows its values, and an edit changes only what it names."""

import pytest
import torch
from torch import nn

from tests.surgery.rates.test_by_hand import Net, settings
from workbench import Workbench


def values(model, groups):
    return {n: (g["lr"], g["weight_decay"], g.get("betas", (0.9, 0.999))) for n, g in settings(model, groups).items()}


@pytest.fixture
def run():
    wb = Workbench(Net(), torch.ones(2, 4))
    body = {"params": [*wb.model.stem.parameters(), *wb.model.blocks.parameters()], "lr": 1e-5, "betas": (0.5, 0.6)}
    head = {"params": wb.model.fc.parameters(), "weight_decay": 0.1}
    wb.attach(optimizer := torch.optim.AdamW([body, head], lr=1e-3))
    return wb, optimizer, values(wb.model, optimizer.param_groups)


def test_the_groups_and_their_code_have_the_optimizers_values(run):
    wb, _, start = run
    exec(wb.groups_code(), names := {"model": Net()})
    assert values(wb.model, wb.param_groups()) == values(names["model"], names["param_groups"]) == start


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda wb: wb.set_rates(eps=1e-6), lambda name, old: old),
        (lambda wb: wb.set_rates(betas=(0.1, 0.2)), lambda name, old: (*old[:2], (0.1, 0.2))),
        (lambda wb: wb.set_rates(weight_decay=0), lambda name, old: (old[0], 0, old[2])),
        (lambda wb: wb.set_rates(0.5), lambda name, old: (0.5, 0 if "bias" in name or "norm" in name else 0.1, old[2])),
        (lambda wb: wb.set_rates(0.5, target="stem"), lambda name, old: (0.5, *old[1:]) if "stem" in name else old),
        (lambda wb: wb.group("stem", lr=0.5), lambda name, old: (0.5, *old[1:]) if "stem" in name else old),
        (lambda wb: wb.scale_rates(2e-3), lambda name, old: (2 * old[0], *old[1:])),
    ],
)
def test_an_edit_changes_only_what_it_names(run, edit, expected):
    wb, optimizer, start = run
    edit(wb)
    wanted = {name: expected(name, old) for name, old in start.items()}
    assert values(wb.model, optimizer.param_groups) == values(wb.model, wb.param_groups()) == wanted
    wb.undo()
    assert values(wb.model, optimizer.param_groups) == start


def test_options_stay_with_their_parameters_under_rates_that_were_set_before():
    wb = Workbench(Net())
    wb.set_rates(0.1, layer_decay=0.5)
    rest = [each for name, each in wb.model.named_parameters() if "fc" not in name]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": wb.model.fc.parameters(), "betas": (0.5, 0.6)}])
    wb.attach(optimizer)
    now = values(wb.model, optimizer.param_groups)
    assert {name: each[0] for name, each in now.items() if each[2] == (0.5, 0.6)} == {"fc.weight": 0.1, "fc.bias": 0.1}


@pytest.mark.parametrize("is_planned", [True, False])
def test_scaling_reaches_a_group_from_outside_the_model(is_planned):
    wb = Workbench(Net())
    optimizer = torch.optim.SGD(wb.param_groups() if is_planned else wb.model.parameters(), lr=1e-3)
    wb.attach(optimizer)
    optimizer.add_param_group(outside := {"params": [nn.Parameter(torch.ones(1))], "lr": 0.1, "weight_decay": 0.3})
    wb.scale_rates(2e-3)
    assert (outside["lr"], outside["weight_decay"]) == pytest.approx((0.2, 0.3))
    wb.undo()
    assert outside["lr"] == pytest.approx(0.1)
