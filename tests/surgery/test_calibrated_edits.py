"""Calibrated edits are ordinary edits."""

import copy
from functools import partial

import pytest
import torch

import workbench
from tests.calibrated_models import assert_state, calibrated, cnn, error, mlp, residual, state
from tests.zoo import ZOO
from workbench.model.running.example import output_tensors
from workbench.training import call_model

EDITS = {
    "wanda": lambda wb, **more: wb.prune(amount=0.5, method="wanda", **more),
    "sparsegpt": lambda wb, **more: wb.prune(pattern="2:4", method="sparsegpt", **more),
    "best": lambda wb, **more: wb.prune(amount=0.6, method="best", scope="global", **more),
    "slim": lambda wb, **more: wb.slim(amount=0.5, **more),
    "shrink": lambda wb, **more: wb.shrink(keep_flops=0.5, points=0, **more),
}


@pytest.mark.parametrize("make", [cnn, residual])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_dry_run_undo_redo_code_and_restore_are_exact(make, edit, tmp_path):
    model, batches = make()
    wb = calibrated(model, batches)
    random_state = torch.get_rng_state()
    edit(wb, dry_run=True)
    assert_state(wb.model, state(model))
    assert edit(wb).changed
    assert torch.equal(torch.get_rng_state(), random_state)
    after = state(wb.model)
    wb.undo()
    assert_state(wb.model, state(model))
    wb.redo()
    assert_state(wb.model, after)

    wb.save(tmp_path / "saved")
    assert_state(workbench.restore(tmp_path / "saved", copy.deepcopy(model)), after)
    names = {"model": copy.deepcopy(model), "batches": batches}
    exec(wb.code(), names)
    assert_state(names["model"], after)


@pytest.mark.parametrize("make", [mlp, cnn, residual])
def test_each_stronger_mask_method_keeps_more_of_the_output(make):
    model, batches = make()
    errors = []
    for method in ("magnitude", "sparsegpt", "best"):
        wb = calibrated(model, batches[1:])
        wb.prune(amount=0.6, method=method)
        errors.append(error(wb.model, model, batches[:1]))
    assert errors == sorted(errors, reverse=True)
    assert errors[2] < errors[0] * 0.75


@pytest.mark.parametrize("make", [mlp, cnn, residual])
def test_repair_keeps_more_of_the_output_than_a_plain_cut(make):
    model, batches = make()
    plain, repaired = (calibrated(model, batches[1:]) for _ in range(2))
    plain.slim(amount=0.5, repair=False)
    repaired.slim(amount=0.5)
    assert error(repaired.model, model, batches[:1]) < error(plain.model, model, batches[:1]) * 0.75


def test_a_scan_leaves_the_model_as_it_was():
    model, batches = cnn()
    wb = calibrated(model, batches)
    for table in (wb.sensitivity(), wb.sensitivity(method="wanda")):
        assert (table[0.75].dropna() > table[0.25].dropna()).all()
    assert_state(wb.model, state(model))


def test_generated_code_does_not_repair_a_cut_from_before_the_calibration():
    model, batches = cnn()
    wb = workbench.Workbench(copy.deepcopy(model), batches[0])
    wb.slim(amount=0.25)
    wb.calibrate(batches)
    wb.slim(amount=0.25)
    exec(wb.code(), {"model": model, "batches": batches, "inputs": batches[0]})
    assert_state(model, state(wb.model))


@pytest.mark.parametrize("name", ["hf_llama", "hf_t5", "tv_vit"])
def test_calibration_helps_on_real_architectures(name):
    model, inputs = ZOO[name]()
    original, drifts = output_tensors(call_model(model, inputs))[0], []
    for batches in (None, [inputs]):
        wb = workbench.Workbench(model, inputs)
        if batches:
            wb.calibrate(batches)
        for edit in (partial(wb.prune, method="best" if batches else "magnitude"), wb.slim):
            edit(amount=0.5)
            drifts.append(float((output_tensors(call_model(model, inputs))[0] - original).norm().detach()))
            wb.undo()
    assert drifts[2] < drifts[0] / 2
    assert drifts[3] < drifts[1] / 2
