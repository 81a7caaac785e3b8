"""Blocks that are built alike and run alike, so that a trial cut of one speaks for all."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn

from workbench.analysis.channels.analysis import Analysis
from workbench.analysis.channels.checking.reference import with_tensors
from workbench.analysis.channels.choosing import step_of
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.tracing.fields import Field
from workbench.model.running.instance import wrap_forward
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel
from workbench.model.structure.targets import renamed
from workbench.model.structure.tree import Layer


@dataclasses.dataclass
class Shortened:
    """The model with only the first of each kind of block. The others pass their input on."""

    analysis: Analysis
    twins: dict[CoupledGroup, CoupledGroup]  # for each open group of the whole model, the one here that stands for it
    firsts: dict[str, str]  # by the path of each block that is passed over, that of its like

    def lock_of(self, group: CoupledGroup) -> str | None:
        reason = self.twins[group].lock
        path = next((path for path in self.firsts if f"{group.name}.".startswith(f"{path}.")), None)
        if reason is None or path is None:
            return reason
        for end in "'.":
            reason = reason.replace(f"'{self.firsts[path]}{end}", f"'{path}{end}")
        return reason


def shortened(analysis: Analysis) -> Shortened | None:
    """None if no blocks are alike, or if a trace of the shorter model does not show the same groups."""
    if not (firsts := dict(_repeats(analysis.runnable.weights.tree.root, analysis))):
        return None
    try:
        with observing(analysis.runnable.model):
            short = Analysis(_passing_over(analysis.runnable, firsts))
    except Exception:  # the model relies on more of a block than its output
        return None
    by_name, twins = {group.name: group for group in short.groups}, {}
    for group in (group for group in analysis.groups if not group.lock):
        twin = by_name.get(renamed(group.name, firsts) or "")
        if twin is None or _outline(twin, firsts) != _outline(group, firsts):
            return None
        twins[group] = twin
    return Shortened(short, twins, firsts)


def _outline(group: CoupledGroup, firsts: dict[str, str]) -> Hashable:
    axes = frozenset((renamed(axis.tensor, firsts), axis.dim) for axis in group.members)
    return group.kind, group.size, step_of(group), group.lock, bool(group.inexact), axes


def _repeats(parent: Layer, analysis: Analysis) -> Iterator[tuple[str, str]]:
    seen: dict[Hashable, str] = {}
    for index, block in enumerate(parent.children):
        is_block = isinstance(parent.module, nn.ModuleList | nn.Sequential) and _keeps_its_channels(block, analysis)
        if is_block and (first := seen.setdefault(_signature(block, index, analysis), block.path)) != block.path:
            yield block.path, first
        else:
            yield from _repeats(block, analysis)


def _keeps_its_channels(block: Layer, analysis: Analysis) -> bool:
    """Whether it runs once, shares no weight, and gives back the channels that it took."""
    tree, slots = analysis.runnable.weights.tree, block.parameters()
    if not slots or any(len(tree.aliases[id(slot.tensor)]) > 1 for slot in slots):
        return False
    calls = [call for call in analysis.trace.passes[0].calls if call.module is block.module]

    def units(tensors: list[list[Field]]) -> list[Any]:
        return [(field.shape, analysis.units.of[field].tobytes()) for fields in tensors[:1] for field in fields]

    return len(calls) == 1 and units(calls[0].inputs) == units(calls[0].outputs) != []


def _signature(block: Layer, index: int, analysis: Analysis) -> tuple[object, ...]:
    """Classes, shapes, settings, and the shapes that each layer's code handled. A block may know its own number."""
    parts = []
    for layer in block.walk():
        settings = [
            (name, "index" if value == index and ("idx" in name or "layer" in name or "index" in name) else value)
            for name, value in vars(layer.module).items()
            if type(value) in (int, bool, str, type(None))
        ]
        shapes = [(slot.key, slot.tensor.shape, slot.tensor.dtype) for slot in layer.tensors]
        handled = [[each.shape for each in run.events.get(layer.module, ())] for run in analysis.trace.passes]
        parts.append((layer.path[len(block.path) :], type(layer.module), repr((settings, shapes, handled))))
    return tuple(parts)


def _passing_over(runnable: RunnableModel, firsts: dict[str, str]) -> RunnableModel:
    likes = {runnable.modules[path]: runnable.modules[first] for path, first in firsts.items()}

    def run() -> Any:
        results: dict[nn.Module, Any] = {}

        def call(module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if module not in likes:
                results[module] = forward(*args, **kwargs)
                return results[module]
            result = results[likes[module]]
            return with_tensors(result, {id(tensors_in(result)[0]): tensors_in((args, kwargs))[0]})

        for module in {*likes, *likes.values()}:
            wrap_forward(module, call)
        return runnable.run()

    gone = dict.fromkeys(firsts)
    modules = {path: module for path, module in runnable.modules.items() if renamed(path, gone) is not None}
    tensors = {name: tensor for name, tensor in runnable.tensors.items() if renamed(name, gone) is not None}
    return dataclasses.replace(runnable, modules=modules, tensors=tensors, run=run)
