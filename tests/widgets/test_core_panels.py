import json

import ipywidgets
import pytest
import torch
from torch import nn

from tests.models import convnet, images, mlp, rows, train
from tests.widgets.fake_browser import Shown
from workbench import Workbench, WorkbenchError, widgets
from workbench.views.outline import Outline
from workbench.widgets.navigation import tool_groups


@pytest.mark.parametrize("title", [title for titles in tool_groups().values() for title in titles])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Workbench(convnet(), images()),
        lambda: Workbench(convnet().to("meta")),
        lambda: Workbench(nn.ReLU()),
        lambda: Workbench(nn.Sequential(nn.LazyLinear(2))),
    ],
    ids=["plain", "meta", "empty", "lazy"],
)
def test_every_tab_draws_for_any_model(make, title):
    wb = make()
    assert Shown(widgets.Screen(wb).panel(title)).blocks("text") or title == "History"
    wb.close()


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_the_prune_preview_is_what_apply_then_does(scope):
    torch.manual_seed(0)
    wb = Workbench(nn.Sequential(nn.Linear(100, 400), nn.Linear(400, 50)))
    shown = Shown(widgets.PrunePanel(wb, amount=0.3, scope=scope))
    (bars,) = shown.blocks("bars")
    shown.click("Apply")
    assert bars["after"] == pytest.approx(list(wb.sparsity()["sparsity"]), abs=0.005)


def test_traits_link_to_other_widgets():
    wb, slider = Workbench(mlp()), ipywidgets.FloatSlider(0.5, max=1)
    panel, tree = widgets.PrunePanel(wb), widgets.LayerTree(wb)
    ipywidgets.link((slider, "value"), (panel, "amount"))
    slider.value, tree.selected = 0.25, ["2"]
    Shown(panel).click("Apply")
    assert list(wb.sparsity()["sparsity"]) == [0, 0.25, 0]
    wb.selection = "kind:head"
    assert tree.selected == ["4"]


def test_the_rates_form_and_the_optimizer_follow_both_ways():
    wb = Workbench(mlp())
    shown = Shown(widgets.RatesPanel(wb))
    wb.set_rates(0.1, layer_decay=0.5)
    assert (shown.panel.lr, shown.panel.layer_decay) == (0.1, 0.5)
    optimizer = torch.optim.SGD(wb.param_groups())
    wb.attach(optimizer)
    shown.act("edit_group", "layer_0_decay", "lr", 0.7)
    assert optimizer.param_groups[0]["lr"] == 0.7


def test_history_goes_to_a_step_and_asks_before_it_overwrites_training():
    wb = Workbench(mlp())
    shown = Shown(widgets.HistoryPanel(wb))
    wb.prune(amount=0.5)
    wb.freeze("0")
    train(wb.model, rows(), torch.optim.SGD(wb.model.parameters(), 0.1))
    shown.act("go_to", 0)
    assert "would overwrite" in shown.error
    shown.act(*shown.panel._message["retry"]["action"])
    assert (wb.can_undo, wb.can_redo) == (False, True)


def test_saving_a_recipe_asks_before_it_overwrites_a_file(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("mine")
    shown = Shown(widgets.HistoryPanel(Workbench(mlp()), path=str(path)))
    shown.click("Save")
    assert path.read_text() == "mine"
    shown.click("Save")
    assert "steps" in path.read_text()


def test_the_browser_can_call_actions_only():
    shown = Shown(widgets.FreezePanel(Workbench(mlp())))
    shown.act("close")
    assert "no action 'close'" in shown.error


def test_a_widget_needs_a_workbench():
    with pytest.raises(WorkbenchError, match=r"Use Workbench\(model\)"):
        widgets.LayerTree(mlp())


def test_history_draws_once_however_far_it_goes_and_marks_the_present_step():
    wb = Workbench(mlp())
    shown, drawings = Shown(widgets.HistoryPanel(wb)), []
    for name in "024":
        wb.freeze(name)
    shown.panel.observe(drawings.append, "_drawing")
    shown.act("go_to", 1)
    assert len(drawings) == 1
    [table] = shown.blocks("table")
    assert table["rows"][table["current"]][::2] == ["1", "now"]


def test_a_check_that_finds_problems_does_not_look_like_a_success():
    wb = Workbench(mlp())
    shown = Shown(widgets.HistoryPanel(wb))
    shown.click("Check the model")
    assert shown.panel._message["tone"] == "done"
    wb.model[0].weight.data[0] = torch.nan
    shown.click("Check the model")
    assert shown.panel._message["tone"] == "warning"


def test_the_code_line_repeats_all_the_edits_of_a_click():
    wb, other = Workbench(mlp()), Workbench(mlp())
    wb.selection = "2"
    line = Shown(widgets.CodeLine(wb))
    Shown(widgets.FreezePanel(wb)).click("Train only this")
    exec(line.blocks("code")[0]["text"], {"wb": other})
    assert [name for name, each in other.model.named_parameters() if each.requires_grad] == ["2.weight", "2.bias"]
    wb.undo()
    assert line.blocks("code")[0]["text"] == "wb.undo()"


def test_frozen_rows_mark_a_layer_as_partly_frozen():
    wb = Workbench(mlp())
    wb.freeze_rows("2", [0, 1])
    marks = json.loads(widgets.LayerTree(wb)._rows)["marks"]
    names = Outline(wb._editor).names
    marked = [name for name, index in zip(names, marks["indices"], strict=True) if marks["values"][index]]
    assert marked == ["", "2", "2.weight", "2.bias"]
    assert repr(wb).count("partly frozen") == 1
    wb.unfreeze_rows("2", [0, 1])
    assert "frozen" not in repr(wb)


def test_the_freeze_bars_open_a_backbone_that_is_most_of_the_model():
    wb = Workbench(nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), nn.Linear(16, 2)))
    wb.freeze("0.0")
    (bars,) = Shown(widgets.FreezePanel(wb)).blocks("bars")
    assert dict(zip(bars["labels"], bars["shares"], strict=True)) == {"0.0": 1, "0.2": 0, "1": 0}


def test_the_prune_preview_says_when_nothing_more_would_go():
    shown = Shown(widgets.PrunePanel(Workbench(nn.Sequential(nn.Linear(40, 40))), amount=0.5))
    assert ": 800 more" in shown.blocks("histogram")[0]["label"]
    shown.click("Apply")
    assert "nothing more" in shown.blocks("histogram")[0]["label"]
