"""The edits that add LoRA to layers, and merge it into their weights."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import torch
from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, percent, short_number
from workbench.integrations import configs
from workbench.integrations.origins import pretrained_origins
from workbench.model.journal import Journal, hooks
from workbench.model.running.calls import always_called
from workbench.model.running.context import ModelContext
from workbench.model.state import held_norms, lora_layer
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.state.lora_layer import CHILD, LoRA, adapters_of, lora_of
from workbench.model.structure import kinds
from workbench.model.structure.heads import find_heads
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree, join
from workbench.model.structure.weights import WeightInfo, Weights
from workbench.surgery import parts
from workbench.surgery.baseline import SMALL_HEAD
from workbench.surgery.edit import Callables, Data, Edit, effects_of, perform_once
from workbench.surgery.effects import Effects
from workbench.surgery.freezing import Freeze, Unfreeze
from workbench.surgery.lineage import RecordedStep, lineage_of
from workbench.surgery.lora_targets import Targets, lender_of, lora_targets, weight_key
from workbench.surgery.new_layers.placement import leave_nested_tensors, seeded
from workbench.surgery.original_files import not_pretrained
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count, has_values

_ADDING, _LENDING = "workbench_lora", "workbench_lent_weights"
MAX_RANK = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class AddLora(Edit):
    """Its result has, for each layer, the path of the one whose call lends it its weight, or None.

    `stacks` has the input axis of each stack of experts, `sparse` names the weights that were pruned, and
    `rounds` those that were on a grid.
    """

    kind = "add_lora"
    changes_structure = True
    as_first_release: ClassVar[bool] = False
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
        alpha = arguments.number("alpha", rank if self.alpha is None else self.alpha)
        if not alpha and not self.as_first_release:
            raise WorkbenchError("alpha is 0, which scales the update to nothing, so it could never train. Use more.")
        also_train = self.also_train
        if also_train is None and not self.as_first_release:
            also_train = new_heads(lineage_of(context.model).steps, context, self.target)
        return dataclasses.replace(
            self,
            target=context.spec(self.target),
            rank=rank,
            alpha=alpha,
            dropout=arguments.share("dropout", self.dropout),
            also_train=None if also_train is None else [] if also_train == [] else context.spec(also_train) or None,
            freeze=arguments.flag("freeze", self.freeze),
            seed=arguments.seed_or_new(self.seed),
        )

    def layers(self, context: ModelContext, selection: Selection) -> tuple[list[Layer], Targets, Selection]:
        """The layers that get an adapter, what was found in the target, and what trains in full instead."""
        nothing = context.resolver(selection._tree).lenient([])
        trained = context.select(self.also_train) if self.also_train else nothing
        targets = lora_targets(selection, as_first_release=self.as_first_release)
        found = [each for each in targets.weights if each.path not in trained]
        layers = [each for each in found if CHILD not in each.module._modules and not adapters_of(each.module)]
        if not layers:
            kind = "layer that LoRA can" if targets.notes else "linear, conv, attention or embedding layer to"
            why = "has LoRA already" if found else f"holds no {kind} adapt"
            raise WorkbenchError(" ".join([f"The target, {quoted(selection.roots)}, {why}.", *targets.notes]))
        return layers, targets, trained

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection = context.select(self.target)
        tree = selection._tree
        layers, targets, trained = self.layers(context, selection)
        heads = find_heads(tree, context.run_order(tree))
        result = self._plan({each: targets.weights[each] for each in layers}, always_called(context, tree), journal)
        lenders = result["layers"]
        if self.freeze and (rest := rest_of(tree, trained)):
            Freeze(rest).apply(context, journal)
        if trained:
            Unfreeze(trained).apply(context, journal)
        added = self.install(result, tree, journal)

        parameters = context.tree().parameters.values()
        total, training = (sum(element_count(p) for p in parameters if p.requires_grad or every) for every in (1, 0))
        summary = (
            f"Added LoRA of rank {self.rank} to {counted(len(layers), 'layer')}. {short_number(training)} of "
            f"{short_number(total)} parameters train ({percent(training / total, 2)})."
        )
        notes = [f"Also trainable: {quoted(trained.roots)}."] if trained else []
        heads = [each for each in heads if each not in layers and each.path not in trained]
        if self.freeze and (frozen := [each.path for each in heads if _is_untied(each, tree)]):
            notes.append(f"The head, {quoted(frozen)}, is frozen. If it is new, use also_train='kind:head'.")
        if adapted := [each.path for each in targets.weights if each.path not in trained and each not in layers]:
            notes.append(f"Left out {quoted(adapted)}: it has LoRA already.")
        if rounds := result.get("rounds"):
            notes.append(f"The update of {quoted(rounds)} is rounded to the grid at each call, so it merges exactly.")
        if self.dropout and (lent := [path for path, lender in lenders.items() if lender is not None]):
            notes.append(f"There is no dropout on {quoted(lent)}, where the update goes into the weight itself.")
        return Report(summary, added, notes + targets.notes, result)

    def _plan(self, targets: dict[Layer, list[WeightInfo]], run_order: Any, journal: Journal) -> Data:
        lenders, stacks, sparse, rounds = {}, {}, [], []
        for layer, infos in targets.items():
            masked = [info.slot.name for info in infos if journal.mask(info.slot.tensor) and not self.as_first_release]
            gridded = [info.slot.name for info in infos if journal.grid(info.slot.tensor)]
            lenders[layer.path] = lender_of(layer, infos[0], run_order, masked=bool(masked or gridded))
            if infos[0].packed and lenders[layer.path] is not None:
                raise WorkbenchError(
                    f"The weight of '{layer.path}' is quantized, and '{lenders[layer.path]}' reads it without calling "
                    "the layer, so LoRA cannot add to it. Leave it out of the target."
                )
            if infos[0].role == "experts":
                stacks[layer.path] = {info.slot.key: info.input_axis for info in infos}
            sparse += masked
            rounds += gridded
        result = {"layers": lenders} | ({"rounds": rounds} if rounds else {})
        return result | ({} if self.as_first_release else {"stacks": stacks, "sparse": sparse})

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Any:
        if "layers" in result and "stacks" not in result and not cls.as_first_release:
            return _FirstAddLora.from_step(request, result, callables)
        return super().from_step(request, result, callables)

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        return any(lender not in (None, path) for path, lender in result.get("layers", {}).items())

    def install(self, result: Data, tree: Tree, journal: Journal) -> list[str]:
        """Returns the paths of the adapters."""
        added, weights = [], Weights(tree)
        for path, lender in result["layers"].items():
            layer = tree.layer(path)
            for key, axis in result.get("stacks", {}).get(path, {weight_key(layer.module): None}).items():
                name, child = join(path, key), CHILD if axis is None else f"{key}_{CHILD}"
                if (info := weights[name] if name in tree.tensors else weights.of_layer(layer)) is None:
                    raise WorkbenchError(f"'{path}' has no weight for LoRA to adapt.")
                options = (self.rank, self.alpha or 0.0, self.dropout, lender is not None)
                with seeded(self.seed or 0, path if axis is None else name):
                    lora = LoRA(layer.module, info.slot.key, *options, name in result.get("sparse", ()), axis)
                if name in result.get("rounds", ()):
                    lora.rounds, lora.grid = True, journal.grid(info.slot.tensor)
                lora.to(info.slot.tensor.device, self._dtype(info)).train(held_norms.asked_mode(layer.module))
                journal.set_children(layer.module, {**layer.module._modules, child: lora})
                added.append(join(path, child))
            leave_nested_tensors(layer, journal)
            if lender is None:
                hooks.set_forward_hook(layer.module, _ADDING, lora_layer.add_update, journal)
            else:
                hooks.set_pre_hook(tree.layer(lender).module, _LENDING, lora_layer.lend_weights, journal)
                hooks.set_forward_hook(tree.layer(lender).module, _LENDING, lora_layer.take_weights_back, journal)
        return added

    def _dtype(self, info: WeightInfo) -> torch.dtype:
        """In half precision most steps of an optimizer would be rounded away."""
        dtype = info.slot.tensor.dtype
        return dtype if dtype == torch.float64 or (self.as_first_release and dtype.is_floating_point) else torch.float32

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        edit = cls.from_step({**request, "target": None, "also_train": []}, result, callables)
        edit.resolve(context).install(result, context.tree(), journal)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(keeps_architecture=True)


class _FirstAddLora(AddLora):
    """Repeats a step that the first release recorded."""

    as_first_release = True


def new_heads(steps: Iterable[RecordedStep], context: ModelContext, target: Target | None) -> list[str] | None:
    """The heads that these steps made, or that `from_pretrained` drew at random, unless one is itself the target."""
    paths = [path for step in steps for path in effects_of(step).new_heads] + _drawn_heads(context)
    return [path for path in context.resolver().lenient(paths).roots if path != target] or None


def _drawn_heads(context: ModelContext) -> list[str]:
    """Those that its files lack. One that an edit has changed would differ from them too, and says nothing."""
    tree, baseline = context.tree(), lineage_of(context.model).baseline
    if not any(pretrained_origins(tree)):
        return []
    slots = [slot for head in find_heads(tree) if _is_untied(head, tree) for slot in head.parameters()]
    small = [slot for slot in slots if has_values(slot.tensor) and element_count(slot.tensor) <= SMALL_HEAD]
    fresh = {slot.name: slot.tensor.detach() for slot in small if slot.key == "weight" and baseline.is_unchanged(slot)}
    return [tree.tensors[name].path for name in not_pretrained(fresh, tree)] if fresh else []


def _is_untied(layer: Layer, tree: Tree) -> bool:
    return all(len(tree.aliases[id(slot.tensor)]) == 1 for slot in layer.parameters())


def rest_of(tree: Tree, trained: Selection) -> Selection:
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

    def keeps_output(self, context: ModelContext) -> bool:
        return True

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection = context.select(self.target)
        layers = parts.each_once(each for each in selection._layers() if adapters_of(each.module))
        factors = (slot for slot in selection._slots() if not isinstance(slot.module, LoRA))
        if not layers and any(selection._weights[slot].role == "adapter" for slot in factors):
            raise WorkbenchError(
                "These adapters are peft's, so use its own call: model = model.merge_and_unload(), or fuse_lora() in "
                "diffusers. Then make a new Workbench of that model."
            )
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

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(keeps_architecture=True)


@torch.no_grad()
def merge(layers: list[Layer], tree: Tree, journal: Journal) -> list[str]:
    """Put each layer's update into its weight, and take its LoRA off. Returns notes."""
    untied, weights = [], Weights(tree)
    for layer in layers:
        if not (adapters := adapters_of(layer.module)):
            raise WorkbenchError(f"'{layer.path}' has no LoRA to merge.")
        for lora in adapters.values():
            weight, merged = _merged(layer, lora, weights, journal)
            if any(slot.module is not layer.module for slot in journal._slots(weight)):
                journal.set_attribute(layer.module, lora.key, nn.Parameter(merged, weight.requires_grad))
                untied.append(layer.path)
                if any(kinds.is_embedding(slot.module) for slot in tree.aliases[id(weight)]):
                    configs.untie_embeddings(layer, journal)
            elif not weight.is_meta:
                journal.write(weight, merged)
        children = layer.module._modules
        journal.set_children(layer.module, {key: each for key, each in children.items() if key not in adapters})
    drop_idle_hooks(tree.model, journal)
    note = f"{quoted(untied)} has a weight of its own now: the update was not for what it was tied to."
    return [note] if untied else []


