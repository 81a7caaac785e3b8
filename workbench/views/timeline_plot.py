"""The matplotlib figure of a run."""

import math

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.checkpoints.rules import Patterns
from workbench.training.timeline.history import RunHistory
from workbench.views import plots, timeline, timeline_map
from workbench.views.listing import printable

_LONGEST_LABEL = 36
_METRIC_INCHES = 0.8


def plot_timeline(
    run: RunHistory, measure: str | None, target: Patterns | None, metric: str | None, ax: Axes | None
) -> Figure:
    cells, metrics = timeline_map.heat_map(run, measure, target), timeline.metric_names(run)
    if metric is not None and metric not in metrics:
        hint = did_you_mean(str(metric), metrics) or f" It has {quoted(metrics, 12) or 'none'}."
        raise WorkbenchError(f"The run has no metric {metric!r}.{hint}")
    metric = metric or next(iter(metrics), None)
    pooled, (down, across), colors = cells.pooled, cells.stride, timeline_map.palette()
    inches = min(max(0.15 * len(pooled), 1.6), 6.2)
    figure, ax = plots.figure_for(ax, height=inches + 1 + (_METRIC_INCHES + 0.15) * bool(metric))
    top = ax
    if metric and (place := ax.get_subplotspec()):
        grid = place.subgridspec(2, 1, height_ratios=[_METRIC_INCHES, inches], hspace=0.02)
        ax.set_subplotspec(grid[1])
        top = ax.figure.add_subplot(grid[0], sharex=ax)
        _plot_metric(top, run, metric)
    extent = (-0.5, pooled.shape[1] * across - 0.5, len(pooled), 0)
    ax.imshow(to_rgba_array(colors)[pooled], aspect="auto", interpolation="nearest", extent=extent)
    ax.set(xlim=(-0.5, len(run.steps) - 0.5), xlabel=run.axis)
    _label_rows(ax, cells.bands(), len(pooled) * 0.12 / inches)
    columns = MaxNLocator(6, integer=True).tick_values(0, max(len(run.steps) - 1, 1))
    ticks = [int(column) for column in columns if 0 <= column < len(run.steps)]
    ax.set_xticks(ticks, [f"{run.steps[column]:,}" for column in ticks], fontsize=8)
    if cells.scale:
        shades = ScalarMappable(cmap=ListedColormap(colors[2 : 2 + timeline_map.SHADES]))
        bar = figure.colorbar(shades, cax=ax.inset_axes((1.02, 0, 0.025, 1)))
        bar.set_ticks([0, 0.5, 1], labels=cells.scale, fontsize=8)
    if marks := [Patch(color=color, label=name) for name, color in cells.marks]:
        corner = 0, -0.42 / inches
        ax.legend(handles=marks, frameon=False, fontsize=8, ncols=5, loc="upper left", bbox_to_anchor=corner)
    if first := cells.first_nonfinite:
        ring = {"markersize": 14, "color": plots.COLORS[5], "fillstyle": "none", "markeredgewidth": 1.5}
        ax.plot((first[1] + 0.5) * across - 0.5, first[0] + 0.5, "o", scalex=False, scaley=False, **ring)  # type: ignore[arg-type]
    pooling = f", the highest of each {down}×{across}" if down * across > 1 else ""
    top.set_title(f"Each layer's {timeline.titles(run)[cells.measure]}{pooling}", loc="left", fontsize=10)
    return figure


def _plot_metric(ax: Axes, run: RunHistory, metric: str) -> None:
    x, y = timeline.curve(run, metric)
    ax.plot(x, y, color=plots.COLORS[0], linewidth=1, marker="." if len(x) <= 60 else "")
    ax.set_ylabel(plots.plain(printable(metric)), fontsize=8, rotation=0, ha="right")
    ax.tick_params(labelbottom=False, labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)


def _label_rows(ax: Axes, bands: list[timeline_map.Band], room: float) -> None:
    """`room` is the height of a label, in rows."""
    labels, last = {}, -math.inf
    for start, stop, label, _ in bands:
        if (middle := (start + stop) / 2) - last >= room:
            last, cut = middle, len(label) > _LONGEST_LABEL
            labels[middle] = plots.plain(f"…{label[1 - _LONGEST_LABEL :]}" if cut else label)
    ax.set_yticks(list(labels), list(labels.values()), fontsize=7.5)
    ax.set_yticks([band.start for band in bands], minor=True)
    ax.tick_params(axis="y", which="major", length=0, pad=5)
