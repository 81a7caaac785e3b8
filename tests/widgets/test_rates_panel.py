import pytest
import torch

from tests.surgery.rates.test_by_hand import Net, rows_of, settings, table
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.widgets import RatesPanel, TrainPanel


@pytest.fixture
def wb():
    made = Workbench(Net())
    made.set_rates(0.1, layer_decay=0.5, weight_decay=0.05)
    return made


def enter(shown, label, value):
    cells = shown.blocks("editable") + shown.blocks("group_options")
    shown.act(*next(cell for cell in cells if cell["label"] == label)["action"], value)


def test_making_a_group_twice_makes_two(wb):
    shown = Shown(RatesPanel(wb, group_name="head"))
    for layer in ("fc", "stem"):
        wb.selection = layer
        shown.click("Make group")
    assert (table(wb)["fc.weight"]["name"], table(wb)["stem.weight"]["name"]) == ("head", "group_1")
    shown.panel.group_name, before = "head", table(wb)
    shown.click("Make group")
    assert "already" in shown.error
    assert table(wb) == before
    shown.panel.into = "head"
    shown.click("Move")
    assert table(wb)["stem.weight"] == table(wb)["fc.weight"]


def test_a_typed_rate_is_in_the_preview_and_stays_when_layer_decay_goes_to_one(wb):
    shown = Shown(RatesPanel(wb))
    enter(shown, "Rate of layer_1_decay", 0.7)
    shown.panel.layer_decay = 1
    assert {row[0] for row in shown.blocks("table")[0]["rows"] if row[2] != "0.1"} == {"layer_1_decay"}
    shown.click("Apply")
    assert {name for name, each in table(wb).items() if each["lr"] != 0.1} == {
        "blocks.0.up.weight",
        "blocks.0.down.weight",
    }
    shown.click("Reset")
    assert list(rows_of(wb)) == ["decay", "no_decay"]


@pytest.mark.parametrize("name", ["first", "first_no_decay", "layer_2_decay"])
def test_one_cell_changes_one_thing(wb, name):
    wb.group("blocks.0", name="first", lr=0.2)
    shown, expected = Shown(RatesPanel(wb)), rows_of(wb)
    for title, typed, change in [
        ("Weight decay", 0.3, {"weight_decay": 0.3}),
        ("Rate", 0.4, {"lr": 0.4}),
        ("Options", "betas=(0.5, 0.6), eps=1e-3", {"betas": (0.5, 0.6), "eps": 1e-3}),
    ]:
        enter(shown, f"{title} of {name}", typed)
        expected[name] |= change
        assert rows_of(wb) == expected
    enter(shown, f"Options of {name}", "eps=1e-3")
    del expected[name]["betas"]
    assert rows_of(wb) == expected


@pytest.mark.parametrize(
    "text", ["betas", "eps=print(1)", "eps=1)(eps=2", "**{}", "epss=1", "target='fc'", "dry_run=True"]
)
def test_bad_options_are_refused(wb, text):
    shown, before = Shown(RatesPanel(wb)), table(wb)
    enter(shown, "Options of layer_0_decay", text)
    assert "option" in shown.error
    assert table(wb) == before


def test_a_row_picks_its_layers_and_a_pick_marks_its_rows(wb):
    shown = Shown(RatesPanel(wb))
    shown.act("pick_group", "layer_2_decay")
    assert wb.selection.roots == ["blocks.1"]
    wb.selection = "fc.bias"
    assert [cell["name"] for cell in shown.blocks("group_name") if cell["picked"]] == ["layer_5_no_decay"]


def test_the_picked_layers_get_a_rule_that_was_previewed_and_can_be_removed(wb):
    shown, before = Shown(RatesPanel(wb, part="picked")), table(wb)
    wb.selection = "blocks"
    shown.panel.lr, shown.panel.layer_decay = 0.008, 0.25
    previewed = shown.blocks("rate_plot")[0]["rates"]
    shown.click("Apply")
    assert wb.recipe.steps[-1].code == 'wb.set_rates(lr=0.008, layer_decay=0.25, target="blocks")'
    assert previewed == shown.blocks("rate_plot")[0]["rates"] == [0.1 / 32, 0.1, 0.000125, 0.0005, 0.002, 0.008]
    shown.panel.part = ""
    assert (shown.panel.lr, shown.panel.layer_decay) == (0.1, 0.5)
    shown.panel.part = "rule:blocks"
    assert (shown.panel.lr, shown.panel.layer_decay) == (0.008, 0.25)
    shown.click("Remove rule")
    assert (table(wb), shown.panel.part, shown.panel.lr) == (before, "", 0.1)


def test_a_drag_is_one_step_for_a_depth_or_bends_the_rule(wb):
    shown, before = Shown(RatesPanel(wb)), table(wb)
    points = [point["groups"] for point in shown.blocks("rate_plot")[0]["points"]]
    shown.act("drag", points[0], 0.7, False)
    assert {name: each["lr"] for name, each in table(wb).items() if each != before[name]} == {
        "stem.weight": 0.7,
        "stem.bias": 0.7,
    }
    wb.undo()
    assert table(wb) == before
    shown.act("drag", points[-1], 1.0, True)
    shown.act("drag", points[-3], 0.04, True)
    assert (shown.panel.lr, shown.panel.layer_decay) == (1.0, 0.2)


def test_the_table_shows_each_optimizer_and_its_present_rate(wb):
    wb.set_rates(layer_decay=1)
    first, rest = torch.optim.SGD(wb.param_groups("stem")), torch.optim.Adam(wb.param_groups(exclude="stem"))
    wb.attach([first, rest], scheduler=torch.optim.lr_scheduler.LambdaLR(first, lambda _: 0.5))
    wb.group("stem", name="stem", weight_decay=0)
    shown = Shown(RatesPanel(wb))
    found = shown.blocks("table")[0]
    cells = [dict(zip(found["headings"], row, strict=True)) for row in found["rows"]]
    assert [(each["Optimizer"], each["Now"]) for each in cells] == [("Adam", ""), ("Adam", ""), ("SGD", "5e-2")]
    enter(shown, "Options of stem", "betas=(0.5, 0.6)")
    assert "not an option of SGD" in shown.error


def test_a_momentum_typed_in_the_train_tool_stays_with_its_parameters(wb):
    wb.attach(optimizer := torch.optim.Adam(wb.param_groups()))
    enter(Shown(TrainPanel(wb)), "Momentum of layer_0_decay", 0.5)
    wb.set_rates(layer_decay=1)
    found = settings(wb.model, optimizer.param_groups)
    assert {name for name, each in found.items() if each["betas"] != (0.9, 0.999)} == {"stem.weight"}


def test_the_tool_offers_the_code(wb):
    shown = Shown(RatesPanel(wb))
    shown.panel.show_code = True
    assert shown.blocks("code")[-1]["text"] == wb.groups_code()


def test_a_new_weight_decay_is_previewed_with_the_optimizers_own_rates():
    wb = Workbench(model := torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)))
    wb.attach(torch.optim.SGD([{"params": model[0].parameters(), "lr": 0.02}, {"params": model[1].parameters()}], 0.5))
    shown = Shown(panel := RatesPanel(wb))
    panel.weight_decay = 0.1
    preview = [each for each in shown.blocks("table") if each["label"].startswith("Preview")][-1]
    shown.click("Apply")
    assert [row[0] for row in preview["rows"]] == list(wb.group_table().index)
    assert set(wb.group_table()["lr"]) == {0.02, 0.5}
