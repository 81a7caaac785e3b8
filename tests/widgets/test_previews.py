"""What a tool shows before the click is what the click does, or is marked as out of date."""

import pytest
import torch
from torch import nn

from tests.calibrated_models import calibrated, cnn, residual
from tests.widgets.fake_browser import Shown
from workbench import Workbench, widgets
from workbench.base.errors import quoted
from workbench.base.formatting import percent, short_number
from workbench.widgets.navigation import tool_groups


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def button(shown, label):
    return next(each for each in shown.blocks("button") if each["label"] == label)


def zeros(wb, bars):
    return [float((wb.model.get_submodule(name).weight == 0).double().mean()) for name in bars["labels"]]


@pytest.mark.parametrize(
    "form",
    [
        {"scope": "global", "amount": 0.333},
        {"pattern": "2:4"},
        {"pattern": "4x4", "scope": "global"},
        {"method": "wanda", "amount": 0.3},
        {"method": "sparsegpt", "scope": "global"},
    ],
    ids=str,
)
def test_a_dry_run_of_prune_counts_the_zeros_that_apply_leaves(form):
    wb = calibrated(*cnn())
    shown = Shown(widgets.PrunePanel(wb, **form))
    if "method" in form:  # by magnitude, it is made unasked
        shown.click("Dry run")
    [bars] = shown.blocks("bars")
    assert "dry run" in bars["label"]
    assert not len(wb.recipe)
    shown.click("Apply")
    assert bars["after"] == pytest.approx(zeros(wb, bars))
    assert ("dry run" in shown.blocks("bars")[0]["label"]) == ("method" not in form)


@pytest.mark.parametrize("form", [{"scope": "global"}, {"scope": "layer"}, {"method": "random"}], ids=str)
def test_a_resting_prune_slider_is_exact_where_histograms_cannot_be(form):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    for layer in model:
        nn.init.constant_(layer.weight, 0.5)
    wb = Workbench(model)
    shown = Shown(widgets.PrunePanel(wb, **form))
    shown.panel.amount = 0.4
    [bars], [histogram] = shown.blocks("bars"), shown.blocks("histogram")
    assert button(shown, "Release masks")["disabled"]
    shown.click("Apply")
    assert bars["after"] == pytest.approx(zeros(wb, bars))
    assert f": {round(9 * sum(zeros(wb, bars)))} more weights" in histogram["label"]
    assert button(shown, "Adopt zeros")["disabled"]


def test_a_pattern_that_fits_nothing_is_refused_before_the_click():
    shown = Shown(widgets.PrunePanel(Workbench(nn.Sequential(nn.Linear(3, 3))), pattern="2:4"))
    assert "2:4" in shown.text
    assert button(shown, "Apply")["disabled"]


def test_a_calibrated_prune_shows_no_guess():
    shown = Shown(widgets.PrunePanel(calibrated(*cnn()), method="wanda"))
    assert shown.blocks("bars")[0]["after"] is None


def test_weights_names_the_tensor_with_a_nan_and_opens_on_it():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight.data[0, 0] = torch.nan
    shown = Shown(widgets.WeightsPanel(Workbench(model)))
    assert "1 NaN in '1.weight'." in shown.text
    assert shown.panel.tensor == "1.weight"


def test_a_dry_run_of_prune_is_shown_only_for_its_amount_and_form(monkeypatch):
    monkeypatch.setattr("workbench.widgets.panels.prune._QUICK_WEIGHTS", 0)
    shown = Shown(widgets.PrunePanel(calibrated(*cnn())))
    shown.click("Dry run")
    for trait, other, back in [("amount", 0.6, 0.5), ("scope", "global", "layer")]:
        setattr(shown.panel, trait, other)
        assert "estimate" in shown.blocks("bars")[0]["label"]
        setattr(shown.panel, trait, back)
        assert "dry run" in shown.blocks("bars")[0]["label"]


@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize("form", [{"amount": 0.5}, {"amount": 0.33, "multiple_of": 8}, {"repair": False}], ids=str)
def test_a_calibrated_global_slim_is_previewed_as_it_is_cut(form, quick, monkeypatch):
    monkeypatch.setattr("workbench.widgets.panels.slim._QUICK_COST", 1e12 * quick)
    wb = calibrated(*cnn())
    shown = Shown(widgets.SlimPanel(wb, scope="global", **form))
    if not quick and form.get("repair", True):
        assert not shown.blocks("facts") + shown.blocks("bars")
        shown.click("Rank units")
    parameters, [widths] = shown.blocks("facts")[0]["items"][0][1], shown.blocks("bars")
    shown.click("Apply")
    assert parameters.startswith(f"{short_number(size(wb.model))} (")
    for name, text in zip(widths["labels"], widths["texts"], strict=True):
        assert text.endswith(f"→ {len(wb.model.get_submodule(name).weight)}")


