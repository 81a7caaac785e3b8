import json

import pytest
import torch

from tests.surgery.models import build, call, train
from tests.widgets.fake_browser import Shown
from workbench import Workbench, training
from workbench.base.formatting import bytes_text
from workbench.widgets import FreezePanel, Header, LayerTree, RatesPanel, Screen, TrainPanel, WeightsPanel


@pytest.fixture
def wb(monkeypatch):
    monkeypatch.setattr("workbench.widgets.panels.train._PAUSE", 0)
    monkeypatch.setattr("workbench.training.watching.TIME_SHARE", 1e9)
    monkeypatch.setattr("workbench.facade.watched_run.REFRESH_SHARE", 1e9)
    return Workbench(*build("net"))


def edit(shown, label, value):
    [cell] = [block for block in shown.blocks("editable") if block["label"] == label]
    shown.act(*cell["action"], value)


def test_a_run_appears_step_by_step_and_other_panels_follow(wb):
    wb.set_rates(0.1, layer_decay=0.5)
    wb.attach(optimizer := torch.optim.SGD(wb.param_groups()))
    shown, weights, header = Shown(TrainPanel(wb)), Shown(WeightsPanel(wb)), Shown(Header(wb))
    shown.click("Watch")
    norms = []
    for step in range(1, 4):
        train(wb.model, build("net")[1], optimizer, steps=1)
        norms.append(torch.cat([p.grad.flatten() for p in wb.model.parameters()]).norm().item())
        assert shown.facts["step"] == str(step)
    gradients, _, rates = shown.blocks("lines")
    assert gradients["series"][0]["y"] == pytest.approx(norms, rel=1e-4)
    assert [line["y"][0] for line in rates["series"]] == sorted({g["lr"] for g in optimizer.param_groups})[::-1]
    assert "step\N{NO-BREAK SPACE}2" in header.text

    wb.selection = "fc"
    assert [row[0] for row in shown.blocks("table")[-1]["rows"]] == ["fc"]
    wb.model.fc.weight.data[:] = 0
    train(wb.model, build("net")[1], optimizer, steps=1)
    assert weights.facts["zero"] == "100%"


def test_watching_opens_the_tab_which_draws_before_the_browser_can_answer(wb):
    screen, optimizer = Screen(wb), torch.optim.SGD(wb.model.parameters(), 0.1)
    screen.tab = "Train"
    screen.tab = "Freeze"
    wb.watch(optimizer)
    train(wb.model, build("net")[1], optimizer, steps=1)
    assert screen.tab == Screen(wb).tab == "Train"
    assert "Update / weight" in screen.panel("Train")._drawing


def test_under_mixed_precision_the_screen_never_sees_the_master_weights(wb):
    optimizer, seen = torch.optim.SGD(wb.model.parameters(), 0.1), []
    precision = training.MixedPrecision(wb.model, optimizer, torch.bfloat16)
    wb.watch(optimizer)
    wb._screen.listeners.append(lambda _: seen.append(wb.model.fc.weight.dtype))
    precision.backward(call(wb.model, build("net")[1]).sum())
    precision.step()
    assert set(seen) == {torch.bfloat16}


def test_a_gradient_that_is_not_finite_is_pointed_out(wb):
    shown, optimizer = Shown(TrainPanel(wb)), torch.optim.SGD(wb.model.parameters(), 0.1)
    wb.watch(optimizer)
    wb.model.layer1[1].conv2.weight.register_hook(lambda gradient: gradient / 0)
    train(wb.model, build("net")[1], optimizer, steps=1)
    assert shown.error is None
    assert "'layer1.1.conv2'" in shown.text


def test_editing_the_tables_changes_how_the_attached_optimizer_steps(wb):
    wb.group("fc", name="head", lr=0.1, weight_decay=0)
    optimizer = torch.optim.SGD(wb.param_groups())
    wb.attach(optimizer, scheduler=(scheduler := torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)))
    rates, settings = Shown(RatesPanel(wb)), Shown(TrainPanel(wb))
    edit(rates, "Rate of head", 0.4)
    edit(rates, "Weight decay of head", 0.25)
    edit(settings, "Momentum of head", 0.5)
    expected = wb.model.fc.weight.detach().clone().requires_grad_()
    reference = torch.optim.SGD([expected], 0.2, momentum=0.5, weight_decay=0.25)
    for _ in range(2):
        expected.grad, wb.model.fc.weight.grad = torch.ones(5, 16), torch.ones(5, 16)
        for each in (reference, optimizer, scheduler):
            each.step()
    assert torch.equal(wb.model.fc.weight, expected)
    edit(settings, "Momentum of head", 1.5)
    assert "must be below 1" in settings.error
    settings.click("Reset the state of SGD")
    assert not optimizer.state


