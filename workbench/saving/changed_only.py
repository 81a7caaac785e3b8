"""Leaving out of a save what the pretrained model has, and taking it from that model again."""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.formats.paths import MODEL_FILES
from workbench.checkpoints.reader import read_checkpoint, weights_of
from workbench.checkpoints.sharded.writer import KIND
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.structure.tree import Tree
from workbench.saving.destination import CHANGES
from workbench.surgery.baseline import Baseline, in_rows
from workbench.surgery.original_files import digest_of
from workbench.tensors.chunks import has_values
from workbench.training.optimizers import live_optimizers

_PROBE = 1024  # values that are compared to recognize a tensor


def leave_out(tensors: dict[str, Tensor], unchanged: Mapping[str, int]) -> dict[str, list[Any]]:
    """Take the unchanged rows out of `tensors`. Returns their count and digest by name, for the manifest."""
    base = {}
    for name in [name for name in tensors if name in unchanged]:
        whole, rows = in_rows(tensors.pop(name).detach()), unchanged[name]
        base[name] = [rows, digest_of(whole[:rows])]
        if len(whole) > rows:
            tensors[name] = whole[rows:]
    return base


def fill_in(tensors: dict[str, StoredTensor], base: Mapping[str, Any], tree: Tree, source: Path) -> list[str]:
    """Complete `tensors` from the model, if it holds what was left out. Returns the names that it holds whole."""
    present = {name: slot.tensor for name, slot in tree.tensors.items() if name in base and has_values(slot.tensor)}
    heads = {name: in_rows(tensor.detach())[: base[name][0]] for name, tensor in present.items()}
    if other := [name for name in base if name not in heads or digest_of(heads[name]) != base[name][1]]:
        raise WorkbenchError(
            f"'{source}' holds only what changed, and this model is not the one that it started from: they differ in "
            f"{quoted(other)}. Pass it with the same pretrained weights and dtype. Nothing was changed."
        )
    whole = [name for name in base if name not in tensors and len(heads[name]) == len(in_rows(present[name]))]
    for name in base:
        added = [tensors[name].read()] if name in tensors else []
        tensors[name] = in_memory(present[name] if name in whole else torch.cat([heads[name].cpu(), *added]))
    return whole


def unchanged_rows(baseline: Baseline, tree: Tree, *, may_move: bool) -> dict[str, int]:
    """The baseline's, less what trained before it was taken: a fused optimizer shows that only in its own state."""
    rows = baseline.unchanged_rows(tree, may_move=may_move)

    def stepped() -> list[str]:
        known = {id(each) for optimizer in live_optimizers(tree) for each, state in optimizer.state.items() if state}
        found = {name: each for name, each in tree.parameters.items() if name in rows and id(each) in known}
        return [name for name, each in found.items() if FROZEN_ROWS.of(tree, each) is None]

    if stepped():
        gc.collect()  # the optimizer of a trial may not have been freed yet
        if trained := set(stepped()):
            return {name: count for name, count in rows.items() if name in tree.parameters and name not in trained}
    return rows


def files_holding(left_out: Mapping[str, Tensor], folder: Path) -> list[Path]:
    """The folder's weights, if they have any of these values. The model need not know that it came from them."""
    probes: dict[tuple[int, ...], Tensor] = {}
    for tensor in left_out.values():
        if tensor.shape not in probes and len(start := _start(in_memory(tensor))) and (start != start[0]).any():
            probes[tuple(tensor.shape)] = start
    found = []
    for path in (folder / name for name in MODEL_FILES if (folder / name).is_file()):
        try:
            checkpoint = read_checkpoint(path)
            alike = [(each, probes[each.shape]) for each in weights_of(checkpoint).values() if each.shape in probes]
            if checkpoint.metadata.get(KIND) != CHANGES and any(_starts_with(*pair) for pair in alike):
                found += checkpoint.files
        except WorkbenchError:
            continue  # nothing can be rebuilt from a file that cannot be read
    return found


def _start(tensor: StoredTensor) -> Tensor:
    return next(tensor.chunks(), torch.empty(0, device="cpu"))[:_PROBE].clone()


def _starts_with(tensor: StoredTensor, values: Tensor) -> bool:
    return bool((_start(tensor).to(values.dtype) == values).all())
