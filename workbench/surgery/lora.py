"""The edits that add LoRA to layers, and merge it into their weights."""

import dataclasses
from typing import Any, Self

import torch
from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, percent, short_number
from workbench.integrations import configs
from workbench.model.journal import Journal, hooks
from workbench.model.running.context import ModelContext
from workbench.model.state import lora_layer
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.state.lora_layer import CHILD, LoRA, lora_of
from workbench.model.structure import kinds
from workbench.model.structure.heads import find_heads
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target, literal_names
from workbench.model.structure.tree import Layer, Tree, join
from workbench.surgery import parts
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.freezing import Freeze, Unfreeze
from workbench.surgery.low_rank import Factorized
from workbench.surgery.replacing.fitting import leave_nested_tensors, match_placement, seeded
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count, shape_of

_ADDING, _LENDING = "workbench_lora", "workbench_lent_weights"
MAX_RANK = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class AddLora(Edit):
    """Its result has, for each layer, the path of the one whose call lends it its weight, or None."""

    kind = "add_lora"
    changes_structure = True
    target: Target | None = None
    rank: int = 8
    alpha: float | None = None
    dropout: float = 0.0
    also_train: Target | None = None
    freeze: bool = True
    seed: int | None = None

    def resolve(self, context: ModelContext) -> Self:
        if (rank := arguments.whole_number("rank", self.rank, low=1)) > MAX_RANK:
            raise WorkbenchError(f"rank may be up to {MAX_RANK:,}, but it is {rank:,}.")
        return dataclasses.replace(
            self,
            target=context.spec(self.target),
            rank=rank,
            alpha=arguments.number("alpha", rank if self.alpha is None else self.alpha),
            dropout=arguments.share("dropout", self.dropout),
            also_train=None if self.also_train is None else context.spec(self.also_train) or None,
            freeze=arguments.flag("freeze", self.freeze),
            seed=arguments.seed_or_new(self.seed),
        )

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection = context.select(self.target)
        tree, trace = selection._tree, context.trace_if_it_runs(selection._tree)
        trained = context.resolver(tree).lenient([]) if self.also_train is None else context.select(self.also_train)
        found = [each for each in adaptable(selection) if each.path not in trained]
        layers = [each for each in found if CHILD not in each.module._modules]
        if not layers:
            why = "has LoRA already" if found else "holds no linear, conv, attention or embedding layer to adapt"
            raise WorkbenchError(f"The target, {quoted(selection.roots)}, {why}.")
        lenders = {layer.path: _caller_of_weight(layer, trace.run_order if trace else None) for layer in layers}
        if self.freeze and (rest := _rest_of(tree, trained)):
            Freeze(rest).apply(context, journal)
        if trained:
            Unfreeze(trained).apply(context, journal)
        self._install(lenders, tree, journal)

        parameters = context.tree().parameters.values()
        total, training = (sum(element_count(p) for p in parameters if p.requires_grad or every) for every in (1, 0))
        summary = (
            f"Added LoRA of rank {self.rank} to {counted(len(layers), 'layer')}. {short_number(training)} of "
            f"{short_number(total)} parameters train ({percent(training / total, 2)})."
        )
        notes = [f"Also trainable: {quoted(trained.roots)}."] if trained else []
        heads = [each for each in find_heads(tree) if each not in layers and each.path not in trained]
        if self.freeze and (frozen := [each.path for each in heads if _is_untied(each, tree)]):
            notes.append(f"The head, {quoted(frozen)}, is frozen. If it is new, use also_train='kind:head'.")
        if len(found) > len(layers):
            notes.append(f"Left out {quoted(each.path for each in found if each not in layers)}: it has LoRA already.")
        if self.dropout and (lent := [path for path, lender in lenders.items() if lender is not None]):
            notes.append(f"There is no dropout on {quoted(lent)}, where the update goes into the weight itself.")
        return Report(summary, [join(path, CHILD) for path in lenders], notes, {"layers": lenders})

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        return any(lender not in (None, path) for path, lender in result.get("layers", {}).items())

    def _install(self, lenders: Data, tree: Tree, journal: Journal) -> None:
        for path, lender in lenders.items():
            layer, key = tree.layer(path), _weight_key(tree.layer(path).module)
            if key is None:
                raise WorkbenchError(f"'{path}' has no weight for LoRA to adapt.")
            with seeded(self.seed or 0, path):
                lora = LoRA(layer.module, key, self.rank, self.alpha or 0.0, self.dropout, lent=lender is not None)
            journal.set_children(layer.module, {**layer.module._modules, CHILD: match_placement(lora, layer, tree)})
            leave_nested_tensors(layer, journal)
            if lender is None:
                hooks.set_forward_hook(layer.module, _ADDING, lora_layer.add_update, journal)
            else:
                hooks.set_pre_hook(tree.layer(lender).module, _LENDING, lora_layer.lend_weights, journal)
                hooks.set_forward_hook(tree.layer(lender).module, _LENDING, lora_layer.take_weights_back, journal)

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        edit = cls.from_step({**request, "target": None, "also_train": None}, result, callables)
        edit.resolve(context)._install(result["layers"], context.tree(), journal)


def _is_untied(layer: Layer, tree: Tree) -> bool:
    return all(len(tree.aliases[id(slot.tensor)]) == 1 for slot in layer.parameters())


def _weight_key(module: nn.Module) -> str | None:
    if isinstance(module, nn.MultiheadAttention):
        key = "in_proj_weight"
    elif kinds.is_quantizable(module) or isinstance(module, nn.Embedding):
        key = "weight"
    else:
        return None
    weight = module._parameters.get(key)
    return key if weight is not None and shape_of(weight) and weight.is_floating_point() else None


