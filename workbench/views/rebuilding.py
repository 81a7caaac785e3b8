"""A table and figures of activations, and the spectrum of a weight."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from workbench.analysis.measure.activations import OutputSummary
from workbench.base.formatting import percent
from workbench.model.structure.tree import Layer
from workbench.surgery import low_rank
from workbench.views.plots import COLORS, figure_for, plain


def activation_table(found: Mapping[str, OutputSummary]) -> pd.DataFrame:
    columns = ["shape", "mean", "std", "zeros", "not_finite", "channels", "dead", "dead_channels"]
    rows = [[a.shape, a.mean, a.std, a.zeros, a.not_finite, a.channels, len(a.dead), a.dead] for a in found.values()]
    return pd.DataFrame(rows, pd.Index(list(found), name="path"), columns)


def plot_activations(path: str, found: OutputSummary, ax: Axes | None) -> Figure:
    figure, ax = figure_for(ax)
    ax.stairs(found.counts, found.edges, fill=True, color=COLORS[0])
    facts = f"{percent(found.zeros)} zero (not drawn), {len(found.dead):,} of {found.channels:,} channels dead"
    ax.set(xlabel="activation", ylabel="values", title=f"{plain(path or 'the model')}: {facts}")
    return figure


def plot_spectrum(layer: Layer, ax: Axes | None) -> Figure:
    values, limit = low_rank.singular_values(layer), low_rank.break_even(layer)
    figure, ax = figure_for(ax)
    ranks = np.arange(1, len(values) + 1)
    ax.stairs(
        values / (values[0] or 1),
        np.arange(len(values) + 1) + 0.5,
        fill=True,
        color=COLORS[0],
        label="singular value, of the largest",
    )
    ax.plot(ranks, low_rank.kept_energy(values), color=COLORS[1], label="energy kept")
    ax.axvline(limit + 0.5, color="0.4", linestyle="--", label=f"smaller up to rank {limit:,}")
    ax.set(xlabel="rank", xlim=(0.5, len(values) + 0.5), ylim=(0, 1.02), title=plain(layer.path))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="center right", fontsize=8, framealpha=0.9, edgecolor="none")
    return figure
