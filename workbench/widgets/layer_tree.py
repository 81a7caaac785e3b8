"""The tree of a workbench's model."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent, short_number
from workbench.facade.methods import WorkbenchMethods
from workbench.model.structure.targets import Resolver
from workbench.model.structure.tree import Layer
from workbench.tensors.chunks import element_count, shape_of
from workbench.views.outline import Outline, rate_text, shape_text, sharing_text
from workbench.widgets.tree_view import Badge, Column, Rows, TreeView

_FROZEN = Badge("❄", "frozen")
_PARTLY_FROZEN = Badge("◐", "partly frozen")


class LayerTree(TreeView):
    """The model's layers and tensors. `selected` follows `wb.selection`, both ways.

    `highlighted` points names out: after a pick, the layers that share its channels. `filter` is the text of the
    search box, and `fold_repeats` shows a run of like blocks as one row.
    """

    def __init__(self, wb: WorkbenchMethods, **traits: Any) -> None:
        self._shown_outline: Outline | None = None
        self._following = False
        self._lit_for: tuple[Outline | None, list[str]] = None, []
        super().__init__(wb, **traits)
        if self.selected:
            self._pick(self.selected)
        self._follow()
        self.observe(self._picked, names="selected")

    def on_shown(self) -> None:
        super().on_shown()
        self._follow()

    def on_change(self, *, selection_only: bool = False) -> None:
        if self.watched or selection_only:
            self.guarded(self._follow)

    def on_highlight(self, names: Sequence[str]) -> None:
        self.highlighted = list(names)

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._shown_outline, self._lit_for = None, (None, [])

    def _follow(self) -> None:
        outline = self.live.outline
        if outline is not self._shown_outline:
            self._shown_outline = outline
            self.show_rows(model_rows(outline))
        self._following = True
        try:
            self.selected = [name for name in self.live.screen.selected_roots if name in outline.row_of]
        finally:
            self._following = False
        if self.watched and (outline, self.selected) != self._lit_for:
            self.later(self._light_coupled)

    def _light_coupled(self) -> None:
        outline, selected = self.live.outline, self.selected
        if selected or self._lit_for[1]:  # with nothing picked, what the user highlighted stays
            # Only a new pick is worth a trace: after each change of structure, one would double the edit's time.
            self.live.highlight_coupled(may_trace=selected != self._lit_for[1])
        self._lit_for = outline, selected

    def _picked(self, change: Any) -> None:
        if not self._following:
            self.later(lambda: self._pick(change["new"]) if change["new"] == self.selected else None)

    def _pick(self, names: list[str]) -> None:
        self._error = ""
        tree = self.live.outline.tree
        self.live.screen.select(_as_patterns(names, Resolver(tree)), tree)

    def late_cells(self, row: int) -> Sequence[tuple[str, float | None]]:
        assert self._shown_outline is not None
        counts = self._shown_outline.statistics(self._shown_outline.parameters_under(row)).values()
        size = sum(each.size for each in counts)
        share = sum(each.zeros for each in counts) / size if size else None
        return [("" if share is None else percent(share), share)]

    def matching(self, query: str) -> Sequence[str]:
        return self.live.editor.context.resolver(self.live.outline.tree).select(query).roots


def model_rows(outline: Outline) -> Rows:
    size_text, shape = functools.cache(short_number), functools.cache(shape_text)
    outputs = outline.trace.output_shapes if outline.trace else {}
    types, shapes, sizes, is_tensor = [], [], [], []
    for item, size in zip(outline.items, outline.parameters, strict=True):
        if isinstance(item, Layer):
            types.append(type(item.module).__name__)
            shapes.append(shape(outputs.get(item.path)))
            is_tensor.append(False)
        else:
            types.append("parameter" if item.is_parameter else "buffer")
            shapes.append(shape(shape_of(item.tensor)))
            is_tensor.append(True)
            size = element_count(item.tensor)
        sizes.append(size_text(size) if size else "")
    columns = [
        Column("Type", 104, types, right=False, spare=1),
        Column("Output" if outputs else "Shape", 104, shapes, right=False, spare=2),
        Column("Params", 60, sizes),
        Column("Zero", 46),
    ]
    if outline.trace:
        costs = outline.trace.multiply_adds
        columns.insert(3, Column("MACs", 54, [size_text(costs[n]) if costs[n] else "" for n in outline.names], spare=3))
    if outline.context.rates.chosen:
        columns.append(Column("LR", 62, list(map(functools.cache(_range_text), outline.rate_ranges))))
    return Rows(outline.names, outline.parents, columns, _marks(outline), is_tensor)


def _range_text(rates: tuple[float, float] | None) -> str:
    return "" if rates is None else ("" if rates[0] == rates[1] else "≤") + rate_text(rates[1])


def _marks(outline: Outline) -> list[tuple[Badge, ...]]:
    marks: list[tuple[Badge, ...]] = [
        (_FROZEN,) if outline.is_frozen(row) else (_PARTLY_FROZEN,) if outline.is_partly_frozen(row) else ()
        for row in range(len(outline.names))
    ]
    for row in outline.shared_rows():
        marks[row] += (Badge("⇄", sharing_text(outline.shared_with(row)), 3),)
    dots: dict[int, list[Badge]] = {}
    for group in outline.groups if outline.group_colours else ():
        dot = Badge("●", f"in the group {group.name}", outline.group_colours[group.name])
        for row in outline.rows_over(group.parameters.values()):
            dots.setdefault(row, []).append(dot)
    for row, found in dots.items():
        if len(found) <= 2:  # a group and its twin without weight decay
            marks[row] += tuple(found)
    return marks


def _as_patterns(names: list[str], resolver: Resolver) -> list[str]:
    """The same selection with a glob for each layer that is picked in every block, which makes for readable code."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    if len(alike) > 20:
        return names
    targets = []
    for pattern, members in alike.items():
        try:
            exact = len(members) > 2 and resolver.select(pattern).roots == members
        except WorkbenchError:  # a name that holds a glob's special characters
            exact = False
        targets += [pattern] if exact else members
    return targets
