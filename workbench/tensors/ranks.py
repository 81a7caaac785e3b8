"""What every script on several processes needs. Each function does the obvious thing in a single one."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.tensors.casting import arithmetic_dtype
from workbench.tensors.devices import widest_float
from workbench.tensors.shards import whole


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def from_all_ranks(value: Any, group: Any = None) -> list[Any]:
    if not is_distributed():
        return [value]
    values = [value] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, value, group)
    return values


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the block, such as a download, and only then do the others. Every rank must enter it."""
    if not is_distributed():
        yield
    elif torch.distributed.get_rank() == 0:
        try:
            yield
        finally:
            torch.distributed.barrier()
    else:
        torch.distributed.barrier()
        yield


def average_over_ranks(value: Tensor | float) -> Tensor:
    """The mean over all ranks, as a new tensor with no gradient. Whole numbers become floats."""
    if not isinstance(value, Tensor | numbers.Real):
        raise WorkbenchError(f"average_over_ranks takes a tensor or a number, but got a {type(value).__name__}.")
    tensor = (
        whole(value.detach())
        if isinstance(value, Tensor)
        else torch.tensor(float(value), dtype=torch.float64, device="cpu")
    )
    dtype = tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else widest_float(tensor.device)
    if not is_distributed():
        return tensor.to(dtype, copy=True)
    # As "cpu:gloo,cuda:nccl". A group that was started with no backend named may serve the accelerator alone.
    served = [entry.partition(":")[0] for entry in torch.distributed.get_backend_config().split(",")]
    wide = arithmetic_dtype(dtype)  # a sum in float16 may overflow
    total = tensor.to(tensor.device if tensor.device.type in served else served[0], wide, copy=True).contiguous()
    torch.distributed.all_reduce(total)
    return (total / torch.distributed.get_world_size()).to(tensor.device, dtype)


def rank() -> int:
    return torch.distributed.get_rank() if is_distributed() else 0


def world_size() -> int:
    return torch.distributed.get_world_size() if is_distributed() else 1