def _merged(layer: Layer, lora: LoRA, weights: Weights, journal: Journal) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight, and its values with the update."""
    name = join(layer.path, lora.key)
    if obstacle := weights[name].obstacle if name in weights.tree.tensors else "is computed from other tensors":
        raise WorkbenchError(
            f"{name!r} {obstacle}, and cannot take the update. Keep the LoRA as it is, or merge it into a model whose "
            "weights are plain and not yet quantized."
        )
    weight = layer.module.get_parameter(lora.key)
    merged = lora.updated(weight)
    if journal.grid(weight) and not lora.rounds and not weight.is_meta and not torch.equal(merged, weight):
        raise WorkbenchError(
            f"The update of {name!r} is off its grid, as when quantize follows add_lora, so a merge cannot keep both "
            "the grid and the output. Nothing was changed. Call release_grids(), merge, and quantize again."
        )
    if (mask := journal.mask(weight)) is not None and not weight.is_meta:
        if (merged != weight)[mask.dense(merged.device)].any():
            raise WorkbenchError(
                f"The update of {name!r} reaches its pruned weights, as when pruning follows add_lora, so a merge "
                "cannot keep both the zeros and the output. Nothing was changed. To keep the output, call "
                "release_masks() first. To have zeros, prune again afterwards."
            )
        merged = merged.masked_fill(mask.dense(merged.device), 0)  # masks hold no −0.0
    return weight, merged


def lends_to_itself(module: nn.Module) -> bool:
    """Not so for a layer whose weight is read by its parent."""
    return _LENDING in module._forward_hooks  # type: ignore[comparison-overlap]


def drop_idle_hooks(model: nn.Module, journal: Journal) -> None:
    for module in model.modules():
        if lora_of(module) is None:
            hooks.set_forward_hook(module, _ADDING, None, journal)
        if lends_to_itself(module) and not any(isinstance(m, LoRA) and m.lent for m in module.modules()):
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
