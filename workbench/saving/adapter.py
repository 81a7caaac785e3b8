"""Saving a model's LoRA, and whatever else was tuned, as a peft folder."""

from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike
from workbench.base.formatting import bytes_text, counted
from workbench.checkpoints.peft.updates import Update
from workbench.checkpoints.peft.writing import adapter_rule, peft_adapts, write_adapter
from workbench.checkpoints.reader import read_checkpoint, weights_of
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.integrations.origins import pretrained_files, pretrained_origins
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.state.lora_layer import LoRA, adapters_of
from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Tree, is_saved, join
from workbench.model.structure.weights import Weights
from workbench.saving.changed_only import unchanged_rows
from workbench.surgery.baseline import in_rows
from workbench.surgery.edit import EDITS, effects_of
from workbench.surgery.lineage import lineage_of
from workbench.surgery.loading.peft_adapter import has_peft_layers
from workbench.surgery.lora import lends_to_itself
from workbench.surgery.report import Report
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import is_sharded


def save_adapter(context: ModelContext, folder: PathLike, overwrite: bool) -> Report:
    tree = context.tree()
    weights = Weights(tree)
    adapters = [(layer, lora) for layer in tree.layers.values() for lora in adapters_of(layer.module).values()]
    if has_peft_layers(tree):
        raise WorkbenchError("This model has peft's layers, so use its own call: model.save_pretrained(folder).")
    if not adapters:
        raise WorkbenchError("The model has no LoRA to save. Call add_lora() or load_adapter() first.")
    rule = adapter_rule(folder, overwrite, pretrained_files(tree))
    updates, merged, notes = {}, {}, list[str]()
    for layer, lora in adapters:
        name = join(layer.path, lora.key)
        if not all(has_values(each) and not is_sharded(each) for each in (lora.A, lora.B)):
            raise WorkbenchError(f"The LoRA of {name!r} is sharded or has no values. Use save_checkpoint() instead.")
        update = Update(in_memory(lora.A), in_memory(lora.B), lora.scale, lora.is_embedding, lora.is_stack)
        if not _peft_computes(layer, lora, tree):
            merged[name] = _merged(name, lora, weights)
        elif lora.is_stack:
            updates[name] = update.transposed() if lora.transposed else update
        else:
            updates[layer.path] = update
    if not updates:
        raise WorkbenchError(
            f"peft has no LoRA for {quoted(merged)}: it is pruned, on a grid, grouped, transposed, shared or used in "
            "a way of its own. Use wb.save(folder, changed_only=True)."
        )
    if merged:
        notes.append(f"Stored whole, with the update in it, since peft has no such LoRA: {quoted(merged)}.")
    tuned = _tuned(context, weights, notes)
    whole = {name: in_memory(tree.tensors[name].tensor) for name in tuned} | merged
    dropouts = Counter(lora.dropout for _, lora in adapters)
    dropout = 0.0 if any(update.is_stack for update in updates.values()) else dropouts.most_common(1)[0][0]
    lineage = lineage_of(context.model)
    named_base = vars(tree.root.module).get("name_or_path") if lineage.base() is lineage.baseline else None
    size = write_adapter(
        folder,
        rule,
        updates,
        whole,
        tree,
        trained=[name for name in tuned if tree.tensors[name].tensor.requires_grad],
        dropout=dropout,
        base=str(named_base or "") or None,
    )
    if set(dropouts) != {dropout}:
        notes.append(f"peft has one dropout for all layers, and none with experts, so it is {dropout:g}.")
    also = f" and {counted(len(whole), 'whole tensor')}" if whole else ""
    summary = f"Saved LoRA for {counted(len(updates), 'layer')}{also} to '{folder}' ({bytes_text(size)})."
    return Report(summary, [*updates, *whole], notes)


def _peft_computes(layer: Layer, lora: LoRA, tree: Tree) -> bool:
    """peft adds `B @ A @ x` to a layer's output, which is our update only if the layer is called and linear."""
    module: Any = layer.module
    if lora.sparse or lora.grid or layer.parent is None or len(tree.places[id(module)]) > 1:
        return False
    if lora.is_stack:
        return lends_to_itself(module)
    if not lora.lent and lora.A.ndim == 2:  # quantized layers too
        return True
    if not peft_adapts(layer, lora.key):
        return False
    if not lora.lent or any(each and isinstance(each.module, nn.MultiheadAttention) for each in (layer, layer.parent)):
        return True
    if not lends_to_itself(module):
        return False
    if not isinstance(module, nn.Linear):
        return kinds.is_embedding(module)
    inputs = torch.linspace(-1, 2, 2 * module.in_features, device="cpu").view(1, 2, -1).to(module.weight)
    try:
        with observing(module), torch.no_grad():
            return torch.allclose(module.forward(inputs), nn.Linear.forward(module, inputs), rtol=0.02, atol=1e-4)
    except Exception:  # it takes other arguments
        return False


def _merged(name: str, lora: LoRA, weights: Weights) -> StoredTensor:
    slot = weights.tree.tensors.get(name)
    if (
        slot is None
        or weights[name].obstacle
        or {s.module for s in weights.tree.aliases[id(slot.tensor)]} != {slot.module}
    ):
        raise WorkbenchError(
            f"peft has no LoRA like that of {name!r}, and the weight is tied, quantized or computed, so it cannot hold "
            "the update either. Use wb.save(folder, changed_only=True)."
        )
    weight = slot.tensor.detach()
    return StoredTensor(tuple(weight.shape), weight.dtype, lambda: lora.updated(weight).detach())


def _tuned(context: ModelContext, weights: Weights, notes: list[str]) -> list[str]:
    """All that trains, and all that may differ from the base model. A tied tensor has each of its names."""
    tree, lineage = weights.tree, lineage_of(context.model)
    own = {
        name: slot
        for name, slot in tree.tensors.items()
        if is_saved(slot) and weights[name].role != "adapter" and not weights[name].packed and has_values(slot.tensor)
    }
    rows = unchanged_rows(lineage.base(), tree, may_move=False)
    differing = {n for n, slot in own.items() if rows.get(tree.first_name(slot.tensor)) != len(in_rows(slot.tensor))}
    if lineage.base() is lineage.baseline:
        differing -= _as_pretrained(differing, tree)
    edits = dict.fromkeys(step.edit for step in lineage.steps if not effects_of(step).keeps_architecture)
    if reshaping := [edit for edit in edits if edit in EDITS and EDITS[edit].is_replayed()]:
        notes.append(f"The model that loads it needs the structure that {quoted(reshaping)} gave this one.")
    modules = {slot.module for slot in own.values() if slot.tensor.requires_grad and not slot.module._modules}
    return [
        name
        for name, slot in own.items()
        if name in differing or slot.tensor.requires_grad or (slot.module in modules and not slot.is_parameter)
    ]


def _as_pretrained(names: set[str], tree: Tree) -> set[str]:
    """Those that the files of `from_pretrained` hold. The baseline doubts all the floats of a quantized model."""
    same = set()
    for path in {path for layer, path in pretrained_origins(tree) if layer is tree.root} if names else ():
        with suppress(WorkbenchError):
            files = weights_of(read_checkpoint(path))
            for name in names & files.keys():
                tensor = tree.tensors[name].tensor
                chunks = zip(files[name].chunks(), in_memory(tensor).chunks(), strict=True)
                if files[name].shape == tensor.shape and all(torch.equal(a.to(b.dtype), b) for a, b in chunks):
                    same |= {slot.name for slot in tree.aliases[id(tensor)]}
    return same
