"""Cutting a tensor down to chosen indices, and placing one in a larger."""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.tensors.chunks import CPU_CHUNK, as_integers, has_values


def index_select(tensor: Tensor, axis: int, indices: Tensor) -> Tensor:
    """On the CPU, PyTorch picks the columns of a half-precision matrix five times slower than NumPy."""
    is_large = type(tensor) is Tensor and has_values(tensor) and tensor.is_cpu and tensor.numel() >= CPU_CHUNK
    is_slow = is_large and tensor.itemsize == tensor.ndim == 2 and axis == 1 and not tensor.requires_grad
    if not (is_slow and len(indices) and 0 <= indices.min() <= indices.max() < tensor.shape[1]):
        return tensor.index_select(axis, indices.to(tensor.device))
    result = tensor.new_empty(len(tensor), len(indices))
    as_integers(tensor).numpy().take(indices.cpu().numpy(), 1, as_integers(result).numpy(), mode="wrap")
    return result


def keep_indices(tensor: Tensor, kept: Mapping[int, Tensor]) -> Tensor:
    """A copy of the tensor with only these indices of these axes, in its memory format."""
    result = tensor.detach()
    for axis, indices in kept.items():
        result = index_select(result, axis, indices)
    if tensor.ndim == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        return result.contiguous(memory_format=torch.channels_last)
    return result if kept else result.clone()


def overlaid(larger: Tensor, smaller: Tensor) -> Tensor:
    """`larger`, with `smaller` written over its start."""
    larger[tuple(slice(size) for size in smaller.shape)] = smaller
    return larger
