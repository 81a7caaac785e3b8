"""The Freeze tab."""

from collections.abc import Hashable, Iterator
from contextlib import suppress

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import bytes_text, counted, short_number
from workbench.model.running.context import structure_signature
from workbench.model.structure.tree import Layer
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count, total_elements
from workbench.training.memory import StepMemory, Trainable, activation_bytes, step_memory, trainable_names
from workbench.training.optimizers import optimizer_labels
from workbench.views.outline import Outline
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel, action

_BARS = 100
_MOST_IN_A_BAR = 0.65  # of the model's parameters
_QUICK_MACS, _QUICK_ROWS = 2e8, 400  # a model within both is run for its activations without being asked


def _main_parts(outline: Outline, layer: Layer) -> list[int]:
    """The rows under a layer that have parameters. A part that is most of the model gives its own parts instead."""
    rows = []
    for child in layer.children:
        if size := outline.parameters[row := outline.row_of[child.path]]:
            inner = _main_parts(outline, child) if size > _MOST_IN_A_BAR * outline.parameters[0] else []
            rows += inner or [row]
    return rows


def _change(now: StepMemory, then: StepMemory) -> str:
    difference = then.total - now.total
    return ("+" if difference > 0 else "\N{MINUS SIGN}") + bytes_text(abs(difference)) if difference else ""


class FreezePanel(Panel):
    """Freezes and unfreezes what is picked. `statistics` is the option of `wb.freeze`."""

    title = "Freeze"
    tab_group = "Edit"
    position = 20
    steers = True
    previewed = ("statistics",)
    statistics = traitlets.Bool(True).tag(sync=True)

    _activations: tuple[Hashable, dict[Trainable, int]] = (None, {})  # for a structure and inputs, by what trains

    def draw(self) -> Iterator[Block | None]:
        outline, roots = self.outline, self.selection.roots
        parameters = self.selection.parameters.values()
        size = total_elements(parameters)
        trainable = sum(element_count(parameter) for parameter in parameters if parameter.requires_grad)
        yield self.heading(counted(len(parameters), "tensor"))
        yield blocks.facts({"frozen": short_number(size - trainable), "trainable": short_number(trainable)})
        yield blocks.checkbox("statistics", "Stop the running statistics of norms too")
        is_part = roots != [""]
        yield blocks.row(
            blocks.button("Freeze", "freeze", primary=True),
            blocks.button("Unfreeze", "unfreeze"),
            blocks.button("Freeze all before", "freeze_before", disabled=not is_part, hint="All that runs earlier"),
            blocks.button(
                "Train only this", "train_only", disabled=not (is_part and size), hint="Freeze everything else"
            ),
        )
        if not self.live.is_looping:  # the model may be in mid-step
            yield from self._memory()
        if rows := _main_parts(outline, outline.tree.root)[:_BARS]:
            shares = [1 - outline.trainable[row] / outline.parameters[row] for row in rows]
            yield blocks.bars([outline.names[row] for row in rows], shares, label="Frozen, in the whole model")

    def _choices(self) -> dict[str, Trainable]:
        """What would train after each button that changes anything."""
        tree, picked = self.outline.tree, self.selection
        choices = {"Freeze": trainable_names(tree, freeze=picked), "Unfreeze": trainable_names(tree, unfreeze=picked)}
        if picked.roots != [""]:
            resolver = self.outline.context.resolver(tree)
            with suppress(WorkbenchError):  # nothing runs before it
                choices["Freeze all before"] = trainable_names(
                    tree, freeze=resolver.select(f"before:{picked.roots[0]}")
                )
            choices["Train only this"] = trainable_names(tree, freeze=resolver.select(), unfreeze=picked)
        now = trainable_names(tree)
        return {"Now": now} | {label: names for label, names in choices.items() if names != now}

    def _known_activations(self) -> dict[Trainable, int]:
        key = structure_signature(self.outline.tree), self.outline.context.example
        self._activations = self._activations if self._activations[0] == key else (key, {})
        return self._activations[1]

    def _memory(self) -> Iterator[Block | None]:
        outline, choices, known = self.outline, self._choices(), self._known_activations()
        example, optimizers, problem = outline.context.example, self.live.screen.watching.optimizers, None
        if outline.trace and outline.trace.multiply_adds[""] <= _QUICK_MACS and len(outline.names) <= _QUICK_ROWS:
            try:
                self.measure()
            except WorkbenchError as error:
                problem = blocks.text(str(error), "muted")
        is_measured = all(names in known for names in choices.values())
        memory = {
            label: step_memory(outline.tree, names, optimizers, known[names] if is_measured else None)
            for label, names in choices.items()
        }
        rows = [
            [label, *("?" if size is None else bytes_text(size) for size in each), _change(memory["Now"], each)]
            for label, each in memory.items()
        ]
        about = f"Memory of a step with {' and '.join(optimizer_labels(optimizers)) or 'Adam'}"
        about += ", on the example inputs" * is_measured
        yield blocks.table(["", "Gradients", "Optimizer", "Activations", "Change"], rows, label=about)
        if example is None:
            yield blocks.text("Activations are measured after wb.set_inputs(inputs).", "muted")
        elif not is_measured:
            yield problem or blocks.row(blocks.button("Measure activations", "measure", hint="A run for each row"))

    @action
    def measure(self) -> None:
        known, example = self._known_activations(), self.outline.context.require_example("Measuring activations")
        for names in set(self._choices().values()) - known.keys():
            known[names] = activation_bytes(self.outline.tree, names, example)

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
        if not self.selection.parameters:
            raise WorkbenchError("What is picked has no parameters, so nothing would be left to train.")
        with self.wb.transaction():
            self.wb.freeze(statistics=self.statistics)
            report = self.wb.unfreeze(self.target)
        return Report(f"Froze the whole model. Then: {report.summary}", notes=report.notes)
