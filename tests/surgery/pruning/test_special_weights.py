"""Pruning, low rank and multiply-adds on fused experts, routers, constants, adapters and packed weights."""

import copy

import peft
import pytest
import torch
from torch import nn

import workbench
from tests import mixtures
from workbench import WorkbenchError, surgery
from workbench.model.running.context import ModelContext
from workbench.surgery.pruning.edit import Prune


def stacks(model):
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3}


def share_of_zeros(weight):
    return float((weight == 0).float().mean())


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt", "best"])
@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_two_of_four_runs_along_each_experts_inputs_and_spares_the_router(family, method):
    model = mixtures.language_model(family)
    routers = {n: w.clone() for n, w in model.named_parameters() if n.endswith(("gate.weight", "router.weight"))}
    report = surgery.prune(model, pattern="2:4", method=method, batches=[mixtures.tokens(8)])
    for weight in stacks(model).values():
        kept = (weight != 0).movedim(mixtures.FAMILIES[family][1], -1).reshape(-1, 4).sum(1)
        assert (kept == 2).all()
    assert all(torch.equal(model.get_parameter(name), weight) for name, weight in routers.items())
    assert not any("Used magnitudes" in note for note in report.notes)


def test_blocks_are_outputs_by_inputs_within_one_expert():
    model = mixtures.language_model("gpt_oss")
    surgery.prune(model, "*.gate_up_proj", 0.5, pattern="8x2")
    zeros = model.model.layers[0].mlp.experts.gate_up_proj == 0  # (4 experts, 32 inputs, 64 outputs)
    assert zeros.view(4, 16, 2, 8, 8).sum((2, 4)).unique().tolist() == [0, 16]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_wanda_goes_by_the_real_tokens_that_are_routed_to_each_expert(family):
    model, ids = mixtures.language_model(family), mixtures.tokens(8)
    batch = {"input_ids": ids, "attention_mask": (torch.arange(12) < torch.arange(5, 13)[:, None]).long()}
    name, weight = next(iter(stacks(model).items()))
    experts, seen = model.get_submodule(name.rpartition(".")[0]), []
    with experts.register_forward_pre_hook(lambda _, args: seen.extend(args)), torch.no_grad():
        model(**batch)
    real, axis = batch["attention_mask"].flatten().bool(), mixtures.FAMILIES[family][1]
    before = weight.detach().clone().movedim(axis, -1)
    surgery.prune(model, name, 0.5, method="wanda", batches=[batch])
    for number in range(4):
        if family == "llama4_text":
            rows = seen[0].view(4, -1, 32)[number][real]
        else:
            rows = seen[0][real & (seen[1] == number).any(1)]
        scores = before[number].abs() * rows.norm(dim=0)
        assert torch.equal(weight.movedim(axis, -1)[number] == 0, scores.argsort(1).argsort(1) < 16)


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "best"])
def test_an_expert_that_no_token_reaches_loses_only_its_share(method):
    model = mixtures.language_model("mixtral")
    report = surgery.prune(model, "*.down_proj", 0.5, method=method, batches=[torch.tensor([[5]])])
    assert {share_of_zeros(each) for each in model.model.layers[0].mlp.experts.down_proj} == {0.5}
    assert any("No calibration token reaches 2 of the 4 experts" in note for note in report.notes)


@pytest.mark.parametrize("equation", ["ti,eio->teo", "ti,eoi->teo"])
def test_calibration_lowers_the_error_of_handwritten_experts(equation):
    errors = {}
    for method in ("magnitude", "sparsegpt"):
        model = mixtures.Handwritten(equation)
        inputs = torch.randn(256, 3) @ torch.randn(3, 8)
        before = torch.einsum(equation, inputs, model.bank).detach()
        wb = workbench.Workbench(model, inputs)
        wb.calibrate([inputs])
        wb.prune(pattern="2:4", method=method)
        errors[method] = (torch.einsum(equation, inputs, model.bank) - before).norm()
    assert errors["sparsegpt"] < 0.7 * errors["magnitude"]


def test_a_pattern_is_refused_where_nothing_shows_the_axis():
    with pytest.raises(WorkbenchError, match="which axis"):
        surgery.prune(mixtures.Handwritten(), "bank", pattern="2:4")


