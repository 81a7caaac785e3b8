"""The Quantize tool: each layer's error at each number of bits, and one layer's grid over its histogram."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import traitlets
from torch import Tensor

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.analysis.measure.metric import fingerprint
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import bytes_text, counted, percent
from workbench.model.state.grid import Grid, Scheme
from workbench.model.state.grids import GRIDS
from workbench.model.state.masks import MASKS
from workbench.saving.pretrained.packing.regridding import packed_bytes
from workbench.surgery.quantizing.edit import Quantize
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count
from workbench.views.rounding import error_made, histogram_in_steps, relative_errors
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import drawn_fingerprint
from workbench.widgets.panel import Panel, action

_WIDTHS = range(2, 9)
_GROUP_SIZES = (16, 32, 64, 128)
_MOST_LAYERS = 400
_DARKEST = 0.5  # the relative error that has the darkest shade


class _Row(NamedTuple):
    name: str
    weight: Tensor
    schemes: dict[int, Scheme]  # by bits
    grid: Grid | None


class QuantizePanel(Panel):
    """Calls `wb.quantize`, and has its options `bits`, `group_size`, `activations`, `method` and `average_bits`.

    `layer_bits` has the clicked cells by weight, and `drawn` names the weight in the histogram. Other layers that have
    a grid keep it, unless `again`.
    """

    title = "Quantize"
    tab_group = "Compress"
    position = 48
    bits = traitlets.Int(4, min=2, max=8).tag(sync=True)
    group_size = traitlets.Int(None, allow_none=True).tag(sync=True)
    activations = traitlets.Bool(False).tag(sync=True)
    method = traitlets.Unicode("gptq").tag(sync=True)  # with calibration data
    average_bits = traitlets.Float(None, allow_none=True).tag(sync=True)
    again = traitlets.Bool(False).tag(sync=True)
    layer_bits = traitlets.Dict().tag(sync=True)
    drawn = traitlets.Unicode("").tag(sync=True)

    _errors: tuple[Hashable, list[list[float]]] | None = None
    _kept_rows: tuple[object, list[_Row]] | None = None
    _adopted: object = None
    _spread: object = None  # the `_question` that Spread last answered

    def draw(self) -> Iterator[Block | None]:
        self._adopt_present_grids()
        sizes = sorted({*_GROUP_SIZES, self.group_size or _GROUP_SIZES[0]})
        form = blocks.row(
            blocks.choice("bits", "Bits", _WIDTHS),
            blocks.choice("group_size", "Scale", {None: "per channel"} | {n: f"per {n} inputs" for n in sizes}),
            blocks.checkbox("activations", "int8 activations"),
            blocks.choice("method", "Method", ["gptq", "round"]) if self._is_calibrated else None,
        )
        try:
            rows = self._rows()
        except WorkbenchError as refusal:
            yield from (self.heading(), form, blocks.text(str(refusal), "warning"))
            return
        pending, total = self._pending(rows), sum(row.weight.numel() for row in rows)
        schemes = [row.schemes[pending[row.name]] if row.name in pending else _held(row).scheme for row in rows]
        packed = sum(packed_bytes(scheme, row.weight) for row, scheme in zip(rows, schemes, strict=True))
        mean = sum(scheme.bits * row.weight.numel() for row, scheme in zip(rows, schemes, strict=True)) / total
        floats, picked = sum(row.weight.nbytes for row in rows), self.selection.parameters.values()
        # Embeddings stay floats, and in a small language model they are much of the size.
        rest = sum(element_count(each) * each.dtype.itemsize for each in set(picked)) - floats
        yield self.heading(f"{mean:.3g} bits, {bytes_text(floats + rest)} → {bytes_text(packed + rest)} at hand-off")
        yield form
        yield blocks.row(
            blocks.number("average_bits", "Average bits", optional=True),
            blocks.button("Spread", "spread", disabled=self.average_bits is None, hint="Choose bits by sensitivity"),
            blocks.button("Clear", "clear", disabled=not self.layer_bits, hint="Forget the clicked cells"),
            blocks.button("Apply", "apply", primary=True, disabled=not pending),
        )
        if held := sum(row.grid is not None for row in rows):
            yield blocks.row(
                blocks.checkbox("again", f"Quantize again the {counted(held, 'tensor')} with a grid"),
                blocks.button("Release grids", "release", hint="Let the weights leave their grids"),
            )
        if any(row.grid and pending.get(row.name, 0) > row.grid.scheme.bits for row in rows):
            yield blocks.text("More bits do not bring back what was rounded away. Undo first.", "warning")
        row = next((row for row in rows if row.name == self.drawn), rows[0])
        yield _histogram(row, row.schemes[pending[row.name]] if row.name in pending else _held(row))
        if len(rows) > _MOST_LAYERS:
            yield blocks.text(f"The first {_MOST_LAYERS} are listed. Pick others in the tree.", "muted")
        yield self._heat_map(rows[:_MOST_LAYERS], [scheme.bits for scheme in schemes])

    def _options(self) -> dict[str, Any]:
        return {"group_size": self.group_size, "activations": self.activations}

    @property
    def _is_calibrated(self) -> bool:
        return calibration_of(self.live.editor.context) is not None

    def _adopt_present_grids(self) -> None:
        """Once, so that a click on a layer that a cell has quantized changes only its bits."""
        schemes = (grid.scheme for grid in GRIDS.by_name(self.outline.tree).values())
        usual = Counter((each.group_size, each.activations) for each in schemes).most_common(1)
        if usual and usual[0][0] != self._adopted:
            self.group_size, self.activations = self._adopted = usual[0][0]

    def _rows(self) -> list[_Row]:
        conditions = (self.outline, self.selection.roots, self._options())
        if self._kept_rows is None or self._kept_rows[0] != conditions:
            self._kept_rows = conditions, self._planned_rows()
        return self._kept_rows[1]

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._kept_rows = self._errors = None  # they hold the weights

    def _planned_rows(self) -> list[_Row]:
        context = self.live.editor.context
        edits = {bits: Quantize(self.target, bits, **self._options()).resolve(context) for bits in _WIDTHS}
        plans, tree = {bits: edit.schemes(context, []) for bits, edit in edits.items()}, context.tree()
        weights = {name: tree.tensors[name].tensor for name in plans[_WIDTHS[0]]}
        return [
            _Row(name, weight, {bits: plan[name] for bits, plan in plans.items()}, GRIDS.of(tree, weight))
            for name, weight in weights.items()
        ]

    def _pending(self, rows: list[_Row]) -> dict[str, int]:
        """The bits that Apply would give."""
        wanted = ((row, self.layer_bits.get(row.name, self._usual_bits(row))) for row in rows)
        return {row.name: bits for row, bits in wanted if self.again or not row.grid or bits != row.grid.scheme.bits}

    def _usual_bits(self, row: _Row) -> int:
        return row.grid.scheme.bits if row.grid and not self.again else self.bits

    def _errors_of(self, row: _Row) -> list[float]:
        """The weights from before a grid are gone, so the error that it has made is estimated, and stays in each."""
        errors = relative_errors(row.weight, list(row.schemes.values()))
        if row.grid is None:
            return errors
        mask = MASKS.of(self.outline.tree, row.weight)
        made = error_made(row.weight, row.grid, mask.count() if mask else 0)
        return [
            made if n == row.grid.scheme.bits else math.hypot(made, e) for n, e in zip(_WIDTHS, errors, strict=True)
        ]

    def _heat_map(self, rows: list[_Row], bits: list[int]) -> Block:
        conditions = (drawn_fingerprint(self.outline), *((row.name, row.grid, *row.schemes.values()) for row in rows))
        if self._errors is None or self._errors[0] != conditions:
            self._errors = conditions, [self._errors_of(row) for row in rows]
        errors = self._errors[1]
        return blocks.heat_map(
            [_label(row) for row in rows],
            [f"{count} bits" if count == _WIDTHS[0] else str(count) for count in _WIDTHS],
            [[min(each / _DARKEST, 1) if math.isfinite(each) else 0 for each in row] for row in errors],
            [[_error_text(each, row) for each in own] for row, own in zip(rows, errors, strict=True)],
            label="Relative error of rounding. A click sets a layer's bits.",
            chosen=[(number, _WIDTHS.index(count)) for number, count in enumerate(bits[: len(rows)])],
            action="pick_cell",
        )

    @action
    def pick_cell(self, row: int, column: int) -> None:
        picked, bits = self._rows()[row], _WIDTHS[column]
        others = {name: each for name, each in self.layer_bits.items() if name != picked.name}
        is_usual = bits == self.bits == self._usual_bits(picked)
        self.layer_bits, self.drawn = others if is_usual else {**others, picked.name: bits}, picked.name
        self.live.highlight([_label(picked)])

    @action
    def spread(self) -> Report:
        report: Report = self.wb.quantize(self.target, **self._options(), average_bits=self.average_bits, dry_run=True)
        self.layer_bits = dict(report.result["budget"]["bits"])
        self._spread = self._question()
        return Report("The cells have the budget's bits. Change any, then apply.", notes=report.notes)

    def _question(self) -> object:
        """While it stays the same, `average_bits` gives the cells that are on screen."""
        context = self.live.editor.context
        data = (id(calibration_of(context)), id(context.example), self.selection.roots)
        return fingerprint(context), data, self.average_bits, self._options(), dict(self.layer_bits)

    @action
    def clear(self) -> None:
        self.layer_bits = {}
        self.live.highlight_coupled()

    @action
    def apply(self) -> Report:
        rows = self._planned_rows()
        pending = self._pending(rows)
        unusual = {name: bits for name, bits in pending.items() if bits != self.bits}
        asked: dict[str, Any] = {"bits": pending}
        if self._spread is not None and self._spread == self._question():
            asked = {"average_bits": self.average_bits}
        elif len(pending) == len(rows) and not unusual:
            asked = {"bits": self.bits}
        elif len(pending) == len(rows) and self.target is None:
            asked = {"bits": {"": self.bits, **unusual}}
        method = self.method if self._is_calibrated else None
        report: Report = self.wb.quantize(self.target, **asked, **self._options(), method=method)
        self.again = False  # the cells stay, to be adjusted after an undo
        return report

    @action
    def release(self) -> Report:
        return self.wb.release_grids(self.target)


def _held(row: _Row) -> Grid:
    assert row.grid is not None
    return row.grid


def _error_text(error: float, row: _Row) -> str:
    return "≈" * bool(row.grid) + percent(error, int(error < 0.0995)) if math.isfinite(error) else "–"


def _label(row: _Row) -> str:
    return row.name.removesuffix(".weight")


def _histogram(row: _Row, grid: Grid | Scheme) -> Block:
    if row.weight.is_meta or not bool(row.weight.isfinite().all()):
        return blocks.text(f"{_label(row)} has no finite values to draw.", "muted")
    counts, low, high = histogram_in_steps(row.weight, grid)
    scheme, verb = (grid.scheme, "is on") if isinstance(grid, Grid) else (grid, "goes onto")
    first, last = scheme.code_range
    label = f"{_label(row)} {verb} these {last - first + 1} codes."
    return blocks.histogram(counts, low, high, label=label, grid=range(first, last + 1))
