"""Streaming a folder whose layout is not that of the model's modules."""

import json

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import workbench
from tests.saved_folders import build
from workbench import Workbench


def tensors_in(folder):
    files = folder.glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def on_meta(model):
    with torch.device("meta"):
        return type(model)(type(model.config).from_dict(model.config.to_dict())).eval()


@pytest.mark.parametrize(
    ("name", "block", "inputs"),
    [
        ("mixtral", "model.layers.0", torch.arange(3, 13)[None]),
        ("dinov2_swiglu", None, torch.ones(1, 3, 32, 32)),
    ],
)
def test_a_stream_writes_what_save_pretrained_writes_of_the_edited_model(tmp_path, name, block, inputs):
    model = build(name, seed=0)
    model.save_pretrained(tmp_path / "source")
    planned, wb = Workbench(on_meta(model), inputs, weights=tmp_path / "source"), Workbench(model, inputs)
    for each in (planned, wb):
        if block:
            each.remove(block)
        each.prune(amount=0.5)
    planned.save(tmp_path / "saved")
    workbench.apply_to_checkpoint(wb.recipe, tmp_path / "source", tmp_path / "applied", shard_size="100kB")
    model.save_pretrained(tmp_path / "expected")
    for folder in (tmp_path / "saved", tmp_path / "applied"):
        assert_close(tensors_in(folder), tensors_in(tmp_path / "expected"), rtol=0, atol=0)
        for again in (type(model).from_pretrained(folder), workbench.restore(folder, build(name, seed=1))):
            assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_float8_weights_are_streamed_as_the_floats_that_they_stand_for(tmp_path):
    model, key = build("llama", seed=0), "model.layers.0.mlp.up_proj.weight"
    model.save_pretrained(source := tmp_path / "source")
    saved, config = tensors_in(source), json.loads((source / "config.json").read_text())
    saved |= {key: (saved[key] * 512).to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.full((1, 1), 1 / 512)}
    safetensors.torch.save_file(saved, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    Workbench(on_meta(model), weights=source).save(tmp_path / "out")
    assert torch.equal(type(model).from_pretrained(tmp_path / "out").state_dict()[key], saved[key].float() / 512)
