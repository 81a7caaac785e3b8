"""What every script on several processes needs. Each function does the obvious thing in a single one."""

import hashlib
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from workbench.errors import WorkbenchError, quoted
from workbench.surgery.masks import masks_by_name
from workbench.surgery.tree import Tree
from workbench.tensors.shards import is_sharded, reshard, whole


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def from_all_ranks(value: Any, group: Any = None) -> list[Any]:
    if not is_distributed():
        return [value]
    values = [value] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, value, group)
    return values


def wrap_ddp(model: nn.Module, **options: Any) -> nn.Module:
    """The model in DistributedDataParallel, or the model itself in a single process or if nothing in it trains.

    DDP looks for unused parameters if something is frozen. `options` go to DDP, and win over what is chosen here.
    """
    tree = Tree(model)
    trainable = [parameter.requires_grad for parameter in tree.parameters.values()]
    if not is_distributed() or isinstance(model, nn.parallel.DistributedDataParallel):
        return model
    reshard(model)
    if any(map(is_sharded, tree.parameters.values())):
        raise WorkbenchError("This model is sharded, and FSDP2 already averages its gradients. Leave out wrap_ddp.")
    _require_same_edits(tree, options.get("process_group"))
    if not any(trainable):
        return model
    devices = {parameter.device for parameter in tree.parameters.values()}
    chosen: dict[str, Any] = {
        "device_ids": list(devices) if len(devices) == 1 and next(iter(devices)).type != "cpu" else None,
        "find_unused_parameters": not all(trainable),
    }
    return nn.parallel.DistributedDataParallel(model, **chosen | options)


def _require_same_edits(tree: Tree, group: Any) -> None:
    """DDP copies rank 0's weights to all ranks but not its masks, and unequal masks would let the copies drift."""
    digests = {name: hashlib.sha256(mask.bits.numpy().data).digest() for name, mask in masks_by_name(tree).items()}
    own = {name: (tuple(p.shape), p.requires_grad, digests.get(name)) for name, p in tree.parameters.items()}
    ranks = from_all_ranks(own, group)
    names = dict.fromkeys(name for each in ranks for name in each)
    if differing := [name for name in names if any(each.get(name) != ranks[0].get(name) for each in ranks)]:
        raise WorkbenchError(
            f"The ranks differ in the masks, shapes or freezing of {quoted(differing)}. Give every rank the same "
            "weights and the same edits, with the same seeds."
        )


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
    tensor = whole(value.detach()) if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float64)
    dtype = tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else torch.float64
    if not is_distributed():
        return tensor.to(dtype, copy=True)
    # As "cpu:gloo,cuda:nccl". A group that was started with no backend named may serve the accelerator alone.
    served = [entry.partition(":")[0] for entry in torch.distributed.get_backend_config().split(",")]
    wide = torch.promote_types(dtype, torch.float32)  # a sum in float16 may overflow
    total = tensor.to(tensor.device if tensor.device.type in served else served[0], wide, copy=True).contiguous()
    torch.distributed.all_reduce(total)
    return (total / torch.distributed.get_world_size()).to(tensor.device, dtype)
