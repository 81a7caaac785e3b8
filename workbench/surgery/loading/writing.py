"""Carrying out a load's plan: the saved values go into the model, through the journal."""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.companions.reparametrized import MaskedTensor
from workbench.checkpoints.stored import CHUNK, StoredTensor, dtype_name, in_memory
from workbench.model.journal import Journal
from workbench.model.structure.tree import Tree
from workbench.surgery.loading.places import is_sparse_buffer
from workbench.surgery.loading.plan import FILLED, Transfer
from workbench.tensors.bitmask import BitMask
from workbench.tensors.casting import can_hold
from workbench.tensors.deferred import deferred_of


def write_steps(steps: list[Transfer], saved: Mapping[str, StoredTensor], tree: Tree, journal: Journal) -> list[str]:
    """Write the tensors, and return notes about what might surprise."""
    writes: dict[int, tuple[Transfer, StoredTensor]] = {}
    for step in steps:
        if step.status in FILLED and step.stored is not None:
            writes.setdefault(id(tree.tensors[step.name].tensor), (step, step.stored))
    # A source that shares memory with the model, such as its own state dict renamed, must be read before any write.
    dense = (slot.tensor for slot in tree.tensors.values() if slot.tensor.layout == torch.strided)
    own_memory = {(tensor.device, tensor.untyped_storage().data_ptr()) for tensor in dense}
    early = {
        key: in_memory(stored.values().clone())
        for key, (step, stored) in writes.items()
        if not own_memory.isdisjoint(saved[source].storage for source in step.sources)
    }
    masked, broken, is_same = [], [], not journal.dry_run
    for key, (step, stored) in writes.items():
        tensor = tree.tensors[step.name].tensor
        brings_mask = isinstance(stored, MaskedTensor) and tree.tensors[step.name].is_parameter
        mask = journal.mask(tensor)
        masked += [step.name] * brings_mask
        if journal.dry_run:
            continue
        source = early.pop(key, stored)
        if is_sparse_buffer(tree.tensors[step.name]):
            values = _sparse_like(tensor, source.read(), step)
            _require_range(step, values.to_sparse().coalesce().values(), tensor.dtype)
            is_same = is_same and not tensor.is_meta and _same_entries(values.to(tensor.device, tensor.dtype), tensor)
            journal.replace_buffer(tensor, values)
            continue
        values = source.values()
        values = step.convert(values.cpu(), tensor) if step.convert else values
        if brings_mask and isinstance(stored, MaskedTensor):
            kept = stored.mask.values().cpu().float()
            mask = BitMask.from_dense((step.convert(kept, torch.ones_like(tensor)) if step.convert else kept) == 0)
            journal.set_mask(tensor, mask)
        if mask is not None:
            values = torch.where(mask.dense(values.device), values.new_zeros(()), values)
        _require_range(step, values, tensor.dtype)
        is_same = is_same and not tensor.is_meta and not brings_mask and torch.equal(values.to(tensor), tensor)
        if tensor.is_meta:
            journal.assign(tensor, values.to(tensor.dtype, copy=True, memory_format=torch.contiguous_format))
        else:
            journal.write(tensor, values)
        broken += [step.name] * (tree.tensors[step.name].is_parameter and not _is_finite(tensor))
    empty = [name for name, slot in tree.tensors.items() if slot.tensor.is_meta and id(slot.tensor) not in writes]
    empty = [name for name in empty if not deferred_of(tree.tensors[name].tensor)]
    notes = {
        f"Pruned in the checkpoint, and now masked: {quoted(masked)}.": masked,
        f"Still on the meta device, with no values: {quoted(empty)}.": empty,
        f"NaN or infinite in the checkpoint, and now in the model: {quoted(broken)}.": broken,
        "Nothing changed: the model already had these values.": is_same and writes,
    }
    return [note for note, applies in notes.items() if applies]


def _require_range(step: Transfer, values: Tensor, dtype: torch.dtype) -> None:
    if values.dtype != dtype and not all(can_hold(dtype, chunk.cpu()) for chunk in values.reshape(-1).split(CHUNK)):
        raise WorkbenchError(
            f"{quoted(step.sources)} has values that the model's {dtype_name(dtype)} cannot hold, so nothing was "
            f"loaded. Give {step.name!r} a dtype with a wider range, or leave it out with drop=."
        )


def _sparse_like(buffer: Tensor, saved: Tensor, step: Transfer) -> Tensor:
    """What was saved in the buffer's layout is never made dense, since that may not fit in memory."""
    if saved.layout == buffer.layout and not saved.is_meta and not step.convert:
        return saved.clone()
    dense = in_memory(saved).values()
    dense = step.convert(dense.cpu(), buffer) if step.convert else dense
    block = None
    if buffer.layout in (torch.sparse_bsr, torch.sparse_bsc):
        block = buffer.values().shape[-buffer.dense_dim() - 2 :][:2]
    return dense.to_sparse(layout=buffer.layout, blocksize=block, dense_dim=buffer.dense_dim())


def _same_entries(left: Tensor, right: Tensor) -> bool:
    left, right = (each.to_sparse().coalesce() for each in (left, right))
    return torch.equal(left.indices(), right.indices()) and torch.equal(left.values(), right.values())


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel() or tensor.itemsize == 1:
        return True
    return all(end.isfinite() for end in tensor.detach().aminmax())
