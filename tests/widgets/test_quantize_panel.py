"""The Quantize tool, and bits in the list of layers."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from tests.widgets.fake_browser import Shown
from tests.widgets.test_layer_tree import bars, listed, shown
from workbench import Workbench, widgets
from workbench.model.state.grids import GRIDS


def bench():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
    return Workbench(model, torch.randn(8, 32))


def bits_of(wb):
    return wb.layers()["bits"][["0", "2", "4"]].tolist()


def test_a_click_changes_one_layer_and_the_cells_foretell_the_edit():
    wb = bench()
    before, tool = wb.model[2].weight.detach().clone(), Shown(widgets.QuantizePanel(wb, group_size=16))
    tool.act("pick_cell", 1, 0)
    [cells], [histogram] = tool.blocks("heat_map"), tool.blocks("histogram")
    assert cells["chosen"] == [[0, 2], [1, 0], [2, 2]]
    assert histogram["grid"] == [-2, -1, 0, 1]
    assert "3 bits, 33.4 kB" in tool.text
    assert not wb.can_undo
    tool.click("Apply")
    assert bits_of(wb) == [4, 2, 4]
    error = float((wb.model[2].weight.detach() - before).norm() / before.norm())
    assert float(cells["texts"][1][0].rstrip("%")) == pytest.approx(100 * error, abs=0.5)
    estimate = tool.blocks("heat_map")[0]["texts"][1][0]
    assert estimate.startswith("≈")
    assert float(estimate.strip("≈%")) == pytest.approx(100 * error, rel=0.15)
    wb.undo()
    assert tool.blocks("heat_map")[0] == cells


def test_the_sizes_count_what_stays_in_floats():
    wb = Workbench(nn.Sequential(nn.Embedding(1000, 50), nn.Linear(50, 200, bias=False)), torch.tensor([[1]]))
    assert "The whole model: 8 bits, 240 kB → 211 kB" in Shown(widgets.QuantizePanel(wb, bits=8)).text


def test_a_quantized_weight_is_drawn_on_its_lines_and_a_click_leaves_the_others_alone():
    wb = bench()
    wb.quantize(bits=4, group_size=16)
    first, tool = wb.model[0].weight.detach().clone(), Shown(widgets.QuantizePanel(wb))
    [histogram] = tool.blocks("histogram")
    edges = np.linspace(*histogram["range"], len(histogram["counts"]) + 1)
    assert ((edges[1:] + edges[:-1]) / 2)[np.nonzero(histogram["counts"])] == pytest.approx(histogram["grid"])
    tool.act("pick_cell", 2, 6)
    assert "More bits do not bring back" in tool.text
    tool.act("pick_cell", 2, 1)
    tool.click("Apply")
    assert bits_of(wb) == [4, 4, 3]
    assert torch.equal(wb.model[0].weight, first)
    assert GRIDS.on(wb.model[4])["weight"].scheme.group_size == 16
    tool.click("Release grids")
    assert wb.layers()["bits"].isna().all()


@pytest.mark.parametrize("is_adjusted", [False, True])
def test_a_spread_fills_the_cells_and_apply_gives_those(is_adjusted):
    wb = bench()
    wb.calibrate([torch.randn(32, 32)])
    tool = Shown(widgets.QuantizePanel(wb, average_bits=4.5))
    tool.click("Spread")
    assert "4.5 bits" in tool.text
    if is_adjusted:
        tool.act("pick_cell", 0, 6)
    chosen = [column + 2 for _, column in tool.blocks("heat_map")[0]["chosen"]]
    tool.click("Apply")
    assert bits_of(wb) == chosen
    assert ("average_bits" in wb.code()) != is_adjusted


def test_a_group_size_that_does_not_divide_is_explained_and_can_be_changed():
    tool = Shown(widgets.QuantizePanel(bench(), group_size=64))
    assert "does not divide" in tool.text
    assert "group_size" in [each["trait"] for each in tool.blocks("choice")]


def test_the_list_and_the_table_have_the_mean_bits_of_the_quantized_weights():
    wb = bench()
    assert "Bits" not in [column["title"] for column in listed(shown(wb))["columns"]]
    wb.quantize(bits={"0": 8, "2": 2})
    assert wb.layers()["bits"][""] == (8 * 32 + 2 * 64) / 96
    assert math.isnan(wb.layers()["bits"]["4"])
    assert "Bits" in [column["title"] for column in listed(shown(wb))["columns"]]
    assert [bars(shown(wb, show="bits"), "texts")[name] for name in ("", "0", "2.weight", "4")] == ["4", "8", "2", ""]
