import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

from workbench import WorkbenchError, training

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    note: str


def test_nested_batches_keep_their_containers_and_their_integers():
    from transformers import BatchEncoding

    ids = torch.ones(4, 2, dtype=torch.long)
    batch = {"step": torch.tensor(1.0), "pair": Pair(torch.ones(4), [ids, "text"]), "record": Record(torch.ones(4), "")}
    batch["encoded"] = BatchEncoding({"input_ids": ids})
    moved = training.to_precision(training.to_device(batch, "meta"), torch.float16)
    assert training.batch_size(batch) == 4
    assert (moved["pair"].left.dtype, moved["pair"].right[0].dtype) == (torch.float16, torch.long)
    assert moved["record"].value.is_meta
    assert moved["encoded"].input_ids.is_meta
    assert moved["pair"].right[1] == "text"
    assert batch["encoded"].input_ids is ids


def test_a_packed_sequence_counts_its_sequences():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 3), torch.ones(5, 3)], enforce_sorted=False)
    assert training.batch_size({"text": packed}) == 2
    assert training.call_model(nn.GRU(3, 4).double(), training.to_precision(packed, torch.float64))[1].shape == (
        1,
        2,
        4,
    )


def test_a_model_is_called_by_the_form_of_its_inputs():
    layer, a, b = nn.Bilinear(2, 3, 1), torch.randn(4, 2), torch.randn(4, 3)
    for inputs in ((a, b), [a, b], {"input2": b, "input1": a}):
        assert torch.equal(training.call_model(layer, inputs), layer(a, b))


def test_exported_files_hold_the_batch_whole_or_by_sample(tmp_path):
    batch = {
        "file": torch.arange(6).view(3, 2),
        "more": [torch.ones(3, dtype=torch.bfloat16)],
        "loss": torch.tensor(2.0),
    }
    [whole] = training.export_batch(batch, tmp_path / "batch.npz")
    with np.load(whole) as arrays:
        assert {name: each.tolist() for name, each in arrays.items()} == {
            "file": [[0, 1], [2, 3], [4, 5]],
            "more.0": [1, 1, 1],
            "loss": 2,
        }
    paths = training.export_batch(batch["file"], tmp_path / "x.npy", per_sample=True, start=10)
    assert [path.name for path in paths] == ["x-0010.npy", "x-0011.npy", "x-0012.npy"]
    assert np.load(paths[2]).tolist() == [4, 5]


def test_an_exported_run_holds_the_eval_outputs_and_leaves_the_model(make_net, tmp_path):
    model, inputs = make_net(), torch.randn(2, 6)
    training.export_run(model, inputs, tmp_path, suffix=".npy", per_sample=True)
    assert model.training
    assert not model.stem[1].running_mean.any()
    assert_close(np.load(tmp_path / "inputs-0001.npy"), inputs[1].numpy())
    assert_close(np.load(tmp_path / "outputs-0001.npy"), model.eval()(inputs)[1].detach().numpy())


@pytest.mark.parametrize(
    ("batch", "name", "message"),
    [
        ((torch.ones(2), torch.ones(2)), "x.npy", "Use .npz"),
        ({"a": torch.ones(2), "b": torch.ones(3)}, "x.npz", "'b' has another length"),
        (["text"], "x.npz", "no tensors"),
        (torch.ones(2), "x.pt", "must end in"),
    ],
)
def test_a_batch_that_cannot_be_exported_writes_nothing(batch, name, message, tmp_path):
    with pytest.raises(WorkbenchError, match=message):
        training.export_batch(batch, tmp_path / name, per_sample=True)
    assert not list(tmp_path.iterdir())


def test_a_limited_loader_reads_no_further_than_it_must():
    source = itertools.count()
    assert list(training.LimitedLoader(source, 3)) == [0, 1, 2]
    assert next(source) == 3
    limited = training.LimitedLoader(DataLoader(range(10), batch_size=4), 5)
    assert len(limited) == len(list(limited)) == len(list(limited)) == 3


def test_an_endless_loader_shuffles_each_pass_unless_it_caches():
    def passes(cache):
        loader = DataLoader(range(20), batch_size=20, sampler=DistributedSampler(range(20), num_replicas=1, rank=0))
        return [batch.add_(1).tolist() for batch in itertools.islice(training.endless(loader, cache=cache), 3)]

    assert len({tuple(each) for each in passes(cache=False)}) == 3
    assert passes(cache=True) == passes(cache=False)[:1] * 3


def test_an_endless_loader_with_nothing_to_give_says_so():
    assert list(itertools.islice(training.endless(iter([1, 2]), cache=True), 5)) == [1, 2, 1, 2, 1]
    with pytest.raises(WorkbenchError, match="cache=True"):
        list(training.endless(iter([1, 2])))
    with pytest.raises(WorkbenchError, match="no batches"):
        next(training.endless([], cache=True))


def test_the_returned_seed_repeats_every_generator():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    seed = training.seed_everything()
    first = draws()
    training.seed_everything(seed)
    assert draws() == first


def test_devices():
    assert torch.ones(1, device=training.default_device()).item() == 1
    assert training.model_device(nn.BatchNorm1d(2, affine=False, device="meta")).type == "meta"
    assert training.model_device(nn.ReLU()).type == "cpu"


def test_denormalize_undoes_torchvisions_normalize():
    from torchvision.transforms.functional import normalize

    images = torch.rand(2, 3, 4, 5)
    normalized = normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert_close(training.denormalize(normalized), images)
    assert_close(training.denormalize(normalized[0], channels_last=True), images[0].permute(1, 2, 0))
    with pytest.raises(WorkbenchError, match="3 values, but the images have 1 channel"):
        training.denormalize(images[:, :1])


@pytest.mark.parametrize(("suffix", "save"), [(".npy", np.save), (".npz", np.savez)])
def test_an_export_replaces_its_own_files_and_writes_none_if_one_is_someone_elses(tmp_path, suffix, save):
    def read(name):
        loaded = np.load(tmp_path / f"{name}{suffix}")
        return (loaded if suffix == ".npy" else loaded["arr_0"]).tolist()

    save(tmp_path / f"outputs{suffix}", np.ones(3))
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        training.export_run(nn.ReLU(), torch.zeros(2), tmp_path, suffix=suffix)
    assert (len(list(tmp_path.iterdir())), read("outputs")) == (1, [1, 1, 1])
    training.export_run(nn.ReLU(), torch.tensor(0.0), tmp_path, suffix=suffix, overwrite=True)
    training.export_run(nn.ReLU(), torch.tensor([[-1.0, 2.0]]), tmp_path, suffix=suffix)
    assert (read("inputs"), read("outputs")) == ([[-1, 2]], [[0, 2]])
