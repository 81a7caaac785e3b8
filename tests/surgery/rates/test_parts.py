"""Rules for one part of a model."""

import pytest
import timm
import torch
import transformers
from timm.optim import param_groups_layer_decay
from torch import nn

from tests.surgery.rates.test_by_hand import Block, Net, settings, table
from workbench import Workbench


def rates(wb):
    return {name: each["lr"] for name, each in table(wb).items()}


def test_a_timm_backbone_gets_timms_scales_beside_a_frozen_part_and_a_head():
    backbone = timm.create_model("vit_tiny_patch16_224", depth=4, num_classes=0, device="meta")
    wb = Workbench(nn.ModuleDict({"backbone": backbone, "text": nn.Linear(2, 2), "head": nn.Linear(192, 2)}))
    wb.freeze("text")
    wb.set_rates(1e-5, layer_decay=0.8, target="backbone")
    wb.set_rates(1e-3, weight_decay=0.05)
    theirs = settings(wb.model, param_groups_layer_decay(backbone, 0.05, backbone.no_weight_decay(), layer_decay=0.8))
    expected = {name: 1e-5 * each["lr_scale"] for name, each in theirs.items()}
    assert rates(wb) == pytest.approx(expected | {"head.weight": 1e-3, "head.bias": 1e-3})
    assert all(table(wb)[name]["weight_decay"] == each["weight_decay"] for name, each in theirs.items())


@pytest.mark.parametrize("part", ["bert.encoder", "bert.encoder.layer", "bert.encoder.layer.*"])
def test_the_last_block_of_a_part_trains_at_its_rate(part):
    with torch.device("meta"):
        wb = Workbench(transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=3)))
    wb.set_rates(0.1, layer_decay=0.9)
    before = rates(wb)
    wb.set_rates(1.0, layer_decay=0.5, target=part)
    inside = {name: 0.5 ** (2 - int(name.split(".")[3])) for name in before if ".layer." in name}
    assert rates(wb) == before | inside


def test_a_smaller_part_keeps_its_rule_and_a_part_keeps_what_is_left_out():
    wb = Workbench(Net())
    wb.set_rates(0.5, target="blocks.3")
    wb.set_rates(0.1, target="blocks", eps=1e-3)
    wb.set_rates(weight_decay=0.2, target=wb.model.blocks)
    found = table(wb)
    assert found["blocks.3.up.weight"] == {"name": "blocks.3.decay", "lr": 0.5, "weight_decay": 0.2, "eps": 1e-3}
    assert found["blocks.0.up.bias"] == {"name": "blocks.no_decay", "lr": 0.1, "weight_decay": 0, "eps": 1e-3}
    wb.ungroup("blocks.3")
    assert rates(wb)["blocks.3.up.weight"] == 0.1


def test_a_parts_weight_decay_changes_no_rate():
    wb = Workbench(Net())
    wb.set_rates(0.1, layer_decay=0.5)
    before = rates(wb)
    wb.set_rates(weight_decay=0.3, target="blocks.1")
    assert rates(wb) == before


def test_a_part_follows_its_layers_and_takes_new_ones_that_match():
    wb = Workbench(Net(), torch.ones(2, 4))
    wb.set_rates(0.5, target="blocks.2")
    wb.set_rates(0.25, target="kind:norm")
    wb.remove("blocks.0")
    wb.insert(nn.LayerNorm(8), after="stem")
    assert {name.split(".")[1] for name, lr in rates(wb).items() if lr == 0.5} == {"1"}
    norms = [each for module in wb.model.modules() if isinstance(module, nn.LayerNorm) for each in module.parameters()]
    assert sum(lr == 0.25 for lr in rates(wb).values()) == len(norms) == 8
    wb.replace("blocks.2", Block())  # it has the name that the part once had
    assert rates(wb)["blocks.2.up.weight"] == 1e-3
