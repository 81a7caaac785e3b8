"""Distilling the unedited model into the edited one, with the loss drawn as it trains."""

import time
from collections.abc import Iterator
from typing import Any

import traitlets

from workbench.base.pacing import Pacer
from workbench.surgery.distilling.edit import STEPS
from workbench.surgery.distilling.report import LatestRun, LossCurve
from workbench.surgery.report import Report
from workbench.views.loss_curve import caption
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.needs import needs
from workbench.widgets.panel import Panel, action


class DistillPanel(Panel):
    """Calls `wb.distill` on the calibration data, for a `length` in the `unit` "steps" or "seconds".

    `lr` and `hidden` are its options. It also draws a run that a cell has started.
    """

    title = "Distill"
    tab_group = "Compress"
    position = 49
    follows_selection = False
    length = traitlets.Float(STEPS).tag(sync=True)
    unit = traitlets.Unicode("steps").tag(sync=True)
    lr = traitlets.Float(None, allow_none=True).tag(sync=True)
    hidden = traitlets.Float(None, allow_none=True).tag(sync=True)

    def __init__(self, *args: Any, **traits: Any) -> None:
        super().__init__(*args, **traits)
        self._pacer = Pacer(0.02, at_least=0.25)
        self.live.editor.context.attachment(LatestRun).viewers.add(self)

    def show_curve(self, curve: LossCurve) -> None:
        if self._live is not None and (self._pacer.is_due or not curve.is_running):
            start = time.perf_counter()
            self.redraw()
            self._pacer.spent(time.perf_counter() - start)

    def draw(self) -> Iterator[Block | None]:
        # This also runs in the middle of an edit, so it reads nothing of the model.
        context = self.live.editor.context
        curve = context.attachment(LatestRun).curve
        yield blocks.text("The whole model: train it to match the unedited one", "heading")
        if curve is not None and curve.is_running:
            yield _chart(curve)
            return
        yield (missing := needs(self, "Distilling from here", calibration=True))
        if is_unedited := not self.wb.can_undo:
            yield blocks.text("There are no edits, so there is nothing to win back yet.", "muted")
        yield blocks.row(
            blocks.number("length", "Train for"),
            blocks.choice("unit", "Unit", ["steps", "seconds"]),
            blocks.number("lr", "Rate", optional=True, placeholder="as set" if context.rates.chosen else "auto"),
            blocks.number("hidden", "Weight of hidden states", optional=True, placeholder="auto"),
        )
        yield blocks.row(blocks.button("Distill", "distill", primary=True, disabled=bool(missing) or is_unedited))
        if curve is not None:
            yield blocks.text("The last run. Undo and later edits do not change this picture.", "muted")
            yield _chart(curve)

    @action
    def distill(self) -> Report:
        length: dict[str, Any] = {"seconds" if self.unit == "seconds" else "steps": self.length}
        return self.wb.distill(**length, lr=self.lr, hidden=self.hidden)


def _chart(curve: LossCurve) -> Block:
    steps = list(curve.held_out)
    kept = None if curve.kept is None else steps.index(curve.kept)
    held_out = blocks.series("held out", steps, list(curve.held_out.values()), chosen=kept)
    lines = [blocks.series("training", *curve.smoothed(), dashed=True), held_out]
    return blocks.lines(lines, x_label="step", y_label=caption(curve), log=True)
