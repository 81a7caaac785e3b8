"""The tools that insert, duplicate, checkpoint and assemble layers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import traitlets
from torch import nn

from workbench.analysis.measure.feature_maps import FeatureMaps
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.model.running.context import ModelContext
from workbench.model.running.trace import Trace
from workbench.model.state.recomputing import recomputed
from workbench.model.structure.tree import Tree
from workbench.surgery import python_code
from workbench.surgery.assembling.assembly_plan import plan
from workbench.surgery.assembling.edit import Assemble
from workbench.surgery.parts import free_name
from workbench.surgery.report import Report
from workbench.views.outline import shape_text
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.needs import needs
from workbench.widgets.panel import action
from workbench.widgets.panels.rebuild.tools import Tools


class _ChainCheck(NamedTuple):
    """The leading parts that chain, with the width of the last, and what is wrong with the next."""

    names: Sequence[str] = ()
    shapes: Sequence[str] = ()
    width: int | None = None
    problem: str = ""


class StructureTools(Tools):
    """`parts` is the model being assembled: for each part its `entry`, whether it is `frozen`, and any `adapter`.

    `share` is the option of `duplicate`, and `share_parts` that of `assemble`.
    """

    side = traitlets.Enum(["before", "after"], "after").tag(sync=True)
    times = traitlets.Int(1).tag(sync=True)
    share = traitlets.Bool(False).tag(sync=True)
    share_parts = traitlets.Bool().tag(sync=True)
    every = traitlets.Int(None, allow_none=True).tag(sync=True)
    flatten = traitlets.Bool(False).tag(sync=True)
    skip_last = traitlets.Bool(False).tag(sync=True)
    parts: "traitlets.List[dict[str, Any]]" = traitlets.List().tag(sync=True)

    @traitlets.default("share_parts")
    def _shares_parts_at_first(self) -> bool:
        return bool(self.share and getattr(self, "tool", "") == "assemble")

    def _draw_insert(self) -> Iterator[Block]:
        path, trace = self._picked_layers("insert another beside it")[0], self.outline.trace
        yield self.heading("insert a layer")
        yield blocks.choice("side", "Where", {"before": "before it", "after": "after it"})
        shape = (trace.output_shapes if self.side == "after" else trace.input_shapes).get(path, ()) if trace else ()
        yield self._adapter_form(_width(self.outline.tree, trace, path, shape), shape)
        if shape:
            yield blocks.text(f"On the example, the new layer gets {shape_text(shape)}.", "muted")
        if missing := needs(self, "Suggesting sizes, and checking that the model still runs,", inputs=True):
            yield missing
        yield blocks.button("Insert", "insert", primary=True)

    @action
    def insert(self) -> Report:
        place: dict[str, Any] = {self.side: self.selection}
        return self.wb.insert(self.adapter, **self._adapter_arguments(), **place)

    def _draw_duplicate(self) -> Iterator[Block]:
        self._picked_layers("repeat it")
        yield self.heading("put copies after it")
        yield blocks.row(blocks.number("times", "Copies", whole=True), blocks.checkbox("share", "Share parameters"))
        yield blocks.button("Duplicate", "duplicate", primary=True)

    @action
    def duplicate(self) -> Report:
        return self.wb.duplicate(self.selection, times=self.times, share=self.share)

    def _draw_checkpoint(self) -> Iterator[Block]:
        modules = self.selection.modules
        done = [path or "the model" for path, module in modules.items() if recomputed(module)]
        yield self.heading("trade time for memory")
        yield blocks.text("Each block keeps only its input, and runs again in the backward pass.", "muted")
        if self._is_sequential():
            every = blocks.number("every", "Layers in each checkpoint", whole=True, optional=True, placeholder="blocks")
            yield blocks.row(every, blocks.checkbox("flatten", "Open nested sequences"))
        yield blocks.checkbox("skip_last", "Skip the last")
        yield blocks.row(
            blocks.button("Checkpoint", "checkpoint", primary=True),
            blocks.button("Turn off", "keep_activations", disabled=not done),
        )
        if done:
            yield blocks.text(f"Checkpointed now: {quoted(done, 8)}.")

    def _is_sequential(self) -> bool:
        return all(isinstance(self.selection.modules.get(name), nn.Sequential) for name in self.selection.roots)

    @action
    def checkpoint(self) -> Report:
        every, flatten = (self.every, self.flatten) if self._is_sequential() else (None, False)
        return self.wb.checkpoint_activations(self.target, every=every, flatten=flatten, skip_last=self.skip_last)

    @action
    def keep_activations(self) -> Report:
        return self.wb.keep_activations(self.target)

    def _assembly(self) -> tuple[list[str], dict[str, Any], _ChainCheck]:
        entries = [part["entry"] for part in self.parts]
        adapters = {part["entry"][1:]: part["adapter"] for part in self.parts if "adapter" in part}
        trial = self._remembered("assemble", repr((entries, adapters)), lambda: self._try(entries, adapters))
        return entries, adapters, trial

    def _draw_assemble(self) -> Iterator[Block]:
        entries, adapters, (names, shapes, width, problem) = self._assembly()
        yield blocks.text(f"A new model of {counted(len(entries), 'part')}, in order of running", "heading")
        rows = [
            [
                part["entry"],
                shapes[index] if index < len(shapes) else "",
                blocks.button("Frozen" if part["frozen"] else "Trains", "toggle_part", index, hint="Click to change"),
                blocks.button("Up", "raise_part", index, disabled=not index),
                blocks.button("Remove", "remove_part", index),
            ]
            for index, part in enumerate(self.parts)
        ]
        if rows:
            yield blocks.table(["Part", "Output", "", "", ""], rows, label="")
        if problem:
            yield blocks.text(problem, "warning")
        if missing := needs(self, "Checking that the parts chain", inputs=True):
            yield missing
        is_picked = self.selection.roots != [""]
        yield blocks.button(
            "Add picked layers", "add_picked", primary=True, disabled=not is_picked, hint="From the tree"
        )
        yield blocks.details("Add an adapter", self._adapter_form(width), blocks.button("Add adapter", "add_adapter"))
        if names and not problem:
            frozen = [name for name, part in zip(names, self.parts, strict=True) if part["frozen"]]
            options = {"adapters": adapters, "frozen": frozen, "share": self.share_parts}
            yield blocks.checkbox("share_parts", "Share parameters with this model")
            yield blocks.text("This makes a new workbench, so run it in a cell:", "muted")
            given = {name: value for name, value in options.items() if value}
            yield blocks.code(python_code.call("student = wb.assemble", [entries], given))

    def _try(self, entries: list[str], adapters: dict[str, Any]) -> _ChainCheck:
        """It copies no weights."""
        context = self.outline.context
        if not entries:
            return _ChainCheck()
        try:
            assembly = Assemble(entries, adapters, share=True).resolve(context).build(context)
            trial = ModelContext(assembly.model, assembly.inputs)
            trace = trial.trace()
        except WorkbenchError as error:  # the parts before the fault still show their shapes
            before = self._try(entries[:-1], adapters) if len(entries) < 30 else _ChainCheck()
            return before._replace(problem=before.problem or str(error))
        names = [name for name, _ in assembly.result["parts"]]
        shapes = [trace.output_shapes.get(name) if trace else None for name in names]
        width = _width(trial.tree(), trace, names[-1], shapes[-1] or ())
        return _ChainCheck(names, [shape_text(shape) for shape in shapes], width)

    @action
    def add_picked(self) -> None:
        picked = plan(self._picked_layers("add it"), self.outline.tree, as_torchdistill=False)
        self.parts = [*self.parts, *({"entry": part.path, "frozen": False} for part in picked)]

    @action
    def add_adapter(self) -> None:
        name = free_name(self.adapter.lower(), (part["entry"].lstrip("+") for part in self.parts))
        adapter = {"key": self.adapter, "kwargs": self._adapter_arguments()}
        at = len(self._assembly()[2].names) or len(self.parts)  # where the chain breaks, or else at its end
        self.parts = [*self.parts[:at], {"entry": f"+{name}", "frozen": False, "adapter": adapter}, *self.parts[at:]]

    @action
    def toggle_part(self, index: int) -> None:
        self.parts = [{**part, "frozen": part["frozen"] != (n == index)} for n, part in enumerate(self.parts)]

    @action
    def raise_part(self, index: int) -> None:
        self.parts = [*self.parts[: index - 1], self.parts[index], self.parts[index - 1], *self.parts[index + 1 :]]

    @action
    def remove_part(self, index: int) -> None:
        self.parts = [*self.parts[:index], *self.parts[index + 1 :]]


def _width(tree: Tree, trace: Trace | None, path: str, shape: Sequence[int]) -> int | None:
    axis = FeatureMaps(tree, trace).channel_axis(path, shape) if trace else None
    return None if axis is None else shape[axis]
