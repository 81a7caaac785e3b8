"""Shrinking to a budget, and the curve to pick one from."""

from collections.abc import Iterator
from typing import Any

import traitlets

from workbench.analysis.measure.metric import DRIFTS, metric_of, value_text
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent
from workbench.integrations.configs import configured
from workbench.surgery.report import Report
from workbench.surgery.shrinking.report import BUDGETS, Curve, last_curve
from workbench.views.quality_scale import chart_scale
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import Measured
from workbench.widgets.needs import needs
from workbench.widgets.panel import Panel, action

_POINTS = 4


class ShrinkPanel(Panel):
    """Calls `wb.shrink` with the share `keep` of the `budget` ("flops", "params" or "latency").

    `max_drop`, `inexact`, `uniform` and `distill` are its options.
    """

    title = "Shrink"
    tab_group = "Compress"
    position = 46
    previewed = ("keep",)
    budget = traitlets.Unicode("flops").tag(sync=True)
    keep = traitlets.Float(0.5, min=0, max=1).tag(sync=True)
    max_drop = traitlets.Float(None, allow_none=True).tag(sync=True)
    inexact = traitlets.Bool(False).tag(sync=True)
    uniform = traitlets.Bool(False).tag(sync=True)
    distill = traitlets.Int(None, allow_none=True).tag(sync=True)

    _curve: Measured[Curve] | None = None
    _last_own: Curve | None = None  # any later one is from a cell, with options that the form may not have

    def draw(self) -> Iterator[Block | None]:
        yield self.heading("remove what matters least, and repair the rest")
        yield (missing := needs(self, "Shrinking", inputs=True, calibration=True))
        yield blocks.slider("keep", "Keep", 0.01, 1)
        yield blocks.row(
            blocks.choice("budget", "Of the", BUDGETS),
            blocks.number("max_drop", "Largest drop", optional=True, placeholder="any"),
            blocks.number("distill", "Distillation steps", whole=True, optional=True, placeholder="none"),
            blocks.checkbox("inexact", "Inexact cuts too"),
            blocks.checkbox("uniform", "Only widths that the config holds") if configured(self.outline.tree) else None,
        )
        notes = ["The share is of the whole model, though only the pick is cut."] * (self.selection.roots != [""])
        notes += ["With no metric, the drop is the drift of the outputs: 0.05 is 5%."] * (
            metric_of(self.live.editor.context) is None
        )
        yield blocks.text(" ".join(notes), "muted") if notes else None
        hint = f"Build and time {_POINTS + 1} sizes, and leave the model as it is"
        yield blocks.row(
            blocks.button("Apply", "shrink", primary=True, disabled=bool(missing)),
            blocks.button("Measure the curve", "measure", disabled=bool(missing), hint=hint),
        )
        latest = last_curve(self.live.editor.context)
        if self._curve is not None and latest is self._last_own:
            yield self._curve.warning()
            yield from self._draw_curve(self._curve.value, current=not self._curve.problem)
        elif latest is not None and latest.points:
            yield blocks.text("This is from the last call of shrink. To pick a point, measure the curve.", "muted")
            yield from self._draw_curve(latest, current=False)

    def _draw_curve(self, curve: Curve, *, current: bool) -> Iterator[Block]:
        label, scale = chart_scale(curve.metric)
        label += ", from the uncut model" * (curve.metric in DRIFTS)
        shares = [100 * getattr(point, curve.budget) for point in curve.points]
        values = [scale * point.value for point in curve.points]
        chosen: Any = None
        if current and curve.budget == self.budget:
            chosen = blocks.following("keep", [curve.asked[point] for point in curve.points], range(len(shares)))
        yield blocks.lines(
            [blocks.series(curve.metric, shares, values, chosen=chosen)],
            x_label=f"% of the {BUDGETS[curve.budget]} kept",
            y_label=f"{label[0].upper()}{label[1:]}." + " Click a point to pick it." * current,
            action="pick_point" if current else None,
        )
        rows = [
            [percent(p.flops), percent(p.params), f"{1 / p.latency:.2f}×", value_text(curve.metric, p.value)]
            for p in curve.points
        ]
        yield blocks.table(["Multiply-adds", "Parameters", "Speed", curve.metric], rows, label="As measured", left=0)

    def _shrink(self, **options: Any) -> Report:
        options[f"keep_{self.budget}"] = self.keep
        try:
            return self.wb.shrink(self.target, inexact=self.inexact, uniform=self.uniform, **options)
        except WorkbenchError as error:
            raise WorkbenchError(str(error).replace("inexact=True", "“Inexact cuts too”")) from error
        finally:
            self._last_own = last_curve(self.live.editor.context)

    @action
    def measure(self) -> None:
        self._curve = None
        self._shrink(points=_POINTS, dry_run=True)
        if self._last_own is not None:
            self._curve = Measured(self, self._last_own, "Measure the curve", form=["inexact", "uniform"])

    @action
    def pick_point(self, series: int, point: int) -> None:
        if self._curve is not None:
            curve = self._curve.current()
            self.budget, self.keep = curve.budget, curve.asked[curve.points[point]]

    @action
    def shrink(self) -> Report:
        return self._shrink(points=0, max_drop=self.max_drop, distill=self.distill or None)
