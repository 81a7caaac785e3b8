"""What follows a change to a list of blocks: configs, sizes derived from them, and tensors with a part per block."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.base.errors import quoted
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.structure.reordering import Reordering
from workbench.model.structure.tree import Tree
from workbench.surgery.cut import checked_sizes, damaged, set_sizes
from workbench.surgery.edit import Data


def kept_slices(recorded: Any, shapes: Mapping[str, Sequence[int]]) -> dict[str, dict[int, Tensor]]:
    """The indices to take, by tensor and axis. Of `length` parts along `axis`, they are those listed in `sources`."""
    if not isinstance(recorded, dict) or not all(isinstance(entry, dict) for entry in recorded.values()):
        damaged("'slices' must be listed by tensor")
    kept = {}
    for name, entry in recorded.items():
        shape, axis, length, sources = shapes.get(name, ()), *(entry.get(key) for key in ("axis", "length", "sources"))
        divides = type(axis) is type(length) is int and 0 <= axis < len(shape) and length > 0 == shape[axis] % length
        if not (divides and isinstance(sources, list) and all(type(s) is int and 0 <= s < length for s in sources)):
            damaged(f"the slices of {name!r} do not fit its shape")
        kept[name] = {axis: torch.arange(shape[axis], device="cpu").view(length, -1)[sources].flatten()}
    return kept


def follow_depth(reorderings: Sequence[Reordering], tree: Tree, journal: Journal, result: Data) -> None:
    """Bring the configs up to date, and record that in `result`."""
    update = configs.plan_depth(reorderings, tree)
    _take_slices(update.slices, tree, journal)
    set_sizes(update.sizes, tree, journal)
    configs.set_values(update.values, tree, journal)
    result["config"] = update.values
    for path, sizes in update.sizes.items():
        result.setdefault("sizes", {}).setdefault(path, {}).update(sizes)
    if update.slices:
        result["slices"] = update.slices


def replay_depth(result: Data, tree: Tree, journal: Journal) -> None:
    _take_slices(result.get("slices", {}), tree, journal)
    set_sizes(checked_sizes(result.get("sizes", {})), tree, journal)
    configs.replay(result, tree, journal)


def unchecked_slices(action: str, names: list[str], result: Data) -> str:
    return (
        f"Cannot {action} {quoted(names)} without example inputs: each block has a part of {quoted(result['slices'])}, "
        "and only a run can confirm which. Use Workbench(model, inputs) or wb.set_inputs()."
    )


def _take_slices(recorded: Any, tree: Tree, journal: Journal) -> None:
    shapes = {name: slot.tensor.shape for name, slot in tree.tensors.items()} if recorded else {}
    for name, kept in kept_slices(recorded, shapes).items():
        journal.keep(tree.tensors[name].tensor, kept)
