"""The edit that folds BatchNorm into the layer before it."""

import dataclasses
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.measure.feeders import feeders_by_order, feeders_by_running
from workbench.base.errors import describe_error, quoted
from workbench.base.formatting import counted
from workbench.base.torch_private import registered
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.state.grids import GRIDS
from workbench.model.structure import kinds
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree
from workbench.surgery import parts
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.new_layers.placement import put_in_place
from workbench.surgery.report import Report
from workbench.tensors.chunks import has_values
from workbench.tensors.devices import as_float64

_NOT_LINEAR = "the layer before it adapts, quantizes or standardizes its weight"


@dataclasses.dataclass(frozen=True, eq=False)
class FoldNorms(Edit):
    kind = "fold_norms"
    changes_structure = True
    needs_inputs = True
    target: Target | None = None

    def keeps_output(self, context: ModelContext) -> bool:
        return True

    def pairs(self, context: ModelContext) -> tuple[dict[str, str], list[str]]:
        """Each norm that can be folded with the layer that takes it, and notes on the others."""
        selection = context.select(self.target)
        tree, runs = selection._tree, context.trace_if_it_runs(selection._tree) is not None
        norms = parts.each_once(layer for layer in tree.layers.values() if is_batch_norm(layer.module))
        feeders = (
            feeders_by_running(tree, context.example, norms) if context.example and runs else feeders_by_order(norms)
        )
        pairs: dict[str, str] = {}
        left: dict[str, list[str]] = {}
        for norm in norms:
            feeder = feeders[norm.path]
            if norm.path in selection or (isinstance(feeder, Layer) and feeder.path in selection):
                if isinstance(feeder, Layer) and not (obstacle := _obstacle(feeder, norm, tree)):
                    pairs[norm.path] = feeder.path
                else:
                    left.setdefault(feeder if isinstance(feeder, str) else obstacle, []).append(norm.path)
        return pairs, [f"Left {quoted(paths)}: {why}." for why, paths in left.items()]

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        pairs, notes = self.pairs(context)
        if not pairs:
            why = "none can be folded" if notes else "the target has no BatchNorm"
            return Report(f"Nothing changed: {why}.", notes=notes, result={"pairs": {}})
        _fold_all(pairs, context.tree(), journal)
        summary = f"Folded {counted(len(pairs), 'norm')} into the layers before them."
        notes.append("Their statistics are now fixed, also in training.")
        return Report(summary, list(pairs), notes, {"pairs": pairs})

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        _fold_all(result["pairs"], context.tree(), journal)


def is_batch_norm(module: nn.Module) -> bool:
    named = any("BatchNorm" in base.__name__ for base in type(module).__mro__)
    return named and all(registered(module._buffers, key) is not None for key in ("running_mean", "running_var"))


def _obstacle(feeder: Layer, norm: Layer, tree: Tree) -> str:
    module: Any = feeder.module
    weight = registered(module._parameters, "weight")
    if weight is None or feeder.children or module._forward_hooks:
        return _NOT_LINEAR
    if GRIDS.of(tree, weight) and getattr(module, "transposed", False) and module.groups > 1:
        return "the layer before it is quantized, with scales that its groups share"
    try:
        if not _scales_with_its_weight(module):
            return _NOT_LINEAR
    except Exception as error:
        return f"the layer before it could not be tested for being linear in its weight ({describe_error(error)})"
    if any(slot.module is not module for own in feeder.tensors for slot in tree.aliases[id(own.tensor)]):
        return "the layer before it shares its weight with another"
    return "hooks on it would be lost" if norm.module._forward_hooks or norm.module._forward_pre_hooks else ""


def _scales_with_its_weight(module: Any) -> bool:
    """A subclass may only pad differently, or it may standardize its weight. Trying it tells the two apart."""
    if parts.computes_plainly(module) or not has_values(module.weight):
        return True
    width = getattr(module, "in_channels", None) or module.weight.shape[kinds.input_axis(module)]
    probe = module.weight.new_ones(2, width, *(size * 4 for size in module.weight.shape[2:]))
    with observing(module):
        probe = torch.randn_like(probe)
        doubled = {name: 2 * tensor for name, tensor in module.named_parameters() if name in ("weight", "bias")}
        return torch.allclose(torch.func.functional_call(module, doubled, probe), 2 * module(probe), 1e-3, 1e-5)


@torch.no_grad()
def _fold_all(pairs: Data, tree: Tree, journal: Journal) -> None:
    for norm_path, path in pairs.items():
        norm: Any = tree.layer(norm_path).module
        layer: Any = tree.layer(path).module
        scale = (as_float64(norm.running_var) + getattr(norm, "eps", 1e-5)).rsqrt()
        scale = scale if norm.weight is None else scale * as_float64(norm.weight)
        bias = ((0 if layer.bias is None else as_float64(layer.bias)) - as_float64(norm.running_mean)) * scale
        bias = (bias if norm.bias is None else bias + as_float64(norm.bias)).to(layer.weight)
        if has_values(layer.weight):
            values = _scaled(layer, scale).to(layer.weight.dtype) + 0.0  # masks hold no −0.0
            if (grid := journal.grid(layer.weight)) is not None:
                journal.constrain(GRIDS, layer.weight, grid := grid.scaled(scale, values.dtype))
                values = grid.rounded(values)
            journal.write(layer.weight, values)
        if layer.bias is None:
            journal.set_attribute(layer, "bias", nn.Parameter(bias, layer.weight.requires_grad))
        elif has_values(layer.bias):
            journal.set_mask(layer.bias, None)
            journal.write(layer.bias, bias)
        fused = OrderedDict(norm.named_children())  # the dropout and activation that timm puts into its norms
        stand_in = nn.Sequential(fused) if fused else nn.Identity()
        for place in tree.places[id(norm)]:
            put_in_place(tree.layers[place], stand_in, tree, journal)


def _scaled(layer: Any, scale: Tensor) -> Tensor:
    weight: Tensor = as_float64(layer.weight)
    if kinds.input_axis(layer) == 1:
        return weight * scale.view(-1, *[1] * (weight.ndim - 1))
    groups = getattr(layer, "groups", 1)  # (inputs, outputs of one group, ...)
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (grouped * scale.view(groups, 1, -1, 1)).reshape(weight.shape)


def fold_norms(model: nn.Module, target: Target | None = None, *, inputs: Any = None, dry_run: bool = False) -> Report:
    """Fold each BatchNorm into the conv or linear layer before it. See `Workbench.fold_norms`."""
    return perform_once(FoldNorms(target), model, inputs, dry_run=dry_run)
