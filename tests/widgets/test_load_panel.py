import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.widgets.fake_browser import Shown
from workbench import Workbench, diff
from workbench.widgets import LoadPanel


def network(body="body", classes=3):
    layers = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5))
    return nn.Sequential(OrderedDict({body: layers, "head": nn.Linear(5, classes)}))


@pytest.fixture
def saved(tmp_path):
    model = network("backbone", 10)
    torch.save(model.state_dict(), tmp_path / "w.pth")
    return model, tmp_path / "w.pth"


def plan(shown):
    return {row[0]: row[1].split()[0].strip(":") for row in shown.blocks("table")[-1]["rows"]}


def test_the_plan_is_shown_changed_loaded_and_repeated_as_code(saved):
    wb = Workbench(network())
    model, shown = copy.deepcopy(wb.model), Shown(LoadPanel(wb))
    shown.panel.source = f' "{saved[1]}" '
    assert plan(shown) == {"head": "skipped", "body.0": "loaded", "body.1": "loaded"}
    assert "'backbone' → 'body'" in shown.text
    assert shown.panel.live.highlighted == ["head.weight", "head.bias"]
    shown.click("Change these rules")
    wb.selection = "body.1"
    shown.click("Leave out picked")
    assert (shown.panel.drop, plan(shown)["body.1"]) == (["backbone.1"], "missing")
    assert diff(model, wb.model).identical
    shown.click("Load")
    assert diff(model, wb.model).changed == ["body.0.weight", "body.0.bias"]
    assert torch.equal(wb.model.body[0].weight, saved[0].backbone[0].weight)
    exec(wb.code(), {"model": model})
    assert diff(model, wb.model).identical


def test_a_bad_rule_can_be_taken_back_and_a_good_one_added(saved):
    shown = Shown(LoadPanel(Workbench(network()), source=saved[1], match="exact"))
    assert plan(shown)["body.0"] == "missing"
    shown.panel.rule_from, shown.panel.rule_to = "backbon", "body"
    shown.click("Add rule")
    assert "Did you mean 'backbone'" in shown.text
    shown.click("Remove")
    shown.click("Accept proposal 1")
    assert plan(shown)["body.0"] == "loaded"
    shown.act("leave_out", [name for name in saved[0].state_dict() if name.startswith("backbone")])
    assert (shown.panel.drop, plan(shown)["body.0"]) == (["backbone"], "missing")
    shown.act("forget_pattern", "backbone")
    assert plan(shown)["body.0"] == "loaded"


def test_a_file_that_was_saved_over_is_planned_again_before_it_is_loaded(saved):
    shown = Shown(LoadPanel(Workbench(network()), source=saved[1]))
    torch.save(network().state_dict(), saved[1])
    shown.click("Load")
    assert "has changed" in shown.error
    assert plan(shown)["head"] == "loaded"
    shown.click("Load")
    assert "100%" in shown.message


def test_nothing_is_downloaded_until_it_is_asked_for(site):
    torch.save({"model": network().state_dict(), "model_ema": network(classes=9).state_dict()}, site.folder / "w.pth")
    shown = Shown(LoadPanel(Workbench(network()), source=f"{site.url}/w.pth"))
    assert not site.requests
    shown.click("Plan")
    assert plan(shown)["head"] == "loaded"
    shown.panel.ema = True
    assert plan(shown)["head"] == "skipped"
    shown.panel.grid = "big"
    assert "is not a grid" in shown.text


def test_the_plan_shows_what_is_unreadable_and_leaves_out_a_tied_pair_together(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), nn.Linear(4, 2))
    model[1].weight = model[0].weight
    saved = {name: torch.ones_like(tensor) for name, tensor in model.state_dict().items()}
    torch.save(saved | {"aux.qweight": torch.ones(2, 2).int(), "aux.scales": torch.ones(1, 2)}, tmp_path / "w.pth")
    before, shown = model[0].weight.clone(), Shown(LoadPanel(Workbench(model), source=tmp_path / "w.pth"))
    assert plan(shown)["aux"] == "unreadable"
    shown.act("leave_out", ["0.weight"])
    shown.click("Load")
    assert "2 of 4 tensors" in shown.message
    assert torch.equal(model[1].weight, before)


def test_only_the_picked_layers_can_be_filled(saved):
    wb = Workbench(network())
    before, shown = copy.deepcopy(wb.model), Shown(LoadPanel(wb, source=saved[1], only_picked=True))
    assert "Pick the layers" in shown.text
    wb.selection = "body.1"
    assert plan(shown) == {"body.1": "loaded"}
    assert shown.facts["of the picked parameters"] == "100%"
    shown.click("Load")
    assert diff(before, wb.model).changed == ["body.1.weight", "body.1.bias"]
    assert 'target="body.1"' in wb.code()
