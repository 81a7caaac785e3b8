"""The rate finder's curve in the Rates tool."""

import pytest
import torch

from tests.models import gpt2, mlp, rows
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.widgets.panels.rates import RatesPanel


def found_on(wb):
    return wb.find_rate([rows()], loss=lambda model, batch: model(batch).square().mean(), steps=40)


def test_the_curve_replaces_the_line_to_run_and_is_marked_once_it_is_out_of_date():
    wb = Workbench(mlp())
    shown = Shown(RatesPanel(wb))
    assert any("wb.find_rate(" in block["text"] for block in shown.blocks("code"))
    found = found_on(wb)
    assert shown.blocks("rate_curve")[0]["losses"] == found.losses
    shown.click(f"Use the suggestion, {found.suggestion:g}")
    assert (wb.param_groups()[0]["lr"], "Out of date" in shown.text) == (found.suggestion, False)
    edits = {"model": lambda: wb.prune(amount=0.5), "frozen": lambda: wb.freeze("0.bias")}
    for cause, edit in (edits | {"ratios": lambda: wb.set_rates(layer_decay=0.5)}).items():
        edit()
        assert f"Out of date: the {cause}" in shown.text
        wb.undo()
        assert "Out of date" not in shown.text


def test_a_click_gives_the_optimizer_that_rate_also_where_a_scheduler_had_set_another():
    wb = Workbench(mlp())
    optimizer = torch.optim.SGD(wb.param_groups())
    wb.attach(optimizer, scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], 10))
    found_on(wb)
    shown = Shown(RatesPanel(wb))
    assert shown.blocks("rate_curve")[0]["current"] == pytest.approx(0.1)
    shown.act("choose_rate", 0.03)
    assert [group["max_lr"] for group in optimizer.param_groups] == pytest.approx([0.03, 0.06])


def test_a_group_that_two_optimizers_share_has_a_row_for_each_and_a_cell_changes_only_its_own():
    wb, hidden = Workbench(mlp()), "kind:hidden_matrix"
    muon, adamw = torch.optim.Muon(wb.param_groups(hidden)), torch.optim.AdamW(wb.param_groups(exclude=hidden))
    wb.attach([muon, adamw])
    table = wb.group_table().loc["decay"]
    assert dict(zip(table["optimizer"], table["names"], strict=True)) == {
        "Muon": ["2.weight"],
        "AdamW": ["0.weight", "4.weight"],
    }
    shown = Shown(RatesPanel(wb))
    [cell] = [block for block in shown.blocks("editable") if block["label"] == "Rate of decay (Muon)"]
    shown.act(*cell["action"], 0.02)
    assert [[g["lr"] for g in each.param_groups if g["params"]] for each in (muon, adamw)] == [[0.02], [1e-3] * 2]
    shown.act("edit_group", "decay", "lr", 5e-3)
    assert [g["lr"] for g in muon.param_groups if g["params"]] == [0.02]


def test_a_shared_row_under_layer_decay_also_changes_alone():
    wb = Workbench(gpt2())
    wb.set_rates(0.1, layer_decay=0.5, weight_decay=0.2)
    optimizers = [torch.optim.SGD(wb.param_groups("*.attn")), torch.optim.AdamW(wb.param_groups(exclude="*.attn"))]
    wb.attach(optimizers)

    def settings():
        groups = [group for each in optimizers for group in each.param_groups]
        return {id(p): (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}

    before, attention = settings(), wb.model.transformer.h[0].attn
    Shown(RatesPanel(wb)).act("edit_group", "layer_1_decay (SGD)", "lr", 0.7)
    assert settings() == before | {id(each.weight): (0.7, 0.2) for each in (attention.c_attn, attention.c_proj)}
