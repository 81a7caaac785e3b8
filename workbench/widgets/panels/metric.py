"""The metric over the history."""

import math
from collections.abc import Iterator

from workbench.analysis.calibration.block_change import BlockChange, block_changes
from workbench.analysis.measure.calibration_data import calibration_of
from workbench.analysis.measure.metric import DRIFT, value_text
from workbench.editing.quality import Reading, monitor_of
from workbench.surgery.repair.norms import keeps_statistics
from workbench.surgery.report import Report
from workbench.views.quality_scale import chart_scale
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.measured import Measured
from workbench.widgets.needs import needs
from workbench.widgets.panel import Panel, action


class MetricPanel(Panel):
    """The metric or the drift after each step, the blocks that do least, and fresh BatchNorm statistics."""

    _scores: Measured[list[BlockChange]] | None = None

    def draw(self) -> Iterator[Block | None]:
        monitor = monitor_of(editor := self.live.editor)
        if monitor.metric is None:
            yield blocks.text("Nothing is measured yet", "heading")
            missing = needs(self, "Following the drift", inputs=calibration_of(editor.context) is None)
            yield missing
            hint = "Compare the outputs with those before the edits"
            yield blocks.button("Follow the drift", "follow", disabled=bool(missing), hint=hint)
        else:
            yield from self._history(monitor.name(editor), monitor.readings(editor, go_back=False))
            yield blocks.text(monitor.problem, "warning") if monitor.problem else None
        if monitor.metric is None or monitor.metric.name == DRIFT:
            about = "Drift is how far the outputs have moved"
            if monitor.metric is not None:
                reference = monitor.reference(editor)
                about = f"{about} on {reference.source}. {reference.caveat(editor.context)}".rstrip(". ")
            yield blocks.text(f"{about}. To follow a figure of your own, run wb.set_metric(fn).", "muted")
        if missing := needs(self, "Scoring blocks, or re-estimating statistics,", calibration=True):
            yield missing
            return
        yield self.heading("blocks and statistics")
        has_norms = any(map(keeps_statistics, self.selection.modules.values()))
        yield blocks.row(
            blocks.button("Score blocks", "score_blocks", hint="How little each block changes its input"),
            blocks.button("Re-estimate BatchNorm", "reestimate", disabled=not has_norms),
        )
        if self._scores is not None:
            yield (outdated := self._scores.warning())
            rows = [
                [
                    each.block,
                    each.locked or f"{each.score:.3g}",
                    "" if each.locked or outdated else blocks.button("Remove", "remove", each.block, hint=each.block),
                ]
                for each in self._scores.value
            ]
            yield blocks.table(["Block", "1 − cosine", ""], rows, label="Blocks that change their input least first")

    def _history(self, metric: str, readings: list[Reading]) -> Iterator[Block]:
        label, scale = chart_scale(metric)
        start, now = (value_text(metric, reading.value) for reading in (readings[0], readings[-1]))
        yield blocks.facts({f"{metric} now": now, "at the start": start})
        if len(readings) == 1:
            return
        line = blocks.series(metric, range(len(readings)), [scale * reading.value for reading in readings])
        yield blocks.lines([line], x_label="step", y_label=label)
        rows = [[str(step), each.edit, value_text(metric, each.value)] for step, each in enumerate(readings)]
        yield blocks.details("Each step", blocks.table(["", "Step", metric], rows[-MOST_ROWS:], label="", left=2))
        if monitor_of(self.live.editor).has_gaps(self.live.editor):
            yield blocks.button("Measure earlier steps", "fill_gaps", hint="Go back to each, and then return")

    @action
    def follow(self) -> Report:
        return self.wb.set_metric(None)

    @action
    def fill_gaps(self) -> None:
        monitor_of(self.live.editor).readings(self.live.editor)

    @action
    def score_blocks(self) -> None:
        changes = block_changes(self.live.editor.context, self.selection)
        ranked = sorted(changes, key=lambda each: math.inf if each.locked else each.score)
        self._scores = Measured(self, ranked, "Score blocks")

    @action
    def remove(self, block: str) -> Report:
        if self._scores is not None:
            self._scores.current()
        report = self.wb.remove(block)
        if block in self.live.screen.selected_roots:
            self.wb.selection = None  # the next block has taken the name
        return report

    @action
    def reestimate(self) -> Report:
        return self.wb.reestimate_norms(self.target)
