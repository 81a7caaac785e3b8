import pytest
import torch
from torch import nn

from tests.surgery.models import build, run, state, train
from workbench import Workbench, WorkbenchError, surgery


class ClampedNorm(nn.BatchNorm2d):
    def forward(self, inputs):
        return super().forward(inputs).clamp(min=-1)


@pytest.mark.parametrize("with_inputs", [True, False])
@pytest.mark.parametrize("edit", [lambda wb: wb.replace("1", "frozen_batch_norm"), lambda wb: wb.fold_norms()])
def test_a_norm_that_does_more_than_normalize_is_neither_frozen_nor_folded(edit, with_inputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), ClampedNorm(4)).eval()
    before = state(model)
    with pytest.raises(WorkbenchError, match="more than rounding"):
        edit(Workbench(model, torch.randn(2, 3, 16, 16) if with_inputs else None))
    assert state(model) == before


def test_a_merge_is_refused_if_a_hook_acts_on_the_adapter():
    model, inputs = build("net")
    wb = Workbench(model, inputs)
    wb.add_lora("fc", rank=2)
    train(model, inputs)
    model.fc.lora.register_forward_hook(lambda module, args, output: 2 * output)
    before = state(model)
    for edit in (wb.merge_lora, wb.finalize):
        with pytest.raises(WorkbenchError, match="more than rounding"):
            edit()
    assert state(model) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_that_the_model_amplifies_is_not_refused(dtype):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), torch.randn(16, 8)
    mean = 1e4 if dtype == torch.float32 else 30
    model[0].bias.data.fill_(mean)
    model[1].running_mean.fill_(mean)
    assert "output differs by" in surgery.fold_norms(model.to(dtype), inputs=inputs.to(dtype)).summary


@pytest.mark.parametrize("name", ["net", "gpt2", "encoder"])
def test_prune_lora_train_finalize_keeps_the_output_and_the_zeros(name):
    model, inputs = build(name)
    wb = Workbench(model, inputs)
    wb.prune(amount=0.5)
    zeros, start = {key: each == 0 for key, each in model.named_parameters()}, run(model, inputs)
    wb.add_lora(rank=2)
    train(model, inputs)
    expected = run(model, inputs)
    assert not torch.allclose(expected, start, atol=1e-3)
    wb.finalize()
    torch.testing.assert_close(run(model, inputs), expected)
    assert all(torch.equal(each == 0, zeros[key]) for key, each in model.named_parameters())


def test_a_weight_that_was_pruned_under_its_lora_merges_only_without_its_mask():
    model, inputs = build("net")
    surgery.add_lora(model, "fc", rank=2)
    train(model, inputs)
    surgery.prune(model, "fc", amount=0.5)
    expected = run(model, inputs)
    with pytest.raises(WorkbenchError, match="release_masks"):
        surgery.finalize(model)
    surgery.release_masks(model)
    surgery.finalize(model)
    torch.testing.assert_close(run(model, inputs), expected)
