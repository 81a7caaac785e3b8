"""A run as tables, as text, and as the cells of the heat map that its widget and its figure both draw."""

import math
import os
import re
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, percent
from workbench.checkpoints.rules import Patterns, as_patterns, matching
from workbench.training.timeline.history import MEASURES, RunHistory
from workbench.training.timeline.measuring import Cell
from workbench.views.listing import MOST_ROWS, Listing, printable
from workbench.views.name_tree import sections_of

if TYPE_CHECKING:
    import pandas as pd

MOST_CELLS = 300, 400  # down and across; with more, a cell shows the highest code of several
NAMED_ROWS = 40
SHADES = 64
# ColorBrewer's YlGnBu, which keeps its order in gray and has none of the colors of the marks.
_RAMP = ("#ffffd9", "#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4", "#1d91c0", "#225ea8", "#253494", "#081d58")
_UNMOVED, _LOWEST = 1, 2  # code 0 is an empty cell
_UNREADABLE, _FROM_ZERO, _RESHAPED, _NONFINITE = range(_LOWEST + SHADES, _LOWEST + SHADES + 4)
_MARKS = {
    _UNMOVED: ("unchanged", "#b4b4b4"),
    _UNREADABLE: ("unreadable", "#6e6e6e"),
    _FROM_ZERO: ("from zero", "#E69F00"),
    _RESHAPED: ("reshaped", "#CC79A7"),
    _NONFINITE: ("NaN or Inf", "#D55E00"),
}
_MOST_SKIPPED = 5
_MOST_STOPS = 2
_MOST_POINTS = 1000


def titles(run: RunHistory) -> dict[str, str]:
    """The measures that a heat map can show."""
    return {
        "speed": f"relative change per {run.axis}" + " number" * (run.axis == "checkpoint"),
        "change": "relative change since the last checkpoint",
        "norm": "norm",
        "growth": "norm, as a multiple of the first",
        "zeros": "zeros",
    }


def value_text(measure: str, value: float) -> str:
    if math.isnan(value):
        return ""
    if measure in ("norm", "growth"):
        return f"{value:.4g}" + "×" * (measure == "growth")
    return "from zero" if math.isinf(value) else percent(value, None) if value < 100 else f"{value:.2g}×"


def layer_table(run: RunHistory, measure: str | None) -> "pd.DataFrame":
    import pandas as pd

    layers, steps = pd.Index(run.layers, name="layer"), pd.Index(run.steps, name=run.axis)
    if measure is not None:
        return pd.DataFrame(run._measure_of(measure), layers, steps)
    columns = {name: run._measure_of(name).T.ravel() for name in MEASURES} | {"status": run._field("status").T.ravel()}
    table = pd.DataFrame(columns, pd.MultiIndex.from_product([steps, layers])).astype({"nonfinite": int})
    return table[table["status"] != "absent"]


def metric_table(run: RunHistory) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(run._curves, columns=metric_names(run), dtype=float).sort_index().rename_axis(run.axis)


def metric_names(run: RunHistory) -> list[str]:
    """Those that judge the model come first, and those of them that are on held-out data before the others."""

    def rank(name: str) -> list[bool]:
        return [not re.search(kind, name, re.I) for kind in ("loss|metric|acc|top|score", r"val|metric")]

    return sorted(run._curves, key=rank)


