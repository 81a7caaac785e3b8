"""What the quantizing libraries write is read as those libraries read it."""

import copy
import importlib.util
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from workbench import Workbench, cli, diff, open_checkpoint

PACKED = load_file(Path(__file__).parent / "data" / "packed.safetensors")


def folder_with(folder, tensors, settings):
    save_file({name: each.detach().contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    if settings:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def packed_layer(name, layer="0"):
    parts = {key.replace(name, layer): each for key, each in PACKED.items() if key.startswith(name)}
    return parts, parts.pop(f"{layer}.expected").float()


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 32, bias=False))


@pytest.mark.parametrize(("name", "bits"), [("gptq2", 2), ("gptq3", 3), ("gptq4", 4), ("gptq8", 8), ("awq", 4)])
def test_gptq_and_awq_load_as_their_own_layers_compute(tmp_path, name, bits):
    parts, expected = packed_layer(name)
    folder_with(tmp_path, parts, {"quant_method": name.rstrip("2348"), "bits": bits, "group_size": 32})
    model = nn.Sequential(nn.Linear(64, 32, bias=False))
    Workbench(model).load(tmp_path)
    assert torch.equal(model[0].weight, expected)
    table = open_checkpoint(tmp_path).table()
    assert (list(table.index), table["shape"].iloc[0]) == (["0.weight"], (32, 64))
    assert table["bits"].iloc[0] == 8 * sum(each.nbytes for each in parts.values()) / expected.numel()


def test_gptq_zero_points_are_never_guessed(tmp_path):
    parts, expected = packed_layer("gptq4")
    assert "config.json" in open_checkpoint(parts).unreadable["0.qweight"]
    parts["0.qzeros"] = parts["0.qzeros"] + 0x11111111  # as GPTQModel turns the first format into the second
    folder_with(tmp_path, parts, {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"})
    assert torch.equal(open_checkpoint(tmp_path).dequantized("0.weight"), expected)
    assert open_checkpoint(folder_with(tmp_path, parts, {"bits": 4, "checkpoint_format": "marlin"})).unreadable


def compressed(preset, **changes):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = linear().bfloat16(), preset_name_to_scheme(preset, ["Linear"])
    layer, scheme.weights = model[0], scheme.weights.model_copy(update=changes)
    initialize_module_for_quantization(layer, scheme)
    low, high = layer.weight.unflatten(1, (layer.weight_scale.shape[-1], -1)).aminmax(dim=2)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scale, zero = calculate_qparams(low, high, scheme.weights, getattr(layer, "weight_global_scale", None))
    layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
    compress_module(layer)
    saved = copy.deepcopy(model.state_dict())
    decompress_module(layer)
    return saved, {"config_groups": {"all": scheme.model_dump(mode="json")}}, layer.weight.float()


@pytest.mark.parametrize(
    ("preset", "changes", "kind"),
    [
        ("W4A16", {"group_size": 32}, "packed int4"),
        ("W4A16_ASYM", {"group_size": 32}, "packed int4"),
        ("W4A16_ASYM", {"num_bits": 3, "group_size": 64}, "packed int3"),
        ("W8A16", {}, "packed int8"),
        ("NVFP4A16", {}, "NVFP4"),
        ("MXFP4A16", {}, "MXFP4"),
        ("FP8_DYNAMIC", {}, "scaled float8_e4m3fn"),
    ],
)
def test_compressed_tensors_are_what_the_library_decompresses(tmp_path, preset, changes, kind):
    saved, settings, expected = compressed(preset, **changes)
    checkpoint = open_checkpoint(folder_with(tmp_path, saved, settings))
    assert_close(checkpoint.dequantized("0.weight"), expected, rtol=0.008, atol=0)  # the library rounds to bfloat16
    row = diff(linear(), checkpoint).table().loc["0.weight"]
    assert row["dtype_after"] == kind
    error = (expected - linear()[0].weight).norm() / linear()[0].weight.norm()
    assert row["relative_change"] == pytest.approx(error.item(), rel=0.1)


def test_without_the_library_packed_weights_say_what_to_install(monkeypatch):
    saved, *_ = compressed("W4A16")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "[compressed-tensors]" in open_checkpoint(saved).unreadable["0.weight_packed"]


@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", True), ("int8", False)])
def test_bitsandbytes_layers_are_what_the_library_dequantizes(tmp_path, capsys, kind, nested):
    import bitsandbytes as bnb

    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(128, 32, bias=False, has_fp16_weights=False)
    else:
        layer = bnb.nn.Linear4bit(128, 32, bias=False, quant_type=kind, compress_statistics=nested)
    layer.load_state_dict(linear()[0].state_dict())
    weight = layer.to("cpu").weight
    if kind == "int8":
        expected = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    else:
        expected = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    folder_with(tmp_path, nn.Sequential(layer).state_dict(), None)
    assert_close(open_checkpoint(tmp_path).dequantized("0.weight"), expected)
    cli.main(["inspect", str(tmp_path), "--json"])
    [record] = json.loads(capsys.readouterr().out)["tensors"]
    assert (record["shape"], record["read_as"]) == ([32, 128], f"bitsandbytes {kind}")


def test_torchao_tensors_are_the_same_live_and_pickled(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := linear(), Int8WeightOnlyConfig())
    torch.save(model.state_dict(), tmp_path / "w.pt")
    checkpoint = open_checkpoint(tmp_path / "w.pt")
    assert_close(checkpoint.dequantized("0.weight"), model[0].weight.dequantize())
    assert 8 < checkpoint.table()["bits"].iloc[0] < 8.5
    assert diff(model, checkpoint).identical


def test_a_conv1d_that_was_quantized_as_a_linear_layer_is_turned_back(tmp_path):
    from transformers.pytorch_utils import Conv1D

    parts, expected = packed_layer("awq")
    model = nn.Sequential(Conv1D(32, 64))
    Workbench(model).load(parts | {"0.bias": torch.zeros(32)})
    assert torch.equal(model[0].weight, expected.T)
