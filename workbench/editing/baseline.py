"""Knowing which tensors are as the workbench first saw them, so that a save can leave those out."""

from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench.errors import WorkbenchError, quoted
from workbench.surgery import kinds
from workbench.surgery.held_rows import frozen_rows
from workbench.surgery.journal.changes import Change, TensorChange
from workbench.surgery.rebuilding.growing import Grow
from workbench.surgery.tree import Slot, Tree
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import has_values

BUDGET = 1 << 30  # bytes that are read whole when a workbench is made. Of larger tensors, only some rows are.
_SAMPLED_ROWS = 8


class _Mark(NamedTuple):
    rows: int
    stride: int  # between the rows that were read
    device: torch.device
    checksum: Hashable


class Baseline:
    """Checksums by module and key, so that they follow layers that are renumbered. An attachment of the subject."""

    def __init__(self) -> None:
        self._marks: Any = WeakIdKeyDictionary()

    def take(self, tree: Tree) -> None:
        slots = sorted(
            (slots[0] for slots in tree.aliases.values() if has_values(slots[0].tensor)),
            key=lambda slot: slot.tensor.nbytes,
        )
        tensors, strides, read = [torch.atleast_1d(slot.tensor.detach()) for slot in slots], [], 0
        for slot, tensor in zip(slots, tensors, strict=True):
            read += tensor.nbytes
            # Training may move only a few rows of an embedding, and a sample would miss them.
            strides.append(
                1 if read <= BUDGET or kinds.is_embedding(slot.module) else max(len(tensor) // _SAMPLED_ROWS, 1)
            )
        sums = checksums([tensor[::stride].contiguous() for tensor, stride in zip(tensors, strides, strict=True)])
        for slot, tensor, stride, checksum in zip(slots, tensors, strides, sums, strict=True):
            for each in tree.aliases[id(slot.tensor)]:
                self._marks.setdefault(each.module, {})[each.key] = _Mark(len(tensor), stride, tensor.device, checksum)

    def inherit(self, other: "Baseline", copies: Mapping[int, Any]) -> None:
        """Become the baseline of a model made from copies of another's layers."""
        self._marks.clear()
        self._marks.update(
            {copies[id(module)]: marks for module, marks in other._marks.items() if id(module) in copies}
        )

    def unchanged_rows(self, tree: Tree, changes: Iterable[Change]) -> dict[str, int]:
        """By name, how many of a tensor's first rows are as they were: all, or those from before it grew."""
        places = (each._place for each in changes if isinstance(each, TensorChange) and not isinstance(each, Grow))
        edited = {id(tensors.get(key)) for tensors, key in places}
        found = {}
        for slot, *_ in tree.aliases.values():
            mark: _Mark | None = self._marks.get(slot.module, {}).get(slot.key)
            if mark is None or not has_values(slot.tensor):
                continue
            if mark.stride > 1 and (id(slot.tensor) in edited or _may_train(slot, mark.rows, tree)):
                continue  # a sample cannot show that nothing changed
            head = torch.atleast_1d(slot.tensor.detach())[: mark.rows]
            if len(head) == mark.rows and checksums([head[:: mark.stride].contiguous().to(mark.device)]) == [
                mark.checksum
            ]:
                found[slot.name] = mark.rows
        return found


def _may_train(slot: Slot, rows: int, tree: Tree) -> bool:
    frozen = frozen_rows(tree, slot.tensor)
    return slot.tensor.requires_grad and (frozen is None or not frozen[:rows].all())


def leave_out(tensors: dict[str, Tensor], unchanged: Mapping[str, int]) -> dict[str, list[Any]]:
    """Take the unchanged rows out of `tensors`. Returns their count and digest by name, for the file to hold."""
    base = {}
    for name in [name for name in tensors if name in unchanged]:
        whole, rows = torch.atleast_1d(tensors.pop(name).detach()), unchanged[name]
        base[name] = [rows, _digest(whole[:rows])]
        if len(whole) > rows:
            tensors[name] = whole[rows:]
    return base


def fill_in(tensors: dict[str, Tensor], base: Mapping[str, Any], tree: Tree, source: Path) -> list[str]:
    """Complete `tensors` from the model, if it holds what was left out. Returns the names that it holds whole."""
    heads = {
        name: torch.atleast_1d(tree.tensors[name].tensor.detach())[: base[name][0]]
        for name in base
        if name in tree.tensors
    }
    if other := [
        name
        for name in base
        if name not in heads or not has_values(heads[name]) or _digest(heads[name]) != base[name][1]
    ]:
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
