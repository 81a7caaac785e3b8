"""Loading a peft folder as our own LoRA, as an edit."""

import dataclasses
import os
from typing import Any, Self

import torch
from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike
from workbench.base.formatting import counted
from workbench.checkpoints.peft.reading import Adapter, open_adapter, read_adapter
from workbench.checkpoints.peft.updates import Update, takes_transposed
from workbench.checkpoints.reader import Source
from workbench.checkpoints.stored import Shape
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.calls import always_called
from workbench.model.running.context import ModelContext
from workbench.model.state.lora_layer import CHILD, adapters_of
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree, is_saved, join
from workbench.model.structure.weights import WeightInfo
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.effects import Effects
from workbench.surgery.freezing import Freeze
from workbench.surgery.loading.plan import Transfer
from workbench.surgery.loading.writing import write_steps
from workbench.surgery.lora import AddLora, rest_of
from workbench.surgery.lora_targets import lender_of, lora_targets, weight_key
from workbench.surgery.report import Report
from workbench.tensors.chunks import shape_of


@dataclasses.dataclass(frozen=True, eq=False)
class LoadAdapter(Edit):
    """Its result has each weight's rank, alpha, lender and input axis, and what came whole or was untied."""

    kind = "load_adapter"
    positional = ("source",)
    changes_structure = True
    source: PathLike
    freeze: bool = True

    def resolve(self, context: ModelContext) -> Self:
        if not isinstance(self.source, str | os.PathLike):
            raise WorkbenchError(f"An adapter is a folder or 'hf://org/name', not a {type(self.source).__name__}.")
        return dataclasses.replace(self, freeze=arguments.flag("freeze", self.freeze))

    def checkpoints(self, context: ModelContext) -> list[tuple[list[Any], Any, Source]]:
        return [(["source"], self.resolve(context).request()["source"], open_adapter(self.source))]

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        tree = context.tree()
        if has_peft_layers(tree):
            raise WorkbenchError("This model has peft's layers, so use its own call: model.load_adapter(folder, name).")
        shapes = _shapes(tree)
        adapter = read_adapter(self.source, tree).placed(shapes, tree)
        earlier = [path for path, layer in tree.layers.items() if adapters_of(layer.module)]
        infos = _adapted_weights(adapter, context, tree)
        run_order, layers, updates = always_called(context, tree), dict[str, Data](), dict[str, Update]()
        for name, info in infos.items():
            layer, update = tree.layers[name.rpartition(".")[0]], adapter.updates[name]
            axis = info.input_axis if update.is_stack else None
            updates[name] = adapter.oriented(name, shapes[name], axis == 1 or takes_transposed(layer.module))
            lender = lender_of(layer, info, run_order, masked=False)
            if info.packed and lender is not None:
                raise WorkbenchError(f"The weight of '{layer.path}' is quantized, and '{lender}' reads it directly.")
            layers[name] = {"rank": update.rank, "alpha": update.scale * update.rank, "lender": lender, "axis": axis}
        result: Data = {"weights": layers, "dropout": adapter.config.dropout, "untied": _to_untie(adapter, tree)}
        self.replay({}, result, context, journal, {})
        changed = []
        for name, update in updates.items():
            path, _, key = name.rpartition(".")
            child, lora = next(each for each in adapters_of(tree.layers[path].module).items() if each[1].key == key)
            for own, saved in zip((lora.A, lora.B), update.finite_factors(name, adapter.name), strict=True):
                own.detach().copy_(saved)  # new tensors, which undo takes away whole
            changed.append(join(path, child))

        tree = context.tree()
        notes = _write_whole(adapter, tree, journal)
        trained = context.resolver(tree).lenient(sorted(adapter.trained))
        if self.freeze and (rest := rest_of(tree, trained)):
            Freeze(rest, statistics=False).apply(context, journal)  # peft lets them move too
        for parameter in trained.parameters.values():
            journal.set_trainable(parameter, parameter.is_floating_point())
        masked = [name for name, info in infos.items() if journal.mask(info.slot.tensor)]
        gridded = [name for name, info in infos.items() if journal.grid(info.slot.tensor)]
        notes += [
            note
            for note, names in {
                f"{quoted(result['untied'])} has a weight of its own now, as in peft.": result["untied"],
                f"The update reaches the pruned weights of {quoted(masked)}, so a merge needs release_masks().": masked,
                f"The update is off the grid of {quoted(gridded)}, so a merge needs release_grids().": gridded,
                f"The LoRA that {quoted(earlier)} had already still adds to the output.": earlier,
            }.items()
            if names
        ]
        ranks = sorted({update.rank for update in updates.values()}) or [0]
        rank = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        parts = [f"LoRA of {rank} for {counted(len(layers), 'weight')}"] * bool(layers)
        parts += [counted(len(adapter.whole), "whole tensor")] * bool(adapter.whole)
        summary = f"Loaded {' and '.join(parts)} from '{adapter.name}'."
        return Report(summary, [*changed, *adapter.whole], notes, result | {"whole": list(adapter.whole)})

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        weights = result.get("weights", {}).items()
        return any(each["axis"] or each["lender"] not in (None, name.rpartition(".")[0]) for name, each in weights)

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        tree = context.tree()
        for name in result["untied"]:
            layer, key = tree.layer(name.rpartition(".")[0]), name.rpartition(".")[2]
            weight = layer.module.get_parameter(key)
            journal.set_attribute(layer.module, key, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            if any(kinds.is_embedding(slot.module) for slot in tree.aliases[id(weight)]):
                configs.untie_embeddings(layer, journal)
        tree = context.tree()
        for name, each in result["weights"].items():
            path, _, key = name.rpartition(".")
            plan = {"layers": {path: each["lender"]}, "stacks": {path: {key: each["axis"]}}}
            AddLora(None, each["rank"], each["alpha"], result["dropout"]).install(plan, tree, journal)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(keeps_architecture=True)


def has_peft_layers(tree: Tree) -> bool:
    return any(hasattr(type(layer.module), "adapter_layer_names") for layer in tree.layers.values())


def _shapes(tree: Tree) -> dict[str, Shape]:
    """A quantized layer has the shape of the weight that it stands for."""
    shapes = {name: tuple(shape_of(slot.tensor) or ()) for name, slot in tree.tensors.items() if is_saved(slot)}
    for path, layer in tree.layers.items():
        sizes = tuple(getattr(layer.module, name, None) for name in ("out_features", "in_features"))
        if layer.tensors and all(type(size) is int for size in sizes) and not takes_transposed(layer.module):
            shapes[join(path, "weight")] = sizes  # type: ignore[assignment]
    return shapes


def _adapted_weights(adapter: Adapter, context: ModelContext, tree: Tree) -> dict[str, WeightInfo]:
    layers = {name: tree.layers[name.rpartition(".")[0]] for name in adapter.updates}
    if taken := [each.path for each in layers.values() if CHILD in each.module._modules or adapters_of(each.module)]:
        raise WorkbenchError(f"{quoted(taken)} has LoRA already. Undo that, or merge it with merge_lora(), first.")
    targets = lora_targets(context.resolver(tree).lenient([layer.path for layer in layers.values()]))
    found = {
        info.slot.name if info.role == "experts" else join(layer.path, weight_key(layer.module)): info
        for layer, infos in targets.weights.items()
        for info in infos
    }
    for name, update in adapter.updates.items():
        if name not in found or update.is_stack != (found[name].role == "experts"):
            raise WorkbenchError(" ".join([f"LoRA cannot go on {name!r}, as '{adapter.name}' needs.", *targets.notes]))
        if found[name].slot.tensor.is_meta or shape_of(found[name].slot.tensor) is None:
            raise WorkbenchError(f"{name!r} has no values yet. Load the base weights before the adapter.")
    return {name: info for name, info in found.items() if name in layers}


def _to_untie(adapter: Adapter, tree: Tree) -> list[str]:
    """peft's copy of a saved module shares nothing. A tie stays if all its names get the same values anyway."""
    untied = []
    for slots in tree.aliases.values():
        copied = [slot.name for slot in slots if slot.name in adapter.copied and slot.is_parameter]
        if copied and len({id(slot.module) for slot in slots}) > 1:
            first = adapter.whole[copied[0]].values()
            given = (adapter.whole.get(slot.name) for slot in slots)
            if not all(each is not None and torch.equal(each.values(), first) for each in given):
                untied += copied[len(copied) == len(slots) :]
    return untied


def _write_whole(adapter: Adapter, tree: Tree, journal: Journal) -> list[str]:
    for name, tensor in adapter.whole.items():
        if name not in tree.tensors or shape_of(tree.tensors[name].tensor) != tensor.shape:
            raise WorkbenchError(f"'{adapter.name}' replaces {name!r}, which is quantized or computed in the model.")
        if any(chunk.isnan().any() for chunk in tensor.chunks()):
            raise WorkbenchError(f"The adapter '{adapter.name}' has NaN in {name!r}.")
    steps = [Transfer(name, "loaded", [name], stored=tensor) for name, tensor in adapter.whole.items()]
    notes = write_steps(steps, adapter.whole, tree, journal)
    return [note for note in notes if not note.startswith("Nothing changed")]


def load_adapter(
    model: nn.Module, source: PathLike, *, freeze: bool = True, inputs: Any = None, dry_run: bool = False
) -> Report:
    """Give the model the LoRA of a peft folder. See `Workbench.load_adapter`."""
    return perform_once(LoadAdapter(source, freeze), model, inputs, dry_run=dry_run)
