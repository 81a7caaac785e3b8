import pytest
import timm
import torch
from timm.optim import param_groups_layer_decay
from timm.scheduler import CosineLRScheduler

from tests.models import convnet, gpt2, mlp
from workbench import Workbench, WorkbenchError, surgery


def by_name(model, groups, value=lambda group: group["lr"]):
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    pairs = [(names[id(parameter)], value(group)) for group in groups for parameter in group["params"]]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def test_rates_and_weight_decay_equal_timms_scales():
    model = timm.create_model("vit_tiny_patch16_224", device="meta")
    ours = surgery.param_groups(model, 0.01, layer_decay=0.75, weight_decay=0.05, min_scale=0.1)
    theirs = param_groups_layer_decay(model, 0.05, model.no_weight_decay(), layer_decay=0.75, min_scale=0.1)
    assert by_name(model, ours) == pytest.approx(by_name(model, theirs, lambda group: 0.01 * group["lr_scale"]))
    decay = lambda group: group["weight_decay"]  # noqa: E731
    assert by_name(model, ours, decay) == by_name(model, theirs, decay)


@pytest.mark.parametrize("library", ["torch", "timm"])
def test_each_group_really_steps_at_its_rate(library):
    model = mlp().double()
    optimizer = torch.optim.AdamW(surgery.param_groups(model, 0.1, layer_decay=0.5))
    if library == "torch":
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    else:
        CosineLRScheduler(optimizer, t_initial=10).step(5)
    before = [layer.weight.clone() for layer in model[::2]]
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()  # Adam's first step is as long as its rate
    moved = [(old - layer.weight).mean().item() for old, layer in zip(before, model[::2], strict=True)]
    assert moved == pytest.approx([0.0125, 0.025, 0.05])


@pytest.mark.parametrize(
    ("switch", "name"), [("decay_biases", "fc.bias"), ("decay_norms", "stem.1.weight"), ("decay_listed", "fc.weight")]
)
def test_each_exemption_from_weight_decay_has_a_switch(switch, name):
    model = convnet()
    model.no_weight_decay = lambda: {"fc.weight"}
    decayed = [
        by_name(model, surgery.param_groups(model, weight_decay=0.1, **{switch: on}), lambda g: g["weight_decay"])[name]
        for on in (False, True)
    ]
    assert decayed == [0, 0.1]


def test_tied_and_frozen_parameters():
    wb = Workbench(gpt2())
    wb.set_rates(1e-3, layer_decay=0.5)
    before = by_name(wb.model, wb.param_groups(), lambda group: (group["name"], group["lr"]))
    assert before.keys() == dict(wb.model.named_parameters()).keys()
    wb.freeze("transformer.h.0")
    after = by_name(wb.model, wb.param_groups(), lambda group: (group["name"], group["lr"]))
    assert after == {name: value for name, value in before.items() if ".h.0." not in name}


def test_a_group_picked_by_hand_wins_until_it_is_dissolved():
    wb = Workbench(mlp())
    wb.group("0", name="first", lr=0.5)
    wb.set_rates(0.1, layer_decay=0.5)
    assert by_name(wb.model, wb.param_groups())["0.weight"] == wb.group_table().loc["first", "lr"] == 0.5
    wb.ungroup("first")
    assert by_name(wb.model, wb.param_groups())["0.weight"] == 0.025


def test_layer_decay_with_one_depth_says_that_it_does_nothing():
    assert "does nothing" in repr(Workbench(torch.nn.Linear(2, 2)).set_rates(layer_decay=0.5))


@pytest.mark.parametrize("options", [{"lr": -1}, {"lr": "fast"}, {"layer_decay": 0}, {"layer_decay": 75}])
def test_bad_rates(options):
    with pytest.raises(WorkbenchError, match=next(iter(options))):
        Workbench(mlp()).set_rates(**options)
