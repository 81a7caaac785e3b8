import pytest
import torch
from torch import nn

from tests.surgery.models import build, run, state
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.widgets import RebuildPanel

TOOLS = RebuildPanel.tool.values


def opened(name, tool, picked=None, **form):
    wb = Workbench(*build(name))
    wb.selection = picked
    shown = Shown(RebuildPanel(wb, tool=tool))
    for trait, value in form.items():
        setattr(shown.panel, trait, value)
    return wb, shown


@pytest.mark.parametrize("with_inputs", [True, False])
@pytest.mark.parametrize(("name", "picks"), [("net", ["layer1", "pool", "fc.bias"]), ("gpt2", ["transformer.h"])])
def test_every_tool_draws_for_any_pick_and_changes_nothing(name, picks, with_inputs):
    model, inputs = build(name)
    wb, before = Workbench(model, inputs if with_inputs else None), state(model)
    shown = Shown(RebuildPanel(wb))
    for wb.selection in (None, *picks):
        for shown.panel.tool in TOOLS:
            assert shown.error is None
            assert shown.text
    assert state(model) == before


@pytest.mark.parametrize(
    ("name", "tool", "picked", "form", "button", "code"),
    [
        ("net", "insert", "layer2", {"adapter": "Conv2d"}, "Insert", "'Conv2d', after='layer2', in_channels=16, out_c"),
        ("net", "insert", "fc", {"side": "before", "adapter_options": "p = .3,"}, "Insert", "before='fc', p=0.3"),
        ("net", "duplicate", "layer1.0", {"times": 2}, "Duplicate", "wb.duplicate('layer1.0', times=2)"),
        ("gpt2", "lora", None, {"lora_rank": 2}, "Add LoRA", "wb.add_lora(rank=2, alpha=2"),
        ("net", "factorize", "fc", {"rank": 2}, "Factorize this layer", "wb.factorize('fc', rank=2)"),
        ("net", "factorize", "layer1", {}, "All 4, at this energy", "wb.factorize('layer1', energy=0."),
        ("net", "fold", "stem", {}, "Fold", "wb.fold_norms('stem')"),
        ("gpt2", "embedding", None, {"num_tokens": 502}, "Resize", "wb.resize_embedding(502"),
        ("gpt2", "embedding", "transformer.h", {"num_tokens": 502}, "Resize", "wb.resize_embedding(502, seed"),
        ("net", "rows", "fc", {"rows": " 0, 2 – 3,"}, "Freeze rows", "wb.freeze_rows('fc', [0, *range(2, 4)])"),
        ("net", "checkpoint", "stem", {"every": 2}, "Checkpoint", "wb.checkpoint_activations('stem', every=2)"),
    ],
)
def test_a_click_is_a_call(name, tool, picked, form, button, code):
    wb, shown = opened(name, tool, picked, **form)
    shown.click(button)
    assert shown.error is None
    assert code in wb.code().replace('"', "'")


@pytest.mark.parametrize(
    ("tool", "form", "button", "message"),
    [
        ("insert", {"adapter_options": "p=print('run')"}, "Insert", "plain values"),
        ("insert", {"adapter_options": "0.5"}, "Insert", "by name"),
        ("insert", {"adapter": "Linear", "adapter_options": "in_features=3, out_features=2"}, "Insert", "does not fit"),
        ("rows", {"rows": "first"}, "Freeze rows", "numbers and ranges"),
        ("rows", {"rows": "3-9"}, "Freeze rows", "no rows 3 to 9"),
    ],
)
def test_a_wrong_form_is_explained_in_the_panel(tool, form, button, message):
    wb, shown = opened("net", tool, "fc", **form)
    shown.click(button)
    assert message in shown.error
    assert not wb.can_undo


def test_activations_follow_the_pick_and_the_model():
    wb, shown = opened("net", "activations", "layer1.0")
    wb.selection = "stem"
    assert shown.facts["dead channels"] == "0 of 8"
    wb.model.stem[1].bias.data[:3] = -100
    wb.refresh()
    output = run(wb.model.stem, build("net")[1])
    assert shown.facts["dead channels"] == "3 of 8"
    assert sum(shown.blocks("histogram")[0]["counts"]) == output.count_nonzero()


