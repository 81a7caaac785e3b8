import copy

import pytest
import torch
from torch import nn

import workbench
from tests.surgery.models import build, call, outputs, run, state, train
from workbench import Workbench, WorkbenchError
from workbench.model.running.observing import unfused_attention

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


def test_merging_into_a_pruned_layer_keeps_its_zeros_and_says_so():
    model, inputs = build("net")
    wb = Workbench(model, inputs)
    wb.prune("fc", amount=0.5)
    wb.add_lora("fc", rank=2)
    train(model, inputs)
    assert "outputs shift" in repr(wb.merge_lora())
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
