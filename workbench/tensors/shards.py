"""Tensors that are sharded over processes, as FSDP2 and tensor parallelism leave them.

The functions that sum or join are collective: every rank that holds a shard must call them, in the same order.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and there is no DTensor without it
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory. Any other tensor is its own shard."""
    sharded: Any = tensor
    return sharded._local_tensor.detach() if is_sharded(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All the shards, gathered. Any other tensor is whole already."""
    sharded: Any = tensor
    return sharded.full_tensor() if is_sharded(tensor) else tensor


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 leaves copies in place of some parameters. An edit would be lost.

    FSDP1 never puts the parameters back, so it is refused.
    """
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if kind is not None and torch.distributed.is_initialized():
        for module in [module for module in model.modules() if isinstance(module, kind)]:
            module.reshard()
        _refuse_flattened(model.parameters())


def refuse_flattened_step(optimizer: torch.optim.Optimizer, held: Iterable[tuple[Mapping[str, Any], str]]) -> None:
    """`held` are the places of masks or frozen rows: a module's dict of parameters, and a key.

    FSDP1 either leaves a flat view there, or takes the parameter out and notes the module on its own flat one.
    """
    places = ((own, own.get(key)) for own, key in held)
    if lost := {id(own if found is None else found) for own, found in places if found is None or _is_flattened(found)}:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if id(parameter) in lost or any(
                id(each._parameters) in lost for each in getattr(parameter, "_modules", ())
            ):
                _refuse_flattened([parameter])


def _is_flattened(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def _refuse_flattened(parameters: Iterable[Tensor]) -> None:
    if any(map(_is_flattened, parameters)):
        raise WorkbenchError(
            "FullyShardedDataParallel (FSDP1) has flattened this model's parameters, so edits, masks and frozen rows "
            "cannot reach them. Use fully_shard() in its place, or make every edit and call finalize() before wrapping."
        )


def _split_axes(tensor: Any) -> dict[int, int]:
    """The tensor's axis that each axis of the mesh splits. Along the mesh's other axes, ranks hold copies."""
    placements = enumerate(tensor.placements) if is_sharded(tensor) else ()
    return {number: placement.dim % tensor.ndim for number, placement in placements if hasattr(placement, "dim")}


def local_indices(tensor: Any) -> dict[int, Tensor]:
    """For each axis that is split, the indices of the whole tensor that this rank holds. It needs no communication."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    found, split = {}, _split_axes(tensor)
    for axis in sorted(set(split.values())):
        positions = torch.arange(tensor.shape[axis], device="cpu").view(
            [-1 if each == axis else 1 for each in range(tensor.ndim)]
        )
        placements = [each if split.get(n) == axis else Replicate() for n, each in enumerate(tensor.placements)]
        own = distribute_tensor(positions, tensor.device_mesh, placements, src_data_rank=None)
        found[axis] = own.to_local().flatten().cpu()
    return found


def local_part(values: Tensor, like: Tensor) -> Tensor:
    """The part of an ordinary tensor that lies where this rank's shard of `like` does. It may lack the last axes."""
    for axis, indices in local_indices(like).items() if is_sharded(like) else ():
        values = values.index_select(axis, indices.to(values.device)) if axis < values.ndim else values
    return values


def in_whole(part: Tensor, like: Tensor) -> Tensor:
    """The other way round, with zeros where other ranks' shards lie."""
    for axis, indices in local_indices(like).items() if is_sharded(like) else ():
        wider = part.new_zeros([like.shape[axis] if each == axis else size for each, size in enumerate(part.shape)])
        part = wider.index_copy_(axis, indices.to(part.device), part)
    return part


def sum_over_shards(rows: Tensor, tensors: Sequence[Any]) -> Tensor:
    """Each row, which is about this rank's shard of one tensor, summed over that tensor's shards."""
    by_layout: dict[tuple[Any, tuple[int, ...]], list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        if split := _split_axes(tensor):
            by_layout[tensor.device_mesh, tuple(split)].append(number)
    summed = rows.clone()
    for (mesh, axes), numbers in by_layout.items():
        part = rows[numbers].to(mesh.device_type)
        for axis in axes:
            torch.distributed.all_reduce(part, group=mesh.get_group(axis))
        summed[numbers] = part.to(rows.device)
    return summed