def curve(run: RunHistory, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A metric against the index of the checkpoint, between the first and the last. A long log keeps its extremes."""
    points = sorted(point for point in run._curves[name].items() if run.steps[0] <= point[0] <= run.steps[-1])
    steps, values = np.array(points, float).reshape(-1, 2).T
    if len(points) > _MOST_POINTS:
        bins = np.array_split(np.arange(len(points)), _MOST_POINTS // 2)
        kept = np.unique([[each[values[each].argmin()], each[values[each].argmax()]] for each in bins])
        steps, values = steps[kept], values[kept]
    return np.asarray(np.interp(steps, run.steps, np.arange(len(run.steps)))), values


def cell_text(run: RunHistory, layer: str, column: int) -> str:
    cell = run._cells[column].get(layer, Cell())
    parts: list[str] = [cell.status] * (cell.status != "compared" and (column > 0 or cell.status != "new"))
    parts += [f"{cell.nonfinite:,} NaN or Inf"] * bool(cell.nonfinite)
    if not math.isnan(cell.change):
        moved = f"moved {value_text('change', cell.change)}" if cell.change else "unchanged"
        parts.append(f"{moved} since {run.axis} {run.steps[column - 1]:,}")
    parts += [f"{name} {text}" for name in ("norm", "zeros") if (text := value_text(name, getattr(cell, name)))]
    return " · ".join([*parts, printable(run.paths[column].name)])


def headline(run: RunHistory) -> list[str]:
    span = (
        f"{run.axis}s {run.steps[0]:,} to {run.steps[-1]:,}" if len(run.steps) > 1 else f"{run.axis} {run.steps[0]:,}"
    )
    parts = [str(run.folder), counted(len(run.steps), "checkpoint"), span, counted(len(run.layers), "layer")]
    parts += [f"{len(run.skipped):,} left out"] * bool(run.skipped)
    if first := run.first_nonfinite:
        return [*parts, f"NaN or Inf at {run.axis} {first[0]:,}"]
    is_known = not run.skipped and all(cell.status != "unreadable" for cells in run._cells for cell in cells.values())
    return [*parts, "no NaN in the weights" if is_known else "no NaN in the weights that were read"]


def notes(run: RunHistory) -> list[str]:
    found = []
    if first := run.first_nonfinite:
        (step, layers), column = first, run.steps.index(first[0])
        clean = f" There is none at {run.axis} {run.steps[column - 1]:,}." if column else ""
        where = f"{counted(len(layers), 'layer')}: {quoted(layers)}"
        found.append(f"NaN or Inf first appears at {run.axis} {step:,}, in {where}.{clean}")
    for step, layers in list(run._stopped().items())[:_MOST_STOPS]:
        found.append(f"{counted(len(layers), 'layer')} stopped moving by {run.axis} {step:,}: {quoted(layers)}.")
    found += [f"Left out: {why}" for why in list(run.skipped.values())[:_MOST_SKIPPED]]
    found += [f"{len(run.skipped) - _MOST_SKIPPED:,} more are in .skipped."] * (len(run.skipped) > _MOST_SKIPPED)
    if copies := [f"'{copy.name}' is '{original.name}'" for copy, original in run.duplicates.items()]:
        found.append(f"Shown once: {', '.join(copies[:4])}{', and so on' * (len(copies) > 4)}.")
    return found + run.notes


def listing(run: RunHistory, most: int = MOST_ROWS) -> Listing:
    """A row for each checkpoint, or for `most` of them."""
    first = run.first_nonfinite
    columns = {*np.linspace(0, len(run.steps) - 1, min(most, len(run.steps))).round().astype(int).tolist()}
    shown = sorted(columns | ({run.steps.index(first[0])} if first else set()))
    metrics = [name for name in metric_names(run) if not run._curves[name].keys().isdisjoint(run.steps)][:2]
    rows = []
    for column in shown:
        cells, step = run._cells[column], run.steps[column]
        changes = {layer: cell.change for layer, cell in cells.items() if not math.isnan(cell.change)}
        median = value_text("change", statistics.median(changes.values())) if changes else ""
        top = max(changes, key=changes.__getitem__, default=None)
        moved = f"{top} {value_text('change', changes[top])}" if top is not None and changes[top] else ""
        kinds = ["NaN or Inf" if cell.nonfinite else cell.status for cell in cells.values()]
        kinds += ["removed"] * len(run._cells[column - 1].keys() - cells.keys() if column else ())
        notable = ("NaN or Inf", "unreadable", *(("reshaped", "new", "removed") if column else ()))
        events = ", ".join(f"{kinds.count(kind):,} {kind}" for kind in notable if kind in kinds)
        scores = [f"{run._curves[name][step]:.4g}" if step in run._curves[name] else "" for name in metrics]
        rows.append([f"{step:,}", *scores, median, moved, events])
    headings = [run.axis.capitalize(), *map(printable, metrics), "Median change", "Moved most", "Layers"]
    thinned = [f"These are {len(shown)} of the {len(run.steps):,} checkpoints."] * (len(shown) < len(run.steps))
    names = [(1, run.paths[column].name) for column in shown]
    return Listing(headline(run), names, headings, rows, headings[:-2], thinned + notes(run))


class Band(NamedTuple):
    """A label beside the rows from `start` up to `stop`, and the path that they share."""

    start: float
    stop: float
    label: str
    path: str


@dataclass
class HeatMap:
    """`codes` index `palette()`. `pooled` has a cell for each `stride` of them, down and across."""

    measure: str
    layers: list[str]
    codes: NDArray[np.uint8]
    scale: list[str]  # the values at the bottom, the middle and the top of the shades

    @property
    def stride(self) -> list[int]:
        return [math.ceil(size / most) for size, most in zip(self.codes.shape, MOST_CELLS, strict=True)]

    @property
    def pooled(self) -> NDArray[np.uint8]:
        codes = self.codes
        for axis, stride in enumerate(self.stride):
            codes = np.maximum.reduceat(codes, np.arange(0, codes.shape[axis], stride), axis)
        return codes

    def shown_at(self, row: int, column: int) -> tuple[str, int]:
        """The layer and the checkpoint that a pooled cell has its color from."""
        down, across = self.stride
        block = self.codes[row * down : (row + 1) * down, column * across : (column + 1) * across]
        below, right = divmod(int(block.argmax()), block.shape[1])
        return self.layers[row * down + below], column * across + right

    @property
    def first_nonfinite(self) -> tuple[int, int] | None:
        """The pooled cell to ring, since one cell among thousands is easy to miss."""
        columns, rows = np.nonzero(self.pooled.T == _NONFINITE)
        return (int(rows[0]), int(columns[0])) if len(rows) else None

    @property
    def marks(self) -> list[tuple[str, str]]:
        return [mark for code, mark in _MARKS.items() if (self.codes == code).any()]

    def bands(self) -> list[Band]:
        """Each layer if there is room, or else each part of the model. The path that all share is left out."""
        layers = self.layers
        paths = layers if len(layers) <= NAMED_ROWS else [".".join(section) for section in sections_of(layers)]
        shared = os.path.commonprefix(paths).rpartition(".")[0]  # noqa: RUF071
        if any(path.removeprefix(f"{shared}.")[:1].isdigit() for path in paths):  # a number alone says too little
            shared = shared.rpartition(".")[0]
        starts = [row for row, path in enumerate(paths) if not row or path != paths[row - 1]]
        return [
            Band(start / self.stride[0], stop / self.stride[0], printable(label), paths[start])
            for start, stop in zip(starts, [*starts[1:], len(paths)], strict=True)
            for label in [paths[start].removeprefix(f"{shared}.")]
        ]


def palette() -> list[str]:
    stops = np.array([list(bytes.fromhex(color[1:])) for color in _RAMP])
    at = np.linspace(0, len(stops) - 1, SHADES)
    shades = np.array([np.interp(at, range(len(stops)), channel) for channel in stops.T]).T.round().astype(np.uint8)
    unmoved, *marks = (color for _, color in _MARKS.values())
    return ["#00000000", unmoved, *(f"#{shade.tobytes().hex()}" for shade in shades), *marks]


def heat_map(run: RunHistory, measure: str | None, target: Patterns | None) -> HeatMap:
    measure = measure or ("speed" if len(run.steps) > 1 else "norm")
    if measure not in titles(run):
        raise WorkbenchError(f"measure must be {quoted(titles(run), 9, 'or')}, but it is {measure!r}.")
    wanted = {name for pattern in as_patterns(target) for name in matching(pattern, run.layers, str(run.folder))}
    if not (rows := [row for row, layer in enumerate(run.layers) if layer in wanted or not wanted]):
        raise WorkbenchError(f"The checkpoints of '{run.folder}' hold no floating-point weights.")
    values, status = run._measure_of(measure)[rows], run._field("status")[rows]
    with np.errstate(all="ignore"):
        scaled = values if measure == "zeros" else np.log(values)
        known = scaled[np.isfinite(scaled)]
        # One layer that explodes must not flatten the shades of all the others.
        low, high = np.quantile(known, [0.01, 0.99], method="nearest") if known.size else (0.0, 0.0)
        if measure == "zeros":
            low, high = 0.0, known.max(initial=0.0) or 1.0
        shares = np.nan_to_num((scaled - low) / (high - low), nan=0.5).clip(0, 1)
    codes = np.where(np.isnan(values), 0, _LOWEST + (shares * (SHADES - 1)).round()).astype(np.uint8)
    if measure in ("speed", "change"):
        codes[values == 0], codes[np.isinf(values)], codes[status == "reshaped"] = _UNMOVED, _FROM_ZERO, _RESHAPED
    codes[status == "unreadable"] = _UNREADABLE
    codes[run._measure_of("nonfinite")[rows] > 0] = _NONFINITE
    ends = np.linspace(low, high, 3) if measure == "zeros" else np.exp(np.linspace(low, high, 3))
    scale = [value_text(measure, end) for end in ends] if known.size else []
    if scale:
        scale[0], scale[2] = "≤ " * bool(known.min() < low) + scale[0], "≥ " * bool(known.max() > high) + scale[2]
    return HeatMap(measure, [run.layers[row] for row in rows], codes, scale)
