"""A tree with columns, as one widget that draws only the rows in view. It knows nothing about models."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.facade.methods import WorkbenchMethods
from workbench.widgets import assets
from workbench.widgets.component import Component

ColumnNumbers = Sequence[float | None]


class Column(NamedTuple):
    """A text for each row, or with `texts=None` a cell that is asked for once its row is in view.

    `shares` draw a bar behind the text, which is full at `full_bar`, or with None at the largest that is listed. With
    a `full_bar`, folded repeats show their mean, so a text in percent must be its share. `values` make the column
    sortable; a function is called only for a sort. In a narrow pane, columns with a higher `spare` go first.
    """

    title: str
    width: int
    texts: Sequence[str] | None = None
    shares: ColumnNumbers | None = None
    right: bool = True
    spare: int = 0
    full_bar: float | None = 1.0
    values: ColumnNumbers | Callable[[], ColumnNumbers] | None = None
    is_old: bool = False  # measured for an earlier model


class Badge(NamedTuple):
    """A symbol after a name. `color` picks one of six, and also tints the row if `tint` is set."""

    symbol: str
    meaning: str
    color: int = 0
    tint: bool = False


class Rows(NamedTuple):
    """In tree order. Row 0 is the root, with the name "" and the parent -1, and is not drawn.

    A name starts with its parent's name and a dot. The first column is the one that the filter also searches. A sort
    ranks the deepest rows that have a value; unless it `ranks_tensors`, a layer stands for its own tensors.
    `more` goes to the browser as it is: see `RowData` in types.d.ts.
    """

    names: Sequence[str]
    parents: Sequence[int]
    columns: Sequence[Column]
    marks: Sequence[tuple[Badge, ...]]
    is_tensor: Sequence[bool]
    title: str = "Layer"
    ranks_tensors: bool = True
    more: Mapping[str, Any] = {}


class TreeView(Component):
    """`selected` holds the fewest names that cover what is picked. Subclasses call `show_rows`.

    `sort` is the title of the column by which the rows are ranked, from the largest unless `ascending`.
    """

    drawing_order = 0
    selected = traitlets.List(traitlets.Unicode()).tag(sync=True)
    highlighted = traitlets.List(traitlets.Unicode()).tag(sync=True)
    filter = traitlets.Unicode("").tag(sync=True)
    fold_repeats = traitlets.Bool(False).tag(sync=True)
    sort = traitlets.Unicode("").tag(sync=True)
    ascending = traitlets.Bool(False).tag(sync=True)

    _esm = assets.script("tree.js")
    _css = assets.styles("screen.css", "tree.css")
    _rows = traitlets.Unicode("").tag(sync=True)
    _order = traitlets.Unicode("null").tag(sync=True)
    _version = traitlets.Int(0).tag(sync=True)  # when it moves, the browser asks for late cells again
    _error = traitlets.Unicode("").tag(sync=True)

    def __init__(self, wb: WorkbenchMethods | None = None, **traits: Any) -> None:
        self._in_view: list[int] = []
        self._structure = 0
        self._listed: Rows | None = None
        super().__init__(wb, **traits)
        self.observe(lambda _: self.later(self._rank), names=["sort", "ascending"])

    def late_cells(self, row: int) -> Sequence[tuple[str, float | None]]:
        """The text and share of a row in each column that has no `texts`."""
        return []

    def matching(self, query: str) -> Sequence[str]:
        """The names that a filter matches, if it is a glob or has a prefix such as "re:"."""
        return []

    def show_rows(self, rows: Rows, flow: Rows | None = None) -> None:
        """`flow` is another list of the same things, to show in their place. A pick is still one among `rows`."""
        structure, self._listed = hash(tuple(rows.names)), flow or rows
        with self.hold_sync():
            self._rows = json.dumps(_data(rows) | {"flow": flow and _data(flow)}, separators=(",", ":"))
            self._rank()
            self._version += 1
            self._error = ""
        if structure == self._structure:  # unasked, since a question would wait for a running cell to end
            self._send_cells(self._in_view)
        else:
            self._structure, self._in_view = structure, []

    def _rank(self) -> None:
        rows, order = self._listed, None
        for column in rows.columns if rows else ():
            if rows and column.title == self.sort and column.values is not None:
                ranked = _ranked(rows, column.values() if callable(column.values) else column.values, self.ascending)
                order = {"title": self.sort, "ascending": self.ascending, "rows": ranked} if ranked else None
        self._order = json.dumps(order, separators=(",", ":"))

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._listed = None

    def show_error(self, text: str) -> None:
        self._error = text

    def on_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "cells" and message["version"] == self._version:
            self._in_view = message["in_view"]
            self._send_cells(message["rows"])
        elif message["type"] == "match":
            try:
                found: dict[str, Any] = {"names": list(self.matching(message["query"])), "problem": ""}
            except WorkbenchError as error:
                found = {"names": [], "problem": str(error)}
            self.send({"type": "matches", "query": message["query"], **found})

    def _send_cells(self, rows: Sequence[int]) -> None:
        if rows:
            self.send({"type": "cells", "version": self._version, "cells": [[r, self.late_cells(r)] for r in rows]})


def _data(rows: Rows) -> dict[str, Any]:
    names, parents = rows.names, rows.parents
    labels = rows.more.get("labels") or [
        name[len(names[parent]) + 1 :] if parent > 0 else name for name, parent in zip(names, parents, strict=True)
    ]
    columns = [
        column._asdict()
        | {"texts": None if column.texts is None else _interned(column.texts), "values": column.values is not None}
        for column in rows.columns
    ]
    return {
        **rows.more,
        "title": rows.title,
        "labels": _interned(labels),
        "parents": parents,
        "columns": columns,
        "marks": _interned(rows.marks),
        "tensors": "".join(["1" if flag else "0" for flag in rows.is_tensor]),
    }


def _ranked(rows: Rows, values: ColumnNumbers, ascending: bool) -> list[int]:
    """No two of them hold each other, so nothing is counted twice. NaN is larger than any number."""
    sizes = {row: math.inf if math.isnan(value) else value for row, value in enumerate(values) if value is not None}
    holders = {0}
    for row in sizes:
        parent = rows.parents[row] if rows.ranks_tensors or not rows.is_tensor[row] else -1
        while parent > 0 and parent not in holders:
            holders.add(parent)
            parent = rows.parents[parent]
    leaves = [row for row in sizes if row not in holders]
    leaves = [row for row in leaves if rows.parents[row] in holders or rows.parents[row] not in sizes]
    return sorted(leaves, key=sizes.__getitem__, reverse=not ascending)


def _interned(values: Sequence[Any]) -> dict[str, list[Any]]:
    """Each distinct value once, and an index for each row."""
    known: dict[Any, int] = {}
    index_of: Callable[[Any, int], int] = known.setdefault
    indices = [index_of(value, len(known)) for value in values]
    return {"values": list(known), "indices": indices}