def adaptable(selection: Selection) -> list[Layer]:
    """Embeddings count only where they are asked for. Of a whole model, the linear layers but the head are meant."""
    tree, named = selection._tree, literal_names(selection._spec)
    found = parts.each_once(tree.layers[path] for path, module in selection.modules.items() if _weight_key(module))
    if selection.roots == [""]:
        heads = find_heads(tree)
        body = [each for each in found if each not in heads and not kinds.is_embedding(each.module)]
        linear = [each for each in body if not kinds.is_conv(each.module)]
        return linear or body or found
    roots = {*named, *selection.roots}
    return [each for each in found if not kinds.is_embedding(each.module) or each.path in roots]


def _caller_of_weight(layer: Layer, run_order: list[str] | None) -> str | None:
    module = layer.module
    above = (each for each in layer.ancestors() if not isinstance(each.module, Factorized))  # it may be only read too
    if caller := next((each for each in above if parts.is_callable_layer(each.module)), None):
        is_only_read = run_order is not None and layer.path not in run_order and caller.path in run_order
        if is_only_read or isinstance(caller.module, nn.MultiheadAttention):
            return caller.path
    unusual = getattr(module, "groups", 1) > 1 or getattr(module, "transposed", False) or getattr(module, "max_norm", 0)
    return None if parts.computes_plainly(module) and not unusual else layer.path


def _rest_of(tree: Tree, trained: Selection) -> Selection:
    """All but earlier LoRA layers, tensors of which chosen rows train, and what was asked to train."""
    kept = {*trained._members}
    for name, slot in tree.tensors.items():
        if isinstance(slot.module, LoRA) or FROZEN_ROWS.of(tree, slot.tensor) is not None:
            kept.add(name)
    members = frozenset({*tree.layers, *tree.tensors} - kept)
    return Selection(tree, members, Selection(tree, members, []).roots)


@dataclasses.dataclass(frozen=True, eq=False)
class MergeLora(Edit):
    kind = "merge_lora"
    changes_structure = True
    target: Target | None = None

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection = context.select(self.target)
        layers = parts.each_once(each for each in selection._layers() if lora_of(each.module))
        if not layers:
            return Report("Nothing changed: the target has no LoRA to merge.", result={"layers": []})
        notes = merge(layers, selection._tree, journal)
        paths = [layer.path for layer in layers]
        if not any(parameter.requires_grad for parameter in context.tree().parameters.values()):
            notes.append("Every parameter is now frozen. To train on, use unfreeze().")
        return Report(f"Merged LoRA into {counted(len(paths), 'layer')}.", paths, notes, {"layers": paths})

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        tree = context.tree()
        merge([tree.layer(path) for path in result["layers"]], tree, journal)


@torch.no_grad()
def merge(layers: list[Layer], tree: Tree, journal: Journal) -> list[str]:
    """Put each layer's update into its weight, and take its LoRA off. Returns notes."""
    untied, masked = [], []
    for layer in layers:
        if (lora := lora_of(layer.module)) is None:
            raise WorkbenchError(f"'{layer.path}' has no LoRA to merge.")
        weight: Any = layer.module.get_parameter(lora.key)
        if type(weight).dequantize is not torch.Tensor.dequantize:  # a quantized subclass, such as torchao's
            raise WorkbenchError(
                f"The weight of '{layer.path}' is a quantized {type(weight).__name__}, which cannot take the update. "
                "Keep the LoRA as it is, or merge it into the model before that is quantized."
            )
        merged, mask = lora.updated(weight), journal.mask(weight)
        if mask is not None:
            merged = merged.masked_fill(mask.dense(merged.device), 0)
            masked.append(layer.path)
        if any(slot.module is not layer.module for slot in journal._slots(weight)):
            journal.set_attribute(layer.module, lora.key, nn.Parameter(merged, weight.requires_grad))
            untied.append(layer.path)
            if any(kinds.is_embedding(slot.module) for slot in tree.aliases[id(weight)]):
                configs.untie_embeddings(layer, journal)
        elif not weight.is_meta:
            journal.write(weight, merged)
        journal.set_children(layer.module, {key: each for key, each in layer.module._modules.items() if key != CHILD})
    drop_idle_hooks(tree.model, journal)
    notes = [f"{quoted(untied)} has a weight of its own now: the update was not for what it was tied to."] * bool(
        untied
    )
    if masked:
        notes.append(
            f"The masks of {quoted(masked)} hold, so the update was dropped there and the outputs shift. "
            "To keep the outputs instead, undo this and use release_masks() first."
        )
    return notes


def drop_idle_hooks(model: nn.Module, journal: Journal) -> None:
    for module in model.modules():
        if lora_of(module) is None:
            hooks.set_forward_hook(module, _ADDING, None, journal)
        if _LENDING in module._forward_hooks and not any(isinstance(m, LoRA) and m.lent for m in module.modules()):  # type: ignore[comparison-overlap]
            hooks.set_pre_hook(module, _LENDING, None, journal)
            hooks.set_forward_hook(module, _LENDING, None, journal)


def add_lora(
    model: nn.Module,
    target: Target | None = None,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    also_train: Target | None = None,
    freeze: bool = True,
    inputs: Any = None,
    seed: int | None = None,
    dry_run: bool = False,
) -> Report:
    """Give layers a trainable low-rank update, and freeze the rest. See `Workbench.add_lora`."""
    return perform_once(AddLora(target, rank, alpha, dropout, also_train, freeze, seed), model, inputs, dry_run=dry_run)


def merge_lora(model: nn.Module, target: Target | None = None, *, dry_run: bool = False) -> Report:
    """Put the updates of LoRA into the weights, and take it off. See `Workbench.merge_lora`."""
    return perform_once(MergeLora(target), model, dry_run=dry_run)
