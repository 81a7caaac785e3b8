"""A pretrained model's files stand in for its first checksums."""

import shutil

import pytest
import torch
import transformers

import workbench
from workbench.surgery import baseline, original_files

IDS = {"input_ids": torch.arange(8)[None]}
UP = "model.layers.{}.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(original_files, "LEAST", 64)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def pretrained(folder, dtype=torch.float32):
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype)


def saved_changes(wb, folder):
    wb.save(folder, changed_only=True)
    return set(workbench.open_checkpoint(folder / "model.safetensors")) - {"lm_head.weight"}  # a head is always saved


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_matrix_is_read_at_first_and_one_value_written_behind_our_back_is_saved(folder, dtype, monkeypatch):
    model, read, checksums = pretrained(folder, dtype), [], baseline.checksums
    monkeypatch.setattr(baseline, "checksums", lambda tensors: read.extend(tensors) or checksums(tensors))
    wb = workbench.Workbench(model, IDS)
    assert {tensor.ndim for tensor in read} == {1}
    model.get_parameter(UP.format(0)).data[-1, -1] += 1
    assert UP.format(0) in wb.compare().summary
    assert saved_changes(wb, folder.parent / "changes") == {UP.format(0)}
    restored = workbench.restore(folder.parent / "changes", pretrained(folder, dtype))
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_two_weights_that_trade_values_are_both_saved(folder):
    wb = workbench.Workbench(pretrained(folder))
    first, second = (wb.model.get_parameter(UP.format(block)) for block in range(2))
    first.data, second.data = second.data, first.data
    assert saved_changes(wb, folder.parent / "changes") == {UP.format(0), UP.format(1)}


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
def test_a_trained_weight_is_saved_whatever_becomes_of_the_files(folder, fate):
    original, wb = shutil.copytree(folder, folder.parent / "copy"), workbench.Workbench(pretrained(folder))
    wb.model.get_parameter(UP.format(1)).data[-1, -1] += 1
    shutil.rmtree(folder)
    if fate == "overwritten":
        wb.model.save_pretrained(folder)
    assert UP.format(1) in saved_changes(wb, folder.parent / "changes")
    restored = workbench.restore(folder.parent / "changes", pretrained(original))
    torch.testing.assert_close(restored.state_dict(), wb.model.state_dict(), rtol=0, atol=0)
