"""A damaged GGUF or ONNX file is read, or refused with a clear error, in bounded time and memory."""

import random
import tracemalloc
from contextlib import suppress

import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from tests.checkpoints.foreign.writers import export, write_gguf
from workbench import WorkbenchError, diff, open_checkpoint
from workbench.checkpoints.datafile import DataFile

ROUNDS = 60


def original(kind, folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 40), nn.Linear(40, 2))
    if kind == "gguf":
        tensors = {"blk.0.attn_q.weight": torch.randn(4, 32), "output_norm.weight": torch.randn(4)}
        metadata = {"llama.block_count": 1, "llama.attention.head_count": 1, "tokens": ["a", "bc"], "ids": [1, 2]}
        path = write_gguf(folder / "w", tensors, "llama", "Q8_0", metadata)
        return path.read_bytes(), {"model.layers.0.self_attn.q_proj.weight": tensors["blk.0.attn_q.weight"]}
    quantize_dynamic(export(model, folder / "float.onnx", torch.ones(1, 1, 32)), folder / "w.onnx")
    return (folder / "w.onnx").read_bytes(), model.state_dict()


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 3])):
        start = chance.randrange(len(data))
        patch = chance.choice([chance.randbytes(1), bytes([data[start] ^ 1]), b"\0", b"\xff" * 4, b"\xff\xff\x7f"])
        data[start : start + len(patch)] = patch
    return data


@pytest.mark.parametrize("kind", ["gguf", "onnx"])
def test_damaged_files(tmp_path, monkeypatch, kind):
    (data, weights), chance, path = original(kind, tmp_path), random.Random(0), tmp_path / "damaged"
    path.write_bytes(data)
    assert diff(weights, path).changed
    for size in chance.sample(range(len(data) - 32), 40):  # what follows is padding, or optional
        path.write_bytes(data[:size])
        with pytest.raises(WorkbenchError, match="damaged"):
            open_checkpoint(path)
    opened, steps, require = 0, [], DataFile.require

    def counted(*arguments):
        """Every step through a header asks for its bytes first, so this bounds the time on any machine."""
        steps.append(None)
        assert len(steps) < 2 * len(data)
        require(*arguments)

    monkeypatch.setattr(DataFile, "require", counted)
    for _ in range(ROUNDS):
        path.write_bytes(mutated(data, chance))
        steps.clear()
        checkpoint = None
        tracemalloc.start()
        try:
            with suppress(WorkbenchError):
                checkpoint = open_checkpoint(path)
                list(checkpoint.values())
            assert tracemalloc.get_traced_memory()[1] < 5_000_000
        finally:
            tracemalloc.stop()
        if checkpoint is not None:
            opened += 1
            assert checkpoint.numel < 8 * len(data)
            with suppress(WorkbenchError):
                repr(checkpoint), diff(weights, checkpoint)
    assert 0 < opened < ROUNDS
