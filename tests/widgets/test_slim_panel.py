import copy

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

from tests.analysis.channels import oracle
from tests.surgery.slimming.test_uniform import llama
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.base.formatting import short_number
from workbench.views import channel_map
from workbench.widgets import LayerTree, Screen, SlimPanel


@pytest.fixture
def wb():
    torch.manual_seed(0)
    model = ResNet(BasicBlock, [2, 1, 1, 1], num_classes=10).eval()
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 10)
    return Workbench(model, torch.randn(2, 3, 32, 32))


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2)]
    return Workbench(nn.Sequential(nn.Linear(8, 32), *layers, nn.Linear(32, 3)).eval(), torch.randn(2, 5, 8))


def figures(shown):
    return [value.partition(" (")[0] for _, value in shown.blocks("facts")[0]["items"]]


def shown_tree(wb):
    tree = LayerTree(wb)
    tree._received(tree, {"type": "shown"}, [])
    return tree


@pytest.mark.parametrize("form", [{}, {"scope": "global"}, {"multiple_of": 16, "amount": 0.4}])
def test_the_preview_is_what_apply_leaves(wb, form):
    shown = Shown(SlimPanel(wb, **form))
    parameters, multiply_adds, _ = figures(shown)
    [widths] = shown.blocks("bars")
    shown.click("Apply")
    assert shown.error is None
    assert parameters == short_number(oracle.size(wb.model))
    assert multiply_adds == short_number(wb._editor.context.trace().multiply_adds[""])
    for name, text in zip(widths["labels"], widths["texts"], strict=True):
        assert text.endswith(f"→ {wb.model.get_submodule(name).out_channels}")
    assert shown.panel._message["notes"][0].startswith("Latency")
    assert "wb.slim(amount=" in wb.code()


def test_the_slider_previews_with_no_help_from_python(wb):
    shown = Shown(SlimPanel(wb))
    drawing, before = shown.panel._drawing, figures(shown)
    shown.panel.amount = 0.75
    assert shown.panel._drawing is drawing
    assert figures(shown)[0] == short_number(wb.slim(amount=0.75, dry_run=True).parameters[1]) != before[0]


def test_scores_are_drawn_in_order_with_the_weakest_marked(wb):
    block = wb.model.layer1[0]
    wb.selection = "layer1.0.conv1"
    [chart] = Shown(SlimPanel(wb)).blocks("histogram")
    parts = block.conv1.weight, block.bn1.weight[:, None], block.bn1.bias[:, None], block.conv2.weight.transpose(0, 1)
    norms = torch.cat([part.detach().flatten(1) for part in parts], 1).norm(dim=1).sort().values
    assert chart["counts"] == pytest.approx((norms / norms.max()).tolist(), abs=1e-3)
    assert chart["marked"] == chart["counts"][:16] + [0] * 48


def test_measuring_latency_leaves_the_model_and_the_history_alone(encoder):
    shown, before = Shown(SlimPanel(encoder)), oracle.state(encoder.model)
    shown.click("Measure latency")
    assert figures(shown)[2].endswith(" ms")
    assert figures(shown)[2] in shown.message
    assert oracle.state(encoder.model) == before
    assert not len(encoder.recipe)
    shown.panel.amount = 0.5
    assert figures(shown)[2] == "–"


def test_picking_a_layer_highlights_what_shares_its_channels(wb):
    tree = shown_tree(wb)
    wb.selection = "layer1.0.conv1"
    assert tree.highlighted == ["layer1.0.conv1", "layer1.0.bn1", "layer1.0.conv2"]
    tree.selected = ["layer2.0.conv2"]
    assert set(tree.highlighted) == {f"layer2.0.{n}" for n in ("conv2", "bn2", "downsample.0", "downsample.1")} | {"fc"}
    wb.selection = "fc"  # it makes only the output, so this shows what feeds it
    assert "layer2.0.conv2" in tree.highlighted
    wb.selection = None
    assert tree.highlighted == []


