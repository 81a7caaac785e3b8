"""No file runs code, crashes or hangs: it opens, or it gets a WorkbenchError that says what is wrong."""

import argparse
import collections
import gzip
import io
import json
import pickle
import random
import struct
import sys
import tarfile
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

from workbench import WorkbenchError, open_checkpoint
from workbench.checkpoints import limits
from workbench.checkpoints.formats.unpickling import unpickle
from workbench.checkpoints.placeholder import Placeholder
from workbench.views.checkpoint_outline import CheckpointOutline

FUZZ_ROUNDS = 300


@pytest.fixture
def vanishing(monkeypatch):
    """A module whose classes can be pickled, and which is gone once `sys.modules` forgets it."""
    module = types.ModuleType("vanishing")
    exec(
        "import torch\n"
        "class Config(dict): pass\n"
        "class Slotted:\n    __slots__ = ('size',)\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.body = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))\n"
        "        self.again = self.body[0]\n"
        "        self.gain = torch.nn.Parameter(torch.ones(2))\n"
        "        self.register_buffer('cache', torch.ones(2), persistent=False)\n"
        "        self.loose = torch.ones(2)\n",
        vars(module),
    )
    monkeypatch.setitem(sys.modules, "vanishing", module)
    return module


def test_weights_beside_other_objects_open_and_the_objects_are_readable(tmp_path, vanishing):
    slotted = vanishing.Slotted()
    slotted.size = 5
    extras = {
        "args": argparse.Namespace(lr=0.1, state="on", name="run"),
        "best": np.float64(0.75),
        "history": np.arange(3),
        "folder": Path("runs/a"),
        "config": vanishing.Config(MODEL=vanishing.Config(DEPTH=4)),
        "slotted": slotted,
        "kind": vanishing.Net,
    }
    torch.save({"model": {"w": torch.ones(2)}, **extras}, tmp_path / "w")
    del sys.modules["vanishing"]
    checkpoint = open_checkpoint(tmp_path / "w")
    found = checkpoint.extras
    assert list(checkpoint) == ["w"]
    assert isinstance(found["args"], Placeholder)
    assert repr(found["args"]) == "argparse.Namespace(lr=0.1, state='on', name='run')"
    assert vars(found["args"]) == vars(extras["args"])
    assert (found["best"], found["history"].tolist(), found["folder"]) == (0.75, [0, 1, 2], Path("runs/a"))
    assert found["config"].MODEL.DEPTH == found["config"]["MODEL"]["DEPTH"] == 4
    assert (found["slotted"].size, repr(found["kind"])) == (5, "vanishing.Net")
    assert "vanishing" not in sys.modules


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrap", [lambda net: net, nn.DataParallel, lambda net: {"model": net, "epoch": 1}])
def test_a_whole_pickled_model_opens_without_its_class(tmp_path, vanishing, zipped, wrap):
    model = vanishing.Net()
    torch.save(wrap(model), tmp_path / "w", _use_new_zipfile_serialization=zipped)
    del sys.modules["vanishing"]
    checkpoint = open_checkpoint(tmp_path / "w")
    assert list(checkpoint) == list(model.state_dict())
    assert_close(dict(checkpoint), dict(model.state_dict()))


