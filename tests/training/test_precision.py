import copy

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from tests.zoo import ZOO, call, outputs
from workbench import Workbench, WorkbenchError, surgery
from workbench.training import MixedPrecision
from workbench.training.resuming.resuming import resume
from workbench.training.resuming.saving import save_checkpoint


@pytest.fixture
def run(loss_of):
    def steps(precision, count, first=0, **options):
        for step in range(first, first + count):
            precision.optimizer.zero_grad()
            precision.backward(loss_of(precision.model, step))
            precision.step(**options)

    return steps


def gentle_scaler():
    return torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_follows_a_float32_run(dtype, flat, make_net, run, loss_of):
    model, twin = make_net(), make_net()
    optimizer, reference = (optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, twin))
    precision = MixedPrecision(model, optimizer, dtype, flat=flat, scaler=gentle_scaler())
    run(precision, 5, max_norm=0.5)
    for step in range(5):
        reference.zero_grad()
        loss_of(twin, step).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        reference.step()
    assert model.head.weight.dtype == dtype
    assert model.stem[1].running_var.dtype == model.blocks[0].norm.weight.dtype == torch.float32
    storages = {master.untyped_storage().data_ptr() for master in precision.master_weights().values()}
    assert len(storages) == (1 if flat else 12)
    precision.to_float32()
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=2e-3 if dtype == torch.float16 else 2e-2)
    assert not any(module._forward_hooks for module in model.modules())
    optimizer.step()


def test_updates_too_small_for_half_precision_add_up():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    precision = MixedPrecision(layer, optim.SGD(layer.parameters(), lr=1e-4), torch.bfloat16)
    for _ in range(100):
        layer.zero_grad()
        precision.backward(layer(torch.ones(1)).sum())
        precision.step()
    assert precision.master_weights()["weight"].item() == pytest.approx(0.99, abs=1e-5)
    assert layer.weight.item() < 1


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_skips_the_step_and_lowers_the_scale(fused, make_net, loss_of):
    model = make_net()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    precision = MixedPrecision(model, optim.AdamW(model.parameters(), fused=fused), scaler=scaler)
    before = copy.deepcopy(dict(model.named_parameters()))
    precision.backward(loss_of(model))
    assert precision.step() is False
    assert scaler.get_scale() == 2.0**39
    assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize("flat", [False, True])
def test_masks_and_freezing_hold_and_edits_in_mid_run_reach_the_masters(flat, make_net, run):
    model = make_net()
    wb = Workbench(model, torch.randn(2, 6))
    wb.prune("blocks.0", amount=0.5)
    wb.freeze(["stem", "blocks.1"])
    stem = copy.deepcopy(model.stem.state_dict())
    optimizer = optim.AdamW(wb.param_groups())
    wb.attach(optimizer)
    precision = MixedPrecision(model, optimizer, flat=flat, scaler=gentle_scaler())
    run(precision, 2)
    wb.unfreeze("blocks.1")
    wb.prune("blocks.1", amount=0.75)
    wb.replace_head(5)
    head = model.head.weight.clone()
    run(precision, 2)
    assert not torch.equal(model.head.weight, head)
    assert surgery.sparsity(precision.master_weights()["blocks.1.up.weight"]) == 0.75
    precision.to_float32()
    assert [surgery.sparsity(block.up.weight) for block in model.blocks] == [0.5, 0.75]
    assert_close(model.stem.state_dict(), stem, rtol=0, atol=0)


def test_weights_written_by_hand_are_not_overwritten_by_old_masters(make_net, run):
    model = make_net()
    precision = MixedPrecision(model, optim.SGD(model.parameters(), lr=1e-4), torch.bfloat16)
    model.head.weight.data.fill_(2)
    run(precision, 1)
    assert_close(model.head.weight.float(), torch.full((3, 8), 2.0), atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_masks_and_freezing_hold_under_autocast(dtype, make_net, loss_of):
    model = make_net()
    optimizer, scaler = optim.AdamW(model.parameters(), lr=0.1), gentle_scaler()
    surgery.prune(model, "blocks", 0.5)
    surgery.freeze(model, "stem")
    before = copy.deepcopy(model.state_dict())
    for step in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_of(model, step)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    changed = {name.split(".")[0] for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {"blocks", "head"}
    assert torch.equal(model.blocks[0].up.weight == 0, before["blocks.0.up.weight"] == 0)


@pytest.mark.parametrize("flat", [False, True])
def test_a_run_resumes_bit_for_bit(flat, make_net, run, tmp_path):
    def start():
        model = make_net()
        return MixedPrecision(model, optim.AdamW(model.parameters()), flat=flat, scaler=gentle_scaler())

    first, second = start(), start()
    run(first, 4)
    save_checkpoint(tmp_path / "last.pth", first.model, optimizer=first.optimizer, others={"precision": first})
    resume(tmp_path / "last.pth", second.model, optimizer=second.optimizer, others={"precision": second})
    run(first, 3, first=4)
    run(second, 3, first=4)
    assert_close(second.master_weights(), first.master_weights(), rtol=0, atol=0)
    assert second.scaler.get_scale() == first.scaler.get_scale()


@pytest.mark.parametrize("name", ["hf_llama", "hf_t5", "tv_vit", "timm_poolformer_s12"])
def test_real_models_give_nearly_the_same_outputs_and_come_back_exactly(name):
    model, inputs = ZOO[name]()
    before, expected = copy.deepcopy(model.state_dict()), outputs(call(model, inputs))[0]
    precision = MixedPrecision(model, optim.SGD(model.parameters()), torch.bfloat16)
    found = outputs(call(model, inputs))[0]
    assert found.dtype == torch.float32
    assert (found - expected).norm() < 0.2 * expected.norm()
    precision.to_float32()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_misuse_is_named(make_net, loss_of):
    model = make_net()
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(WorkbenchError, match="bfloat16"):
        MixedPrecision(model, optimizer, torch.float64)
    with pytest.raises(WorkbenchError, match="none of this model"):
        MixedPrecision(make_net(), optimizer)
    precision = MixedPrecision(model, optimizer)
    with pytest.raises(WorkbenchError, match="already"):
        MixedPrecision(model, optimizer)
    with pytest.raises(WorkbenchError, match="no gradients"):
        precision.step()
    with pytest.raises(WorkbenchError, match=r"in place of optimizer\.step"):
        optimizer.step()
