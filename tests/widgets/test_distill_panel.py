import json

import torch

from tests.models import mlp
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.widgets import DistillPanel


def test_it_asks_for_data_and_an_edit_and_then_draws_the_loss_while_it_trains():
    batches = list(torch.randn(8, 32, 8))
    wb = Workbench(mlp(), batches[0])
    shown = Shown(panel := DistillPanel(wb, length=20))
    assert "wb.calibrate" in shown.text
    assert "no edits" in shown.text
    assert shown.blocks("button")[0]["disabled"]
    wb.slim(amount=0.5)
    wb.calibrate(batches)
    drawings = []
    panel.observe(lambda change: drawings.append(json.loads(change["new"])["blocks"][-1]), "_drawing")
    shown.click("Distill")
    assert "in 20 steps" in shown.message
    assert wb.recipe.steps[-1].code == "wb.distill(steps=20)"
    assert drawings[0]["series"][0]["x"] == [1]
    held_out = shown.blocks("lines")[0]["series"][1]
    assert held_out["y"][held_out["chosen"]] == wb.recipe.steps[-1].result["loss"][1]

    panel.lr = 1e4
    shown.click("Distill")
    assert "diverged" in shown.error