@pytest.mark.parametrize("target", ["*.gate", "model.layers.0.mlp.gate.weight", ["*.gate", "*.q_proj"]])
def test_a_router_is_pruned_when_named(target):
    model = mixtures.language_model("mixtral")
    surgery.prune(model, target, 0.5)
    assert share_of_zeros(model.model.layers[0].mlp.gate.weight) == 0.5


def test_kind_prunable_is_what_prune_takes():
    model = mixtures.language_model("qwen2_moe")
    picked = [name for name in surgery.select(model, "kind:prunable").parameters if "bias" not in name]
    assert picked == surgery.prune(model, amount=0.5).changed


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_experts_count_the_multiply_adds_of_their_tokens(implementation):
    model = mixtures.language_model("mixtral", experts_implementation=implementation)
    counted = ModelContext(model, mixtures.tokens()).trace().multiply_adds["model.layers.0.mlp.experts"]
    assert counted == 24 * 2 * (96 * 32 + 32 * 48)


def decoder_of_boxes():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Softmax(1), nn.Conv2d(16, 1, 1, bias=False)).requires_grad_(False)
    model[2].weight.copy_(torch.arange(16.0).view(1, 16, 1, 1))
    return model


def test_a_constant_is_spared_and_a_frozen_layer_is_not():
    model = decoder_of_boxes()
    assert surgery.prune(model, amount=0.5).changed == ["0.weight"]
    assert surgery.prune(model, "2", 0.5).changed == ["2.weight"]


def test_a_constant_is_spared_while_it_is_still_in_its_checkpoint(tmp_path):
    torch.save(decoder_of_boxes().state_dict(), tmp_path / "dense.pt")
    wb = workbench.Workbench(decoder_of_boxes().to("meta"), weights=tmp_path / "dense.pt")
    assert wb.prune(amount=0.5).changed == ["0.weight"]


def test_a_step_of_the_first_release_takes_the_weights_that_it_took():
    for model, names in [
        (decoder_of_boxes(), ["0.weight", "2.weight"]),
        (mixtures.language_model("mixtral").model.layers[0], [f"self_attn.{x}_proj.weight" for x in "qkvo"]),
    ]:
        result = {"expects": {"shapes": {name: list(model.get_parameter(name).shape) for name in names}}}
        step = Prune.from_step({"target": "", "amount": 0.5}, result, {})
        assert workbench.Workbench(model).apply(step).changed == names


def test_pefts_factors_are_spared_unless_named():
    torch.manual_seed(0)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(32, 32)), peft.LoraConfig(target_modules=["0"]))
    base = "base_model.model.0.base_layer"
    assert surgery.prune(model, amount=0.5).changed == [f"{base}.weight"]
    assert surgery.factorize(copy.deepcopy(model), "", rank=2).changed == [base]
    assert surgery.prune(model, "*.lora_A", 0.5).changed == ["base_model.model.0.lora_A.default.weight"]


def test_low_rank_says_why_it_cannot_take_experts():
    model = mixtures.language_model("llama4_text")
    with pytest.raises(WorkbenchError, match="fused experts are one parameter"):
        surgery.factorize(model, "*.experts", rank=2)


def test_packed_weights_are_refused_as_such():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].weight = nn.Parameter(torch.ones(32, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(WorkbenchError, match="is quantized"):
        surgery.prune(model, pattern="2:4")
    with pytest.raises(WorkbenchError, match="is quantized"):
        surgery.factorize(model, "0", rank=2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_channel_under_weight_norm_is_never_emptied():
    layer = nn.utils.weight_norm(nn.Linear(2, 32))
    with pytest.raises(WorkbenchError, match="divide by zero"):
        surgery.prune(layer, amount=0.9)


@pytest.mark.parametrize("pattern", ["2:4", "8x2"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_streamed_recipe_prunes_experts_as_in_memory(family, pattern, tmp_path):
    model = mixtures.language_model(family)
    torch.save(model.state_dict(), tmp_path / "dense.pt")
    wb = workbench.Workbench(model)
    wb.prune(amount=0.5, pattern=pattern)
    workbench.apply_to_checkpoint(wb.recipe, tmp_path / "dense.pt", tmp_path / "out")
    streamed = workbench.open_checkpoint(tmp_path / "out")
    assert all(torch.equal(streamed[name], weight) for name, weight in stacks(model).items())
