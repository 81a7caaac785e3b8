"""A list of blocks that loses, repeats or swaps members, and the attributes that tell a block its position."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.model.structure.size_attributes import Sizes, is_size, own_sizes
from workbench.model.structure.tree import Layer

LISTS = (nn.Sequential, nn.ModuleList)
ABOUT_DEPTH = re.compile(r"layer|block|depth|first_k|_idxs$|_indices$|_indexes$", re.I)
COUNTS_BLOCKS = re.compile(r"(layers?|blocks?|depth)$", re.I)
LAYER_INDEX = re.compile(r"(layer|block)_?(idx|id|index|num|number|no)$", re.I)
_MAYBE_LAYER_INDEX = re.compile(r"^(idx|index|depth)$", re.I)


@dataclass(eq=False)
class Reordering:
    container: Layer  # from the tree before the edit
    sources: list[int]  # for each block after the edit, the position that it or its original had

    @property
    def length(self) -> int:
        """Before the edit."""
        return len(self.container.children)

    @property
    def owner(self) -> Layer:
        """The nearest layer with code of its own, which is what runs the blocks."""
        layer = self.container
        while layer.parent and type(layer.module) in (*LISTS, nn.ModuleDict):
            layer = layer.parent
        return layer

    def count_before(self, position: int) -> int:
        """How many blocks now come from those before an old position."""
        return sum(source < position for source in self.sources)

    def has_entry_per_block(self, value: object) -> bool:
        return isinstance(value, list | tuple) and not hasattr(value, "_fields") and len(value) == self.length

    def reordered(self, values: Sequence[Any]) -> Any:
        """A list or tuple with an entry for each block, after the edit."""
        return (tuple if isinstance(values, tuple) else list)(values[source] for source in self.sources)

    def stage_depths(self, depths: Sequence[Any]) -> Any:
        """A list or tuple of the depths of all stages, after the edit of this one."""
        stages = [int(part) for part in self.container.path.split(".") if part.isdecimal()]
        return (tuple if isinstance(depths, tuple) else list)(
            len(self.sources) if stage in stages and depth == self.length else depth
            for stage, depth in enumerate(depths)
        )

    def counts(self, holder: object) -> dict[str, int]:
        """New values for attributes such as `num_layers`."""
        return {
            name: len(self.sources)
            for name, value in vars(holder).items()
            if type(value) is int and value == self.length and COUNTS_BLOCKS.search(name) and name[0] != "_"
        }

    def lists(self, holder: object, *, named: bool = True) -> dict[str, Any]:
        """New values for lists with an entry for each block or stage: those named after blocks, or else the others."""
        found, is_a_stage = {}, self.container.parent is not self.owner
        for name, value in vars(holder).items():
            if name[0] == "_" or bool(ABOUT_DEPTH.search(name)) != named or type(value) not in (list, tuple):
                continue
            if named and is_a_stage and is_size(value) and self.stage_depths(value) != value:
                found[name] = self.stage_depths(value)
            elif self.has_entry_per_block(value):
                found[name] = self.reordered(value)
        return found

    def renumbered(self, blocks: Sequence[nn.Module]) -> dict[nn.Module, Sizes]:
        """New values for attributes such as `layer_idx`, given the blocks in their new order."""
        offsets, found = index_offsets(self.container), defaultdict[nn.Module, Sizes](dict)
        for position, block in enumerate(blocks):
            for module in block.modules():
                for name, value in layer_indices(module).items():
                    if name in offsets and value != position + offsets[name]:
                        found[module][name] = position + offsets[name]
        return found


def layer_indices(module: nn.Module) -> dict[str, int]:
    """The attributes that, by their names, may hold the position of a block in its list and in the KV cache."""
    return {
        name: value
        for name, value in own_sizes(module).items()
        if isinstance(value, int) and name[0] != "_" and (LAYER_INDEX.search(name) or _MAYBE_LAYER_INDEX.search(name))
    }


def index_offsets(container: Layer) -> dict[str, int]:
    """For each such attribute that does count the blocks of this list, its value in the first block."""
    offsets, positions = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for position, block in enumerate(container.children):
        for layer in block.walk():
            for name, value in layer_indices(layer.module).items():
                offsets[name].add(value - position)
                positions[name].add(position)
    return {
        name: min(found)
        for name, found in offsets.items()
        if len(found) == 1 and (LAYER_INDEX.search(name) or len(positions[name]) > 1)
    }
