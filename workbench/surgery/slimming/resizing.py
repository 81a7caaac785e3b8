"""Rebuilding a model at the widths of a narrower checkpoint or shape file."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import numpy as np
from torch import nn

from workbench.analysis.channels import choosing
from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.planning import plan
from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import counted, short_number
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.running.probing import with_inputs
from workbench.model.running.runnable import RunnableModel
from workbench.model.structure import size_attributes
from workbench.model.structure.heads import find_heads
from workbench.model.structure.layer_sizes import ShapeOf, has_stock_forward, layer_sizes, shapes_after
from workbench.model.structure.tree import Layer, Tree
from workbench.surgery.cut import Cut, damaged, repeat_cut
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.effects import Effects
from workbench.surgery.report import Report
from workbench.surgery.slimming.committing import follow_cut, make_cut
from workbench.surgery.slimming.wanted_shapes import wanted_shapes
from workbench.tensors.chunks import Shape, total_elements

Model = TypeVar("Model", bound=nn.Module)


@dataclasses.dataclass(frozen=True, eq=False)
class ResizeTo(Edit):
    kind = "resize_to"
    positional = ("source",)
    changes_structure = True
    source: Any

    def resolve(self, context: ModelContext) -> Self:
        return dataclasses.replace(self, source=wanted_shapes(context.tree(), self.source))

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        if not self.source:
            return Report("Nothing changed: the model already has those widths.", result={"cuts": []})
        tree, runnable = context.tree(), with_inputs(context)
        before = total_elements(tree.parameters.values())
        report = Report(changed=list(self.source), result={"cuts": []})
        # A traced cut also finds attributes such as num_heads. What it cannot explain is resized directly.
        if runnable and (traced := _cut_by_groups(runnable, self.source, journal)):
            report.result["cuts"].append(traced.result)
            report.notes += traced.notes
        if rest := {name: shape for name, shape in self.source.items() if tree.tensors[name].tensor.shape != shape}:
            cut = _direct_cut(tree, rest)
            cut.apply(tree, journal)
            recorded: Data = {}
            report.notes = follow_cut(cut, runnable or context, journal, recorded)
            report.result["cuts"].append(recorded | cut.to_data(tree))
            if runnable and runnable is not context:
                _check_it_runs(runnable)
        if not runnable:
            report.notes.append("The model was not run, since it has no example inputs.")
        after = total_elements(tree.parameters.values())
        report.summary = (
            f"Resized {counted(len(self.source), 'tensor')}: {short_number(before)} → {short_number(after)} "
            "parameters. They hold leftover values until weights are loaded."
        )
        return report

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        if not isinstance(cuts := result.get("cuts"), list):
            damaged("it needs a list under 'cuts'")
        for cut in cuts:
            repeat_cut(cut, context.tree(), journal)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(cuts_widths=True)


def _cut_by_groups(context: ModelContext, wanted: Mapping[str, Shape], journal: Journal) -> Report | None:
    with observing(context.model):
        analysis = Analysis(RunnableModel.of(context, context.tree(), ""))
        if not (removal := removal_that_gives(analysis, wanted)):
            return None
        outcome = plan(analysis, removal, lambda groups: {group: removal[group] for group in groups})
    return make_cut(analysis, outcome, context, journal) if outcome.proof else None


def removal_that_gives(analysis: Analysis, wanted: Mapping[str, Shape]) -> Removal | None:
    """The last units of each group, as many as the shapes call for. None if the shapes contradict each other."""
    equations = []  # for each axis: how many positions it loses, and how many a unit of each group has in it
    for axis in analysis.trace.ledger.axes:
        size = axis.stop - axis.start
        numbers, counts = np.unique(analysis.group_of_label[axis.start : axis.stop], return_counts=True)
        groups = [(analysis.groups[n], count) for n, count in zip(numbers, counts.tolist(), strict=True) if n >= 0]
        shares = {group: count / group.size for group, count in groups if not group.lock}
        slot_is_saved = axis.tensor in wanted or isinstance(analysis.runnable.tensors[axis.tensor], nn.Parameter)
        if shares and slot_is_saved:
            equations.append((size - wanted[axis.tensor][axis.dim] if axis.tensor in wanted else 0, shares))
    lost: dict[CoupledGroup, float] = {}
    pending = sorted(equations, key=lambda equation: len(equation[1]))
    while pending:
        unsolved = []
        for total, shares in pending:
            unknown = [group for group in shares if group not in lost]
            left = total - sum(lost[group] * share for group, share in shares.items() if group in lost)
            if len(unknown) > 1:
                unsolved.append((total, shares))
            elif unknown:
                lost[unknown[0]] = left / shares[unknown[0]]
        if len(unsolved) == len(pending):  # only their sum is known, so any split of it will do
            total, shares = unsolved[0]
            first = next(group for group in shares if group not in lost)
            lost[first] = round(first.size * total / sum(group.size * share for group, share in shares.items()))
        pending = unsolved
    removal = {g: choosing.lowest(g, -np.arange(g.size, dtype=float), count) for g, count in lost.items() if count > 0}
    kept = analysis.kept(analysis.gone(removal))
    for name, axes in kept.items():
        tensor = analysis.runnable.tensors[name]
        if name not in wanted and not isinstance(tensor, nn.Parameter):
            continue
        if any(len(indices) != wanted.get(name, tensor.shape)[dim] for dim, indices in axes.items()):
            return None
    return {group: positions for group, positions in removal.items() if len(positions)}


def _direct_cut(tree: Tree, wanted: Mapping[str, Shape]) -> Cut:
    """Keep the leading indices of each tensor, and set the sizes that can be read off the new shapes."""
    tensors = {name: tree.tensors[name].tensor for name in wanted}
    cut = Cut({name: tuple(tensor.shape) for name, tensor in tensors.items()})
    changes: dict[Layer, size_attributes.SizeChanges] = {}
    for name, shape in wanted.items():
        cut.kept[name] = {dim: np.arange(size) for dim, size in enumerate(shape) if size != cut.shapes[name][dim]}
    shape_of = shapes_after(tensors, cut.kept)
    for slot in tree.tensors.values():
        layer: Layer | None = tree.layers[slot.path]
        while layer is not None:
            for old, new in zip(slot.tensor.shape, shape_of(slot.tensor), strict=True):
                changes.setdefault(layer, size_attributes.SizeChanges()).add(old, new)
            layer = layer.parent
    by_axis = size_attributes.matching_axes({layer.module for layer in changes}, shape_of)
    classifiers = [head.tensors[0].tensor for head in find_heads(tree) if head.tensors]
    for layer, own in changes.items():
        module = layer.module
        if not own.changed:
            continue
        _refuse_to_guess_heads(layer, shape_of)
        sizes = (
            {} if has_stock_forward(module) else size_attributes.certain_updates(module, own) | by_axis.get(module, {})
        )
        sizes |= layer_sizes(module, shape_of)
        for weight in classifiers[:1] if layer.parent is None else []:
            for name, size in (("num_classes", 0), ("num_features", 1), ("head_hidden_size", 1)):
                if weight.ndim > size and vars(module).get(name) == weight.shape[size]:
                    sizes[name] = shape_of(weight)[size]
        if sizes := {name: value for name, value in sizes.items() if getattr(module, name) != value}:
            cut.sizes[layer.path] = sizes
    return cut


def _refuse_to_guess_heads(layer: Layer, shape_of: ShapeOf) -> None:
    """With a stale number of heads, attention can run and be wrong."""
    counts = [name for name in size_attributes.own_sizes(layer.module) if size_attributes.counts_heads(name)]
    matrices = [slot.tensor for part in (layer, *layer.children) for slot in part.tensors if slot.tensor.ndim > 1]
    changed = [tensor for tensor in matrices if shape_of(tensor) != tensor.shape]
    if isinstance(layer.module, nn.MultiheadAttention):
        if shape_of(layer.module.out_proj.weight)[1] % layer.module.head_dim == 0:
            return
    elif not (counts and len(changed) > 1):
        return
    raise WorkbenchError(
        f"The attention in {layer.path!r} is narrower in the source, and its shapes alone do not say how many heads "
        "are left. Pass inputs= so that it can be traced; only whole heads can have been removed."
    )


def _check_it_runs(context: ModelContext) -> None:
    runnable = RunnableModel.of(context, context.tree(), "")
    try:
        with observing(runnable.instance()):
            runnable.run()
    except Exception as error:
        raise WorkbenchError(
            f"At those widths the model no longer runs ({describe_error(error)}), so nothing was changed. "
            "Check that the source is complete, and was pruned from this architecture."
        ) from error


def resize_to(model: Model, source: Any, inputs: Any = None) -> Model:
    """Narrow the model in place to the widths of a checkpoint or a timm shape file, ready to load. Returns it."""
    perform_once(ResizeTo(source), model, inputs)
    return model
