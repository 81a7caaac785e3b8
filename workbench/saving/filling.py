"""Giving a model that has the saved structure its saved values, flags, modes and constraints."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.checkpoints.formats.detect import Contents
from workbench.checkpoints.reader import CheckpointReader
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.constraints import CONSTRAINTS
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Slot, Tree, is_saved
from workbench.saving import objects
from workbench.saving.changed_only import fill_in
from workbench.saving.layers import by_path, differences
from workbench.saving.manifest import BUFFERS, OBJECTS, SavedModel
from workbench.surgery.edit import EDITS, perform
from workbench.surgery.loading.edit import Load
from workbench.surgery.loading.own_loaders import SetComputedState, computed_state
from workbench.tensors.bitmask import BitMask
from workbench.tensors.chunks import has_values, shape_of


def misfit(saved: SavedModel, problems: Sequence[str]) -> WorkbenchError:
    return WorkbenchError(
        f"'{saved.folder}' does not fit this model: {'; '.join(problems)}. Pass the architecture as it was before the "
        "first edit, with any changes that were made by hand. Nothing was changed."
    )


@contextmanager
def blaming(saved: SavedModel) -> Iterator[None]:
    """A manifest is anyone's data, and a layer's own code may reject what it is given."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise WorkbenchError(
            f"'{saved.folder}' cannot be restored into this model ({describe_error(error)}). Nothing was changed."
        ) from error


def check_fit(tree: Tree, saved: SavedModel, *, final: bool = True, reshape: bool = False) -> None:
    """Until it is `final`, a lazy layer may still be rebuilt."""
    manifest = saved.manifest
    names = {**saved.weights, **manifest.base, **manifest.objects.get("tensors", {})}
    kept = {name: slot.tensor for name, slot in tree.tensors.items() if is_saved(slot)}
    shapes = {name: tensor.shape for name, tensor in saved.weights.items() if name not in manifest.base}
    problems = {
        "the files lack": [name for name in kept if name not in names and name not in manifest.ties],
        "the model lacks": [name for name in {**saved.weights, **manifest.base} if name not in tree.tensors],
        "the shapes differ for": [
            name
            for name, tensor in kept.items()
            if name in shapes and (final if is_lazy(tensor) else not reshape and shape_of(tensor) != shapes[name])
        ],
        "the model ties what was saved apart:": [
            name for name, tensor in kept.items() if name in names and tree.first_name(tensor) != name
        ],
    }
    if found := [f"{problem} {quoted(names)}" for problem, names in problems.items() if names]:
        raise misfit(saved, [*found, *itertools.islice(differences(by_path(manifest.layers), tree), 2)])


def fill(context: ModelContext, saved: SavedModel, journal: Journal, *, reshape: bool) -> None:
    """From a save of a model in memory. With `reshape`, tensors take the saved shapes, and are untied to fit."""
    manifest, tree = saved.manifest, context.tree()
    for name, slot in tree.tensors.items() if reshape else ():
        if (
            name not in manifest.ties
            and tree.first_name(slot.tensor) != name
            and len(tree.places[id(slot.module)]) == 1
        ):
            _put([slot], slot.tensor.detach().clone(), journal)
    tree = context.tree()
    for name, first in manifest.ties.items():
        if (
            name in tree.tensors
            and first in tree.tensors
            and tree.tensors[name].tensor is not tree.tensors[first].tensor
        ):
            journal.set_item(_table(tree.tensors[name]), tree.tensors[name].key, tree.tensors[first].tensor)
    tree, tensors = context.tree(), saved.weights | saved.extras.get(BUFFERS, {})
    check_fit(tree, saved, reshape=reshape)
    in_place = set(fill_in(tensors, manifest.base, tree, saved.folder))
    for name, stored in tensors.items():
        if name in in_place or name not in tree.tensors:  # the latter is a cache that the saved model had built
            continue
        tensor, values = tree.tensors[name].tensor, stored.read()
        if has_values(tensor) and (tensor.dtype, tensor.shape) == (values.dtype, values.shape):
            journal.write(tensor, values)
        else:
            journal.assign(tensor, values.to(_device(tensor)))
    _fill_objects(tree, saved, journal)


