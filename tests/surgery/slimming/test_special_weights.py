"""Slimming next to weight norm, adapters, constants, box heads and fused experts."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations

import workbench
from tests import mixtures
from workbench import WorkbenchError, surgery
from workbench.analysis.channels.checking import proof
from workbench.surgery.slimming.edit import Slim

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FORMS = pytest.mark.parametrize("normed", [parametrizations.weight_norm, nn.utils.weight_norm], ids=["new", "hook"])


def vocoder(normed, dim=0):
    torch.manual_seed(0)
    layers = [nn.Conv1d(4, 8, 3), nn.ConvTranspose1d(8, 8, 4, 2), nn.Conv1d(8, 2, 3)]
    model = nn.Sequential(*(part for each in layers for part in (normed(each, dim=dim), nn.LeakyReLU())))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    return model.eval(), torch.randn(2, 4, 10)


def output_without(model, removed, inputs):
    """With the activations of the removed channels set to zero."""
    for name, layer in model.named_children():
        inputs = layer(inputs).index_fill(1, torch.tensor(removed.get(name, []), dtype=torch.long), 0)
    return inputs


@FORMS
@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_under_weight_norm_the_other_channels_keep_their_effect(normed, dim):
    (model, signal), (original, _) = vocoder(normed, dim), vocoder(normed, dim)
    wb = workbench.Workbench(model, signal)
    report = wb.slim(amount=0.5)
    assert model[2].weight.shape == (4, 4, 4)
    torch.testing.assert_close(model(signal), output_without(original, report.removed, signal))
    wb.undo()
    assert torch.equal(model(signal), original(signal))


@FORMS
def test_the_check_sees_a_cut_that_forgets_the_gain(normed, monkeypatch):
    monkeypatch.setattr(proof, "rescaled_gains", lambda *_: {})
    with pytest.raises(WorkbenchError, match="differs from the zeroed model"):
        surgery.slim(*vocoder(normed), "2", 0.5)


@FORMS
def test_a_cut_under_weight_norm_restores_and_is_not_streamed_without_its_gains(normed, tmp_path):
    model, signal = vocoder(normed)
    torch.save(model.state_dict(), tmp_path / "whole.pt")
    wb = workbench.Workbench(model, signal)
    wb.slim(amount=0.5)
    wb.save(tmp_path / "cut")
    assert torch.equal(workbench.restore(tmp_path / "cut", vocoder(normed)[0])(signal), model(signal))
    with pytest.raises(WorkbenchError, match="rescales"):
        workbench.apply_to_checkpoint(wb.recipe, tmp_path / "whole.pt", tmp_path / "out")


@pytest.mark.parametrize("normed", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_under_spectral_norm_the_other_channels_keep_their_effect(normed):
    def built():
        torch.manual_seed(0)
        return nn.Sequential(normed(nn.Conv1d(4, 8, 3)), nn.ReLU(), normed(nn.ConvTranspose1d(8, 2, 3))).eval()

    model, signal = built(), torch.randn(2, 4, 10)
    report = surgery.slim(model, signal, amount=0.5)
    torch.testing.assert_close(model(signal), output_without(built(), report.removed, signal), rtol=1e-4, atol=1e-4)


def adapted(library):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 6))
    if library == "peft":
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False))
    surgery.add_lora(model, ["0", "2"], rank=4)
    return model


def widths(model):
    return {size for parameter in model.parameters() for size in parameter.shape} - {8, 6}


@pytest.mark.parametrize("library", ["ours", "peft"])
@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, {16, 4}),
        ({"only": "MLP units"}, {16, 4}),
        ({"only": "LoRA ranks"}, {32, 2}),
        ({"target": "*lora*"}, {32, 2}),
    ],
)
def test_a_rank_is_cut_only_by_name(library, options, left):
    model = adapted(library)
    surgery.slim(model, torch.randn(2, 8), amount=0.5, **options)
    assert widths(model) == left


def test_a_step_of_the_first_release_still_cuts_the_ranks_that_it_cut():
    model, result = adapted("ours"), {"groups": {"0.lora.A": [4, 2], "2.lora.A": [4, 2]}}
    step = Slim.from_step({"target": "", "amount": 0.5, "only": ["MLP units"]}, result, {})
    workbench.Workbench(model, torch.randn(2, 8)).apply(step)
    assert widths(model) == {32, 2}


def test_a_bank_of_fixed_filters_is_cut_only_by_name():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 2, 1))
    model[0].requires_grad_(False).weight.copy_(torch.randint(-2, 3, (4, 1, 3, 3)))
    image = torch.randn(1, 1, 6, 6)
    assert list(surgery.slim(model, image, amount=0.5).removed) == ["1"]
    assert list(surgery.slim(model, image, "0", 0.5).removed) == ["0"]


def test_repair_leaves_a_fixed_blur_as_it_is():
    torch.manual_seed(0)
    blur = nn.Conv2d(8, 8, 3, groups=8, bias=False).requires_grad_(False)
    blur.weight.fill_(1 / 9)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), blur, nn.ReLU(), nn.Conv2d(8, 2, 1))
    images = torch.randn(16, 3, 8, 8)
    surgery.slim(model, images, amount=0.5, batches=[images])
    assert torch.equal(blur.weight, torch.full((4, 1, 3, 3), 1 / 9))


def test_a_box_head_is_no_mlp():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.YolosConfig(**sizes, image_size=[32, 32], num_detection_tokens=3)
    model = transformers.YolosForObjectDetection(config).eval()
    report = surgery.slim(model, torch.randn(1, 3, 32, 32), amount=0.5, only="MLP units")
    assert list(report.sizes.values()) == [(24, 12)]


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_repair_refits_cut_experts_on_their_own_tokens(family):
    model, ids = mixtures.language_model(family), mixtures.tokens(64)
    wanted, errors = model(ids).logits, {}
    for repair in (False, True):
        cut = copy.deepcopy(model)
        report = surgery.slim(cut, ids[:2], "*.experts", 0.25, repair=repair, batches=[ids])
        errors[repair] = (cut(ids).logits - wanted).norm()
    assert any(name.endswith("experts.down_proj") for name in report.result["refitted"])
    assert errors[True] < errors[False]
