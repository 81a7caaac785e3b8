import copy
import json
import math

import pytest
import torch
from torch import nn

from tests.widgets.fake_browser import Shown
from workbench import Workbench, diff
from workbench.widgets import DiffView


@pytest.fixture
def difference():
    torch.manual_seed(0)
    blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    before = nn.ModuleDict({"norm": nn.BatchNorm1d(4), "blocks": blocks, "head": nn.Linear(4, 9)})
    after = copy.deepcopy(before)
    after.norm(torch.randn(8, 4))
    after.head, after.extra = nn.Linear(4, 2), nn.Linear(7, 7)
    for block, factor in zip(after.blocks[1:], (1.1, 1.5), strict=True):
        for parameter in block.parameters():
            parameter.data *= factor
    return diff(before, after)


def test_the_table_has_a_row_for_each_tensor(difference):
    table = difference.table()
    assert table.loc["blocks.2.weight", "relative_change"] == pytest.approx(0.5)
    assert table.loc["head.bias", "status"] == "reshaped"
    assert math.isnan(table.loc["extra.weight", "cosine"])
    assert table.nlargest(1, "cosine").cosine.item() == pytest.approx(1)


def test_the_plot_has_a_bar_for_each_layer_in_order_of_depth(difference):
    ax = difference.plot().axes[0]
    assert [bar.get_height() for bar in ax.containers[0]] == pytest.approx([0, 0, 0.1, 0.5, 0, 0])
    assert [text.get_text() for text in ax.texts] == ["blocks.2 50%", "blocks.1 10%"]
    assert [text.get_text() for text in ax.get_legend().texts] == ["added", "reshaped"]


def test_the_tree_is_colored_by_change_and_running_statistics_are_no_training(difference):
    view = DiffView(difference)
    sent = json.loads(view.tree._rows)["marks"]
    marks = {path: sent["values"][i] for path, i in zip(view.tree.names.paths, sent["indices"], strict=True)}
    tints = {
        path: [mark[1] for mark in marks[path] if mark[3]] for path in ("norm", "blocks.0", "blocks", "head", "extra")
    }
    assert tints == {"norm": [], "blocks.0": [], "blocks": ["changed"], "head": ["reshaped"], "extra": ["added"]}
    shown = Shown(view.panel)
    assert shown.blocks("bars")[0]["labels"] == ["blocks.2", "blocks.1"]
    assert ["head.weight", "reshaped", "9×4 → 2×4"] in shown.blocks("table")[0]["rows"]
    shown.act("pick", 0, 3)
    assert view.selected == ["blocks.2"]
    assert dict(shown.blocks("facts")[0]["items"])["relative change"] == "50%"


def test_the_static_forms_say_what_moved_most(difference):
    bundle = difference._repr_mimebundle_()
    assert bundle["text/plain"] == repr(difference)
    assert "Moved most:\n      50%  blocks.2\n      10%  blocks.1" in repr(difference)
    assert "statistics only" in bundle["text/html"]


def test_a_state_dict_that_is_no_copy_is_pointed_out():
    model = nn.Linear(2, 2)
    assert "share memory" in repr(diff(model.state_dict(), model))
    assert repr(diff(copy.deepcopy(model), model)) == "Linear → Linear · identical"


@pytest.mark.parametrize("after", [torch.ones(2), torch.zeros(2), torch.full((2,), math.nan), torch.ones(2).long()])
def test_changes_that_have_no_finite_size_can_be_shown(after):
    difference = diff({"$a^$": torch.zeros(2), "b": torch.zeros(2)}, {"$a^$": after, "b": after})
    assert difference.plot()._repr_png_()
    view = DiffView(difference)
    assert Shown(view.panel).text
    json.loads(view.tree._rows, parse_constant=pytest.fail)


def stack(name="body"):
    return nn.ModuleDict({name: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))})


