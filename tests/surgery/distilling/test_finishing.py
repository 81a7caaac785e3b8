"""What `shrink` and `remove` do to win quality back."""

import copy

import pytest
import torch

from tests.calibrated_models import correlated, residual
from tests.models import snapshot
from workbench import Workbench, WorkbenchError, surgery


def calibrated():
    torch.manual_seed(0)
    model, batches = residual()[0], list(correlated(1024, 16).split(128))
    wb = Workbench(model, batches[0])
    wb.calibrate(batches)
    return wb, copy.deepcopy(model), batches


@torch.no_grad()
def error(model, original):
    torch.manual_seed(9)
    inputs = correlated(256, 16)
    return float((model(inputs) - original(inputs)).norm() / original(inputs).norm())


def test_shrink_finishes_with_distillation_in_the_same_step():
    wb, original, batches = calibrated()
    repaired = wb.shrink(keep_flops=0.3, points=0).metric[1], error(wb.model, original)
    wb.undo()
    report = wb.shrink(keep_flops=0.3, points=0, distill=80, max_drop=0.98 * repaired[0])
    assert error(wb.model, original) < 0.95 * repaired[1]
    with pytest.warns(match="fitted"):
        assert report.metric[1] == pytest.approx(wb.drift(), rel=1e-4)
    assert "Distilled from the uncut model in 80 steps" in str(report)
    plain = copy.deepcopy(original)
    surgery.shrink(plain, batches[0], batches, keep_flops=0.3, points=0, distill={"steps": 80})
    assert snapshot(plain) == snapshot(wb.model)
    wb.undo()
    assert snapshot(wb.model) == snapshot(original)


@pytest.mark.parametrize(
    ("distill", "message"),
    [({"lr": 100, "steps": 3}, "diverged"), ({"step": 3}, "Did you mean 'steps'"), (0.5, "whole number")],
)
def test_a_distillation_that_fails_takes_the_cut_back(distill, message):
    wb, original, _ = calibrated()
    with pytest.raises(WorkbenchError, match=message):
        wb.shrink(keep_flops=0.5, points=0, distill=distill)
    assert snapshot(wb.model) == snapshot(original)


def test_once_calibrated_remove_refits_only_what_follows():
    wb, original, batches = calibrated()
    assert wb.remove("blocks.1", repair=False).code == 'wb.remove("blocks.1", repair=False)'
    bare = error(wb.model, original)
    wb.undo()
    wb.remove("blocks.1")
    assert error(wb.model, original) < 0.6 * bare
    torch.testing.assert_close(wb.model.blocks[0].state_dict(), original.blocks[0].state_dict(), rtol=0, atol=0)
    plain = copy.deepcopy(original)
    surgery.remove(plain, "blocks.1", batches[0], batches=batches)
    assert snapshot(plain) == snapshot(wb.model)
    with pytest.raises(WorkbenchError, match=r"wb\.calibrate"):
        Workbench(copy.deepcopy(original), batches[0]).apply(wb.recipe)


def test_a_removal_that_was_recorded_without_repair_replays_without():
    wb, original, batches = calibrated()
    bare = Workbench(original, batches[0])
    assert bare.remove("blocks.1").code == 'wb.remove("blocks.1")'
    recipe = bare.recipe.to_dict()
    del recipe["steps"][0]["request"]["repair"]
    wb.apply(recipe)
    assert snapshot(wb.model) == snapshot(bare.model)