def test_replace_names_every_layer_that_a_library_ties_to_the_classes():
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    wb = Workbench(BertForSequenceClassification(config))
    text = Shown(widgets.ReplacePanel(wb)).text
    assert f"Replaces {quoted(wb.replace_head(10).changed)} with" in text

    wb = Workbench(nn.ModuleDict({"box": FastRCNNPredictor(8, 3)}))
    shown = Shown(widgets.ReplacePanel(wb))
    assert button(shown, "Replace head")["disabled"]
    wb.selection = "box.cls_score"
    assert "Replaces 'box.cls_score' with" in shown.text
    shown.click("Replace head")
    assert (wb.model.box.cls_score.out_features, wb.model.box.bbox_pred.out_features) == (10, 12)


def test_each_offered_replacement_replaces_as_many_layers_as_it_says():
    wb = Workbench(cnn()[0])
    shown = Shown(widgets.ReplacePanel(wb))
    options = shown.blocks("choice")[0]["options"]
    assert len(options) > 1
    for name, label in options:
        assert f"({len(wb.replace(wb.select(), name, dry_run=True).changed)} layer" in label


def test_the_rebuild_tools_do_what_they_announce():
    layers = [nn.BatchNorm1d(4), nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 3)]
    wb = Workbench(nn.Sequential(*layers).eval(), torch.randn(2, 4))
    shown = Shown(widgets.RebuildPanel(wb, tool="fold"))
    assert "1 BatchNorm layer to fold" in shown.text
    wb.selection = "1"  # the layer before the norm
    shown.click("Fold")
    assert shown.message.startswith("Folded 1 norm")

    wb.selection, shown.panel.tool = "4", "factorize"
    shown.panel.rank = 3
    facts, weight = shown.facts, wb.model[4].weight.detach().clone()
    shown.click("Factorize this layer")
    first, second = (each.weight for each in wb.model[4])
    assert facts["weights, from 256"] == str(first.numel() + second.numel())
    assert facts["energy kept"] == percent(((second @ first).square().sum() / weight.square().sum()).item())

    wb.replace_head(2)
    wb.selection, shown.panel.tool = ["1", "5"], "lora"
    announced = shown.text
    shown.panel.lora_alpha = 0
    shown.click("Add LoRA")
    assert "could never train" in shown.error
    shown.panel.lora_alpha = None
    shown.click("Add LoRA")
    assert f": {quoted(wb.recipe.steps[-1].result['layers'])}." in announced


@pytest.mark.parametrize(
    ("layer", "shape", "unfit"),
    [
        (nn.Conv2d(3, 6, 1), (2, 3, 4, 8), ("1d",)),
        (nn.Conv2d(3, 6, 1), (2, 3, 1, 1), ("1d",)),
        (nn.Linear(3, 6), (2, 5, 3), ("2d", "ConvReg")),
    ],
)
def test_every_suggested_layer_can_be_inserted_where_its_dimensions_fit(layer, shape, unfit):
    wb = Workbench(nn.Sequential(layer).eval(), torch.randn(shape))
    wb.selection = "0"
    shown = Shown(widgets.RebuildPanel(wb, tool="insert"))
    offered = next(each for each in shown.blocks("choice") if each["trait"] == "adapter")["options"]
    for shown.panel.adapter in [name for name, _ in offered if not name.endswith(unfit)]:
        shown.click("Insert")
        assert shown.error is None, shown.panel.adapter
        wb.undo()


def test_the_share_box_of_duplicate_is_not_that_of_assemble():
    wb = Workbench(*(each[0] if isinstance(each, list) else each for each in cnn()))
    wb.selection = "0"
    shown = Shown(widgets.RebuildPanel(wb, tool="duplicate", share=True))
    shown.panel.tool = "assemble"
    shown.click("Add picked layers")
    assert "share" not in shown.blocks("code")[0]["text"]
    assert widgets.RebuildPanel(wb, tool="assemble", share=True).share_parts


