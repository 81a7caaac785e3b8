"""Every format opens to the same tensors that its own library reads."""

import json
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

from workbench import WorkbenchError, open_checkpoint
from workbench.checkpoints.datafile import Blob


def same(checkpoint, expected):
    assert_close(dict(checkpoint), dict(expected), rtol=0, atol=0, equal_nan=True)
    for name, tensor in expected.items():
        chunks = list(checkpoint._stored[name].chunks())
        if chunks and not tensor.is_quantized:
            assert_close(torch.cat(chunks), tensor.to_dense().reshape(-1), rtol=0, atol=0, equal_nan=True)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2)).eval()


def awkward_tensors():
    torch.manual_seed(0)
    base = torch.randn(6, 8)
    dtypes = (torch.float64, torch.half, torch.bfloat16, torch.int64, torch.int8, torch.uint8, torch.bool)
    return {
        **{str(dtype): (base * 9).to(dtype) for dtype in dtypes},
        "complex": torch.randn(3, dtype=torch.complex64),
        "base": base,
        "transposed": base.T,
        "slice": base[2:5, 1::2],
        "expanded": base[0].expand(3, 8),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "channels_last": torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
        "long": torch.arange(600_000),
        "größe": torch.tensor([float("nan"), float("inf")]),
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_torch_save_round_trips_every_dtype_and_view(tmp_path, zipped, protocol):
    tensors = awkward_tensors()
    torch.save(tensors, tmp_path / "w", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    checkpoint = open_checkpoint(tmp_path / "w")
    assert list(checkpoint) == list(tensors)
    assert checkpoint.format == ("torch" if zipped else "torch (legacy)")
    assert checkpoint.shared == [["base", "transposed", "slice", "expanded"]]
    same(checkpoint, tensors)


def test_rarer_kinds_of_tensor(tmp_path):
    dense = torch.eye(4) * 3
    tagged = nn.Parameter(dense.clone())
    tagged.note = "anything"
    with warnings.catch_warnings(action="ignore"):
        tensors = {
            "coo": dense.to_sparse(),
            "csr": dense.to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(dense, 0.1, 2, torch.qint8),
            "per_channel": torch.quantize_per_channel(
                dense, torch.rand(4) + 0.1, torch.zeros(4).long(), 0, torch.qint8
            ),
            "float8": dense.to(torch.float8_e4m3fn),
            "uint16": dense.to(torch.uint16),
            "conjugate": torch.tensor([1 + 2j]).conj(),
            "tagged": tagged,
            "buffer": nn.Buffer(dense.clone()),
        }
        torch.save(tensors, tmp_path / "w")
        assert_close(dict(open_checkpoint(tmp_path / "w")), tensors, rtol=0, atol=0)


def test_safetensors_is_told_by_content(tmp_path):
    tensors = {name: tensor.contiguous().clone() for name, tensor in awkward_tensors().items()}
    safetensors.torch.save_file(tensors, tmp_path / "wrong.pth", metadata={"note": "hi"})
    checkpoint = open_checkpoint(tmp_path / "wrong.pth")
    assert (checkpoint.format, checkpoint.metadata) == ("safetensors", {"note": "hi"})
    same(checkpoint, tensors)


def test_safetensors_whose_header_length_looks_like_a_pickle(tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode().ljust(0x0280)
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + b"\x07")
    assert open_checkpoint(tmp_path / "w")["w"].tolist() == [7]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = {"a/kernel": values, "fortran": np.asfortranarray(values), "big": values.astype(">f8"), "one": np.int16(3)}
    save(tmp_path / "w.npz", **arrays, title="hello", objects=np.array([{"a": 1}]))
    checkpoint = open_checkpoint(tmp_path / "w.npz")
    same(checkpoint, {name: torch.tensor(np.asarray(array, array.dtype.name)) for name, array in arrays.items()})
    assert checkpoint.extras["title"] == "hello"
    assert checkpoint.extras["objects"].type_name == "numpy.ndarray"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_bare_pickle_of_numpy_arrays(tmp_path, protocol):
    values = np.arange(6.0).reshape(2, 3)
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"model": {"a": values, "b": values.T, "c": values}}, protocol))
    same(
        open_checkpoint(tmp_path / "w.pkl"),
        {"a": torch.tensor(values), "b": torch.tensor(values.T), "c": torch.tensor(values)},
    )


@pytest.mark.filterwarnings("ignore")
def test_torchscript(tmp_path):
    model = small_model()
    for name, script in ("script", torch.jit.script(model)), ("trace", torch.jit.trace(model, torch.ones(1, 3, 3, 3))):
        script.save(tmp_path / name)
        assert open_checkpoint(tmp_path / name).format == "torchscript"
        same(open_checkpoint(tmp_path / name), model.state_dict())
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "frozen")
    assert any(torch.equal(tensor, model[3].weight) for tensor in open_checkpoint(tmp_path / "frozen").values())


