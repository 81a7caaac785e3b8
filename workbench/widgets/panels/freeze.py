"""The Freeze tab."""

from collections.abc import Iterator

import traitlets

from workbench.base.formatting import counted, short_number
from workbench.model.structure.tree import Layer
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count
from workbench.views.outline import Outline
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel, action

_BARS = 100
_MOST_IN_A_BAR = 0.65  # of the model's parameters


def _main_parts(outline: Outline, layer: Layer) -> list[int]:
    """The rows under a layer that have parameters. A part that is most of the model gives its own parts instead."""
    rows = []
    for child in layer.children:
        if size := outline.parameters[row := outline.row_of[child.path]]:
            inner = _main_parts(outline, child) if size > _MOST_IN_A_BAR * outline.parameters[0] else []
            rows += inner or [row]
    return rows


class FreezePanel(Panel):
    """Freezes and unfreezes what is picked. `statistics` is the option of `wb.freeze`."""

    title = "Freeze"
    tab_group = "Edit"
    position = 20
    previewed = ("statistics",)
    statistics = traitlets.Bool(True).tag(sync=True)

    def draw(self) -> Iterator[Block]:
        outline, roots = self.outline, self.selection.roots
        parameters = self.selection.parameters.values()
        size = sum(map(element_count, parameters))
        trainable = sum(element_count(parameter) for parameter in parameters if parameter.requires_grad)
        yield self.heading(counted(len(parameters), "tensor"))
        yield blocks.facts({"frozen": short_number(size - trainable), "trainable": short_number(trainable)})
        yield blocks.checkbox("statistics", "Stop the running statistics of norms too")
        is_part = roots != [""]
        yield blocks.row(
            blocks.button("Freeze", "freeze", primary=True),
            blocks.button("Unfreeze", "unfreeze"),
            blocks.button("Freeze all before", "freeze_before", disabled=not is_part, hint="All that runs earlier"),
            blocks.button("Train only this", "train_only", disabled=not is_part, hint="Freeze everything else"),
        )
        if rows := _main_parts(outline, outline.tree.root)[:_BARS]:
            shares = [1 - outline.trainable[row] / outline.parameters[row] for row in rows]
            yield blocks.bars([outline.names[row] for row in rows], shares, label="Frozen, in the whole model")

    @action
    def freeze(self) -> Report:
        return self.wb.freeze(self.target, statistics=self.statistics)

    @action
    def unfreeze(self) -> Report:
        return self.wb.unfreeze(self.target)

    @action
    def freeze_before(self) -> Report:
        return self.wb.freeze(f"before:{self.selection.roots[0]}", statistics=self.statistics)

    @action
    def train_only(self) -> Report:
        with self.wb.transaction():
            self.wb.freeze(statistics=self.statistics)
            report = self.wb.unfreeze(self.target)
        return Report(f"Froze the whole model. Then: {report.summary}", notes=report.notes)
