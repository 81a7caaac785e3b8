"""The Freeze tab."""

from collections.abc import Iterator

import traitlets

from workbench.surgery.report import Report, counted, short_number
from workbench.tensors.chunks import element_count
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel, action

_BARS = 100


class FreezePanel(Panel):
    """Freezes and unfreezes what is picked. `statistics` is the option of `wb.freeze`."""

    title = "Freeze"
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
        top = outline.tree.root
        while len(parts := [c for c in top.children if outline.parameters[outline.row_of[c.path]]]) == 1:
            top = parts[0]
        rows = [outline.row_of[part.path] for part in parts[:_BARS]]
        if rows:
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
