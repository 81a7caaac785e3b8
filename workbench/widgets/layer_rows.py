"""A model's rows and columns for the list, as a tree and as a flow."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.analysis.measure.flow import flow_of
from workbench.base.errors import WorkbenchError
from workbench.model.structure.tree import Layer
from workbench.tensors.chunks import shape_of
from workbench.views.flow_outline import FlowOutline, FlowRow
from workbench.views.measures import MEASURES, BarValues, needs_inputs, zero_shares
from workbench.views.outline import Outline, rate_text, shape_text, sharing_text
from workbench.widgets.tree_view import Badge, Column, ColumnNumbers, Rows

_FROZEN = Badge("❄", "frozen")
_PARTLY_FROZEN = Badge("◐", "partly frozen")


def model_rows(outline: Outline, show: str, reading: BarValues) -> Rows:
    rows = range(len(outline.items))
    columns, marks = _columns(outline, rows, outline.sizes, show, reading), _marks(outline, rows)
    return Rows(
        outline.names, outline.parents, columns, marks, outline.is_tensor.tolist(), "Layer", False, _more(show, reading)
    )


def first_rows(outline: Outline) -> Rows:
    """Only the levels that the list begins with, which is all that a first paint needs."""
    rows = outline.top_rows()
    place = {row: number for number, row in enumerate(rows)} | {-1: -1}
    items, sizes = [outline.items[row] for row in rows], [outline.parameters[row] or None for row in rows]
    return Rows(
        [item.path if isinstance(item, Layer) else item.name for item in items],
        [place[outline.parents[row]] for row in rows],
        _columns(outline, rows, sizes, "parameters", BarValues(sizes)),
        _marks(outline, rows),
        outline.is_tensor[rows].tolist(),
        more=_more("parameters", BarValues()) | {"held_back": [int(outline.ends[row]) > row + 1 for row in rows]},
    )


def flow_rows(outline: Outline, show: str, reading: BarValues, tree: Rows) -> Rows:
    missing, rows = needs_inputs("The flow", outline), [FlowRow([], "", "", "", -1)]
    try:
        rows = rows if missing else FlowOutline(flow_of(outline.context, outline.tree)).rows
    except WorkbenchError as error:
        missing = BarValues(note=str(error))
    layers = [outline.row_of[row.calls[0].key.path] if row.is_layer else -1 for row in rows]
    values: list[float | None]
    if show == "macs":
        values = [sum(call.multiply_adds for call in row.calls) or None for row in rows]
    elif (by_call := reading.by_call) is not None:
        values = [sum(by_call.get(call.name, 0) for call in row.calls) or None for row in rows]
    else:
        values = [reading.values[layer] if reading.values and layer >= 0 else None for layer in layers]
    columns = [
        Column("Type", 104, [row.type for row in rows], right=False, spare=2),
        Column("Output", 96, [shape_text(row.calls[-1].shape) if row.calls else "" for row in rows], None, False, 1),
        _bars(show, values, reading.is_old),
    ]
    more = _more(show, missing or reading) | {
        "names": (names := [row.name for row in rows]),
        "labels": [row.label for row in rows],
        "layers": layers,
        "sources": [row.sources for row in rows],
        "side_inputs": [list(row.side_inputs.values()) for row in rows],
        "opened": [number for number, row in enumerate(rows) if row.is_open],
    }
    marks = [tree.marks[layer] if layer >= 0 else () for layer in layers]
    return Rows(names, [row.parent for row in rows], columns, marks, [False] * len(rows), "Call", more=more)


def _more(show: str, reading: BarValues) -> dict[str, Any]:
    note = {"text": reading.note, "code": reading.code, "is_old": reading.is_old, "repeats": reading.can_repeat}
    return {"measures": [[name, measure.label] for name, measure in MEASURES.items()], "shows": show, "note": note}


def _columns(
    outline: Outline, rows: Sequence[int], sizes: ColumnNumbers, show: str, reading: BarValues
) -> list[Column]:
    outputs, shape = outline.trace.output_shapes if outline.trace else {}, functools.cache(shape_text)
    types, shapes = [], []
    for item in (items := [outline.items[row] for row in rows]):
        if isinstance(item, Layer):
            types.append(type(item.module).__name__)
            shapes.append(shape(outputs.get(item.path)))
        else:
            types.append("parameter" if item.is_parameter else "buffer")
            shapes.append(shape(shape_of(item.tensor)))
    figures = {}
    if show != "parameters":
        figures["parameters"] = Column("Params", 60, _texts("parameters", sizes), values=sizes, spare=3)
    if outline.trace:
        costs = [outline.trace.multiply_adds[each.path] or None if isinstance(each, Layer) else None for each in items]
        figures["macs"] = Column("MACs", 56, _texts("macs", costs), values=costs, spare=4)
    figures["zeros"] = Column("Zero", 50, values=functools.partial(zero_shares, outline))
    if outline.bits[0] is not None:
        bits = [outline.bits[row] for row in rows]
        figures["bits"] = Column("Bits", 44, _texts("bits", bits), values=bits)
    if outline.context.rates.chosen:
        ranges = [outline.rate_ranges[row] for row in rows]
        texts = list(map(functools.cache(_range_text), ranges))
        figures["rate"] = Column("LR", 62, texts, values=[each and each[1] for each in ranges])
    bars, plain = _bars(show, reading.values or [None] * len(rows), reading.is_old), figures.pop(show, None)
    return [
        Column("Type", 104, types, right=False, spare=1),
        Column("Output" if outputs else "Shape", 96, shapes, right=False, spare=2),
        bars._replace(texts=plain.texts) if plain and plain.texts else bars,
        *figures.values(),
    ]


def _bars(show: str, values: ColumnNumbers, is_old: bool) -> Column:
    measure = MEASURES[show]
    shares = [value if value is None or math.isfinite(value) else None for value in values]  # JSON has no others
    texts = _texts(show, values)
    return Column(measure.title, 88, texts, shares, full_bar=measure.full_bar, values=values, is_old=is_old)


def _texts(show: str, values: Iterable[float | None]) -> list[str]:
    text = MEASURES[show].text
    return list(map(functools.cache(lambda v: "" if v is None else "NaN" if math.isnan(v) else text(v)), values))


def _range_text(rates: tuple[float, float] | None) -> str:
    return "" if rates is None else ("" if rates[0] == rates[1] else "≤") + rate_text(rates[1])


def _marks(outline: Outline, rows: Sequence[int]) -> list[tuple[Badge, ...]]:
    marks: dict[int, tuple[Badge, ...]] = {
        row: (_FROZEN,) if outline.is_frozen(row) else (_PARTLY_FROZEN,) if outline.is_partly_frozen(row) else ()
        for row in rows
    }
    for row in marks.keys() & outline.shared_rows():
        marks[row] += (Badge("⇄", sharing_text(outline.shared_with(row)), 3),)
    groups: dict[int, list[str]] = {}
    for group in outline.groups if outline.group_colors else ():
        for row in outline.rows_over(group.parameters.values()):
            groups.setdefault(row, []).append(group.name)
    for row in marks.keys() & groups.keys():
        if len(groups[row]) <= 2:  # a group and its twin without weight decay
            colors = dict.fromkeys(outline.group_colors[name] for name in groups[row])
            marks[row] += tuple(Badge("●", f"in {' and '.join(groups[row])}", color) for color in colors)
    return list(marks.values())