def test_a_click_that_changes_nothing_is_no_step_and_keeps_redo():
    wb = calibrated(*cnn())
    wb.prune("0", 0.5), wb.freeze("3"), wb.undo()
    wb.selection = "0"
    for panel, label in [
        (widgets.PrunePanel(wb, amount=0.25), "Apply"),
        (widgets.SlimPanel(wb, amount=0), "Apply"),
        (widgets.FreezePanel(wb), "Unfreeze"),
    ]:
        (shown := Shown(panel)).click(label)
        assert shown.message.startswith("Nothing changed")
    wb.redo()
    wb.unfreeze("0")  # a call is recorded all the same, for a recipe that meets another model
    assert [step.edit for step in wb.recipe] == ["prune", "freeze", "unfreeze"]


def test_a_curve_is_out_of_date_after_any_change_that_it_depends_on():
    model, batches = residual()
    wb = calibrated(model, batches[:1])
    shown = Shown(widgets.ShrinkPanel(wb))
    shown.click("Measure the curve")
    changes = {
        "pick has": (lambda: setattr(wb, "selection", "head"), lambda: setattr(wb, "selection", None)),
        "settings have": (
            lambda: shown.panel.set_trait("inexact", True),
            lambda: shown.panel.set_trait("inexact", False),
        ),
        "model has": (lambda: wb.prune("head", 0.5), wb.undo),
        "metric has": (lambda: wb.set_metric(lambda model: 1), lambda: wb.set_metric(None)),
    }
    for what, (change, change_back) in changes.items():
        assert shown.blocks("lines")[0]["action"] == "pick_point"
        change()
        assert f"the {what} changed" in shown.text
        assert shown.blocks("lines")[0]["action"] is None
        shown.act("pick_point", 0, 2)
        assert (shown.error[:11], shown.panel.keep) == ("Out of date", 0.5)
        change_back()


def test_a_scan_on_other_data_cannot_be_applied_even_if_it_was_never_on_screen():
    model, batches = cnn()
    wb = calibrated(model, batches)
    wb.sensitivity("0", [0.5])
    wb.calibrate(batches[:1])
    shown = Shown(widgets.SensitivityPanel(wb, amounts={"0": 0.5}))
    shown.act("apply_amounts")
    assert "calibration data has changed" in shown.error
    assert not len(wb.recipe)


@pytest.mark.parametrize(
    ("title", "form", "lines"),
    [
        ("Prune", {"method": "wanda"}, ["wb.calibrate(batches)"]),
        ("Prune", {"method": "taylor"}, ["loss=fn"]),
        ("Slim", {}, ["wb.set_inputs("]),
        ("Shrink", {}, ["wb.set_inputs(", "wb.calibrate(batches)"]),
        ("Sensitivity", {}, ["wb.set_inputs("]),
        ("Quality", {}, ["wb.set_inputs(", "wb.calibrate(batches)"]),
        *[("Rebuild", {"tool": tool}, ["wb.set_inputs("]) for tool in ("activations", "features", "assemble")],
    ],
)
def test_a_tool_gives_the_line_for_what_it_lacks(title, form, lines):
    model, batches = cnn()
    wb = Workbench(model)
    panel = widgets.Screen(wb).panel(title)
    panel.set_state(form)
    shown = Shown(panel)
    assert all(any(line in code["text"] for code in shown.blocks("code")) for line in lines)
    assert all(each["disabled"] for each in shown.blocks("button") if each["primary"])
    wb.set_inputs(batches[0])
    wb.calibrate(batches[:1], loss=lambda model, batch: model(batch).sum())
    assert "Run wb." not in shown.text


def test_a_panel_with_only_a_title_is_a_tab_of_its_own(monkeypatch):
    from workbench.widgets.panel import PANELS, Panel

    for title in ("Mine", "Ours"):
        monkeypatch.setitem(PANELS, title, Panel)  # so that they are forgotten afterwards
    type("Mine", (Panel,), {"title": "Mine"})
    type("Ours", (Panel,), {"title": "Ours", "tab_group": "Edit"})
    groups = tool_groups()
    assert (groups["Mine"], groups["Edit"][-1]) == (["Mine"], "Ours")
    screen = widgets.Screen(Workbench(nn.ReLU()))
    released = [
        "Weights",
        "Freeze",
        "Replace",
        "Rebuild",
        "Prune",
        "Slim",
        "Quality",
        "Rates",
        "Train",
        "Load",
        "History",
    ]
    for title in (*released, "Mine"):
        screen.tab = title
        assert screen.tab == screen.panel(title).title == title
    screen.tab = "Edit"
    assert screen.tab == "Freeze"
