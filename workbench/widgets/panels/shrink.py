"""Shrinking to a budget, and the curve to pick one from."""

from collections.abc import Iterator
from typing import Any

import traitlets

from workbench.analysis.measure.metric import DRIFTS, metric_of, value_text
from workbench.base.formatting import percent
from workbench.surgery.report import Report
from workbench.surgery.shrinking.report import BUDGETS, Curve, last_curve
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measuring_panel import MeasuringPanel, chart_scale
from workbench.widgets.panel import action

_POINTS = 4


class ShrinkPanel(MeasuringPanel):
    """Calls `wb.shrink` with the share `keep` of the `budget` ("flops", "params" or "latency"), and `max_drop`."""

    title = "Shrink"
    tab_group = "Compress"
    position = 46
    previewed = ("keep",)
    budget = traitlets.Unicode("flops").tag(sync=True)
    keep = traitlets.Float(0.5, min=0, max=1).tag(sync=True)
    max_drop = traitlets.Float(None, allow_none=True).tag(sync=True)

    _curve: Curve | None = None

    def draw(self) -> Iterator[Block | None]:
        yield self.heading("remove what matters least, and repair the rest")
        yield self.calibration_hint("Shrinking needs")
        yield blocks.slider("keep", "Keep", 0.01, 1)
        yield blocks.row(
            blocks.choice("budget", "Of the", BUDGETS),
            blocks.number("max_drop", "Largest drop", optional=True, placeholder="any"),
        )
        notes = ["The share is of the whole model, though only the pick is cut."] * (self.selection.roots != [""])
        notes += ["A drop of 0.05 is a drift of 5%."] * (metric_of(self.live.editor.context) is None)
        yield blocks.text(" ".join(notes), "muted") if notes else None
        hint = f"Build and time {_POINTS + 1} sizes, and leave the model as it is"
        yield blocks.row(
            blocks.button("Apply", "shrink", primary=True, disabled=not self.is_calibrated),
            blocks.button("Measure the curve", "measure", disabled=not self.is_calibrated, hint=hint),
        )
        if (curve := self._curve_to_show()) is None:
            return
        current = self.is_current(curve.model)
        label, scale = chart_scale(curve.metric)
        label += ", from the uncut model" * (curve.metric in DRIFTS)
        shares = [100 * getattr(point, curve.budget) for point in curve.points]
        values = [scale * point.value for point in curve.points]
        chosen: Any = None
        if current and curve.budget == self.budget:
            chosen = blocks.following("keep", [curve.asked[point] for point in curve.points], range(len(shares)))
        about = "Click a point to pick it." if current else "This is of the model before its latest changes."
        yield blocks.lines(
            [blocks.series(curve.metric, shares, values, chosen=chosen)],
            x_label=f"% of the {BUDGETS[curve.budget]} kept",
            y_label=f"{label[0].upper()}{label[1:]}. {about}",
            action="pick_point" if current else None,
        )
        rows = [
            [percent(p.flops), percent(p.params), f"{1 / p.latency:.2f}×", value_text(curve.metric, p.value)]
            for p in curve.points
        ]
        yield blocks.table(["Multiply-adds", "Parameters", "Speed", curve.metric], rows, label="As measured", left=0)

    def _curve_to_show(self) -> Curve | None:
        """The latest, unless it only repeats a point of the one on screen, as Apply does."""
        latest, shown = last_curve(self.live.editor.context), self._curve
        if latest is not None and latest.points:
            same = shown and (shown.model, shown.metric, shown.budget) == (latest.model, latest.metric, latest.budget)
            if not (shown and same and set(latest.asked.values()) < set(shown.asked.values())):
                self._curve = latest
        return self._curve

    def _shrink(self, **options: Any) -> Report:
        options[f"keep_{self.budget}"] = self.keep
        return self.wb.shrink(self.target, **options)

    @action
    def measure(self) -> None:
        self._shrink(points=_POINTS, dry_run=True)

    @action
    def pick_point(self, series: int, point: int) -> None:
        if (curve := self._curve) is not None:
            self.budget, self.keep = curve.budget, curve.asked[curve.points[point]]

    @action
    def shrink(self) -> Report:
        return self._shrink(points=0, max_drop=self.max_drop)
