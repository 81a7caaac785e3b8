"""The Weights tab."""

from collections.abc import Iterator

import traitlets
from torch import Tensor

from workbench.base.errors import quoted
from workbench.base.formatting import counted, percent, short_number
from workbench.checkpoints.stored import StoredTensor
from workbench.model.state.masks import MASKS
from workbench.tensors.chunks import has_values
from workbench.tensors.deferred import deferred_of, values_of
from workbench.tensors.statistics import Statistics
from workbench.views.weight_set import WeightSet
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.picturing import PicturingPanel


class WeightsPanel(PicturingPanel):
    """A histogram of the picked weights, sparsity for each tensor, and a heat map of `tensor`.

    With `close_up`, the map opens at one corner, weight by weight.
    """

    title = "Weights"
    tab_group = "Look"
    position = 10
    close_up = traitlets.Bool(False).tag(sync=True)

    def draw(self) -> Iterator[Block | None]:
        weights = WeightSet.to_look_at(self.selection, self.outline)
        total = weights.total
        yield self.heading(counted(len(weights.slots), "tensor"))
        if not total.size:
            why = "These weights have no values to show." if weights.slots else "There are no weights here."
            yield blocks.text(why, "muted")
            return
        masks = (MASKS.of(self.outline.tree, slot.tensor) for slot in weights.slots)
        masked = sum(mask.count() for mask in masks if mask)
        figures = {"weights": short_number(total.size), "zero": percent(total.sparsity)}
        yield blocks.facts({**figures, "held by masks": percent(masked / total.size)})
        is_one = len(weights.slots) == 1
        yield self._heat_map(weights) if is_one else None
        yield _distribution(total)
        yield _not_finite(weights)
        if not is_one and not total.estimated:  # a picture would read a whole tensor from its file
            yield self._heat_map(weights)
        pools = weights.pools()
        yield blocks.bars(list(pools), [pool.sparsity for pool in pools.values()], label="Zeros")

    def _heat_map(self, weights: WeightSet) -> Block | None:
        tensors = {slot.name: slot.tensor for slot in (*weights.slots, *self.selection._slots())}
        names = [name for name, each in tensors.items() if (has_values(each) or deferred_of(each)) and each.numel()]
        names = list(dict.fromkeys(_broken(weights) + names))
        return self.picture(names, lambda name: _stored(tensors[name]), close_up=self.close_up)


def _stored(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tuple(tensor.shape), tensor.dtype, lambda: values_of(tensor).detach())


def _distribution(counts: Statistics) -> Block:
    heights, edges = counts.histogram()
    return blocks.histogram(
        heights.round(1),
        edges[0],
        edges[-1],
        label="Values that are not zero" + ", from a sample of the checkpoint" * counts.estimated,
    )


def _broken(weights: WeightSet) -> list[str]:
    return [slot.name for slot, own in zip(weights.slots, weights.counts, strict=True) if own.nans or own.infinities]


def _not_finite(weights: WeightSet) -> Block | None:
    counts = {"NaN": weights.total.nans, "infinite value": weights.total.infinities}
    found = " and ".join(counted(count, kind) for kind, count in counts.items() if count)
    return blocks.text(f"{found} in {quoted(_broken(weights))}.", "warning") if found else None
