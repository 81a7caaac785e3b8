import gc
import weakref

import pytest
import torch

from tests.models import mlp
from tests.widgets.fake_browser import Shown
from workbench import Workbench, WorkbenchError
from workbench.widgets import CodeLine, Header


def test_the_code_line_follows_edits_transactions_and_undo():
    wb = Workbench(mlp())
    first = wb.freeze("0").code
    line = Shown(CodeLine(wb))

    def code():
        return line.blocks("code")[0]["text"]

    assert code() == first
    with wb.transaction():
        both = [wb.unfreeze("0").code, wb.prune(amount=0.5).code]
    assert code().splitlines() == ["with wb.transaction():", *(f"    {each}" for each in both)]
    wb.undo(force=True)
    assert code() == "wb.undo(force=True)"
    wb.apply(wb.recipe, dry_run=True)
    with pytest.raises(WorkbenchError):
        wb.freeze("nothing")
    wb.set_inputs(None)
    assert code() == "wb.undo(force=True)"


def test_an_assembled_model_starts_with_the_code_that_made_it():
    student = Workbench(mlp()).assemble(["0", "1"])
    assert "wb.assemble(" in Shown(CodeLine(student)).blocks("code")[0]["text"]


def test_a_panel_can_add_a_figure_to_the_header():
    header = Header(Workbench(mlp()))
    header.live.screen.header_items["mine"] = lambda: "epoch=7"
    Shown(header)
    assert "epoch=7" in header._drawing


def test_a_watched_optimizer_does_not_keep_the_workbench_alive():
    model = mlp()
    wb, optimizer = Workbench(model), torch.optim.SGD(model.parameters(), 0.1)
    watcher, editor = wb.watch(optimizer), weakref.ref(wb._editor)
    del wb
    gc.collect()
    optimizer.step()
    assert editor() is None
    assert watcher.steps == 1