def test_the_rank_slider_previews_what_the_edit_gives():
    wb, shown = opened("net", "factorize", "layer2.1.conv1", rank=4)
    weight = wb.model.layer2[1].conv1.weight.detach().flatten(1)
    promised = shown.facts
    shown.click("Factorize this layer")
    first, second = (layer.weight.flatten(1) for layer in wb.model.layer2[1].conv1)
    assert promised["weights, from 2.3 k"] == str(first.numel() + second.numel())
    assert promised["energy kept"] == f"{((second @ first).square().sum() / weight.square().sum()).item():.0%}"


def test_a_slow_spectrum_waits_for_a_click(monkeypatch):
    monkeypatch.setattr("workbench.widgets.panels.rebuild.weights._QUICK_SVD", 0)
    _, shown = opened("net", "factorize", "fc")
    assert not shown.blocks("lines")
    shown.click("Show the spectrum")
    assert len(shown.blocks("lines")[0]["series"][0]["y"]) == 5


def test_the_table_of_features_says_what_its_code_gives():
    wb, shown = opened("net", "features")
    exec(shown.blocks("code")[0]["text"], names := {"wb": wb})
    features = names["features"]
    listed = [(path, channels, stride) for path, _, channels, stride in shown.blocks("table")[0]["rows"]]
    assert listed == list(zip(features.paths, features.channels, features.strides, strict=True))


def test_a_model_is_assembled_by_clicks():
    wb, shown = opened("net", "assemble", "layer2.1")
    shown.click("Add picked layers")
    wb.selection = "stem"
    shown.click("Add picked layers")
    shown.act("raise_part", 1)
    assert "'layer2.1' rejects the output of 'stem'" in shown.text
    shown.panel.adapter = "ConvReg"
    shown.panel.adapter_options = shown.panel.adapter_options.replace("output_channels=8", "output_channels=16")
    shown.click("Add adapter")
    shown.click("Trains")
    assert [row[1] for row in shown.blocks("table")[0]["rows"]] == ["2×8×8×8", "2×16×8×8", "2×16×8×8"]
    exec(shown.blocks("code")[0]["text"], names := {"wb": wb})
    student = names["student"].model
    assert [name for name, _ in student.named_children()] == ["stem", "convreg", "layer2"]
    assert isinstance(student.convreg.conv, nn.Conv2d)
    assert (student.stem[0].weight.requires_grad, wb.model.stem[0].weight.requires_grad) == (False, True)
    assert torch.equal(student.stem[0].weight, wb.model.stem[0].weight)


def test_parts_have_no_shape_without_example_inputs():
    wb = Workbench(build("net")[0])
    wb.selection = "stem"
    shown = Shown(RebuildPanel(wb, tool="assemble"))
    shown.click("Add picked layers")
    assert shown.blocks("table")[0]["rows"][0][:2] == ["stem", ""]


def test_outliers_put_the_histogram_on_a_log_scale():
    inputs = torch.linspace(-1, 1, 100)[None]
    shown = Shown(RebuildPanel(wb := Workbench(nn.Sequential(nn.Identity()), inputs)))
    assert not shown.blocks("histogram")[0]["log"]
    wb.set_inputs(inputs.index_fill(1, torch.tensor(0), 1000))
    assert shown.blocks("histogram")[0]["log"]


def test_another_tool_drops_the_message_and_keeps_slow_results():
    wb, shown = opened("net", "fold", "stem")
    shown.click("Fold")
    assert shown.blocks("button")[0]["disabled"]
    shown.panel.tool = "activations"
    assert shown.message is None
    wb.model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran again."))
    for shown.panel.tool in ("factorize", "activations"):
        assert shown.error is None


def test_rows_of_a_whole_block_ask_for_a_smaller_pick():
    assert "Pick one layer" in opened("gpt2", "rows", "transformer.h.0")[1].text
