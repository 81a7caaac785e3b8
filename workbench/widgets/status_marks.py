"""The tree's marks for layers that have stalled or are exploding."""

from collections.abc import Mapping

from workbench.training.updates import LayerUpdate
from workbench.widgets.tree_view import Badge, Rows

_SYMBOLS = {"exploding": ("▲", 5), "stalled": ("▽", 1)}  # with their colors


def with_statuses(rows: Rows, layers: Mapping[str, LayerUpdate]) -> Rows:
    """The rows above such a layer are marked too, so that a closed branch does not hide it."""
    if not any(each.status for each in layers.values()):
        return rows
    found: dict[tuple[int, str], Badge] = {}
    for row, name in enumerate(rows.names):
        if (layer := layers.get(name)) and layer.status:
            symbol, color = _SYMBOLS[layer.status]
            found[row, symbol] = Badge(symbol, f"{layer.status}: {layer.reason}", color, tint=True)
            while (row := rows.parents[row]) > 0:
                found.setdefault((row, symbol), Badge(symbol, f"holds a layer that is {layer.status}", color))
    marks = list(rows.marks)
    for (row, _), badge in found.items():
        marks[row] += (badge,)
    return rows._replace(marks=marks)
