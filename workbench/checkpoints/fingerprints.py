"""A short digest of weights, to tell later whether they are still the same."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from workbench.base.files import PathLike
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.downloads import fetch
from workbench.checkpoints.formats.detect import sniff
from workbench.checkpoints.formats.paths import read_path
from workbench.checkpoints.reader import CheckpointReader, Source


def fingerprint(source: Source, *, cache_dir: PathLike | None = None) -> str:
    """A digest of a checkpoint's files, or of the tensors of a model or a state dict. It is not cryptographic."""
    digest = xxhash.xxh3_64()
    if files := files_of(source, cache_dir):
        for path in files:
            with reading(path), path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()
    model = source if isinstance(source, nn.Module | Mapping) else getattr(source, "model", None)  # of a Workbench
    for name, tensor in _dense_tensors("", model):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if not tensor.is_meta and tensor.numel():
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def files_of(source: Source, cache_dir: PathLike | None = None) -> list[Path]:
    """Empty for weights in memory. A single file may be in any format, since a user's own loader may read it."""
    if not isinstance(source, str | os.PathLike):
        return source.files if isinstance(source, CheckpointReader) else []
    path = fetch(source, cache_dir=cache_dir)
    with reading(path):
        is_single = path.is_file() and not path.name.endswith(".metadata") and sniff(DataFile.at(path))[0] != "json"
    return [path] if is_single else read_path(path).files


def _dense_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, nn.Module):
        value = value.state_dict(keep_vars=True)
    elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):  # sharded, or quantized by torchao
        value = {key: getattr(value, key) for key in value.__tensor_flatten__()[0]}
    elif isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _dense_tensors(f"{name}.{key}", value[key])
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{name} {value.dtype} {value.shape}", torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), "u1"))
    elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        yield name, value.dequantize() if value.is_quantized else value.to_dense()
