"""The heat map of a sensitivity scan."""

import math
from collections import defaultdict
from collections.abc import Iterator

import traitlets

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.analysis.measure.metric import DRIFTS, metric_of, value_text
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted, percent
from workbench.surgery.pruning.methods import METHODS
from workbench.surgery.report import Report
from workbench.surgery.sensitivity.scan import Scan, last_scan
from workbench.views.quality_scale import strengths
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import Measured
from workbench.widgets.needs import method_needs, needs
from workbench.widgets.panel import Panel, action


class SensitivityPanel(Panel):
    """The heat map of `wb.sensitivity`, with its options `by` and `method`. `amounts` has the clicked cells by row."""

    title = "Sensitivity"
    tab_group = "Compress"
    position = 47
    by = traitlets.Unicode("group").tag(sync=True)
    method = traitlets.Unicode("magnitude").tag(sync=True)
    amounts = traitlets.Dict().tag(sync=True)

    _kept_scan: Measured[Scan] | None = None
    _kept_rows: object = None

    def draw(self) -> Iterator[Block | None]:
        kept = self._latest_scan()
        scan = kept.value if kept else None
        if scan is not None and (scan.by != self.by or (self.by == "layer" and scan.method != self.method)):
            scan = None  # Apply would not do what the form says
        if scan is not None:  # a scan of another pick has other rows
            self.amounts = {name: amount for name, amount in self.amounts.items() if name in scan.rows}
        context = self.live.editor.context
        has_measure = metric_of(context) is not None or calibration_of(context) is not None
        missing = method_needs(self, self.method) if self.by == "layer" else None
        missing = missing or needs(self, "A scan", inputs=self.by == "group" or not has_measure)
        yield self.heading("what cutting each part alone would cost")
        yield blocks.row(
            blocks.choice("by", "Try", {"group": "slimming each group", "layer": "pruning each layer"}),
            blocks.choice("method", "Method", list(METHODS)) if self.by == "layer" else None,
            blocks.button("Scan", "scan", primary=scan is None, disabled=bool(missing)),
        )
        yield missing
        if kept is None or scan is None:
            yield blocks.text("A scan runs the model for each part and amount, and leaves it as it was.", "muted")
            return
        if current := not kept.problem:
            yield blocks.row(
                blocks.button("Apply", "apply_amounts", primary=True, disabled=not self.amounts),
                blocks.button("Clear", "clear", disabled=not self.amounts),
                blocks.text(self._plan(scan), "muted"),
            )
        else:
            yield kept.warning()
        locked = [[name, row.locked] for name, row in scan.rows.items() if row.locked]
        if locked:
            yield blocks.details("Why rows are locked", blocks.table(["Group", "Reason"], locked, label="", left=2))
        yield self._heat_map(scan, current)

    def _plan(self, scan: Scan) -> str:
        if not self.amounts:
            return "Click a cell to set that row's amount."
        return f"{'Slims' if scan.by == 'group' else 'Prunes'} {counted(len(self.amounts), scan.by)}."

    def _heat_map(self, scan: Scan, current: bool) -> Block:
        texts = [
            [
                "locked" if row.locked else value_text(scan.metric, scan.values.get((name, amount), math.nan))
                for amount in scan.amounts
            ]
            for name, row in scan.rows.items()
        ]
        chosen = [
            (row, scan.amounts.index(self.amounts[name]))
            for row, name in enumerate(scan.rows)
            if self.amounts.get(name) in scan.amounts
        ]
        baseline = "the uncut model" if scan.metric in DRIFTS else value_text(scan.metric, scan.baseline)
        cut = "removed" if scan.by == "group" else "zeroed"
        return blocks.heat_map(
            list(scan.rows),
            [percent(amount) for amount in scan.amounts],
            strengths(scan),
            texts,
            label=f"The {scan.metric}, from {baseline}, with this share {cut}",
            chosen=chosen,
            action="pick_cell" if current else None,
        )

    def _latest_scan(self) -> Measured[Scan] | None:
        """One that was made in a cell counts as made for the pick at which it is first seen."""
        scan, kept = last_scan(self.live.editor.context), self._kept_scan
        if scan is not None and scan.rows is not self._kept_rows:  # a scan of another pick only gets other rows
            self._kept_scan = Measured(self, scan, "Scan", model=scan.model, data=scan.data)
            self._kept_rows = scan.rows
            if kept is None or kept.value is not scan:
                self.amounts, self.by, self.method = {} if kept else self.amounts, scan.by, scan.method
        return self._kept_scan

    def _scan(self) -> Scan:
        if (kept := self._latest_scan()) is None:
            raise WorkbenchError("There is no scan yet. Click “Scan” first.")
        return kept.current()

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._kept_scan = self._kept_rows = None  # a scan holds the calibration data

    @action
    def scan(self) -> None:
        self.wb.sensitivity(self.target, by=self.by, method=self.method if self.by == "layer" else None)
        self._latest_scan()

    @action
    def pick_cell(self, row: int, column: int) -> None:
        scan, amounts = self._scan(), dict(self.amounts)
        name, amount = list(scan.rows)[row], scan.amounts[column]
        self.amounts = amounts if amounts.pop(name, None) == amount else {**amounts, name: amount}
        if scan.by == "layer":
            self.live.highlight(list(self.amounts))

    @action
    def clear(self) -> None:
        self.amounts = {}
        self.live.highlight_coupled()

    @action
    def apply_amounts(self) -> Report:
        scan = self._scan()
        if scan.by == "group":
            report: Report = self.wb.slim(amount=dict(self.amounts), repair=scan.repair)
        else:
            layers = defaultdict(list)
            for name, row in scan.rows.items():
                if name in self.amounts:
                    layers[self.amounts[name]].append(row.target)
            with self.wb.transaction():
                reports = [self.wb.prune(names, amount, method=scan.method) for amount, names in layers.items()]
            pruned = sum(len(each.changed) for each in reports)
            report = Report(f"Pruned {counted(pruned, 'tensor')}.", notes=[n for each in reports for n in each.notes])
        self.clear()
        return report
