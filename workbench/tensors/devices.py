"""What a device can compute in."""

import functools

import torch
from torch import Tensor


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return torch.float32
    return torch.float64


def float64_host(tensor: Tensor) -> Tensor:
    """The tensor, on the CPU if its own device has no float64."""
    return tensor if widest_float(tensor.device) == torch.float64 else tensor.cpu()


def as_float64(tensor: Tensor) -> Tensor:
    return float64_host(tensor).double()