@pytest.mark.parametrize("other", "AB")
def test_a_click_takes_the_picked_layers_from_the_other_side_and_another_undoes_it(tmp_path, other):
    wb, donor = Workbench(stack()), stack("backbone")
    torch.save(donor.state_dict(), path := tmp_path / "donor.pth")
    before = copy.deepcopy(wb.model)
    view = DiffView(diff(wb, path) if other == "B" else diff(path, wb))
    shown, picked = Shown(view.panel), "backbone.2" if other == "B" else "body.2"
    assert shown.blocks("button")[0]["disabled"]
    shown.act("take", pick=[picked])
    assert shown.message.startswith("Loaded only 'body.2': 100% of the target's parameters")
    assert diff(before, wb).changed == ["body.2.weight", "body.2.bias"]
    assert torch.equal(wb.model.body[2].weight, donor.backbone[2].weight)
    assert f"{picked}: renamed" in shown.text
    assert f"Take these layers from {other}" in [each["label"] for each in shown.blocks("button")]
    shown.click("Undo")
    assert diff(before, wb).identical
    assert f"{picked}: changed" in shown.text
    wb.redo()
    assert "The model has changed" in shown.text
    assert shown.message is None
    wb.freeze()
    shown.act("undo")
    assert "other edits" in shown.error


def test_layers_are_taken_as_the_diff_paired_them():
    wb, donor = Workbench(nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})), nn.Linear(4, 4)
    other = {f"x.{key}": value for key, value in donor.state_dict().items()}
    shown = Shown(DiffView(diff(wb, other, rename={"b": "x"})).panel)
    shown.act("take", pick=["x"])
    assert torch.equal(wb.model.b.weight, donor.weight), shown.error


def test_an_adapter_is_taken_from_a_peft_folder(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    model, donor = (peft.get_peft_model(stack().body, config) for _ in "ab")
    donor.save_pretrained(tmp_path)
    shown = Shown(DiffView(diff(Workbench(model), tmp_path)).panel)
    shown.act("take", pick=["base_model.model.2"])
    same = [torch.equal(*(each.base_model.model[n].lora_B.default.weight for each in (model, donor))) for n in (0, 2)]
    assert same == [False, True], shown.error


def test_a_file_that_was_saved_over_since_the_diff_is_not_taken_from(tmp_path):
    torch.save(stack().state_dict(), path := tmp_path / "last.pth")
    wb = Workbench(stack())
    shown = Shown(DiffView(diff(wb, path)).panel)
    torch.save({"model": stack().state_dict()}, path)
    shown.act("take", pick=["body.0"])
    assert "changed" in shown.error
    assert not len(wb.recipe)


def test_layers_with_nan_are_marked_in_both_charts_and_named():
    before = {f"{layer}.weight": torch.ones(2) for layer in ("fine", "broke", "norm")}
    before |= {"norm.running_var": torch.ones(2), "was.weight": torch.tensor([math.nan, 1]), "new.bias": torch.zeros(2)}
    broken = torch.tensor([math.inf, 1])
    after = {"fine.weight": torch.ones(2) * 1.5, "broke.weight": broken, "norm.running_var": broken.clone()}
    difference = diff(before, copy.deepcopy(before) | after | {"new.bias": torch.ones(2)})
    assert difference.most_moved() == {"broke": math.inf, "norm": math.inf, "new": math.inf, "fine": 0.5}
    assert "2 values became NaN or infinite, in 'broke.weight' and 'norm.running_var'" in repr(difference)
    assert "Both sides have NaN at 1 position, in 'was.weight'" in repr(difference)
    marked = {"NaN or Inf": [1, 2, 3], "from zero": [4]}
    assert {
        each.get_label(): each.get_offsets()[:, 0].tolist() for each in difference.plot().axes[0].collections
    } == marked
    shown = Shown((view := DiffView(difference)).panel)
    series = shown.blocks("lines")[0]["series"][1:]
    assert {each["name"]: [at for at, y in enumerate(each["y"]) if y is not None] for each in series} == marked
    shown.act("pick", 1, 2)
    assert view.selected == ["norm"]


def test_the_share_that_each_rank_keeps_is_drawn_and_the_adapter_is_saved(tmp_path):
    base = nn.Sequential(nn.Linear(3, 3))
    tuned = copy.deepcopy(base)
    tuned[0].weight.data += torch.diag(torch.tensor([1.0, 3.0, 2.0]))
    shown = Shown(DiffView(diff(base, Workbench(tuned))).panel)
    shown.click("What each rank keeps")
    assert shown.blocks("lines")[-1]["series"][0]["y"] == pytest.approx([900 / 14, 1300 / 14, 100], rel=1e-4)
    shown.panel.rank, shown.panel.folder = 1, tmp_path
    shown.click("Save the adapter")
    before, wb = base[0].weight.detach().clone(), Workbench(base)
    wb.load_adapter(tmp_path)
    wb.merge_lora()
    torch.testing.assert_close(base[0].weight.detach() - before, torch.diag(torch.tensor([0.0, 3.0, 0.0])))
