"""The tree of a workbench's model."""

import re
from collections.abc import Sequence
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent
from workbench.facade.methods import WorkbenchMethods
from workbench.model.structure.targets import Resolver
from workbench.views.collection import without_collection
from workbench.views.measures import MEASURES, BarValues, MeasureSource, measure_time, read
from workbench.views.outline import Outline
from workbench.widgets.kernel import kernel
from workbench.widgets.layer_rows import first_rows, flow_rows, model_rows
from workbench.widgets.status_marks import with_statuses
from workbench.widgets.tree_view import TreeView

_SENT_AT_ONCE = 5000  # rows


class LayerTree(TreeView):
    """The model's layers and tensors. `selected` follows `wb.selection`, both ways.

    `highlighted` points names out: after a pick, the layers that share its channels. `filter` is the text of the
    search box, and `fold_repeats` shows a run of like blocks as one row. `mode` is "tree" or "flow", and `show` is
    what the bars measure: "parameters", "macs", "time", "memory", "zeros", "bits", "rate", "gradient", "update" or
    "change".
    """

    mode = traitlets.Enum(["tree", "flow"], "tree").tag(sync=True)
    show = traitlets.Enum(list(MEASURES), "parameters").tag(sync=True)

    def __init__(self, wb: WorkbenchMethods, **traits: Any) -> None:
        self._shown_outline: Outline | None = None
        self._shown_as: tuple[str, str] | None = None  # None while only the first rows have been sent
        self._reading = BarValues()
        self._following = False
        self._lit_for: tuple[Outline | None, list[str]] = None, []
        super().__init__(wb, **traits)
        outline = self.live.outline
        if kernel().busy and len(outline.items) > _SENT_AT_ONCE and not traits and not self.live.screen.selected_roots:
            self._shown_outline = outline
            self.show_rows(first_rows(outline))  # the cell's end sends the rest, while the browser paints these
        else:
            if self.selected:
                self._pick(self.selected)
            self._follow()
        self.observe(self._picked, names="selected")
        self.observe(lambda _: self.later(self._follow), names=["mode", "show"])

    def on_shown(self) -> None:
        super().on_shown()
        self._follow()

    def on_change(self, *, selection_only: bool = False) -> None:
        if self.watched or selection_only:
            self.guarded(self._follow)

    def show_busy(self, busy: bool) -> None:
        super().show_busy(busy)
        # A backward pass or `wb.profile()` changes no weight, so nothing else would tell of it.
        if not busy and (self._shown_as is None or (self.watched and MEASURES[self.show].is_volatile)):
            self.guarded(lambda: self._follow(read_again=True))

    def on_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "measure":
            try:
                measure_time(self.live.editor, self.live.outline.tree)
                self._follow(read_again=True)
            finally:
                self.send({"type": "measured"})
        else:
            super().on_message(message)

    def on_highlight(self, names: Sequence[str]) -> None:
        self.highlighted = list(names)

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._shown_outline, self._lit_for = None, (None, [])

    @without_collection()
    def _list(self, outline: Outline, read_again: bool) -> None:
        is_same = outline is self._shown_outline and self._shown_as == (self.mode, self.show)
        if is_same and not read_again:
            return
        try:
            reading = read(self.show, MeasureSource(outline, self.live.editor, self.live.screen.watching))
        except WorkbenchError as error:  # the list must still follow the model
            reading = BarValues(note=str(error))
        if is_same and reading == self._reading:
            return
        was_shown = self._shown_as and MEASURES[self._shown_as[1]].title
        self._shown_outline, self._shown_as, self._reading = outline, (self.mode, self.show), reading
        rows = with_statuses(model_rows(outline, self.show, reading), self.live.screen.watching.layers)
        self.show_rows(rows, flow_rows(outline, self.show, reading, rows) if self.mode == "flow" else None)
        if self.sort == was_shown:
            self.sort = MEASURES[self.show].title

    def _follow(self, *, read_again: bool = False) -> None:
        outline = self.live.outline
        self._list(outline, read_again)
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
        share = self._shown_outline.zero_share(row)
        return [("" if share is None else percent(share), share)]

    def matching(self, query: str) -> Sequence[str]:
        return self.live.editor.context.resolver(self.live.outline.tree).select(query).roots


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
