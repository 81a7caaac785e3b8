"""The Prune tab."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import traitlets
from numpy.typing import NDArray

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted, percent, short_number
from workbench.model.state.masks import MASKS
from workbench.surgery.pruning.methods import METHODS
from workbench.surgery.pruning.weights import weights_to_prune
from workbench.surgery.report import Report
from workbench.tensors.shards import is_sharded
from workbench.views.prune_preview import AMOUNTS, preview
from workbench.views.weight_set import WeightSet
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.kernel import kernel
from workbench.widgets.measured import Measured
from workbench.widgets.needs import method_needs
from workbench.widgets.panel import Panel, action

_AT_REST = 0.3  # seconds after the slider's last move
_QUICK_WEIGHTS, _QUICK_TENSORS = 1 << 24, 1000  # up to here, a dry run is made unasked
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
    _counts_unasked = _is_uncounted = False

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
        about: Any = "Values that are not zero."
        self._counts_unasked = self._is_quick(weights)
        try:
            exact, refused = self._counted(weights, unasked=self._counts_unasked), None
        except WorkbenchError as refusal:
            exact, refused = {}, blocks.text(str(refusal), "warning")
        if self.method in ("magnitude", "random") and not self.pattern:
            guess = preview(weights, edges, together=self.scope == "global", by_magnitude=self.method == "magnitude")
            marked = blocks.following("amount", AMOUNTS, guess.zeroed.round(1))
            after = guess.sparsities.round(4)
            more = np.maximum(guess.sparsities @ [pool.size for pool in pools.values()] - total.zeros, 0)
            texts = {at: _more(n, f"about {short_number(n)}") for at, n in zip(AMOUNTS.tolist(), more, strict=True)}
            texts |= {at: _more(n := sum(each) - total.zeros, f"{n:,}") for at, each in exact.items()}
            about = blocks.following("amount", list(texts), texts.values())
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
        missing = method_needs(self, self.method) or refused
        yield blocks.text(_ABOUT[self.method], "muted") if self.method in _ABOUT else None
        yield missing
        held = sum(mask.count() for slot in weights.slots if (mask := MASKS.of(self.outline.tree, slot.tensor)))
        yield blocks.row(
            blocks.button("Apply", "apply", primary=True, disabled=bool(missing)),
            None
            if self.method == "random" or self._counts_unasked  # another draw would give other counts
            else blocks.button("Dry run", "try_out", disabled=bool(missing), hint="Count what Apply would zero"),
            blocks.button("Adopt zeros", "adopt", disabled=total.zeros <= held, hint="Hold today's zeros in training"),
            blocks.button("Release masks", "release", disabled=not held, hint="Let pruned weights train again"),
        )
        yield self._bars(weights, now, after, exact)

    def _is_quick(self, weights: WeightSet) -> bool:
        """Whether a dry run is cheap, and counts the same each time."""
        return (
            (self.method == "magnitude" or (self.method, self.scope, self.pattern) == ("random", "layer", ""))
            and weights.total.size <= _QUICK_WEIGHTS
            and len(weights.slots) <= _QUICK_TENSORS
            and not any(slot.tensor.is_meta or is_sharded(slot.tensor) for slot in weights.slots)
        )

    def _counted(self, weights: WeightSet, *, unasked: bool) -> dict[float, list[int]]:
        """The zeros of each tensor after a dry run, by its amount, if one holds or can be made now."""
        tried = self._tried.value if self._tried and not self._tried.problem else None
        self._is_uncounted = unasked and kernel().busy  # the cell may be in the middle of an edit or a step
        if unasked and not self._is_uncounted:
            tried = self._dry_run()
        if tried is None:
            return {}
        pairs = zip(weights.slots, weights.counts, strict=True)
        return {tried[0]: [tried[1].get(slot.name, own.zeros) for slot, own in pairs]}

    @traitlets.observe("amount")
    def _slider_moved(self, change: dict[str, Any]) -> None:
        def count() -> None:
            if self._counts_unasked and self.amount == change["new"]:
                self.later(self.redraw)

        kernel().after(_AT_REST, count)

    def show_busy(self, busy: bool) -> None:
        super().show_busy(busy)
        if self._is_uncounted and not busy:
            self.later(self.redraw)

    def _bars(
        self,
        weights: WeightSet,
        now: NDArray[np.float64],
        estimates: NDArray[np.float64] | None,
        exact: dict[float, list[int]],
    ) -> Block:
        """For each amount an estimate from the histograms, if there is one, or else the counts of a dry run."""
        label, pools = f"Zeros now ({percent(weights.total.sparsity)} in all)", weights.pools()
        stops: dict[float, tuple[str, Any]] = dict.fromkeys(AMOUNTS.tolist(), (label, None))
        if estimates is not None:
            stops = {at: (f"{label}, and an estimate of after", row) for at, row in zip(stops, estimates, strict=True)}
        for amount, each in exact.items():
            pooled = np.add.reduceat(each, range(0, len(each), weights.pool_size))
            total = percent(sum(each) / weights.total.size, 1)
            counted_after = (
                f"{label}, and after, by a dry run ({total})",
                pooled / [pool.size or 1 for pool in pools.values()],
            )
            stops |= dict.fromkeys(stops if ":" in self.pattern else [amount], counted_after)
        labels, after = (blocks.following("amount", list(stops), each) for each in zip(*stops.values(), strict=True))
        return blocks.bars(list(pools), now, after=after, label="") | {"label": labels}

    def _prune(self, *, dry_run: bool) -> Report:
        amount = None if ":" in self.pattern else self.amount
        options: dict[str, Any] = {"method": self.method, "scope": self.scope, "pattern": self.pattern or None}
        return self.wb.prune(self.target, amount, **options, dry_run=dry_run)

    def _dry_run(self) -> tuple[float, dict[str, int]]:
        return self.amount, self._prune(dry_run=True).result.get("zeros", {})

    @action
    def try_out(self) -> None:
        self._tried = Measured(self, self._dry_run(), "Dry run", form=["method", "scope", "pattern"])

    @action
    def apply(self) -> Report:
        return self._prune(dry_run=False)

    @action
    def adopt(self) -> Report:
        return self.wb.adopt_masks(self.target)

    @action
    def release(self) -> Report:
        return self.wb.release_masks(self.target)


def _more(count: float, text: str) -> str:
    if count < 1:
        return "This amount would zero nothing more."
    return f"Orange bars would be zeroed: {text} more weights."
