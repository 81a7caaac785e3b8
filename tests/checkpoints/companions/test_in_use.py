"""Diffs, statistics and conversions of weights that have companions."""

import copy
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

from workbench import Workbench, WorkbenchError, apply_to_checkpoint, convert_checkpoint, diff, open_checkpoint


def quantized(weight, dtype=torch.float8_e4m3fn):
    scale = weight.abs().amax(1, keepdim=True) / 100
    return {
        "fc.weight": (weight / scale).round().to(dtype),
        "fc.weight_scale": scale,
        "fc.bias": torch.ones(len(weight)),
    }


def packed(seed):
    codes = torch.randint(2**31 - 1, (2, 8), dtype=torch.int32, generator=torch.Generator().manual_seed(seed))
    return {"fc.qweight": codes, "fc.scales": torch.ones(1, 8), "fc.bias": torch.ones(8)}


def test_a_diff_measures_the_weights_that_codes_stand_for():
    weight = torch.randn(8, 16)
    saved = quantized(weight)
    row = diff({"fc.weight": weight, "fc.bias": torch.ones(8)}, saved).table().loc["fc.weight"]
    error = saved["fc.weight"].float() * saved["fc.weight_scale"] - weight
    assert row["relative_change"] == pytest.approx(float(error.norm() / weight.norm()))
    assert (row["status"], row["dtype_after"]) == ("changed", "scaled float8_e4m3fn")
    doubled = diff(saved, saved | {"fc.weight_scale": 2 * saved["fc.weight_scale"]})
    assert doubled.most_moved().keys() == {"fc"}
    assert doubled.table().loc["fc.weight", "relative_change"] == pytest.approx(1)


def test_a_longer_weight_v_is_the_same_weight():
    layer = parametrizations.weight_norm(nn.Linear(4, 4))
    other = copy.deepcopy(layer)
    other.parametrizations.weight.original1.data *= 2
    assert sorted(diff(layer, other).unchanged) == ["bias", "weight"]


def test_packed_codes_are_compared_only_with_their_like():
    assert diff(packed(0), packed(0)).identical
    other = diff(packed(0), packed(1))
    assert (other.changed, other.most_moved()) == (["fc.weight"], {})
    plain = diff(packed(0), {"fc.weight": torch.ones(8, 16), "fc.bias": torch.ones(8)})
    assert (list(plain.unreadable), plain.unchanged, plain.identical) == (["fc.weight"], ["fc.bias"], False)
    assert "GPTQ" in repr(plain)


def test_an_adapter_moves_its_layer_unless_both_sides_have_it():
    base = nn.Sequential(nn.Linear(4, 4))
    start = copy.deepcopy(base)
    Workbench(start).add_lora("0", rank=2, alpha=6)
    trained = copy.deepcopy(start)
    nn.init.normal_(trained[0].lora.B)
    found = diff(base, trained)
    update = 3 * trained[0].lora.B @ trained[0].lora.A
    assert found.added == ["0.lora.A", "0.lora.B"]
    assert found.table().loc["0.weight", "max_change"] == pytest.approx(update.abs().max().item())
    assert diff(start, trained).changed == diff(start.state_dict(), trained).changed == ["0.lora.B"]
    assert not diff(base, start).identical


def test_statistics_are_those_of_the_weight():
    weight = torch.randn(8, 16)
    saved = quantized(weight, torch.int8)
    assert open_checkpoint(saved).table().loc["fc.weight", "max"] == pytest.approx(weight.max().item(), abs=0.03)
    saved["fc.weight_scale"][0] = torch.nan
    assert open_checkpoint(saved).table().loc["fc.weight", "nans"] == 16


def test_packed_codes_have_no_statistics():
    checkpoint = open_checkpoint(packed(0))
    table = checkpoint.table()
    assert table["max"].isna().tolist() == table["unreadable"].notna().tolist() == [True, False, False]
    with pytest.raises(WorkbenchError, match="GPTQ"):
        checkpoint.plot_weights()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_cast_of_codes_writes_the_weight(tmp_path, dtype):
    saved = quantized(torch.randn(8, 16), dtype)
    convert_checkpoint(saved, tmp_path / "w", dtype="bfloat16", rename={"^fc": "head"})
    expected = {"head.weight": saved["fc.weight"].float() * saved["fc.weight_scale"], "head.bias": saved["fc.bias"]}
    expected = {name: tensor.bfloat16() for name, tensor in expected.items()}
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "w"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        (quantized(torch.ones(2, 2)), {"drop": "*_scale"}, "Drop all of them"),
        (quantized(torch.ones(2, 2)), {"dtype": {"*_scale": "float16"}}, "what the codes"),
        (quantized(torch.ones(2, 2)), {"dtype": "float8_e5m2"}, "what the codes"),
        (quantized(torch.ones(2, 2)), {"rename": {"fc.weight_scale": "other.weight_scale"}}, "stay together"),
        (packed(0), {"dtype": "float16"}, "GPTQ"),
        (packed(0), {"drop": "fc.qweight"}, "Drop all of them"),
        ({"weight_g": torch.ones(2, 1), "weight_v": torch.ones(2, 2)}, {"rename": {"weight_v": "weight"}}, "together"),
    ],
)
def test_a_conversion_never_splits_a_group(tmp_path, saved, options, message):
    with pytest.raises(WorkbenchError, match=message):
        convert_checkpoint(saved, tmp_path / "w", **options)
    assert not list(tmp_path.iterdir())


def test_streaming_neither_edits_nor_casts_codes_apart_from_their_scales(tmp_path):
    saved = quantized(torch.randn(8, 16)) | {"head.weight": torch.randn(2, 8), "head.bias": torch.ones(2)}
    safetensors.torch.save_file(saved, source := tmp_path / "w.safetensors")
    layers = OrderedDict(fc=nn.Linear(16, 8), head=nn.Linear(8, 2))
    slimmed, pruned = (Workbench(copy.deepcopy(nn.Sequential(layers)), torch.ones(1, 16)) for _ in range(2))
    slimmed.slim(amount=0.5)
    pruned.prune("head", amount=0.5)
    for wb, dtype in (slimmed, None), (pruned, "float16"):
        with pytest.raises(WorkbenchError, match="scales"):
            apply_to_checkpoint(wb.recipe, source, tmp_path / "out", dtype=dtype, progress=False)
    apply_to_checkpoint(pruned.recipe, source, tmp_path / "out", progress=False)
    assert diff(source, tmp_path / "out").changed == ["head.weight"]


def test_a_whole_group_is_copied_renamed_or_dropped(tmp_path):
    copied = convert_checkpoint(packed(0), tmp_path / "a", rename={"^fc": "head"})
    assert torch.equal(copied["head.qweight"], packed(0)["fc.qweight"])
    assert list(convert_checkpoint(packed(0), tmp_path / "b", drop="fc.weight")) == ["fc.bias"]
