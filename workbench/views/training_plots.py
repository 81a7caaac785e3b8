"""Figures of schedules and of a watched run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from workbench.base.errors import WorkbenchError
from workbench.training.gradual import EditSchedule
from workbench.training.rate_schedules import RateSchedule
from workbench.training.watching import Watcher
from workbench.views.plots import COLORS, figure_for, plain

Curves = Mapping[str, Sequence[float]]


def plot_schedule(schedule: Any, ax: Axes | None) -> Figure:
    if not isinstance(schedule, RateSchedule | EditSchedule):
        raise WorkbenchError(
            f"plot_schedule draws the schedules of workbench.training, not a {type(schedule).__name__}."
        )
    figure, ax = figure_for(ax)
    (quantity, curves), *others = schedule.preview().items()
    stepwise = isinstance(schedule, EditSchedule)
    _draw(ax, range(max(map(len, curves.values()))), curves, stepwise=stepwise)
    ax.set(ylabel=quantity, ylim=(0, 1.02) if stepwise else (0, None))
    if stepwise:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    for quantity, curves in others:
        twin = ax.twinx()
        twin.plot(*curves.values(), color="0.45", linestyle="--")
        twin.set_ylabel(f"{quantity} (dashed)", color="0.35")
        twin.spines["top"].set_visible(False)
    return figure


def plot_watch(watcher: Watcher, quantity: str, ax: Axes | None) -> Figure:
    figure, ax = figure_for(ax)
    samples = watcher.samples
    steps = [sample.step for sample in samples]
    if quantity == "rates":
        names = dict.fromkeys(name for sample in samples for name in sample.rates)
        curves = {name: [sample.rates.get(name, np.nan) for sample in samples] for name in names}
        _draw(ax, steps, dict(sorted(curves.items(), key=lambda item: item[1][-1])))
        ax.set(ylabel="learning rate", ylim=(0, None))
    elif quantity in ("layer_norms", "update_ratios"):
        norms, is_ratio = getattr(samples[-1], quantity), quantity == "update_ratios"
        heights = [value if np.isfinite(value) else np.nan for value in norms.values()]
        ax.bar(range(len(norms)), heights, color=COLORS[0], log=is_ratio and any(value > 0 for value in heights))
        shown = range(0, len(norms), len(norms) // 24 + 1)
        ax.set_xticks(shown, [plain(list(norms)[index]) for index in shown], rotation=60, ha="right", fontsize=7)
        ax.set(ylabel=f"{'update-to-weight ratio' if is_ratio else 'gradient norm'} at step {steps[-1]:,}")
        return figure
    else:
        _draw(ax, steps, {quantity: [getattr(sample, quantity) for sample in samples]})
        ax.set(ylabel=quantity.replace("_", " "), ylim=(0, 1 if quantity == "sparsity" else None))
        if quantity == "sparsity":
            ax.yaxis.set_major_formatter(PercentFormatter(1))
    for step in {each.step for each in watcher.steered}:
        ax.axvline(step, color="0.5", linestyle=":", linewidth=1)
    return figure


def _draw(ax: Axes, steps: Sequence[int], curves: Curves, *, stepwise: bool = False) -> None:
    """Curves that coincide are drawn once. Many get a graded color, and only the outermost a label."""
    distinct = list(
        {np.asarray(values).tobytes(): (name, values) for name, values in reversed([*curves.items()])}.values()
    )
    distinct.reverse()
    few = len(distinct) <= len(COLORS)
    for index, (name, values) in enumerate(distinct):
        color = COLORS[index] if few else colormaps["viridis"](0.9 * index / (len(distinct) - 1))
        label = plain(name) if few or index in (0, len(distinct) - 1) else None
        style = "steps-post" if stepwise else "default"
        ax.plot(steps, values, color=color, label=label, drawstyle=style, marker="o" if len(steps) == 1 else "")
    ax.set_xlabel("step")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(distinct) > 1:
        ax.legend(frameon=False, fontsize=8, reverse=True)
