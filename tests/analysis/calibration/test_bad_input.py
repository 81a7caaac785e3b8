"""Each fault gives a sound result or an error that names it, and the model never gets NaN."""

import pytest
import torch
from torch import nn

import workbench
from tests.calibrated_models import assert_state, calibrated, cnn, error, interrupt_at, mlp, residual, state
from workbench import WorkbenchError

EDITS = {
    "wanda": lambda wb: wb.prune(amount=0.5, method="wanda"),
    "sparsegpt": lambda wb: wb.prune(amount=0.5, method="sparsegpt"),
    "best": lambda wb: wb.prune(amount=0.5, method="best"),
    "slim": lambda wb: wb.slim(amount=0.5, repair=True),
    "shrink": lambda wb: wb.shrink(keep_flops=0.5, points=0),
}
each_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no calibration batches"),
        (None, {}, "list or a DataLoader"),
        (torch.ones(4, 16), {}, r"tensor.split\(32\)"),
        ([torch.ones(0, 16)], {}, "batch 0 is empty"),
        ([torch.ones(4, 16), torch.ones(4, 15)], {}, "rejects calibration batch 1"),
        ([torch.ones(4, 16).long()], {}, "rejects calibration batch 0"),
        (["a sentence"], {}, "rejects calibration batch 0"),
        ([torch.full((4, 16), torch.nan)], {}, "holds NaN"),
        ([torch.ones(4, 16)], {"unpack": lambda batch: batch.images}, "unpack fails on calibration batch 0"),
        ([torch.ones(4, 3, 16)], {"mask": lambda batch: torch.zeros(4, 3)}, "all padding"),
        ((1 / 0 for _ in "a"), {}, "ZeroDivisionError"),
    ],
)
def test_bad_batches_are_refused_and_the_earlier_ones_stay(batches, options, message):
    wb = calibrated(*mlp())
    with pytest.raises(WorkbenchError, match=message):
        wb.calibrate(batches, **options)
    assert wb.prune(amount=0.5, method="wanda").changed


@each_edit
def test_an_edit_without_data_says_to_calibrate(edit):
    model, batches = mlp()
    with pytest.raises(WorkbenchError, match=r"wb\.calibrate"):
        edit(workbench.Workbench(model, batches[0]))


class Root(nn.Module):
    """NaN on large inputs only, so that the example inputs are fine."""

    def forward(self, x):
        return (100 - x).sqrt()


@each_edit
def test_nan_activations_are_named_and_nothing_changes(edit):
    model, batches = mlp()
    model[3] = Root()
    wb = calibrated(model, [*batches, batches[0] * 1e5])
    with pytest.raises(WorkbenchError, match=r"'4\.weight' hold NaN"):
        edit(wb)
    assert_state(wb.model, state(model))


@each_edit
@pytest.mark.parametrize("data", ["zeros", "one row", "the same row", "huge"])
def test_a_singular_gram_matrix_gives_sound_weights(edit, data):
    model, [batch, *_] = mlp()
    batch = {"zeros": batch * 0, "one row": batch[:1], "the same row": batch[[0] * 50], "huge": batch[:3] * 1e12}[data]
    wb = calibrated(model, [batch])
    edit(wb)
    assert all(parameter.isfinite().all() for parameter in wb.model.parameters())
    assert max(float(weight.detach().abs().max()) for weight in wb.model.parameters() if weight.ndim > 1) < 10
    assert error(wb.model, model, [batch]) < 1


@pytest.mark.parametrize("edit", [*EDITS.values(), workbench.Workbench.reestimate_norms], ids=[*EDITS, "norms"])
def test_an_interrupt_at_any_call_leaves_the_model_as_it_was(edit):
    model, batches = cnn()
    wb = calibrated(model, batches)
    wb.set_metric(lambda model: 0)
    wb.model.train()
    for call in (1, 2, 3, 5, 8, 12, 17, 23, 30, 10**6):
        try:
            with interrupt_at(wb.model[2], call):
                edit(wb)
            break
        except KeyboardInterrupt:
            assert_state(wb.model, state(model))
            assert all(module.training and "forward" not in vars(module) for module in wb.model.modules())
            assert torch.is_grad_enabled()
    assert call > 1
    assert len(wb.recipe) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "need a loss"),
        ({"loss": lambda model, batch: model(batch).sum().item()}, r"\.item\(\)"),
        ({"loss": lambda model, batch: model(batch).sum() * torch.nan}, "NaN"),
        ({"loss": lambda model, batch: batch.labels}, "loss fails on calibration batch 0"),
    ],
)
def test_a_bad_loss_is_named(options, message):
    model, batches = mlp()
    wb = calibrated(model, batches, **options)
    with pytest.raises(WorkbenchError, match=message):
        wb.prune(amount=0.5, method="taylor")
    assert_state(wb.model, state(model))


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda layer: layer.weight, "none negative"),
        (lambda layer: layer.weight.abs()[0], r"shape \(48, 16\)"),
        (lambda layer: layer.gram, "calibrated=True"),
        (lambda layer: 1 / 0, "fails on '0.weight'"),
    ],
)
def test_a_bad_registered_method_is_named(score, message):
    workbench.register_pruning_method("bad", score)
    with pytest.raises(WorkbenchError, match=message):
        calibrated(*mlp()).prune(amount=0.5, method="bad")


@pytest.mark.parametrize("work", [EDITS["shrink"], workbench.Workbench.sensitivity])
def test_a_metric_that_fails_midway_leaves_the_model_as_it_was(work):
    model, batches = residual()
    wb = calibrated(model, batches)
    wb.set_metric(lambda cut: 1 / (error(cut, model, batches) == 0))
    with pytest.raises(WorkbenchError, match=r"metric .* fails \(ZeroDivisionError"):
        work(wb)
    assert_state(wb.model, state(model))
