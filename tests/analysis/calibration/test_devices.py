"""Calibration over several processes, and on a GPU."""

import copy
from pathlib import Path

import pytest
from torch import nn

from tests.accelerator import ACCELERATOR
from tests.calibrated_models import assert_state, calibrated, cnn, error, residual, state, transformer
from tests.launching import torchrun
from workbench.analysis.calibration.moments import Moments

EDITS = {
    "wanda": lambda wb: wb.prune(amount=0.5, method="wanda"),
    "sparsegpt": lambda wb: wb.prune(pattern="2:4", method="sparsegpt"),
    "best": lambda wb: wb.prune(amount=0.5, method="best", scope="global"),
    "taylor": lambda wb: wb.prune(amount=0.5, method="taylor"),
    "slim": lambda wb: wb.slim(amount=0.5),
    "shrink": lambda wb: wb.shrink(keep_flops=0.5, multiple_of=2, points=1),
}


def loss(model, batch):
    return model(batch).square().mean()


def test_two_ranks_with_different_data_make_the_model_that_one_makes_of_all_of_it():
    torchrun(Path(__file__).with_name("ranks.py"))


@pytest.mark.accelerator
@pytest.mark.parametrize("make", [cnn, residual, transformer])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_gpu_does_its_own_arithmetic_and_is_as_good_as_the_cpu(make, edit, monkeypatch):
    model, batches = make()
    on_cpu, on_gpu = (
        calibrated(model, batches, loss=loss),
        calibrated(copy.deepcopy(model).to(ACCELERATOR), batches, loss=loss),
    )
    before, devices, finish = state(on_gpu.model), set(), Moments.finish
    edit(on_cpu)
    monkeypatch.setattr(Moments, "finish", lambda m, *a, **k: (devices.add(m.mean_gi.device.type), finish(m, *a, **k)))
    edit(on_gpu)
    assert devices == (set() if edit is EDITS["taylor"] else {ACCELERATOR})
    assert all((not tensor.is_cpu) for tensor in on_gpu.model.state_dict().values())
    result = copy.deepcopy(on_gpu.model).cpu()
    assert error(result, model, batches) == pytest.approx(error(on_cpu.model, model, batches), rel=0.15)
    on_gpu.undo()
    assert_state(on_gpu.model, before)


@pytest.mark.accelerator
def test_scans_scores_and_statistics_on_a_gpu_equal_those_on_the_cpu():
    found = []
    (blocks, rows), (convolutions, images) = residual(), cnn()
    for device in ("cpu", ACCELERATOR):
        wb = calibrated(copy.deepcopy(blocks).to(device), rows)
        tables = [wb.sensitivity(), wb.sensitivity(method="sparsegpt"), wb.block_scores()]
        found.append([value for table in tables for value in table.select_dtypes("number").to_numpy().flat])
        wb = calibrated(copy.deepcopy(convolutions).to(device), images)
        wb.reestimate_norms()
        found[-1] += wb.model[4].running_var.tolist()
    assert found[1] == pytest.approx(found[0], rel=0.1, nan_ok=True)


class To(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def forward(self, x):
        return x.to(self.device)


@pytest.mark.accelerator
@pytest.mark.parametrize("name", ["best", "slim"])
@pytest.mark.parametrize("devices", [("cpu", ACCELERATOR), (ACCELERATOR, "cpu")])
def test_a_model_on_two_devices_stays_on_them(name, devices):
    model, batches = residual()
    model.blocks.insert(2, To("cpu"))
    spread = copy.deepcopy(model).to(devices[1])
    spread.blocks[:2].to(devices[0])
    spread.blocks[2].device = devices[1]
    whole, wb = calibrated(model, batches), calibrated(spread, batches)
    EDITS[name](whole)
    EDITS[name](wb)
    assert [p.device for p in wb.model.parameters()] == [p.device for p in spread.parameters()]
    assert wb.drift() == pytest.approx(whole.drift(), rel=0.15)
