import math

import pytest
import torch
from torch import nn

from tests.models import mlp, rows, snapshot
from tests.widgets.fake_browser import Shown
from workbench import Workbench, WorkbenchError
from workbench.widgets.panels.merge import MergePanel


def moved(seed, size=0.1):
    model = mlp()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return model


def flat(layer):
    return torch.cat([parameter.detach().flatten() for parameter in layer.parameters()]).double()


def error(model):
    return float((model(rows()) - mlp()(rows())).square().mean().detach())


@pytest.fixture
def files(tmp_path):
    for number, size in enumerate([0.1, 0.1, 3.0], 1):
        torch.save(moved(number, size).state_dict(), tmp_path / f"run{number}.pt")
    return [str(tmp_path / f"run{number}.pt") for number in (1, 2, 3)]


def test_the_figures_of_each_layer_are_those_of_a_plain_computation():
    sources = [moved(1), moved(2, 0.3), moved(3)]
    table = Workbench(mlp()).compare_sources(sources)
    for layer in table.index:
        base = flat(mlp().get_submodule(layer))
        a, b, c = changes = torch.stack([flat(each.get_submodule(layer)) - base for each in sources])
        cosine = sum(torch.cosine_similarity(x, y, 0) for x, y in ((a, b), (a, c), (b, c))) / 3
        cancelled = 1 - (a + b + c).abs().sum() / changes.abs().sum()
        wanted = [*(changes.norm(dim=1) / base.norm()), cosine, cancelled]
        assert table.loc[layer].tolist() == pytest.approx(list(map(float, wanted)))


def test_a_head_of_another_shape_is_left_out_and_nan_is_named():
    wb, other = Workbench(mlp()), Workbench(moved(1))
    other.replace_head(9)
    table = wb.compare_sources([mlp(), other.model])
    head = str(len(wb.model) - 1)
    assert table.attrs["left_out"] == [f"{head}.weight", f"{head}.bias"]
    assert math.isnan(table["cosine"].iloc[0])  # only one of them moved
    other.model[0].bias.data[0] = math.nan
    with pytest.raises(WorkbenchError, match=r"'0.bias' of 'sources\[0\]' has NaN"):
        wb.compare_sources([other.model])


def test_sources_are_added_compared_and_merged_in_the_picked_layer(files, tmp_path):
    wb = Workbench(mlp(), rows())
    shown = Shown(MergePanel(wb, typed=tmp_path / "missing.pt"))
    shown.click("Add")
    assert "does not exist" in shown.error
    shown.panel.typed = str(tmp_path / "run*.pt")
    shown.click("Add")
    assert shown.panel.sources == files
    shown.act("forget", files[2])
    shown.act("weigh", files[1], 3)
    shown.panel.view = "Layers"
    shown.click("Compare the sources")
    [heat] = shown.blocks("heat_map")
    assert heat["columns"] == ["A", "B", "cosine", "cancels"]
    shown.act(heat["action"], heat["rows"].index("0"), 0)
    shown.click("Merge picked")
    torch.testing.assert_close(flat(wb.model[0]).float(), ((flat(moved(1)[0]) + 3 * flat(moved(2)[0])) / 4).float())
    assert torch.equal(flat(wb.model[-1]), flat(mlp()[-1]))
    assert "Out of date" in shown.text  # the model was the base


def test_a_click_applies_the_point_that_was_drawn_in_place_of_the_last(files):
    wb = Workbench(moved(7), rows())
    before = snapshot(wb.model)
    wb.set_metric(error, higher_is_better=False)
    shown = Shown(MergePanel(wb, sources=["wb.model", files[0]], view="Curve", points=5))
    shown.click("Measure the curve")
    assert snapshot(wb.model) == before
    for point in (3, 1):
        [chart] = shown.blocks("lines")
        shown.act(chart["action"], 0, point)
        assert error(wb.model) == pytest.approx(chart["series"][0]["y"][point])
        assert shown.blocks("lines")[0]["series"][0]["chosen"] == point
    assert len(wb.recipe.steps) == 1
    wb.undo()
    assert snapshot(wb.model) == before

    shown.act("apply_point", 0, 2)
    nn.init.normal_(wb.model[0].weight)  # as by training, which a click must not undo
    trained = snapshot(wb.model)
    shown.act("apply_point", 0, 1)
    assert "Out of date" in shown.error
    assert snapshot(wb.model) == trained


def test_a_curve_of_a_file_that_was_saved_over_cannot_be_applied(files):
    wb = Workbench(mlp(), rows())
    shown = Shown(MergePanel(wb, sources=files, view="Curve", points=3))
    shown.click("Measure the curve")
    assert [each["name"] for each in shown.blocks("lines")[0]["series"]] == ["from A", "from B"]
    torch.save(moved(9).state_dict(), files[1])
    shown.act("apply_point", 0, 1)
    assert "Out of date" in shown.error
    assert not wb.can_undo


def test_the_soup_leaves_out_what_hurts_and_waits_for_a_click(files):
    wb = Workbench(mlp(), rows())
    shown = Shown(MergePanel(wb, sources=files, view="Soup"))
    assert "needs a score" in shown.text
    wb.set_metric(error, higher_is_better=False)
    shown.click("Find the soup")
    assert [dict(row[:2] for row in shown.blocks("table")[0]["rows"])[file] for file in files] == [
        "kept",
        "kept",
        "left out",
    ]
    assert not wb.can_undo
    shown.click("Apply the soup")
    torch.testing.assert_close(flat(wb.model).float(), ((flat(moved(1)) + flat(moved(2))) / 2).float())


def test_another_try_never_takes_the_last_merge_for_its_base(files):
    wb, expected = Workbench(mlp(), rows()), Workbench(mlp())
    shown = Shown(MergePanel(wb, sources=files[:2], method="task_arithmetic"))
    shown.click("Merge")
    shown.panel.method = "ties"
    shown.click("Merge")
    expected.merge(files[:2], method="ties", base=mlp())
    assert torch.equal(flat(wb.model), flat(expected.model))
    assert len(wb.recipe.steps) == 1

    shown.panel.density = 7
    shown.click("Merge")
    assert "density" in shown.error
    assert torch.equal(flat(wb.model), flat(expected.model))

    shown.panel.density = None
    wb.freeze("0")
    shown.click("Merge")
    assert "no longer the base" in shown.error
    shown.panel.base = "wb.model"
    shown.click("Merge")
    assert len(wb.recipe.steps) == 3


def test_merges_of_different_layers_add_up(files):
    wb = Workbench(mlp(), rows())
    shown = Shown(MergePanel(wb, sources=files[:1], method="task_arithmetic"))
    for layer in (0, len(wb.model) - 1):
        wb.selection = [str(layer)]
        shown.click("Merge picked")
    for layer in (0, -1):
        torch.testing.assert_close(flat(wb.model[layer]).float(), flat(moved(1)[layer]).float())
