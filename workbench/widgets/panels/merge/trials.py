"""Merges on trial: the curve between two sources, and the greedy soup."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import traitlets

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.analysis.measure.metric import metric_of, value_text
from workbench.base.errors import WorkbenchError
from workbench.surgery.merging.searching import SoupReport, score_of
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import Measured
from workbench.widgets.panel import action
from workbench.widgets.panels.merge.form import MergeForm, letter

_CURVE, _SOUP = "Measure the curve", "Find the soup"
_SET_METRIC = "wb.set_metric(fn)  # fn(model) gives a number"


class _Curve(NamedTuple):
    ends: list[int]
    steps: list[float]
    values: dict[str, list[float]]  # by measure


class _Applied(NamedTuple):
    point: int
    entry: object  # its step in the history
    since: Measured[None]


class TrialViews(MergeForm):
    """The curve runs from the source with the number `start` to that with `end`."""

    start = traitlets.Int(0).tag(sync=True)
    end = traitlets.Int(1).tag(sync=True)
    points = traitlets.Int(11).tag(sync=True)

    _curve: Measured[_Curve] | None = None
    _applied: _Applied | None = None
    _soup: Measured[tuple[str, SoupReport]] | None = None

    def _measured(self, value: Any, again: str) -> Measured[Any]:
        form = ["sources", "base", "reestimate_norms"] + ["method", "density", "scale", "start", "end"] * (
            again == _CURVE
        )
        return Measured(self, value, again, form=form, also=self._file_stamps)

    def _draw_curve(self) -> Iterator[Block | None]:
        context, count = self.live.editor.context, len(self.sources)
        if count < 2:
            yield blocks.text("A curve runs between two sources. Add another.", "muted")
            return
        if not {self.start, self.end} <= {*range(count)}:
            self.start, self.end = 0, 1
        has_data = context.example is not None or metric_of(context) or calibration_of(context)
        letters = {number: letter(number) for number in range(count)}
        yield self._method_form()
        yield blocks.row(
            blocks.button(_CURVE, "measure", primary=True, disabled=not has_data, hint="The model is left as it is"),
            blocks.choice("start", "From", letters),
            blocks.choice("end", "to", letters),
            blocks.number("points", "Points", whole=True),
        )
        yield self._legend([self.start, self.end])
        if not has_data:
            yield blocks.text("The curve needs a metric or calibration data. Run one of these in a cell:", "warning")
            yield blocks.code(f"{_SET_METRIC}\nwb.calibrate(batches)")
        if self._curve is None:
            return
        curve, applied = self._curve.value, self._applied_point()
        is_current = applied is not None or not self._curve.problem
        yield None if is_current else self._curve.warning()
        is_drift = len(curve.values) > 1
        a, b = map(letter, curve.ends)
        names = [f"from {a}", f"from {b}"] if is_drift else list(curve.values)
        series = [
            blocks.series(name, curve.steps, [value * (100 if is_drift else 1) for value in values], chosen=applied)
            for name, values in zip(names, curve.values.values(), strict=True)
        ]
        what = "Drift of the output, %" if is_drift else f"The {names[0]}"
        yield blocks.lines(
            series,
            x_label=f"weight of {b}, from all {a} to all {b}",
            y_label=f"{what}." + " Click a point to apply it." * is_current,
            action="apply_point" if is_current else None,
        )
        if is_drift:
            yield blocks.text("Drift shows how the output moves. To see which point is best, set a metric.", "muted")

    def _applied_point(self) -> int | None:
        """The point that the model is at, if that was the last step and nothing has changed since."""
        done, applied = self.live.editor.history.done, self._applied
        return applied.point if applied and done and done[-1] is applied.entry and not applied.since.problem else None

    @action
    def measure(self) -> None:
        if self.start == self.end:
            raise WorkbenchError("The curve would start and end at the same source. Choose two.")
        self._curve = self._applied = None
        ends, options = [self.start, self.end], self._options(self.method)
        table = self.wb.merge_curve(*(self._source(self.sources[end]) for end in ends), points=self.points, **options)
        self._curve = self._measured(
            _Curve(ends, table.index.tolist(), {str(name): table[name].tolist() for name in table}), _CURVE
        )

    @action
    def apply_point(self, series: int, point: int) -> Report:
        """It takes the place of the point before, since the curve is of the model as it was before that."""
        if self._curve is None:
            raise WorkbenchError(f"Click “{_CURVE}” first.")
        with self._replacing(self._applied_point() is not None):
            curve = self._curve.current()
            t = curve.steps[point]
            report = self._merge([self.sources[end] for end in curve.ends], self.method, [round(1 - t, 6), t])
        self._applied = _Applied(point, self.live.editor.history.done[-1], self._measured(None, _CURVE))
        if len(curve.values) == 1:
            [(name, values)] = curve.values.items()
            report.summary = f"At {t:g}, the {name} is {value_text(name, values[point])}. {report.summary}"
        return report

    def _draw_soup(self) -> Iterator[Block | None]:
        score = score_of(self.live.editor.context)
        is_current = self._soup is not None and not self._soup.problem
        yield blocks.row(
            blocks.button(_SOUP, "find_soup", primary=True, disabled=score is None, hint="The model is left as it is"),
            blocks.button("Apply the soup", "apply_soup", disabled=not is_current) if self._soup else None,
        )
        if score is None:
            yield blocks.text("A soup needs a score on held-out data. Run one of these in a cell:", "warning")
            yield blocks.code(f"{_SET_METRIC}\nwb.calibrate(batches, loss=fn)")
        if self._soup is None:
            yield blocks.text("From the best source on, each joins a plain average if that gets no worse.", "muted")
            return
        name, soup = self._soup.value
        yield self._soup.warning()
        yield blocks.text(soup.summary, "" if is_current else "muted")
        rows = [
            [each.source, "kept" if each.kept else "left out", *(value_text(name, x) for x in each[2:4])]
            for each in soup.candidates
        ]
        yield blocks.table(["Source", "", "Alone", "In the soup"], rows, label=f"The {name}, in order of trial", left=2)

    @action
    def find_soup(self) -> None:
        self._soup = None
        soup = self.wb.soup(list(map(self._source, self.sources)), dry_run=True, **self._options("linear"))
        score = score_of(self.live.editor.context)
        self._soup = self._measured((score and score.name, soup), _SOUP)

    @action
    def apply_soup(self) -> Report:
        if self._soup is None:
            raise WorkbenchError(f"Click “{_SOUP}” first.")
        name, soup = self._soup.current()
        report = self._merge([self.sources[number] for number in soup.kept], "linear")
        report.summary = f"The soup's {name} is {value_text(name, soup.score)}. {report.summary}"
        self._soup = None
        return report
