"""A tree with columns, as one widget that draws only the rows in view. It knows nothing about models."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import traitlets

from workbench.facade.methods import WorkbenchMethods
from workbench.widgets import assets
from workbench.widgets.component import Component


class Column(NamedTuple):
    """A text for each row, or with `texts=None` a cell that is asked for once its row is in view.

    `shares` draw a bar behind the text, which is full at `full_bar`. Folded repeats show their mean, so a text in
    percent must be its share. In a narrow pane, columns with a higher `spare` go first.
    """

    title: str
    width: int
    texts: Sequence[str] | None = None
    shares: Sequence[float | None] | None = None
    right: bool = True
    spare: int = 0
    full_bar: float = 1.0


class Badge(NamedTuple):
    """A symbol after a name. `colour` picks one of six, and also tints the row if `tint` is set."""

    symbol: str
    meaning: str
    colour: int = 0
    tint: bool = False


class Rows(NamedTuple):
    """In tree order. Row 0 is the root, with the name "" and the parent -1, and is not drawn.

    A name starts with its parent's name and a dot. The first column is the one that the filter also searches.
    """

    names: Sequence[str]
    parents: Sequence[int]
    columns: Sequence[Column]
    marks: Sequence[tuple[Badge, ...]]
    is_tensor: Sequence[bool]
    title: str = "Layer"


class TreeView(Component):
    """`selected` holds the fewest names that cover what is picked. Subclasses call `show_rows`."""

    drawing_order = 0
    selected = traitlets.List(traitlets.Unicode()).tag(sync=True)
    highlighted = traitlets.List(traitlets.Unicode()).tag(sync=True)
    filter = traitlets.Unicode("").tag(sync=True)
    fold_repeats = traitlets.Bool(False).tag(sync=True)

    _esm = assets.script("tree.js")
    _css = assets.styles("screen.css", "tree.css")
    _rows = traitlets.Unicode("").tag(sync=True)
    _version = traitlets.Int(0).tag(sync=True)  # when it moves, the browser asks for late cells again
    _error = traitlets.Unicode("").tag(sync=True)

    def __init__(self, wb: WorkbenchMethods | None = None, **traits: Any) -> None:
        self._in_view: list[int] = []
        self._structure = 0
        super().__init__(wb, **traits)

    def late_cells(self, row: int) -> Sequence[tuple[str, float | None]]:
        """The text and share of a row in each column that has no `texts`."""
        return []

    def matching(self, query: str) -> Sequence[str]:
        """The names that a filter with a prefix, such as "re:", matches."""
        return []

    def show_rows(self, rows: Rows) -> None:
        names, parents = rows.names, rows.parents
        labels = [
            name[len(names[parent]) + 1 :] if parent > 0 else name for name, parent in zip(names, parents, strict=True)
        ]
        columns = [
            {**column._asdict(), "texts": None if column.texts is None else _interned(column.texts)}
            for column in rows.columns
        ]
        structure = hash(tuple(names))
        data = {
            "title": rows.title,
            "labels": _interned(labels),
            "parents": parents,
            "columns": columns,
            "marks": _interned(rows.marks),
            "tensors": "".join("1" if flag else "0" for flag in rows.is_tensor),
        }
        with self.hold_sync():
            self._rows = json.dumps(data, separators=(",", ":"))
            self._version += 1
            self._error = ""
        if structure == self._structure:  # unasked, since a question would wait for a running cell to end
            self._send_cells(self._in_view)
        else:
            self._structure, self._in_view = structure, []

    def show_error(self, text: str) -> None:
        self._error = text

    def on_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "cells" and message["version"] == self._version:
            self._in_view = message["in_view"]
            self._send_cells(message["rows"])
        elif message["type"] == "match":
            self._error = ""
            self.send({"type": "matches", "query": message["query"], "names": list(self.matching(message["query"]))})

    def _send_cells(self, rows: Sequence[int]) -> None:
        if rows:
            self.send({"type": "cells", "version": self._version, "cells": [[r, self.late_cells(r)] for r in rows]})


def _interned(values: Sequence[Any]) -> dict[str, list[Any]]:
    """Each distinct value once, and an index for each row."""
    known: dict[Any, int] = {}
    index_of: Callable[[Any, int], int] = known.setdefault
    indices = [index_of(value, len(known)) for value in values]
    return {"values": list(known), "indices": indices}
