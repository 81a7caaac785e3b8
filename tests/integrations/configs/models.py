"""Tiny models of transformers and diffusers, and the libraries' own way to say whether a config is true."""

import copy

import torch
import transformers

from tests.zoo import call, outputs

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4, "head_dim": 8}
OPTIONS = {
    "qwen3": ALTERNATING | {"use_sliding_window": True},
    "gemma4_text": ALTERNATING
    | {"global_head_dim": 16, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
}
TOKENS = torch.randint(3, 40, (2, 12), generator=torch.Generator().manual_seed(0))


def decoder(name, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(SIZES | OPTIONS.get(name, {}) | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def unet():
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "layers_per_block": 1}
    model = diffusers.UNet2DModel(sample_size=8, block_out_channels=(16,), norm_num_groups=4, **blocks)
    return model.eval(), (torch.randn(1, 3, 8, 8), torch.tensor([3]))


def dit():
    import diffusers

    torch.manual_seed(0)
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=3, sample_size=8, num_embeds_ada_norm=10
    )
    return model.eval(), (torch.randn(1, 4, 8, 8), torch.tensor([3]), torch.tensor([3]))


def reloaded(model, folder):
    twin = copy.deepcopy(model)  # saving writes the dtype and the class into the config
    if getattr(twin.save_pretrained, "obstacle", ""):  # to see what the library makes of it when nothing stops it
        del twin.save_pretrained
    twin.save_pretrained(folder)
    return type(model).from_pretrained(folder).eval()


@torch.no_grad()
def assert_reloads(model, inputs, folder):
    loaded = reloaded(model, folder)
    assert loaded.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(outputs(call(loaded, inputs))[0], outputs(call(model, inputs))[0])
    return loaded


def generated(model, use_cache):
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(TOKENS, do_sample=False, use_cache=use_cache, **options).logits)


def assert_generates_and_reloads(model, folder):
    expected = generated(model, use_cache=False)
    for each in (model, assert_reloads(model, (TOKENS,), folder)):
        torch.testing.assert_close(generated(each, use_cache=True), expected, atol=1e-4, rtol=1e-4)


def stale(wb):
    return [finding for finding in wb.check() if finding.kind == "stale_config"]
