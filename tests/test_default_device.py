"""Every edit, look and file under `torch.set_default_device`, against a twin on the CPU."""

import ast
import random
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.nn.utils import prune

import workbench
from tests.accelerator import ACCELERATOR, IS_STAND_IN
from tests.editing.test_random_edits import EDITS, other_weights
from tests.models import convnet, images, mlp, rows
from workbench import Workbench, WorkbenchError, surgery, training

FACTORIES = "arange as_tensor empty eye full linspace ones rand randint randn randperm sparse_coo_tensor tensor zeros"


def test_the_package_says_on_which_device_it_makes_each_tensor():
    silent = []
    for path in Path(workbench.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            makes = isinstance(node, ast.Call) and ast.unparse(node.func) in [f"torch.{f}" for f in FACTORIES.split()]
            if makes and not any(keyword.arg in ("device", None) for keyword in node.keywords):
                silent.append(path.name)
    assert set(silent) == {"frozen_batch_norm.py"}  # a layer that users make, which follows the default as others do


def twins(spread=False):
    """Calibrated workbenches on the accelerator and on the CPU."""
    model = convnet().to(ACCELERATOR)
    if spread:  # as `device_map=` leaves a model
        for name, part in model.named_children():
            for number, each in enumerate(part if name == "blocks" else [part]):
                device = torch.device("cpu" if number else ACCELERATOR)
                add_hook_to_module(each.to(device), AlignDevicesHook(device))
    benches = [Workbench(model, images()), Workbench(convnet(), images())]
    for wb in benches:
        wb.calibrate([images(), images() * 2])
    return benches


def outcome(call, *args, **options):
    try:
        return call(*args, **options).changed
    except WorkbenchError as error:
        return str(error)


@pytest.mark.accelerator
@pytest.mark.parametrize("spread", [False, True], ids=["default device", "device map"])
@pytest.mark.parametrize("number", range(len(EDITS)))
def test_each_edit_does_what_it_does_on_the_cpu(number, spread):
    (ours, theirs), _ = twins(spread), other_weights()
    name, args, options = EDITS[number](theirs, random.Random(number))
    wanted = outcome(getattr(theirs, name), *args, **options)
    name, args, options = EDITS[number](ours, random.Random(number))
    with nullcontext() if spread else torch.device(ACCELERATOR):
        got = outcome(getattr(ours, name), *args, **options)
    assert got == wanted or (name == "shrink" and isinstance(got, list))  # it may spread its cut in another way
    assert spread or {tensor.device.type for tensor in ours.model.state_dict().values()} == {ACCELERATOR}
    if ours.can_undo:
        probe = (
            torch.ones(2, ours.model.stem[0].in_channels, *images().shape[2:])
            if name == "set_input_channels"
            else images()
        )
        got = ours.model.eval()(probe.to(ACCELERATOR)).cpu()
        torch.testing.assert_close(got, theirs.model.eval()(probe), atol=2e-2, rtol=2e-2)
        ours.undo()
    torch.testing.assert_close(ours.model.state_dict(), convnet().state_dict(), atol=0, rtol=0, check_device=False)


@pytest.mark.accelerator
@pytest.mark.parametrize("spread", [False, True], ids=["default device", "device map"])
@pytest.mark.parametrize("look", ["layers", "sparsity", "block_scores", "sensitivity", "activations"])
def test_each_table_is_that_of_the_cpu(look, spread):
    ours, theirs = twins(spread)
    with nullcontext() if spread else torch.device(ACCELERATOR):
        got = getattr(ours, look)()
    got, wanted = (table.select_dtypes("number").astype(float).to_numpy() for table in (got, getattr(theirs, look)()))
    assert got == pytest.approx(wanted, rel=0.1, abs=1e-3, nan_ok=True)


@pytest.mark.accelerator
def test_files_are_written_and_read(tmp_path):
    ours, theirs = twins()
    fresh, resumed, pruned = convnet(seed=1), convnet(seed=1).to(ACCELERATOR), convnet(seed=2)
    prune.l1_unstructured(pruned.stem[0], "weight", 0.5)
    torch.save(pruned.state_dict(), tmp_path / "pruned.pt")
    with torch.device(ACCELERATOR):
        ours.load(tmp_path / "pruned.pt")
        ours.prune("blocks", 0.5, pattern="2x2")
        ours.save(tmp_path / "saved")
        workbench.restore(tmp_path / "saved", fresh)
        workbench.save_checkpoint(tmp_path / "run.pth", ours.model)
        workbench.resume(tmp_path / "run.pth", resumed)
        workbench.convert_checkpoint(tmp_path / "run.pth", tmp_path / "run.safetensors")
        assert workbench.diff(tmp_path / "run.safetensors", fresh).identical
        assert not surgery.compare_masks(resumed, fresh)
        assert len(surgery.sample(resumed.stem[0].weight, 4)) == 4
    theirs.load(tmp_path / "pruned.pt")
    theirs.prune("blocks", 0.5, pattern="2x2")
    torch.testing.assert_close(resumed.state_dict(), theirs.model.state_dict(), atol=0, rtol=0, check_device=False)


@pytest.mark.accelerator
def test_what_needs_float64_works_on_a_device_without_it():
    norms = []
    for device in (ACCELERATOR, "cpu"):
        model = mlp().to(device)
        model(rows().to(device)).sum().backward()
        norms.append(training.gradient_norm(model, 3))
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    assert training.average_over_ranks(torch.tensor(3, device=ACCELERATOR)) == 3


@pytest.mark.accelerator
@pytest.mark.skipif(not IS_STAND_IN, reason="registers a kernel for the stand-in device")
def test_a_composite_operator_that_a_device_runs_whole_is_followed():
    def linear(x, weight, bias=None):
        return nn.functional.linear(x.cpu(), weight.cpu(), bias.cpu()).to(ACCELERATOR)

    wanted = Workbench(mlp(), rows()).slim(amount=0.25)
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("linear", linear, "PrivateUse1")  # as Apple's backend has
        assert Workbench(mlp().to(ACCELERATOR), rows()).slim(amount=0.25).kept == wanted.kept
