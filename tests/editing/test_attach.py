import copy

import pytest
import torch

from tests.models import mlp, rows, train
from workbench import Workbench, WorkbenchError


def test_a_new_head_trains_and_the_rest_keep_their_state():
    wb = Workbench(mlp(), rows())
    optimizer = torch.optim.Adam(wb.model.parameters(), 0.01)
    wb.attach(optimizer)
    train(wb.model, rows(), optimizer)
    moment, old_head = optimizer.state[wb.model[0].weight]["exp_avg"].clone(), wb.model[4].weight
    wb.replace_head(2)
    assert torch.equal(optimizer.state[wb.model[0].weight]["exp_avg"], moment)
    assert old_head not in optimizer.state
    fresh = wb.model[4].weight.clone()
    train(wb.model, rows(), optimizer)
    assert not torch.equal(wb.model[4].weight, fresh)
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("make", [copy.deepcopy, torch.optim.swa_utils.AveragedModel])
def test_an_ema_copy_follows_pruning_a_new_head_and_undo(make):
    wb = Workbench(mlp(), rows())
    ema = make(wb.model)
    copied = getattr(ema, "module", ema)
    wb.attach(ema=ema)
    wb.prune(amount=0.5)
    wb.replace_head(2)
    assert torch.equal(copied(rows()), wb.model(rows()))
    wb.undo()
    wb.undo()
    assert torch.equal(copied(rows()), mlp()(rows()))


def test_an_optimizer_from_an_earlier_plan_takes_the_rates_with_the_groups():
    wb = Workbench(mlp())
    wb.set_rates(0.1, layer_decay=0.5)
    optimizer = torch.optim.SGD(wb.param_groups())
    wb.set_rates(matcher=lambda name: int(name[0] == "4"))
    wb.attach(optimizer)
    assert [group["lr"] for group in optimizer.param_groups if group["params"]] == [0.05, 0.05, 0.1, 0.1]


def test_new_layers_of_an_ema_copy_take_the_copys_own_precision():
    ema = mlp().requires_grad_(False)
    wb = Workbench(mlp().bfloat16(), rows().bfloat16())
    wb.attach(ema=ema)
    wb.replace_head(3)
    wb.add_lora("0", rank=2)
    assert {(parameter.dtype, parameter.requires_grad) for parameter in ema.parameters()} == {(torch.float32, False)}
    assert torch.equal(ema[4].weight, wb.model[4].weight.float())


def test_new_layers_of_an_ema_copy_stay_on_their_part_of_a_spread_model():
    model = mlp()
    model[4].to("meta")  # stands for a second device
    wb, ema = Workbench(model), copy.deepcopy(model)
    wb.attach(ema=ema)
    wb.replace_head(3)
    assert [parameter.device for parameter in ema.parameters()] == [each.device for each in model.parameters()]


def test_an_optimizer_with_no_rate_is_refused():
    model = mlp()
    with pytest.raises(WorkbenchError, match="no learning rate"):
        Workbench(model).attach(torch.optim.Optimizer(model.parameters(), {"lr": None}))


def test_lora_on_a_pruned_layer_is_trained():
    wb = Workbench(mlp(), rows())
    optimizer = torch.optim.AdamW(wb.model.parameters())
    wb.attach(optimizer)
    wb.prune(amount=0.5)
    wb.add_lora("0")
    train(wb.model, rows(), optimizer)
    assert wb.model[0].lora.B.any()
