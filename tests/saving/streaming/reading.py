"""Reading what was written with the safetensors library, and comparing it bit for bit."""

import json

import torch
from safetensors.torch import load_file


def read_folder(folder):
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {name: load_file(folder / name) for name in set(weight_map.values())}
    return {name: shards[shard][name] for name, shard in weight_map.items()}


def bits(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors.items()
    }


def assert_same_bits(found, expected):
    found, expected = bits(found), bits(expected)
    assert sorted(found) == sorted(expected)
    assert [name for name in expected if found[name] != expected[name]] == []
