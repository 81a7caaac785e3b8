"""matplotlib figures of a checkpoint and of a diff."""

import itertools
import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.compare import Comparison
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.rules import Patterns, as_patterns, matching
from workbench.checkpoints.summary import histogram_of
from workbench.views import plots
from workbench.views.checkpoint_outline import CheckpointOutline, unreadable_text
from workbench.views.diff_outline import LOOKS, DiffOutline, change_text, without_measure
from workbench.views.listing import printable
from workbench.views.name_tree import MOST_SECTIONS, sections_of

_MOST_BARS = 200
_NAMED = 3
_MARKERS = {"added": "P", "removed": "X", "reshaped": "D", "unreadable": "s"}


def plot_weights(checkpoint: CheckpointReader, target: Patterns | None, ax: Axes | None) -> Figure:
    outline, patterns = CheckpointOutline(checkpoint, histograms=True), as_patterns(target)
    wanted = {name for pattern in patterns or ["*"] for name in matching(pattern, checkpoint, checkpoint.name)}
    items = outline.to_look_at([item for item, name in enumerate(outline.names) if name in wanted])
    outline.read(items)
    if outline.failures:
        raise WorkbenchError(outline.failure_text())
    if problems := {name: outline.unreadable[name] for name in outline.unreadable if name in wanted}:
        raise WorkbenchError(unreadable_text(problems))
    title = quoted(patterns, 3).replace("'", "") or checkpoint.name
    return plots.plot_weights(histogram_of(outline.summaries(items) or ()), printable(title), ax)


def plot_diff(difference: Comparison, ax: Axes | None) -> Figure:
    figure, ax = plots.figure_for(ax, height=3.8)
    layers = DiffOutline(difference).layers()
    names, changes = list(layers), [tally.change for tally in layers.values()]
    heights = [change.relative if math.isfinite(change.relative) else 0.0 for change in changes]
    top = max(heights, default=0.0) or 1.0
    if len(names) <= _MOST_BARS:
        ax.bar(range(len(names)), heights, color=plots.COLORS[1], zorder=2)
    else:
        ax.stairs(heights, [edge - 0.5 for edge in range(len(names) + 1)], fill=True, color=plots.COLORS[1], zorder=2)

    # What has no finite change to draw gets a mark at its depth.
    for kind, marker in _MARKERS.items():
        if places := [place for place, tally in enumerate(layers.values()) if tally.kinds[kind]]:
            color = plots.COLORS[LOOKS[kind].color]
            ax.scatter(places, [0] * len(places), marker=marker, color=color, label=kind, zorder=4, clip_on=False)
    for label, places in without_measure(changes).items():
        marker = "^" if label == "from zero" else "x"
        ax.scatter(places, [top] * len(places), marker=marker, color="black", label=label, zorder=4)

    highest = sorted((place for place in range(len(names)) if heights[place]), key=lambda place: -heights[place])
    for rank, place in enumerate(highest[:_NAMED]):
        ax.annotate(
            plots.plain(printable(f"{names[place]} {change_text(changes[place])}")),
            (place, heights[place]),
            (place, top * (1.27 - 0.09 * rank)),
            arrowprops={
                "arrowstyle": "-",
                "linewidth": 0.5,
                "color": "gray",
                "relpos": (int(2 * place >= len(names)), 0),
            },
            horizontalalignment="right" if 2 * place >= len(names) else "left",
            fontsize=8,
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
            zorder=5 + rank,
        )
    _label_sections(ax, names)
    ax.set(xlim=(-0.8, len(names) - 0.2 if names else 1), ylim=(0, top * 1.36), ylabel="‖b − a‖ / ‖a‖")
    moved = sum(bool(change.differing) for change in changes)
    ax.set_title(f"{moved:,} of {len(names):,} layers moved", loc="left")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize=8, ncols=4, loc="lower right", bbox_to_anchor=(1, 0.98))
    return figure


def _sections(names: list[str]) -> list[str]:
    sections = sections_of(names)
    # The last parts are enough, as long as they tell the sections apart.
    distinct = set(sections)
    kept = next(count for count in itertools.count(2) if len({each[-count:] for each in distinct}) == len(distinct))
    return [".".join(section[-kept:]) for section in sections]


def _label_sections(ax: Axes, names: list[str]) -> None:
    ticks: dict[float, str] = {}
    start = 0
    for index, (section, members) in enumerate(itertools.groupby(_sections(names))):
        size = len(list(members))
        if index % 2 and size * _MOST_BARS >= len(names):
            ax.axvspan(start - 0.5, start + size - 0.5, color="gray", alpha=0.1, linewidth=0)
        middle = start + (size - 1) / 2
        if not ticks or middle - next(reversed(ticks)) >= len(names) / MOST_SECTIONS:
            ticks[middle] = plots.plain(printable(section if len(section) <= 28 else f"…{section[-27:]}"))
        start += size
    ax.set_xticks(list(ticks), list(ticks.values()), rotation=40, ha="right", rotation_mode="anchor", fontsize=8)
