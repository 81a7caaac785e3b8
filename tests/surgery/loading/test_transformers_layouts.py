"""Folders as transformers writes them, and projections that one side fuses."""

import pytest
import safetensors.torch
import timm.layers
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from tests.saved_folders import QUICK, build, randomized
from workbench import Workbench, WorkbenchError

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TOKENS = torch.arange(3, 13)[None]


def decoder(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes, initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_same(model, source):
    assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", QUICK)
def test_a_model_loads_its_own_folder_bit_for_bit(tmp_path, name):
    source, model = build(name, seed=0), build(name, seed=1)
    source.save_pretrained(tmp_path)
    report = Workbench(model).load(tmp_path, strict=True)
    assert (report.share, report.complete) == (1, True)
    assert_same(model, source)


def test_a_folder_loads_into_a_part_of_a_larger_model_and_its_rules_can_be_passed_back(tmp_path):
    source = build("mixtral", seed=0)
    source.save_pretrained(tmp_path)
    model, again = (nn.ModuleDict({"lm": build("mixtral", seed=1), "value": nn.Linear(3, 1)}) for _ in range(2))
    report = Workbench(model).load(tmp_path)
    assert (report.missing, report.unused) == (["value.weight", "value.bias"], [])
    assert_same(model.lm, source)
    Workbench(again).load(tmp_path, rename=report.rules)
    assert_same(again.lm, source)


def test_the_layout_of_the_files_is_converted_under_a_training_modules_prefix(tmp_path):
    source, model = build("mixtral", seed=0), build("mixtral", seed=1)
    source.save_pretrained(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    Workbench(model).load({f"policy.{name}": tensor for name, tensor in saved.items()}, strict=True)
    assert_same(model, source)


def test_fused_experts_are_not_loaded_when_one_is_absent(tmp_path):
    build("mixtral", seed=0).save_pretrained(tmp_path)
    report = Workbench(build("mixtral", seed=1)).load(tmp_path, drop="*.0.*.experts.2.w1")
    assert report.missing == ["model.layers.0.mlp.experts.gate_up_proj"]
    assert "transformers cannot convert it" in repr(report)


def test_the_norms_of_a_llama_in_its_original_naming_are_only_proposed():
    source, model = randomized(decoder("llama"), 0), decoder("llama")
    theirs = {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    saved = {".".join(theirs.get(part, part) for part in n.split(".")): t for n, t in source.state_dict().items()}
    report = Workbench(model).load(saved)
    assert len(report.missing) == 4
    assert "17 of 21 tensors" in report.summary
    Workbench(model).load(saved, rename=report.proposals[0], strict=True)
    assert_same(model, source)


@pytest.mark.parametrize("kinds", [("phi3", "llama"), ("llama", "phi3")])
def test_fused_and_separate_projections_load_into_each_other(tmp_path, kinds):
    settings = {"num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    source, model = (decoder(kind, seed, **settings) for seed, kind in enumerate(kinds))
    source.save_pretrained(tmp_path)
    assert Workbench(model).load(tmp_path, strict=True).complete
    assert_close(model(TOKENS).logits, source(TOKENS).logits)


@pytest.mark.parametrize(
    ("kind", "settings", "kv_heads"),
    [
        ("gpt_neox", {"rotary_pct": 0.25}, 4),
        ("persimmon", {"qk_layernorm": False}, 4),
        ("bloom", {}, 4),
        ("mpt", {}, 4),
        ("falcon", {"multi_query": True}, 1),
        ("falcon", {"multi_query": False}, 4),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, 2),
        ("gpt_bigcode", {"multi_query": True}, 1),
        ("gpt_bigcode", {"multi_query": False}, 4),
    ],
)
def test_each_fused_order_gives_the_keys_and_values_that_the_model_caches(kind, settings, kv_heads):
    """At the first position, rotary embeddings turn nothing."""
    model = decoder(kind, **settings)
    path, fused = next(
        (path, module) for path, module in model.named_modules() if path.endswith(("query_key_value", "Wqkv", "c_attn"))
    )
    parent, seen = path.rpartition(".")[0], []
    weights = {part: torch.randn(8 * heads, 32) for part, heads in zip("qkv", (4, kv_heads, kv_heads), strict=True)}
    saved = {f"{parent}.{part}_proj.weight": weight for part, weight in weights.items()}
    assert Workbench(model).load(saved).loaded == [f"{path}.weight"]
    fused.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten()))
    cache = model(TOKENS[:, :1], use_cache=True).past_key_values.layers[0]
    for part, cached in ("k", cache.keys), ("v", cache.values):
        once_each = cached.reshape(kv_heads, -1, 8)[:, 0]
        assert_close(once_each.flatten(), weights[part] @ seen[0], rtol=1e-4, atol=1e-4)


class Separate(nn.Module):
    def __init__(self, out):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))
        self.add_module(out, nn.Linear(8, 8))

    def forward(self, x):
        *projections, out = self.children()
        heads = (each(x).unflatten(-1, (2, 4)).transpose(1, 2) for each in projections)
        return out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def test_the_attention_of_pytorch_and_of_timm_converts_both_ways():
    x = torch.randn(1, 5, 8)
    stock, theirs = nn.MultiheadAttention(8, 2, batch_first=True), timm.layers.Attention(8, 2, qkv_bias=True)
    for fused, out, run in (stock, "out_proj", lambda: stock(x, x, x)[0]), (theirs, "proj", lambda: theirs(x)):
        for source, model in (fused, separate := Separate(out)), (separate, fused):
            Workbench(model).load(randomized(source, len(out)), strict=True)
            assert_close(separate(x), run())


def test_a_fused_tensor_with_no_config_is_not_split(tmp_path):
    safetensors.torch.save_file(decoder("phi3").state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(WorkbenchError, match="no config settles the order"):
        Workbench(decoder("llama")).load(tmp_path / "w.safetensors", strict=True)
