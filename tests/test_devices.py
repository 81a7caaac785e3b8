"""The core edits on a GPU, and on a model spread over a GPU and the CPU, against a twin that stays on the CPU."""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

import workbench
from tests.accelerator import ACCELERATOR
from workbench import Workbench, surgery, training
from workbench.tensors.statistics import statistics

LAYOUTS = [
    pytest.param(("cpu", "cpu", "cpu"), id="cpu"),
    pytest.param((ACCELERATOR, ACCELERATOR, ACCELERATOR), id="gpu", marks=pytest.mark.accelerator),
    pytest.param((ACCELERATOR, ACCELERATOR, "cpu"), id="gpu-then-cpu", marks=pytest.mark.accelerator),
    pytest.param(("cpu", ACCELERATOR, ACCELERATOR), id="cpu-then-gpu", marks=pytest.mark.accelerator),
]
INPUTS = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def network(devices=(), dtype=torch.float32):
    """Spread as `device_map=` spreads a model, with accelerate's hooks. Rounding makes many magnitudes equal."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)),
        nn.Linear(16, 8),
    ).to(dtype)
    for parameter in model.parameters():
        parameter.data = (parameter.data * 512).round() / 512
    for part, device in zip(model, devices, strict=False):
        add_hook_to_module(part.to(device), AlignDevicesHook(torch.device(device)))
    return model


def assert_same(model, twin, devices):
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0, check_device=False)
    assert not surgery.compare_masks(model, twin)
    for part, device in zip(model, devices, strict=True):
        assert {tensor.device.type for tensor in part.state_dict().values()} == {device}


EDITS = [
    lambda wb: wb.prune(amount=0.1, method="random", scope="global", seed=0),
    lambda wb: wb.prune(amount=0.05),
    lambda wb: wb.prune(amount=0.3, scope="global"),
    lambda wb: wb.prune("1.0", pattern="2:4"),
    lambda wb: wb.prune("1.2", 0.5, pattern="4x4"),
    lambda wb: wb.release_masks("2"),
    lambda wb: wb.adopt_masks(),
    lambda wb: wb.freeze("0"),
    lambda wb: wb.replace(nn.ReLU, nn.GELU),
    lambda wb: wb.replace_head(3, seed=0),
    lambda wb: wb.slim("1.0", indices=[1, 5, 6]),
    lambda wb: wb.load(network(), drop="2"),
    lambda wb: wb.finalize(),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("devices", LAYOUTS)
def test_each_edit_gives_the_bits_of_the_cpu_and_is_undone_exactly(devices, dtype):
    ours, theirs = (Workbench(network(layout, dtype), INPUTS.to(dtype)) for layout in (devices, ()))
    for edit in EDITS:
        edit(ours), edit(theirs)
        assert_same(ours.model, theirs.model, devices)
        assert ours.sparsity().equals(theirs.sparsity())
    assert "_hf_hook" in vars(ours.model[2])
    assert ours.layers()["macs"].equals(theirs.layers()["macs"])
    while ours.can_undo:
        ours.undo()
    assert_same(ours.model, network(dtype=dtype), devices)


@pytest.mark.parametrize("devices", LAYOUTS)
def test_masks_and_freezing_hold_in_training_and_survive_saving(devices, tmp_path):
    wb = Workbench(model := network(devices), INPUTS)
    wb.prune(amount=0.5, scope="global")
    wb.freeze("0.1")
    optimizer = torch.optim.AdamW(wb.param_groups(), fused=True)
    wb.attach(optimizer)
    norm, before = {name: tensor.clone() for name, tensor in model[0][1].state_dict().items()}, wb.sparsity()
    for step in range(4):
        model(INPUTS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert step > 1 or wb.sparsity().equals(before)
        step == 1 and wb.slim("1.0", 0.25)
    torch.testing.assert_close(dict(model[0][1].state_dict()), norm, atol=0, rtol=0)
    assert not wb.check()
    wb.save(tmp_path / "saved")
    assert_same(workbench.restore(tmp_path / "saved", network(devices)), model, devices)
    assert_same(workbench.restore(tmp_path / "saved", network()), model, ["cpu"] * 3)


@pytest.mark.parametrize("devices", LAYOUTS[1:])
def test_thresholds_and_histograms_of_tensors_larger_than_a_chunk(devices):
    def large():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4099, 2500), nn.Linear(7, 9).half(), nn.Linear(1000, 1001).bfloat16())

    model, twin = large(), large()
    for part, device in zip(model, devices, strict=True):
        part.to(device)
    for each in (model, twin):
        surgery.prune(each, amount=0.6, scope="global")
    assert_same(model, twin, devices)
    for found, expected in zip(*(statistics(list(each.parameters())) for each in (model, twin)), strict=True):
        assert (found.zeros, found.counts.tolist()) == (expected.zeros, expected.counts.tolist())


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("devices", LAYOUTS[1:2])
def test_a_model_on_the_gpu_exports(devices, suffix, tmp_path):
    assert workbench.export(network().to(devices[0]), INPUTS, tmp_path / f"model{suffix}").error < 1e-2


@pytest.mark.cuda
def test_fsdp2_and_ddp_with_nccl_on_one_gpu(tmp_path):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("nccl", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        for wrap in (fully_shard, training.wrap_ddp):
            ours, theirs = Workbench(wrap(network().to(ACCELERATOR)), INPUTS), Workbench(network())
            for edit in EDITS[:8]:
                edit(ours), edit(theirs)
            optimizer = torch.optim.AdamW(ours.param_groups())
            ours.model(INPUTS.to(ACCELERATOR)).square().mean().backward()
            optimizer.step()
            assert ours.sparsity().equals(theirs.sparsity())
            workbench.save_distributed(tmp_path / "run", ours.model, optimizer=optimizer)
            workbench.resume(tmp_path / "run", ours.model, optimizer=optimizer)
            workbench.resume(tmp_path / "run", plain := network())
            assert not surgery.compare_masks(plain, theirs.model)
        assert training.average_over_ranks(3) == 3
    finally:
        torch.distributed.destroy_process_group()
