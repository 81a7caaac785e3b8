"""Tables and figures of a model's quality: over the history, layer by layer, and against its size."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from workbench.analysis.calibration.block_change import BlockChange
from workbench.analysis.measure.metric import DRIFTS, value_text
from workbench.base.formatting import percent
from workbench.editing.quality import Reading
from workbench.surgery.sensitivity.scan import Scan
from workbench.surgery.shrinking.report import BUDGETS, Curve
from workbench.views.plots import COLORS, figure_for, plain
from workbench.views.quality_scale import strengths

_LABELLED = 80


def history_table(readings: Sequence[Reading], metric: str) -> pd.DataFrame:
    table = pd.DataFrame(readings, columns=list(Reading._fields)).rename_axis("step")
    table.attrs["metric"] = metric
    return table.assign(change=table["value"] - readings[0].value)


def block_table(changes: Sequence[BlockChange]) -> pd.DataFrame:
    return (
        pd.DataFrame(changes, columns=list(BlockChange._fields)).set_index("block").sort_values("score", kind="stable")
    )


def sensitivity_table(scan: Scan) -> pd.DataFrame:
    rows = [[scan.values.get((name, amount), math.nan) for amount in scan.amounts] for name in scan.rows]
    table = pd.DataFrame(rows, index=pd.Index(list(scan.rows), name=scan.by), columns=list(scan.amounts), dtype=float)
    table["locked"] = pd.Series([row.locked for row in scan.rows.values()], table.index, dtype=object)
    table.attrs |= {"metric": scan.metric, "baseline": scan.baseline}
    return table


def plot_history(readings: Sequence[Reading], metric: str, ax: Axes | None) -> Figure:
    figure, ax = figure_for(ax)
    ax.axhline(readings[0].value, color="0.6", linestyle="--", linewidth=1)
    ax.plot([reading.value for reading in readings], marker="o", color=COLORS[0])
    if len(readings) <= 12:
        ax.set_xticks(range(len(readings)), [plain(_step_name(reading.edit)) for reading in readings])
    else:
        ax.set_xlabel("step")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    _label_metric(ax, metric)
    return figure


def plot_sensitivity(scan: Scan, ax: Axes | None) -> Figure:
    labeled = len(scan.rows) <= _LABELLED
    figure, ax = figure_for(ax, height=1.1 + 0.2 * len(scan.rows) if labeled else 6)
    shades = np.array(strengths(scan), float)
    ax.imshow(shades, cmap="Oranges", vmin=0, vmax=1.25, aspect="auto", interpolation="nearest")
    ax.set_xticks(range(len(scan.amounts)), [percent(amount) for amount in scan.amounts])
    if labeled:
        ax.set_yticks(range(len(scan.rows)), [plain(name) for name in scan.rows], fontsize=8)
    for y, (name, row) in enumerate(scan.rows.items()):
        if row.locked:
            ax.axhspan(y - 0.5, y + 0.5, facecolor="0.85", linewidth=0)
        cells = [(x, scan.values.get((name, amount), math.nan)) for x, amount in enumerate(scan.amounts)]
        texts = [(x, value_text(scan.metric, value)) for x, value in cells]
        for x, text in ([((len(cells) - 1) / 2, "locked")] if row.locked else texts) if labeled else ():
            ax.text(x, y, text, ha="center", va="center", fontsize=8, color="black")
    now = "" if scan.metric in DRIFTS else f" (now {value_text(scan.metric, scan.baseline)})"
    ax.set(xlabel=f"share {'removed' if scan.by == 'group' else 'zeroed'}", title=plain(scan.metric) + now)
    return figure


def plot_tradeoff(curve: Curve, ax: Axes | None) -> Figure:
    figure, ax = figure_for(ax)
    shares, values = [getattr(point, curve.budget) for point in curve.points], [point.value for point in curve.points]
    ax.plot(shares, values, marker="o", color=COLORS[0])
    for share, point in zip(shares, curve.points, strict=True):
        ax.annotate(f"{1 / point.latency:.1f}×", (share, point.value), (0, 8), textcoords="offset points", ha="center")
        if point is curve.chosen:
            ax.plot(share, point.value, "o", markersize=10, color=COLORS[1])
    ax.set(xlabel=f"{BUDGETS[curve.budget]} kept, with the measured speed", xlim=(1.05, 0))
    ax.margins(y=0.2)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    _label_metric(ax, curve.metric)
    return figure


def _step_name(code: str) -> str:
    """'wb.prune(amount=0.5)' as 'prune'."""
    return code.removeprefix("with ").removeprefix("wb.").partition("(")[0]


def _label_metric(ax: Axes, metric: str) -> None:
    ax.set_ylabel(plain(metric))
    if metric in DRIFTS:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