def _fill_objects(tree: Tree, saved: SavedModel, journal: Journal) -> None:
    stored = saved.extras.get(OBJECTS, {})
    parts = [stored[str(number)].read() for number in range(len(stored))]
    for name, data in saved.manifest.objects.get("tensors", {}).items():
        if name in tree.tensors:
            tensor = tree.tensors[name].tensor
            _put(tree.aliases[id(tensor)], objects.decode(data, parts).to(_device(tensor)), journal)
    states, present = saved.manifest.objects.get("layers", {}), computed_state(tree)
    if not saved.manifest.architecture:  # format version 1 has none
        return
    if other := sorted(states.keys() ^ present.keys()):
        raise misfit(saved, [f"only one of them has extra state in {quoted(other)}"])
    for path, data in states.items():
        journal.record(SetComputedState(tree.layers[path].module, objects.decode(data, parts)))


def _table(slot: Slot) -> dict[str, Any]:
    return slot.module._parameters if slot.is_parameter else slot.module._buffers


def _put(slots: Sequence[Slot], values: Tensor, journal: Journal) -> None:
    new = nn.Parameter(values, slots[0].tensor.requires_grad) if slots[0].is_parameter else values
    for slot in slots:
        journal.set_item(_table(slot), slot.key, new)


def _device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def fill_from_stream(context: ModelContext, saved: SavedModel, journal: Journal) -> None:
    """A stream keeps its source's keys, so it is loaded as any checkpoint is, in the model's dtype."""
    weights: Mapping[str, Any] = {saved.manifest.renamed.get(name, name): each for name, each in saved.weights.items()}
    checkpoint = CheckpointReader(Contents("sharded safetensors", weights, []), str(saved.folder))
    # A step that changed the structure gave the tensors the model's names, and blocks must not be followed twice.
    is_renamed = saved.manifest.architecture or any(
        step.edit in EDITS and EDITS[step.edit].is_replayed() for step in saved.recipe
    )
    journal.restore_constraints({GRIDS.name: {}})  # the load would round to them
    report: Any = perform(Load(checkpoint, adapt=False, match="exact" if is_renamed else "auto"), context, journal)[1]
    if not report.complete:
        raise misfit(saved, [f"they differ at {quoted([*report.missing, *report.skipped, *report.unreadable])}"])


def set_training_state(tree: Tree, saved: SavedModel, journal: Journal) -> None:
    """A stream with no model knows only what its steps did, so the model keeps the rest."""
    manifest, frozen, in_eval = saved.manifest, set(saved.manifest.frozen), set(saved.manifest.eval)
    is_whole = bool(manifest.architecture) or not manifest.job
    stored = {
        kind: {name: tensor.read() for name, tensor in tensors.items()}
        for kind, tensors in saved.extras.items()
        if kind not in (BUFFERS, OBJECTS)
    }
    for parameter in tree.parameters.values():
        if any(slot.name in frozen for slot in tree.aliases[id(parameter)]):
            journal.set_trainable(parameter, False)
        elif is_whole:
            journal.set_trainable(parameter, True)
    if is_whole:
        journal.restore_constraints({kind: {} for kind in CONSTRAINTS})
    modes = [(layer.module, path) for path, layer in tree.layers.items()]
    for module, path in [(tree.model, ""), *modes] if manifest.architecture else ():
        if module.training == (path in in_eval):
            journal.set_attribute(module, "training", path not in in_eval)
    if misfits := journal.restore_constraints(stored):
        raise misfit(saved, [f"what was saved to hold in training does not fit {quoted(misfits)}"])
    for name in set(manifest.masked) & tree.tensors.keys():
        journal.set_mask(tree.tensors[name].tensor, BitMask.from_dense(tree.tensors[name].tensor.detach() == 0))
