"""The weights that a histogram or a set of sparsity bars is about."""

import functools
from collections.abc import Sequence

from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Slot
from workbench.surgery.pruning.weights import prunable_slots
from workbench.tensors.statistics import Statistics
from workbench.views.outline import Outline

_MOST_SINGLE, _POOLS = 300, 100  # the browser redraws each bar as the slider moves


class WeightSet:
    def __init__(self, slots: Sequence[Slot], outline: Outline) -> None:
        self.slots = slots
        known = outline.statistics(slot.tensor for slot in slots)
        self.counts = [known[id(slot.tensor)] for slot in slots]

    @staticmethod
    def to_look_at(selection: Selection, outline: Outline) -> "WeightSet":
        """The weight matrices, or else the other parameters, or else the buffers."""
        others = [selection._tree.tensors[name] for name in selection.parameters]
        return WeightSet(prunable_slots(selection) or others or selection._slots(), outline)

    @functools.cached_property
    def total(self) -> Statistics:
        return Statistics.total(self.counts)

    @property
    def pool_size(self) -> int:
        return 1 if len(self.slots) <= _MOST_SINGLE else -(-len(self.slots) // _POOLS)

    def pools(self) -> dict[str, Statistics]:
        """The counts of each tensor by a short name. Of very many tensors, neighbors are taken together."""
        step, pools = self.pool_size, {}
        for start in range(0, len(self.slots), step):
            names = [slot.name.removesuffix(".weight") for slot in self.slots[start : start + step]]
            label = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
            pools[label] = Statistics.total(self.counts[start : start + step])
        return pools
