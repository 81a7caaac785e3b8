"""Codes are read with their scales, or not at all."""

import json

import pytest
import safetensors.torch
import torch

from workbench import WorkbenchError, open_checkpoint
from workbench.checkpoints.reader import weights_for

FLOAT8 = torch.float8_e4m3fn


def plain(source, names=("fc.weight", "fc.bias"), dropped=()):
    return weights_for(open_checkpoint(source), names, dropped).tensors


def codes_of(*shape, dtype=FLOAT8):
    torch.manual_seed(0)
    return torch.randint(-100, 100, shape).to(dtype)


def slowly(codes, scale, block):
    rows, columns = codes.shape
    grid = scale.reshape(-(-rows // block[0]), -1).tolist()
    values = codes.float().tolist()
    return torch.tensor(
        [[values[i][j] * grid[i // block[0]][j // block[1]] for j in range(columns)] for i in range(rows)]
    )


@pytest.mark.parametrize(
    ("dtype", "key", "shape", "grid", "block"),
    [
        (FLOAT8, "weight_scale", (6, 8), (), (6, 8)),
        (FLOAT8, "scale_weight", (6, 8), (1,), (6, 8)),
        (torch.float8_e5m2, "weight_scale", (6, 6), (6, 1), (1, 6)),
        (FLOAT8, "weight_scale_inv", (192, 300), (2, 3), (128, 128)),
        (FLOAT8, "scale", (16, 32), (2, 4), (8, 8)),
        (torch.int8, "weight_scale", (6, 8), (6,), (1, 8)),
        (torch.int8, "weight_scale", (6, 64), (6, 4), (1, 16)),
    ],
)
def test_codes_are_multiplied_by_the_scale_of_their_block(dtype, key, shape, grid, block):
    codes, scale = codes_of(*shape, dtype=dtype), torch.rand(grid)
    found = plain({"fc.weight": codes, f"fc.{key}": scale, "fc.input_scale": torch.ones(1)})
    assert list(found) == ["fc.weight", "fc.input_scale"]
    assert torch.equal(found["fc.weight"].values(), slowly(codes, scale, block))


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_zero_point_is_subtracted_as_pytorch_does():
    torch.manual_seed(0)
    scale, zero = torch.rand(4) / 50, torch.tensor([3, -2, 0, 9])
    peer = torch.quantize_per_channel(torch.randn(4, 6), scale, zero, 0, torch.qint8)
    for codes, stem in ("weight", "weight"), ("_weight_qdata", "_weight"):
        saved = {codes: peer.int_repr(), f"{stem}_scale": scale[:, None], f"{stem}_zero_point": zero[:, None]}
        torch.testing.assert_close(plain(saved, ["weight"])["weight"].values(), peer.dequantize())


def test_blocks_that_the_shapes_leave_open_come_from_the_config(tmp_path):
    codes, scale = codes_of(24, 24), torch.rand(2, 2)
    safetensors.torch.save_file({"fc.weight": codes, "fc.weight_scale_inv": scale}, tmp_path / "model.safetensors")
    with pytest.raises(WorkbenchError, match=r"config\.json"):
        plain(tmp_path)
    for size in 12, 16:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": [size, size]}}))
        assert torch.equal(plain(tmp_path)["fc.weight"].values(), slowly(codes, scale, (size, size)))


def test_mxfp4_experts_are_what_transformers_makes_of_them():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = codes_of(2, 6, 3, 16, dtype=torch.uint8), torch.randint(120, 130, (2, 6, 3)).byte()
    found = plain({"mlp.up_blocks": blocks, "mlp.up_scales": scales}, ["mlp.up"])["mlp.up"]
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert found.shape == expected.shape
    assert torch.equal(found.values(), expected)


def test_bitsandbytes_codes_index_their_table_with_the_high_half_first():
    state = json.dumps({"quant_type": "nf4", "blocksize": 2, "dtype": "float32", "shape": [2, 2]})
    saved = {
        "fc.weight": torch.tensor([[0x1F], [0x20]], dtype=torch.uint8),
        "fc.weight.absmax": torch.tensor([2.0, 10.0]),
        "fc.weight.quant_map": torch.arange(16.0),
        "fc.weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state.encode()), dtype=torch.uint8),
    }
    assert plain(saved)["fc.weight"].values().tolist() == [[2, 30], [20, 0]]
    saved = {"fc.weight": torch.tensor([[127, -127], [0, 127]], dtype=torch.int8), "fc.SCB": torch.tensor([2.0, 3.0])}
    assert plain(saved | {"fc.weight_format": torch.tensor(0)})["fc.weight"].values().tolist() == [[2, -2], [0, 3]]


UNKNOWN = {
    "GPTQ": {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.half, "g_idx": torch.int32},
    "compressed-tensors": {"weight_packed": torch.int32, "weight_scale": torch.half, "weight_shape": torch.int64},
    "NVFP4": {"weight": torch.uint8, "weight_scale": FLOAT8, "weight_scale_2": torch.float},
    "BitNet": {"weight": torch.uint8, "weight_scale": torch.float},
    "MLX": {"weight": torch.uint32, "scales": torch.half, "biases": torch.half},
    "a second scale": {"weight": FLOAT8, "weight_scale": torch.float, "weight_global_scale": torch.float},
    "codes that were cast": {"weight": torch.half, "weight_scale_inv": torch.float},
}


@pytest.mark.parametrize("layout", UNKNOWN.values(), ids=UNKNOWN)
def test_other_layouts_are_listed_as_unreadable(layout):
    saved = {f"fc.{key}": codes_of(4, 4, dtype=dtype) for key, dtype in layout.items()} | {"fc.bias": torch.ones(4)}
    assert list(open_checkpoint(saved).unreadable) == list(saved)[:1]
    found = plain(saved)
    assert list(found) == ["fc.weight", "fc.bias"]
    with pytest.raises(WorkbenchError, match=r"'fc\.weight'.*cannot be decoded"):
        found["fc.weight"].values()
    assert list(plain(saved, saved)) == list(saved)  # a model that is quantized in the same way


def test_tensors_that_only_look_like_a_group_stay_as_they_are():
    saved = {"a.weight": torch.ones(2, 2), "a.weight_scale": torch.ones(2), "b.weight": codes_of(2, 2)}
    saved |= {"b.input_scale": torch.ones(1), "c.ids": codes_of(2, 2, dtype=torch.int32), "c.scale": torch.ones(1)}
    saved |= {"d.time_mix_g": torch.ones(1, 1, 4), "d.time_mix_v": torch.ones(1, 1, 4)}
    assert list(plain(saved)) == list(saved)


def test_each_layer_gets_the_form_that_the_model_has_there_whatever_the_prefix():
    saved = {f"model.{layer}.weight": codes_of(2, 2) for layer in "ab"}
    saved |= {f"model.{layer}.weight_scale": torch.tensor(2.0) for layer in "ab"}
    found = weights_for(open_checkpoint(saved), ["a.weight", "a.weight_scale", "b.weight"])
    assert {name: tensor.dtype for name, tensor in found.tensors.items() if name.endswith("weight")} == {
        "model.a.weight": FLOAT8,
        "model.b.weight": torch.float32,
    }
    assert found.together == [["model.a.weight", "model.a.weight_scale"]]


def test_a_weight_is_dropped_with_its_scale_and_a_scale_never_alone():
    saved = {"fc.weight": codes_of(2, 2), "fc.weight_scale": torch.ones(1), "fc.bias": torch.ones(2)}
    assert list(plain(saved, dropped=["fc.weight"])) == ["fc.bias"]
    with pytest.raises(WorkbenchError, match=r"without which 'fc\.weight' cannot be read"):
        plain(saved, dropped=["fc.weight_scale"])
