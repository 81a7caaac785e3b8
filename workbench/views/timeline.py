"""A run as tables and as text."""

import math
import re
import statistics
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from workbench.base.errors import quoted
from workbench.base.formatting import counted, percent
from workbench.training.timeline.history import MEASURES, RunHistory
from workbench.training.timeline.measuring import Cell
from workbench.views.listing import MOST_ROWS, Listing, printable

if TYPE_CHECKING:
    import pandas as pd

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
