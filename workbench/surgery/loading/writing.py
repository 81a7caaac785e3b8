"""Carrying out a load's plan: the saved values go into the model, through the journal."""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.base.errors import quoted
from workbench.checkpoints.pruned_pairs import MaskedTensor
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.model.journal import Journal
from workbench.model.structure.tree import Tree
from workbench.surgery.loading.places import is_sparse_buffer
from workbench.surgery.loading.plan import FILLED, Transfer
from workbench.tensors.bitmask import BitMask


def write_steps(steps: list[Transfer], saved: Mapping[str, StoredTensor], tree: Tree, journal: Journal) -> list[str]:
    """Write the tensors, and return notes about what might surprise."""
    writes: dict[int, tuple[Transfer, StoredTensor]] = {}
    for step in steps:
        if step.status in FILLED and step.source is not None:
            writes.setdefault(id(tree.tensors[step.name].tensor), (step, saved[step.source]))
    # A source that shares memory with the model, such as its own state dict renamed, must be read before any write.
    dense = (slot.tensor for slot in tree.tensors.values() if slot.tensor.layout == torch.strided)
    own_memory = {(tensor.device, tensor.untyped_storage().data_ptr()) for tensor in dense}
    early = {
        key: in_memory(stored.values().clone()) for key, (_, stored) in writes.items() if stored.storage in own_memory
    }
    masked, kept_masks, broken, is_same = [], [], [], not journal.dry_run
    for key, (step, stored) in writes.items():
        tensor = tree.tensors[step.name].tensor
        brings_mask = isinstance(stored, MaskedTensor) and tree.tensors[step.name].is_parameter
        mask = journal.mask(tensor)
        masked += [step.name] * brings_mask
        kept_masks += [step.name] * (mask is not None and not brings_mask)
        if journal.dry_run:
            continue
        source = early.pop(key, stored)
        if is_sparse_buffer(tree.tensors[step.name]):
            values = _sparse_like(tensor, source.read(), step)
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
        is_same = is_same and not tensor.is_meta and not brings_mask and torch.equal(values.to(tensor), tensor)
        if tensor.is_meta:
            journal.assign(tensor, values.to(tensor.dtype, copy=True, memory_format=torch.contiguous_format))
        else:
            journal.write(tensor, values)
        broken += [step.name] * (tree.tensors[step.name].is_parameter and not _is_finite(tensor))
    empty = [name for name, slot in tree.tensors.items() if slot.tensor.is_meta and id(slot.tensor) not in writes]
    notes = {
        f"Pruned in the checkpoint, and now masked: {quoted(masked)}.": masked,
        f"The model's masks still hold on {quoted(kept_masks)}, so saved values under them are zeroed.": kept_masks,
        f"Still on the meta device, with no values: {quoted(empty)}.": empty,
        f"Now NaN or infinite, as saved or as too large for the model's dtype: {quoted(broken)}.": broken,
        "Nothing changed: the model already had these values.": is_same and writes,
    }
    return [note for note, applies in notes.items() if applies]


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
