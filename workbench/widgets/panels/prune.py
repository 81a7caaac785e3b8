"""The Prune tab."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import traitlets
from numpy.typing import NDArray

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted, percent, short_number
from workbench.surgery.pruning.methods import METHODS
from workbench.surgery.pruning.weights import weights_to_prune
from workbench.surgery.report import Report
from workbench.views.prune_preview import AMOUNTS, preview
from workbench.views.weight_set import WeightSet
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import Measured
from workbench.widgets.needs import method_needs
from workbench.widgets.panel import Panel, action

_PATTERNS = {"": "none", "2:4": "2:4", "4:8": "4:8", "1:4": "1:4", "4x4": "4×4 blocks", "8x8": "8×8 blocks"}
_ABOUT = {
    "wanda": "Ranks each weight by its size times that of its input, within each output.",
    "sparsegpt": "Adjusts the weights that stay, to make up for those that go.",
    "best": "Fits each layer to the original model's activations. It keeps the most, and takes the longest.",
    "taylor": "Ranks by weight times gradient.",
    "fisher": "Ranks by the square of weight times gradient.",
}


class PrunePanel(Panel):
    """Zeroes weights of what is picked. `amount`, `method`, `scope` and `pattern` are the options of `wb.prune`."""

    title = "Prune"
    tab_group = "Edit"
    position = 40
    previewed = ("amount",)
    amount = traitlets.Float(0.5, min=0, max=1).tag(sync=True)
    method = traitlets.Unicode("magnitude").tag(sync=True)
    scope = traitlets.Unicode("layer").tag(sync=True)
    pattern = traitlets.Unicode("").tag(sync=True)

    _tried: Measured[tuple[float, dict[str, int]]] | None = None  # an amount, and the zeros that its dry run left

    def draw(self) -> Iterator[Block | None]:
        try:
            weights = WeightSet(weights_to_prune(self.selection, []), self.outline)
        except WorkbenchError as refusal:
            yield self.heading()
            yield blocks.text(str(refusal), "muted")
            return
        total = weights.total
        yield self.heading(f"{counted(len(weights.slots), 'tensor')}, {short_number(total.size)} weights")
        if not total.size:
            yield blocks.text("There are no weight matrices with values here.", "muted")
            return
        pools = weights.pools()
        now = np.array([pool.sparsity for pool in pools.values()])
        heights, edges = total.histogram()
        marked, after = None, None
        about = "Values that are not zero."
        if self.method in ("magnitude", "random") and not self.pattern:
            guess = preview(weights, edges, together=self.scope == "global", by_magnitude=self.method == "magnitude")
            marked = blocks.following("amount", AMOUNTS, guess.zeroed.round(1))
            after = guess.sparsities.round(4)
            more = np.maximum(guess.sparsities @ [pool.size for pool in pools.values()] - total.zeros, 0)
            texts = (
                f"Orange would be zeroed: about {short_number(n)} more weights."
                if n >= 1
                else "This amount would zero nothing more."
                for n in more
            )
            about = blocks.following("amount", AMOUNTS, texts)  # type: ignore[assignment]
        elif self.scope == "layer" and not self.pattern:
            after = np.maximum(AMOUNTS[:, None], now).round(4)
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
        missing = method_needs(self, self.method)
        yield blocks.text(_ABOUT[self.method], "muted") if self.method in _ABOUT else None
        yield missing
        yield blocks.row(
            blocks.button("Apply", "apply", primary=True, disabled=bool(missing)),
            None
            if self.method == "random"  # another draw would give other counts
            else blocks.button("Dry run", "try_out", disabled=bool(missing), hint="Count what Apply would zero"),
            blocks.button("Adopt zeros", "adopt", disabled=not total.zeros, hint="Hold today's zeros in training"),
            blocks.button("Release masks", "release", disabled=not total.zeros, hint="Let pruned weights train again"),
        )
        yield self._bars(weights, now, after)

    def _bars(self, weights: WeightSet, now: NDArray[np.float64], estimates: NDArray[np.float64] | None) -> Block:
        """For each amount an estimate from the histograms, if there is one, or else the counts of a dry run."""
        label, pools = f"Zeros now ({percent(weights.total.sparsity)} in all)", weights.pools()
        stops: dict[float, tuple[str, Any]] = dict.fromkeys(AMOUNTS.tolist(), (label, None))
        if estimates is not None:
            stops = {at: (f"{label}, and an estimate of after", row) for at, row in zip(stops, estimates, strict=True)}
        if self._tried is not None and not self._tried.problem:
            amount, zeros = self._tried.value
            each = [zeros.get(slot.name, own.zeros) for slot, own in zip(weights.slots, weights.counts, strict=True)]
            pooled = np.add.reduceat(each, range(0, len(each), weights.pool_size))
            total = percent(sum(each) / weights.total.size, 1)
            counted_after = (
                f"{label}, and after the dry run ({total})",
                pooled / [pool.size or 1 for pool in pools.values()],
            )
            stops |= dict.fromkeys(stops if ":" in self.pattern else [amount], counted_after)
        labels, after = (blocks.following("amount", list(stops), each) for each in zip(*stops.values(), strict=True))
        return blocks.bars(list(pools), now, after=after, label="") | {"label": labels}

    def _prune(self, *, dry_run: bool) -> Report:
        amount = None if ":" in self.pattern else self.amount
        options: dict[str, Any] = {"method": self.method, "scope": self.scope, "pattern": self.pattern or None}
        return self.wb.prune(self.target, amount, **options, dry_run=dry_run)

    @action
    def try_out(self) -> None:
        report = self._prune(dry_run=True)
        tried = self.amount, report.result.get("zeros", {})
        self._tried = Measured(self, tried, "Dry run", form=["method", "scope", "pattern"])

    @action
    def apply(self) -> Report:
        return self._prune(dry_run=False)

    @action
    def adopt(self) -> Report:
        return self.wb.adopt_masks(self.target)

    @action
    def release(self) -> Report:
        return self.wb.release_masks(self.target)
