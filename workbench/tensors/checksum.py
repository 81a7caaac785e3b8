"""Checksums of tensor contents. PyTorch's version counter misses fused optimizers, `.data` and running statistics."""

import ctypes
from collections.abc import Hashable, Sequence

import torch
import xxhash
from torch import Tensor

from workbench.tensors.chunks import Slab, as_integers, has_values, map_slabs, shape_of
from workbench.tensors.shards import is_sharded, local

_ROW = 1024
_SMALL = 1 << 15  # bytes


def checksums(tensors: Sequence[Tensor]) -> list[Hashable]:
    """One value for each tensor, which changes when its dtype, shape or any bit in this process does."""
    kinds = [(tensor.dtype, shape_of(tensor), is_sharded(tensor)) for tensor in tensors]
    tensors = list(map(local, tensors))
    readable = []
    sums: list[list[int]] = [[] for _ in tensors]
    for index, tensor in enumerate(tensors):
        if not has_values(tensor):
            continue
        if tensor.is_cpu and 0 < (size := tensor.nbytes) <= _SMALL and tensor.is_contiguous():
            # Making a NumPy view would take longer than the hash. This equals `_digest` of the one slab.
            sums[index].append(xxhash.xxh3_64_intdigest(ctypes.string_at(tensor.data_ptr(), size)))
        else:
            readable.append(index)
    for slab, digest in map_slabs(_digest, [tensors[index] for index in readable]):
        sums[readable[slab.number]].append(digest)
    return [(*kind, *parts) for kind, parts in zip(kinds, sums, strict=True)]


def _digest(slab: Slab) -> int:
    digest = xxhash.xxh3_64()
    for _, chunk in slab.chunks(cpu_size=slab.stop):
        raw = chunk.contiguous() if chunk.is_cpu else _fold(chunk).cpu()
        digest.update(raw.view(torch.uint8).numpy().data)
    return digest.intdigest()


def _fold(chunk: Tensor) -> Tensor:
    """Shrink a chunk a thousandfold on its device, by sums in which each position has its own odd weight."""
    words = as_integers(torch.view_as_real(chunk).flatten() if chunk.is_complex() else chunk).long()
    rows = torch.nn.functional.pad(words, (0, -len(words) % _ROW)).view(-1, _ROW)
    weights = torch.arange(1, 2 * _ROW, 2, device=chunk.device) * 0x1E3779B97F4A7C15
    return (rows * (weights ^ (weights >> 29) | 1)).sum(1)
