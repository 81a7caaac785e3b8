"""Leaving out of a save what the pretrained model has, and taking it from that model again."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.formats.paths import MODEL_FILES
from workbench.checkpoints.key_conversions import in_module_layout
from workbench.checkpoints.reader import read_checkpoint, weights_of
from workbench.checkpoints.sharded.writer import KIND
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.integrations.origins import pretrained_origins
from workbench.model.structure.tree import Tree, is_within
from workbench.saving.destination import CHANGES
from workbench.surgery.baseline import in_rows
from workbench.tensors.chunks import has_values

_PROBE = 1024  # values that are compared to recognize a tensor


def leave_out(tensors: dict[str, Tensor], unchanged: Mapping[str, int]) -> dict[str, list[Any]]:
    """Take the unchanged rows out of `tensors`. Returns their count and digest by name, for the manifest."""
    base = {}
    for name in [name for name in tensors if name in unchanged]:
        whole, rows = in_rows(tensors.pop(name).detach()), unchanged[name]
        base[name] = [rows, _digest(whole[:rows])]
        if len(whole) > rows:
            tensors[name] = whole[rows:]
    return base


def fill_in(tensors: dict[str, StoredTensor], base: Mapping[str, Any], tree: Tree, source: Path) -> list[str]:
    """Complete `tensors` from the model, if it holds what was left out. Returns the names that it holds whole."""
    present = {name: slot.tensor for name, slot in tree.tensors.items() if name in base and has_values(slot.tensor)}
    heads = {name: in_rows(tensor.detach())[: base[name][0]] for name, tensor in present.items()}
    if other := [name for name in base if name not in heads or _digest(heads[name]) != base[name][1]]:
        raise WorkbenchError(
            f"'{source}' holds only what changed, and this model is not the one that it started from: they differ in "
            f"{quoted(other)}. Pass it with the same pretrained weights and dtype. Nothing was changed."
        )
    whole = [name for name in base if name not in tensors and len(heads[name]) == len(in_rows(present[name]))]
    for name in base:
        added = [tensors[name].read()] if name in tensors else []
        tensors[name] = in_memory(present[name] if name in whole else torch.cat([heads[name].cpu(), *added]))
    return whole


def not_pretrained(left_out: Mapping[str, Tensor], tree: Tree) -> list[str]:
    """Those that another `from_pretrained` would not give: it drew them at random, or they have been trained since.

    They are sought in its files by their values, since edits and wrappers change names.
    """
    origins = list(pretrained_origins(tree))
    sought = {
        name: (tuple(tensor.shape), tensor.dtype, _digest(tensor))
        for name, tensor in left_out.items()
        if tensor.is_floating_point() and tensor.itemsize > 1  # a model may be quantized as it is loaded
        if any(is_within(name, layer.path) for layer, _ in origins)
    }
    lacking = set(sought.values())
    for path, layer in {path: layer for layer, path in reversed(origins)}.items():
        with suppress(WorkbenchError):  # nothing can be rebuilt from a file that cannot be read
            for stored in in_module_layout(Tree(layer.module), weights_of(read_checkpoint(path))).tensors.values():
                shape = stored.shape or (1,)
                for dtype in {dtype for wanted, dtype, _ in lacking if wanted == shape and not stored.problem}:
                    lacking.discard((shape, dtype, _digest(stored.values().to(dtype))))
    return [name for name, mark in sought.items() if mark in lacking]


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


def _digest(tensor: Tensor) -> str:
    """Of the values alone, whatever the device and the memory format."""
    return xxhash.xxh3_64_hexdigest(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