def test_the_highlight_outlasts_a_change_of_tab_but_an_edit_traces_nothing(wb, monkeypatch):
    screen = Screen(wb)
    screen.tree._received(screen.tree, {"type": "shown"}, [])
    wb.selection = "layer1.0.conv1"
    screen.tab = "Freeze"
    assert "layer1.0.bn1" in screen.tree.highlighted
    monkeypatch.setattr(channel_map, "analyze", lambda *_, **__: pytest.fail("The channels were traced again."))
    wb.replace_head(2)
    assert screen.tree.highlighted == []


def test_a_width_that_crosses_a_norm_is_offered_only_as_inexact(encoder):
    encoder.selection = "0"
    shown = Shown(SlimPanel(encoder))
    assert "crosses a LayerNorm" in shown.text
    assert next(button for button in shown.blocks("button") if button["label"] == "Apply")["disabled"]
    shown.panel.inexact = True
    shown.click("Apply")
    assert encoder.model[0].out_features == 24


def test_blocks_are_removed_and_a_refusal_appears_in_the_panel(wb):
    shown, second = Shown(SlimPanel(wb)), wb.model.layer1[1]
    wb.selection = "layer2"
    before = oracle.state(wb.model)
    shown.click("Remove blocks")
    assert "another shape" in shown.error
    assert oracle.state(wb.model) == before
    wb.selection = "layer1.0"
    shown.click("Remove blocks")
    assert list(wb.model.layer1) == [second]
    assert not wb.selection


def test_repair_is_offered_once_there_is_calibration_data(encoder):
    shown = Shown(SlimPanel(encoder))
    assert "repair" not in [box["trait"] for box in shown.blocks("checkbox")]
    encoder.calibrate([torch.randn(8, 5, 8) for _ in range(4)])
    assert "repair" in [box["trait"] for box in shown.blocks("checkbox")]
    shown.click("Apply")
    assert "refitted" in shown.message


def test_a_large_model_is_traced_only_on_request(wb, monkeypatch):
    monkeypatch.setattr(channel_map, "_QUICK_PARAMETERS", 1000)
    tree, shown = shown_tree(wb), Shown(SlimPanel(wb))
    wb.selection = "conv1"
    assert not tree.highlighted
    assert not shown.blocks("facts")
    shown.click("Find channel groups")
    assert "bn1" in tree.highlighted
    assert shown.blocks("facts")


def test_a_model_without_inputs_or_without_weights_is_explained(wb):
    assert "set_inputs" in Shown(SlimPanel(Workbench(wb.model))).text
    shown = Shown(SlimPanel(Workbench(copy.deepcopy(wb.model).to("meta"), torch.zeros(1, 3, 32, 32))))
    shown.click("Measure latency")
    assert "meta device" in shown.error
    shown.click("Apply")
    assert shown.message.startswith("Removed")


def test_a_small_saving_is_not_shown_as_none():
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2), nn.Linear(2, 400))
    wb = Workbench(model, torch.randn(2, 2))
    wb.selection = "0"
    shown = Shown(SlimPanel(wb))
    assert "(−0.41%)" in shown.blocks("facts")[0]["items"][0][1]
    shown.click("Apply")
    assert "(−0.41%)" in shown.message


def test_the_preview_keeps_to_the_widths_that_the_config_holds():
    wb = llama()
    shown = Shown(SlimPanel(wb, amount=0.2, uniform=True))
    assert "Only widths that the config holds" in [box["label"] for box in shown.blocks("checkbox")]
    parameters, [widths] = figures(shown)[0], shown.blocks("bars")
    assert set(widths["texts"]) == {"6 → 4", "64 → 51"}  # five heads would not divide the width
    shown.click("Apply")
    assert (wb.model.config.num_attention_heads, short_number(wb.model.num_parameters())) == (4, parameters)
    wb.slim("model.layers.0.mlp", 0.5)
    shown = Shown(SlimPanel(wb, uniform=True))
    assert "Undo that edit" in shown.text
    assert "Only widths that the config holds" in [box["label"] for box in shown.blocks("checkbox")]
