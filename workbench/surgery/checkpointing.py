"""The edits that turn activation checkpointing on and off."""

import dataclasses
import types
from typing import Any, Self

from torch import nn

from workbench.analysis.measure.kept_activations import kept_bytes
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import bytes_text, counted
from workbench.model.journal import Journal
from workbench.model.journal.journal import refuse_scripted
from workbench.model.running.context import ModelContext
from workbench.model.state.recomputing import Recomputed, forward_attribute, recomputed
from workbench.model.structure.kinds import runs_in_order
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, class_forward
from workbench.surgery import parts
from workbench.surgery.assembling.stages import repeated_blocks
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.effects import Effects
from workbench.surgery.report import Report


@dataclasses.dataclass(frozen=True, eq=False)
class CheckpointActivations(Edit):
    kind = "checkpoint_activations"
    target: Target | None = None
    every: int | None = None
    flatten: bool = False
    skip_last: bool = False

    def resolve(self, context: ModelContext) -> Self:
        arguments.flag("skip_last", self.skip_last)
        every = 1 if arguments.flag("flatten", self.flatten) and self.every is None else self.every
        every = None if every is None else arguments.whole_number("every", every, low=1)
        return dataclasses.replace(self, target=context.spec(self.target), every=every)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection = context.select(self.target)
        trace = context.trace_if_it_runs(selection._tree)
        roots = parts.outermost_layers(selection, "checkpointing")
        layers = self._blocks(roots) if self.every is None else self._sequences(roots)
        if idle := [each.path for each in layers if trace and self.every and each.path not in trace.run_order]:
            raise WorkbenchError(f"The model calls the members of {quoted(idle)} one by one. Leave out every.")
        settings = {"every": self.every, "flatten": self.flatten, "skip_last": self.skip_last and bool(self.every)}
        layers = [
            each for each in layers if vars(recomputed(each.module) or self) != {"module": each.module, **settings}
        ]
        if not layers:
            return Report("Nothing changed: the target is checkpointed already.", result={"layers": []})
        before = kept_bytes(selection._tree, context.example) if trace else None
        self._install(layers, journal)
        after = kept_bytes(selection._tree, context.example) if before else None

        paths = [layer.path for layer in layers]
        runs = sum(len(each.segments()[0]) if self.every else 1 for one in layers if (each := recomputed(one.module)))
        what = counted(runs, "run of layers", "runs of layers") if self.every else counted(runs, "block")
        summary = f"Checkpointed {what}."
        if before and after is not None:
            summary += f" Kept for the backward pass on the example: {bytes_text(before)} → {bytes_text(after)}."
        notes = ["That saves nothing: too little lies within each."] if before and after and after >= before else []
        return Report(summary, paths, notes, {"layers": paths})

    def _blocks(self, roots: list[Layer]) -> list[Layer]:
        blocks = [block for root in roots for block in _blocks_of(root)]
        if not (chosen := parts.each_once(blocks[: len(blocks) - self.skip_last])):
            where, inner = quoted(root.path for root in roots), _sequences_in(roots)
            remedy = f"name {quoted(inner, 3, 'or')} and give every=n" if inner else "give every=n for a Sequential"
            raise WorkbenchError(f"There is no block to checkpoint in {where}. Name the blocks, or {remedy}.")
        return chosen

    def _sequences(self, roots: list[Layer]) -> list[Layer]:
        for root in roots:
            if not runs_in_order(root.module):
                inner = _sequences_in([root])
                raise WorkbenchError(
                    f"every= needs an nn.Sequential, but {quoted([root.path])} is a "
                    f"{type(root.module).__name__}. Leave it out to checkpoint each block"
                    + (f", or name {quoted(inner, 3, 'or')}." if inner else ".")
                )
        return roots

    def _install(self, layers: list[Layer], journal: Journal) -> None:
        for layer in layers:
            refuse_scripted(layer.module)
            name = forward_attribute(layer.module)
            if getattr(vars(layer.module).get("_hf_hook"), "offload", False):
                raise WorkbenchError(f"The weights of '{layer.path}' are offloaded, and gone when it would run again.")
            if getattr(layer.module, name) != _own_forward(layer.module) and not recomputed(layer.module):
                raise WorkbenchError(f"Something else has replaced the forward of '{layer.path}'. Name a layer in it.")
            forward = Recomputed(layer.module, self.every, self.flatten, self.skip_last and bool(self.every))
            journal.set_attribute(layer.module, name, forward)

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        tree, edit = context.tree(), cls.from_step({**request, "target": None}, result, callables).resolve(context)
        edit._install([tree.layer(path) for path in result["layers"]], journal)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(keeps_architecture=True)


def _sequences_in(roots: list[Layer]) -> list[str]:
    layers = (each for root in roots for each in root.walk())
    return [each.path for each in layers if each.path and runs_in_order(each.module) and len(each.children) > 1]


def _blocks_of(layer: Layer) -> list[Layer]:
    """A list of blocks, or the model, stands for its blocks: one checkpoint around them all would save nothing."""
    if not parts.is_callable_layer(layer.module):
        return [block for child in layer.children for block in _blocks_of(child)]
    if layer.parent is None:
        return repeated_blocks(layer)
    return (repeated_blocks(layer) if isinstance(layer.module, nn.Sequential) else []) or [layer]


@dataclasses.dataclass(frozen=True, eq=False)
class KeepActivations(Edit):
    kind = "keep_activations"
    target: Target | None = None

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        paths = stop_recomputing(context.select(self.target)._layers(), journal)
        summary = f"{counted(len(paths), 'layer')} no longer checkpointed." if paths else ""
        return Report(summary or "Nothing changed: the target is not checkpointed.", paths, result={"layers": paths})

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        tree = context.tree()
        stop_recomputing([tree.layer(path) for path in result["layers"]], journal)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(keeps_architecture=True)


def _own_forward(module: nn.Module) -> types.MethodType:
    return types.MethodType(class_forward(module), module)


def stop_recomputing(layers: Any, journal: Journal) -> list[str]:
    chosen = parts.each_once(layer for layer in layers if recomputed(layer.module))
    for layer in chosen:
        if (name := forward_attribute(layer.module)) == "forward":
            journal.delete_attribute(layer.module, name)
        else:
            journal.set_attribute(layer.module, name, _own_forward(layer.module))
    return [layer.path for layer in chosen]


def checkpoint_activations(
    model: nn.Module,
    target: Target | None = None,
    *,
    every: int | None = None,
    flatten: bool = False,
    skip_last: bool = False,
    dry_run: bool = False,
) -> Report:
    """Recompute activations in the backward pass, to save memory. See `Workbench.checkpoint_activations`."""
    return perform_once(CheckpointActivations(target, every, flatten, skip_last), model, dry_run=dry_run)


def keep_activations(model: nn.Module, target: Target | None = None, *, dry_run: bool = False) -> Report:
    """Turn off the checkpointing that `checkpoint_activations` turned on."""
    return perform_once(KeepActivations(target), model, dry_run=dry_run)
