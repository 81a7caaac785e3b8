import struct
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.checkpoints.foreign.writers import SIZES, convert_to_gguf, language_model, write_gguf
from workbench import Workbench, WorkbenchError, cli, convert_checkpoint, diff, open_checkpoint
from workbench.checkpoints.stored import CHUNK


def test_every_type_is_what_the_library_reads_or_is_listed_as_unreadable(tmp_path):
    torch.manual_seed(0)
    unreadable = set()
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items():
        if block == 1 and kind.name not in ("F32", "F16", "BF16"):
            continue
        codes = torch.randint(256, (3, 256 // block * size), dtype=torch.uint8)
        path = write_gguf(tmp_path / f"{kind.name}.gguf", {"w": codes}, kind=kind.name)
        checkpoint, [tensor] = open_checkpoint(path), gguf.GGUFReader(path).tensors
        assert (checkpoint.shapes, checkpoint.nbytes) == ({"w": (3, 256)}, tensor.n_bytes)
        try:
            with np.errstate(all="ignore"):
                expected = torch.tensor(gguf.dequantize(tensor.data, kind))
        except NotImplementedError:
            unreadable.add(kind.name)
            assert kind.name in checkpoint.unreadable["w"]
        else:
            assert_close(checkpoint["w"].float(), expected, rtol=0, atol=0, equal_nan=True)
    assert not unreadable & {"Q4_K", "Q6_K", "IQ4_XS"}


def test_a_large_tensor_is_read_in_chunks_and_listed_with_its_bits(tmp_path, capsys):
    weight = torch.randn(CHUNK // 96 + 5, 96)
    path = write_gguf(tmp_path / "w", {"w": weight}, kind="Q8_0", metadata={"tokens": ["a", "é"], "ids": [1, 2]})
    checkpoint = open_checkpoint(path)
    assert_close(checkpoint["w"], weight, atol=0.03, rtol=0)
    assert checkpoint.metadata == {k: v.contents() for k, v in gguf.GGUFReader(path).fields.items() if "GGUF" not in k}
    assert list(checkpoint.table().loc["w", ["read_as", "bits"]]) == ["Q8_0", 8.5]
    assert torch.equal(convert_checkpoint(path, tmp_path / "w.safetensors")["w"], checkpoint["w"])
    cli.main(["inspect", str(path)])
    assert "8.5 bits per value" in capsys.readouterr().out


def test_a_big_endian_file_has_the_same_values(tmp_path):
    weight = torch.randn(2, 3)
    path = write_gguf(tmp_path / "w", {"w": weight.clone()}, endianess=gguf.GGUFEndian.BIG)
    assert torch.equal(open_checkpoint(path)["w"], weight)


def test_a_split_file_opens_by_any_part_or_its_folder_and_needs_them_all(tmp_path):
    tensors = {name: torch.randn(2, 4) for name in "abcde"}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    for source in tmp_path, parts[1]:
        checkpoint = open_checkpoint(source)
        assert (checkpoint.files, checkpoint.metadata["general.architecture"]) == (parts, "test")
        assert diff(tensors, checkpoint).identical
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(WorkbenchError, match="does not belong"):
        open_checkpoint(parts[0])
    parts[2].unlink()
    with pytest.raises(WorkbenchError, match=r"00003-of-00003\.gguf' is missing"):
        open_checkpoint(parts[0])


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "qwen3_moe", "phi3"])
def test_a_converted_model_loads_back_and_differs_by_its_quantization(tmp_path, architecture):
    model, other = language_model(architecture), language_model(architecture, seed=1)
    Workbench(other).load(convert_to_gguf(model, tmp_path / "exact.gguf"), strict=True)
    assert_close(other.state_dict(), model.state_dict())
    found = diff(model, convert_to_gguf(model, tmp_path / "q.gguf", "Q4_0"))
    assert not found.added + found.removed + found.reshaped
    errors = found.table().groupby("dtype_after")["relative_change"]
    assert 0.05 < errors.min()["Q4_0"] < errors.max()["Q4_0"] < 0.12
    assert errors.max()["float32"] < 1e-6


def test_a_load_equals_that_of_transformers_also_for_the_base_model(tmp_path):
    model = language_model("llama")
    path = convert_to_gguf(model, tmp_path / "q.gguf", "Q5_1")
    peer = transformers.LlamaForCausalLM.from_pretrained(tmp_path, gguf_file="q.gguf", config=model.config)
    Workbench(model.model).load(path)
    assert_close(model.model.state_dict(), peer.model.state_dict(), rtol=0, atol=0)


def test_an_architecture_of_transformers_newer_loader_is_converted_by_that(tmp_path):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "layer_types": ["full_attention"] * 2}
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**SIZES, **sizes))
    tensors = {"output_norm.weight": torch.full((32,), 1.5), "blk.1.ffn_up.weight": torch.ones(64, 32)}
    found = diff(model, write_gguf(tmp_path / "w", tensors, "qwen35", metadata={"qwen35.block_count": 2}))
    assert (found.added, found.table().loc["model.norm.weight", "max_change"]) == ([], 0.5)
    assert "model.layers.1.mlp.up_proj.weight" in found.changed


def test_with_no_model_the_values_tell_whether_rows_were_reordered(tmp_path):
    model = language_model("llama")
    path = convert_to_gguf(model, tmp_path / "q.gguf")
    assert diff(path, model.state_dict()).identical
    metas = {"layers.0.attention.wq.weight": open_checkpoint(path)["blk.0.attn_q.weight"]}
    assert diff(metas, path).unchanged == list(metas)
    assert len(diff(path, convert_to_gguf(model, tmp_path / "8.gguf", "Q8_0")).changed) == 16


def test_a_layout_that_no_library_defines_is_not_guessed(tmp_path):
    model = language_model("granite")
    path = convert_to_gguf(model, tmp_path / "q.gguf")
    assert diff(model, path).identical  # the values bear out Llama's order of rows
    weight = model.model.layers[0].self_attn.q_proj.weight
    weight.data = weight.data.flip(0)
    found = diff(model, path)
    assert (found.changed, found.added) == ([], ["blk.0.attn_q.weight"])
    assert "may have reordered" in " ".join(found.notes)
    with pytest.raises(WorkbenchError, match="may have reordered"):
        Workbench(model).load(path)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (struct.pack("<IIQ", 9, 0, 2**60), "truncated"),
        (struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 200, "100 levels"),
        (struct.pack("<IIQ", 9, 0, 3_000_000) + bytes(3_000_000), "2,000,000 entries"),
    ],
    ids=["length", "nesting", "entries"],
)
def test_a_header_is_bounded(tmp_path, value, message):
    (tmp_path / "w").write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value)
    with pytest.raises(WorkbenchError, match=message):
        open_checkpoint(tmp_path / "w")


def test_without_the_library_the_error_says_what_to_install(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "w", {"w": torch.ones(2)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(WorkbenchError, match=r"pip install 'model-surgery-workbench\[gguf\]'"):
        open_checkpoint(path)
