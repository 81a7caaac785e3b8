"""The Experts tool."""

import torch
from torch import nn

from tests.mixtures import top_two
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.widgets.panels.experts import ExpertsPanel


def measured(inputs):
    wb = Workbench(top_two(), inputs)
    shown = Shown(ExpertsPanel(wb))
    shown.click("Measure routing")
    return wb, shown


def test_it_shows_the_shares_and_removes_the_marked_experts():
    inputs = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))  # so it ranks by weight norm
    wb, shown = measured(inputs)
    counts = wb.model[0].gate(inputs).topk(2).indices.flatten().bincount(minlength=6)
    shown.panel.amount = 0.5
    (drawn,) = shown.blocks("heat_map")
    assert drawn["texts"][0] == [f"{2 * count}%" for count in counts.tolist()]
    assert "weight norm" in shown.text
    shown.click("Apply")
    removed = wb.recipe.steps[-1].result["experts"]
    assert drawn["chosen"] == [[row, expert] for row in (0, 1) for expert in removed[str(row)]]
    assert removed["0"]


def test_clicks_choose_experts_and_too_few_cannot_be_applied():
    wb, shown = measured(torch.rand(20, 8) * 5)
    shown.panel.amount = 0.9
    assert "picks the top 2" in shown.text
    assert shown.blocks("button")[0]["disabled"]
    for expert in (0, 1, 2, 3, 4):
        shown.act("toggle", 1, expert)
    assert "picks the top 2" in shown.text
    assert len(shown.blocks("heat_map")[0]["chosen"]) == 5
    shown.act("toggle", 1, 2)
    shown.click("Apply")
    assert wb.recipe.steps[-1].result["experts"] == {"1": [0, 1, 3, 4]}


def test_a_stale_measurement_is_not_applied():
    wb, shown = measured(torch.rand(20, 8) * 5)
    wb.prune(amount=0.5)
    shown.act("apply")
    assert "Out of date" in shown.error
    assert len(wb.model[0].experts) == 6


def test_a_model_without_experts_says_so():
    assert "no mixture" in Shown(ExpertsPanel(Workbench(nn.Linear(4, 4), torch.ones(1, 4)))).text
