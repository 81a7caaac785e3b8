"""matplotlib figures of a model. Each draws on `ax`, or on a figure of its own that pyplot does not hold on to."""

import io
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent
from workbench.surgery.rates.groups import ParamGroup
from workbench.tensors.statistics import Statistics

# Okabe and Ito's palette, which people with any common color blindness can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Shows as a picture even before pyplot has set up the notebook's backend."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def figure_for(ax: Axes | None, height: float = 3.2) -> tuple[Figure, Axes]:
    if ax is None:
        ax = _NotebookFigure(figsize=(7, height), layout="constrained").subplots()
        ax.spines[["top", "right"]].set_visible(False)
    elif not isinstance(ax, Axes):
        raise WorkbenchError(f"ax must be one matplotlib Axes, but it is a {type(ax).__name__}.")
    figure = ax.figure.figure  # of a subfigure, the whole one
    assert isinstance(figure, Figure)
    return figure, ax


def plain(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def plot_sparsity(table: pd.DataFrame, ax: Axes | None) -> Figure:
    labeled = len(table) <= 80
    figure, ax = figure_for(ax, height=1.1 + 0.17 * len(table) if labeled else 5)
    ax.barh(range(len(table)), table["sparsity"], height=0.75 if labeled else 1, color=COLORS[0])
    if labeled:
        ax.set_yticks(range(len(table)), [plain(name.removesuffix(".weight")) for name in table.index], fontsize=8)
    else:
        ax.set_ylabel("tensor, in model order")
    total = table["zeros"].sum() / max(table["weights"].sum(), 1)
    ax.axvline(total, color=COLORS[1], linestyle="--")
    ax.set(xlim=(0, 1), ylim=(max(len(table), 1) - 0.4, -0.6), xlabel="zeros", title=f"{percent(total)} zero in all")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_weights(statistics: Statistics, title: str, ax: Axes | None) -> Figure:
    figure, ax = figure_for(ax)
    counts, edges = statistics.histogram(120)
    ax.stairs(counts, edges, fill=True, color=COLORS[0])
    left_out = [f"{percent(statistics.sparsity)} zero"] * bool(statistics.zeros)
    left_out += [f"{statistics.nans + statistics.infinities:,} not finite"] * bool(
        statistics.nans + statistics.infinities
    )
    ax.set(
        xlabel="value",
        ylabel="weights" + ", from a sample" * statistics.estimated,
        title=plain(title) + (f" ({', '.join(left_out)}, not drawn)" if left_out else ""),
    )
    ax.title.set_wrap(True)
    return figure


def plot_rates(groups: Sequence[ParamGroup], ax: Axes | None) -> Figure:
    figure, ax = figure_for(ax)
    towers: dict[str, list[ParamGroup]] = {}
    for group in groups:
        if group.depth is not None:
            towers.setdefault(group.tower, []).append(group)
    colors = iter(COLORS * (len(groups) + 1))
    for tower, members in towers.items():
        points = sorted({(group.depth or 0, group.lr) for group in members})
        ax.plot(*zip(*points, strict=True), marker="o", color=next(colors), label=plain(tower or "by depth"))
    flat = {group.lr: group.name for group in reversed(groups) if group.depth is None}
    for lr, name in reversed(flat.items()):
        ax.axhline(lr, linestyle="--", color=next(colors), label=plain(name))
    ax.set(xlabel="depth", ylabel="learning rate", yscale="log" if groups and all(g.lr for g in groups) else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(towers) > 1 or flat:
        ax.legend(frameon=False)
    return figure
