import copy

import pytest
import torch
from torch import nn

import workbench
from tests import mixtures
from tests.surgery.models import build, call, outputs, run, state, train
from workbench import Workbench, WorkbenchError
from workbench.model.running.observing import unfused_attention
from workbench.surgery.lora import AddLora

HEAD = ("fc.weight", "fc.bias")


def peft_twin(original, model, paths, **options):
    """peft's LoRA on the same layers, with our factors. Returns it, and each of our factors with theirs."""
    import peft

    twin = peft.get_peft_model(original, peft.LoraConfig(target_modules=paths, **options))
    pairs = []
    for name, theirs in twin.base_model.model.named_parameters():
        if ".lora_" in name:
            path, factor = name.replace(".base_layer", "").replace("embedding_", "").split(".lora_")
            pairs.append((model.get_parameter(f"{path}.lora.{factor[0]}"), theirs))
    for ours, theirs in pairs:
        theirs.data.copy_(ours.data.normal_(0, 0.1))
    return twin.eval(), pairs


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("net", ["layer1.0.conv1", "layer2.0.conv1", "layer2.0.down", "fc"]),
        ("gpt2", ["transformer.h.0.attn.c_attn", "transformer.h.1.mlp.c_proj"]),
        ("llama", ["model.embed_tokens", "model.layers.0.self_attn.q_proj", "lm_head"]),
        ("encoder", ["0.layers.0.self_attn", "0.layers.1.linear1"]),
    ],
)
def test_outputs_gradients_and_merged_weights_equal_those_of_peft(name, paths):
    model, inputs = build(name)
    wb, start = Workbench(model, inputs), run(model, inputs)
    wb.add_lora(paths, rank=3, alpha=5)
    torch.testing.assert_close(run(model, inputs), start)
    twin, pairs = peft_twin(build(name)[0], model, paths, r=3, lora_alpha=5)
    assert {id(ours) for ours, _ in pairs} == {id(p) for p in model.parameters() if p.requires_grad}
    with unfused_attention():  # on the fused path, PyTorch would pass over peft's layers
        results = [outputs(call(each, inputs))[0] for each in (model, twin)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(run(model, inputs), results[1])  # with no gradients, PyTorch may take a fused path
    assert not torch.allclose(results[0], start, atol=1e-3)
    sum(each.sin().mean() for each in results).backward()
    if name == "encoder":
        del pairs[2:4]  # for `out_proj`, peft's gradients disagree with finite differences; the next test has ours
    torch.testing.assert_close([ours.grad for ours, _ in pairs], [theirs.grad for _, theirs in pairs])
    wb.merge_lora()
    torch.testing.assert_close(model.state_dict(), twin.merge_and_unload().state_dict())


def test_gradients_within_attention_equal_finite_differences():
    torch.manual_seed(0)
    model, tokens = nn.MultiheadAttention(4, 2).double(), torch.randn(3, 4).double()
    workbench.surgery.add_lora(nn.Sequential(model), "0", rank=1)
    factors = [p for p in model.parameters() if p.requires_grad]
    assert len([factor.data.normal_() for factor in factors]) == 4
    assert torch.autograd.gradcheck(lambda *_: model(tokens, tokens, tokens)[0], factors)


def test_lora_and_a_new_head_come_back_from_only_what_changed(tmp_path):
    model, inputs = build("net")
    wb = Workbench(model, inputs)
    wb.replace_head(3)
    wb.add_lora("layer2.1", rank=2)
    train(model, inputs)
    wb.save(tmp_path, changed_only=True)
    factors = {f"layer2.1.conv{n}.lora.{factor}" for n in (1, 2) for factor in "AB"}
    assert set(workbench.open_checkpoint(tmp_path / "model.safetensors")) == {*factors, *HEAD}
    assert state(workbench.restore(tmp_path, build("net")[0])) == state(model)

    other = build("net")[0]
    other.stem[0].weight.data[0, 0, 0, 0] += 1e-6
    before = state(other)
    with pytest.raises(WorkbenchError, match=r"not the one that it started from.*'stem.0.weight'"):
        workbench.restore(tmp_path, other)
    assert state(other) == before


def test_a_change_of_one_value_is_saved_even_if_it_was_made_by_hand_in_a_frozen_layer(tmp_path):
    model = build("net")[0]
    wb = Workbench(model)
    wb.freeze()
    model.layer2[0].conv2.weight.data[7, 3, 1, 2] += 1e-6
    model.to(memory_format=torch.channels_last)
    wb.save(tmp_path, changed_only=True)
    assert set(workbench.open_checkpoint(tmp_path / "model.safetensors")) == {"layer2.0.conv2.weight", *HEAD}
    assert state(workbench.restore(tmp_path, build("net")[0])) == state(model)


def test_a_head_that_was_drawn_when_the_model_was_built_comes_back_even_if_it_never_trained(tmp_path):
    model, other = build("net")[0], build("net")[0]
    other.fc.reset_parameters()
    wb = Workbench(model)
    assert "also_train='kind:head'" in repr(wb.add_lora("layer1"))
    wb.save(tmp_path, changed_only=True)
    assert state(workbench.restore(tmp_path, other)) == state(model)


def test_merging_into_a_tied_head_leaves_the_embedding_and_reloads(tmp_path):
    model, inputs = build("gpt2")
    wb, embedding = Workbench(model, inputs), model.transformer.wte.weight.clone()
    wb.add_lora("lm_head", rank=2)
    train(model, inputs)
    expected = run(model, inputs)
    assert "a weight of its own" in repr(wb.merge_lora())
    assert torch.equal(model.transformer.wte.weight, embedding)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(run(type(model).from_pretrained(tmp_path), inputs), expected)


def test_merging_into_a_pruned_layer_keeps_its_zeros_and_the_output():
    model, inputs = build("net")
    wb = Workbench(model, inputs)
    wb.prune("fc", amount=0.5)
    wb.add_lora("fc", rank=2)
    train(model, inputs)
    expected = run(model, inputs)
    wb.merge_lora()
    torch.testing.assert_close(run(model, inputs), expected)
    assert (model.fc.weight == 0).sum() == 40


@pytest.mark.parametrize("layer", [nn.Conv1d(4, 6, 3, groups=2), nn.ConvTranspose1d(4, 6, 3, stride=2)])
def test_unusual_convs_merge_to_what_they_computed(layer):
    model, inputs = nn.Sequential(copy.deepcopy(layer)), (torch.randn(2, 4, 9),)
    workbench.surgery.add_lora(model, rank=2)
    train(model, inputs)
    expected = run(model, inputs)
    workbench.surgery.merge_lora(model)
    torch.testing.assert_close(run(model, inputs), expected)
    assert not torch.equal(model[0].weight, layer.weight)


def test_padded_batches_get_the_update_on_pytorchs_fast_path_too():
    model, (tokens,) = build("encoder")
    workbench.surgery.add_lora(model, rank=2)
    train(model, (tokens,))
    inputs = {"src": tokens, "src_key_padding_mask": torch.arange(5) >= torch.tensor([[3], [5]])}
    torch.testing.assert_close(run(model[0], inputs)[:, :3], model[0](**inputs)[:, :3])


def test_an_adapted_layer_is_still_a_leaf_and_can_be_slimmed():
    model, inputs = build("net")
    wb = Workbench(model, inputs)
    wb.add_lora("layer1.0", rank=2)
    train(model, inputs)
    assert "layer1.0.conv1" in wb.select("kind:leaf")
    wb.slim("layer1.0.conv1", amount=0.5)
    expected = run(model, inputs)
    wb.merge_lora()
    assert model.layer1[0].conv1.weight.shape == (4, 8, 3, 3)
    torch.testing.assert_close(run(model, inputs), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target": "pool"}, "holds no linear"), ({"rank": 0}, "rank must"), ({"dropout": 2}, "0.02")],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(WorkbenchError, match=message):
        Workbench(*build("net")).add_lora(**options)


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_default_lora_reaches_fused_experts_and_spares_routers(family, tmp_path):
    model, inputs = mixtures.language_model(family), (mixtures.tokens(),)
    wb, before = Workbench(model, inputs), copy.deepcopy(model.state_dict())
    wb.add_lora(rank=2)
    train(model, inputs)
    wb.save(tmp_path)
    assert state(workbench.restore(tmp_path, mixtures.language_model(family)))["values"] == state(model)["values"]
    expected = run(model, inputs)
    wb.merge_lora()
    torch.testing.assert_close(run(model, inputs), expected)
    updates = {name: each - before[name] for name, each in model.state_dict().items()}
    stacks = [each for each in updates.values() if each.ndim == 3]
    routers = [each for name, each in updates.items() if name.endswith((".gate.weight", ".router.weight"))]
    assert [int(torch.linalg.matrix_rank(each, atol=1e-6).max()) for each in stacks] == [2] * 4
    assert [bool(each.any()) for each in routers] == [False] * 2


def test_a_router_gets_lora_when_it_is_named_or_in_a_recipe_of_the_first_release():
    inputs = torch.randn(16, 8)
    assert "pick.lora" not in Workbench(mixtures.Listed(), inputs).add_lora().changed
    assert Workbench(mixtures.Listed(), inputs).add_lora("pick").changed == ["pick.lora"]
    old = AddLora.from_step({}, {"layers": {"pick": None}}, {})
    assert "pick.lora" in Workbench(mixtures.Listed(), inputs).apply(old).changed


def test_factors_are_float32_on_a_half_precision_model_so_small_steps_move_them():
    model, inputs = build("llama")
    wb = Workbench(model.bfloat16(), inputs)
    wb.add_lora(rank=2)
    factor = model.model.layers[0].mlp.up_proj.lora.A
    start = factor.clone()
    wb.set_rates(1e-4)
    train(model, inputs, torch.optim.AdamW(wb.param_groups()), steps=3)
    assert (factor != start).all()
    wb.merge_lora()
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


class PackedLinear(nn.Linear):
    """Two weights of four bits in each byte, in one column, as bitsandbytes stores them."""

    def __init__(self):
        super().__init__(6, 4)
        self.weight = nn.Parameter(torch.randint(256, (12, 1), dtype=torch.uint8), False)

    def forward(self, inputs):
        return inputs @ (torch.cat([self.weight // 16, self.weight % 16], 1).view(4, 6).T / 8 - 1) + self.bias


def test_a_quantized_layer_gets_factors_of_its_real_sizes_and_refuses_the_merge():
    model, inputs = nn.Sequential(PackedLinear()), (torch.randn(2, 6),)
    wb, start = Workbench(model, inputs), run(model, inputs)
    wb.add_lora("0", rank=2)
    train(model, inputs)
    torch.testing.assert_close(run(model, inputs), start + inputs[0] @ model[0].lora.A.T @ model[0].lora.B.T)
    with pytest.raises(WorkbenchError, match="quantized"):
        wb.merge_lora()


def test_merging_pefts_adapters_points_to_its_own_call():
    import peft

    model = peft.get_peft_model(build("llama")[0], peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(WorkbenchError, match="merge_and_unload"):
        Workbench(model).merge_lora()


def test_a_new_head_trains_through_the_plain_functions_too():
    model, inputs = build("net")
    workbench.surgery.replace_head(model, 3, inputs=inputs)
    workbench.surgery.add_lora(model, rank=2)
    assert {name for name, p in model.named_parameters() if p.requires_grad and "lora" not in name} == {*HEAD}


def test_lora_trains_where_a_fused_kernel_takes_the_weight_in_training():
    class Mixer(nn.Module):
        has_kernel = False

        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(4, 4, bias=False)

        def forward(self, x):
            weight = self.proj.weight if self.training else None
            return x @ weight.T if self.training and self.has_kernel else self.proj(x)

    model, inputs = nn.Sequential(Mixer(), nn.Linear(4, 2)), torch.randn(3, 4)
    Workbench(model, inputs).add_lora("0.proj", rank=2)
    model[0].has_kernel = True
    model(inputs).sum().backward()
    assert model[0].proj.lora.B.grad.any()


def test_a_matrix_that_gets_no_adapter_is_reported():
    report = Workbench(nn.ModuleDict({"rnn": nn.GRU(4, 4), "mix": nn.Linear(4, 4)})).add_lora(rank=2)
    assert any("Left out 'rnn.weight_ih_l0' and 'rnn.weight_hh_l0'" in note for note in report.notes)
