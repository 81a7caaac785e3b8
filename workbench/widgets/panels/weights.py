"""The Weights tab."""

from collections.abc import Iterator

import traitlets

from workbench.base.formatting import counted, percent, short_number
from workbench.model.state.masks import MASKS
from workbench.tensors.deferred import values_of
from workbench.tensors.statistics import Statistics
from workbench.tensors.zero_map import zero_map
from workbench.views.outline import shape_text
from workbench.views.weight_set import WeightSet
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel

_LISTED = 300


class WeightsPanel(Panel):
    """A histogram of the picked weights, sparsity for each tensor, and a map of the zeros of `tensor`.

    With `close_up`, the map shows one corner, weight by weight.
    """

    title = "Weights"
    tab_group = "Look"
    position = 10
    tensor = traitlets.Unicode("").tag(sync=True)
    close_up = traitlets.Bool(False).tag(sync=True)

    def draw(self) -> Iterator[Block]:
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
        yield from _distribution(total)
        pools = weights.pools()
        yield blocks.bars(list(pools), [pool.sparsity for pool in pools.values()], label="Zeros")
        if total.zeros and not total.estimated:
            yield from self._map(weights)

    def _map(self, weights: WeightSet) -> Iterator[Block]:
        with_zeros = {slot.name: slot for slot, each in zip(weights.slots, weights.counts, strict=True) if each.zeros}
        if self.tensor not in with_zeros:
            self.tensor = next(iter(with_zeros))
        tensor = with_zeros[self.tensor].tensor
        names = list(dict.fromkeys([*list(with_zeros)[:_LISTED], self.tensor]))
        yield blocks.row(blocks.choice("tensor", "Mask map of", names), blocks.checkbox("close_up", "close-up"))
        about = f"{shape_text(tensor.shape)}, a row for each entry of the first axis. Kept weights are blue."
        yield blocks.image(1 - zero_map(values_of(tensor), close_up=self.close_up), label=about)


def _distribution(counts: Statistics) -> Iterator[Block]:
    heights, edges = counts.histogram()
    yield blocks.histogram(
        heights.round(1),
        edges[0],
        edges[-1],
        label="Values that are not zero" + ", from a sample of the checkpoint" * counts.estimated,
    )
    if counts.nans or counts.infinities:
        yield blocks.text(f"{counts.nans:,} values are NaN, and {counts.infinities:,} are infinite.", "warning")