def test_a_pickled_fx_graph_opens(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    torch.save(torch.fx.symbolic_trace(model), tmp_path / "w")
    assert_close(dict(open_checkpoint(tmp_path / "w")), dict(model.state_dict()))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_call_in_the_file_is_recorded_and_not_made(tmp_path, zipped):
    marker = tmp_path / "marker"

    class Trap:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"model": {"w": torch.ones(1)}, "trap": Trap()}, tmp_path / "w", _use_new_zipfile_serialization=zipped)
    assert open_checkpoint(tmp_path / "w").extras["trap"].type_name.endswith("io.open")
    assert not marker.exists()
    torch.load(tmp_path / "w", weights_only=False)["trap"].close()
    assert marker.exists()


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_unpickles_as_the_standard_library_does(protocol):
    shared = [1.5, None, True, False]
    value = {
        "numbers": [0, -1, 255, 65536, -(2**31), 2**70, 1 + 2j],
        ("tuple", 1): ((), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)),
        "text": ["", "é\n✓", "x" * 300, b"", b"\x00\xff", bytearray(b"ab")],
        "sets": [set(), {1, 2}, frozenset({3})],
        "containers": [collections.OrderedDict(a=1), collections.Counter("aab"), collections.deque([1], 3)],
        "many": [[index] for index in range(1200)],
        "shared": [shared, shared],
    }
    found = unpickle(io.BytesIO(pickle.dumps(value, protocol)))
    assert found == value
    assert found["shared"][0] is found["shared"][1]


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def first_format():
    """What PyTorch 0.1 wrote: a parameter, and a transposed tensor on a view of its storage."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value[1:] if isinstance(value, str) and value.startswith("#") else None

    class Parameter:
        def __reduce__(self):
            return nn.Parameter, ("#3",)

    def pickles(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    storages = pickles(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q8f", 8, *range(8)) + pickles([(2, 1, 2, 6)])
    tensors = pickles(2, (3, 1, None)) + struct.pack("<4q", 1, 3, 1, 1)
    tensors += pickles((4, 2, None)) + struct.pack("<6q", 2, 2, 3, 1, 2, 0)
    contents = saved(lambda file: Pickler(file, 2).dump(collections.OrderedDict(bias=Parameter(), weight="#4")))
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in {
            "sys_info": pickles({}),
            "pickle": contents,
            "tensors": tensors,
            "storages": storages,
        }.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()[:4608]  # less most of its padding, which fuzzing would waste its rounds on


def test_the_tar_format_opens_as_unsafe_torch_load_reads_it(tmp_path):
    (tmp_path / "w.pth").write_bytes(first_format())
    assert_close(dict(open_checkpoint(tmp_path / "w.pth")), dict(torch.load(tmp_path / "w.pth", weights_only=False)))
    for length in range(520, 3650, 130):
        (tmp_path / "w.pth").write_bytes(first_format()[:length])
        with pytest.raises(WorkbenchError, match="truncated"):
            open_checkpoint(tmp_path / "w.pth")


def samples():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    whole = {"model": model, "args": argparse.Namespace(a=Path("b")), "x": np.float32(1), "y": np.ones(2), "z": {1}}
    whole["sparse"] = [torch.eye(2).to_sparse()]
    return {
        "zip": saved(lambda file: torch.save(whole, file)),
        "legacy": saved(lambda file: torch.save(whole, file, _use_new_zipfile_serialization=False)),
        "tar": first_format(),
        "safetensors": safetensors.torch.save(model.state_dict()),
        "npz": saved(lambda file: np.savez_compressed(file, a=np.ones((2, 3)), b=np.arange(4))),
        "npy": saved(lambda file: np.save(file, np.ones((20, 3)))),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML page"),
        (b"<?xml version='1.0'?><Error>AccessDenied</Error>", "XML error page"),
        (b'{"error": "Repository not found"}', "Repository not found"),
        (b"Entry not found", "Entry not found"),
        (b"", "is empty"),
        (bytes(5000), "starts with zeros"),
        (gzip.compress(b"weights"), "compressed archive"),
        ((2**40).to_bytes(8, "little") + b'{"a":1}', "past the limit of 100,000,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_checkpoint_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(WorkbenchError, match=rf"model\.pth.*{message}"):
        open_checkpoint(tmp_path / "model.pth")


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors", "npz", "npy"])
def test_half_a_download_is_called_truncated_wherever_it_ends(tmp_path, kind):
    content = samples()[kind]
    for length in {*range(12, len(content), len(content) // 60), len(content) - 1}:
        (tmp_path / "model.pth").write_bytes(content[:length])
        with pytest.raises(WorkbenchError, match="truncated"):
            open_checkpoint(tmp_path / "model.pth")


def test_a_flipped_bit_in_tensor_data_is_caught_when_it_is_read(tmp_path):
    content = saved(lambda file: torch.save({"w": torch.full((64,), 0x41, dtype=torch.uint8)}, file))
    (tmp_path / "w").write_bytes(content.replace(b"A" * 64, b"A" * 63 + b"C"))
    with pytest.raises(WorkbenchError, match="checksum"):
        open_checkpoint(tmp_path / "w")["w"]


def test_a_missing_file_offers_its_neighbors(tmp_path):
    (tmp_path / "last.pth").touch()
    with pytest.raises(WorkbenchError, match=r"does not exist. Did you mean 'last.pth'"):
        open_checkpoint(tmp_path / "lats.pth")


def use_fully(path):
    checkpoint = open_checkpoint(path)
    repr(checkpoint), checkpoint.extras._repr_html_(), checkpoint.shared
    json.dumps(checkpoint.extras.as_data())
    dict(checkpoint), dict(checkpoint.extras)
    CheckpointOutline(checkpoint, histograms=True).read(range(len(checkpoint)))
    return checkpoint


def test_pickles_built_to_exhaust_memory_stack_or_time(tmp_path, monkeypatch):
    def attempt(body):
        (tmp_path / "w").write_bytes(b"\x80\x04" + body + b".")
        return use_fully(tmp_path / "w")

    doubling = b"K\x01" + b"2\x86" * 80  # a tuple of two of itself, 80 times over
    assert list(attempt(b"}r\xff\xff\xff\x7f")) == []  # a memo slot in the billions
    assert len(repr(attempt(b"}K\x00" + doubling + b"s").extras)) < 200
    assert list(attempt(b"}\x94K\x00h\x00s")) == []  # a dict that holds itself
    for body, message in [
        (b"}" + doubling + b"K\x01s", "a dict key is past the limit"),
        (b"})" + b"\x85" * 50_000 + b"K\x01s", "a dict key is past the limit"),
        (b"]" * 20_000 + b"a" * 19_999, "nesting is past the limit of 100"),
        (b"\x8e" + (2**60).to_bytes(8, "little"), "truncated"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            attempt(body)
    assert attempt(b"cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R").extras.previews() == {}
    monkeypatch.setattr(limits, "PICKLE_STEPS", 1000)
    with pytest.raises(WorkbenchError, match="1,000 instructions"):
        attempt(b"N" * 2000)


def test_a_tiny_file_cannot_name_endless_or_enormous_tensors(tmp_path, monkeypatch):
    torch.save({"w": torch.ones(1).expand(2**40)}, tmp_path / "w")
    with pytest.raises(WorkbenchError, match="repeats its values"):
        open_checkpoint(tmp_path / "w")
    nested = [torch.ones(1)]
    for _ in range(40):
        nested = [nested, nested]
    torch.save(nested, tmp_path / "w")
    monkeypatch.setattr(limits, "ENTRIES", 1000)
    with pytest.raises(WorkbenchError, match="past the limit of 1,000 entries"):
        open_checkpoint(tmp_path / "w")


def mutate(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 12)
        match rng.randrange(6):
            case 0:
                data[at : at + length] = b""
            case 1:
                data[at:at] = data[other : other + length]
            case 2:
                data[at] = rng.choice(b"\x00\x01\xff(}])RbQtNKh\x85\x81se9-")
            case _:
                data[at] = rng.randrange(256)
    return bytes(data)


def with_mutated_pickle(content, rng):
    """Changes inside a valid archive, which the checksum would otherwise stop early."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            new.writestr(name, mutate(old.read(name), rng) if name.endswith(".pkl") else old.read(name))
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["zip", "inside zip", "legacy", "tar", "safetensors", "npz", "npy", "distributed"])
def test_fuzzed_files_open_or_are_refused_clearly(tmp_path, kind):
    rng, path = random.Random(0), tmp_path / ".metadata"
    if kind == "distributed":
        dcp.save({"model": {"a": torch.ones(2, 3), "b": torch.ones(1)}, "epoch": 1}, checkpoint_id=tmp_path)
    content = path.read_bytes() if kind == "distributed" else samples()[kind.split()[-1]]
    outcomes = set()
    for _ in range(FUZZ_ROUNDS):
        path.write_bytes(with_mutated_pickle(content, rng) if kind == "inside zip" else mutate(content, rng))
        try:
            use_fully(path)
            outcomes.add("opened")
        except WorkbenchError:
            outcomes.add("refused")
    assert outcomes == {"opened", "refused"}


@pytest.mark.parametrize(
    ("source", "message"), [("", "path is empty"), ("timm/resnet18.a1", "'hf://timm/resnet18.a1'")]
)
def test_slips_in_an_address_are_named(source, message):
    with pytest.raises(WorkbenchError, match=message):
        open_checkpoint(source)


def test_a_huge_sparse_tensor_is_read_but_not_made_dense(tmp_path):
    torch.save({"w": torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True)}, tmp_path / "w")
    assert open_checkpoint(tmp_path / "w")["w"].is_sparse
    with pytest.raises(WorkbenchError, match="past the limit"):
        open_checkpoint(tmp_path / "w").table()
