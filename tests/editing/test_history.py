import gc
import weakref

import pytest
import torch
from torch import nn

from tests.models import convnet, gpt2, images, mlp, rows, snapshot, tokens, train
from workbench import Recipe, Workbench, WorkbenchError


def test_undo_asks_before_it_overwrites_training():
    wb = Workbench(mlp())
    original = wb.model[0].weight.clone()
    wb.prune("0", amount=0.5)
    zeros = wb.model[0].weight == 0
    train(wb.model, rows(), torch.optim.AdamW(wb.model.parameters(), fused=True))
    with pytest.raises(WorkbenchError, match=r"'0.weight'.*force=True"):
        wb.undo()
    wb.undo(force=True)
    assert torch.equal(wb.model[0].weight[zeros], original[zeros])


def test_undo_asks_before_it_drops_a_trained_head():
    wb = Workbench(mlp())
    wb.replace_head(2)
    train(wb.model, rows(), torch.optim.SGD(wb.model.parameters(), 0.1))
    with pytest.raises(WorkbenchError, match="force=True"):
        wb.undo()


def test_undoing_a_tied_head_brings_back_the_tie_and_the_config():
    wb = Workbench(gpt2(), tokens())
    before = snapshot(wb.model)
    wb.replace_head(3, target="lm_head")
    assert snapshot(wb.model)["config"] != before["config"]
    wb.undo()
    assert snapshot(wb.model) == before


def test_a_new_edit_ends_redo():
    wb = Workbench(mlp())
    wb.freeze("0")
    wb.undo()
    wb.freeze("2")
    with pytest.raises(WorkbenchError, match="nothing to redo"):
        wb.redo()


def test_a_transaction_is_one_step_and_need_only_run_at_its_end():
    wb = Workbench(mlp(), rows())
    with wb.transaction():
        wb.replace("0", nn.Linear(8, 3))
        wb.replace("2", nn.Linear(3, 16))
    wb.undo()
    assert snapshot(wb.model) == snapshot(mlp())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError, None])
def test_a_failed_transaction_leaves_nothing(error):
    wb = Workbench(mlp(), rows())

    def edit():
        with wb.transaction():
            wb.prune(amount=0.5)
            wb.replace("0", nn.Linear(8, 3))
            if error:
                raise error

    with pytest.raises(error or WorkbenchError):
        edit()
    assert snapshot(wb.model) == snapshot(mlp())
    assert len(wb.recipe) == 0


def test_an_interrupt_within_an_edit_leaves_nothing():
    def interrupt_once_edited(model, arguments):
        if isinstance(model[1], nn.GELU):
            raise KeyboardInterrupt

    wb = Workbench(mlp(), rows())
    wb.model.register_forward_pre_hook(interrupt_once_edited)
    before = snapshot(wb.model)
    with pytest.raises(KeyboardInterrupt):
        wb.replace(nn.ReLU, nn.GELU)
    assert snapshot(wb.model) == before


def test_a_thousand_edits_stay_within_the_budget_and_undo_exactly():
    wb = Workbench(mlp(), history_budget=5000)
    for step in range(500):
        wb.prune("2", amount=0.5, method="random", seed=step)
        wb.replace("2", "fresh_weights", seed=step)
        assert wb._editor.history.bytes_in_memory <= 5000
    while wb.can_undo:
        wb.undo()
    assert snapshot(wb.model) == snapshot(mlp())


def test_autosave_follows_edits_and_undo(tmp_path):
    wb = Workbench(mlp(), autosave=tmp_path / "recipe.yaml")
    wb.freeze("0")
    wb.prune(amount=0.5)
    wb.undo()
    assert [step.edit for step in Recipe.load(tmp_path / "recipe.yaml")] == ["freeze"]


def test_closing_lets_go_of_the_model():
    wb = Workbench(convnet(), images())
    wb.prune(amount=0.5)
    wb.selection = "fc"
    model = weakref.ref(wb.model)
    wb.close()
    gc.collect()
    assert model() is None
    with pytest.raises(WorkbenchError, match="closed"):
        wb.freeze()


@pytest.mark.parametrize(
    ("arguments", "message"), [((mlp(), torch.ones(2, 3)), "inputs"), ((mlp().state_dict(),), "OrderedDict")]
)
def test_a_bad_model_or_bad_inputs(arguments, message):
    with pytest.raises(WorkbenchError, match=message):
        Workbench(*arguments)


@pytest.mark.parametrize("made_in_it", [False, True])
def test_edits_in_and_out_of_inference_mode(made_in_it):
    with torch.inference_mode(made_in_it):
        wb = Workbench(convnet(), images())
    with torch.inference_mode(not made_in_it):
        wb.replace_head(2)
        wb.prune(amount=0.5)
        wb.slim(amount=0.25)
        wb.undo()
        wb.undo()
        wb.redo()
    assert {parameter.is_inference() for parameter in wb.model.parameters()} == {made_in_it}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("edit", [lambda wb: wb.prune("0", amount=0.5), lambda wb: wb.replace("1", nn.GELU)])
def test_torchscript_is_refused(edit):
    wb = Workbench(torch.jit.script(mlp()))
    with pytest.raises(WorkbenchError, match="TorchScript"):
        edit(wb)
    assert torch.equal(wb.model(rows()), mlp()(rows()))
