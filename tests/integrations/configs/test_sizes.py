"""Configs follow new widths, vocabularies, classes and input channels."""

import copy
import dataclasses

import pytest
import torch
import transformers
from torch import nn

import workbench
from tests.integrations.configs import models
from tests.integrations.configs.models import TOKENS, assert_generates_and_reloads, assert_reloads, decoder
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError


def gpt2(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 63, "eos_token_id": 63}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | changes)).eval()


def test_ids_of_tokens_that_are_cut_off_leave_the_config_and_the_generation_settings(tmp_path):
    model = gpt2()
    model.generation_config.update(eos_token_id=[5, 63], suppress_tokens=[7, 50], bad_words_ids=[[8, 9], [8, 55]])
    original, wb = copy.deepcopy(model), Workbench(model, TOKENS)
    assert "config.eos_token_id" in str(wb.resize_embedding(48))
    wb.save(tmp_path / "ours")
    assert_generates_and_reloads(model, tmp_path / "theirs")
    restored = workbench.restore(tmp_path / "ours", copy.deepcopy(original))
    for each in (model, models.reloaded(model, tmp_path / "theirs"), restored):
        settings = each.generation_config
        assert (each.config.vocab_size, each.config.eos_token_id, settings.bos_token_id) == (48, None, None)
        assert (settings.eos_token_id, settings.suppress_tokens, settings.bad_words_ids) == ([5], [7], [[8, 9]])
    wb.undo()
    assert (model.config, model.generation_config) == (original.config, original.generation_config)


def test_a_token_that_the_model_needs_is_not_cut_off():
    model, inputs = ZOO["hf_t5"]()
    size = model.config.vocab_size
    model.config.decoder_start_token_id = size - 1
    with pytest.raises(WorkbenchError, match="decoder_start_token_id"):
        Workbench(model, inputs).resize_embedding(size - 1)
    assert model.config.vocab_size == len(model.shared.weight) == size


def test_of_two_equal_fields_the_one_that_sizes_the_table_follows(tmp_path):
    model = gpt2(n_positions=64)
    Workbench(model, TOKENS).resize_embedding(32, target="transformer.wpe")
    assert (model.config.n_positions, model.config.vocab_size, model.config.eos_token_id) == (32, 64, 63)
    assert_generates_and_reloads(model, tmp_path)


@pytest.mark.parametrize("make", [models.unet, models.dit])
def test_a_diffusion_model_reloads_with_more_input_channels(make, tmp_path):
    model, (image, *rest) = make()
    Workbench(model, (image, *rest)).set_input_channels(8)
    inputs = (torch.randn(1, 8, 8, 8), *rest)
    assert assert_reloads(model, inputs, tmp_path)(*inputs).sample.shape == image.shape
    assert type(model).from_config(model.config).config.in_channels == 8


def test_a_slimmed_diffusion_transformer_reloads(tmp_path):
    import diffusers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2, "ffn_dim": 40, "rope_max_seq_len": 8}
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=16, freq_dim=8, **sizes).eval()
    inputs = (torch.randn(1, 4, 2, 4, 4), torch.tensor([1]), torch.randn(1, 5, 16))
    report = Workbench(model, inputs).slim("blocks", amount=0.5, only="MLP units")
    assert "plain from_pretrained loads this model" in str(report)
    assert assert_reloads(model, inputs, tmp_path).config.ffn_dim == 20


@pytest.mark.parametrize(
    "edit",
    [
        lambda wb, width: wb.replace_head(5, target="0.classifier"),
        lambda wb, width: wb.replace("0.classifier", nn.Linear(width, 5)),
    ],
)
def test_labels_follow_a_new_classifier_inside_a_wrapper(edit, tmp_path):
    model, _ = ZOO["hf_bert"]()
    edit(Workbench(nn.Sequential(model), TOKENS), model.classifier.in_features)
    assert model(TOKENS, labels=torch.tensor([4, 0])).loss.isfinite()
    assert len(assert_reloads(model, (TOKENS,), tmp_path).config.id2label) == 5


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_head_with_a_weight_of_its_own_comes_back_so(name, tmp_path):
    model, inputs = ZOO["hf_t5"]() if name == "t5" else (decoder(name, tie_word_embeddings=True), (TOKENS,))
    Workbench(model, inputs).replace("lm_head", lambda old: nn.Linear(old.in_features, old.out_features, bias=False))
    assert_reloads(model, inputs, tmp_path)


def test_a_model_that_is_narrowed_with_no_inputs_reloads(tmp_path):
    model, thin = decoder("llama"), decoder("llama", intermediate_size=24)
    workbench.resize_to(model, thin.state_dict())
    assert assert_reloads(model, (TOKENS,), tmp_path).config.intermediate_size == 24


@pytest.mark.parametrize("frozen", [False, True])
def test_a_plain_config_follows_by_name(frozen, tmp_path):
    settings = dataclasses.make_dataclass("Settings", ["n_layer", "num_classes", "patience"], frozen=frozen)

    def build():
        model = nn.Sequential(*(nn.Linear(4, width) for width in (4, 4, 3)))
        model.config = settings(3, 3, 3)
        return model

    wb = Workbench(build(), torch.randn(2, 4))
    wb.duplicate("0", times=2)
    wb.remove("1")
    wb.replace_head(7)
    wb.save(tmp_path)
    assert wb.model.config == workbench.restore(tmp_path, build()).config == settings(4, 7, 3)
