"""Trained weights have outliers and dead units that random ones lack."""

import copy

import pytest
import torch
import transformers

from tests.analysis.channels import oracle
from workbench import Workbench

pytestmark = pytest.mark.hub


def test_distilgpt2_loses_heads_in_every_block_and_generates_what_the_zeroed_model_does():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenize = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    original = copy.deepcopy(model)
    wb = Workbench(model, tokenize("The capital of France is", return_tensors="pt"))
    report = wb.slim(amount=0.25)
    assert [block.attn.num_heads for block in model.transformer.h] == [9] * 6
    prompt = tokenize("Once upon a time, in a small town, there", return_tensors="pt").input_ids
    logits = [oracle.generated(each, prompt) for each in (model, oracle.zeroed(original, report.kept))]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-4)


def test_whisper_in_bfloat16_loses_decoder_units_and_loads_with_plain_transformers(tmp_path):
    kind = transformers.WhisperForConditionalGeneration
    model = kind.from_pretrained("openai/whisper-tiny", dtype=torch.bfloat16)
    inputs = {"encoder_outputs": (torch.randn(1, 20, 384).bfloat16(),), "decoder_input_ids": torch.tensor([[1, 2, 3]])}
    report = Workbench(model, inputs).slim("model.decoder", amount=0.5, only="MLP units")
    assert list(report.sizes.values()) == [(1536, 768)] * 4
    model.save_pretrained(tmp_path)
    assert torch.equal(kind.from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)
