"""Knowing which tensors are as the workbench first saw them, so that a save can leave those out."""

import weakref
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.model.structure.heads import find_heads
from workbench.model.structure.tree import Tree
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import element_count, has_values

# Of a model with very many tensors, the small ones are always saved, so that making a workbench stays quick.
_MANY, _LEAST_OF_MANY = 5000, 1 << 14
_SMALL_HEAD = 1 << 20  # values


class _Mark(NamedTuple):
    owner: weakref.ref[nn.Module]  # since another module may get its id later
    rows: int
    device: torch.device  # a checksum is made in another way on each kind of device
    checksum: Hashable


class Baseline:
    """Checksums by module and key, so that they follow layers that are renumbered. An attachment of the context."""

    def __init__(self) -> None:
        self._marks: dict[tuple[int, str], _Mark] = {}

    def take(self, model: nn.Module) -> None:
        """It cannot wait until a save asks for it: nothing tells of training, or of a write by hand, beforehand."""
        places = [
            (module, key, tensor)
            for module in model.modules()
            for own in (module._parameters, module._buffers)
            for key, tensor in own.items()
            if tensor is not None
        ]
        least = _LEAST_OF_MANY if len(places) > _MANY else 0
        tensors = {id(t): _in_rows(t) for _, _, t in places if element_count(t) >= least and has_values(t)}
        dense = {key: tensor for key, tensor in tensors.items() if tensor.is_contiguous()}
        sums = dict(zip(dense, checksums(list(dense.values())), strict=True))
        # One copy at a time, or a channels-last model would need its size again.
        sums |= {key: checksums([tensor.contiguous()])[0] for key, tensor in tensors.items() if key not in dense}
        self._marks = {
            (id(module), key): _Mark(weakref.ref(module), len(tensors[id(tensor)]), tensor.device, sums[id(tensor)])
            for module, key, tensor in places
            if id(tensor) in sums
        }

    def inherit(self, other: "Baseline", copies: Mapping[int, Any]) -> None:
        """Become the baseline of a model made from copies of another's layers."""
        self._marks = {
            (id(copies[owner]), key): mark._replace(owner=weakref.ref(copies[owner]))
            for (owner, key), mark in other._marks.items()
            if owner in copies and mark.owner() is not None
        }

    def unchanged_rows(self, tree: Tree) -> dict[str, int]:
        """By name, how many of a tensor's first rows are as they were: all, or those from before it grew."""
        found = {}
        # A model is often built with a fresh head on pretrained weights, and the next one would draw another.
        heads = [slot.tensor for head in find_heads(tree) for slot in head.parameters()]
        kept = {id(each) for each in heads if len(tree.aliases[id(each)]) == 1 and element_count(each) <= _SMALL_HEAD}
        for slot, *_ in (slots for identity, slots in tree.aliases.items() if identity not in kept):
            mark = self._marks.get((id(slot.module), slot.key))
            if mark is not None and mark.owner() is slot.module and has_values(slot.tensor):
                head = _in_rows(slot.tensor)[: mark.rows]
                if checksums([head.to(mark.device).contiguous()]) == [mark.checksum]:
                    found[slot.name] = mark.rows
        return found


def _in_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim else tensor.reshape(1)


def leave_out(tensors: dict[str, Tensor], unchanged: Mapping[str, int]) -> dict[str, list[Any]]:
    """Take the unchanged rows out of `tensors`. Returns their count and digest by name, for the file to hold."""
    base = {}
    for name in [name for name in tensors if name in unchanged]:
        whole, rows = _in_rows(tensors.pop(name).detach()), unchanged[name]
        base[name] = [rows, _digest(whole[:rows])]
        if len(whole) > rows:
            tensors[name] = whole[rows:]
    return base


def fill_in(tensors: dict[str, Tensor], base: Mapping[str, Any], tree: Tree, source: Path) -> list[str]:
    """Complete `tensors` from the model, if it holds what was left out. Returns the names that it holds whole."""
    present = {name: slot.tensor for name, slot in tree.tensors.items() if name in base and has_values(slot.tensor)}
    heads = {name: _in_rows(tensor.detach())[: base[name][0]] for name, tensor in present.items()}
    if other := [name for name in base if name not in heads or _digest(heads[name]) != base[name][1]]:
        raise WorkbenchError(
            f"'{source}' holds only what changed, and this model is not the one that it started from: they differ in "
            f"{quoted(other)}. Pass it with the same pretrained weights and dtype. Nothing was changed."
        )
    whole = [name for name in base if name not in tensors]
    for name in base:
        tensors[name] = tree.tensors[name].tensor if name in whole else torch.cat([heads[name].cpu(), tensors[name]])
    return whole


def _digest(tensor: Tensor) -> str:
    """Of the values alone, whatever the device and the memory format."""
    return xxhash.xxh3_64_hexdigest(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
