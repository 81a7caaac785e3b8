"""Reports and `check` say whether from_pretrained brings the model back, or that they could not tell."""

import pytest
import torch
import transformers
from torch import nn

from tests.integrations.configs import models
from tests.integrations.configs.models import TOKENS, decoder, stale
from workbench import Workbench


class NeedsMore(transformers.LlamaForCausalLM):
    def __init__(self, config, gain):
        super().__init__(config)
        self.gain = gain


@pytest.mark.parametrize(
    "edit",
    [
        lambda wb: wb.remove("model.layers.1"),
        lambda wb: wb.duplicate("model.layers.1"),
        lambda wb: wb.slim(amount=0.5, only="MLP units"),
        lambda wb: wb.resize_embedding(70),
        lambda wb: wb.insert(nn.Tanh(), after="model.norm"),
    ],
)
def test_a_model_that_its_config_alone_does_not_build_is_not_vouched_for(edit):
    wb = Workbench(NeedsMore(decoder("llama").config, 2).eval(), TOKENS)
    for text in (str(edit(wb)), str(wb.check())):
        assert "Could not tell" in text
        assert "'gain'" in text
    assert wb.model.config.num_hidden_layers == len(wb.model.model.layers)
    assert wb.model.config.vocab_size == len(wb.model.lm_head.weight)


@pytest.mark.parametrize(
    "edit",
    [
        lambda wb: wb.factorize("model.layers.0.mlp", rank=2),
        lambda wb: wb.replace("model.norm", lambda old: type(old)(32, eps=1.0)),  # only the output shows it
    ],
)
def test_any_edit_says_when_from_pretrained_gives_another_model(edit, tmp_path):
    wb = Workbench(decoder("llama"), TOKENS)
    assert "from_pretrained will not load it" in str(edit(wb))
    assert stale(wb)
    assert not torch.allclose(models.reloaded(wb.model, tmp_path)(TOKENS).logits, wb.model(TOKENS).logits)
    wb.undo()
    assert not stale(wb)


def test_a_cut_that_a_diffusers_config_cannot_express_is_reported(tmp_path):
    wb = Workbench(*models.unet())
    assert "from_pretrained will not load it" in str(wb.slim(amount=0.25))
    assert stale(wb)
    with pytest.raises((RuntimeError, ValueError), match=r"shape|size"):
        models.reloaded(wb.model, tmp_path)


def test_without_weights_the_output_is_not_claimed():
    with torch.device("meta"):
        model = decoder("llama")
    wb = Workbench(model, TOKENS.to("meta"))
    for text in (str(wb.remove("model.layers.1")), str(wb.check())):
        assert "same output was not checked" in text


def test_the_adapters_of_peft_are_no_fault_of_the_config(tmp_path):
    import peft

    options = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    wb = Workbench(peft.get_peft_model(decoder("llama"), options).eval(), TOKENS)
    wb.prune("*.mlp", amount=0.5)
    assert not stale(wb)
    assert "plain from_pretrained loads this model" in str(wb.remove("base_model.model.model.layers.1"))
    assert not stale(wb)
    expected = wb.model(TOKENS).logits
    torch.testing.assert_close(models.reloaded(wb.model.merge_and_unload(), tmp_path)(TOKENS).logits, expected)


def test_checking_a_config_draws_no_random_numbers():
    wb = Workbench(*models.dit())
    before = torch.get_rng_state()
    wb.duplicate("transformer_blocks.0")
    wb.check()
    assert torch.equal(torch.get_rng_state(), before)
