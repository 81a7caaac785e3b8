import contextlib

import torch
from torch import nn

from tests.models import mlp, rows, train
from tests.widgets.fake_browser import Shown
from workbench import Workbench, widgets
from workbench.widgets.kernel import kernel


@contextlib.contextmanager
def running_cell():
    kernel().busy = True
    try:
        yield
    finally:
        kernel()._cell_ended(None)


def steps(wb):
    return [step.code for step in wb.recipe]


def test_a_click_keeps_its_pick_and_form_when_the_cell_sets_others():
    wb = Workbench(mlp())
    shown = Shown(widgets.PrunePanel(wb))
    with running_cell():
        shown.act("apply", pick=["2"], form={"amount": 0.25})
        wb.selection, shown.panel.amount = "0", 0.9
        assert steps(wb) == []
    assert steps(wb) == ['wb.prune("2", amount=0.25)']


def test_a_click_is_refused_when_an_earlier_one_gave_its_name_to_another_block():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(3)]
    wb = Workbench(nn.Sequential(*blocks), torch.ones(1, 4))
    shown, header = Shown(widgets.SlimPanel(wb)), Shown(widgets.Header(wb))
    with running_cell():
        shown.act("remove", pick=["1"])
        shown.act("remove", pick=["1"])
    assert list(wb.model) == [blocks[0], blocks[2]]
    assert "renumbered" in shown.error
    with running_cell():
        for action in ("undo", "redo", "undo"):
            header.act(action)
    assert list(wb.model) == blocks


def test_steering_lets_a_click_through_after_training_and_not_after_a_change_of_structure():
    wb = Workbench(mlp())
    shown = Shown(widgets.FreezePanel(wb))
    with running_cell():
        shown.act("freeze", pick=["0"])
        train(wb.model, rows(), torch.optim.SGD(wb.model.parameters(), 0.1))
        wb.refresh()
        wb.prune(amount=0.5)
        wb._screen.steer()
        assert steps(wb)[-1] == 'wb.freeze("0")'
        shown.act("unfreeze", pick=["0"])
        wb.replace_head(2)
        wb._screen.steer()
        assert "changed after you clicked" in shown.error


def test_a_refusal_in_a_tab_that_was_left_shows_in_the_header():
    wb = Workbench(mlp())
    header, shown = Shown(widgets.Header(wb)), Shown(widgets.FreezePanel(wb))
    with running_cell():
        shown.act("freeze", label="Freeze")
        shown.panel.on_hidden()
        wb.prune(amount=0.5)
    assert "Freeze: The model changed" in header.error
