"""Cutting a tensor down to chosen indices, and placing one in a larger."""

from collections.abc import Mapping

import torch
from torch import Tensor


def keep_indices(tensor: Tensor, kept: Mapping[int, Tensor]) -> Tensor:
    """A copy of the tensor with only these indices of these axes, in its memory format."""
    result = tensor.detach()
    for axis, indices in kept.items():
        result = result.index_select(axis, indices.to(tensor.device))
    if tensor.ndim == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        return result.contiguous(memory_format=torch.channels_last)
    return result if kept else result.clone()


def overlaid(larger: Tensor, smaller: Tensor) -> Tensor:
    """`larger`, with `smaller` written over its start."""
    larger[tuple(slice(size) for size in smaller.shape)] = smaller
    return larger
