"""The Prune tab."""

from collections.abc import Iterator

import numpy as np
import traitlets

from workbench.base.formatting import counted, percent, short_number
from workbench.surgery.pruning.methods import METHODS
from workbench.surgery.report import Report
from workbench.views.prune_preview import AMOUNTS, preview
from workbench.views.weight_set import WeightSet
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measuring_panel import MeasuringPanel
from workbench.widgets.panel import action

_PATTERNS = {"": "none", "2:4": "2:4", "4:8": "4:8", "1:4": "1:4", "4x4": "4×4 blocks", "8x8": "8×8 blocks"}
_ABOUT = {
    "wanda": "Ranks each weight by its size times that of its input, within each output.",
    "sparsegpt": "Adjusts the weights that stay, to make up for those that go.",
    "best": "Fits each layer to the original model's activations. It keeps the most, and takes the longest.",
    "taylor": "Ranks by weight times gradient. It needs wb.calibrate(batches, loss=fn).",
    "fisher": "Ranks by the square of weight times gradient. It needs wb.calibrate(batches, loss=fn).",
}


class PrunePanel(MeasuringPanel):
    """Zeroes weights of what is picked. `amount`, `method`, `scope` and `pattern` are the options of `wb.prune`."""

    title = "Prune"
    tab_group = "Edit"
    position = 40
    previewed = ("amount",)
    amount = traitlets.Float(0.5, min=0, max=1).tag(sync=True)
    method = traitlets.Unicode("magnitude").tag(sync=True)
    scope = traitlets.Unicode("layer").tag(sync=True)
    pattern = traitlets.Unicode("").tag(sync=True)

    def draw(self) -> Iterator[Block | None]:
        weights = WeightSet.to_prune(self.selection, self.outline)
        total = weights.total
        yield self.heading(f"{counted(len(weights.slots), 'tensor')}, {short_number(total.size)} weights")
        if not total.size:
            yield blocks.text("There are no weight matrices with values here.", "muted")
            return
        pools = weights.pools()
        heights, edges = total.histogram()
        marked = after = None
        about = "Values that are not zero. What this choice zeroes is known only once it is applied."
        if self.method in ("magnitude", "random") and not self.pattern:
            guess = preview(weights, edges, together=self.scope == "global", by_magnitude=self.method == "magnitude")
            marked = blocks.following("amount", AMOUNTS, guess.zeroed.round(1))
            after = blocks.following("amount", AMOUNTS, guess.sparsities.round(4))
            more = np.maximum(guess.sparsities @ [pool.size for pool in pools.values()] - total.zeros, 0)
            texts = (
                f"Orange would be zeroed: about {short_number(n)} more weights."
                if n >= 1
                else "This amount would zero nothing more."
                for n in more
            )
            about = blocks.following("amount", AMOUNTS, texts)  # type: ignore[assignment]
        elif self.scope == "layer" and not self.pattern:
            now = [pool.sparsity for pool in pools.values()]
            after = blocks.following("amount", AMOUNTS, np.maximum(AMOUNTS[:, None], now).round(4))
        yield blocks.histogram(heights.round(1), edges[0], edges[-1], marked=marked, label=about)
        yield None if ":" in self.pattern else blocks.slider("amount", "Amount")
        yield blocks.row(
            blocks.choice("method", "Method", list(METHODS)),
            blocks.choice("scope", "Scope", {"layer": "each layer", "global": "global"}),
            blocks.choice(
                "pattern",
                "Pattern",
                {self.pattern: self.pattern, **_PATTERNS} if self.pattern not in _PATTERNS else _PATTERNS,
            ),
        )
        lacks_data = self.lacks_data(self.method)
        yield blocks.text(_ABOUT[self.method], "muted") if self.method in _ABOUT else None
        yield self.calibration_hint("This method needs") if lacks_data else None
        yield blocks.row(
            blocks.button("Apply", "apply", primary=True, disabled=lacks_data),
            blocks.button("Adopt zeros", "adopt", disabled=not total.zeros, hint="Hold today's zeros in training"),
            blocks.button("Release masks", "release", disabled=not total.zeros, hint="Let pruned weights train again"),
        )
        label = f"Zeros now ({percent(total.sparsity)} in all){', and after' if after else ''}"
        yield blocks.bars(list(pools), [pool.sparsity for pool in pools.values()], after=after, label=label)

    @action
    def apply(self) -> Report:
        amount = None if ":" in self.pattern else self.amount
        return self.wb.prune(self.target, amount, method=self.method, scope=self.scope, pattern=self.pattern or None)

    @action
    def adopt(self) -> Report:
        return self.wb.adopt_masks(self.target)

    @action
    def release(self) -> Report:
        return self.wb.release_masks(self.target)