def test_an_optimizer_with_groups_of_its_own_keeps_them_and_an_edited_rate(wb):
    optimizer = torch.optim.Adam([{"params": wb.model.stem.parameters()}, {"params": wb.model.fc.parameters()}])
    wb.attach(optimizer)
    shown = Shown(TrainPanel(wb))
    edit(shown, "Rate of group 1", 0.5)
    edit(shown, "Beta of group 0", 0.9)
    wb.replace_head(2)
    assert [(g["lr"], g["betas"][1]) for g in optimizer.param_groups] == [(1e-3, 0.9), (0.5, 0.999)]
    wb.set_rates(eps=1e-6)
    assert {(g["lr"], g["betas"][1]) for g in optimizer.param_groups if g["params"]} == {(1e-3, 0.9), (0.5, 0.999)}


def test_one_cell_sets_the_momentum_of_all_groups(wb):
    wb.attach(optimizer := torch.optim.SGD(wb.param_groups()))
    shown = Shown(TrainPanel(wb))
    edit(shown, "Momentum of all groups", 0.5)
    assert len(optimizer.param_groups) > 1
    assert {group["momentum"] for group in optimizer.param_groups} == {0.5}


@pytest.mark.parametrize("second", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("row", ["all groups", "decay"])
def test_typed_momentum_is_one_step_and_outlasts_regrouping(wb, second, row):
    wb.group(name="no_decay", betas=(0.8, 0.7))
    optimizers = torch.optim.Adam(wb.param_groups(exclude="fc")), second(wb.param_groups("fc"))
    wb.attach(optimizers)

    def now():
        controls = map(training.OptimizerControls, optimizers)
        rows = (zip(c.optimizer.param_groups, c.momentum, c.beta, strict=True) for c in controls)
        return {p: (momentum, beta) for each in rows for group, momentum, beta in each for p in group["params"]}

    start = now()
    typed = {p for g in optimizers[0].param_groups if row in ("all groups", g["name"]) for p in g["params"]}
    wanted = {p: (0.5, old[1]) if p in typed else old for p, old in start.items()}
    edit(Shown(TrainPanel(wb)), f"Momentum of {row} in Adam", 0.5)
    assert now() == wanted
    wb.set_rates(layer_decay=0.5)
    assert now() == wanted
    wb.undo()
    wb.undo()
    assert now() == start


def test_a_run_with_one_sample_says_why_it_has_no_charts(wb):
    shown, optimizer = Shown(TrainPanel(wb)), torch.optim.SGD(wb.model.parameters(), 0.1)
    with wb.watch(optimizer, every=5):
        train(wb.model, build("net")[1], optimizer, steps=2)
    assert "Only step 1 has been sampled" in shown.text
    assert not shown.blocks("lines")


def test_a_trial_points_out_a_stalled_layer_in_the_tool_and_in_the_tree(wb):
    wb.group("layer1.1.conv2", name="still", lr=1e-12)
    shown, tree = Shown(TrainPanel(wb)), LayerTree(wb, show="update")
    tree.on_shown()
    assert next(block for block in shown.blocks("button") if block["label"] == "Try a few steps")["disabled"]
    wb.calibrate([build("net")[1]], loss=lambda model, batch: call(model, batch).square().mean())
    shown.click("Try a few steps")
    assert "'layer1.1.conv2' is stalled" in shown.text
    names, (kinds, by_row) = tree.live.outline.names, json.loads(tree._rows)["marks"].values()
    marked = [name for name, kind in zip(names, by_row, strict=True) if "stalled" in str(kinds[kind])]
    assert marked == ["layer1", "layer1.1", "layer1.1.conv2"]
    ratio = tree._reading.values[names.index("fc")]
    assert ratio == pytest.approx(wb.layer_updates().update_ratio["fc"])


def test_the_freeze_tool_shows_what_each_button_then_does(wb):
    wb.selection = "layer1"
    shown = Shown(FreezePanel(wb))
    promised = {label: sizes[:3] for label, *sizes in shown.blocks("table")[0]["rows"]}
    assert list(promised) == ["Now", "Freeze", "Freeze all before", "Train only this"]
    for label in list(promised)[1:]:
        shown.click(label)
        assert [bytes_text(size) for size in wb.training_memory().loc["now"].iloc[:3]] == promised[label]
        wb.undo()
