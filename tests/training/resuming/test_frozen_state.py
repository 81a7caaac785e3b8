"""What was frozen or unfrozen in mid-run, as by a click, is not in the script that resumes the run."""

import pytest
import torch

import workbench
from tests.models import snapshot
from workbench import Workbench, WorkbenchError, training


def started(model, *, gradually=False):
    wb = Workbench(model)
    wb.freeze("stem")
    wb.set_rates(0.01, layer_decay=0.5)
    optimizer = torch.optim.AdamW(wb.param_groups())
    wb.attach(optimizer, scheduler=(rates := training.WarmupCosine(optimizer, steps=8)))
    others = {"stages": training.GradualUnfreezing(wb, {1: "blocks.1", 5: "blocks.0"})} if gradually else {}
    return wb, [optimizer, 3, rates, *others.values()], {"optimizer": optimizer, "scheduler": rates, "others": others}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save", [workbench.save_checkpoint, workbench.save_distributed])
@pytest.mark.parametrize("gradually", [False, True])
def test_a_run_carries_on_after_an_unfreezing(save, gradually, make_net, train, tmp_path):
    wb, loop, state = started(make_net(), gradually=gradually)
    wb.unfreeze(["stem", "blocks.0"])
    train(wb.model, *loop)
    save(tmp_path / "run", wb.model, **state)
    train(wb.model, *loop, first=3)

    again, loop, state = started(make_net(), gradually=gradually)
    workbench.resume(tmp_path / "run", again.model, **state)
    train(again.model, *loop, first=3)
    torch.testing.assert_close(again.model.state_dict(), wb.model.state_dict(), rtol=0, atol=0)


def test_freezing_comes_back_only_with_the_optimizer_and_is_announced(make_net, tmp_path):
    wb, _, state = started(make_net())
    wb.freeze("head")
    workbench.save_checkpoint(tmp_path / "run", wb.model, **state)
    again, _, state = started(make_net())
    workbench.resume(tmp_path / "run", again.model)
    assert again.model.head.weight.requires_grad
    with pytest.warns(UserWarning, match="Froze 'head.weight'"):
        workbench.resume(tmp_path / "run", again.model, **state)
    assert not again.model.head.weight.requires_grad


@pytest.mark.filterwarnings("error:Froze")
def test_a_refused_optimizer_leaves_the_freezing_as_it_was(make_net, tmp_path):
    wb, _, state = started(make_net())
    wb.unfreeze()
    wb.freeze("blocks.0")
    workbench.save_checkpoint(tmp_path / "run", wb.model, **state)
    model = started(make_net())[0].model
    before = snapshot(model)
    with pytest.raises(WorkbenchError, match="does not fit"):
        workbench.resume(tmp_path / "run", model, optimizer=torch.optim.SGD(model.head.parameters()))
    assert snapshot(model) == before