def test_an_archive_that_was_zipped_again_or_written_big_endian(tmp_path):
    torch.save({"w": torch.tensor([1.0, 2.0, 3.0])[1:]}, tmp_path / "w.pth")
    with (
        zipfile.ZipFile(tmp_path / "w.pth") as old,
        zipfile.ZipFile(tmp_path / "big", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        swapped = {"w/byteorder": b"big", "w/data/0": np.array([1, 2, 3], ">f4").tobytes()}
        for name in old.namelist():
            new.writestr(name, swapped.get(name, old.read(name)))
    assert open_checkpoint(tmp_path / "big")["w"].tolist() == [2.0, 3.0]


def write_shards(folder, save=safetensors.torch.save_file, **changes):
    tensors = small_model().state_dict()
    weight_map = {name: f"model-0000{1 + (name[0] == '3')}-of-00002.bin" for name in tensors}
    for shard in set(weight_map.values()):
        save({name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}, folder / shard)
    (folder / "model.index.json").write_text(json.dumps({"weight_map": weight_map | changes}))
    return tensors


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_shards_open_by_folder_or_by_index(tmp_path, save):
    tensors = write_shards(tmp_path, save)
    same(open_checkpoint(tmp_path), tensors)
    same(open_checkpoint(tmp_path / "model.index.json"), tensors)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../outside.bin", "leaves its folder"),
        ("sub\\..\\..\\outside.bin", "leaves its folder"),
        ("/outside.bin", "leaves its folder"),
        ("C:outside.bin", "leaves its folder"),
        ("absent.bin", "'absent.bin' is missing"),
        ("model-00001-of-00002.bin", "but it is not"),
        (["a"], "not a file name"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, shard, message):
    write_shards(tmp_path, **{"3.bias": shard})
    with pytest.raises(WorkbenchError, match=message):
        open_checkpoint(tmp_path)


def test_shards_without_their_index_are_not_taken_for_a_whole_model(tmp_path):
    write_shards(tmp_path)
    (tmp_path / "model.index.json").unlink()
    (tmp_path / "model-00002-of-00002.bin").unlink()
    with pytest.raises(WorkbenchError, match="index is missing"):
        open_checkpoint(tmp_path)


def test_a_folder_with_one_checkpoint_or_several(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "first")
    (tmp_path / "config.json").write_text('{"a": 1}')
    assert list(open_checkpoint(tmp_path)) == ["w"]
    torch.save({"w": torch.ones(1)}, tmp_path / "second")
    with pytest.raises(WorkbenchError, match="several checkpoints: 'first' and 'second'"):
        open_checkpoint(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_distributed_checkpoint_with_nested_state(tmp_path):
    model = small_model()
    optimizer = {"state": {"0.bias": {"step": torch.tensor(2.0)}}, "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
    dcp.save({"app": {"model": model.state_dict(), "optim": optimizer, "epoch": 4}}, checkpoint_id=tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.format, checkpoint.key) == ("distributed", "app.model")
    same(checkpoint, model.state_dict())
    assert checkpoint.extras["epoch"] == 4
    assert checkpoint.extras["optim"] == optimizer
    shard = next(tmp_path.glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(WorkbenchError, match=r"distcp.*truncated"):
        open_checkpoint(tmp_path)
    shard.unlink()
    with pytest.raises(WorkbenchError, match="is missing"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_opening_and_listing_read_no_tensor_data(tmp_path, monkeypatch, kind):
    tensors = {"a": torch.ones(100_000), "b": torch.ones(200_000)}
    if kind == "safetensors":
        safetensors.torch.save_file(tensors, tmp_path / "w")
    else:
        torch.save(
            {"model": tensors, "more": [torch.ones(9000)]}, tmp_path / "w", _use_new_zipfile_serialization=kind == "zip"
        )
    sizes, stream = [], Blob.stream
    monkeypatch.setattr(Blob, "stream", lambda blob, *args: sizes.append(args[1]) or stream(blob, *args))
    checkpoint = open_checkpoint(tmp_path / "w")
    assert checkpoint.shapes == {"a": (100_000,), "b": (200_000,)}
    assert "a" in checkpoint
    assert repr(checkpoint) + repr(checkpoint.extras) + checkpoint.extras._repr_html_()
    assert sum(sizes) < 2000
    checkpoint["a"]
    assert sizes[-1] == 400_000


def test_a_file_that_changes_after_opening_is_noticed_and_earlier_reads_survive(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "w")
    checkpoint = open_checkpoint(tmp_path / "w")
    earlier = checkpoint["w"]
    torch.save({"w": torch.zeros(300)}, tmp_path / "w")
    with pytest.raises(WorkbenchError, match="has changed since it was opened"):
        checkpoint["w"]
    assert earlier.tolist() == [1, 1, 1]
