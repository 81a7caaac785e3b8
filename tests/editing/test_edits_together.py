"""Edits that meet an EMA copy, a transformers config, a model on the same tensors, mixed precision, or `finalize`."""

import copy
import functools
import gc

import pytest
import torch
from torch import nn

from tests.models import convnet, gpt2, images, snapshot, tokens
from workbench import Workbench, WorkbenchError, restore, training


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, batch_first=True)
    return nn.Sequential(layer, nn.Linear(16, 3)).eval(), torch.randn(2, 5, 16)


def test_an_ema_copy_follows_a_cut_of_pytorch_attention():
    model, inputs = encoder()
    wb, ema = Workbench(model, inputs), copy.deepcopy(model)
    wb.attach(ema=ema)
    for step in (lambda: wb.slim(amount=0.25, only="heads"), wb.undo, wb.redo):
        step()
        assert type(ema[0].self_attn) is type(model[0].self_attn)
        assert torch.equal(ema(inputs), model(inputs))


def test_finalize_names_every_layer_that_needs_the_package():
    wb = Workbench(*encoder())
    wb.slim(amount=0.25, only="heads")
    wb.prune(amount=0.5)
    assert "still needs this package for the layers '0.self_attn'" in str(wb.finalize())


def test_a_block_of_a_narrowed_model_can_be_duplicated():
    from transformers import Gemma2Config, Gemma2ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4, "num_hidden_layers": 2, "vocab_size": 50}
    model = Gemma2ForCausalLM(Gemma2Config(**sizes, num_attention_heads=4, num_key_value_heads=2)).eval()
    wb = Workbench(model, tokens())
    wb.slim(amount=0.25, inexact=True)
    wb.duplicate("model.layers.0")
    assert model.config.num_hidden_layers == len(model.config.layer_types) == len(model.model.layers) == 3


def test_shared_copies_are_saved_each_by_itself(tmp_path):
    wb = Workbench(gpt2(), tokens())
    assert "each copy parameters of its own" in str(wb.duplicate("transformer.h.0", share=True))
    wb.model.save_pretrained(tmp_path)
    loaded = type(wb.model).from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens()).logits, wb.model(tokens()).logits)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert "Call it before finalize" in str(wb.finalize())


@pytest.mark.parametrize(
    ("edit", "loads"),
    [
        (lambda wb: wb.factorize("transformer.h.0.mlp", rank=2), False),
        (lambda wb: wb.insert(nn.Tanh(), after="transformer.h.0.mlp"), False),
        (lambda wb: wb.replace("transformer.h.0.mlp.act", nn.Tanh()), False),
        (lambda wb: wb.duplicate("transformer.h.0"), True),
        (lambda wb: wb.resize_embedding(60), True),
        (lambda wb: wb.prune(amount=0.5), True),
    ],
)
def test_check_says_whether_from_pretrained_brings_the_model_back(edit, loads, tmp_path):
    wb = Workbench(gpt2(), tokens())
    edit(wb)
    (wb.model.save_pretrained if loads else functools.partial(type(wb.model).save_pretrained, wb.model))(tmp_path)
    loaded = type(wb.model).from_pretrained(tmp_path)
    assert torch.allclose(loaded(tokens()).logits, wb.model(tokens()).logits, atol=1e-6) == loads
    assert ("from_pretrained" not in str(wb.check())) == loads


def test_a_tensor_that_another_model_shares_is_not_resized():
    wb = Workbench(convnet().eval(), images())
    wb.slim("stem", amount=0.25)
    before = snapshot(wb.model)
    student = wb.assemble(["stem", "blocks.0"], share=True)
    for cut in (lambda: student.slim(amount=0.5), lambda: wb.slim(amount=0.5), wb.undo):
        with pytest.raises(WorkbenchError, match="shares tensors"):
            cut()
        assert snapshot(wb.model) == before
    wb.slim("blocks.1.conv1", amount=0.5)
    assert student.model(images()).shape == (4, 6, 6, 6)


def test_a_model_can_be_cut_once_its_shared_features_are_gone():
    wb = Workbench(convnet().eval(), images())
    features = wb.features("blocks.0", share=True)
    with pytest.raises(WorkbenchError, match="FeatureModel"):
        wb.slim(amount=0.5)
    del features
    gc.collect()
    assert wb.slim(amount=0.5).removed


def test_a_model_that_is_edited_and_saved_in_mixed_precision_runs_afterwards(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)), nn.Linear(8, 2))

    inputs = torch.randn(4, 8)
    wb = Workbench(build(), inputs)
    precision = training.MixedPrecision(wb.model, torch.optim.SGD(wb.model.parameters()), torch.bfloat16)
    wb.duplicate("0")
    expected = wb.model(inputs)
    assert "to_float32" in str(wb.finalize())
    wb.save(tmp_path)
    assert torch.allclose(restore(tmp_path, build())(inputs), expected, atol=0.05)
    precision.to_float32()
    assert torch.allclose(wb.model(inputs), expected, atol=0.05)


@pytest.mark.parametrize("edit", [lambda wb: wb.remove("blocks.0"), lambda wb: wb.slim("blocks.0.conv1", amount=0.5)])
def test_what_an_undo_brings_back_takes_the_dtype_that_the_model_has_now(edit):
    wb = Workbench(convnet().eval(), images())
    edit(wb)
    wb.model.double()
    wb.undo(force=True)
    assert snapshot(wb.model) == snapshot(convnet().eval().double())
